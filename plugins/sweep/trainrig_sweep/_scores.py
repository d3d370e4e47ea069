"""What a run that has finished counts for."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from trainrig import ConfigError, Monitor, Run
from trainrig_sweep._folder import Objective, Outcome
from trainrig_sweep._options import SweepOptions

PRUNED = "pruned"
"""How the reason begins with which a pruned run ends."""


def objective_of(run: Run, options: SweepOptions, *, is_needed: bool) -> Objective:
    best, logged = run.best, list(run.metrics)
    monitor = best["monitor"] if best else (run.config.get("checkpoint") or {}).get("monitor")
    losses = [name for name in logged if name.startswith("val") and "loss" in name]
    metric = options.metric or monitor or min(losses, key=len, default=None)
    if metric not in logged and (metric or is_needed):
        close = difflib.get_close_matches(metric or "", logged, n=1)
        cause = f"{metric!r} is never logged" if metric else "there is no checkpoint.monitor or validation loss"
        hint = f"Did you mean {close[0]!r}?" if close else f"The runs log: {', '.join(logged[:30]) or 'nothing'}."
        raise ConfigError(f"sweep.metric: {cause}. {hint} Nothing is lost: set it, and add --resume.")
    recorded = best["mode"] if best and best["monitor"] == metric else run.record["modes"].get(metric)
    by_name = Monitor(metric or "")
    if metric and not (options.mode or recorded or by_name.has_direction):
        raise ConfigError(
            f"sweep.mode: nothing says whether a higher or a lower {metric} is better. Nothing is lost: set it to max "
            "or min, and add --resume."
        )
    return Objective(metric=metric, mode=options.mode or recorded or by_name.mode)


def outcome_of(run: Run, objective: Objective) -> Outcome:
    """The checkpoint's metric counts at its best, since those weights are kept. Any other counts at the end."""
    record, metric = run.record, objective.metric
    if metric is None:
        return Outcome(status="finished")
    best = record["best"]
    is_kept = best and (best["monitor"], best["mode"]) == (metric, objective.mode)
    score = best["value"] if is_kept else record["metrics"].get(metric)
    if score is None or not math.isfinite(score):
        return Outcome(status="failed", error=f"{metric} is {'never logged' if score is None else 'not finite'}")
    is_pruned = any((stage["ended_by"] or "").startswith(PRUNED) for stage in record["stages"])
    return Outcome(status="pruned" if is_pruned else "finished", score=score)


def is_judged(validation: int) -> bool:
    """The first 64, and then 32 in each doubling, so that a metric of every step does not slow a run down."""
    return validation % (1 << max(validation.bit_length() - 6, 0)) == 0


def curve_of(rows: Iterable[Mapping[str, Any]], metric: str) -> dict[int, float]:
    values = [row[metric] for row in rows if metric in row]
    return {number: math.nan if value is None else value for number, value in enumerate(values, 1) if is_judged(number)}


def mean_score(outcomes: Mapping[str, Outcome], labels: Iterable[str]) -> float | None:
    """None unless every repeat has finished."""
    found = [outcomes.get(label) for label in labels]
    scores = [each.score for each in found if each and each.status == "finished" and each.score is not None]
    return math.fsum(scores) / len(scores) if len(scores) == len(found) else None
