"""What `self.log` gathers: routed to the observer, pooled over the ranks, and saved in mid-epoch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric
from typing_extensions import override

from trainrig._lightning.observer import Setup
from trainrig._terminal import notice

if TYPE_CHECKING:
    from trainrig._lightning.trainer import ObservedTrainer

_EVALUATION_ENDS = ("on_validation_epoch_end", "on_test_epoch_end")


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


class _ResumedResults(_ResultCollection):
    """Training's results after a resume, until every saved name has been logged again."""

    order: list[str]
    awaited: set[str]

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, *args: Any, **kwargs: Any) -> None:
        key = f"{fx}.{name}"
        try:
            super().log(fx, name, *args, **kwargs)
        except MisconfigurationException:
            if key not in self.awaited or key not in self:
                raise
            if self.pop(key).meta.on_epoch:
                notice(f"self.log({name!r}) has other arguments than before, so this epoch's value starts afresh.")
            super().log(fx, name, *args, **kwargs)
        if key in self.awaited:
            self.awaited.remove(key)
            for each in self.keys_in_order():  # It is the order within a row of metrics.jsonl.
                if each in self:
                    self[each] = self.pop(each)
            if not self.awaited:
                self.__class__ = _ResultCollection  # type: ignore[assignment]

    def keys_in_order(self) -> list[str]:
        return list(dict.fromkeys([*self.order, *self]))


class LoggerConnector(_LoggerConnector):
    trainer: ObservedTrainer
    directions: dict[str, bool | None] | None = None
    _pooled: frozenset[str] = frozenset()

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
        self._pooled = frozenset()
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
        if trainer.stage_setup.world.size == 1 or results is None:
            return
        latest = {name: torch.as_tensor(value).cpu() for name, value in self._callback_metrics.items()}
        own = {
            key: _described(result)
            for key, result in results.items()
            if result.meta.on_epoch and _is_current(result) and key not in self._pooled
        }
        for described in own.values():
            if described["meta"]["fx"] in _EVALUATION_ENDS and described.get("cumulated_batch_size") == 1:
                described["samples"] = _samples_evaluated(trainer)
        ranks = trainer.stage_setup.world.gather((own, latest))
        device = trainer.strategy.root_device
        self._callback_metrics.update({name: value.to(device) for name, value in ranks[0][1].items()})
        keys = sorted({key for described, _ in ranks for key in described})
        for key in keys:
            parts = [described[key] for described, _ in ranks if key in described]
            result = _result_for(results, key, parts[0], trainer)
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


def saved_results(results: _ResultCollection) -> dict[str, Any]:
    """The epoch's sums, and the latest step values, which Lightning repeats in each row. None only keeps a place."""
    saved: dict[str, Any] = dict.fromkeys(results.keys_in_order() if isinstance(results, _ResumedResults) else results)
    for key, result in results.items():
        if _is_current(result):
            saved[key] = _described(result)
            if result.meta.on_step and isinstance(result._forward_cache, torch.Tensor):
                saved[key]["latest"] = result._forward_cache.detach().cpu()
    return saved


def restore_results(results: _ResultCollection, saved: Mapping[str, Any], trainer: Trainer) -> None:
    results.clear()
    for key, described in saved.items():
        if described is None:
            continue
        result = _result_for(results, key, described, trainer)
        for name in ("value", "cumulated_batch_size"):
            if name in described:
                setattr(result, name, described[name].to(trainer.strategy.root_device))
        if "latest" in described:
            result._forward_cache = described["latest"].to(trainer.strategy.root_device)
            if not result.is_tensor:
                result.value._forward_cache = result._forward_cache
    if saved:
        results.__class__ = _ResumedResults
        vars(results).update(order=list(saved), awaited=set(saved))


def _samples_evaluated(trainer: Trainer) -> int:
    """On this rank, in the evaluation that is ending. A batch whose size is not known counts for one."""
    loop = trainer._evaluation_loop
    assert loop._combined_loader is not None
    limits = zip(loop._combined_loader.flattened, loop.max_batches, strict=True)
    return sum(size or 1 for feed, limit in limits for index, size in enumerate(feed.batch_sizes) if index < limit)


def _is_current(result: _ResultMetric) -> bool:
    return not result.has_reset and result.meta.sync.group is None


def _described(result: _ResultMetric) -> dict[str, Any]:
    meta = result.meta
    settings = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
    described: dict[str, Any] = {
        "meta": settings | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": (meta.sync.should, meta.sync.rank_zero_only),
    }
    for name in ("value", "cumulated_batch_size"):
        if result.is_tensor and hasattr(result, name):
            described[name] = getattr(result, name).detach().cpu()
    return described


def _result_for(results: _ResultCollection, key: str, described: Mapping[str, Any], trainer: Trainer) -> Any:
    if key not in results:
        meta = _Metadata(**described["meta"])
        should, rank_zero_only = described["sync"]
        meta.sync = _Sync(fn=trainer.strategy.reduce, _should=should, rank_zero_only=rank_zero_only)
        results[key] = _ResultMetric(meta, is_tensor="value" in described).to(trainer.strategy.root_device)
    result = results[key]
    if not result.is_tensor and not hasattr(result, "value"):
        result.value = trainer.lightning_module.get_submodule(result.meta.metric_attribute)
    result.has_reset, result._update_count = False, 1
    return result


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
