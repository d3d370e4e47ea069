"""One line for each run. On a narrow terminal it gives up detail, in a fixed order, and never wraps."""

import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from trainrig import console, listed, printable
from trainrig._builtin.comparing.entries import Curve, Entry, Mean, differing_by_name, rarest_first
from trainrig._builtin.comparing.labels import name_of, short_keys, short_value

_BARS = "▁▂▃▄▅▆▇█"
_GAP = "  "
_ROOM_FOR_NOTES = 30
_STYLES = {"failed": "red", "interrupted": "yellow", "running": "cyan"}


@dataclass(frozen=True)
class _Row:
    """A summary of an entry's history, so that only one history is in memory at a time."""

    entry: Entry
    metric: str | None
    score: Mean | None
    bars: str

    @property
    def is_latest(self) -> bool:
        return not any(run.record.best and run.record.best.monitor == self.metric for run in self.entry.runs)

    @property
    def tests(self) -> list[str]:
        """The names of the test metrics. That which matches `metric`, as test/loss does val/loss, comes first."""
        names = [name for name in self.entry.metrics if name.startswith("test") and name != self.metric]
        return sorted(names, key=lambda name: name != re.sub("^val", "test", self.metric or ""))


def show_table(entries: Sequence[Entry], base: Path, metric: str | None) -> None:
    screen, columns = console(), os.environ.get("COLUMNS", "")
    width = int(columns) if columns.isdecimal() and int(columns) else screen.width
    rows, keys = [_row(entry, metric) for entry in entries], differing_by_name(entries)
    lines = _wide(rows, base, keys)
    if _width(lines, _ROOM_FOR_NOTES * 2) > width:
        lines = _narrow(rows, base, keys, width)
    widths = _column_widths(lines)
    text = Text()
    for index, cells in enumerate(lines):
        line = _line(cells, widths, width, may_shift=index > 0 and rows[index - 1].entry.status == "failed")
        line.stylize(_STYLES.get(rows[index - 1].entry.status, "") if index else "bold")
        text.append_text(line).append("\n")
    screen.print(text, soft_wrap=True, end="")


def _row(entry: Entry, metric: str | None) -> _Row:
    curve = Curve.of(entry, metric)
    points = list(curve.points.values())
    score = entry.score(curve.metric) if curve.metric else None
    if points and score is None:
        score = points[-1]
    return _Row(entry, curve.metric, score, _sparkline([each.value for each in points]))


def _wide(rows: Sequence[_Row], base: Path, keys: dict[Path, list[str]]) -> list[list[str]]:
    lines = [["run", "status", "progress", "best", "test", "curve", "settings that differ"]]
    for row, own in zip(rows, rarest_first([row.entry for row in rows], keys), strict=True):
        entry = row.entry
        best = f"{row.metric} {_number(row.score)}" + (" (last)" if row.is_latest else "") if row.score else ""
        tests = listed((f"{name} {_number(entry.score(name))}" for name in row.tests), 3)
        settings = [f"{key}={entry.settings[key]}" for key in own]
        progress = _progress(row) + ("" if entry.is_mean else " steps") + (f", {age}" if (age := _age(entry)) else "")
        notes = _GAP.join(filter(None, [_job(entry), _reason(entry), listed(settings, 6)]))
        lines.append([name_of(entry, base), entry.status, progress, best, tests, row.bars, notes])
    return _tidied(lines)


