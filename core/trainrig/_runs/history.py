"""metrics.jsonl: one object for each step at which something was logged."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig._errors import ConfigError
from trainrig._runs.atomic import replacing
from trainrig._terminal import notice

FILE = "metrics.jsonl"
OWN_KEYS = ("stage", "epoch", "step")

Row = dict[str, Any]


@dataclass(frozen=True)
class Mark:
    """How far the file had come. A checkpoint holds one, so that a resume sees what has been lost."""

    rows: int = 0
    last: Row | None = None
    """It may grow after the checkpoint, so it is kept whole."""
    checksum: int = 0
    """Of the rows before the last."""

    @classmethod
    def of(cls, rows: list[Row]) -> "Mark":
        return cls(len(rows), rows[-1], zlib.crc32(b"".join(map(as_line, rows[:-1])))) if rows else cls()


def as_row(stage: str, epoch: int, step: int, metrics: Mapping[str, float]) -> Row:
    row: Row = {"stage": stage, "epoch": epoch, "step": step}
    for name, value in metrics.items():
        row[f"metrics/{name}" if name in OWN_KEYS else name] = value if math.isfinite(value) else None
    return row


def as_line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


def latest_metrics(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    latest = {name: value for row in rows for name, value in row.items() if name not in OWN_KEYS}
    return {name: math.nan if value is None else value for name, value in latest.items()}


def read_history(folder: Path) -> list[Row]:
    file, rows, damaged = folder / FILE, [], []
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}. Mend that, or remove it.") from None
    # What follows the last newline is a line that a kill cut short, or that is being written.
    for number, line in enumerate(data.split(b"\n")[:-1], 1):
        if row := _parsed(line):
            rows.append(row)
        else:
            damaged.append(number)
    if damaged:
        others = f" So are {len(damaged) - 1} more." if damaged[1:] else ""
        notice(f"{file}:{damaged[0]}: this line is damaged, and is left out.{others}")
    return rows


def rewind_history(folder: Path, step: int, mark: Mark | None = None) -> list[Row]:
    """Drop the rows that a resumed run is about to write again, and return the others."""
    file, rows = folder / FILE, [row for row in read_history(folder) if row["step"] <= step]
    if mark and mark.last:  # An epoch that takes no step logs at the step of the one before.
        end = (mark.last["step"], mark.last["epoch"])
        rows = [*(row for row in rows if (row["step"], row["epoch"]) < end), mark.last]
        if len(rows) < mark.rows:
            notice(f"{file} has lost {mark.rows - len(rows)} of its {mark.rows} rows. Training is not affected.")
        elif Mark.of(rows) != mark:
            notice(f"{file} has been damaged or edited, so its older rows may be wrong. Training is not affected.")
    elif mark:
        rows = []
    try:
        with replacing(file) as replacement:
            replacement.writelines(map(as_line, rows))
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}. Mend that, then resume.") from None
    return rows


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict) or [type(row.get(key)) for key in OWN_KEYS] != [str, int, int]:
        return None
    for name, value in row.items():
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        if not (is_number or value is None or name == "stage"):
            return None
    return row
