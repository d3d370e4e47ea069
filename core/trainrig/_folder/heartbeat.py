"""Tracks whether this process makes progress, for the stall timer, and names the file that shows it to others."""

import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainrig._folder.record import error_summary, read_record

FILE = ".progress"
"""In the folder of a run that is training. Its modification time is that of the last progress on any rank."""

LONGEST_PAUSE_SECONDS = 600

_beats = 0
_counters: tuple[weakref.ref[object], ...] = ()
_paused_until = 0.0


def beat() -> None:
    """Report progress that no counter of the Trainer shows. It is cheap enough for every batch."""
    global _beats
    _beats += 1


report_progress = beat
"""Call it while you wait for work that is no stall, such as a download."""


def follow(*counters: object) -> None:
    """Count a change in the `repr` of any of these as progress. They are held weakly, and polled by a thread."""
    global _counters
    _counters = (*(each for each in _counters if each() is not None), *map(weakref.ref, counters))
    beat()


@contextmanager
def stall_timer_paused() -> Iterator[None]:
    """For work that reports no progress until it ends, such as a save. It lasts `LONGEST_PAUSE_SECONDS` at most."""
    global _paused_until
    before, _paused_until = _paused_until, time.monotonic() + LONGEST_PAUSE_SECONDS
    try:
        yield
    finally:
        _paused_until = before
        beat()


def pulse() -> object:
    """A value that changes with any progress. Imports count, since torch makes some that take seconds in a step."""
    return _beats, [repr(each()) for each in _counters], len(sys.modules), min(time.monotonic(), _paused_until)


def last_progress(folder: Path) -> float | None:
    try:
        with (folder / FILE).open("rb") as file:  # NFS answers a bare `stat` from its cache.
            return os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, PermissionError):
        return None


def mark_stalled(folder: Path, error: Exception) -> None:
    """Record the run as failed. This does not take the run's lock, because the process that hangs still holds it."""
    record = read_record(folder)
    if record.status == "running":
        record.status, record.error = "failed", error_summary(error)
        record.write(folder)
