"""Gathers what is logged during a step into one row, for metrics.jsonl and for every logger."""

import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainrig._base.errors import RunFailed
from trainrig._folder import history
from trainrig._trainer.reporting.loggers import Loggers

_SAVE_EVERY_SECONDS = 5


class MetricsLog:
    def __init__(self, folder: Path, loggers: Loggers, latest: Mapping[str, float], *, is_rank_zero: bool) -> None:
        self.latest = dict(latest)
        self._folder, self._loggers, self._is_rank_zero = folder, loggers, is_rank_zero
        self._pending: dict[str, Any] = {}
        self._with_own_step: list[dict[str, Any]] = []
        self._mark = history.Mark()
        self._last_line = b""
        self._for_spare: list[bytes] = []
        """They are written in batches, which keeps that cost out of the step."""
        self._saved_at = time.monotonic()

    @contextmanager
    def open(self) -> Iterator[None]:
        if not self._is_rank_zero:
            yield
            return
        lines = history.read_lines(self._folder)
        self._mark, self._last_line = history.Mark.of(lines), lines[-1] if lines else b""
        if lines:
            history.write_spare(self._folder, lines[:-1])  # The last one may still grow.
        (self._folder / history.FILE).touch()
        with (
            (self._folder / history.FILE).open("r+b", buffering=0) as self._file,
            (self._folder / history.SPARE).open("ab", buffering=0) as self._spare,
        ):
            self._end = self._file.seek(0, os.SEEK_END)
            try:
                yield
            finally:
                self._close_last_row()
                with suppress(
                    RunFailed
                ):  # metrics.jsonl has the rows, and a full disk must not hide why the run ended.
                    self._write_spare()

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._mark))

    def forget_pending(self) -> None:
        """A resume runs the start hooks again, and what they log is in an earlier row."""
        self._pending, self._with_own_step = {}, []
        self._loggers.logged_directly.clear()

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
        self._loggers.services.row_logged(row)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save_loggers()
        return row

    def save_loggers(self) -> None:
        """Done before each checkpoint, so that no logger has a gap after a kill."""
        self._saved_at = time.monotonic()
        self._write_spare()
        self._loggers.save()

    def _append(self, row: dict[str, Any]) -> dict[str, Any]:
        """An epoch that ends unforeseen logs after its last step has a row. That row then grows."""
        mark, last = self._mark, self._mark.last or {}
        if all(row[key] == last.get(key) for key in history.OWN_KEYS):
            row, replaced = last | row, self._last_line
            mark = history.Mark(mark.rows, row, mark.checksum)
        else:
            replaced = b""
            mark = history.Mark(mark.rows + 1, row, zlib.crc32(self._last_line, mark.checksum))
        line, start = history.as_line(row), self._end - len(replaced)
        try:
            self._write_at(start, line, cuts=len(line) < len(replaced))
        except OSError as error:
            with suppress(OSError):  # A resume drops the half line too.
                self._write_at(start, replaced, cuts=True)
            raise RunFailed(f"cannot write {self._file.name}: {error.strerror}. Mend that, then resume.") from error
        if not replaced:
            self._close_last_row()
        self._mark, self._last_line, self._end = mark, line, start + len(line)
        return dict(row)

    def _close_last_row(self) -> None:
        if self._last_line:
            self._for_spare.append(history.as_spare_line(self._mark.rows, self._last_line))

    def _write_spare(self) -> None:
        data, self._for_spare = b"".join(self._for_spare), []
        try:
            while data:
                data = data[self._spare.write(data) :]
        except OSError as error:
            raise RunFailed(f"cannot write {self._spare.name}: {error.strerror}. Mend that, then resume.") from error

    def _write_at(self, start: int, line: bytes, *, cuts: bool) -> None:
        self._file.seek(start)
        while line:  # A disk that is nearly full takes a part, and reports no error.
            line = line[self._file.write(line) :]
        if cuts:
            self._file.truncate()


def _as_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}
