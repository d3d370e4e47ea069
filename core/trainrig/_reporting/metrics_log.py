"""Gathers what is logged during a step into one row, for metrics.jsonl and for every logger."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainrig._errors import RunFailed
from trainrig._reporting.loggers import Loggers
from trainrig._runs import history

_SAVE_EVERY_SECONDS = 5


class MetricsLog:
    def __init__(self, folder: Path, loggers: Loggers, latest: Mapping[str, float], *, is_rank_zero: bool) -> None:
        self.latest = dict(latest)
        self._folder, self._loggers, self._is_rank_zero = folder, loggers, is_rank_zero
        self._pending: dict[str, Any] = {}
        self._with_own_step: list[dict[str, Any]] = []
        self._last_row: dict[str, Any] = {}
        self._saved_at = time.monotonic()

    @contextmanager
    def open(self) -> Iterator[None]:
        if not self._is_rank_zero:
            yield
            return
        self._last_row = next(reversed(history.read_history(self._folder)), {})
        (self._folder / history.FILE).touch()
        with (self._folder / history.FILE).open("r+b", buffering=0) as self._file:
            self._file.seek(0, os.SEEK_END)
            yield

    def note(self, metrics: Mapping[str, Any]) -> None:
        if "step" in metrics:  # As in Lightning, it is the x axis of the values that were logged with it.
            self._with_own_step.append(dict(metrics))
        else:
            self._pending.update(metrics)

    def note_defaults(self, metrics: Mapping[str, Any]) -> None:
        """The engine's own values, which give way to what the module has logged under the same name."""
        self._pending = self._pending | {name: value for name, value in metrics.items() if name not in self._pending}

    def write_row(self, stage: str, epoch: int, step: int) -> dict[str, Any] | None:
        """Returns the row, on rank 0 and if anything was logged."""
        direct = self._loggers.logged_directly
        if not (self._pending or direct or self._with_own_step):
            return None
        groups = [_as_floats(each) for each in self._with_own_step]
        metrics = _as_floats(self._pending)
        values = _as_floats(direct) | {name: value for group in groups for name, value in group.items()} | metrics
        self._pending, self._with_own_step = {}, []
        direct.clear()
        self.latest.update(values)
        if not self._is_rank_zero:
            return None
        row = self._append(history.as_row(stage, epoch, step, values))
        for group in groups:
            own_step = int(group.pop("step"))
            self._loggers.log_metrics(group, own_step)
        if metrics:
            self._loggers.log_metrics(metrics | {"epoch": epoch}, step)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save_loggers()
        return row

    def save_loggers(self) -> None:
        """Done before each checkpoint, so that no logger has a gap after a kill."""
        self._saved_at = time.monotonic()
        self._loggers.save()

    def _append(self, row: dict[str, Any]) -> dict[str, Any]:
        """An epoch that ends unforeseen logs after its last step has a row. That row then grows."""
        last = self._last_row
        is_same_step = all(row[key] == last.get(key) for key in history.OWN_KEYS)
        row = last | row if is_same_step else row
        try:
            if is_same_step:
                self._file.seek(-len(history.as_line(last)), os.SEEK_END)
            self._file.write(history.as_line(row))
            if is_same_step:
                self._file.truncate()
        except OSError as error:
            raise RunFailed(f"cannot write {self._file.name}: {error.strerror}. Mend that, then resume.") from error
        self._last_row = row
        return row


def _as_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}
