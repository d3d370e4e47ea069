"""What a batch counts for, and the weights that make a step the same however it is cut."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils._pytree import tree_leaves

from trainrig._build.reductions import Count, Reduction, as_count, labels_counted
from trainrig._errors import ConfigError
from trainrig._hardware.shards import local
from trainrig._hardware.world import World
from trainrig._terminal import notice

IGNORED = -100
"""The label that torch's losses and Hugging Face's models leave out."""

WeightBy = str | Callable[[Any], Any]

_NODES_THAT_DIVIDE = 4
"""How far from the end of a loss's graph the division by its count may lie."""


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


def is_per_item(batch: Any, target: Any, ignored: int, rows: int) -> bool:
    if rows == samples_in(batch, target):
        return True
    return has_labels(target) and (rows == target.numel() or bool(rows == labels_counted(target.long(), ignored)))


def count_found(reduction: Reduction, loss: object, batch: Any, target: Any) -> Count | None:
    """What a batch counts for without `weight_by`. None means that its loss is a sum. `loss` is the config's."""
    if reduction.is_known:
        return reduction.count
    if getattr(loss, "reduction", None) == "sum":
        return None
    if has_labels(target) and isinstance(ignored := getattr(loss, "ignore_index", None), int):
        weights = getattr(loss, "weight", None)
        is_by_class = isinstance(weights, torch.Tensor) and weights.dim() == 1
        return labels_counted(target.long(), ignored, weights if is_by_class else None)
    for labels, ignored in (*reduction.labels, *([(target.long(), IGNORED)] if has_labels(target) else [])):
        if (counted := float(labels_counted(labels, ignored))) == 0:
            return 0
        if counted < labels.numel():
            raise ConfigError(
                f"weight_by: some labels are {ignored}, and the engine cannot tell what this loss is a mean over, so "
                "results would depend on how the batches are cut. Set weight_by: tokens, or next_tokens if the model "
                "shifts the labels. Set samples if each sample counts the same, or name a function of the batch."
            )
    return samples_in(batch, target)


def count_given(batch: Any, target: Any, weight_by: WeightBy, ignored: int) -> Count:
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


class StepWeights:
    """Makes a step's gradient that of the mean over all that its batches count, on all ranks.

    The total is known only at the step's last batch. Until then it is taken to follow from the first, and the
    gradients so far are corrected before the last backward pass. So no batch is read ahead, and equal batches get a
    weight of exactly 1.
    """

    def __init__(self, trainer: Trainer, world: World) -> None:
        self._trainer, self._world = trainer, world
        self._own: Count = 0
        self._total: Count = 1
        self.loss = torch.zeros(())
        """This rank's part of the step so far. The mean over the ranks is the step's loss."""
        self.is_complete = False
        self.counted: Count = 0
        """Over all ranks, since it was last set to 0."""

    def alone(self, loss: torch.Tensor) -> torch.Tensor:
        """For a step of one batch, whose weight is known without counting."""
        self.loss, self.is_complete = loss.detach(), True
        return loss

    def summed(self, loss: torch.Tensor, window: int, *, opens: bool, closes: bool) -> torch.Tensor:
        """For a loss that is a sum. It undoes Lightning's division by `window`, and the strategy's by the ranks."""
        return self._added(loss * (window * self._world.size), opens, closes)

    def weighted(self, loss: torch.Tensor, count: Count, window: int, *, opens: bool, closes: bool) -> torch.Tensor:
        """Lightning has divided the loss by `window`, and the strategy will average over the ranks."""
        self._own = count if opens else self._own + count
        if closes:
            assumed, total = self._total, self._world.all_reduce_sum(self._own)
            self._total, self.counted = _or_one(total), self.counted + total
            if not isinstance(total, torch.Tensor) and not total:
                notice("No label of a step counts, so it learns nothing. If that is not meant, check the labels.")
            if not opens:
                self._correct(assumed / self._total)
        elif opens:
            self._total = _or_one(self._world.all_reduce_sum(count)) * window
        return self._added(masked(loss, count) * (count * window * self._world.size / self._total), opens, closes)

    def _added(self, loss: torch.Tensor, opens: bool, closes: bool) -> torch.Tensor:
        part = loss.detach().to(torch.promote_types(loss.dtype, torch.float32))
        self.loss, self.is_complete = part if opens else self.loss + part, closes
        return loss

    def _correct(self, factor: Count) -> None:
        if isinstance(factor, torch.Tensor) or factor != 1:
            self.loss = self.loss * factor
            # Between the two passes, a sharded module shows other parameters than those that have the gradients.
            for group in self._trainer.optimizers[0].param_groups:
                for gradient in (each.grad for each in group["params"] if each.grad is not None):
                    local(gradient).mul_(factor)


def _or_one(total: Count) -> Count:
    return torch.where(total > 0, total, 1) if isinstance(total, torch.Tensor) else total or 1
