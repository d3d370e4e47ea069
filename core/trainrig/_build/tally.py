"""A plain module's loss and metrics over one evaluation."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from trainrig._build.counting import masked, perplexity
from trainrig._build.function_metric import FunctionMetrics
from trainrig._build.reductions import Count
from trainrig._ranks.metrics import MetricPool, metrics_in
from trainrig._ranks.world import World


class Tally:
    """The loss and metrics of one data set over one evaluation. Nothing leaves the device before its end."""

    def __init__(
        self,
        name: str,
        metrics: Mapping[str, Any],
        device: torch.device,
        count_labels: Callable[[Any], Count],
        batches: float,
    ) -> None:
        self._name, self._device = name, device
        fresh = {key: _fresh(metric, device) for key, metric in metrics.items()}
        self._metrics = {key: each for key, each in fresh.items() if isinstance(each, Metric | MetricCollection)}
        functions = {key: each for key, each in fresh.items() if key not in self._metrics}
        self._functions = FunctionMetrics(functions, count_labels, batches) if functions else None
        self._losses: list[torch.Tensor] = []
        self._counts: list[Count] = []
        self._is_sum = False

    def add(self, loss: torch.Tensor, count: Count | None, output: Any, target: Any, samples: int) -> None:
        """The loss is a mean over `count` things, or with None a sum."""
        self._is_sum |= count is None
        self._counts.append(1 if count is None else count)
        self._losses.append(masked(loss.detach().reshape(()), self._counts[-1]))
        for metric in self._metrics.values():
            metric.update(output, target)
        if self._functions:
            self._functions.add(output, target, samples)

    def results(self, world: World, *, with_perplexity: bool) -> dict[str, float]:
        values: dict[str, Any] = {}
        if ranks := [each for each in world.gather(self._sums()) if each]:
            totals, counts, are_sums = zip(*ranks, strict=True)
            values["loss"] = sum(totals) if any(are_sums) else sum(totals) / sum(counts) if any(counts) else math.nan
        if self._functions:
            values |= self._functions.results(world, self._device)
        if with_perplexity and "loss" in values:
            values.setdefault("perplexity", perplexity(values["loss"]))
        MetricPool(metrics_in(self._metrics.values()) if world.size > 1 or _has_group() else (), world).open()
        values |= {name: metric.compute() for name, metric in self._metrics.items()}
        return _scalars(self._name, values)

    def _sums(self) -> tuple[float, float, bool] | None:
        if not self._losses:
            return None
        counts: list[Any] = self._counts
        if any(isinstance(each, torch.Tensor) for each in counts):  # They come off the device in one copy.
            counts = torch.stack(
                [
                    self._losses[0].new_full((), each, dtype=torch.float32) if isinstance(each, int | float) else each
                    for each in counts
                ]
            ).tolist()
        weights = torch.tensor(counts, dtype=torch.float64)
        return float(torch.stack(self._losses).cpu().double() @ weights), float(weights.sum()), self._is_sum


def _has_group() -> bool:
    """torchmetrics would then sync by itself, also over ranks that have each seen all the data."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _fresh(metric: Any, device: torch.device) -> Any:
    if isinstance(metric, torch.nn.Module):
        metric = copy.deepcopy(metric).to(device)
    if isinstance(metric, Metric | MetricCollection):
        metric.reset()
    return metric


def _scalars(name: str, value: Any) -> dict[str, float]:
    """A metric that gives a mapping or one value for each class is logged as NAME/KEY."""
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if not isinstance(value, Mapping | list | tuple):
        return {name: float(value)}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {label: number for key, item in items for label, number in _scalars(f"{name}/{key}", item).items()}
