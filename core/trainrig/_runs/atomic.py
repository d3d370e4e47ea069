"""Replaces files so that a kill or a full disk leaves the old one whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Stream to a file beside the target, then sync it and rename it."""
    with staged(target) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A free path beside the target, which becomes the target if all goes well."""
    partial = target.with_name(f".{target.name}{PARTIAL}")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        os.replace(partial, target)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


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
