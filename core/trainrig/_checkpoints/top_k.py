"""Decides which checkpoints of a stage are kept, and which is the best of the run."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainrig._checkpoints.store import Destination
from trainrig._folder.record import Best

Mode = Literal["min", "max"]


class Ranked(NamedTuple):
    file: str
    score: float
    """Without a monitor, the step."""


class Score(NamedTuple):
    value: float
    mode: Mode

    def beats(self, other: float) -> bool:
        return self.value < other if self.mode == "min" else self.value > other


class TopK:
    def __init__(self, stage: str, k: int, monitor: str | None, best: Best | None) -> None:
        """`k` is -1 to keep all. `best` is that of earlier stages, if their scores compare with this one's."""
        self._stage, self._k, self._monitor, self.best = stage, k, monitor, best
        self.kept: list[Ranked] = []
        """Best first."""

    def wants(self, score: Score | None) -> bool:
        if score is None or math.isnan(score.value):
            return False
        is_full = 0 < self._k <= len(self.kept)
        return not is_full or score.beats(self.kept[self._k - 1].score)

    def place(self, step: int, score: Score | None, *, last: bool) -> Destination:
        """Enter a checkpoint that is about to be written."""
        if self._monitor is None:
            score = Score(step, "max")
        elif score is None or not self.wants(score):
            return Destination(step=step, last=last)
        name = ranked_name(self._stage, step)
        ranked = [*(each for each in self.kept if each.file != name), Ranked(name, score.value)]
        ranked.sort(key=lambda each: each.score, reverse=score.mode == "max")
        self.kept = ranked[: self._k] if self._k > 0 else ranked
        is_best = False
        if self._monitor and (self.best is None or self.best.mode != score.mode or score.beats(self.best.value)):
            is_best = True
            self.best = Best(monitor=self._monitor, mode=score.mode, value=score.value, stage=self._stage, step=step)
        obsolete = [each.file for each in ranked[len(self.kept) :]]
        is_scored = self._monitor is not None
        return Destination(step=step, last=last, ranked=name, is_scored=is_scored, best=is_best, obsolete=obsolete)

    def strays(self, folder: Path) -> list[Path]:
        """This stage's files that a killed process left unranked."""
        pattern, kept = re.compile(re.escape(self._stage) + r"-step\d+\.ckpt"), {each.file for each in self.kept}
        return [file for file in folder.iterdir() if kept and pattern.fullmatch(file.name) and file.name not in kept]

    def state_dict(self) -> dict[str, Any]:
        return {"kept": list(map(tuple, self.kept)), "best": self.best.model_dump() if self.best else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.kept = kept_in(state)  # A file that is gone keeps its place, or a worse one would count as the best.
        self.best = best_in(state)


def ranked_name(stage: str, step: int) -> str:
    return f"{stage}-step{step}.ckpt"


def kept_in(state: Mapping[str, Any]) -> list[Ranked]:
    return [Ranked(*each) for each in state["kept"]]


def best_in(state: Mapping[str, Any]) -> Best | None:
    return Best(**state["best"]) if state["best"] else None
