"""A plain module's loss and metrics over one evaluation."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from trainrig._build.weighting import Count, masked, perplexity
from trainrig._distributed.metrics import MetricPool, metrics_in
from trainrig._hardware.world import World


class Tally:
    """The loss and metrics of one data set over one evaluation. Nothing leaves the device before its end."""

    def __init__(self, name: str, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._name = name
        self._metrics = {key: _fresh(metric, device) for key, metric in metrics.items()}
        self._means: dict[str, list[torch.Tensor]] = {}
        self._counts: dict[str, list[Count]] = {}

    def add(self, loss: torch.Tensor, count: Count, output: Any, target: Any, samples: int) -> None:
        """The loss is a mean over `count` things, and a metric that is a function one over the samples."""
        self._add("loss", masked(loss.detach().reshape(()), count), count)
        for name, metric in self._metrics.items():
            if isinstance(metric, Metric | MetricCollection):
                metric.update(output, target)
            else:
                self._add(name, torch.as_tensor(metric(output, target)).float().mean(), samples)

    def _add(self, name: str, mean: torch.Tensor, count: Count) -> None:
        self._means.setdefault(name, []).append(mean)
        self._counts.setdefault(name, []).append(count)

    def _sums(self, name: str) -> tuple[float, float]:
        counts: list[Any] = self._counts[name]
        on_device = isinstance(counts[0], torch.Tensor)
        weights = torch.stack(counts).cpu().double() if on_device else torch.tensor(counts, dtype=torch.float64)
        return float(torch.stack(self._means[name]).cpu().double() @ weights), float(weights.sum())

    def results(self, world: World, *, with_perplexity: bool) -> dict[str, float]:
        ranks = world.gather({name: self._sums(name) for name in self._means})
        values: dict[str, Any] = {}
        for name in dict.fromkeys(name for sums in ranks for name in sums):
            totals, counts = zip(*(sums[name] for sums in ranks if name in sums), strict=True)
            values[name] = sum(totals) / sum(counts) if any(counts) else math.nan
        if with_perplexity and "loss" in values:
            values.setdefault("perplexity", perplexity(values["loss"]))
        stateful = {name: each for name, each in self._metrics.items() if isinstance(each, Metric | MetricCollection)}
        MetricPool(metrics_in(stateful.values()) if world.size > 1 else (), world).open()
        values |= {name: metric.compute() for name, metric in stateful.items()}
        return _scalars(self._name, values)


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
