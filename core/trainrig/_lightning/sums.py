"""What `self.log` has gathered in an epoch, in a form that can be saved or sent to another rank."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from typing_extensions import override

from trainrig._base.terminal import notice


class _ResumedResults(_ResultCollection):
    """Training's results after a resume, until every saved name has been logged again."""

    order: list[str]
    awaited: set[str]

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, *args: Any, **kwargs: Any) -> None:
        key = f"{fx}.{name}"
        if key in self.awaited and key in self:  # A process group cannot be saved.
            self[key].meta.sync.group = kwargs.get("sync_dist_group")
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


def saved_results(results: _ResultCollection) -> dict[str, Any]:
    """The epoch's sums, and the latest step values, which Lightning repeats in each row. None only keeps a place."""
    saved: dict[str, Any] = dict.fromkeys(results.keys_in_order() if isinstance(results, _ResumedResults) else results)
    for key, result in results.items():
        if not result.has_reset:
            saved[key] = description_of(result)
            if result.meta.on_step and isinstance(result._forward_cache, torch.Tensor):
                saved[key]["latest"] = result._forward_cache.detach().cpu()
    return saved


def restore_results(results: _ResultCollection, saved: Mapping[str, Any], trainer: Trainer) -> None:
    results.clear()
    for key, described in saved.items():
        if described is None:
            continue
        result = result_for(results, key, described, trainer)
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


def merged_results(ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What several ranks have saved, as if one had logged it all."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for saved in ranks for key in saved):
        parts = [saved[key] for saved in ranks if saved.get(key)]
        merged[key] = whole = dict(parts[0]) if parts else None
        if whole and whole["meta"]["on_epoch"]:
            join = {"max": torch.max, "min": torch.min}.get(whole["meta"]["reduce_fx"], torch.sum)
            for name in whole.keys() & {"value", "cumulated_batch_size"}:
                whole[name] = join(torch.stack([part[name] for part in parts]))
    return merged


def description_of(result: _ResultMetric) -> dict[str, Any]:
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


def result_for(results: _ResultCollection, key: str, described: Mapping[str, Any], trainer: Trainer) -> Any:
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
