"""Files that a command writes where the user says, such as predictions and plots."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainrig._base.errors import ConfigError
from trainrig._folder import attempts, history, record
from trainrig._folder.atomic import contents, replace
from trainrig._folder.folder import RANKING, is_sweep
from trainrig._folder.locks import LOCK
from trainrig._folder.scratch import scratch_folder
from trainrig._folder.storage import refuse_url

_LISTING = ".outputs"
"""In a run or a sweep: the files in it that such commands have written, and so may replace."""
_MARK = "user.trainrig.output"
"""Elsewhere, an output has its size and time in this attribute, or else in a hidden file beside it."""
_STILL_TO_COME = (record.FILE, history.FILE, attempts.FILE, "metrics.csv", RANKING, "checkpoints", "source", "trials")


def refuse_own_file(file: Path, flag: str) -> None:
    """Raise if the file belongs to a run. Loggers and plugins keep files there too, so any that exists counts."""
    refuse_url(file, flag)
    for place in dict.fromkeys((file.parent.resolve() / file.name, file.resolve())):
        if holder := _holder_of(place):
            name = place.relative_to(holder)
            if name.parts[0].lower() in _STILL_TO_COME or (place.exists() and not _is_listed(holder, name)):
                raise ConfigError(f"{flag}: {file} belongs to {holder}, and is left as it is. Give another path.")


def is_replaceable(file: Path) -> bool:
    """Whether nothing is lost with it: it is absent, empty, or an earlier output that nobody has changed since."""
    if not file.exists() or file.stat().st_size == 0:
        return True
    if holder := _holder_of(place := file.parent.resolve() / file.name):
        return _is_listed(holder, place.relative_to(holder))
    if sys.platform == "linux":
        with suppress(OSError):  # It has no such attribute.
            return os.getxattr(file, _MARK) == _stamp(file)
    return contents(_mark_beside(file)) == _stamp(file)


@contextmanager
def writing_output(file: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all, whoever else writes it at the same time."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(file.parent) as scratch:
        with (scratch / file.name).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        place = file.parent.resolve() / file.name
        if (holder := _holder_of(place)) and not _is_listed(holder, name := place.relative_to(holder)):
            with (holder / _LISTING).open("ab") as listing:
                listing.write(os.fsencode(name) + b"\0")
        if holder is None:
            _mark(scratch / file.name, file)
        replace(scratch / file.name, file)


def _mark(draft: Path, file: Path) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # The file system has no attributes.
            return os.setxattr(draft, _MARK, _stamp(draft))
    _mark_beside(file).write_bytes(_stamp(draft))


def _mark_beside(file: Path) -> Path:
    return file.with_name(f".{file.name}.trainrig")


def _stamp(file: Path) -> bytes:
    status = file.stat()
    return b"%d %d" % (status.st_size, status.st_mtime_ns)


def _holder_of(file: Path) -> Path | None:
    return next((each for each in file.parents if _is_surely_run(each) or is_sweep(each)), None)


def _is_surely_run(folder: Path) -> bool:
    """A project may have a run.json of its own."""
    return record.is_run(folder) and any(os.path.exists(folder / name) for name in (LOCK, history.FILE))


def _is_listed(holder: Path, name: Path) -> bool:
    return os.fsencode(name) in (contents(holder / _LISTING) or b"").split(b"\0")
