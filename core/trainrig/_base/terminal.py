"""Output for people. Users' text is never read as markup or as control codes.

rich is imported on first use. Its import draws a random number, which must come when it would in a user's own script.
"""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from trainrig._base.secrets import hide_secrets

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GONE = (errno.EPIPE, errno.EIO)
"""What a pipe without a reader answers, and a terminal that has been closed."""
_log = logging.getLogger("trainrig")


def printable(text: object) -> str:
    """The text without secrets or control codes."""
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], hide_secrets(str(text)))


def console(stderr: bool = False) -> "Console":
    """rich's console, with markup off."""
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = 10_000  # A log file has no right edge, and a wrapped path cannot be copied.
    return made


def say(text: object, *, style: str = "", stderr: bool = False) -> None:
    """Print a line. Secrets, markup and control codes do not get through."""
    from rich.text import Text

    console(stderr).print(Text(printable(text), style), soft_wrap=True)


def say_items(opening: str, items: Iterable[str], gap: str = " ") -> None:
    say(in_lines(opening, items, console().width, gap))


def in_lines(opening: str, items: Iterable[str], width: int, gap: str = " ") -> str:
    """`opening` and then the items, wrapped at `width`. Further lines are indented past the opening."""
    from rich.cells import cell_len

    lines = [""]
    for item in items:
        if lines[-1] and cell_len(opening + lines[-1] + gap + item) > width:
            lines.append("")
        lines[-1] += gap + item if lines[-1] else item
    return opening + f"\n{' ' * cell_len(opening)}".join(lines)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console().print(table)


def show_profile(subject: str, steps: int, seconds: Mapping[str, float]) -> None:
    """`seconds` has the parts of a step, the largest first."""
    say(f"Where the time of {subject} went, over {steps} steps:")
    total = sum(seconds.values()) or 1
    rows = [(name, f"{each / max(steps, 1) * 1e3:.3f}", f"{each / total:.1%}") for name, each in seconds.items()]
    show_table(("part", "ms a step", "share"), rows)
    if next(iter(seconds), None) == "data":
        say("Loading data takes longest. Raise data.num_workers, or do less for each sample.")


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


def open_closed_streams() -> None:
    """Put the null device in place of a standard stream that is closed.

    Otherwise the next file or socket would take its descriptor, and get whatever C code prints.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It takes the lowest that is free.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115


def forgive_output_errors(*, in_run: bool = True) -> dict[io.FileIO, Any]:
    """Drop what stdout and stderr cannot take, instead of raising in whoever prints. Returns what it has replaced.

    Outside a run, that holds only where the reader has gone: a listing that a full disk has cut short must fail.
    The change is to the file under each stream, so it also holds for code that has kept a reference to the stream.
    """
    replaced = {}
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)
        if isinstance(file, io.FileIO) and file not in replaced and not getattr(file.write, "in_run", False):
            replaced[file], vars(file)["write"] = file.write, _ForgivingWrite(file, in_run)
    return replaced


@contextmanager
def output_errors_forgiven() -> Iterator[None]:
    open_closed_streams()
    replaced = forgive_output_errors()
    try:
        yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(ValueError):  # It has been closed.
                stream.flush()
        for file, write in replaced.items():
            del vars(file)["write"]
            if isinstance(write, _ForgivingWrite):
                vars(file)["write"] = write


class _ForgivingWrite:
    def __init__(self, file: io.FileIO, in_run: bool) -> None:
        self._file, self.in_run, self._has_failed = file, in_run, False

    def __call__(self, data: Any) -> int:
        try:
            written = io.FileIO.write(self._file, data)
        except OSError as error:
            if error.errno is None:  # A signal's handler has raised it.
                raise
            if error.errno not in _GONE and not self.in_run:
                error.filename = "the standard error" if self._file.fileno() == 2 else "the standard output"
                self.in_run = self._has_failed = True  # Python tries again as it exits.
                raise
            self._drop(error)
            written = None
        return len(data) if written is None else written

    def _drop(self, error: OSError) -> None:
        if error.errno in _GONE:  # Unlike a full disk, it is gone for good, also for C code.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._file.fileno())
        if self.in_run and not self._has_failed:
            self._has_failed = True
            with suppress(OSError):  # stderr may be what has failed.
                os.write(2, f"Output is being lost: {error.strerror}. The run goes on.\n".encode())
