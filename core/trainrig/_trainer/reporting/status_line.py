"""The last line of a terminal or a notebook's cell, drawn over and over."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from rich.console import Console
from rich.text import Text

from trainrig._base.terminal import console
from trainrig._lightning.patches import patched

_NOTEBOOK_WIDTH = 110


def can_be_drawn() -> bool:
    screen = console()
    return (screen.is_terminal and not screen.is_dumb_terminal) or Console().is_jupyter


class StatusLine:
    """It steps aside for whatever else is printed, such as a warning or a debugger's prompt.

    The streams stay the same objects and the cursor stays visible, so pdb keeps its line editing.
    """

    def __init__(self, screen: Console) -> None:
        self._screen, self._stream = screen, sys.stdout
        self._write = self._stream.write
        self._text = Text()
        self._shown_cells = 0
        self._is_line_open = False
        """Someone else has begun a line, and not ended it."""
        self._undo = ExitStack()
        self._is_terminal = self._stream.isatty()  # A notebook's kernel sets FORCE_COLOR, which rich takes for one.
        for stream in {sys.stdout, sys.stderr}:
            if hasattr(stream, "__dict__") and (stream.isatty() or not self._is_terminal):
                self._undo.enter_context(patched(stream, "write", partial(self._step_aside, stream.write)))

    @property
    def width(self) -> int:
        """The last column stays free, as some terminals would start a new line there."""
        return self._screen.size.width - 1 if self._is_terminal else _NOTEBOOK_WIDTH

    @property
    def has_unicode(self) -> bool:
        return not self._screen.options.ascii_only

    def draw(self, text: Text) -> None:
        with self._screen.capture() as styled:
            self._screen.print(text, end="", soft_wrap=True)
        start = "\n" if self._is_line_open else "\r"
        self._put(start + styled.get() + " " * (min(self._shown_cells, self.width) - text.cell_len))
        self._text, self._shown_cells, self._is_line_open = text, text.cell_len, False

    def close(self) -> None:
        """The last state stays on the screen."""
        self._undo.close()
        self.draw(self._text)
        self._put("\n")
        self._shown_cells = 0

    def _step_aside(self, write: Callable[[str], int], text: str) -> int:
        if text:
            if cells := min(self._shown_cells, self.width):
                self._shown_cells = 0
                self._put("\r" + " " * cells + "\r")
            self._is_line_open = not text.endswith(("\n", "\r"))
        return write(text)

    def _put(self, text: str) -> None:
        self._write(text)
        self._stream.flush()
