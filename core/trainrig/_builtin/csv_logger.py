"""metrics.csv: one row for each step, one column for each metric."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from trainrig import Run, RunInfo, csv_text, replacing


class CsvLogger(Logger):
    def __init__(self, run: RunInfo) -> None:
        super().__init__()
        self._run, self._file = run, run.folder / "metrics.csv"
        self._columns: list[str] = []
        self._pending: dict[int, dict[str, float]] = {}
        self._written = run.resumed_step
        history = Run(run.folder).history if self._file.is_file() else []
        self._own_steps = {int(step) for row in history if (step := row.get("metrics/step")) is not None}
        """The steps that the user has set with `self.log("step", x)`. A resume keeps their rows, however high."""
        self._size = self._last_start = -1
        self._last_row: dict[str, Any] = {}
        self._has_late_rows = False

    @property
    def name(self) -> str:
        return self._run.name

    @property
    def version(self) -> str:
        return self._run.version

    @property
    def save_dir(self) -> str:
        return str(self._run.folder)

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    def root_dir(self) -> str:
        return self.save_dir

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since the run's config.yaml has them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = max(self._pending, default=self._written) if step is None else step
        self._pending.setdefault(step, {}).update({csv_text(name): value for name, value in metrics.items()})

    def save(self) -> None:
        rows = [{**values, "step": step} for step, values in sorted(self._pending.items())]
        names = list(dict.fromkeys(name for row in rows for name in row))
        is_untouched = self._file.is_file() and self._file.stat().st_size == self._size
        if not (is_untouched and set(names) <= set(self._columns)):
            self._rewrite(rows, names)
        elif rows:
            self._append(rows)
        self._written, self._pending = max([self._written, *self._pending]), {}

    def finalize(self, status: str) -> None:
        self.save()
        if self._has_late_rows:
            self._rewrite([], [])

    def _append(self, rows: list[dict[str, Any]]) -> None:
        """The last row grows in place. Values for an earlier step get a row apart, until the next rewrite."""
        last, start = self._last_row, self._size
        if more := next((row for row in rows if row["step"] == last.get("step")), None):
            rows = [last | more, *(row for row in rows if row is not more)]
            start = self._last_start
        self._has_late_rows |= any(row["step"] <= self._written for row in rows[bool(more) :])
        with self._file.open("r+b") as file:
            file.seek(start)
            file.write(self._formatted(rows, header=False))
            self._note_end(file.truncate(), rows[-1])

    def _rewrite(self, rows: list[dict[str, Any]], names: list[str]) -> None:
        """For a new column, to merge the rows of one step, and to drop the steps that a resume repeats."""
        text = self._file.read_bytes().decode(errors="replace") if self._file.is_file() else ""
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        kept: dict[int, dict[str, Any]] = {}
        for row in [
            *(row for row in reader if (at := int(row["step"])) <= self._written or at in self._own_steps),
            *rows,
        ]:
            step = int(row["step"])
            kept.setdefault(step, {}).update({name: value for name, value in row.items() if value != ""}, step=step)
        self._columns = list(dict.fromkeys(["step", "epoch", *(reader.fieldnames or ()), *names]))
        with replacing(self._file) as file:
            size = file.write(self._formatted((kept[step] for step in sorted(kept)), header=True))
        self._note_end(size, kept[max(kept)] if kept else {})
        self._has_late_rows = False

    def _note_end(self, size: int, last_row: dict[str, Any]) -> None:
        self._size, self._last_row = size, last_row
        self._last_start = size - len(self._formatted([last_row], header=False))

    def _formatted(self, rows: Iterable[dict[str, Any]], header: bool) -> bytes:
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, self._columns)
        if header:
            writer.writeheader()
        writer.writerows(
            {key: value.item() if hasattr(value, "item") else value for key, value in row.items()} for row in rows
        )
        return text.getvalue().encode()
