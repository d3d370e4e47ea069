"""The signs that this process is getting on, and the file by which other processes see them."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from trainrig._runs.record import error_summary, read_record

FILE = ".progress"
"""In the folder of a run that is training. Its modification time is that of the last progress on any rank."""

_beats = 0
_counters: Callable[[], object] = tuple


def beat() -> None:
    """Report progress that no counter of the Trainer shows. It is cheap enough for every batch."""
    global _beats
    _beats += 1


def follow(counters: Callable[[], object]) -> None:
    """From now on, a change in what `counters` returns is progress. Another thread calls it."""
    global _counters
    _counters = counters
    beat()


def pulse() -> object:
    """A value that changes with any progress. Imports count, since torch makes some that take seconds in a step."""
    return _beats, _counters(), len(sys.modules)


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
