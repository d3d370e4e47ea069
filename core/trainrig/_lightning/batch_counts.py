"""The Trainer's settings that count batches, for a step that is cut otherwise than the config says."""

import math
from collections.abc import Iterable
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

    @property
    def limit(self) -> float | None:
        """The config's `limit_train_batches`, if it has one."""
        return None if type(self._limit) is float and self._limit == 1 else self._limit

    def scale_limits(self, pace: Fraction, length: int | None, *, is_limited: bool) -> None:
        """`length` is the number of batches that the loader has. With `is_limited`, it ends at the limit by itself."""
        trainer, most = self._trainer, length or math.inf
        if type(self._limit) is int:
            trainer.limit_train_batches = math.ceil(self._limit * pace)
            most = min(most, trainer.limit_train_batches)
        else:
            trainer.limit_train_batches = 1.0 if is_limited else self._limit
        trainer.epoch_loop.paced = PacedCounts(trainer, pace, self._interval) if pace != 1 else None
        if type(self._interval) is int and pace != 1:  # Lightning checks it against the length.
            spans_epochs = trainer.check_val_every_n_epoch is None
            trainer.val_check_interval = min(math.ceil(self._interval * pace), math.inf if spans_epochs else most)


class PacedCounts:
    """Counts batches as the run's first processes did, while these take `pace` times as many.

    Lightning's total over the epochs is put back into that count at each epoch's end.
    """

    def __init__(self, trainer: Any, pace: Fraction, val_check_interval: Any) -> None:
        self._trainer, self._pace, self._interval = trainer, pace, val_check_interval
        self._progress = trainer.epoch_loop.batch_progress

    def begun(self, batches: int | None = None) -> int:
        """Those that the epoch's first so many batches reach into. By default, the batches so far."""
        return math.ceil(self._in(self._progress.current.ready if batches is None else batches))

    def _in(self, batches: int) -> Fraction:
        return (batches - 1 + Fraction(self._trainer.stage_setup.data.filled(batches - 1))) / self._pace

    @property
    def interval(self) -> int | None:
        """Between validations. None where they do not go by a count."""
        trainer = self._trainer
        if not trainer.enable_validation or trainer.val_check_batch in (None, math.inf):
            return None
        if type(self._interval) is int:
            return self._interval
        return max(int(self.begun(trainer.num_training_batches) * self._interval), 1) if self._interval < 1 else None

    def is_validation_due(self, *, is_last: bool) -> bool:
        """After the batch that has just ended."""
        count = self.begun()
        return bool((is_last or count == self._in(self._progress.current.ready)) and self._validations([count]))

    def validations_within_next(self) -> int:
        """Those that the first processes would have had between two parts of the next batch."""
        ready = self._progress.current.ready
        return self._validations(range(math.floor(ready / self._pace) + 1, self.begun(ready + 1)))

    def _validations(self, counts: Iterable[int]) -> int:
        spans_epochs, interval = self._trainer.check_val_every_n_epoch is None, self.interval
        before = self._progress.total.ready - self._progress.current.ready if spans_epochs else 0
        return sum((before + each) % interval == 0 for each in counts) if interval else 0

    def end_epoch(self) -> None:
        add_to_batches_seen(self._trainer, self.begun() - self._progress.current.ready)


def add_to_batches_seen(trainer: Any, batches: int) -> None:
    """An interval of validations that spans epochs goes by this count."""
    total = trainer.fit_loop.epoch_loop.batch_progress.total
    total.ready = total.started = total.processed = total.completed = total.completed + batches
