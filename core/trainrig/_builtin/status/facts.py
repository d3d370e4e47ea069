"""What `engine status` knows of a run, as its JSON has it. None stands for what is unknown."""

import math
from typing import Any, NamedTuple

from trainrig import TIME_CAUSES, Run, address_of, mode_by_name
from trainrig._builtin.comparing.entries import loss_among

_WORTH_MENTIONING = 0.05
"""Of the time in which the run trained."""
_FEWEST_SECONDS = 1
_SAVING = "checkpoint.every_epochs, every_steps or every_seconds"
_ADVICE = {
    "data": "Raise {num_workers}, or do less for each sample. Where epochs are short, use persistent workers.",
    "validation": "Raise {trainer}check_val_every_n_epoch or val_check_interval, or set {trainer}limit_val_batches.",
    "checkpoint": f"Save less often with {_SAVING}, and in any ModelCheckpoint. Keep checkpoint.background on.",
    "waiting": "Raise {accumulate} to exchange gradients less often, or {num_workers} if a rank's data come late.",
    "redone": "Lose less at a crash by saving more often: lower checkpoint.every_seconds, or set every_steps.",
}
_OF_CONFIG = {"num_workers": "data.num_workers", "trainer": "trainer.", "accumulate": "accumulate"}
_OF_SCRIPT = {"num_workers": "your DataLoader's num_workers", "trainer": "", "accumulate": "accumulate_grad_batches"}


class Curve(NamedTuple):
    metric: str
    points: list[tuple[int, float]]


def facts_of(run: Run) -> tuple[dict[str, Any], Curve | None]:
    attempts, record, rows = run.attempts, run.record, run.history
    last = attempts[-1] if attempts else {}
    is_live = last.get("status") == "running"  # run.json says so only once a resume has passed its checks.
    status = "running" if is_live else record["status"]
    step = record["step"]
    if status != "finished":
        step = max(step, rows[-1]["step"] if rows else 0, last["step"] if is_live else 0)
    stage = _stage(record, step, last.get("seconds_per_step"), status)
    is_whole = stage is not None and (stage["number"] == stage["of"] or status == "finished")
    total = step - stage["step"] + stage["total_steps"] if stage and is_whole and stage["total_steps"] else None
    seconds = {
        cause: sum(each["seconds"].get(cause, 0) for each in attempts) if attempts else None for cause in TIME_CAUSES
    }
    metrics, curve = _metrics(run, record, rows)
    first_step = record["parent"]["step"] if record["parent"] else 0
    facts = {
        "folder": address_of(run.folder),
        "status": status,
        "error": None if is_live else record["error"],
        "step": step,
        "saved_step": record["saved_step"],
        "total_steps": total,
        "seconds_left": 0 if status == "finished" else stage["seconds_left"] if stage and is_whole else None,
        "stage": stage,
        "metrics": {name: each["latest"] for name, each in metrics.items()},
        "best": {name: each["best"] for name, each in metrics.items() if each["best"]},
        "attempts": attempts,
        "untimed_steps": max((attempts[0]["first_step"] if attempts else step) - first_step, 0),
        "seconds": seconds,
        "advice": _advice(run, record, seconds) if attempts else None,
    }
    return facts, curve


def _stage(record: dict[str, Any], step: int, pace: float | None, status: str) -> dict[str, Any] | None:
    """The stage that is training, or that trained last. A script's later fits are not known before they begin."""
    if not (stages := record["stages"]):
        return None
    begun = [index for index, each in enumerate(stages) if each["steps"] or each["total_steps"]]
    index = max(begun, default=0)
    if status != "finished" and stages[index]["ended_by"] and index + 1 < len(stages):
        index += 1
    stage, before = stages[index], sum(each["steps"] for each in stages[:index])
    total = stage["total_steps"] if (stage["total_steps"] or 0) >= step - before else None
    goes_on_from = max((step if status == "running" else record["saved_step"]) - before, 0)
    left = (total - goes_on_from) * pace if total and pace is not None else None
    return {
        "name": stage["name"],
        "number": index + 1,
        "of": len(stages),
        "step": step - before,
        "total_steps": total,
        "seconds_left": 0 if status == "finished" else left,
        "ended_by": stage["ended_by"],
    }


def _metrics(run: Run, record: dict[str, Any], rows: list[dict[str, Any]]) -> tuple[dict[str, Any], Curve | None]:
    """The monitored one comes first, then the losses, and then the others that have a direction."""
    latest: dict[str, float | None] = dict(record["metrics"])
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name in [each for each in row if each not in ("stage", "epoch", "step")]:
            if row["step"] > record["step"] or name not in record["metrics"]:
                latest[name] = row[name]
            if row[name] is not None:
                series.setdefault(name, []).append((row["step"], row[name]))
    kept = run.kept_scores
    modes = record["modes"] | {name: each["mode"] for name, each in kept.items()}
    found = {}
    for name, value in latest.items():
        mode = modes.get(name) or (None if name.startswith(("time/", "memory/")) else mode_by_name(name))
        pick, best = max if mode == "max" else min, None
        # An earlier score may beat that of best.ckpt, if its stage had other validation data.
        since = record["best"]["step"] if record["best"] and record["best"]["monitor"] == name else 0
        if mode and (points := [point for point in series.get(name, ()) if point[0] >= since]):
            step, score = pick(points, key=lambda point: point[1])
            best = {"value": score, "step": step, "mode": mode}
        found[name] = {"latest": value if value is not None and math.isfinite(value) else None, "best": best}
    names = sorted(found, key=lambda name: (name not in kept, "loss" not in name, not found[name]["best"]))
    drawable = [name for name in names if len(series.get(name, ())) > 1]
    headline = next((name for name in drawable if name in kept), None) or loss_among(drawable)
    headline = headline or next(iter(drawable), None)
    return {name: found[name] for name in names}, Curve(headline, series[headline]) if headline else None


def _advice(run: Run, record: dict[str, Any], seconds: dict[str, Any]) -> dict[str, Any] | None:
    """The largest avoidable cause of lost time, and what helps. No setting shortens `start` or `down`."""
    cause = max(_ADVICE, key=seconds.__getitem__)
    training = sum(seconds.values()) - seconds["start"] - seconds["down"]
    if seconds[cause] <= max(_WORTH_MENTIONING * training, _FEWEST_SECONDS):
        return None
    words = _OF_SCRIPT if "script" in record else _OF_CONFIG
    if words is _OF_CONFIG and not (run.config.get("data") or {}).get("train"):  # The user's code makes the loaders.
        words = words | {"num_workers": _OF_SCRIPT["num_workers"]}
    return {"cause": cause, "share": seconds[cause] / training, "text": _ADVICE[cause].format(**words)}
