"""One fit of a script, as a stage of its run: what is reported of it, whether or not it can be resumed."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice, notices_once
from trainrig._build.construct import build
from trainrig._checkpoints.hyperparameters import loggable
from trainrig._checkpoints.users_files import kept_by_users
from trainrig._folder import heartbeat
from trainrig._folder.record import StageRecord
from trainrig._folder.requests import Inbox
from trainrig._folder.storage import address_of
from trainrig._lightning import attached, model_checkpoints, script_loggers
from trainrig._lightning.boundaries import Loops
from trainrig._lightning.entry import settle_versions
from trainrig._lightning.script_loops import ScriptLoops
from trainrig._lightning.shortcuts import shortcuts
from trainrig._lightning.step import Step
from trainrig._lightning.timing import timed
from trainrig._lightning.version import mention_if_untested
from trainrig._processes.supervision import Supervision, supervised
from trainrig._ranks.devices import Cpu, Cuda, Mps
from trainrig._ranks.world import World
from trainrig._registry.calling import using
from trainrig._registry.contracts import Device
from trainrig._registry.imports import project
from trainrig._script import description, ranks
from trainrig._script.notes import FitNotes
from trainrig._script.session import Session, stage_name
from trainrig._script.settings import replaces
from trainrig._trainer.reporting.images import taking_images
from trainrig._trainer.reporting.services import is_scalar

if TYPE_CHECKING:
    from PIL import Image

_DEVICES = {each.name: each for each in (Cpu, Cuda, Mps)}


def world_of(trainer: Trainer) -> World | None:
    """The ranks that share a fit. None for a process that runs it apart from the one which owns the run."""
    if trainer.world_size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized():
        return World(trainer.global_rank, trainer.world_size, trainer.local_rank, trainer.num_devices).connected()
    if trainer.world_size > 1:  # As under XLA, whose ranks meet in a way of their own.
        return World() if trainer.is_global_zero else None
    if (rank := ranks.launched_rank()) and not ranks.parent():
        notice(
            f"This is rank {rank}, and its fit on one device is not saved. Only the first rank's belongs to the run."
        )
    return None if rank else World()


def _seed() -> int | None:
    """torch's seed, if anything has set it. One that torch has chosen itself has 64 bits."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None


