"""A metric that is a function of outputs and targets, taken over a whole data set."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from trainrig._base.errors import ConfigError
from trainrig._build.reductions import Count
from trainrig._ranks.world import World

MOST_KEPT_BYTES = 256 * 2**20
_BATCHES_TESTED = 4
"""So many are cut in half, to see whether a function's value is the mean of its values for the halves."""
_COUNTS = ("samples", "labels")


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
        self._weights: dict[str, list[str]] = {}
        """For each value, the counts that it may yet be a mean over."""
        self._tested = 0

    def add(self, output: Any, target: Any, samples: int) -> None:
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, (output, target))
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
            return {name: float(value) for name, value in self._values(whole).items()}
        self._means, self._weights, self._tested = {}, {}, 0
        for _, means, weights in ranks:
            for name, of_rank in means.items():
                self._means.setdefault(name, []).extend(of_rank)
                self._weights[name] = [each for each in self._weights.get(name, _COUNTS) if each in weights[name]]
        self._average(batches)
        return {name: _weighted(means, self._weight(name)) for name, means in self._means.items()}

    def _average(self, batches: Sequence[Batch]) -> None:
        self._kept = []
        for batch in batches:
            halves = list(map(self._means_of, self._halves(batch) if self._tested < _BATCHES_TESTED else []))
            self._tested += bool(halves)
            for name, mean in self._means_of(batch).items():
                self._means.setdefault(name, []).append(mean)
                weights = self._weights.setdefault(name, list(_COUNTS))
                if halves and mean.value.isfinite():
                    parts = [half[name] for half in halves if name in half]
                    weights[:] = [each for each in weights if _is_close(_weighted(parts, each), float(mean.value))]
                    self._weight(name)

    def _halves(self, batch: Batch) -> list[Batch]:
        if batch.samples < 2 or not _is_by_sample(batch):
            return []
        parts = [slice(batch.samples // 2), slice(batch.samples // 2, None)]
        halves = [tree_map_only(torch.Tensor, partial(_rows, part=part), batch.arguments) for part in parts]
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

    def _means_of(self, batch: Batch) -> dict[str, _Mean]:
        return {
            name: _Mean(value, batch.samples, batch.labels) for name, value in self._values(batch.arguments).items()
        }

    def _values(self, arguments: tuple[Any, Any]) -> dict[str, torch.Tensor]:
        """A function that gives a mapping has a value for each key, as NAME/KEY."""
        values: dict[str, Any] = {}
        for name, function in self._functions.items():
            found = function(*arguments)
            values |= (
                {f"{name}/{key}": each for key, each in found.items()} if isinstance(found, Mapping) else {name: found}
            )
        return {name: torch.as_tensor(each).float().mean() for name, each in values.items()}


def _rows(tensor: torch.Tensor, part: slice) -> torch.Tensor:
    return tensor[part] if tensor.dim() else tensor


def _is_by_sample(batch: Batch) -> bool:
    """Whether each tensor has a row for each sample, or is a single number such as an auxiliary loss."""
    leaves = [each for each in tree_leaves(batch.arguments) if each is not None]
    return all(isinstance(each, torch.Tensor) and each.shape[:1] in ((), (batch.samples,)) for each in leaves)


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
    if not (tensors := [each for each in parts if each is not None]):
        return None
    return torch.cat(tensors) if tensors[0].dim() else torch.stack(tensors).float().mean()


def _weighted(means: Sequence[_Mean], weight: str) -> float:
    """A mean over nothing is left out, though it may be NaN."""
    counted = [(float(each.value), count) for each in means if (count := float(getattr(each, weight)))]
    return sum(value * count for value, count in counted) / sum(count for _, count in counted) if counted else math.nan


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-6)
