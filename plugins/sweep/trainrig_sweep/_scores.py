"""What a run that has finished counts for."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from trainrig import ConfigError, Run, mode_by_name, suggest
from trainrig_sweep._folder import Objective, Outcome
from trainrig_sweep._options import SweepOptions

PRUNED = "pruned"
"""How the reason begins with which a pruned run ends."""


def objective_of(run: Run, options: SweepOptions, *, is_needed: bool) -> Objective:
    kept, logged = run.kept_scores, list(run.metrics)
    monitor = run.best["monitor"] if run.best else (run.config.get("checkpoint") or {}).get("monitor")
    monitor = monitor or (next(iter(kept)) if len(kept) == 1 else None)
    losses = [name for name in logged if name.startswith("val") and "loss" in name]
    metric = options.metric or monitor or min(losses, key=len, default=None)
    if metric not in logged and (metric or is_needed):
        cause = f"{metric!r} is never logged" if metric else "there is no checkpoint.monitor or validation loss"
        raise ConfigError(
            f"sweep.metric: {cause}. {suggest(metric or '', logged)} Nothing is lost: set it, and add --resume."
        )
    recorded = kept[metric]["mode"] if metric in kept else run.record["modes"].get(metric)
    mode = options.mode or recorded or mode_by_name(metric or "")
    if metric and not mode:
        raise ConfigError(
            f"sweep.mode: nothing says whether a higher or a lower {metric} is better. Nothing is lost: set it to max "
            "or min, and add --resume."
        )
    return Objective(metric=metric, mode=mode or "min", counts_own_best=True)


def outcome_of(run: Run, objective: Objective) -> Outcome:
    """A metric whose best weights are kept counts at its best, and any other at the end."""
    record, metric = run.record, objective.metric
    if metric is None:
        return Outcome(status="finished", run_id=record["id"])
    best = run.kept_scores.get(metric) if objective.counts_own_best else record["best"]
    is_kept = best and (best.get("monitor", metric), best["mode"]) == (metric, objective.mode)
    score = best["value"] if best and is_kept else record["metrics"].get(metric)
    if score is None or not math.isfinite(score):
        return Outcome(status="failed", error=f"{metric} is {'never logged' if score is None else 'not finite'}")
    is_pruned = any((stage["ended_by"] or "").startswith(PRUNED) for stage in record["stages"])
    return Outcome(status="pruned" if is_pruned else "finished", score=score, run_id=record["id"])


def is_judged(validation: int) -> bool:
    """Whether the pruner sees this validation: the first 64, then 32 in each doubling, so that it stays cheap."""
    return validation % (1 << max(validation.bit_length() - 6, 0)) == 0


def curve_of(rows: Iterable[Mapping[str, Any]], metric: str) -> dict[int, float]:
    values = [row[metric] for row in rows if metric in row]
    return {number: math.nan if value is None else value for number, value in enumerate(values, 1) if is_judged(number)}


def mean_score(outcomes: Mapping[str, Outcome], labels: Iterable[str]) -> float | None:
    """None unless every repeat has finished."""
    found = [outcomes.get(label) for label in labels]
    scores = [each.score for each in found if each and each.status == "finished" and each.score is not None]
    return math.fsum(scores) / len(scores) if len(scores) == len(found) else None
