"""The metrics that the engine itself logs for a step, and the line that the progress bar shows."""

import time
from typing import Any

import torch

from trainrig._build.counting import counts_tokens, perplexity
from trainrig._build.plain import PlainModule
from trainrig._build.setup import StageSetup
from trainrig._stages.losses import Losses
from trainrig._stages.reporting.progress import described


class StepMetrics:
    def __init__(self, setup: StageSetup, losses: Losses) -> None:
        self._trainer, self._world, self._losses = setup.trainer, setup.sharers, losses
        self._is_plain = isinstance(setup.module, PlainModule)
        self._monitor = setup.stage.keys.checkpoint.monitor
        """It comes first on the bar, which may have room for one score only."""
        self._rates: list[Any] = []
        """For each group, a number, a tensor, or None where the optimizer finds its own step size."""
        self._scores: dict[str, float] = {}
        self._tokens = setup.step_weights if counts_tokens(setup.stage.weight_by) else None
        self._seconds = self._began = 0.0
        self._is_part_of_loss = setup.sharers.size > 1 and self._is_plain
        """A rank's loss then rises and falls with its share of the step."""

    def begin_step(self) -> None:
        """Validating and saving lie between steps, and are not timed."""
        self._began = time.perf_counter()

    def end_step(self) -> None:
        now = time.perf_counter()
        self._seconds, self._began = self._seconds + now - self._began, now

    def note_rates(self) -> None:
        """Before any scheduler moves on, so that a row has the rate that its step used."""
        rates = [group.get("lr") for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        self._rates = [each.clone() if isinstance(each, torch.Tensor) else each for each in rates]

    def note_scores(self) -> None:
        metrics = self._trainer.callback_metrics
        names = sorted((name for name in metrics if name.startswith("val")), key=lambda name: name != self._monitor)
        self._scores = {name: float(metrics[name]) for name in names}

    def for_row(self) -> dict[str, float]:
        """All ranks must call it."""
        optimizers = self._trainer.optimizers
        metrics = {"lr": float(self._rates[0])} if self._rates and self._rates[0] is not None else {}
        if len(self._rates) > 1:
            labels = [
                (f"optimizer{number}/" if len(optimizers) > 1 else "") + str(group.get("name", f"group{index}"))
                for number, optimizer in enumerate(optimizers)
                for index, group in enumerate(optimizer.param_groups)
            ]
            pairs = zip(labels, self._rates, strict=False)
            metrics |= {f"lr/{label}": float(rate) for label, rate in pairs if rate is not None}
        loss = self._losses.mean()
        if self._is_plain and (means := self._world.gather_numbers(loss)):
            metrics["train/loss"] = sum(means) / len(means)
            self._trainer.callback_metrics["train/loss"] = torch.tensor(metrics["train/loss"])
        if self._tokens and "train/loss" in metrics:
            metrics["train/perplexity"] = perplexity(metrics["train/loss"])
            self._trainer.callback_metrics["train/perplexity"] = torch.tensor(metrics["train/perplexity"])
        if self._tokens:
            tokens = float(self._tokens.counted)
            self.end_step()  # Only now has a device caught up.
            metrics["time/tokens_per_second"] = tokens / self._seconds
            self._tokens.counted = self._seconds = 0.0
        return metrics

    def for_display(self) -> str:
        loss = self._losses.mean()
        if self._is_part_of_loss and (whole := self._trainer.callback_metrics.get("train/loss")) is not None:
            loss = float(whole)
        shown = ({} if loss is None else {"loss": loss}) | self._scores
        if not self._is_plain and self._trainer.state.stage:
            shown |= self._trainer.progress_bar_metrics
        return described(shown)
