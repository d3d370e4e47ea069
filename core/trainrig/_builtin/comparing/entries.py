"""What is compared: a run, or the mean over runs that differ only in some keys."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainrig import CONFIG_KEYS, ListedRun

STATUSES = ("running", "failed", "interrupted", "submitted", "finished")
"""A group of runs shows the first that any of them has."""
_PARENT = "parent"
"""The key among a branch's settings."""


class Mean(NamedTuple):
    value: float
    spread: float | None
    """The sample standard deviation. None for one value."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        is_measurable = len(values) > 1 and all(map(math.isfinite, values))
        return cls(sum(values) / len(values), statistics.stdev(values) if is_measurable else None)


@dataclass(frozen=True)
class Entry:
    runs: list[ListedRun]
    settings: dict[str, Any]
    is_mean: bool = False

    @property
    def first(self) -> ListedRun:
        return self.runs[0]

    @property
    def counted(self) -> list[ListedRun]:
        """The runs that have a part in the score. A mean leaves out unfinished ones, which would pull it down."""
        return [run for run in self.runs if run.record.status == "finished" or not self.is_mean]

    @property
    def status(self) -> str:
        statuses = [run.record.status for run in self.runs]
        return next(each for each in STATUSES if each in statuses)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.counted for name in run.record.metrics))

    @property
    def headline(self) -> str | None:
        """The monitored metric, or else a loss."""
        if best := next((run.record.best for run in self.runs if run.record.best), None):
            return best.monitor
        monitor = self.settings.get("checkpoint.monitor") or next(iter(self.first.record.kept_scores), None)
        return monitor if isinstance(monitor, str) else loss_among(self.metrics)

    def score(self, metric: str) -> Mean | None:
        values = [value for run in self.counted if (value := run.score(metric)) is not None]
        return Mean.of(values) if values else None


@dataclass(frozen=True)
class Curve:
    """A metric over the steps of a run, or its mean over several."""

    metric: str | None
    points: dict[int, Mean]
    """By step. A mean has the steps that all of its runs have."""

    @classmethod
    def of(cls, entry: Entry, metric: str | None) -> "Curve":
        metric, each_run = metric or entry.headline, []
        for run in entry.counted:
            rows = run.history()
            metric = metric or loss_among(dict.fromkeys(name for row in rows for name in row))
            each_run.append({row["step"]: row[metric] for row in rows if metric and row.get(metric) is not None})
        steps = [step for step in each_run[0] if all(step in each for each in each_run)] if each_run else []
        return cls(metric, {step: Mean.of([each[step] for each in each_run]) for step in steps})


def loss_among(metrics: Iterable[str]) -> str | None:
    losses = [name for name in metrics if "loss" in name and not name.startswith("test")]
    return next((name for name in losses if name.startswith("val")), losses[0] if losses else None)


def means(runs: Sequence[ListedRun], over: Sequence[str], others: Sequence[ListedRun] = ()) -> list[Entry]:
    """A key that has the same value as one of `over` in every run, such as the fold of another split, goes with it.

    Branches go together if their parents would, and they began at the same step. `others` may hold those parents.
    """
    left_out = {*over, *(key for key in differing([run.settings for run in runs]) if _follows(key, over, runs))}
    groups: dict[tuple[Path, str], Entry] = {}
    by_id = {run.record.id: run for run in (*others, *runs)}

    def shared(run: ListedRun) -> dict[str, Any]:
        settings = {key: value for key, value in run.settings.items() if key not in left_out and is_core_key(key)}
        parent = run.record.parent if _PARENT in settings else None
        return settings | ({_PARENT: f"*@{parent.step}"} if parent else {})

    def lineage(run: ListedRun) -> str:
        parent = by_id.get(run.record.parent.id) if run.record.parent and _PARENT not in over else None
        return repr(sorted(shared(run).items())) + (lineage(parent) if parent else "")

    once: dict[tuple[Path, str, str], ListedRun] = {}
    for run in runs:  # A run and its copies count once, as the one that has come furthest.
        key = (run.folder.parent, run.record.ids[0], repr(run.settings))
        once[key] = max(once.get(key, run), run, key=lambda each: (each.record.step, len(each.record.metrics)))
    for run in once.values():
        groups.setdefault((run.folder.parent, lineage(run)), Entry([], shared(run), is_mean=True)).runs.append(run)
    return list(groups.values())


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all, without plugins' sections, which do not affect training."""
    first_values: dict[str, Any] = {}
    equal_to_first: Counter[str] = Counter()
    for each in settings:
        for key, value in each.items():
            equal_to_first[key] += first_values.setdefault(key, value) == value
    return [key for key in first_values if equal_to_first[key] < len(settings) and is_core_key(key)]


def differing_by_name(entries: Sequence[Entry]) -> dict[Path, list[str]]:
    """For each folder of versions, what tells them apart. Of keys that always go together, the first stands for all."""
    versions: dict[Path, list[dict[str, Any]]] = {}
    for entry in entries:
        versions.setdefault(entry.first.folder.parent, []).append(entry.settings)
    found = {}
    for folder, settings in versions.items():
        by_values: dict[tuple[str, str], str] = {}
        for key in differing(settings):
            by_values.setdefault((key.rpartition(".")[2], repr([each.get(key) for each in settings])), key)
        found[folder] = list(by_values.values())
    return found


def rarest_first(entries: Sequence[Entry], keys: Mapping[Path, list[str]]) -> list[list[str]]:
    """Each entry's keys, with its rarest values first, since a narrow terminal cuts off the line's end."""
    pairs = [
        [
            (entry.first.folder.parent, key, repr(entry.settings[key]))
            for key in keys[entry.first.folder.parent]
            if key in entry.settings
        ]
        for entry in entries
    ]
    uses = Counter(pair for each in pairs for pair in each)
    return [[key for _, key, _ in sorted(each, key=uses.__getitem__)] for each in pairs]


def _follows(key: str, leaders: Sequence[str], runs: Sequence[ListedRun]) -> bool:
    return any(all(run.settings.get(key) == run.settings.get(leader) for run in runs) for leader in leaders)


def is_core_key(key: str) -> bool:
    """Whether a setting is the engine's own, and not in a plugin's section."""
    return key == _PARENT or key.partition(".")[0].partition("[")[0] in CONFIG_KEYS
