"""The weights that make a plain module's step the same however it is cut into batches and ranks."""

import torch
from lightning.pytorch import Trainer

from trainrig._base.terminal import notice
from trainrig._build.counting import masked
from trainrig._build.reductions import Count
from trainrig._ranks.shards import local
from trainrig._ranks.world import World
from trainrig._registry.contracts import TakesTurns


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
        if opens or closes:  # A rank whose batches have been empty so far cannot tell a sum, and adds up its counts.
            self._total_of(0, loss)
        return self._added(loss * (window * self._world.size), opens, closes)

    def weighted(self, loss: torch.Tensor, count: Count, window: int, *, opens: bool, closes: bool) -> torch.Tensor:
        """Lightning has divided the loss by `window`, and the strategy will average over the ranks."""
        self._own = count if opens else self._own + count
        if closes:
            assumed, total = self._total, self._total_of(self._own, loss)
            self._total, self.counted = _or_one(total), self.counted + total
            if not isinstance(total, torch.Tensor) and not total:
                notice("No label of a step counts, so it learns nothing. If that is not meant, check the labels.")
            if not opens:
                self._correct(assumed / self._total)
        elif opens:
            self._total = _or_one(self._total_of(count, loss)) * window
        return self._added(masked(loss, count) * (count * window * self._world.size / self._total), opens, closes)

    def in_turn(self, loss: torch.Tensor, count: Count | None, size: int, strategy: TakesTurns) -> torch.Tensor:
        """The strategy weighs the gradients. `size` is that of a full batch, which thereby has a weight of 1."""

        def take(step_loss: torch.Tensor, weight: torch.Tensor) -> None:
            self.loss, self.is_complete, self.counted = step_loss, True, self.counted + weight * size

        loss = loss if count is None else masked(loss, count)
        self.loss, self.is_complete = loss.detach(), False
        strategy.weigh_batch(None if count is None else count / size, take)
        return loss

    def _total_of(self, count: Count, loss: torch.Tensor) -> Count:
        """Over all ranks. They use the device's group or the host's alike, whichever way each has come by its count."""
        if self._world.size > 1 and not loss.is_cpu and not isinstance(count, torch.Tensor):
            count = loss.new_full((), count, dtype=torch.float32)
        total: Count = self._world.all_reduce_sum(count)
        return total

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
