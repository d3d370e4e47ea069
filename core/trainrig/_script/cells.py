"""A notebook's cells. One that is run again after its fit has stopped is a new attempt at the same fits."""

import inspect
import sys
from dataclasses import dataclass, field


@dataclass
class Cell:
    source: object
    execution: object
    fits_before: int
    searches_before: int
    versions: list[tuple[str, int]] = field(default_factory=list)
    """For each logger that has taken one in this cell: its folder, and its place among those there."""
    earlier_versions: list[tuple[str, int]] = field(default_factory=list)
    """Those of the attempt before, until new loggers have taken them."""
    error_id: int | None = None
    """The id of what its latest fit raised. The error itself would keep the model's memory."""

    @property
    def has_ended_in_error(self) -> bool:
        """Whether its fit's error was the last to reach the shell, so that the cell has not caught it."""
        return self.error_id == id(getattr(sys, "last_value", None))


def running_cell() -> tuple[object, object]:
    """What stays the same when it is run again, and what does not. A script is one cell, which runs once."""
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()) and shell.history_manager:
        cells = shell.history_manager.input_hist_raw
        return cells[-1], len(cells)
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame and frame.f_code, frame
