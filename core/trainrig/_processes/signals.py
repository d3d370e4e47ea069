"""Turns a stop signal into a save at the next step boundary, and a second one into the end of the run."""

import inspect
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from trainrig._base.signals import STOP_SIGNALS as STOP_SIGNALS
from trainrig._base.signals import Noted
from trainrig._folder import heartbeat
from trainrig._processes import loader_workers

OUT_OF_TIME = 14
"""Stands for `trainer.max_time` where a signal's number is expected. It is SIGALRM's."""

_ECHO_SECONDS = 1
"""SLURM and torchrun may each deliver the same signal. One that follows another this closely does not count."""
_SECONDS_FOR_STEP = 2
_SECONDS_FOR_SAVE = 60
"""How long a second signal waits for the step in progress, and for a save that is under way."""

_listening = threading.Event()


def _stop_listening_in_child() -> None:
    """A fork inherits the wakeup descriptor, through which its signals would reach our listener as our own."""
    if _listening.is_set():
        _listening.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening_in_child)


@contextmanager
def handle_stop_signals(handler: Callable[[int, bool], None]) -> Iterator[None]:
    """Within the block, each of `STOP_SIGNALS` calls `handler(number, is_echo)`. The earlier handlers then come back.

    `is_echo` is true within a second of the last signal that was no echo. Under nohup, SIGHUP stays ignored.
    On any thread but the main one this does nothing, because Python delivers no signals there.
    """
    counted_at = -math.inf

    @Noted
    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal counted_at
        if not (is_echo := time.monotonic() - counted_at <= _ECHO_SECONDS):
            counted_at = time.monotonic()
        handler(number, is_echo)

    with ExitStack() as undo:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield


class StopSignals:
    """A run's answer to stop signals. `alone` says that it has one rank, which need not agree with others to stop."""

    def __init__(self, alone: bool) -> None:
        self.received, self._alone = 0, alone
        self._is_deferred = False
        self._saves = 0
        self._handler: object = None

    def defer(self) -> None:
        """From now on a signal waits for the next step boundary, because there are steps that no checkpoint has."""
        self._is_deferred = True

    def act_at_once(self) -> None:
        """Nothing is unsaved, so a signal may stop a lone process at once. Several ranks still agree first."""
        self._is_deferred = False

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around a save: a second signal waits for it to finish, and the stall timer is paused."""
        self._saves += 1
        try:
            with heartbeat.stall_timer_paused():
                yield
        finally:
            self._saves -= 1

    def leaving(self) -> None:
        """The run is on its way out, and another rank may still be saving. A second signal waits for that too."""
        self._saves += 1

    @contextmanager
    def installed(self, stop_now: Callable[[int], None]) -> Iterator[None]:
        """A first signal is noted in `received`. For a lone process with nothing to save, it calls `stop_now` too."""
        owner, interrupts, before = os.getpid(), 0, signal.getsignal(signal.SIGINT)

        def handle(number: int, is_echo: bool) -> None:
            nonlocal interrupts
            interrupts += number == signal.SIGINT
            if os.getpid() != owner:  # A process that the user's code forked.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            elif number == signal.SIGINT and interrupts > 1 and self._alone:
                earlier = before if callable(before) else signal.default_int_handler
                if earlier is signal.default_int_handler:
                    loader_workers.kill_all()
                earlier(number, inspect.currentframe())
            elif not self.received:
                self.received = number
                if self._alone and not self._is_deferred:
                    stop_now(number)
                if self._alone and number == signal.SIGINT:
                    with suppress(OSError):  # The same Ctrl-C has ended the reader of a pipe.
                        os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to exit at once.\n")

        with handle_stop_signals(handle):
            self._handler = signal.getsignal(signal.SIGTERM)
            try:
                yield
            finally:
                self._handler = None

    @contextmanager
    def listening(self, give_up: Callable[[int], None]) -> Iterator[None]:
        """Calls `give_up` for a second signal, on a thread of its own.

        A signal handler runs only when the training thread next runs Python, which in a stuck collective is never.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # In a script or a notebook, Ctrl-C twice is Python's own KeyboardInterrupt, which never ends the process.
        leaves_ctrl_c = self._alone and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        with ExitStack() as at_last, ExitStack() as undo:
            undo.enter_context(writer)
            undo.callback(writer.shutdown, socket.SHUT_WR)  # Closing is not enough: forks hold it open.
            earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, earlier)
            _listening.set()
            undo.callback(_listening.clear)
            arguments = (self._arrivals(reader, earlier), give_up, leaves_ctrl_c)
            (thread := threading.Thread(target=self._listen, args=arguments, name="signals", daemon=True)).start()
            at_last.callback(thread.join, 1)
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
                elif earlier != -1:  # Pass it on to the descriptor that we replaced, such as an event loop's.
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
