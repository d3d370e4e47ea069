"""The Trainer's settings that count batches, for a step that is cut otherwise than the config says."""

import math
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler

from trainrig._lightning.patches import patched


class BatchCounts(ExitStack):
    """On exit, the user's scheduler is as it was."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer, self._limit, self._interval = trainer, trainer.limit_train_batches, trainer.val_check_interval

    def accumulate(self, batches: int) -> None:
        """A GradientAccumulationScheduler's numbers become multiples of `batches`."""
        self.close()
        schedulers = [each for each in self._trainer.callbacks if isinstance(each, GradientAccumulationScheduler)]
        for each in schedulers:
            scaled = {epoch: number * batches for epoch, number in each.scheduling.items()}
            self.enter_context(patched(each, "scheduling", scaled))
        self._trainer.accumulate_grad_batches = 1 if schedulers else batches

    def is_overruled(self, batches: int, *, may_grow: bool) -> bool:
        """Whether a hook has set another window than `batches`. With `may_grow`, a scheduler's multiples are meant."""
        is_scheduled = any(isinstance(each, GradientAccumulationScheduler) for each in self._trainer.callbacks)
        return self._trainer.accumulate_grad_batches != batches and not (may_grow and is_scheduled)

    def scale_limits(self, pace: Fraction, length: int | None) -> None:
        """`length` is the number of batches that the loader has."""
        trainer, most = self._trainer, length or math.inf
        if type(self._limit) is int:
            trainer.limit_train_batches = math.ceil(self._limit * pace)
            most = min(most, trainer.limit_train_batches)
        if type(self._interval) is int and pace != 1:
            spans_epochs = trainer.check_val_every_n_epoch is None
            trainer.val_check_interval = min(math.ceil(self._interval * pace), math.inf if spans_epochs else most)
