"""The signals that ask us to stop, and how they get past code that catches everything or has handlers of its own."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = tuple(signal.Signals[name] for name in _STOP_NAMES if hasattr(signal, name))
"""The signals that ask a run to save and stop."""

_open_blocks: list[list[BaseException]] = []
"""For each `signals_kept` that we are in, what handlers have raised meanwhile."""
_set_handler = signal.signal


class Noted:
    """A signal handler whose exception `signals_kept` raises again."""

    running = 0

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        Noted.running += 1
        try:
            self._handler(number, frame)
        except BaseException as error:
            for raised in _open_blocks:
                raised.append(error)
            raise
        finally:
            Noted.running -= 1


@contextmanager
def signals_kept() -> Iterator[None]:
    """If a stop signal's handler raises in the block, so does the block. Handlers and the mask are then as before."""
    if threading.current_thread() is not threading.main_thread():  # No signal is handled here.
        yield
        return
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if hasattr(signal, "pthread_sigmask") else None
    _open_blocks.append([])
    try:
        for number, handler in handlers.items():
            if callable(handler) and not isinstance(handler, Noted):
                _set_handler(number, Noted(handler))
        yield
    finally:
        raised = _open_blocks.pop()
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                _set_handler(number, handler)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if raised:
            raise raised[0] from None


@contextmanager
def handlers_frozen() -> Iterator[None]:
    """In the block, `signal.signal` has no effect on the stop signals, so that not even one that comes then is lost."""
    owner: tuple[int, int] | None = os.getpid(), threading.get_ident()

    def set_handler(number: int, handler: Any) -> Any:
        is_frozen = owner == (os.getpid(), threading.get_ident()) and number in STOP_SIGNALS and not Noted.running
        return signal.getsignal(number) if is_frozen else before(number, handler)

    before, vars(signal)["signal"] = signal.signal, set_handler
    try:
        yield
    finally:
        owner, vars(signal)["signal"] = None, before  # A module that was imported meanwhile may have kept ours.
