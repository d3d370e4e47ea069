"""Ends a run from another thread, when the training thread does not come to a step boundary."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from trainrig._data import workers
from trainrig._errors import Interrupted, RunFailed
from trainrig._exit import exit_at_once

_WAKE = getattr(signal, "SIGURG", None)
"""Breaks into a sleep or a wait. Nothing else uses it, and one that comes late is ignored."""
_SECONDS_TO_WAKE = 2
_SECONDS_TO_CLEAN_UP = 15


class _Unwind(BaseException):
    """No Exception, so that neither a retry loop nor the guard around a logger can take it for its own."""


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
        before = signal.signal(signal.SIGURG, self._wake) if self._can_wake else None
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
        """After an abort, other errors are its effects, such as a connection that another rank has closed."""
        try:
            yield
        except BaseException as effect:
            if self.error is None or effect is self.error:
                raise
            self._woken.set()
            raise self.error.with_traceback(effect.__traceback__) from None

    def foresee(self, error: RunFailed) -> None:
        """Another rank may be the first to end for this reason."""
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
        within(_SECONDS_TO_CLEAN_UP, lambda: self.record(error))
        within(_SECONDS_TO_WAKE, lambda: _report(error))
        exit_at_once(128 + error.signum if isinstance(error, Interrupted) else 1)

    def _wake(self, number: int, frame: FrameType | None) -> None:
        if self.error is not None and not self._woken.is_set():
            self._woken.set()
            workers.kill_all()
            raise _Unwind


def within(seconds: float, work: Callable[[], object]) -> None:
    """Wait only so long for work that may hang on what the run hangs on: a dead share, or a pipe that nobody reads."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)


def _report(error: BaseException) -> None:
    sys.excepthook(type(error), error, None)  # As for any error that ends a process. A launcher's rank listens there.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(ValueError):  # It has been closed.
            stream.flush()
