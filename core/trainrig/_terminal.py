"""Output for people. Users' text is never read as markup or as control codes."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainrig._secrets import hide_secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_log = logging.getLogger("trainrig")


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], hide_secrets(str(text)))


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = 10_000  # A log file has no right edge, and a wrapped path cannot be copied.
    return made


def say(text: object, *, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(Text(printable(text), style), soft_wrap=True)


def say_items(opening: str, items: Iterable[str], gap: str = " ") -> None:
    """On as many lines as they need, each indented as far as the first."""
    width, lines = console().width, [""]
    for item in items:
        if lines[-1] and cell_len(opening + lines[-1] + gap + item) > width:
            lines.append("")
        lines[-1] += gap + item if lines[-1] else item
    say(opening + f"\n{' ' * cell_len(opening)}".join(lines))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console().print(table)


def notice(message: str) -> None:
    """Tell the user something that does not stop the run."""
    _log.warning("%s", printable(message))


@contextmanager
def notices_once(*, silent: bool = False) -> Iterator[None]:
    """Drop repeats of a notice, or all notices on a process that does not speak for the run."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = len(seen)
        seen.add(record.getMessage())
        return not silent and len(seen) > known

    _log.addFilter(is_new)
    try:
        yield
    finally:
        _log.removeFilter(is_new)


def forgive_output_errors() -> list[io.FileIO]:
    """Drop what stdout and stderr cannot take, instead of raising in whoever prints. Returns the files changed.

    The change is to the file under each stream, so it also holds for code that has kept a reference to the stream.
    """
    changed = []
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)
        if isinstance(file, io.FileIO) and "write" not in vars(file):
            vars(file)["write"] = _ForgivingWrite(file)
            changed.append(file)
    return changed


@contextmanager
def output_errors_forgiven() -> Iterator[None]:
    changed = forgive_output_errors()
    try:
        yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(ValueError):  # It has been closed.
                stream.flush()
        for file in changed:
            del vars(file)["write"]


class _ForgivingWrite:
    def __init__(self, file: io.FileIO) -> None:
        self._file, self._has_failed = file, False

    def __call__(self, data: Any) -> int:
        try:
            written = io.FileIO.write(self._file, data)
        except OSError as error:
            if error.errno is None:  # A signal's handler has raised it.
                raise
            self._drop(error)
            written = None
        return len(data) if written is None else written

    def _drop(self, error: OSError) -> None:
        if error.errno in (errno.EPIPE, errno.EIO):  # Unlike a full disk, it is gone for good, also for C code.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._file.fileno())
        if not self._has_failed:
            self._has_failed = True
            with suppress(OSError):  # stderr may be what has failed.
                os.write(2, f"Output is being lost: {error.strerror}. The run goes on.\n".encode())
