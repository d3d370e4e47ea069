"""How long a stage is, and how far it has come."""

import math
from dataclasses import dataclass

from trainrig._lightning.trainer import ObservedTrainer
from trainrig._plan.plan import StagePlan


@dataclass(frozen=True)
class Length:
    """None where the data have no length and the config gives none."""

    steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None


@dataclass
class Counters:
    steps_before: int
    """Those of the earlier stages."""
    epochs_before: int
    steps: int = 0
    """Those that this stage has completed."""
    epochs_begun: int = 0

    @property
    def run_step(self) -> int:
        return self.steps_before + self.steps

    @property
    def run_epoch(self) -> int:
        """The epoch that was begun last, from 0 over the whole run."""
        return self.epochs_before + self.epochs_begun - 1


def stage_length(stage: StagePlan, trainer: ObservedTrainer, accumulate: int, position: int = 0) -> Length:
    """`position` is the batch at which a resumed stage enters its epoch."""
    steps, epochs, batches = stage.keys.max_steps, stage.max_epochs, trainer.num_training_batches
    if math.isinf(batches):
        return Length(steps, epochs)
    per_epoch = math.ceil(batches / accumulate)
    expected_so_far = trainer.current_epoch * per_epoch + position // accumulate
    surplus = trainer.steps - expected_so_far  # Not 0 if the number of ranks has changed.
    if epochs:
        by_epochs = epochs * per_epoch + surplus
        steps = min(by_epochs, steps or by_epochs)
    return Length(steps, math.ceil((steps - surplus) / per_epoch) if steps else None, per_epoch)
