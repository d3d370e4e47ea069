"""Shows the config's schedulers in `trainer.lr_scheduler_configs`, where Lightning neither steps nor loads them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from trainrig._lightning.patches import patched


class EngineScheduler(LRSchedulerConfig):
    def __init__(self, scheduler: Any, **settings: Any) -> None:
        super().__init__(scheduler, **settings)
        self._original = scheduler

    @property
    def is_intact(self) -> bool:
        """False once a callback has put a scheduler of its own here, which is then Lightning's to step."""
        return self.scheduler is self._original


@contextmanager
def frequencies_at_pace(trainer: Trainer, first_batches: int) -> Iterator[None]:
    """Lightning counts a step scheduler's `frequency` in the epoch's batches. We count those of the first processes."""
    with ExitStack() as undo:
        for each in trainer.lr_scheduler_configs:
            if each.interval == "step":
                undo.enter_context(patched(each, "frequency", sys.maxsize if first_batches % each.frequency else 1))
        yield


@contextmanager
def only_lightnings_schedulers(trainer: Trainer) -> Iterator[None]:
    configs = trainer.strategy.lr_scheduler_configs
    own = [each for each in configs if not (isinstance(each, EngineScheduler) and each.is_intact)]
    if len(own) == len(configs):
        yield
        return
    trainer.strategy.lr_scheduler_configs = own
    try:
        yield
    finally:
        trainer.strategy.lr_scheduler_configs = configs
