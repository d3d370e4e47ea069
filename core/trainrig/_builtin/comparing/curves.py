"""A metric over the steps of a run, or its mean over several."""

from dataclasses import dataclass

from trainrig._builtin.comparing.entries import Entry, Mean, loss_among


@dataclass(frozen=True)
class Curve:
    metric: str | None
    points: dict[int, Mean]
    """By step. A mean has the steps that all of its runs have."""
    last_step: int

    @classmethod
    def of(cls, entry: Entry, metric: str | None) -> "Curve":
        """run.json may lag behind metrics.jsonl, so that has the last word on the metric and the step."""
        metric, each_run, last_step = metric or entry.headline, [], 0
        for run in entry.counted:
            rows = run.history()
            metric = metric or loss_among(dict.fromkeys(name for row in rows for name in row))
            each_run.append({row["step"]: row[metric] for row in rows if metric and row.get(metric) is not None})
            last_step = max(last_step, run.record.step, rows[-1]["step"] if rows else 0)
        steps = [step for step in each_run[0] if all(step in each for each in each_run)] if each_run else []
        return cls(metric, {step: Mean.of([each[step] for each in each_run]) for step in steps}, last_step)
