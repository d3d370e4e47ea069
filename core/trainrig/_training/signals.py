"""Turns SIGTERM, SIGINT and SIGUSR1 into a stop at the next step boundary."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from trainrig._data.workers import STOP_SIGNALS


class StopSignals:
    def __init__(self, alone: bool) -> None:
        self.received, self._alone = 0, alone
        self._is_deferred = False

    def defer(self) -> None:
        """For as long as there are steps that no checkpoint has."""
        self._is_deferred = True

    def act_at_once(self) -> None:
        """Only a lone process can. Several ranks always agree first."""
        self._is_deferred = False

    @contextmanager
    def installed(self, stop_now: Callable[[int], None]) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python gives signals to the main thread only.
            return
        owner, interrupts = os.getpid(), 0

        def handle(number: int, frame: FrameType | None) -> None:
            nonlocal interrupts
            interrupts += number == signal.SIGINT
            if os.getpid() != owner:  # A process that the user's code forked.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            elif number == signal.SIGINT and interrupts > 1:
                earlier = before[number]
                (earlier if callable(earlier) else signal.default_int_handler)(number, frame)
            elif not self.received:
                self.received = number
                if self._alone and not self._is_deferred:
                    stop_now(number)
                if self._alone and number == signal.SIGINT:
                    os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to exit at once.\n")

        before: dict[int, Any] = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
