"""What `self.log` gathers: routed to the observer, and pooled over the ranks."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _ResultCollection,
    _ResultMetric,
)
from lightning.pytorch.utilities.model_helpers import is_overridden
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric
from typing_extensions import override

from trainrig._lightning.observer import Setup
from trainrig._lightning.sums import description_of, result_for
from trainrig._lightning.trainer import ObservedTrainer

_TRAINING_ENDS, _EVALUATION_ENDS = ("on_train_epoch_end",), ("on_validation_epoch_end", "on_test_epoch_end")


class EvaluationResults(_ResultCollection):
    def __init__(self, setup: Setup) -> None:
        super().__init__(training=False)
        self._setup = setup

    @override
    def log(self, *args: Any, **kwargs: Any) -> None:
        super().log(*args, **kwargs | {"sync_dist": False})  # Pooled at the end, asked for or not.

    @override
    def _forked_name(self, result_metric: _ResultMetric, on_step: bool) -> tuple[str, str]:
        meta = result_metric.meta
        if meta.add_dataloader_idx and meta.dataloader_idx is not None:
            name = self._setup.metric_name(meta.name, meta.dataloader_idx)
            if name is not None:
                return name, name + meta.forked_name(on_step).removeprefix(meta.name)
        return super()._forked_name(result_metric, on_step)


class LoggerConnector(_LoggerConnector):
    trainer: ObservedTrainer
    directions: dict[str, bool | None] | None = None
    _pooled: frozenset[str] = frozenset()
    _is_complete = False
    """Whether no rank has a hook that could log any more in this epoch."""

    @property
    @override
    def should_update_logs(self) -> bool:
        if self.trainer.training:
            return self.trainer.epoch_loop.logs_now() or self.trainer.should_stop
        return super().should_update_logs

    @override
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if not self.trainer.observer.takes_metrics:
            super().log_metrics(metrics, step)
        elif metrics:
            self._logged_metrics.update(metrics)
            self.trainer.observer.log(metrics)

    @override
    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self._pool()

    @override
    def on_epoch_end(self) -> None:
        self._pool()
        super().on_epoch_end()
        self._pooled, self._is_complete = frozenset(), False
        self._note_directions()

    def _note_directions(self) -> None:
        results = self.trainer._results
        found: dict[str, bool | None] = {}
        assert results is not None
        for result in results.values():
            direction = None if result.is_tensor else higher_is_better(getattr(result, "value", None))
            found |= dict.fromkeys(results._forked_name(result, on_step=False), direction)
        self.directions = (self.directions or {}) | found

    def _pool(self) -> None:
        """Give every rank the same epoch values: each logged sample counts once, whichever rank had it."""
        trainer, results = self.trainer, self.trainer._results
        if trainer.stage_setup.world.size == 1 or results is None or self._is_complete:
            return
        if trainer.stage_setup.turns and not results.training:  # Each rank has seen all the data.
            return
        latest = {name: torch.as_tensor(value).cpu() for name, value in self._callback_metrics.items()}
        own = {
            key: description_of(result)
            for key, result in results.items()
            if result.meta.on_epoch and not result.has_reset and key not in self._pooled
            if result.meta.sync.group is None  # A group of the user's own is left to Lightning.
        }
        for described in own.values():
            if described["meta"]["fx"] in _EVALUATION_ENDS and described.get("cumulated_batch_size") == 1:
                described["samples"] = _samples_evaluated(trainer)
        hooks = _TRAINING_ENDS if results.training else _EVALUATION_ENDS
        holders = trainer.lightning_module, *trainer.callbacks
        may_log = any(is_overridden(hook, each) for each in holders for hook in hooks)
        ranks, latest_of_ranks, may_log_on_ranks = zip(
            *trainer.stage_setup.world.gather((own, latest, may_log)), strict=True
        )
        self._is_complete = not any(may_log_on_ranks)
        device = trainer.strategy.root_device
        self._callback_metrics.update({name: value.to(device) for name, value in latest_of_ranks[0].items()})
        keys = sorted({key for described in ranks for key in described})
        for key in keys:
            parts = [described[key] for described in ranks if key in described]
            result = result_for(results, key, parts[0], trainer)
            if result.is_tensor:
                result._computed = _reduced(parts).to(device)
            else:  # A torchmetrics Metric syncs by itself, so every rank computes them in this order.
                result._computed = result.value.compute()
        self._pooled |= set(keys)


def wants_hyperparameters_logged(holder: LightningModule | LightningDataModule) -> bool:
    return holder._log_hyperparams


def higher_is_better(metric: object) -> bool | None:
    """What a torchmetrics Metric says of itself. A wrapper around one metric speaks for it."""
    own: bool | None = getattr(metric, "higher_is_better", None)
    if own is None and isinstance(metric, WrapperMetric):
        inner = [each for each in metric.children() if isinstance(each, Metric)]
        return higher_is_better(inner[0]) if len(inner) == 1 else None
    return own


def _samples_evaluated(trainer: Trainer) -> int:
    """On this rank, in the evaluation that is ending. A batch whose size is not known counts for one."""
    loop = trainer._evaluation_loop
    assert loop._combined_loader is not None
    limits = zip(loop._combined_loader.flattened, loop.max_batches, strict=True)
    return sum(size or 1 for feed, limit in limits for index, size in enumerate(feed.batch_sizes) if index < limit)


def _reduced(parts: list[dict[str, Any]]) -> torch.Tensor:
    values, reduction = torch.stack([part["value"] for part in parts]), parts[0]["meta"]["reduce_fx"]
    if reduction == "mean" and all("samples" in part for part in parts) and any(part["samples"] for part in parts):
        # Each rank has logged one value for its whole share, and the shares may differ in size or be empty.
        shares = torch.tensor([part["samples"] for part in parts], dtype=torch.float64)
        return (values[shares > 0].double() @ shares[shares > 0] / shares.sum()).to(values.dtype)
    if reduction == "mean":
        samples = sum(int(part["cumulated_batch_size"]) for part in parts)
        return (values.double().sum() / samples).to(values.dtype)
    reduced: torch.Tensor = getattr(torch, reduction)(values)
    return reduced
