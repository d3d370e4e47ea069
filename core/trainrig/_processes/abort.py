"""Ends a run from another thread, when the training thread does not come to a step boundary."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from trainrig._base.errors import Interrupted, RunFailed
from trainrig._base.exit import exit_at_once
from trainrig._base.signals import Noted
from trainrig._processes import loader_workers

_WAKE = getattr(signal, "SIGURG", None)
"""The signal that interrupts the training thread's sleep or wait. It is ignored by default, so a late one is safe."""
_SECONDS_TO_WAKE = 2
_SECONDS_TO_CLEAN_UP = 15


class _Unwind(BaseException):
    """It is not an Exception, so that neither a user's retry loop nor our guard around a logger catches it."""


class Abort:
    def __init__(self) -> None:
        self.error: RunFailed | Interrupted | None = None
        self.record: Callable[[BaseException], None] = lambda error: None
        """Records how the run ended, if the training thread cannot."""
        self.place: Callable[[], tuple[str | None, int]] = lambda: (None, 0)
        """The run's folder and its saved step."""
        self._can_wake = False
        self._first, self._woken, self._left = threading.Lock(), threading.Event(), threading.Event()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around the whole run, on the training thread."""
        self._can_wake = _WAKE is not None and threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGURG, Noted(self._wake)) if self._can_wake else None
        try:
            with self.raised():
                yield
        finally:
            self._left.set()
            self._woken.set()
            if self._can_wake:
                signal.signal(signal.SIGURG, signal.SIG_DFL if before is None else before)

    @contextmanager
    def raised(self) -> Iterator[None]:
        """After an abort, raise its error in place of any that it caused, such as a broken connection to a rank."""
        try:
            yield
        except BaseException as effect:
            if self.error is None or effect is self.error:
                raise
            self._woken.set()
            raise self.error.with_traceback(effect.__traceback__) from None

    def set_error(self, error: RunFailed) -> None:
        """Set the error ahead of `end`. If another rank ends first, we report this and not the broken connection."""
        self.error = self.error or error

    def end(self, error: RunFailed | Interrupted) -> None:
        """Raise the error on the training thread. If that thread is in a call that never returns, exit."""
        if self._left.is_set() or not self._first.acquire(blocking=False):
            return
        self.error = error
        if self._can_wake:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if self._woken.wait(_SECONDS_TO_WAKE) and self._left.wait(_SECONDS_TO_CLEAN_UP):
            return
        run_for_at_most(_SECONDS_TO_CLEAN_UP, lambda: self.record(error))
        run_for_at_most(_SECONDS_TO_WAKE, lambda: _report(error))
        exit_at_once(128 + error.signum if isinstance(error, Interrupted) else 1)

    def _wake(self, number: int, frame: FrameType | None) -> None:
        if self.error is not None and not self._woken.is_set():
            self._woken.set()
            loader_workers.kill_all()
            raise _Unwind


def run_for_at_most(seconds: float, work: Callable[[], object]) -> None:
    """Wait only so long for work that may hang on what the run hangs on: a dead share, or a pipe that nobody reads."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)


def _report(error: BaseException) -> None:
    sys.excepthook(type(error), error, None)  # A rank of the ddp plugin reports to its launcher through this hook.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(ValueError):  # It has been closed.
            stream.flush()
