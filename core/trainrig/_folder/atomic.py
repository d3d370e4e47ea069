"""Replaces files so that a kill or a full disk leaves the old one whole."""

import errno
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"
_SECONDS_FOR_READERS = 60


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Stream to a file beside the target that no other writer has, then sync it and rename it."""
    with staged(target, uuid.uuid4().hex) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staged(target: Path, name: str | None = None) -> Iterator[Path]:
    """A free path beside the target, which becomes the target if all goes well."""
    partial = target.with_name(f".{name or target.name}{PARTIAL}")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        replace(partial, target)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader, such as `engine runs` or a virus scanner, has either file open."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return os.replace(source, target)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def clear_partials(folder: Path) -> None:
    """What writes that were killed have left. The caller has the run's lock."""
    for file in folder.glob(f".*{PARTIAL}"):
        if not file.is_dir():
            file.unlink(missing_ok=True)


def nearest_folder(target: Path) -> Path:
    """The innermost of its parents that exists."""
    return next(each for each in target.absolute().parents if each.exists())


def contents(file: Path) -> bytes | None:
    """None for a file that is missing or cannot be read, for which the caller has another copy to try."""
    try:
        return file.read_bytes()
    except OSError:
        return None


def write_text(target: Path, text: str) -> None:
    with replacing(target) as file:
        file.write(text.encode())


def sync_folder(folder: Path) -> None:
    """Make renames in a folder survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shared file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)
