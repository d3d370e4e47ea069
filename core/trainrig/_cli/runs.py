"""`engine runs`."""

import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainrig._config.read import read_file
from trainrig._config.record import flattened
from trainrig._errors import ConfigError, listed
from trainrig._runs.folder import current_record, runs_in
from trainrig._runs.heartbeat import last_progress
from trainrig._runs.history import read_history
from trainrig._runs.record import RunRecord
from trainrig._terminal import say, show_table

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 12
_NOT_SETTINGS = ("name", "version", "work_dir", "python_path")


def show_runs(work_dir: Path) -> None:
    if not work_dir.is_dir():
        raise ConfigError(f"there is no folder {work_dir}. Give the work_dir of the runs.")
    parents = [work_dir, *sorted(each for each in work_dir.iterdir() if each.is_dir())]
    found, unreadable = [], []
    for folder in (folder for parent in parents for folder in runs_in(parent)):
        try:
            config = read_file(folder / "config.yaml").plain()
            settings = flattened({key: value for key, value in config.items() if key not in _NOT_SETTINGS})
            found.append((folder, current_record(folder), settings))
        except ConfigError as error:
            unreadable.append(error)
    found.sort(key=lambda run: (run[0].parent, run[1].created))
    rows = []
    for folder, record, settings in found:
        siblings = [other for place, _, other in found if place.parent == folder.parent]
        history = read_history(folder)
        metric = _headline(record, history)
        values = [row[metric] for row in history if row.get(metric) is not None]
        value = record.best.value if record.best else values[-1] if values else None
        rows.append(
            (
                folder.relative_to(work_dir),
                record.status,
                _progress(record, history) + _last_progress(folder, record),
                "" if value is None else f"{metric} {value:.4g}" + ("" if record.best else " (last)"),
                _sparkline(values),
                _differing(settings, siblings),
            )
        )
    if rows:
        show_table(("run", "status", "progress", "best", "curve", "settings that differ"), rows)
    elif not unreadable:
        say(f"There are no runs in {work_dir}.")
    for problem in unreadable:
        say(problem, stderr=True)


def _headline(record: RunRecord, history: list[dict[str, Any]]) -> str:
    names = [*dict.fromkeys(name for row in history for name in row if "loss" in name), ""]
    return record.best.monitor if record.best else next((n for n in names if n.startswith("val")), names[0])


def _progress(record: RunRecord, history: list[dict[str, Any]]) -> str:
    step = max(record.step, history[-1]["step"] if history else 0)
    if record.status == "finished" or not record.stages:
        return f"{step} steps"
    index = next((i for i, stage in enumerate(record.stages) if stage.ended_by is None), len(record.stages) - 1)
    stage, before = record.stages[index], sum(each.steps for each in record.stages[:index])
    label = f"{stage.name}: " if len(record.stages) > 1 else ""
    return f"{label}{step - before}" + (f"/{stage.total_steps}" if stage.total_steps else "") + " steps"


def _last_progress(folder: Path, record: RunRecord) -> str:
    if record.status != "running" or (moment := last_progress(folder)) is None:
        return ""
    return f", last progress {timedelta(seconds=max(round(time.time() - moment), 0))} ago"


def _sparkline(values: list[float]) -> str:
    if len(values) > _WIDTH:
        values = [values[round(i * (len(values) - 1) / (_WIDTH - 1))] for i in range(_WIDTH)]
    low, high = min(values, default=0), max(values, default=0)
    return "".join(_BARS[math.floor((value - low) / ((high - low) or 1) * (len(_BARS) - 1))] for value in values)


def _differing(settings: dict[str, Any], siblings: list[dict[str, Any]]) -> str:
    keys = [key for key in settings if any(other.get(key) != settings[key] for other in siblings)]
    return listed((f"{key}={settings[key]}" for key in keys), 6)
