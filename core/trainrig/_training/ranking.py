"""Decides which checkpoints of a stage are kept, and which is the best of the run."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainrig._assembly.monitor import Monitor, mode_for
from trainrig._checkpoints.writer import Destination
from trainrig._plan.plan import StagePlan
from trainrig._runs.record import Best


class Ranking:
    def __init__(self, stage: StagePlan, folder: Path, best: Best | None) -> None:
        keys = stage.keys.checkpoint
        place = stage.tree.nearest("checkpoint", "monitor").origin.problem("")
        self.monitor = Monitor(keys.monitor, place) if keys.monitor else None
        self.best = best
        self._mode = mode_for(keys.monitor or "", keys.mode)
        self._stage, self._folder, self._top_k = stage.name, folder, keys.top_k
        self._kept: list[tuple[str, float]] = []
        """File names with their scores, best first. Without a monitor, the score is the step."""

    def wants(self, score: float | None) -> bool:
        if score is None or math.isnan(score):
            return False
        is_full = 0 < self._top_k <= len(self._kept)
        return not is_full or self._order(score) < self._order(self._kept[self._top_k - 1][1])

    def place(self, step: int, score: float | None, last: bool) -> Destination:
        """Enter a checkpoint that is about to be written."""
        if self.monitor is None:
            score = step
        if score is None or not (self.wants(score) or self.monitor is None):
            return Destination(step=step, last=last)
        name = f"{self._stage}-step{step}.ckpt"
        ranked = [*(entry for entry in self._kept if entry[0] != name), (name, score)]
        ranked.sort(key=lambda entry: self._order(entry[1]))
        self._kept = ranked[: self._top_k] if self._top_k > 0 else ranked
        is_best = False
        if self.monitor and (self.best is None or self._order(score) < self._order(self.best.value)):
            is_best = True
            self.best = Best(monitor=self.monitor.name, mode=self._mode, value=score, stage=self._stage, step=step)
        obsolete = [file for file, _ in ranked[len(self._kept) :]]
        return Destination(
            step=step, last=last, ranked=name, is_scored=bool(self.monitor), best=is_best, obsolete=obsolete
        )

    def remove_strays(self) -> None:
        """Remove this stage's files that a killed process left unranked."""
        pattern = re.compile(re.escape(self._stage) + r"-step\d+\.ckpt")
        for file in self._folder.iterdir():
            if self._kept and pattern.fullmatch(file.name) and file.name not in dict(self._kept):
                file.unlink()

    def state(self) -> dict[str, Any]:
        return {
            "kept": self._kept,
            "best": self.best.model_dump() if self.best else None,
            "per_epoch": self.monitor is not None and self.monitor.per_epoch,
        }

    def restore(self, state: Mapping[str, Any], existing: set[str]) -> None:
        # A file is missing if a better one replaced it just before the kill. That one comes again.
        self._kept = [(name, score) for name, score in state["kept"] if name in existing]
        if self.monitor:
            self.monitor.per_epoch = state["per_epoch"]

    def _order(self, score: float) -> float:
        return score if self.monitor and self._mode == "min" else -score
