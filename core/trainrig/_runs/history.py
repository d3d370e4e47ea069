"""metrics.jsonl: one object for each step at which something was logged."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainrig._runs.atomic import replacing
from trainrig._terminal import notice

FILE = "metrics.jsonl"
OWN_KEYS = ("stage", "epoch", "step")


def as_row(stage: str, epoch: int, step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
    row: dict[str, Any] = {"stage": stage, "epoch": epoch, "step": step}
    for name, value in metrics.items():
        row[f"metrics/{name}" if name in OWN_KEYS else name] = value if math.isfinite(value) else None
    return row


def as_line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


def latest_metrics(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    latest = {name: value for row in rows for name, value in row.items() if name not in OWN_KEYS}
    return {name: math.nan if value is None else value for name, value in latest.items()}


def read_history(folder: Path) -> list[dict[str, Any]]:
    file, rows = folder / FILE, []
    # What follows the last newline is a line that a kill cut short, or that is being written.
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.is_file() else [], 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            notice(f"{file}:{number}: this line is damaged, and is left out.")
    return rows


def rewind_history(folder: Path, step: int) -> list[dict[str, Any]]:
    """Drop the rows that a resumed run is about to write again, and return the others."""
    rows = [row for row in read_history(folder) if row["step"] <= step]
    with replacing(folder / FILE) as file:
        file.writelines(map(as_line, rows))
    return rows