def _narrow(rows: Sequence[_Row], base: Path, keys: dict[Path, list[str]], width: int) -> list[list[str]]:
    """Save room: move metrics' names to the heading, shorten keys, and if need be drop the curve and cut names."""
    if len(keys) == 1 and (shared := next(iter(keys))).is_relative_to(base):
        base = shared
    metrics = {f"{row.metric} (last)" if row.is_latest else row.metric for row in rows if row.metric and row.score}
    tests = {row.tests[0] for row in rows if row.tests}
    short = {folder: short_keys(each) for folder, each in keys.items()}
    lines = [["run", "status", "runs" if rows[0].entry.is_mean else "step"]]
    lines[0] += [_only(metrics, "best"), _only(tests, "test"), "curve", "settings"]
    for row, own in zip(rows, rarest_first([row.entry for row in rows], keys), strict=True):
        entry, test = row.entry, next(iter(row.tests), None)
        best = _labelled(row.metric if len(metrics) > 1 else None, row.score)
        tested = _labelled(test if len(tests) > 1 else None, entry.score(test) if test else None)
        names = short[entry.first.folder.parent]
        settings = " ".join(f"{names[key]}={short_value(entry.settings[key])}" for key in own)
        reason = _reason(entry).removeprefix("RunFailed: ") or _age(entry)
        notes = [_job(entry), reason, settings] if entry.status != "finished" else [settings, reason]
        progress = _progress(row).rpartition(": ")[2].removesuffix(" runs").removesuffix(" run").replace(" of ", "/")
        lines.append(
            [name_of(entry, base), entry.status, progress, best, tested, row.bars, _GAP.join(filter(None, notes))]
        )
    if _width(_tidied(lines), _ROOM_FOR_NOTES) > width:
        lines = [[*cells[:5], cells[6]] for cells in lines]
    lines = _tidied(lines)
    longest = max(cell_len(cells[0]) for cells in lines)
    room = max(longest - (_width(lines, _ROOM_FOR_NOTES // 2) - width), width // 5)
    return [[_cut_in_the_middle(cells[0], room), *cells[1:]] for cells in lines]


def _only(names: set[str], otherwise: str) -> str:
    return next(iter(names)) if len(names) == 1 else otherwise


def _labelled(metric: str | None, score: Mean | None) -> str:
    label = f"{re.sub('^(val|test)[/_]', '', metric)[:8]} " if metric else ""
    return label + _number(score) if score else ""


def _number(score: Mean | None) -> str:
    if score is None:
        return ""
    return f"{score.value:.4g}" + ("" if score.spread is None else f" ± {score.spread:.2g}")


def _progress(row: _Row) -> str:
    entry, record = row.entry, row.entry.first.record
    if entry.is_mean:
        count = "1 run" if len(entry.runs) == 1 else f"{len(entry.runs)} runs"
        return (f"{len(entry.counted)} of " if entry.status != "finished" else "") + count
    if record.status == "finished" or not record.stages:
        return str(record.step)
    index = next((i for i, stage in enumerate(record.stages) if stage.ended_by is None), len(record.stages) - 1)
    stage, before = record.stages[index], sum(each.steps for each in record.stages[:index])
    label = f"{stage.name}: " if len(record.stages) > 1 else ""
    return f"{label}{record.step - before}" + (f"/{stage.total_steps}" if stage.total_steps else "")


def _age(entry: Entry) -> str:
    if entry.is_mean or entry.status != "running" or (moment := entry.first.last_progress()) is None:
        return ""
    return f"last progress {timedelta(seconds=max(round(time.time() - moment), 0))} ago"


def _job(entry: Entry) -> str:
    """The state of the run's batch job, unless the run has finished."""
    return "" if entry.is_mean or entry.status == "finished" else entry.first.job or ""


def _reason(entry: Entry) -> str:
    """Why it failed, or why a plugin ended it."""
    records = [run.record for run in entry.runs]
    errors = [each.error for each in records if each.status == "failed"]
    ends = [stage.ended_by for each in records for stage in each.stages if not stage.has_reached_length]
    return next(filter(None, [*errors, *(each for each in ends if each != "early stop")]), "")


def _sparkline(values: list[float], most: int = 8) -> str:
    if len(values) > most:
        values = [values[round(i * (len(values) - 1) / (most - 1))] for i in range(most)]
    low, high = min(values, default=0), max(values, default=0)
    return "".join(_BARS[math.floor((value - low) / ((high - low) or 1) * (len(_BARS) - 1))] for value in values)


def _tidied(lines: list[list[str]]) -> list[list[str]]:
    """Printable, on one line each, and without the columns that no run fills. The notes stay last."""
    used = [i for i in range(len(lines[0])) if i == len(lines[0]) - 1 or any(cells[i] for cells in lines[1:])]
    lines = [[re.sub(r"[\t\n\u2028\u2029]", " ", printable(cells[i])) for i in used] for cells in lines]
    if not any(cells[-1] for cells in lines[1:]):
        lines[0][-1] = ""
    return lines


def _column_widths(lines: Sequence[list[str]]) -> list[int]:
    return [max(cell_len(cells[i]) for cells in lines) for i in range(len(lines[0]) - 1)]


def _width(lines: Sequence[list[str]], most_for_notes: int) -> int:
    notes = min(max(cell_len(cells[-1]) for cells in lines), most_for_notes)
    return sum(each + len(_GAP) for each in _column_widths(lines)) + notes


def _line(cells: list[str], widths: list[int], width: int, *, may_shift: bool) -> Text:
    """A failure's reason that has no room in its column begins right after the last cell that is filled."""
    padded = "".join(cell + " " * (each - cell_len(cell)) + _GAP for cell, each in zip(cells, widths, strict=False))
    if may_shift and cell_len(padded + cells[-1]) > width:
        filled = max(i for i, cell in enumerate(cells[:-1]) if cell)
        padded = padded.rstrip() + " " * (widths[filled] - cell_len(cells[filled])) + _GAP
    line = Text((padded + cells[-1]).rstrip())
    line.truncate(width, overflow="ellipsis")
    return line


def _cut_in_the_middle(name: str, room: int) -> str:
    """Shorten a name and keep its end, where the version is."""
    keep = room - 1
    while cell_len(name) > room and keep > 1:
        if cell_len(cut := name[: keep // 3] + "…" + name[-(keep - keep // 3) :]) <= room:
            return cut
        keep -= 1
    return name
