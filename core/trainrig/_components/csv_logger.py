"""metrics.csv: one row for each step, one column for each metric."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from trainrig import RunInfo
from trainrig._components.csv_text import csv_text


class CsvLogger(Logger):
    def __init__(self, run: RunInfo) -> None:
        super().__init__()
        self._run, self._file = run, run.folder / "metrics.csv"
        self._columns: list[str] | None = None
        self._pending: dict[int, dict[str, float]] = {}
        self._written = run.resumed_step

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
        """config.yaml has them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = max(self._pending, default=self._written) if step is None else step
        self._pending.setdefault(step, {}).update({csv_text(name): value for name, value in metrics.items()})

    def save(self) -> None:
        rows = [{**values, "step": step} for step, values in sorted(self._pending.items())]
        names = list(dict.fromkeys(name for row in rows for name in row))
        is_appendable = self._columns and set(names) <= set(self._columns)
        if is_appendable and all(step > self._written for step in self._pending):
            with self._file.open("a", encoding="utf-8", newline="") as file:
                file.write(self._formatted(rows, header=False))
        else:
            self._rewrite(rows, names)
        self._written, self._pending = max([self._written, *self._pending]), {}

    def finalize(self, status: str) -> None:
        self.save()

    def _rewrite(self, rows: list[dict[str, Any]], names: list[str]) -> None:
        """For a new column, a step that has a row already, and to drop the steps that a resume repeats."""
        text = self._file.read_bytes().decode(errors="replace") if self._file.is_file() else ""
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        kept: dict[int, dict[str, Any]] = {int(row["step"]): row for row in reader if int(row["step"]) <= self._written}
        for row in rows:
            kept.setdefault(row["step"], {}).update(row)
        self._columns = list(dict.fromkeys(["step", "epoch", *(reader.fieldnames or ()), *names]))
        draft = self._file.with_name(f".{self._file.name}.partial")
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(self._formatted((kept[step] for step in sorted(kept)), header=True))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file)

    def _formatted(self, rows: Iterable[dict[str, Any]], header: bool) -> str:
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, self._columns or ())
        if header:
            writer.writeheader()
        writer.writerows(
            {key: value.item() if hasattr(value, "item") else value for key, value in row.items()} for row in rows
        )
        return text.getvalue()
