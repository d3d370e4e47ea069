"""Watches one metric: when it has a new value, and which direction is better."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from trainrig._errors import ConfigError, never_logged
from trainrig._terminal import notice, say

if TYPE_CHECKING:  # This module stays light, because plugins may import all of trainrig's public names.
    from lightning.pytorch import Trainer

Mode = Literal["min", "max"]

_SCORES = re.compile(
    r"acc(uracy)?\d*|f1(score)?|fbeta(score)?|auc|au(ro|pr)c|ap\d*|map\d*|precision|recall|sensitivity|specificity"
    r"|m?iou|jaccard(index)?|dice|psnr|ssim|bleu|rouge\w*|r2(score)?|mcc|kappa|ndcg|mrr|cmc|reward|top\d+"
    r"|corr(coef|elation)?|exactmatch|spearman\w*|pearson\w*|kendall\w*"
)
_LOSSES = {"loss", "error", "err"}
# These count as scores only where no other word of the name says otherwise: neg_log_likelihood, brier_score.
_VAGUE_SCORES = re.compile(r"scores?|(log)?likelihood|loglik|logprob|elbo")
_LOWER = re.compile(r"neg(ative)?|nll|brier|fid|kid|lpips|r?mse|mae|s?mape|crps|[wc]er|perplexity|ppl|dist(ance)?")


class Monitor:
    """A validation metric is new after each validation; any other metric, at the end of each epoch.

    Call `start` from `on_train_start`, `after_validation` from `on_validation_end` outside the sanity check, and
    `after_epoch` from `on_train_epoch_end`. Each of those two gives the value if it is new, and otherwise None.
    """

    def __init__(self, name: str, mode: Mode | None = None, *, owner: str = "") -> None:
        """`owner` names the watcher, or its place in the config, in messages."""
        self.name, self._owner = name, owner
        self.mode: Mode = mode or guessed_mode(name)
        """If none was given, it is final from the first value on."""
        self._is_settled = self._is_unchecked = mode is not None
        self._is_per_epoch = name.startswith("train")

    def start(self, trainer: Trainer) -> None:
        """Take the direction from the metric, or else from the config's other watchers, or else print the guess."""
        self._check_given_mode(trainer)
        if self._is_settled or self._ask_metric(trainer) or self._ask_config(trainer):
            return
        if trainer.is_global_zero:
            better, other = ("Higher", "min") if self.mode == "max" else ("Lower", "max")
            say(f"{self._prefix}{better} {self.name} counts as better, by its name. If not, set mode: {other}.")

    def after_validation(self, trainer: Trainer) -> float | None:
        if self.name not in trainer.callback_metrics and not self.name.startswith("val"):
            self._is_per_epoch = True  # It may yet be logged when the epoch ends.
        return None if self._is_per_epoch else self._read(trainer)

    def after_epoch(self, trainer: Trainer) -> float | None:
        return self._read(trainer) if self._is_per_epoch or not trainer.enable_validation else None

    def state_dict(self) -> dict[str, Any]:
        return {"per_epoch": self._is_per_epoch, "mode": self.mode if self._is_settled else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_per_epoch = state.get("per_epoch", self._is_per_epoch)
        if state.get("mode"):
            self.mode, self._is_settled = state["mode"], True

    @property
    def _prefix(self) -> str:
        return f"{self._owner}: " if self._owner else ""

    def _read(self, trainer: Trainer) -> float:
        metrics = trainer.callback_metrics
        if self.name not in metrics:
            raise ConfigError(f"{self._prefix}{never_logged(self.name, metrics)}")
        if not self._is_settled:  # A metric that the sanity check did not log shows itself only now.
            guess, self._is_settled = self.mode, True
            if self._ask_metric(trainer) and self.mode != guess and trainer.is_global_zero:
                say(f"{self._prefix}{self.name} says itself that its mode is {self.mode}, which is used.")
        self._check_given_mode(trainer)
        self._is_unchecked = False
        return float(metrics[self.name])

    def _ask_metric(self, trainer: Trainer) -> bool:
        from trainrig._build.directions import known_direction

        higher_is_better = known_direction(trainer, self.name)
        if higher_is_better is not None:
            self.mode = "max" if higher_is_better else "min"
        return higher_is_better is not None

    def _ask_config(self, trainer: Trainer) -> bool:
        from trainrig._build.monitors import stated_mode

        setup = getattr(trainer, "stage_setup", None)  # A plugin's callback may also run under the stock Trainer.
        mode = stated_mode(setup.stage, self.name) if setup else None
        self.mode = mode or self.mode
        return mode is not None

    def _check_given_mode(self, trainer: Trainer) -> None:
        if not self._is_unchecked:
            return
        from trainrig._build.directions import known_direction

        higher_is_better = known_direction(trainer, self.name)
        self._is_unchecked = higher_is_better is None
        if higher_is_better == (self.mode == "min") and trainer.is_global_zero:
            better, right = ("higher", "max") if higher_is_better else ("lower", "min")
            notice(
                f"{self._prefix}the mode is {self.mode}, but {self.name} says that {better} is better, so its worst "
                f"value counts as the best. If that is not meant, set mode: {right} beside the monitor."
            )


def guessed_mode(name: str) -> Mode:
    words = set(_words(name))
    is_score = any(map(_SCORES.fullmatch, words))
    is_vague_score = any(map(_VAGUE_SCORES.fullmatch, words)) and not any(map(_LOWER.fullmatch, words))
    return "max" if (is_score or is_vague_score) and not words & _LOSSES else "min"


def _words(name: str) -> Iterator[str]:
    """Every run of pieces between separators, since a capital may begin a word (valAcc) or lie in one (mIoU)."""
    for chunk in re.split(r"[^A-Za-z0-9]+", name):
        pieces = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", chunk)
        for start in range(len(pieces)):
            for end in range(start, min(start + 4, len(pieces))):
                yield "".join(pieces[start : end + 1]).lower()
