"""Output for people. Users' text is never read as markup or as control codes."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainrig._secrets import hide_secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_log = logging.getLogger("trainrig")


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], hide_secrets(str(text)))


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 10_000  # A log file has no right edge, and a wrapped path cannot be copied.
    return made


def say(text: object, *, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(Text(printable(text), style), soft_wrap=True)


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
