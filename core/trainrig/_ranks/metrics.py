"""Saves torchmetrics' states, and pools them over ranks whose shares differ in length or are empty."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from trainrig._base.errors import ConfigError
from trainrig._ranks.world import World


def metrics_in(holders: Iterable[object]) -> list[Metric]:
    """The torchmetrics objects in modules, and among the attributes of callbacks."""
    things = [each for holder in holders for each in (holder, *vars(holder).values())]
    modules = [module for thing in things if isinstance(thing, torch.nn.Module) for module in thing.modules()]
    return list({id(module): module for module in modules if isinstance(module, Metric)}.values())


def metric_state(metric: Metric) -> dict[str, Any]:
    states = {
        name: list(each) if isinstance(each, list) else each.clone() for name, each in metric.metric_state.items()
    }
    return {"updates": metric.update_count, "states": move_data_to_device(states, "cpu")}


def set_metric_state(metric: Metric, saved: dict[str, Any]) -> None:
    for name, state in move_data_to_device(saved["states"], metric.device).items():
        setattr(metric, name, list(state) if isinstance(state, list) else state.clone())
    metric._update_count, metric._computed = saved["updates"], None


def take_over_states(metric: Metric, ranks: Sequence[dict[str, Any]], world: World, *, is_exact: bool) -> None:
    """After a resume on other processes. Rank 0 gets all that the ranks had, so that each sample counts once."""
    reductions, states = metric._reductions, [each["states"] for each in ranks]
    lists = {name for name, each in states[0].items() if isinstance(each, list)}
    kinds = {reduce for name, reduce in reductions.items() if name not in lists}
    if not kinds <= {dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat}:  # Only its own `compute` can join them.
        if len(ranks) > world.size and is_exact:
            raise ConfigError(
                f"{type(metric).__name__} has samples on {len(ranks)} ranks, and its states cannot be joined, so on "
                f"{world.size} it would lack some until its reset. Resume on {len(ranks)} or more processes. If that "
                "value does not matter, set data.resume: inexact."
            )
        if world.rank < len(ranks):
            set_metric_state(metric, ranks[world.rank])
    elif world.is_rank_zero or (not lists and kinds <= {dim_zero_max, dim_zero_min}):
        joined: dict[str, Any] = {name: [item for each in states for item in each[name]] for name in lists}
        for name, reduce in reductions.items():
            if name not in lists and callable(reduce):
                parts: Any = [each[name] for each in states]
                joined[name] = reduce(parts if reduce is dim_zero_cat else torch.stack(parts))
        set_metric_state(metric, {"updates": sum(each["updates"] for each in ranks), "states": joined})


class MetricPool:
    """Replaces torchmetrics' sync, which hangs when the ranks' list states differ in length.

    Until `open` is called the metrics do not sync at all, so that `compute()` within a batch is safe.
    """

    def __init__(self, metrics: Iterable[Metric], world: World) -> None:
        self.world, self.is_open = world, False
        self._metrics = list(metrics)
        for metric in self._metrics:
            vars(metric)["_sync_dist"] = _PooledSync(metric, self)

    def open(self) -> None:
        self.is_open = True
        for metric in self._metrics:
            metric._computed = None

    def close(self) -> None:
        for metric in self._metrics:
            vars(metric).pop("_sync_dist", None)


_pooled: dict[int, ExitStack] = {}


def pool_from_now_on(metric: Metric, world: World, intercepted: Callable[..., AbstractContextManager[None]]) -> None:
    """For a script's metric with list states, which it may compute at any later time. Nothing is stored on it."""
    has_lists = any(isinstance(each, list) for each in metric._defaults.values())
    is_stock = type(metric)._sync_dist.__module__.startswith("torchmetrics.")
    if has_lists and is_stock and metric.process_group is None and id(metric) not in _pooled:
        _pooled[id(metric)] = kept = ExitStack()
        kept.enter_context(intercepted(metric, "_sync_dist", lambda *_, **__: _pool_states(metric, world)))


class _PooledSync:
    def __init__(self, metric: Metric, pool: MetricPool) -> None:
        self._metric, self._pool = metric, pool

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        if not self._pool.is_open:
            return
        stock, own = Metric._sync_dist, type(self._metric)._sync_dist
        # MeanAveragePrecision adds only a way to gather its masks, which are pooled like any other state.
        if own is stock or own.__module__.startswith("torchmetrics.detection."):
            return _pool_states(self._metric, self._pool.world)
        base: Any = Metric  # The metric's own sync runs, and gets ours where it calls `super()`.
        base._sync_dist = lambda metric, *_, **__: _pool_states(metric, self._pool.world)
        try:
            own(self._metric, *arguments, **keywords)
        finally:
            base._sync_dist = stock


def _pool_states(metric: Metric, world: World) -> None:
    own = move_data_to_device(metric.metric_state, "cpu") if metric.update_called else None
    states = [move_data_to_device(s, metric.device) for s in world.gather(own) if s is not None]
    if not states:
        return
    for name, reduce in metric._reductions.items():
        parts = [state[name] for state in states]
        joined: Any = [item for part in parts for item in part] if isinstance(parts[0], list) else torch.stack(parts)
        setattr(metric, name, reduce(joined) if callable(reduce) and len(joined) else joined)
