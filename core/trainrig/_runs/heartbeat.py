"""The signs that this process is getting on, and the file by which other processes see them."""

import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainrig._runs.record import error_summary, read_record

FILE = ".progress"
"""In the folder of a run that is training. Its modification time is that of the last progress on any rank."""

EXCUSED_SECONDS = 600

_beats = 0
_counters: tuple[weakref.ref[object], ...] = ()
_excused_until = 0.0


def beat() -> None:
    """Report progress that no counter of the Trainer shows. It is cheap enough for every batch."""
    global _beats
    _beats += 1


def follow(*counters: object) -> None:
    """For as long as they live, a change in the `repr` of one is progress. So a step pays nothing for being watched."""
    global _counters
    _counters = (*(each for each in _counters if each() is not None), *map(weakref.ref, counters))
    beat()


@contextmanager
def excused() -> Iterator[None]:
    """Work that gives no sign until it ends, such as a save, counts as progress for `EXCUSED_SECONDS`."""
    global _excused_until
    before, _excused_until = _excused_until, time.monotonic() + EXCUSED_SECONDS
    try:
        yield
    finally:
        _excused_until = before
        beat()


def pulse() -> object:
    """A value that changes with any progress. Imports count, since torch makes some that take seconds in a step."""
    return _beats, [repr(each()) for each in _counters], len(sys.modules), min(time.monotonic(), _excused_until)


def last_progress(folder: Path) -> float | None:
    try:
        with (folder / FILE).open("rb") as file:  # NFS answers a bare `stat` from its cache.
            return os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, PermissionError):
        return None


def mark_stalled(folder: Path, error: Exception) -> None:
    """Without the run's lock, which the process that hangs still has."""
    record = read_record(folder)
    if record.status == "running":
        record.status, record.error = "failed", error_summary(error)
        record.write(folder)
