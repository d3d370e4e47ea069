"""The facts as lines for a terminal. No line is wider than that, so `--watch` knows how many to draw over."""

import math
import os
import re
import textwrap
import time
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from trainrig import printable
from trainrig._builtin.status.facts import Curve

Facts = dict[str, Any]

_STYLES = {"running": "cyan", "finished": "green", "interrupted": "yellow", "failed": "red", "killed": "red"}
_LAYOUTS = ((None, None, 6), (9, 5, 6), (9, 2, 4), (5, 2, 4), (4, 2, 3), (3, 1, 3), (3, 1, 0))
"""The rows for the causes and the metrics, for the attempts, and for the curve."""
_GAP, _BETWEEN_BLOCKS = "  ", 4
_BEFORE_BAR, _SHORTEST_BAR, _LONGEST_BAR, _LONGEST_CURVE = 27, 4, 16, 100
_SECONDS_OF_SILENCE = 15
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""The bits of a braille character, by column and from the bottom up."""


def lines_of(facts: Facts, curve: Curve | None, width: int, height: int | None, *, is_ascii: bool) -> list[Text]:
    """With a `height`, it takes the first layout that fits."""
    for most_rows, most_attempts, curve_height in _LAYOUTS:
        metrics = _metrics(facts, most_rows, width)
        room = width - (metrics[0].cell_len if metrics else 0) - _BETWEEN_BLOCKS
        blocks = [
            _heading(facts, width),
            _plot(curve, min(width, _LONGEST_CURVE), curve_height) if curve and curve_height and not is_ascii else [],
            *_side_by_side(_causes(facts, most_rows, room, "#" if is_ascii else "█"), metrics, width),
            _attempts(facts["attempts"], most_attempts),
            _remarks(facts, width),
        ]
        lines = [line for block in blocks if block for line in (Text(), *block)][1:]
        if height is None or len(lines) <= height:
            break
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="crop" if is_ascii else "ellipsis")
    return lines[:height]


def _heading(facts: Facts, width: int) -> list[Text]:
    status, stage = facts["status"], facts["stage"] or {"of": 0, "seconds_left": None}
    is_staged = stage["of"] > 1 and status != "finished"
    step, total = (stage if is_staged else facts)["step"], (stage if is_staged else facts)["total_steps"]
    parts = [f"stage {stage['name']} ({stage['number']} of {stage['of']})"] if is_staged else []
    parts.append(f"step {step}" + (f" of {total} ({step * 100 // total}%)" if total else ""))
    if status == "finished":
        parts += [stage["ended_by"]] if stage.get("ended_by") not in (None, "max_steps", "max_epochs") else []
    else:
        left, within = stage["seconds_left"], " in it" if is_staged else ""
        parts.append("time left unknown" if left is None else f"{_duration(left)} left{within}")
        parts.append(f"step {facts['saved_step']} is saved" if facts["saved_step"] else "nothing is saved")
    last = facts["attempts"][-1] if facts["attempts"] else None
    if last and last["status"] == "running" and (silence := time.time() - last["until"]) > _SECONDS_OF_SILENCE:
        parts.append(f"no news for {_duration(silence)}")
    name = _plain(facts["folder"].removeprefix(os.getcwd() + os.sep))
    while cell_len(name) > max(width - len(status) - len(_GAP), 4):  # The version, at the end, tells most.
        name = "..." + name[4:]
    lines = [Text.assemble((name, "bold"), _GAP, (status, _STYLES[status])), *_wrapped(", ".join(parts), width)]
    return lines + (_wrapped(facts["error"], width, "red")[:4] if facts["error"] else [])


def _causes(facts: Facts, most: int | None, room: int, block: str) -> list[Text]:
    if not facts["attempts"]:
        return []
    seconds, named = facts["seconds"], (facts["advice"] or {}).get("cause")
    total, rows = sum(seconds.values()) or 1, []
    unit = max(seconds.values()) / min(max(room - _BEFORE_BAR, _SHORTEST_BAR), _LONGEST_BAR)
    for cause in sorted((cause for cause in seconds if seconds[cause]), key=lambda cause: -seconds[cause])[:most]:
        bar = Text(block * round(seconds[cause] / unit), "yellow" if cause == named else "dim")
        rows.append([cause, _duration(seconds[cause]), f"{seconds[cause] / total:.0%}", bar])
    return _table(["time", _duration(sum(seconds.values())), "", ""], rows, numbers=(1, 2))


def _metrics(facts: Facts, most: int | None, width: int) -> list[Text]:
    rows = []
    for name, latest in list(facts["metrics"].items())[:most]:
        best, label = facts["best"].get(name), Text(_plain(name))
        label.truncate(max(width - 32, 8), overflow="ellipsis")
        scores = [f"{best['value']:.4g}", str(best["step"])] if best else ["", ""]
        rows.append([label, "nan" if latest is None else f"{latest:.4g}", *scores])
    title = "metric" + (f" (+{more})" if (more := len(facts["metrics"]) - len(rows)) else "")
    return _table([title, "latest", "best", "at step"], rows, numbers=(1, 2, 3)) if rows else []


def _attempts(attempts: list[Facts], most: int | None) -> list[Text]:
    rows = []
    for number, each in list(enumerate(attempts, 1))[-(most or 0) :]:
        started, status = datetime.fromtimestamp(each["started"]).strftime("%b %d %H:%M"), each["status"]
        ending = Text.assemble((status, _STYLES[status]), _plain(f": {each['reason']}") if each["reason"] else "")
        took, steps = _duration(each["until"] - each["started"]), f"{each['first_step']} to {each['step']}"
        rows.append([str(number), started, took, steps, ending])
    return _table(["attempt", "started", "took", "steps", "end"], rows, numbers=(2,)) if rows else []


def _remarks(facts: Facts, width: int) -> list[Text]:
    remarks = []
    if not facts["attempts"]:
        remarks.append("Its attempts and its time are unknown: it has no record of them.")
    elif facts["untimed_steps"]:
        remarks.append(f"The attempts and the time before step {facts['attempts'][0]['first_step']} are unknown.")
    if advice := facts["advice"]:
        share = f"{advice['share']:.0%} of the training"
        remarks.append(f"The largest avoidable cause is {advice['cause']}, {share}. {advice['text']}")
    elif any(facts["seconds"][cause] for cause in ("compute", "redone")):
        remarks.append("No avoidable cause takes a noticeable share of the training.")
    return [line for remark in remarks for line in _wrapped(remark, width)]


def _plot(curve: Curve, width: int, height: int) -> list[Text]:
    """In braille, which has 2 by 4 dots in a character. A column of dots shows the mean of its steps."""
    first, last = curve.points[0][0], max(step for step, _ in curve.points)
    margin = 10
    cells, columns = max(width - margin - 2, 1), dict[int, list[float]]()
    for step, value in curve.points:
        columns.setdefault(max(step - first, 0) * (2 * cells - 1) // max(last - first, 1), []).append(value)
    means = {x: math.fsum(each / len(values) for each in values) for x, values in sorted(columns.items())}
    low, high = min(means.values()), max(means.values())
    spread = high / 2 - low / 2  # The whole of it may be too large for a float.
    dots = [(x, (value / 2 - low / 2) / spread * (4 * height - 1) if spread else 0) for x, value in means.items()]
    grid = [[0x2800] * cells for _ in range(height)]
    for (x0, y0), (x1, y1) in pairwise([dots[0], *dots]):
        count = max(x1 - x0, math.ceil(abs(y1 - y0)), 1)
        for at in range(count + 1):
            x, y = round(x0 + (x1 - x0) * at / count), round(y0 + (y1 - y0) * at / count)
            grid[-1 - y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    labels = [f"{high:.4g}", *[""] * (height - 2), f"{low:.4g}"]
    title = Text.assemble((_plain(curve.metric), "bold"), (f", steps {first} to {last}", "dim"))
    rows = ("".join(map(chr, row)).replace("\u2800", " ") for row in grid)
    return [
        title,
        *(Text.assemble((f"{x:>{margin}} │", "dim"), (row, "cyan")) for x, row in zip(labels, rows, strict=True)),
    ]


def _table(headings: Sequence[str], rows: Sequence[Sequence[Any]], numbers: Sequence[int]) -> list[Text]:
    """The columns of `numbers` are set to the right."""
    cells = [[Text(each, "bold") for each in headings], *([Text.assemble(each) for each in row] for row in rows)]
    for index, column in enumerate(zip(*cells, strict=True)):
        widest = max(cell.cell_len for cell in column)
        for cell in column:
            (cell.pad_left if index in numbers else cell.pad_right)(widest - cell.cell_len)
    return [Text(_GAP).join(row) for row in cells]


def _side_by_side(left: list[Text], right: list[Text], width: int) -> list[list[Text]]:
    """Or as two blocks, where there is no room."""
    if not left or not right or (start := left[0].cell_len + _BETWEEN_BLOCKS) + right[0].cell_len > width:
        return [right, left]
    lines = [*left, *(Text() for _ in right[len(left) :])]
    for line, beside in zip(lines, right, strict=False):
        line.pad_right(start - line.cell_len)
        line.append_text(beside)
    return [lines]


def _wrapped(text: str, width: int, style: str = "") -> list[Text]:
    return [Text(line, style) for line in textwrap.wrap(_plain(text), max(width, 1), break_on_hyphens=False)]


def _plain(text: str) -> str:
    return re.sub(r"[\t\n\u2028\u2029]", " ", printable(text))


def _duration(seconds: float) -> str:
    """In its two largest units."""
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours:02}h" if days else f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"
