"""A fit under ddp_spawn, ddp_fork or ddp_notebook. The script's process only waits, so it lends its run to the ranks.

The first of them holds the run folder for that fit, and closes it as `attach` would. Then the script gets back how far
the run has come, and why the ranks have stopped if they did.
"""

import inspect
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from trainrig._base.errors import ConfigError, Interrupted, RunFailed
from trainrig._config.runs.as_trained import as_trained
from trainrig._processes.children import end_with_parent
from trainrig._processes.signals import STOP_SIGNALS, handle_stop_signals
from trainrig._script.run import ScriptRun, is_stop
from trainrig._script.session import Session
from trainrig._script.stopping import Stopped

_OF_THIS_PROCESS = ("plan", "session", "pid", "is_scoped", "cell", "stopped_cell")
_SECONDS_FOR_FIRST_RANK = 30
_scripts_handlers: dict[int, Any] = {}
"""While others pass the signals on. A forked rank takes these back."""


@dataclass(frozen=True)
class _Progress:
    of_run: dict[str, Any]
    of_folder: dict[str, Any] | None

    @classmethod
    def of(cls, run: ScriptRun, *, with_folder: bool) -> "_Progress":
        own = {name: value for name, value in vars(run).items() if name not in _OF_THIS_PROCESS}
        return cls(own, run.session.state_dict() if with_folder and isinstance(run.session, Session) else None)

    def give_to(self, run: ScriptRun) -> None:
        vars(run).update(self.of_run)
        if self.of_folder:
            run.session = session = Session(run)
            vars(session).update(self.of_folder)


@dataclass(frozen=True)
class _InRank:
    """What the launcher calls in each of its processes."""

    function: Callable[..., Any]
    trainer: Trainer
    attach: Callable[[Trainer, ScriptRun], None]
    progress: _Progress
    reports: Path

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        end_with_parent()
        for number, handler in _scripts_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        run, (settings, name) = object.__new__(ScriptRun), self.progress.of_run["made_from"]
        run.session, run.pid, run.is_scoped = None, os.getpid(), False
        run.plan = as_trained(settings.plan(name), self.progress.of_run["resumed"])
        self.progress.give_to(run)
        self.attach(self.trainer, run)
        told: BaseException | None = None
        try:
            return self.function(*arguments, **keywords)
        except (ConfigError, RunFailed, Interrupted, KeyboardInterrupt) as error:
            told = error
        finally:
            self._report(run, told)
        # Once any rank exits, torch ends the others. The first must have recorded the run's end by then.
        deadline = time.monotonic() + _SECONDS_FOR_FIRST_RANK
        while not (self.reports / "0").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        sys.exit(1)

    def _report(self, run: ScriptRun, error: BaseException | None) -> None:
        file = self.reports / os.environ["LOCAL_RANK"]
        file.with_suffix(".draft").write_bytes(pickle.dumps((_Progress.of(run, with_folder=True), error)))
        file.with_suffix(".draft").rename(file)


@contextmanager
def lending(
    run: ScriptRun, trainer: Trainer, function: Callable[..., Any], attach: Callable[[Trainer, ScriptRun], None]
) -> Iterator[Callable[..., Any]]:
    """Around the launch. It gives what the ranks call in place of `function`."""
    received: list[int] = []
    if is_fit := trainer.state.fn == TrainerFn.FITTING:
        if run.refusal:
            raise run.refusal
        run.close(None)
    with tempfile.TemporaryDirectory(prefix="trainrig-") as name:
        failure: BaseException | None = None
        try:
            with _passing_signals_on(trainer, received) if is_fit else nullcontext():
                yield _InRank(function, trainer, attach, _Progress.of(run, with_folder=is_fit), Path(name))
        except BaseException as error:
            failure = error
        reports = {int(each.name): pickle.loads(each.read_bytes()) for each in Path(name).iterdir() if not each.suffix}
    if 0 in reports:
        reports[0][0].give_to(run)
    if failure:
        told = [reports[rank][1] for rank in sorted(reports) if reports[rank][1]]
        if received and not told:  # The ranks had not begun to train.
            told = [Stopped.after(Interrupted(received[0]))]
        if is_fit:
            run.failure = "interrupted" if told and is_stop(told[0]) else "failed"
        if told:
            raise told[0] from None
        raise failure


@contextmanager
def _passing_signals_on(trainer: Trainer, received: list[int]) -> Iterator[None]:
    """A handler of the script's own decides, as in `ScriptSignals`."""
    owner, before = os.getpid(), {number.value: signal.getsignal(number) for number in STOP_SIGNALS}
    _scripts_handlers.update(before)

    def handle(number: int, is_echo: bool) -> None:
        own: Any = before[number] or signal.SIG_DFL
        if os.getpid() != owner:  # A forked rank, which has yet to take the signals for itself.
            signal.signal(number, own)
            return signal.raise_signal(number)
        if has_own := callable(own) and own is not signal.default_int_handler:
            own(number, inspect.currentframe())
        if not is_echo and (number == signal.SIGTERM or not has_own) and trainer.strategy.launcher:
            received.append(number)
            trainer.strategy.launcher.kill(number)

    try:
        with handle_stop_signals(handle):
            yield
    finally:
        _scripts_handlers.clear()
