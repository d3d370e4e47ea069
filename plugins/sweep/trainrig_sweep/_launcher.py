"""A process that imports torch, Lightning and the user's code once, and forks a worker for each run.

It is apart from the sweep's own process, which may be a notebook with threads or a GPU in use, and unfit to fork.
"""

import atexit
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from trainrig import (
    STOP_SIGNALS,
    connect_to_parent,
    forks_can_use_devices,
    import_training_libraries,
    kill_process_group,
)
from trainrig_sweep._messages import Check, Ended, Setup, Train
from trainrig_sweep._shares import Gpus
from trainrig_sweep._worker import Context, work


@dataclass
class _Worker:
    process: BaseProcess
    reports: Connection
    ended: Ended | None = None

    def hear(self) -> None:
        if not self.reports.closed and self.reports.poll():
            with suppress(EOFError, OSError):  # It died first, which its exit status shows.
                self.ended = self.reports.recv()
            self.reports.close()

    def kill_group(self) -> None:
        assert self.process.pid is not None
        kill_process_group(self.process.pid)


def _serve(sweep: Connection) -> None:
    context = _preload(sweep.recv())
    sys.stdout.flush()
    workers: dict[int, _Worker] = {}
    try:
        while True:
            reports = [each.reports for each in workers.values() if not each.reports.closed]
            # A worker's children may keep its sentinel open after its death, hence the timeout.
            if sweep in wait([sweep, *reports, *(each.process.sentinel for each in workers.values())], timeout=0.2):
                message: Check | Train | signal.Signals = sweep.recv()
                if isinstance(message, signal.Signals):
                    for worker in workers.values():
                        if message == signal.SIGKILL:
                            worker.process.kill()
                        else:
                            worker.process.terminate()
                else:
                    workers[message.slot] = _start(context, message, [sweep, *reports])
            for slot, worker in list(workers.items()):
                status = worker.process.exitcode
                worker.hear()
                if status is not None:
                    worker.kill_group()
                    sweep.send(workers.pop(slot).ended or _without_report(slot, status))
    except (EOFError, ConnectionError):  # The sweep has ended, or was killed.
        pass
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.kill_group()


def _preload(setup: Setup) -> Context:
    logging.getLogger("trainrig").disabled = True  # Each run gives its own notices.
    gc.disable()
    engine = pickle.loads(setup.engine)
    if setup.preloaded is not None:
        with suppress(Exception):  # The check of all points comes next, and reports it.
            engine.with_overrides(*setup.preloaded).check(batches=False)
    import_training_libraries()
    if setup.prunes:
        import_module("trainrig_sweep._pruning")
    gc.freeze()
    gc.enable()
    gpus = Gpus.find()
    return Context(setup, gpus, multiprocessing.get_start_method(allow_none=True), engine if _may_fork(gpus) else None)


def _may_fork(gpus: Gpus | None) -> bool:
    if sys.platform != "linux" or (gpus and gpus.kind != "cuda"):
        return False
    cause = ""
    if threading.active_count() > 1:
        cause = "an import starts a thread"
    elif not forks_can_use_devices():
        cause = "an import, or counting the GPUs, has started CUDA"
    if cause:
        print(f"Each run starts Python anew, which takes seconds, because {cause}.", file=sys.stderr)
    return not cause


def _start(context: Context, task: Check | Train, own: list[Connection]) -> _Worker:
    reports, report = multiprocessing.Pipe(duplex=False)
    process: BaseProcess
    if context.engine:
        process = multiprocessing.get_context("fork").Process(
            target=work, args=(context, task, report, [*own, reports])
        )
    else:
        process = multiprocessing.get_context("spawn").Process(target=work, args=(context, task, report, []))
    # If an import has used OpenMP, this thread has a pool, and a fork of it would wait for that pool for ever.
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(process.start).result()
    report.close()
    return _Worker(process, reports)


def _without_report(slot: int, status: int) -> Ended:
    if -status in STOP_SIGNALS or status - 128 in STOP_SIGNALS:
        return Ended(slot, "interrupted")
    if -status == signal.SIGKILL:
        return Ended(slot, "killed")
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return Ended(slot, "failed", [f"its process {how}"])


if __name__ == "__main__":
    # SLURM signals every process of a job. The workers save and stop, and this one must stay to report it.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        _serve(connect_to_parent(end_with_it=False))  # With a thread, it could not fork safely.
    except OSError as error:
        print(f"No run can be started: {error}. Lower sweep.workers, or raise the limit with ulimit.", file=sys.stderr)
    atexit._run_exitfuncs()
    os._exit(0)  # A thread that an import has started may never end.
