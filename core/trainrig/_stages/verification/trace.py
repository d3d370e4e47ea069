"""Shortens a run's epochs, interrupts it where it is told to, and notes what each batch finds and leaves."""

import math
import signal
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise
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
        return _StageTracer(self, session, stage)

    @property
    def step(self) -> int:
        return self.boundaries[-1].step if self.boundaries else 0


def places_to_stop(boundaries: list[Boundary]) -> dict[int, str]:
    """In each stage: early in its first epoch, at the end of its last epoch but one, within its last, at its end."""
    stops: dict[int, str] = {}
    for _, group in groupby(boundaries, key=lambda each: each.stage):
        of_stage = list(group)
        ends = [one.step for one, following in pairwise(of_stage) if one.epoch != following.epoch]
        within = [each.step for each in of_stage[:-1] if each.step not in ends]
        stops |= dict.fromkeys(within[:2][-1:] + within[-2:][:1], "within an epoch")
        stops |= dict.fromkeys(ends[-1:], "at an epoch's end")
        if of_stage[-1] != boundaries[-1]:
            stops[of_stage[-1].step] = "between stages"
    return dict(sorted(stops.items()))


class Tracer(Callback):
    def __init__(self, trace: Trace, stage: int, stage_name: str, stop: Callable[[], None]) -> None:
        """`stop` asks for a save and an interruption at the next boundary."""
        self._trace, self._stage, self._stage_name, self._stop = trace, stage, stage_name, stop
        self._opens_window = True

    def unsaved_state(self, trainer: Trainer) -> dict[UnsavedState, str]:
        return {}

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        facts, others = {}, {}
        if self._opens_window:
            facts, others = _tensors(pl_module), self.unsaved_state(trainer)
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
            trace.boundaries.append(Boundary(step.number, self._stage, trainer.current_epoch))
            if step.number in trace.stops:
                self._stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """It is not called when the run is interrupted within the stage."""
        place = f"the end of stage {self._stage_name}"
        self._trace.moments.append(Moment(self._trace.step, place, _tensors(pl_module)))

    def _note(self, trainer: Trainer, batch: int, facts: dict[str, str], others: dict[UnsavedState, str]) -> None:
        place = f"batch {batch} of epoch {trainer.current_epoch} in stage {self._stage_name}"
        self._trace.moments.append(Moment(self._trace.step, place, facts, others))


class _StageTracer(Tracer):
    """For a config's stage, whose Trainer can cut an epoch short without telling the schedules."""

    def __init__(self, trace: Trace, session: Session, stage: StagePlan) -> None:
        def stop() -> None:
            if not session.signals.received:  # A real signal goes first.
                trace.stopped_at.append(trace.step)
                session.signals.received = signal.SIGTERM

        super().__init__(trace, stage.index, stage.name, stop)
        self._plan = stage

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch's end that the real run never comes to would test what does not matter.
        window, steps = trainer.accumulate_grad_batches, self._plan.keys.max_steps or math.inf
        if self._plan.max_epochs != 1 and (math.isinf(steps) or steps * window > trainer.num_training_batches):
            cast(ObservedTrainer, trainer).epoch_loop.most_batches = STEPS_IN_EPOCH * window

    @override
    def unsaved_state(self, trainer: Trainer) -> dict[UnsavedState, str]:
        observed = cast(ObservedTrainer, trainer)
        return suspects(observed, [each for each in observed.callbacks if each is not self])


def _tensors(module: LightningModule) -> dict[str, str]:
    """Other ranks' buffers are not saved, as rank 0's replace them before they are used."""
    prefix = "model." if isinstance(module, PlainModule) else ""
    tensors = (*module.named_parameters(), *(module.named_buffers() if module.global_rank == 0 else ()))
    return {f"the tensor {name.removeprefix(prefix)}": digest(each) for name, each in tensors}
