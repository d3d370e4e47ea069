import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from trainrig import RunInfo


class SqliteLogger(Logger):
    """A row for each value, under the run's id, which stays the same through a resume or a move."""

    def __init__(self, run: RunInfo, file: Path | None) -> None:
        super().__init__()
        self.run, self.file = run, file or run.folder.parents[1] / "metrics.sqlite"
        if run.purpose == "train":  # The steps after the checkpoint are about to be trained again.
            self.execute("DELETE FROM metrics WHERE run = ? AND step > ?", [(run.id, run.resumed_step)])

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def version(self) -> str:
        return self.run.version

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's folder has them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.run.purpose in ("train", "evaluate"):
            rows = [(self.run.id, step, name, float(value)) for name, value in metrics.items()]
            self.execute("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?)", rows)

    def execute(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        """One transaction on a connection of its own, so that other runs can write in between."""
        with closing(sqlite3.connect(self.file, timeout=60)) as database, database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS metrics (run, step, name, value, PRIMARY KEY (run, step, name))"
            )
            database.executemany(statement, rows)
