"""A process that keeps `stall_seconds` where the watchdog's thread cannot run: in a call that holds Python's lock."""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from trainrig._errors import RunFailed
from trainrig._runs.heartbeat import mark_stalled

_POLL_SECONDS = 0.5
_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


@contextmanager
def sentinel(seconds: float, rank: int) -> Iterator[Callable[[Path | None], None]]:
    """Gives a function that must be called at least every `seconds`, with the run's folder if there is one."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(seconds), str(rank)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert process.stdin is not None
    pipe = process.stdin

    def reassure(folder: Path | None) -> None:
        with suppress(BrokenPipeError, ValueError):  # It has been ended, with the job or the run.
            pipe.write(os.fsencode(folder or "") + b"\0")

    faulthandler.register(signal.SIGVTALRM, file=2)
    try:
        yield reassure
    finally:
        process.kill()  # Closing the pipe would not do: forked processes hold it open.
        process.communicate()
        faulthandler.unregister(signal.SIGVTALRM)


def _main(parent_id: int, seconds: float, rank: int) -> None:
    heard, silence = b"\0", 0.0
    while silence < seconds:
        is_readable = select.select([0], [], [], _POLL_SECONDS)[0]
        if os.getppid() != parent_id:
            return
        if is_readable:
            if not (more := os.read(0, 65536)):
                return
            heard, silence = b"\0".join((heard + more).split(b"\0")[-2:]), 0.0
        elif psutil.Process(parent_id).status() not in _HALTED:
            silence += _POLL_SECONDS

    error = RunFailed(f"the run has stalled: rank {rank} is in a call that holds Python's lock, past stall_seconds.")
    try:
        os.kill(parent_id, signal.SIGVTALRM)
        time.sleep(_POLL_SECONDS)
        if folder := heard.partition(b"\0")[0]:
            mark_stalled(Path(os.fsdecode(folder)), error)
        print(f"The run failed: {error}", file=sys.stderr)
    finally:
        os.kill(parent_id, signal.SIGKILL)


if __name__ == "__main__":
    _main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
