"""Decides, inside a trial's first run, whether it is worth going on."""

import math
from typing import Any

from trainrig import Run, RunInfo
from trainrig_sweep._folder import Objective, SweepFolder, Trial
from trainrig_sweep._options import SweepOptions
from trainrig_sweep._optuna import should_prune
from trainrig_sweep._scores import PRUNED, curve_of, is_judged

_judges: dict[str, "_Judge"] = {}


def judge(run: RunInfo, row: dict[str, Any]) -> str | None:
    if run.id not in _judges:
        _judges[run.id] = _Judge(run)
    return _judges[run.id].reason_to_end(row)


class _Judge:
    def __init__(self, run: RunInfo) -> None:
        self._run, self._folder = Run(run.folder), SweepFolder(run.folder.parent)
        self._options = SweepOptions.model_validate(run.config["sweep"])
        self._number: int = run.config["sweep"]["trial"]["number"]
        self._objective: Objective | None = None
        self._curve: dict[int, float] = {}
        self._validations = 0
        self._ended: dict[int, Trial] = {}

    def reason_to_end(self, row: dict[str, Any]) -> str | None:
        objective = self._objective or self._catch_up(row["step"])
        if objective is None or (metric := objective.metric) is None or metric not in row:
            return None
        self._validations += 1
        if not is_judged(self._validations):
            return None
        self._curve[self._validations] = math.nan if row[metric] is None else row[metric]
        if self._is_last(row["step"]):
            return None
        with self._folder.locked():
            trials = [self._ended.get(n) or self._folder.trial(n) for n in range(self._folder.count_trials())]
            self._ended = {each.number: each for each in trials if each.curve and each.number != self._number}
            own = trials[self._number]
            before = own.model_copy()
            if own.pruned_at is None and should_prune(self._options, objective.mode, trials, own, self._curve):
                own.pruned_at = self._validations
            if own != before:
                self._folder.write_trial(own)
        # A verdict stands, also for a run that was killed just after it.
        is_pruned = own.pruned_at is not None and self._validations >= own.pruned_at
        return f"{PRUNED} by {self._options.prune}" if is_pruned else None

    def _catch_up(self, step: int) -> Objective | None:
        """Read the objective, and this run's curve so far. There is no objective until some run has finished."""
        self._objective = objective = self._folder.header().objective
        if objective and objective.metric:
            rows = [row for row in self._run.history if row["step"] < step and objective.metric in row]
            self._curve, self._validations = curve_of(rows, objective.metric), len(rows)
        return objective

    def _is_last(self, step: int) -> bool:
        """Whether this is the run's last step, where pruning would save nothing and lose a score."""
        *earlier, last = self._run.record["stages"]
        return last["total_steps"] is not None and step >= sum(each["steps"] for each in earlier) + last["total_steps"]
