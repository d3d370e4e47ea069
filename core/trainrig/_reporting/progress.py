"""A progress bar on a terminal, and plain lines in a log file. Both are drawn by time, not by step."""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta

from rich import progress

from trainrig._terminal import console, printable, say

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_VALIDATION_LINES = 2


def described(metrics: Mapping[str, float], most: int = 6) -> str:
    shown = [(name, value) for name, value in metrics.items() if not name.startswith(("lr/", "time/", "memory/"))]
    return "  ".join(f"{name} {value:.4g}" for name, value in shown[:most])


class Progress:
    """Draws nothing until `show` is called."""

    def __init__(self, stage: str, status: Callable[[], str]) -> None:
        self._stage, self._status, self._shown = printable(stage), status, False
        self._bar: progress.Progress | None = None

    def show(self, total: int | None, done: int) -> None:
        self._shown, self._total, self._first, self._drawn_step = True, total, done, done
        self._start = self._drawn = time.monotonic()
        self._pause: float = _SECONDS_BETWEEN_LINES
        if (screen := console()).is_terminal:
            self._pause = _SECONDS_BETWEEN_DRAWS
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=screen,
                auto_refresh=False,
            )
            self._task = self._bar.add_task(self._stage, total=total, completed=done, status="")
            self._bar.start()

    def update(self, step: int, validated: bool = False) -> None:
        if not self._shown:
            return
        pause = min(self._pause, _SECONDS_BETWEEN_VALIDATION_LINES) if validated else self._pause
        is_first_result = validated and self._drawn_step == self._first
        if time.monotonic() - self._drawn >= pause or is_first_result:
            self._draw(step)

    def close(self, step: int) -> None:
        if self._shown and step > self._drawn_step:
            self._draw(step)
        if self._bar:
            self._bar.stop()

    def _draw(self, step: int) -> None:
        self._drawn, self._drawn_step = time.monotonic(), step
        if self._bar:
            self._bar.update(self._task, completed=step, status=printable(self._status()), refresh=True)
            return
        line = f"{self._stage}: step {step}" + (f"/{self._total}" if self._total else "") + f"  {self._status()}"
        if self._total and self._first < step < self._total:
            left = (self._drawn - self._start) / (step - self._first) * (self._total - step)
            line += f"  {timedelta(seconds=round(left))} left"
        say(line)
