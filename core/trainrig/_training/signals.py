"""Turns a stop signal into a save at the next step boundary, and a second one into the end of the run."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from trainrig._data import workers
from trainrig._data.workers import STOP_SIGNALS
from trainrig._runs import heartbeat

OUT_OF_TIME = 14
"""Stands for `trainer.max_time` where a signal's number is expected. It is SIGALRM's."""

_ECHO_SECONDS = 1
"""SLURM and torchrun may each deliver the same signal. So soon after one, another does not count."""
_SECONDS_FOR_STEP = 2
_SECONDS_FOR_SAVE = 60
"""How long a second signal waits for the step in progress, and for a save that is under way."""

_listening = threading.Event()


def _stop_listening_in_child() -> None:
    """A forked process would report its own signals as ours."""
    if _listening.is_set():
        _listening.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening_in_child)


class StopSignals:
    def __init__(self, alone: bool) -> None:
        self.received, self._alone = 0, alone
        self._is_deferred = False
        self._saves = 0
        self._handler: object = None

    def defer(self) -> None:
        """For as long as there are steps that no checkpoint has."""
        self._is_deferred = True

    def act_at_once(self) -> None:
        """Only a lone process can. Several ranks always agree first."""
        self._is_deferred = False

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A second signal waits for this, and it is no stall."""
        self._saves += 1
        try:
            with heartbeat.excused():
                yield
        finally:
            self._saves -= 1

    def leaving(self) -> None:
        """The run is on its way out, and another rank may still be saving. A second signal waits for that too."""
        self._saves += 1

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
            elif number == signal.SIGINT and interrupts > 1 and self._alone:
                earlier = before[number] if callable(before[number]) else signal.default_int_handler
                if earlier is signal.default_int_handler:
                    workers.kill_all()
                earlier(number, frame)
            elif not self.received:
                self.received = number
                if self._alone and not self._is_deferred:
                    stop_now(number)
                if self._alone and number == signal.SIGINT:
                    with suppress(OSError):  # The same Ctrl-C has ended the reader of a pipe.
                        os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to exit at once.\n")

        before: dict[int, Any] = {number: signal.signal(number, handle) for number in _wanted()}
        self._handler = handle
        try:
            yield
        finally:
            self._handler = None
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def listening(self, give_up: Callable[[int], None]) -> Iterator[None]:
        """Calls `give_up` for a second signal, on a thread of its own.

        A handler would not do. It waits until the training thread runs Python again, in a collective for ever.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # In a script or a notebook, Ctrl-C twice is Python's own KeyboardInterrupt, which never ends the process.
        leaves_ctrl_c = self._alone and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        with ExitStack() as undo:
            undo.enter_context(writer)
            undo.callback(writer.shutdown, socket.SHUT_WR)  # Forked processes hold it open.
            earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, earlier)
            _listening.set()
            undo.callback(_listening.clear)
            arguments = (self._arrivals(reader, earlier), give_up, leaves_ctrl_c)
            threading.Thread(target=self._listen, args=arguments, name="signals", daemon=True).start()
            yield

    def _arrivals(self, reader: socket.socket, earlier: int) -> Iterator[int | None]:
        """Each stop signal as it comes, and None a few times a second."""
        reader.settimeout(0.25)
        with reader:
            while True:
                try:
                    byte = reader.recv(1)
                except TimeoutError:
                    yield None
                    continue
                if not byte:
                    return
                if byte[0] in STOP_SIGNALS and self._handler in (None, signal.getsignal(byte[0])):
                    yield byte[0]
                elif earlier != -1:  # An event loop's.
                    with suppress(OSError):
                        os.write(earlier, byte)

    def _listen(self, arrivals: Iterator[int | None], give_up: Callable[[int], None], leaves_ctrl_c: bool) -> None:
        counted: list[int] = []
        counted_at = busy_at = -math.inf
        for number in arrivals:
            now = time.monotonic()
            is_second_ctrl_c = self._alone and counted == [number] == [signal.SIGINT]
            if is_second_ctrl_c and leaves_ctrl_c:
                continue
            if number and (now - counted_at > _ECHO_SECONDS or is_second_ctrl_c):
                counted.append(number)
                counted_at = busy_at = now
            if self._saves:
                busy_at = now
            is_urgent = len(counted) > 2 or counted[-1:] == [signal.SIGINT]
            is_late = now - busy_at > _SECONDS_FOR_STEP or now - counted_at > _SECONDS_FOR_SAVE
            if len(counted) > 1 and (is_urgent or is_late):
                give_up(counted.pop())


def _wanted() -> list[int]:
    """nohup ignores SIGHUP so that the run goes on."""
    return [each for each in STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
