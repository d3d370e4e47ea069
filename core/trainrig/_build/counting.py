"""What a batch of a plain module counts for: what its loss is a mean over, or what `weight_by` says."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trainrig._base.errors import ConfigError
from trainrig._build.reductions import (
    PLAIN_LOSSES,
    BatchSizes,
    Count,
    Reduction,
    ScalarCalls,
    as_count,
    labels_counted,
    read_graph,
    read_module,
)
from trainrig._state.randomness import seeded

IGNORED = -100
"""The label that torch's losses and Hugging Face's models leave out."""

WeightBy = str | Callable[[Any], Any]

_NODES_THAT_DIVIDE = 4
"""How far from the end of a loss's graph the division by its count may lie."""


class LossCounter:
    def __init__(self, loss: Any, weight_by: WeightBy | None) -> None:
        """`loss` is the config's, or None where the model computes its own."""
        self._loss, self._weight_by = loss, weight_by
        ignored = (
            loss.keywords.get("ignore_index") if isinstance(loss, partial) else getattr(loss, "ignore_index", None)
        )
        self._is_sum: bool | None = None
        self._declares_ignored = isinstance(ignored, int)
        self._ignored = ignored if isinstance(ignored, int) else IGNORED

    def calls_to_watch(self, *, has_graph: bool) -> ScalarCalls | None:
        """A model's training step is never watched where its graph can be read."""
        is_known = self._weight_by is not None or type(self._loss) in PLAIN_LOSSES
        return None if is_known or (has_graph and self._loss is None) else ScalarCalls()

    def count(self, batch: Any, step: tuple[torch.Tensor, Any, Any], calls: ScalarCalls | None) -> Count | None:
        """`step` has the loss, the output and the target. None means that the loss is a sum."""
        loss, output, target = step
        if self._weight_by is not None:
            return _count_given(batch, target, self._weight_by, self._ignored)
        if type(self._loss) in PLAIN_LOSSES:
            return read_module(self._loss, output, target).count
        sizes = BatchSizes(partial(self._is_per_item, batch, target), target.numel() if torch.is_tensor(target) else -1)
        reduction = read_graph(loss.grad_fn, sizes) if calls is None else calls.read(loss, sizes)
        may_be_sum = calls is not None and calls.has_sum and self._loss is not None
        if may_be_sum and self._is_sum_over_samples(step, samples_in(batch, target)):
            return None
        if not reduction.is_known:
            is_constant = loss.grad_fn is None if calls is None else not calls.has_computed(loss)
            return 0 if is_constant and loss == 0 else self._count_of_unknown(batch, target, loss, reduction)
        if (count := reduction.count) is None or reduction.size or not (torch.is_tensor(count) or count == 1):
            return count
        return as_count(count * ((count != 1) | (loss != 0)))  # Code divides by `count.clamp(min=1)` to avoid a NaN.

    def labels_in(self, target: Any) -> Count:
        return labels_counted(target.long(), self._ignored) if has_labels(target) else samples_in(None, target)

    def zero_if_of_nothing(self, target: Any, loss: torch.Tensor) -> torch.Tensor:
        """For a batch that is a whole step, and so needs no count unless its loss is the NaN of an empty mean."""
        count = read_graph(loss.grad_fn, BatchSizes(lambda rows: False, -1)).count if loss.is_cpu else None
        if count is None and has_labels(target):  # On a device, reading the graph may make the host wait.
            count = self.labels_in(target)
        return loss if count is None else masked(loss, as_count(loss.isnan().logical_not() + count))

    def is_by_samples(self, data: Sequence[torch.Tensor]) -> bool:
        """Whether every batch is sure to count for its samples. `data` are the whole data set's tensors, if known."""
        if self._weight_by is not None:
            return self._weight_by == "samples"
        loss = self._loss
        is_torchs = type(loss).__module__ == torch.nn.modules.loss.__name__ and getattr(loss, "weight", None) is None
        if not (data and is_torchs and getattr(loss, "reduction", None) == "mean"):
            return False
        return not any(each.dtype == torch.int64 and each.eq(self._ignored).any() for each in data)

    def _is_sum_over_samples(self, step: tuple[torch.Tensor, Any, Any], samples: int) -> bool:
        """However the config's loss is written, it is one if twice the batch doubles it."""

        def twice(tensor: torch.Tensor) -> torch.Tensor:
            return torch.cat([tensor, tensor]) if tensor.shape[:1] == (samples,) else tensor

        if self._is_sum is None and math.isfinite(once := step[0].item()) and once:
            # A copy, so that a loss which keeps state does not see this batch twice. Some take one shape only.
            self._is_sum = False
            with (
                torch.no_grad(),
                seeded(None),
                suppress(RuntimeError, ValueError, IndexError, TypeError, AssertionError),
            ):
                doubled = copy.deepcopy(self._loss)(*tree_map_only(torch.Tensor, twice, step[1:]))
                self._is_sum = math.isclose(doubled.item(), 2 * once, rel_tol=0.02)
        return bool(self._is_sum)

    def _is_per_item(self, batch: Any, target: Any, rows: int) -> bool:
        if rows == samples_in(batch, target):
            return True
        return has_labels(target) and (rows == target.numel() or bool(rows == self.labels_in(target)))

    def _count_of_unknown(self, batch: Any, target: Any, loss: torch.Tensor, reduction: Reduction) -> Count | None:
        if getattr(self._loss, "reduction", None) == "sum":
            return None
        if has_labels(target) and self._declares_ignored:
            weights = getattr(self._loss, "weight", None)
            is_by_class = isinstance(weights, torch.Tensor) and weights.dim() == 1
            return labels_counted(target.long(), self._ignored, weights if is_by_class else None)
        for labels, ignored in (*reduction.labels, *([(target.long(), IGNORED)] if has_labels(target) else [])):
            if (counted := float(labels_counted(labels, ignored))) == 0 and loss.nan_to_num() == 0:
                return 0
            if counted < labels.numel():
                raise ConfigError(
                    f"weight_by: some labels are {ignored}, and the engine cannot tell what this loss is a mean over, "
                    "so results would depend on how the batches are cut. Set weight_by: tokens, or next_tokens if the "
                    "model shifts the labels. Set samples if each sample counts the same, or name a function of the "
                    "batch."
                )
        return samples_in(batch, target)


