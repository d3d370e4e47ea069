"""A process that enforces `stall_seconds` when the watchdog's thread cannot run, because a stuck call holds the GIL."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from trainrig._base.errors import RunFailed
from trainrig._folder.heartbeat import mark_stalled
from trainrig._processes.children import ChildProcess, connect_to_parent

_POLL_SECONDS = 0.5
_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


@contextmanager
def sentinel(seconds: float, rank: int) -> Iterator[Callable[[Path | None], None]]:
    """Yields `ping`, which must be called at least every `seconds`, with the run's folder if there is one."""
    process, sending = ChildProcess(__name__, str(os.getpid()), str(seconds), str(rank)), threading.Lock()

    def ping(folder: Path | None) -> None:
        with sending, suppress(OSError):  # The sentinel has been ended, with the job or the run.
            process.connection.send(folder)

    faulthandler.register(signal.SIGVTALRM, file=2)
    try:
        yield ping
    finally:
        process.kill()  # This ends a ping that is blocked, and so frees the lock.
        with sending:
            process.close()
        faulthandler.unregister(signal.SIGVTALRM)


def _main(parent_id: int, seconds: float, rank: int) -> None:
    pings, folder, silence = connect_to_parent(), None, 0.0
    while silence < seconds:
        if pings.poll(_POLL_SECONDS):
            folder, silence = pings.recv(), 0.0
        elif psutil.Process(parent_id).status() not in _HALTED:
            silence += _POLL_SECONDS

    error = RunFailed(f"the run has stalled: rank {rank} is in a call that holds Python's lock, past stall_seconds.")
    try:
        os.kill(parent_id, signal.SIGVTALRM)  # faulthandler prints the stacks, and needs no GIL.
        time.sleep(_POLL_SECONDS)
        if folder:
            mark_stalled(folder, error)
        print(f"The run failed: {error}", file=sys.stderr)
    finally:
        os.kill(parent_id, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(EOFError, psutil.NoSuchProcess):  # The run has ended.
        _main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
