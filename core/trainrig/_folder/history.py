"""metrics.jsonl: one object for each step at which something was logged.

Its spare copy has each row with its number and a checksum, so it both shows damage and makes up for it. The copy gets
a row once that can no longer grow, so it may lack the newest ones.
"""

import json
import math
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._folder.atomic import contents, replacing

FILE, SPARE = "metrics.jsonl", ".metrics.jsonl"
OWN_KEYS = ("stage", "epoch", "step")
_SPARE_LINE = re.compile(rb"^(\d{1,9}) ([0-9a-f]{8}) (.*\n)", re.MULTILINE)

Row = dict[str, Any]
_Entry = tuple[Row, bytes | None]
"""A row, with its line if a checksum proves that right. Encoding a long history again would take seconds."""

_TEXT, _WHOLE, _FINITE = (
    core_schema.str_schema(),
    core_schema.int_schema(),
    core_schema.float_schema(allow_inf_nan=False),
)
_ROW = SchemaValidator(
    core_schema.typed_dict_schema(
        dict(zip(OWN_KEYS, map(core_schema.typed_dict_field, (_TEXT, _WHOLE, _WHOLE)), strict=True)),
        extra_behavior="allow",
        extras_schema=core_schema.nullable_schema(core_schema.union_schema([_WHOLE, _FINITE])),
    )
)


@dataclass(frozen=True)
class Mark:
    """How far the file had come. A checkpoint holds one, so that a resume sees what has been lost."""

    rows: int = 0
    last: Row | None = None
    """It may grow after the checkpoint, so it is kept whole."""
    checksum: int = 0
    """Of the rows before the last."""

    @classmethod
    def of(cls, lines: list[bytes]) -> "Mark":
        return cls(len(lines), json.loads(lines[-1]), zlib.crc32(b"".join(lines[:-1]))) if lines else cls()


def as_row(stage: str, epoch: int, step: int, metrics: Mapping[str, float]) -> Row:
    row: Row = {"stage": stage, "epoch": epoch, "step": step}
    for name, value in metrics.items():
        row[f"metrics/{name}" if name in OWN_KEYS else name] = value if math.isfinite(value) else None
    return row


def as_line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


def as_spare_line(number: int, line: bytes) -> bytes:
    """Rows are numbered from 1."""
    return b"%d %08x %s" % (number, zlib.crc32(line, number), line)


def latest_metrics(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    latest = {name: value for row in rows for name, value in row.items() if name not in OWN_KEYS}
    return {name: math.nan if value is None else value for name, value in latest.items()}


def read_history(folder: Path) -> list[Row]:
    return [row for row, _ in _read(folder)]


def read_lines(folder: Path) -> list[bytes]:
    """A line for each row of `read_history`."""
    return _lines_of(_read(folder))


def rewind_history(folder: Path, step: int, mark: Mark | None = None, *, source: Path | None = None) -> list[Row]:
    """Drop the rows that a resumed run is about to write again, and return the others.

    A branch gives its parent's folder as the `source`. Rows that are lost do not stop the run, whose weights are right.
    """
    file, original = folder / FILE, (source or folder) / FILE
    found = _read(source or folder)
    entries, problem = _up_to(found, step, mark), None
    if mark and len(entries) >= mark.rows and Mark.of(_lines_of(entries)) != mark:
        # The checkpoint's one checksum cannot tell which row has changed.
        proven: list[_Entry] = [(row, line) for row, line in found if line]
        entries, problem = _up_to(proven, step, mark), "has been damaged or edited"
    rows, lines = [row for row, _ in entries], _lines_of(entries)
    try:
        if mark and len(rows) < mark.rows:
            kept = file.with_name(f"{FILE}.damaged")
            message = f"{original} {f'{problem}, and so ' if problem else ''}has lost {mark.rows - len(rows)}"
            message += f" of its {mark.rows} rows. Training is not affected."
            if source is None and file.is_file() and not kept.exists():
                shutil.copyfile(file, kept)
                message += f" The file as it was is kept as {kept.name}."
            notice(message)
        write_spare(folder, lines)
        with replacing(file) as replacement:
            replacement.writelines(lines)
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}. Mend that, then resume.") from None
    return rows


def write_spare(folder: Path, lines: list[bytes]) -> None:
    with replacing(folder / SPARE) as spare:
        spare.writelines(map(as_spare_line, count(1), lines))


def _up_to(entries: list[_Entry], step: int, mark: Mark | None) -> list[_Entry]:
    entries = [(row, line) for row, line in entries if row["step"] <= step]
    if mark is None:
        return entries
    if mark.last is None:
        return []
    end = (mark.last["step"], mark.last["epoch"])  # An epoch that takes no step logs at the step of the one before.
    return [*((row, line) for row, line in entries if (row["step"], row["epoch"]) < end), (mark.last, None)]


def _lines_of(entries: list[_Entry]) -> list[bytes]:
    """As the engine writes them, however an editor has spelt them since."""
    return [line or as_line(row) for row, line in entries]


def _read(folder: Path) -> list[_Entry]:
    file, spare = folder / FILE, _spare_lines(folder)  # The copy is read first, as a run that trains writes it last.
    try:
        with file.open("rb") as stream:
            # What follows the last newline is a line that a kill cut short, or that is being written.
            lines = dict(enumerate(takewhile(lambda line: line.endswith(b"\n"), stream), 1))
    except FileNotFoundError:
        lines = {}
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}. Mend that, or remove it.") from None
    if wrong := next((number for number, line in spare.items() if lines.get(number) != line), None):
        notice(
            f"{file}:{wrong}: this line is damaged, edited or missing, so the rows come from the spare copy. "
            f"If the change is meant, delete {folder / SPARE}."
        )
        lines = spare
    entries, damaged = [], []
    for number, line in lines.items():
        try:
            entries.append((_ROW.validate_json(line, strict=True), spare.get(number)))
        except ValidationError:
            damaged.append(number)
    if damaged:
        others = f" So are {len(damaged) - 1} more." if damaged[1:] else ""
        notice(f"{file}:{damaged[0]}: this line is damaged, and is left out.{others}")
    return entries


def _spare_lines(folder: Path) -> dict[int, bytes]:
    """Those that pass their checksums, by number."""
    found = _SPARE_LINE.findall(contents(folder / SPARE) or b"")
    return {int(number): line for number, crc, line in found if zlib.crc32(line, int(number)) == int(crc, 16)}
