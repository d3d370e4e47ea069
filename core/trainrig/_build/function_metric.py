"""A metric that is a function of outputs and targets, taken over a whole data set."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from trainrig._build.reductions import Count
from trainrig._errors import ConfigError
from trainrig._hardware.world import World

MOST_KEPT_BYTES = 256 * 2**20
_WITNESSES = 4


class Batch(NamedTuple):
    arguments: tuple[Any, Any]
    """The output and the target."""
    samples: int
    labels: Count
    """The labels that the loss does not ignore."""


class _Mean(NamedTuple):
    value: torch.Tensor
    samples: int
    labels: Count


class FunctionMetrics:
    """Each function is called once, on all the outputs and targets.

    Where those are too large, or do not join, the batches' values are averaged, if the first batches show that to be
    the same.
    """

    def __init__(
        self, functions: dict[str, Callable[..., Any]], count_labels: Callable[[Any], Count], batches: float
    ) -> None:
        """`batches` is how many there will be, or infinite if that is not known."""
        self._functions, self._count_labels = functions, count_labels
        self._expected = batches if math.isfinite(batches) else 1
        self._kept: list[Batch] = []
        self._bytes = 0
        self._means: dict[str, list[_Mean]] = {}
        self._weights: dict[str, list[str]] = {name: ["samples", "labels"] for name in functions}
        """For each function, the counts that it may yet be a mean over."""
        self._witnesses = 0

    def add(self, output: Any, target: Any, samples: int) -> None:
        arguments = tree_map(_as_plain, (output, target))
        batch = Batch(arguments, samples, self._count_labels(target))
        size = sum(each.nbytes for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
        self._bytes += size
        if self._means or max(self._bytes, size * self._expected) > MOST_KEPT_BYTES:
            self._average([*self._kept, batch])
        else:  # A model may write its next output into the same memory.
            self._kept.append(batch._replace(arguments=tree_map_only(torch.Tensor, torch.clone, arguments)))

    def results(self, world: World, device: torch.device) -> dict[str, float]:
        """All ranks must call it."""
        own = (self._kept, self._means, self._weights)
        ranks = move_data_to_device(world.gather(move_data_to_device(own, "cpu")), device) if world.size > 1 else [own]
        batches = [batch for kept, _, _ in ranks for batch in kept]
        if not any(means for _, means, _ in ranks) and (whole := _joined(batches)):
            return {name: float(self._value(name, whole)) for name in self._functions}
        self._means = {name: [each for _, means, _ in ranks for each in means.get(name, ())] for name in self._weights}
        for name, weights in self._weights.items():
            weights[:] = [each for each in weights if all(each in theirs[name] for _, _, theirs in ranks)]
        self._witnesses = 0
        self._average(batches)
        return {name: _weighted(means, self._weight(name)) for name, means in self._means.items() if means}

    def _average(self, batches: Sequence[Batch]) -> None:
        self._kept = []
        for batch in batches:
            halves = self._halves(batch) if self._witnesses < _WITNESSES else []
            self._witnesses += bool(halves)
            for name, weights in self._weights.items():
                mean = self._mean(name, batch)
                self._means.setdefault(name, []).append(mean)
                if halves and mean.value.isfinite():
                    parts = [self._mean(name, half) for half in halves]
                    weights[:] = [each for each in weights if _is_close(_weighted(parts, each), float(mean.value))]
                    self._weight(name)

    def _halves(self, batch: Batch) -> list[Batch]:
        if batch.samples < 2 or not _is_by_sample(batch):
            return []
        parts = [slice(batch.samples // 2), slice(batch.samples // 2, None)]
        halves = [tree_map_only(torch.Tensor, lambda each, part=part: each[part], batch.arguments) for part in parts]  # type: ignore[misc]
        sizes = [batch.samples // 2, batch.samples - batch.samples // 2]
        return [Batch(half, size, self._count_labels(half[1])) for half, size in zip(halves, sizes, strict=True)]

    def _weight(self, name: str) -> str:
        if not self._weights[name]:
            raise ConfigError(
                f"metrics.{name}: this function is no mean over samples or labels, so it needs all the outputs at "
                f"once. Those differ in shape from batch to batch, or take more than {MOST_KEPT_BYTES // 2**20} MiB. "
                "Name a torchmetrics Metric instead, which keeps only what it needs."
            )
        return self._weights[name][0]

    def _mean(self, name: str, batch: Batch) -> _Mean:
        return _Mean(self._value(name, batch.arguments), batch.samples, batch.labels)

    def _value(self, name: str, arguments: tuple[Any, Any]) -> torch.Tensor:
        return torch.as_tensor(self._functions[name](*arguments)).float().mean()


def _as_plain(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _is_by_sample(batch: Batch) -> bool:
    leaves = [each for each in tree_leaves(batch.arguments) if each is not None]
    return all(isinstance(each, torch.Tensor) and each.shape[:1] == (batch.samples,) for each in leaves)


def _joined(batches: Sequence[Batch]) -> tuple[Any, Any] | None:
    if len(batches) == 1:
        return batches[0].arguments
    if not batches or not all(map(_is_by_sample, batches)):
        return None
    layouts = [tree_flatten(batch.arguments) for batch in batches]
    shapes = [([each if each is None else each.shape[1:] for each in leaves], spec) for leaves, spec in layouts]
    if any(each != shapes[0] for each in shapes):
        return None
    joined: tuple[Any, Any] = tree_map(_cat, *(batch.arguments for batch in batches))
    return joined


def _cat(*parts: torch.Tensor | None) -> torch.Tensor | None:
    return None if parts[0] is None else torch.cat([each for each in parts if each is not None])


def _weighted(means: Sequence[_Mean], weight: str) -> float:
    """A mean over nothing is left out, though it may be NaN."""
    counted = [(float(each.value), count) for each in means if (count := float(getattr(each, weight)))]
    return sum(value * count for value, count in counted) / sum(count for _, count in counted) if counted else math.nan


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-6)
