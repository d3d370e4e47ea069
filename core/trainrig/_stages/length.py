"""How long a stage is, and how far it has come."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from trainrig._build.setup import StageSetup
from trainrig._checkpoints.state import StageState
from trainrig._lightning.checkpoints import averagers


@dataclass(frozen=True)
class Basis:
    """What a length is computed from. A resume keeps it, since what it could measure by then may have moved."""

    batches: int | None = None
    """In the first epoch. None where the data have no length."""
    surplus: int = 0
    """The steps taken beyond what `batches` accounts for, at the time when that number changed."""


@dataclass(frozen=True)
class Length:
    """None where the data have no length and the config gives none."""

    steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    basis: Basis = Basis()
    limits: tuple[int | None, int | None] = (None, None)
    """The config's `max_steps` and `max_epochs`."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def may_differ_from(self, saved: StageState) -> bool:
        if saved.length is None:
            return self.steps is None or self.steps != saved.stages[-1].total_steps
        return saved.length != self.state_dict()


@dataclass
class Counters:
    steps_before: int
    """Those of the earlier stages."""
    epochs_before: int
    steps: int = 0
    """Those that this stage has completed."""
    epochs_begun: int = 0
    optimizer_steps: int = 0
    """Lightning's `global_step`, as of the latest save."""

    @property
    def run_step(self) -> int:
        return self.steps_before + self.steps

    @property
    def run_epoch(self) -> int:
        """The epoch that was begun last, from 0 over the whole run."""
        return self.epochs_before + self.epochs_begun - 1


def stage_length(setup: StageSetup, resumed: StageState | None = None, position: int = 0) -> Length:
    """`position` is the batch at which a resumed stage enters its epoch."""
    trainer = setup.trainer
    batches = None if math.isinf(trainer.num_training_batches) else int(trainer.num_training_batches)
    from_start = _length(setup, Basis(batches))
    has_new_data = resumed and resumed.branch and resumed.branch.restarts_data
    if resumed and (1 if resumed.took_turns else len(resumed.ranks)) == setup.sharers.size and not has_new_data:
        if resumed.length is None:
            if from_start.steps == resumed.stages[-1].total_steps:
                return from_start
        elif resumed.length["basis"]["batches"] == batches or _is_resized_by_run(setup, resumed):
            return _length(setup, Basis(**resumed.length["basis"]))
    if resumed is None or batches is None:
        return from_start
    pace = _Pace(trainer, batches, setup.accumulate)  # The number of ranks or the data have changed.
    return _length(setup, Basis(batches, resumed.stages[-1].steps - pace.steps_until(resumed.epoch, position)))


def _is_resized_by_run(setup: StageSetup, resumed: StageState) -> bool:
    """The unbroken run keeps the length that it took from its first epoch, and so must a resumed one."""
    has_changed = any(feed.get("has_changed_length") for feed in resumed.ranks[0].feeds)
    return has_changed or bool(setup.trainer.reload_dataloaders_every_n_epochs)


def is_in_batch_norm_epoch(setup: StageSetup, counters: Counters) -> bool:
    """Lightning's SWA adds this epoch, and saves nothing of what it needs to finish it."""
    return any(counters.epochs_begun - 1 > each.swa_end for each in averagers(setup.trainer))


def _length(setup: StageSetup, basis: Basis) -> Length:
    limits = steps, epochs = setup.stage.keys.max_steps, setup.stage.max_epochs
    if steps and setup.stage.keys.max_steps_counts == "optimizer_steps":  # Each is expected to step each time.
        steps = math.ceil(steps / max(len(setup.trainer.optimizers), 1))
    return replace(length_by(setup.trainer, steps, epochs, basis, setup.accumulate), limits=limits)


def length_by(trainer: Trainer, steps: int | None, epochs: int | None, basis: Basis, accumulate: int) -> Length:
    """Whichever of the two limits comes first."""
    if basis.batches is None:
        return Length(steps, epochs, None, basis)
    pace = _Pace(trainer, basis.batches, accumulate)
    if epochs:
        by_epochs = pace.steps_until(epochs) + basis.surplus
        steps = min(by_epochs, steps or by_epochs)
    epochs = pace.epochs_for(steps - basis.surplus) if steps else None
    return Length(steps, epochs, pace.steps_in(0), basis)


class _Pace:
    """Converts between epochs and steps, which a GradientAccumulationScheduler makes uneven."""

    def __init__(self, trainer: Trainer, batches: int, accumulate: int) -> None:
        self._batches = batches
        self._accumulate_from = {0: accumulate}
        for callback in vars(trainer)["callbacks"]:
            if isinstance(callback, GradientAccumulationScheduler):
                self._accumulate_from = {at: callback.get_accumulate_grad_batches(at) for at in (0, *callback.epochs)}

    def steps_in(self, epoch: int) -> int:
        return math.ceil(self._batches / self._accumulate_in(epoch))

    def steps_until(self, epoch: int, position: int = 0) -> int:
        starts = [at for at in self._accumulate_from if at <= epoch]
        spans = zip(starts, [*starts[1:], epoch], strict=True)
        in_whole_epochs = sum((end - start) * self.steps_in(start) for start, end in spans)
        return in_whole_epochs + position // self._accumulate_in(epoch)

    def epochs_for(self, steps: int) -> int:
        start = max((at for at in self._accumulate_from if self.steps_until(at) <= steps), default=0)
        return start + math.ceil((steps - self.steps_until(start)) / self.steps_in(start))

    def _accumulate_in(self, epoch: int) -> int:
        return self._accumulate_from[max(at for at in self._accumulate_from if at <= epoch)]
