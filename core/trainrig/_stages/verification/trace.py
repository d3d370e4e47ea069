"""Shortens a run's epochs, interrupts it where it is told to, and notes what each batch finds and leaves."""

import math
import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from trainrig._build.plain import PlainModule
from trainrig._config.plan.plan import StagePlan
from trainrig._folder.history import Row
from trainrig._lightning.step import Step
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._stages.session import Session
from trainrig._stages.verification.suspects import UnsavedState, fingerprint, suspects
from trainrig._state.digest import digest

STEPS_IN_EPOCH = 4
STEPS_IN_STAGE = 3 * STEPS_IN_EPOCH
BATCH, LOSS = "the batch", "the loss"


@dataclass(frozen=True)
class Moment:
    step: int
    """The steps that were complete by then."""
    place: str
    facts: dict[str, str]
    """A digest of each thing that must be the same after a resume."""
    suspects: dict[UnsavedState, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Boundary:
    step: int
    stage: int
    epoch: int


@dataclass
class Trace:
    """One rank's view of a run, over all of its resumes."""

    stops: Collection[int] = ()
    changes: Mapping[int, dict[str, Any] | None] = field(default_factory=dict)
    """What a finder chose for each stage in another run. It might choose otherwise a second time."""
    moments: list[Moment] = field(default_factory=list)
    boundaries: list[Boundary] = field(default_factory=list)
    history: list[Row] = field(default_factory=list)
    stopped_at: list[int] = field(default_factory=list)
    carried: set[str] = field(default_factory=set)
    """The attributes that its checkpoints held."""

    def probe(self, session: Session, stage: StagePlan) -> Callback:
        record = session.record.current.stages[stage.index]
        record.changes = record.changes or self.changes.get(stage.index)
        return _Tracer(self, session, stage)

    @property
    def step(self) -> int:
        return self.boundaries[-1].step if self.boundaries else 0


class _Tracer(Callback):
    def __init__(self, trace: Trace, session: Session, stage: StagePlan) -> None:
        self._trace, self._signals, self._stage = trace, session.signals, stage
        self._opens_window = True

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch's end that the real run never comes to would test what does not matter.
        window, steps = trainer.accumulate_grad_batches, self._stage.keys.max_steps or math.inf
        if self._stage.max_epochs != 1 and (math.isinf(steps) or steps * window > trainer.num_training_batches):
            cast(ObservedTrainer, trainer).epoch_loop.most_batches = STEPS_IN_EPOCH * window

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        facts, others = {}, {}
        if self._opens_window:
            facts = _tensors(pl_module)
            observed = cast(ObservedTrainer, trainer)
            others = suspects(observed, [each for each in observed.callbacks if each is not self])
        self._note(trainer, batch_idx, facts | {BATCH: fingerprint(batch)}, others)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._note(
            trainer, batch_idx, {LOSS: digest(outputs.get("loss") if isinstance(outputs, Mapping) else None)}, {}
        )
        step, trace = Step(trainer), self._trace
        self._opens_window = step.is_closing
        if step.is_closing:
            trace.boundaries.append(Boundary(step.number, self._stage.index, trainer.current_epoch))
            if step.number in trace.stops and not self._signals.received:
                trace.stopped_at.append(step.number)
                self._signals.received = signal.SIGTERM

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """It is not called when the run is interrupted within the stage."""
        place = f"the end of stage {self._stage.name}"
        self._trace.moments.append(Moment(self._trace.step, place, _tensors(pl_module)))

    def _note(self, trainer: Trainer, batch: int, facts: dict[str, str], others: dict[UnsavedState, str]) -> None:
        place = f"batch {batch} of epoch {trainer.current_epoch} in stage {self._stage.name}"
        self._trace.moments.append(Moment(self._trace.step, place, facts, others))


def _tensors(module: LightningModule) -> dict[str, str]:
    """Other ranks' buffers are not saved, as rank 0's replace them before they are used."""
    prefix = "model." if isinstance(module, PlainModule) else ""
    tensors = (*module.named_parameters(), *(module.named_buffers() if module.global_rank == 0 else ()))
    return {f"the tensor {name.removeprefix(prefix)}": digest(each) for name, each in tensors}
