"""The process of one run. Whatever the run does to it ends with it."""

import atexit
import errno
import logging
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from trainrig import STOP_SIGNALS, ConfigError, Engine, Interrupted, RunFailed, end_with_parent
from trainrig_sweep._design import MOST_PROBLEMS
from trainrig_sweep._messages import Check, Ended, Setup, Train
from trainrig_sweep._shares import Gpus, share

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LONGEST_PROBLEM = 4000
_SECONDS_FOR_THREADS = 10
"""Python waits for the user's threads as it exits, and one that never ends would hold the worker for ever."""


@dataclass(frozen=True)
class Context:
    setup: Setup
    gpus: Gpus | None
    start_method: str | None
    """What the user's code has chosen for `multiprocessing`, if anything."""
    engine: Engine | None
    """None where the worker is no fork, and must choose its GPUs before anything of the user's is imported."""


def work(context: Context, task: Check | Train, report: Connection, inherited: Iterable[Connection]) -> None:
    os.setsid()  # So that the loader's workers can be ended with it.
    for connection in inherited:
        connection.close()
    end_with_parent()
    multiprocessing.set_start_method(context.start_method, force=True)
    if context.engine:
        atexit._clear()  # They are the launcher's.
    try:
        if isinstance(task, Train):
            _write_to_log(task)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        engine = context.engine or pickle.loads(context.setup.engine)

        def engine_with(overrides: list[str]) -> Engine:
            made, setup = engine.with_overrides(*overrides), context.setup
            os.environ.update(share(made.config, task.slot, setup.workers, setup.threads, context.gpus))
            return made

        ended = _train(engine_with, task) if isinstance(task, Train) else _check(engine_with, task)
    except (Interrupted, KeyboardInterrupt) as stop:
        print(stop, file=sys.stderr)
        ended = Ended(task.slot, "interrupted")
    except BaseException as error:
        ended = _failure(task, error)
    report.send(ended)
    atexit._run_exitfuncs()  # A fork would skip them, and loggers finish their files there.
    last_call = threading.Timer(_SECONDS_FOR_THREADS if isinstance(task, Train) else 0, os._exit, [0])
    last_call.daemon = True
    last_call.start()


def problems_in(error: BaseException) -> list[str]:
    """An error's whole text. It passes through `RunFailed`, which hides the config's secrets."""
    if isinstance(error, ConfigError):
        return error.problems
    lines = [str(error)] if isinstance(error, RunFailed) else traceback.format_exception(error)
    return [str(RunFailed("".join(lines).rstrip()))]


def _train(engine_with: Callable[[list[str]], Engine], task: Train) -> Ended:
    logging.getLogger("trainrig").disabled = False
    os.environ.update(task.environment)
    engine = engine_with(task.overrides)
    task.folder.check_is_own()
    run = engine.train(resume=True)
    return Ended(task.slot, "finished" if run.status == "finished" else "interrupted")


def _check(engine_with: Callable[[list[str]], Engine], task: Check) -> Ended:
    logging.getLogger("trainrig").disabled = True
    problems: dict[str, str] = {}
    for name, overrides in task.runs:
        try:
            engine_with(overrides).check(batches=False)
        except Exception as error:
            for problem in problems_in(error):
                problems.setdefault(problem, name)
        if len(problems) >= MOST_PROBLEMS:
            break
    return Ended(task.slot, "failed" if problems else "finished", [f"{p}\n  With {n}" for p, n in problems.items()])


def _failure(task: Check | Train, error: BaseException) -> Ended:
    text = "\n".join(problems_in(error))
    if isinstance(task, Check):
        return Ended(task.slot, "failed", [text])
    with suppress(OSError):  # The disk may be full.
        print(text, file=sys.stderr)
    if causes := [cause for cause in map(os.strerror, _NO_ROOM) if cause in text]:  # It may come from another rank.
        return Ended(task.slot, "blocked", causes)
    if re.search(r"killed by (SIGKILL|signal: Killed)", text):  # A rank, or a loader's worker.
        return Ended(task.slot, "killed")
    if isinstance(error, ConfigError | RunFailed) and "Traceback" not in text:
        summary = text
    elif isinstance(error, RunFailed):
        summary = text.splitlines()[-1]
    else:
        summary = str(RunFailed(f"{type(error).__name__}: {error}"))
    return Ended(task.slot, "failed", [summary.partition("\n")[0][:_LONGEST_PROBLEM]])


def _write_to_log(task: Train) -> None:
    with task.log.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
