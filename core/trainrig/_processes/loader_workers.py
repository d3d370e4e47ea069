"""Reaches the loader workers of a run that is stuck: to show their stacks, or to kill them."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from itertools import dropwhile
from typing import Any
from weakref import WeakSet

from trainrig._base.terminal import say

started: WeakSet[Any] = WeakSet()


def kill_all() -> None:
    """Call it on the main thread. torch's own shutdown would wait five seconds for each worker that is stuck."""
    with ExitStack() as undo:
        if hasattr(signal, "SIGCHLD"):  # torch's handler raises when a worker is killed. Windows has none.
            handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            undo.callback(signal.signal, signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
        for worker in started & set(multiprocessing.active_children()):
            worker.kill()
            worker.join(1)


def show_stacks() -> None:
    """Each worker that is in the middle of a batch prints where. The trainer's own stack shows only that it waits."""
    if hasattr(signal, "SIGURG"):
        for worker in started & set(multiprocessing.active_children()):
            with suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGURG)  # A worker that is still starting ignores it.


def answer_stack_requests() -> None:
    """Call it in a worker, on the thread that reads batches."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])  # So that only the new thread's `sigwait` receives it.
    threading.Thread(target=_show_stack_when_asked, args=(threading.get_ident(),), daemon=True).start()


def _show_stack_when_asked(thread: int) -> None:
    while signal.sigwait([signal.SIGURG]):
        stack = traceback.extract_stack(sys._current_frames()[thread])
        if in_batch := list(dropwhile(lambda frame: frame.name != "fetch", stack)):  # torch's name for reading one.
            heading = f"Stack of a loader worker, process {os.getpid()} (most recent call last):\n"
            say(heading + "".join(traceback.format_list(in_batch)).rstrip(), stderr=True)
