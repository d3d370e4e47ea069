"""Temporary folders that do not outlast a kill for long."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainrig._folder.locks import LEASE, LOCK, Lock

_NAME = re.compile(r"\.[0-9a-f]{32}\.new")


@contextmanager
def scratch_folder(within: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """An empty folder, by default in the system's temporary one. It may be renamed, and is deleted otherwise.

    Those that killed processes have left in the same place are deleted first.
    """
    parent = Path(tempfile.gettempdir() if within is None else within).absolute()
    clear_abandoned(parent)
    outer = _new_name(parent)
    outer.mkdir(0o700 if within is None else 0o777)
    try:
        with Lock(outer / LOCK):
            (outer / "draft").mkdir()
            try:
                yield outer / "draft"
            finally:
                shutil.rmtree(outer / "draft", ignore_errors=True)
    finally:
        shutil.rmtree(outer, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    """What cannot be deleted, such as another user's, stays for its owner's next command."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(parent)):
            with suppress(OSError):
                # One with nothing but its lock's files is being made right now.
                if set(os.listdir(parent / name)) - {LOCK, LEASE} and not Lock(parent / name / LOCK).is_held:
                    # Should its owner live after all, it now fails, and cannot publish a part of its files.
                    shutil.rmtree((parent / name).rename(_new_name(parent)))


def _new_name(parent: Path) -> Path:
    return parent / f".{uuid.uuid4().hex}.new"
