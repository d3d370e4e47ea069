"""Watches one metric, and says when it has a new value."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from lightning.pytorch import Trainer

from trainrig._config.tree import Origin
from trainrig._errors import ConfigError, listed, suggest
from trainrig._plan.plan import StagePlan
from trainrig._terminal import notice

_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?\d*|f1|f1score|fbeta|auc|auroc|ap|map|precision|recall|m?iou|jaccard|dice|psnr|ssim|bleu|rouge\w*"
    r"|r2|mcc|ndcg|mrr|cmc|reward|top\d+"
)


def mode_for(name: str, given: Literal["min", "max"] | None) -> Literal["min", "max"]:
    words = re.split(r"[^a-z0-9]+", name.lower())
    is_score = any(map(_HIGHER_IS_BETTER.fullmatch, words)) and not {"loss", "error", "err"} & set(words)
    return given or ("max" if is_score else "min")


def never_logged(name: str, logged: Iterable[str]) -> str:
    names = sorted(logged)
    hint = suggest(name, names)
    hint = f" {hint}" if hint.startswith("Did") else ""
    return f"the metric {name!r} is never logged.{hint} These are: {listed(names, 30) or 'none'}."


def watched(stage: StagePlan) -> Iterator[tuple[str, Origin]]:
    """The metrics that a stage's config depends on, each with the place that names it."""
    if name := stage.keys.checkpoint.monitor:
        yield name, stage.tree.nearest("checkpoint", "monitor").origin
    for index, keys in enumerate(stage.keys.schedulers):
        if keys.monitor:
            yield keys.monitor, stage.tree.nearest("schedulers", index, "monitor").origin
    for slot in stage.callbacks:
        arguments = dict(slot.options) if slot.options else slot.args.plain()
        if isinstance(arguments.get("monitor"), str) and arguments.get("strict") is not False:
            yield arguments["monitor"], (slot.args.get("monitor") or slot).origin


def check_after_sanity(stage: StagePlan, logged: Collection[str]) -> None:
    """Some modules log less in the sanity check, so only a near miss is taken for a mistake already."""
    for name, origin in watched(stage):
        if name.startswith("val") and name not in logged:
            if difflib.get_close_matches(name, logged, cutoff=0.85) or any(x.startswith(name) for x in logged):
                raise origin.error(never_logged(name, logged))
            notice(origin.problem(f"the sanity check did not log {name!r}. If validation does not, the run stops."))


class Monitor:
    """A validation metric is new after each validation; any other metric, at the end of each epoch."""

    def __init__(self, name: str, place: str) -> None:
        self.name, self._place = name, place
        self.per_epoch = name.startswith("train")

    def after_validation(self, trainer: Trainer) -> float | None:
        if self.name not in trainer.callback_metrics and not self.name.startswith("val"):
            self.per_epoch = True  # It may yet be logged when the epoch ends.
        return None if self.per_epoch else self._read(trainer)

    def after_epoch(self, trainer: Trainer) -> float | None:
        return self._read(trainer) if self.per_epoch or not trainer.enable_validation else None

    def _read(self, trainer: Trainer) -> float:
        metrics = trainer.callback_metrics
        if self.name not in metrics:
            raise ConfigError(f"{self._place}{never_logged(self.name, metrics)}")
        return float(metrics[self.name])
