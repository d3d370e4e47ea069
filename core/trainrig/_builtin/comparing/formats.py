"""`--json` and `--csv`."""

import csv
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from trainrig import address_of, csv_text, printable
from trainrig._builtin.comparing.entries import Entry, Mean, differing


def print_json(entries: Sequence[Entry]) -> None:
    print(json.dumps(_finite([_described(entry) for entry in entries]), indent=2))


def print_csv(entries: Sequence[Entry]) -> None:
    """The settings are those that differ."""
    keys, rows = differing([entry.settings for entry in entries]), []
    for entry in entries:
        facts = _described(entry)
        row = {key: facts[key] for key in ("folder", "name", "version", "status", "step", "error")}
        row |= {"runs": len(entry.counted)} if entry.is_mean else {}
        row |= {
            f"best_{key}": (facts["best"] or {}).get(key)
            for key in ("monitor", "value", "spread" if entry.is_mean else "step")
        }
        row |= {key: entry.settings.get(key) for key in keys}
        for name, value in facts["metrics"].items():
            label = f"metrics/{name}" if name in row else name
            row |= {label: value} | ({f"{label} spread": facts["spread"][name]} if entry.is_mean else {})
        rows.append(row)
    columns = list(dict.fromkeys(key for row in rows for key in row)) or ["folder", "name", "version", "status", "step"]
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _described(entry: Entry) -> dict[str, Any]:
    run = entry.first
    facts = {
        "folder": address_of(run.folder),
        "name": run.folder.parent.name,
        "version": run.folder.name,
        "status": entry.status,
        "step": run.record.step,
        "metrics": run.record.metrics,
        "best": run.record.best.model_dump() if run.record.best else None,
        "settings": entry.settings,
        "parent": run.record.parent.model_dump() if run.record.parent else None,
        "error": next((each.record.error for each in entry.runs if each.record.error), None),
        "job": None if entry.is_mean else run.job,
    }
    if not entry.is_mean:
        return facts
    records = [each.record for each in entry.counted]
    latest = {name: Mean.of([each.metrics[name] for each in records if name in each.metrics]) for name in entry.metrics}
    best = next((each.best for each in records if each.best), None)
    score = entry.score(best.monitor) if best else None
    return facts | {
        "metrics": {name: mean.value for name, mean in latest.items()},
        "spread": {name: mean.spread for name, mean in latest.items()},
        "best": {"monitor": best.monitor, "mode": best.mode, **score._asdict()} if best and score else None,
        "runs": [address_of(each.folder) for each in entry.counted],
    }


def _finite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    return csv_text(printable(value)) if isinstance(value, str) else value
