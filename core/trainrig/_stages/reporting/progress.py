"""A progress bar on a terminal or in a notebook, and plain lines in a log file. Both are drawn by time, not by step."""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta

from lightning.pytorch.callbacks import ProgressBar
from rich.cells import cell_len
from rich.text import Text

from trainrig._base.terminal import console, printable, say
from trainrig._build.setup import StageSetup
from trainrig._trainer.reporting.status_line import StatusLine, can_be_drawn

_SHORTEST_BAR, _LONGEST_BAR = 8, 24
_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_VALIDATION_LINES = 2


def described(metrics: Mapping[str, float], most: int = 6) -> str:
    shown = [(name, value) for name, value in metrics.items() if not name.startswith(("lr/", "time/", "memory/"))]
    return "  ".join(f"{name} {value:.4g}" for name, value in shown[:most])


def is_wanted(setup: StageSetup) -> bool:
    has_own_bar = any(isinstance(each, ProgressBar) for each in setup.trainer.callbacks)
    return setup.world.is_rank_zero and not has_own_bar and not setup.stage.turns_off("enable_progress_bar")


class Progress:
    """Draws nothing until `show` is called."""

    def __init__(self, stage: str, status: Callable[[], str]) -> None:
        self._stage, self._status, self._shown = printable(stage), status, False
        self._line: StatusLine | None = None

    def show(self, total: int | None, done: int) -> None:
        self._shown, self._total, self._first, self._drawn_step = True, total, done, done
        self._start = self._drawn = time.monotonic()
        self._line = StatusLine(console()) if can_be_drawn() else None
        self._pause: float = _SECONDS_BETWEEN_DRAWS if self._line else _SECONDS_BETWEEN_LINES
        if self._line:
            self._line.draw(self._bar(done, "", self._line))

    def update(self, step: int, validated: bool = False) -> None:
        if not self._shown:
            return
        pause = min(self._pause, _SECONDS_BETWEEN_VALIDATION_LINES) if validated else self._pause
        is_first_result = validated and self._drawn_step == self._first
        if time.monotonic() - self._drawn >= pause or is_first_result:
            self._draw(step)

    def close(self, step: int) -> None:
        try:
            if self._shown and step > self._drawn_step:
                self._draw(step)
        finally:
            if self._line:
                self._line.close()

    def _draw(self, step: int) -> None:
        self._drawn, self._drawn_step = time.monotonic(), step
        if self._line:
            self._line.draw(self._bar(step, printable(self._status()), self._line))
        else:
            left = f"  {self._time(step)}" if self._total and self._first < step < self._total else ""
            say(f"{self._stage}: step {self._count(step)}  {self._status()}{left}")

    def _bar(self, step: int, status: str, line: StatusLine) -> Text:
        """The step and the time always fit. The status has as many of its items as there is room for."""
        width, count = line.width, self._count(step).rjust(len(self._count(self._total or step)))
        numbers = f" {count}  {self._time(step)}".rstrip()
        text = Text(self._stage)
        text.truncate(max(min(width - len(numbers), width // 4), 1), overflow="crop")
        room = width - text.cell_len - len(numbers)
        if self._total and room > _SHORTEST_BAR:
            length = _LONGEST_BAR if width >= 100 else _SHORTEST_BAR
            done = length * min(step, self._total) // self._total
            full, empty = "━─" if line.has_unicode else "#-"
            text.append(" ").append(full * done, "green").append(empty * (length - done), "dim")
        text.append(numbers)
        for item in filter(None, status.split("  ")):
            if text.cell_len + 2 + cell_len(item) > width:
                break
            text.append(f"  {item}")
        return text

    def _count(self, step: int) -> str:
        return f"{step}/{self._total}" if self._total else str(step)

    def _time(self, step: int) -> str:
        """What is left, or else what has passed."""
        seconds = self._drawn - self._start
        if not self._total or step >= self._total:
            return str(timedelta(seconds=round(seconds)))
        if step == self._first:
            return ""
        return f"{timedelta(seconds=round(seconds / (step - self._first) * (self._total - step)))} left"
