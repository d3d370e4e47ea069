"""Creates, finds and locks run folders."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainrig._errors import ConfigError
from trainrig._runs.record import RunRecord, error_summary, read_record

_LOCK = ".lock"
_locked_here: set[Path] = set()


def runs_in(parent: Path) -> list[Path]:
    """The versions of one run name."""
    return sorted(file.parent for file in parent.glob("*/run.json") if not file.parent.name.endswith(".new"))


def newest(parent: Path) -> Path | None:
    return max(runs_in(parent), key=lambda folder: read_record(folder).created, default=None)


def with_id(parent: Path, run_id: str) -> Path | None:
    """Read as text, so that a damaged neighbour does not matter."""
    return next((each for each in runs_in(parent) if run_id.encode() in (each / "run.json").read_bytes()), None)


def refuse_existing(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and a run is never overwritten. Add --resume, or choose another version.")


def create(parent: Path, version: str | None, fill: Callable[[Path], None]) -> Path:
    """Fill a folder under another name and rename it, so that a run folder is whole or absent."""
    draft = parent / f".{uuid.uuid4().hex}.new"
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise ConfigError(f"cannot create {parent}: {error.strerror}. Choose another work_dir.") from None
    try:
        fill(draft)
        while True:
            taken = [int(entry.name[1:]) for entry in parent.iterdir() if re.fullmatch(r"v[0-9]+", entry.name)]
            folder = parent / (version or f"v{max(taken, default=-1) + 1}")
            try:
                return draft.rename(folder)
            except OSError:
                if version:
                    refuse_existing(folder)
                if version or not folder.exists():  # Otherwise another run took this number just now.
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def discard(folder: Path) -> None:
    """Remove a run that never took a step, and the folders that held nothing else."""
    shutil.rmtree(folder)
    with suppress(OSError):  # They hold other runs.
        folder.parent.rmdir()
        folder.parent.parent.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=2)  # Long enough to outlast `engine runs` looking in.
    except Timeout:
        raise ConfigError(f"another process is training {folder}. Wait for it, or stop it.") from None
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}.") from None
    _locked_here.add(path := folder.resolve())
    try:
        yield
    finally:
        _locked_here.discard(path)
        lock.release()


def has_just_ended_here(folder: Path) -> bool:
    """Plugins hear of a run's end while its process still has the lock."""
    return folder.resolve() in _locked_here and read_record(folder).status != "running"


def current_record(folder: Path) -> RunRecord:
    """The record, in which a run that was killed shows as interrupted."""
    record = read_record(folder)
    if record.status == "running" and not _is_locked(folder):
        record = read_record(folder)  # It may have finished meanwhile.
        if record.status == "running":
            record.status = "interrupted"
    return record


def _is_locked(folder: Path) -> bool:
    if not (folder / _LOCK).exists():
        return False
    if not os.access(folder / _LOCK, os.W_OK):
        return True  # Someone else's run: its record is all there is to go by.
    try:
        with FileLock(folder / _LOCK, timeout=0):
            return False
    except Timeout:
        return True


def mark_failed(folder: Path, error: Exception) -> None:
    try:
        with locked(folder):
            record = read_record(folder)
            if record.status in ("running", "failed"):  # Otherwise this attempt never got as far as training.
                record.status, record.error = "failed", error_summary(error)
                record.write(folder)
    except (ConfigError, OSError) as trouble:
        error.add_note(f"The run could not be marked as failed: {trouble}")
