"""Follows a run's metrics.jsonl as it grows."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Value(NamedTuple):
    name: str
    value: float
    step: int


class History:
    def __init__(self, folder: Path) -> None:
        self.names: set[str] = set()
        """Those of all the values that were read."""
        self._file = folder / "metrics.jsonl"
        self._offset = 0

    def values(self, up_to: float) -> Iterator[Value]:
        """Those since the last call. Its last row is given again, because the engine may have added to it."""
        if not self._file.is_file():
            return
        with self._file.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    logging.getLogger("trainrig").warning("%s has a damaged line, which MLflow lacks.", self._file)
                    continue
                step = row.pop("step")
                if step > up_to:
                    return
                self._offset = file.tell() - len(line)
                del row["stage"]
                self.names.update(row)
                for name, value in row.items():
                    yield Value(name, math.nan if value is None else value, step)

    def rewind(self) -> None:
        self._offset = 0
