"""Steps in which the ranks' samples do not go round.

A rank that has none takes the step on a copy of another rank's batch, so that every collective is answered. That
filler has a weight of 0, and here it is kept from leaving any other trace.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainrig._lightning.patches import patched
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._ranks.metrics import metrics_in


def batch_norms_in(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if isinstance(each, _BatchNorm)]


@contextmanager
def uneven_step(trainer: ObservedTrainer, weight: float, *, has_lone_sample: bool) -> Iterator[None]:
    """Around a whole batch, with its hooks."""
    module, loop = trainer.lightning_module, trainer.epoch_loop
    with ExitStack() as undo:
        if has_lone_sample:  # One sample has no statistics, so the running ones stand in.
            for layer in batch_norms_in(module):
                undo.enter_context(patched(layer, "training", False))
        if not module.automatic_optimization:
            undo.enter_context(_with_weighted_backward(trainer, weight))
        if weight == 0:
            undo.enter_context(patched(trainer, "is_filler_step", True))
            undo.enter_context(metrics_kept([module, *trainer.callbacks]))
            undo.enter_context(sums_kept(loop._results))
            optimization = loop.automatic_optimization if module.automatic_optimization else loop.manual_optimization
            undo.enter_context(patched(optimization, "run", _buffers_kept(module)(optimization.run)))
            for holder, place in [(module, 0), *((each, 2) for each in trainer.callbacks)]:
                for hook, offset in (("on_train_batch_start", 0), ("on_train_batch_end", 1)):
                    if is_overridden(hook, holder):
                        without_samples = _without_samples(getattr(holder, hook), slice(place, place + offset + 1))
                        undo.enter_context(patched(holder, hook, without_samples))
        yield


@contextmanager
def _with_weighted_backward(trainer: ObservedTrainer, weight: float) -> Iterator[None]:
    backward = trainer.strategy.backward

    def weighted(loss: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        return backward(loss * weight, *arguments, **keywords)

    with patched(trainer.strategy, "backward", weighted):
        yield


@contextmanager
def _buffers_kept(module: LightningModule) -> Iterator[None]:
    """Those of a BatchNorm that pools the ranks' samples leave the filler out by themselves, and must stay in step."""
    pooled = [each for each in batch_norms_in(module) if isinstance(each, nn.SyncBatchNorm) or "forward" in vars(each)]
    synced = {id(each) for layer in pooled for each in layer.buffers()}
    own = [(name, each) for name, each in module.named_buffers() if id(each) not in synced]
    before = {name: each.clone() for name, each in own if not nn.parameter.is_lazy(each)}
    yield
    for name, buffer in module.named_buffers():
        if name in before and before[name].shape == buffer.shape:
            buffer.data.copy_(before[name])  # A graph that is kept for a later batch may have saved it.


@contextmanager
def metrics_kept(holders: list[Any]) -> Iterator[None]:
    before = [(each, each._update_count, each._copy_state_dict()) for each in metrics_in(holders)]
    yield
    for metric, updates, states in before:
        if metric.update_called:  # Otherwise the step has reset it, as it has on the other ranks.
            for name, state in states.items():
                setattr(metric, name, state)
            metric._update_count, metric._computed = updates, None


@contextmanager
def sums_kept(results: _ResultCollection) -> Iterator[None]:
    before = {key: each._copy_state_dict() for key, each in results.items() if each.is_tensor}
    yield
    for key, result in results.items():
        if result.is_tensor and result.meta.on_epoch:
            for name, state in before.get(key, result._defaults).items():
                setattr(result, name, state.to(getattr(result, name).device, copy=True))


def _without_samples(hook: Callable[..., Any], places: slice) -> Callable[..., Any]:
    """`places` are those of the step's outputs and its batch among the hook's arguments."""

    def call(*arguments: Any) -> Any:
        shown = list(arguments)
        shown[places] = map(emptied, arguments[places])
        layout = _layout(shown[places][-1])
        try:
            response = hook(*shown)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            # It cannot do without samples, as `max()` cannot. An error of another cause is raised again here.
            return hook(*arguments)
        # A hook that edits the batch prepares it for `training_step`, which gets the real one.
        return response if _layout(shown[places][-1]) == layout else hook(*arguments)

    return call


def emptied(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value[:0] if value.ndim and getattr(value, "layout", torch.strided) == torch.strided else value
    if isinstance(value, Mapping) and hasattr(value, "__setitem__"):
        mapping: Any = copy(value)
        for key, item in value.items():
            mapping[key] = emptied(item)
        return mapping
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(emptied, value))
    if type(value) in (list, tuple):
        is_column = all(isinstance(each, str | int | float) for each in value)
        return type(value)(() if is_column else map(emptied, value))
    return value


def _layout(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _layout(item) for key, item in value.items()}
    return [_layout(each) for each in value] if isinstance(value, list | tuple) else id(value)
