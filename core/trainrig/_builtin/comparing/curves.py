"""A metric over the steps of a run, or its mean over several."""

from dataclasses import dataclass

from trainrig._builtin.comparing.entries import Entry, Mean, loss_among


@dataclass(frozen=True)
class Curve:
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