class Stage:
    supervision: Supervision

    def __init__(self, session: Session, trainer: Trainer, module: LightningModule, world: World) -> None:
        self.session, self.run, self.trainer, self.module = session, session.run, trainer, module
        self.world, self.loops = world, ScriptLoops(trainer)
        self.device: Device = _DEVICES.get(trainer.strategy.root_device.type, Cpu)()
        self.is_replayed = False
        """Whether a later fit has been saved. This one then only gives the script its result again."""
        self.obstacle: str | None = None
        """Why it cannot be resumed, if that is known from the start."""
        self.inbox = Inbox()
        self._followed: Loops | None = None
        """None if no `ScriptFit` reports the boundaries, since the fit cannot be resumed."""
        self.end_reason: str | None = None
        """Why a listener has ended the run. Only rank 0 knows."""
        self._steps_before = self._first_step = 0
        self._is_training = self._has_metrics = False

    @property
    def index(self) -> int:
        return self.run.fits - 1

    @property
    def name(self) -> str:
        return stage_name(self.index)

    @property
    def record(self) -> StageRecord:
        return self.session.record.stages[self.index]

    @property
    def notes(self) -> FitNotes:
        return self.run.notes.fits[self.index]

    @property
    def step(self) -> int:
        """The run's step, which counts on from fit to fit."""
        return self._steps_before + self.loops.steps - self._first_step

    @contextmanager
    def running(self) -> Iterator[None]:
        session, run, trainer, plan = self.session, self.run, self.trainer, self.run.plan
        with ExitStack() as undo:
            undo.enter_context(notices_once(silent=not self.world.is_rank_zero))
            undo.enter_context(shortcuts())
            undo.enter_context(using(plan.registry))
            mention_if_untested()
            if obstacle := self._obstacle():
                if key := next((key for key in ("sampler", "schedulers") if replaces(plan, key)), None):
                    raise plan.error(f"this cannot reach the script's fit, because {obstacle}. Remove it.", key)
                self.obstacle = obstacle
                self.cannot_resume(obstacle)
            settle_versions(trainer, run)
            session.open(self.world, self.device, trainer.strategy.root_device.index or 0, loggable(self.module))
            if self.index < len(run.notes.fits):
                self.world.on_rank_zero(self._refuse_another_fit)
                undo.enter_context(script_loggers.overwriting_saved_config(trainer))
            self._take_place()
            self._supervise(undo)
            with project(plan.roots):
                added = [build(slot, plan.roots, run=lambda: session.info) for slot in plan.stages[0].callbacks]
            undo.enter_context(attached.with_callbacks(trainer, added))
            undo.enter_context(attached.keeping_validated_weights(trainer, added))
            undo.enter_context(taking_images(trainer, self._log_image))
            undo.enter_context(attached.hearing_metrics(trainer, self._hear, self._note_first_step))
            undo.enter_context(timed(trainer, session.attempt.stopwatch))
            undo.callback(self._end)
            if not self.is_replayed:
                session.events.stage_started(self.name)
            yield

    def follow(self, loops: Loops) -> None:
        """The caller hears the boundaries of these loops, so from now on it calls `begin_training` and `write_row`."""
        self._followed = loops

    def cannot_resume(self, reason: str) -> None:
        if self.run.is_asked_to_resume:
            raise ConfigError(f"this fit cannot be resumed, because {reason}. It trains if no resume is asked for.")
        self.inbox.refusal = f"its fit runs as under the stock Trainer, because {reason}."
        notice(f"This fit cannot be resumed, because {reason}. It trains as under the stock Trainer, and is not saved.")

    def _obstacle(self) -> str | None:
        if (kind := self.trainer.strategy.root_device.type) not in _DEVICES:
            return f"it runs on {kind}"
        return attached.why_not_supported(self.trainer)

    def _folders(self) -> list[str]:
        return list(map(self.run.paths.recorded, model_checkpoints.folders(self.trainer)))

    def _refuse_another_fit(self) -> None:
        """Fits are known by their order. In a loop that skips the finished ones, each would get another's end."""
        seed, signs = _seed(), []
        has_ended = self.index < self.session.saved_stage or self.notes.has_ended
        may_differ = "!seed" in self.run.plan.keys.checkpoint.attributes or None in (seed, self.notes.seed)
        if has_ended and seed != self.notes.seed and not may_differ:
            signs.append(f"its seed is {seed}, and was {self.notes.seed}")
        later = {folder for fit in self.run.notes.fits[self.index + 1 :] for folder in fit.folders}
        signs += [f"{each} is a later fit's" for each in self._folders() if each in later - {*self.notes.folders}]
        if signs:
            raise ConfigError(
                f"this is another fit than {self.name} of {self.session.folder}: {signs[0]}. A resume must go through "
                "the finished fits too, which takes no training. Remove the code that skips them, or start a new run. "
                "If the script draws a new seed at each start, set checkpoint.attributes=['!seed']."
            )

    def _take_place(self) -> None:
        """Gives the fit its entries in the record, and puts the script's loggers back if it has begun before."""
        session, notes, trainer = self.session, self.run.notes, self.trainer
        stages = session.record.stages
        stages += [StageRecord(name=stage_name(index)) for index in range(len(stages), self.index + 1)]
        self.is_replayed = self.index < session.saved_stage
        self._steps_before = sum(each.steps for each in stages[: self.index])
        for seeds in self.world.gather(self.run.seeds):
            notes.seeds |= seeds
        if self.index < len(notes.fits):
            script_loggers.reopen_services(trainer, self.notes.log_ids)
            if self.index > session.saved_stage:  # It began before, and starts again.
                script_loggers.rewind_csv(trainer, self.notes.csv_at_start, self.run.paths)
                script_loggers.purge_tensorboard(trainer, self.loops.steps)
        notes.fits += [FitNotes() for _ in range(len(notes.fits), self.index + 1)]
        if self.index > session.saved_stage:
            self.notes.seed, self.notes.folders = _seed(), self._folders()
            self.notes.csv_at_start = script_loggers.csv_progress(trainer, self.run.paths)
            session.record.status = "running"
            session.write()

    def _supervise(self, undo: ExitStack) -> None:
        session, trainer = self.session, self.trainer
        self.supervision = undo.enter_context(supervised(self.run.plan.keys.stall_seconds, self.world))
        self.supervision.abort.record = session.record_end
        self.supervision.abort.place = lambda: (address_of(session.folder), session.record.saved_step)
        undo.enter_context(self.supervision.watchdog.sharing(session.folder))
        if self.world.is_rank_zero:
            undo.enter_context(self.inbox.listening(session.folder))
        epoch_loop = trainer.fit_loop.epoch_loop
        loops = (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
        heartbeat.follow(*(loop.batch_progress for loop in loops))

    def _note_first_step(self) -> None:
        """The Trainer's counters may go on from an earlier fit. Those of a first fit's `ckpt_path` are the run's."""
        if self._followed and self._followed.is_nested:
            return
        self._first_step = self.loops.steps - self.record.steps if self.index else 0
        if self._followed is None and not self._is_training:
            self.begin_training()

    def begin_training(self) -> None:
        self._is_training, self.session.record.hardware = True, self.hardware()
        self.record.accumulate, self.record.total_steps = self.trainer.accumulate_grad_batches, self._total_steps()
        self.notes.log_ids = script_loggers.service_ids(self.trainer)
        self.run.notes.hyperparameters = description.hyperparameters(self.module)
        self.run.changed_arguments = []
        self.session.note_training()
        self.session.attempt.training_started(lambda: self.step)

    def _total_steps(self) -> int | None:
        """An estimate. The Trainer's limits count from its first fit, and `max_steps` counts each optimizer's."""
        trainer, batches = self.trainer, self.trainer.num_training_batches
        by_steps = math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1))
        in_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if math.isfinite(batches) else 0
        limits = [each - self._first_step for each in (by_steps, (trainer.max_epochs or 0) * in_epoch) if each > 0]
        return min(limits, default=None)

    def note_end(self) -> None:
        trainer = self.trainer
        by_length = "max_steps" if 0 <= trainer.max_steps <= trainer.global_step else "max_epochs"
        self.record.ended_by = self.end_reason or ("early stop" if trainer.should_stop else by_length)
        self.notes.has_ended = True
        if reason := self.world.broadcast(self.end_reason):
            self.run.end_reason = reason
            notice(f"A listener has ended the run: {reason}")

    # What is reported.

    def _hear(self, metrics: Mapping[str, Any]) -> None:
        if self.is_replayed or (self._followed and self._followed.is_nested):
            return
        self.session.metrics_log.note({name: value for name, value in metrics.items() if is_scalar(value)})
        self._has_metrics = True
        if self._followed is None:  # No boundaries are reported.
            self.write_row(self.trainer.current_epoch)

    def _log_image(self, name: str, image: "Image.Image") -> None:
        if not self.is_replayed:
            self.session.loggers.step = self._steps_before + Step(self.trainer).number_in_stage - self._first_step
            self.session.loggers.log_image(name, image)

    def write_row(self, epoch: int) -> None:
        if not self._has_metrics:
            return
        session, self._has_metrics = self.session, False
        session.loggers.step = self.step
        if (row := session.metrics_log.write_row(self.name, epoch, self.step)) and session.events.may_end_run:
            self.end_reason = self.end_reason or session.events.metrics_logged(row)

    def note_progress(self) -> None:
        record, stage, trainer = self.session.record, self.record, self.trainer
        record.step, stage.steps = self.step, self.step - self._steps_before
        stage.optimizer_steps, stage.epochs = trainer.global_step, trainer.fit_loop.epoch_progress.current.ready
        record.metrics = self.session.metrics_log.latest | self.loops.scores()
        stage.kept = kept_by_users(trainer)

    def hardware(self) -> dict[str, Any]:
        facts = {"accelerator": self.device.name, "processes": self.world.size, "torch": str(torch.__version__)}
        return facts | ({"threads": torch.get_num_threads()} if self.device.name == "cpu" else {})

    def _end(self) -> None:
        if self._is_training:
            self.session.attempt.training_ended()
            self.note_progress()
            self.session.write()
