"""How a script's fit answers a stop signal: it saves, and then ends the script as the signal would have."""

import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from trainrig._base.errors import Interrupted
from trainrig._base.terminal import say
from trainrig._folder.storage import as_url, local_path, upload
from trainrig._lightning import attached, launchers
from trainrig._processes.signals import STOP_SIGNALS, StopSignals
from trainrig._ranks.world import World
from trainrig._script.ranks import needing_parent


class Stopped(Interrupted, SystemExit):
    """If nothing catches it, Python ends with the signal's status and no traceback."""

    def __init__(self, signum: int, folder: str | None = None, step: int = 0) -> None:
        super().__init__(signum, folder, step)
        self.code = signum and 128 + signum  # After a request it is 0, or a supervisor would start the script again.

    def __str__(self) -> str:
        cause = f"by {signal.Signals(self.signum).name}" if self.signum else "on request"
        return f"Stopped {cause}. {self._way_on()}"

    def _way_on(self) -> str:
        how = "the unedited cell again," if _is_interactive() else "the script again with engine run --resume, or"
        return f"Step {self.step} is saved in {self.folder}. To continue, run {how} with resume=True."

    @staticmethod
    def by(signum: int, folder: str | None, step: int) -> "Stopped":
        return (Terminated if signum == signal.SIGTERM else Stopped)(signum, folder, step)

    @classmethod
    def after(cls, stop: Interrupted) -> "Stopped":
        say(stop, stderr=True)
        return cls.by(stop.signum, stop.folder, stop.step)


class Terminated(Stopped, SIGTERMException):
    """Scripts and `on_exception` hooks know a SIGTERM by Lightning's class."""


class ScriptSignals:
    """Ours take the place of Lightning's handlers, which would end the fit before the next boundary."""

    def __init__(self, signals: StopSignals, place: Callable[[], tuple[str | None, int]], world: World) -> None:
        self.signals, self._place, self._world = signals, place, world
        self._requeue: dict[int, Callable[[], object]] = {}
        """By the signal at which Lightning would have requeued the SLURM job."""
        self._is_stopping = False
        self._scripts_own: dict[int, Any] = {}
        self._installed, self._is_given_back = ExitStack(), False

    @contextmanager
    def taken_from(self, trainer: Trainer) -> Iterator[None]:
        def install(lightnings: Callable[[], None]) -> None:
            if self._is_given_back:
                return lightnings()
            if self._scripts_own:  # A hook runs an evaluation on the same Trainer.
                return
            self._scripts_own = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            lightnings()
            self._requeue = {
                number: partial(handler, number, None)
                for number, own in self._scripts_own.items()
                if number != signal.SIGTERM and callable(handler := signal.getsignal(number)) and handler != own
            }
            self._installed.callback(self._keep_lightnings_handler_out)
            self._installed.enter_context(self.signals.installed(self.answer))
            self._installed.enter_context(attached.without_sigterm_broadcast(trainer))
            self._installed.enter_context(needing_parent())

        try:
            with self._installed, attached.taking_signals(trainer, install):
                yield
        except Terminated:
            attached.note_sigterm(trainer)  # Any sooner, Lightning would end the fit before it is saved.
            raise

    def give_back(self) -> None:
        """Before Lightning puts the script's handlers back."""
        self._installed.close()
        self._is_given_back = True

    def _keep_lightnings_handler_out(self) -> None:
        """SLURM and torchrun follow a stop with SIGTERM, at which it would wait for ranks that have gone."""
        if self._is_stopping and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, *self._requeue):
                signal.signal(number, lambda *_: None)  # Until its teardown, which puts the script's back.

    def answer(self, number: int) -> None:
        """Once nothing is unsaved. A handler of the script's own decides, but SIGTERM ends a stock fit in any case.

        All ranks must call it. They wait for each other, since a launcher ends the rest once any of them has exited.
        """
        self._upload()
        own: Any = self._scripts_own.get(number)
        has_own = callable(own) and own is not signal.default_int_handler
        if ends := not self._world.all_reduce_max(has_own)[0] or number == signal.SIGTERM:
            launchers.expect_children_to_end()
        self.signals.received = self.signals.received if ends and not has_own else 0
        if has_own:
            own(number, inspect.currentframe())
        if ends:
            self.stop(number)

    def stop(self, number: int) -> NoReturn:
        """Ends the script for that signal, or with 0, for `engine control stop`."""
        if not number:
            self._upload()
        launchers.expect_children_to_end()
        self.signals.leaving()
        stop = Stopped.by(number, *self._place())
        if self._world.is_rank_zero:
            say(stop, stderr=True)
        self._is_stopping = True
        if requeue := self._requeue.pop(number, None):
            requeue()
        if number in (0, signal.SIGINT) and _is_interactive():
            raise KeyboardInterrupt
        raise stop

    def _upload(self) -> None:
        if url := as_url(self._place()[0] or ""):
            with self.signals.saving():
                upload(local_path(url), is_patient=False)
                self._world.barrier()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules or bool(sys.flags.interactive)