def counts_tokens(weight_by: object) -> bool:
    return weight_by in ("tokens", "next_tokens")


def perplexity(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()  # math.exp would raise where this is infinite.


def samples_in(batch: Any, target: Any) -> int:
    if isinstance(target, torch.Tensor) and target.dim():
        return len(target)
    leaves = [*tree_leaves(target), *tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)]
    return next((len(each) for each in leaves if isinstance(each, torch.Tensor) and each.dim()), 1)


def has_labels(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and target.dtype in (torch.int64, torch.int32, torch.int16, torch.uint8)


def masked(loss: torch.Tensor, count: Count) -> torch.Tensor:
    """A mean over nothing is NaN, and counts as 0. So does its gradient."""
    if not isinstance(count, torch.Tensor) and count:
        return loss
    counts = count > 0 if isinstance(count, torch.Tensor) else loss.new_zeros((), dtype=torch.bool)

    def without_nan(gradients: Any, _: Any) -> Any:
        """On a device this runs for every batch, so it leaves the large tensors alone."""
        return tuple(
            each.where(counts, 0) if each is not None and (each.is_cpu or not each.dim()) else each
            for each in gradients
        )

    nodes: list[Any] = [loss.grad_fn]
    for _ in range(_NODES_THAT_DIVIDE):
        nodes = [each for each in nodes if each is not None and each.next_functions]
        for node in nodes:
            node.register_hook(without_nan)
        nodes = [each for node in nodes for each, _ in node.next_functions]
    return torch.where(counts, loss, 0)


def _count_given(batch: Any, target: Any, weight_by: WeightBy, ignored: int) -> Count:
    if callable(weight_by):
        return _checked(weight_by(batch))
    if weight_by == "samples":
        return samples_in(batch, target)
    if not isinstance(target, torch.Tensor) or target.is_floating_point():
        found = "no target" if target is None else f"a target of {getattr(target, 'dtype', type(target).__name__)}"
        raise ConfigError(
            f"weight_by: {weight_by} counts the labels of a batch, which has {found}. Name the labels with "
            "data.target_key, or give weight_by a function of the batch."
        )
    if weight_by == "next_tokens" and target.dim() < 2:
        raise ConfigError("weight_by: next_tokens needs a row of labels for each sample. Use tokens.")
    return labels_counted((target[..., 1:] if weight_by == "next_tokens" else target).long(), ignored)


def _checked(count: Any) -> Count:
    if isinstance(count, torch.Tensor) and count.numel() == 1 and not count.is_cpu:
        return as_count(count)
    if getattr(count, "shape", None) is not None and sum(count.shape) == len(count.shape):
        count = count.item()
    if not isinstance(count, int | float) or not 0 <= count < float("inf"):
        raise ConfigError(f"weight_by: the function should give one number, 0 or more. It gives {count!r:.80}.")
    return count
