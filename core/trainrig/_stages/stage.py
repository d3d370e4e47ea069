"""A stage of a real run: what is logged, saved and decided at each of its boundaries, and in which order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from PIL import Image
from typing_extensions import override

from trainrig._base.errors import RunFailed, StoppedOnRequest
from trainrig._base.terminal import notice
from trainrig._build.modes import TRAINING_WEIGHTS, restore_training_weights, switchable
from trainrig._build.monitors import check_after_sanity
from trainrig._build.setup import StageSetup
from trainrig._checkpoints.state import BranchNote
from trainrig._data.pool import WorkersLost
from trainrig._folder.storage import address_of
from trainrig._lightning.observer import Observer
from trainrig._lightning.timing import timed
from trainrig._lightning.tuners import already_tuned, tuned_values
from trainrig._stages.branch import Branch
from trainrig._stages.branch_optimizers import has_regrouped_ties
from trainrig._stages.checkpointer import Checkpointer
from trainrig._stages.closing import CallbacksBeforeClosing
from trainrig._stages.first_builds import FirstBuilds, own_numbers
from trainrig._stages.global_batch import record_global_batch
from trainrig._stages.initial_settings import InitialOptimizerSettings
from trainrig._stages.length import Counters, Length, stage_length
from trainrig._stages.losses import Losses, SkippedSteps
from trainrig._stages.nan_report import NanReport
from trainrig._stages.optimizer_state import optimized_names, order_parameters
from trainrig._stages.reporting.progress import Progress, is_wanted
from trainrig._stages.reporting.sizes import show_sizes
from trainrig._stages.requests import stage_control
from trainrig._stages.resume_point import is_below_limits
from trainrig._stages.schedules import Schedules
from trainrig._stages.session import Session
from trainrig._stages.stage_start import StageStart
from trainrig._stages.step_metrics import StepMetrics
from trainrig._stages.stopping import Stopping
from trainrig._state.cudnn_dropout import has_cudnn_dropout, reseed_cudnn_dropout
from trainrig._trainer.fit import ResumableFit
from trainrig._trainer.parts import Client, Fit, Part, Phase
from trainrig._trainer.schedules.own_schedules import OwnSchedules


class TrainingStage(Observer, Client):
    """Each method is a moment of the Trainer's, and calls the participants, which own the state."""

    takes_metrics = True

    def __init__(
        self, session: Session, setup: StageSetup, start: StageStart, counters: Counters, first: FirstBuilds
    ) -> None:
        self._first, self._numbers = first, dict[str, float]()
        self.session, self.setup, self.start, self.counters = session, setup, start, counters
        self.plan, self.trainer = setup.stage, setup.trainer
        trainer, on_nan, has_scaler = self.trainer, self.plan.keys.on_nan, self.trainer.scaler is not None
        self.stopping = Stopping(trainer, setup.world, session.signals, setup.data.workers, session.inbox)
        self.nan_report = NanReport(setup)
        self.losses = Losses(setup, self.nan_report)
        self.skipped = SkippedSteps(setup.module, setup.world, has_scaler)
        self.step_metrics = StepMetrics(setup, self.losses)
        self.schedules = Schedules(trainer, self.plan, setup.run, setup.objects.plan.roots, setup.changes.lr_scale)
        self.own_schedules = OwnSchedules(trainer)
        self.progress = Progress(self.plan.name, self._status)
        resumed = start.resumed
        self.branch = Branch(setup, resumed, resumed.branch) if resumed and resumed.branch else None

        self.checks_gradients = on_nan == "skip"
        self._length = Length()
        self._built_as = resumed.built_as if resumed and not self.branch else None
        """The optimizers' settings before any step, as `InitialOptimizerSettings` has them."""
        self._validated_at = counters.steps
        self._closed_with: str | None = None
        """What the stage had only because it ended there, such as a validation. A longer one would lack that."""
        self._has_row_on_every_rank = self._is_epoch_ending = self._reseeds_cudnn = False
        self._tuners_off = ExitStack()
        self._training_weights: Mapping[str, torch.Tensor] = {}
        self._before_closing = CallbacksBeforeClosing(trainer)
        self.fit = self._resumable_fit()
        self.checkpointer = Checkpointer(
            session, setup, self.fit.save, counters, self.stopping, self.losses, start.best
        )
        trainer.engine_checkpoints, trainer.uneven_length = self.checkpointer.view, self._uneven_length
        self.control = stage_control(session, setup, self.fit, counters, self.checkpointer)

    def _resumable_fit(self) -> ResumableFit:
        setup, objects, hardware = self.setup, self.setup.objects, self.setup.hardware
        fit = Fit(
            trainer=self.trainer,
            data=setup.data,
            world=setup.world,
            device=hardware.device,
            device_index=hardware.index,
            allows_objects=objects.store.unsafe,
            is_first=self.plan.index == 0,
            initial_module_state=objects.initial_module_state,
            watch=objects.watch,
            stopwatch=self.session.attempt.stopwatch,
            takes_turns=hardware.takes_turns,
            is_exact=self.plan.keys.data.resume != "inexact",
        )
        saved = self.start.saved_fit(setup.module, self._prepare_to_load)
        if saved and self.branch:
            is_changed = bool(saved.state.branch and saved.state.branch.changed)
            state = self.branch.with_callbacks_renumbered(saved.state)
            saved = replace(saved, state=state, has_new_settings=is_changed, takes=self.branch.keeps)
        return ResumableFit(fit, self, saved, self.start.inherited())

    def _prepare_to_load(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        resumed = self.start.resumed
        assert resumed is not None
        self._training_weights = checkpoint.get(TRAINING_WEIGHTS, {})
        if is_below_limits(self.plan, resumed.stages[-1], resumed.epoch):  # It may have been made longer.
            checkpoint["callbacks"] |= resumed.callbacks_before_closing or {}
        return self.branch.with_weights_fitted(checkpoint) if self.branch else checkpoint

    def train(self) -> None:
        self.session.loggers.steps_before = self.session.loggers.step = self.counters.steps_before
        try:
            with self._tuners_off, timed(self.trainer, self.session.attempt.stopwatch), self.fit.running():
                self.setup.fit(self)
        except Exception as error:
            try:
                self.checkpointer.wait()  # A checkpoint that is under way is the best there is to resume from.
            finally:
                self._record_failure()
            if isinstance(error, WorkersLost):
                step = self.session.record.current.saved_step
                way_on = f"Step {step} is saved. To continue, run the same command with --resume."
                raise RunFailed(f"{error}\n{way_on}" if step and not self.session.is_check else str(error)) from error
            raise
        finally:
            self.session.signals.act_at_once()
            self.control.close()
            self.session.attempt.training_ended()
            self.progress.close(self.counters.steps)

    # Before the first step.

    @override
    def model_ready(self) -> None:
        """A resume takes what Lightning's tuners found the first time, and a check does without them."""
        tuned = self.start.resumed.tuned if self.start.resumed else {} if self.session.is_check else None
        if tuned is not None:
            self._tuners_off.enter_context(already_tuned(self.trainer, tuned))

    @override
    def optimizers_ready(self) -> None:
        if resumed := self.start.resumed:
            order_parameters(self.trainer, resumed.optimized)
        self._numbers = own_numbers(self.setup)
        self._first.restore_numbers(self.setup, self._numbers, is_resumed=bool(resumed))
        self.start.carry_optimizer_state(self.trainer)
        built = InitialOptimizerSettings.of(self.trainer, self.setup.objects.initial_module_state.buffers)
        loading = self.fit.resume.loading if self.fit.resume else None
        if resumed and loading and not self.branch and has_regrouped_ties(self.trainer, loading.checkpoint, resumed):
            notice("A pattern now covers tied weights that it missed before, so the optimizer's state goes by name.")
            note = BranchNote(changed=["optimizer", "freeze"])
            resumed = self.start.resumed = replace(resumed, branch=note)
            self.branch, self._built_as = Branch(self.setup, resumed, note), None
        self._built_as = self._built_as or vars(built)
        self.own_schedules.record_plateau_cuts()
        self.own_schedules.note_fresh()
        if self.branch and loading:
            self.branch.fit_optimizers(built, loading)
        is_replayed = self.branch and self.branch.replays_schedules
        self.schedules.note_base_rates(resumed.schedules if resumed and not is_replayed else None)

    @override
    def before_training(self) -> None:
        self._length = self._measured_length()
        self.schedules.attach(self._length)
        if not self.start.resumed:
            self._first.note(self.setup, self._numbers, is_rehearsal=False)

    @override
    def training_started(self) -> None:
        session = self.session
        self.start.carry_optimizer_attributes(self.trainer, self.fit.of_optimizers)
        self.start.release()
        if self.start.resumed:
            session.metrics_log.forget_pending()
        if self.branch:
            self.branch.report()
        if self.setup.world.is_rank_zero:
            show_sizes(self.setup)
        self._tuners_off.close()
        self.fit.save.check(self.setup.objects.store.prepare)
        self.checkpointer.start()
        is_repeatable = torch.are_deterministic_algorithms_enabled()  # Otherwise the cost would buy nothing.
        self._reseeds_cudnn = is_repeatable and has_cudnn_dropout(self.setup.module, self.setup.hardware.device)
        self.schedules.start()
        record_global_batch(self.setup, session.record.current.stages)
        session.record.stage_started(self.plan.index, self._length.steps)
        if self.counters.run_step == 0 and not self.setup.hardware.shards:  # Rank 0 cannot run the model alone.
            session.loggers.log_graph(self.setup.module)
        session.attempt.training_started(lambda: self.counters.run_step)
        session.signals.defer()
        self.setup.data.workers.has_unsaved_steps = self.checkpointer.has_unsaved_steps
        self.setup.data.workers.save_if_at_boundary = self.checkpointer.save_if_at_boundary
        if is_wanted(self.setup):
            self.progress.show(self._length.steps, self.counters.steps)

    # An epoch.

    @override
    def before_epoch(self) -> None:
        self.losses.begin_epoch()

    @override
    def before_batches(self) -> None:
        self.counters.epochs_begun = self.trainer.current_epoch + 1
        record_global_batch(self.setup, self.session.record.current.stages)  # A reloaded loader may have another size.
        self.nan_report.begin_batches(self.trainer.epoch_loop.batch_idx + 1)
        self._begin_step()

    @override
    def loss_computed(self, batch: Any, loss: torch.Tensor, *, is_before_backward: bool) -> None:
        if self.plan.keys.on_nan == "stop":
            self.nan_report.see(batch, loss, is_before_backward=is_before_backward)

    @override
    def keeps_step(self, loss: torch.Tensor | None) -> bool:
        return self.skipped.keeps_step(loss, self.counters.run_step + 1)

    @override
    def batch_trained(self, loss: torch.Tensor | None) -> None:
        self.session.record.has_trained = True
        turns = self.setup.turns
        if loss is not None and (not turns or turns.is_own or self.setup.step_weights):
            self.losses.add(loss, self.counters.run_step + 1)
            if self.checks_gradients:
                self.skipped.add(loss)
        self.step_metrics.note_rates()

    @override
    def batch_done(self, stepped: bool, logs: bool) -> None:
        if stepped:
            self.counters.steps += 1
            self.step_metrics.end_step()
            self.nan_report.stepped(self.trainer.epoch_loop.batch_idx + 1)
        if self.session.is_check and self.counters.steps >= self.session.request.check_steps:
            self.stopping.stop_all(validates=True)
        # Ranks that take turns reach a batch at different times, so within a step they must not wait for each other.
        self.stopping.sync_after_batch(self.checkpointer.is_overdue, may_wait=stepped or not self.setup.turns)
        if logs or (stepped and self.trainer.should_stop):
            self._has_row_on_every_rank = True
            self.session.metrics_log.note_defaults(self.step_metrics.for_row())
            if self.skipped.count:
                self.log({"train/skipped_steps": self.skipped.count})
        if stepped:
            self.schedules.step()

    @override
    def before_closing_validation(self) -> None:
        self._before_closing.before_validation()

    @override
    @contextmanager
    def validating(self) -> Iterator[None]:
        self.losses.settle()
        self.skipped.restore_buffers_if_bad()
        with self.trainer.profiler.profile("validation"):
            yield
        if self.trainer.sanity_checking:
            check_after_sanity(self.plan, self.trainer.callback_metrics)

    @override
    def validation_done(self, stepped: bool, scheduled: bool) -> None:
        self._validated_at, self._has_row_on_every_rank = self.counters.steps, True
        self.stopping.sync(self.checkpointer.is_overdue)
        if scheduled:
            self.schedules.end_validation()
        else:
            self._closed_with = "a validation"
            self._before_closing.after_validation()
        self.checkpointer.after_validation(stepped=stepped, is_epoch_ending=self._is_epoch_ending)
        self.step_metrics.note_scores()
        self.progress.update(self.counters.steps, validated=True)

    @override
    def step_done(self) -> None:
        self._write_row(is_expected=self._has_row_on_every_rank)
        self._at_boundary(ends_epoch=False)
        self._begin_step()

    @override
    def epoch_cut_short(self) -> None:
        self._closed_with = " and ".join(filter(None, [self._closed_with, "an epoch's end"]))
        self.fit.save.hold()

    @override
    def batches_done(self) -> None:
        self.losses.settle()
        self.skipped.restore_buffers_if_bad()
        self.nan_report.end_batches()
        self.session.loggers.step = self.counters.run_step
        self._is_epoch_ending = True
        self.checkpointer.keep_scored_weights()

    @override
    def epoch_done(self) -> None:
        if self.trainer.position == 0 and not self.trainer.should_stop:
            raise self.plan.error(f"the training data gave no batch in epoch {self.trainer.current_epoch - 1}.", "data")
        self._write_row(is_expected=False)
        self.stopping.sync(self.checkpointer.is_overdue, with_end_reason=True)
        self._fail_if_over_untrained()  # Before a checkpoint has the stage as ended.
        if not self.trainer.epoch_loop.was_cut_short:
            self.schedules.end_epoch()
        self.checkpointer.after_epoch()
        self._at_boundary(ends_epoch=True)
        self._is_epoch_ending = False

    # After the last step.

    @override
    def before_training_end(self) -> None:
        self._fail_if_over_untrained()
        if self.stopping.has_lost_workers:
            notice(f"Stage {self.plan.name} has come to its end, though {self.stopping.worker_loss()}")
        is_unvalidated = self.trainer.enable_validation and self._validated_at != self.counters.steps
        if is_unvalidated and not self.stopping.end_reason:
            notice(f"Stage {self.plan.name} was stopped between validations, so its last weights are not validated.")
        for optimizer in switchable(self.trainer.optimizers):  # The model is left with the weights that were validated.
            optimizer.eval()
        self.checkpointer.wait()
        self.setup.world.barrier()  # `on_train_end` may open a checkpoint, on any rank.

    @override
    def training_done(self) -> None:
        self._write_row()
        if self.session.record.saved_end(self.plan.index) != self.stopping.ended_by():
            self.checkpointer.save(done=True)
        self.checkpointer.wait()
        self.session.record.write()
        self.checkpointer.remove_strays()
        self.stopping.sync(False)  # The other ranks read the checkpoint next.

    @override
    def log(self, metrics: Mapping[str, Any]) -> None:
        self.session.metrics_log.note(metrics)

    @override
    def log_image(self, name: str, image: Image.Image) -> None:
        self.session.loggers.log_image(name, image)

    # Saving and resuming.

    @override
    def parts(self) -> list[Part]:
        trainer, record, early = self.trainer, self.session.record.current, Phase.AFTER_OPTIMIZERS
        return [
            Part("stage", lambda: self.plan.index),
            Part("step", lambda: self.counters.run_step),
            Part("stages", lambda: record.stages[: self.plan.index + 1]),
            Part("hardware", lambda: record.hardware),
            Part("run", record.identity),
            Part("history", self.session.metrics_log.state_dict),
            Part("optimized", lambda: optimized_names(trainer)),
            Part("tuned", lambda: tuned_values(trainer)),
            Part("built_as", lambda: self._built_as),
            Part("schedule_numbers", self.own_schedules.numbers),
            Part("length", self._length.state_dict),
            Part("callbacks_before_closing", self._before_closing.state_dict),
            Part("end_reason", self.stopping.state_dict, self.stopping.load_state_dict, early),
            Part("ranking", self.checkpointer.state_dict, self.checkpointer.load_state_dict, early),
            Part("schedules", self.schedules.state_dict, self._load_schedules),
            Part("skipped_steps", lambda: self.skipped.count, partial(setattr, self.skipped, "count")),
            Part("closed_with", lambda: self._closed_with, self._load_closing),
            Part("losses", self.losses.state_dict, self.losses.load_state_dict, is_per_rank=True),
            Part("draws", self._drawn_splits, is_per_rank=True),
        ]

    @override
    def changed_lengths(self) -> Sequence[tuple[int, int]]:
        before = (self.start.resumed and self.start.resumed.length) or {}
        pairs = [(before.get("steps"), self._length.steps), (before.get("epochs"), self._length.epochs)]
        return [(old, new) for old, new in pairs if old and new and old != new]

    @override
    def batches_for_each_saved(self) -> Fraction:
        saved = self.start.resumed
        is_stock = saved and saved.branch and saved.branch.is_stock
        return Fraction(self.setup.accumulate, saved.stages[-1].accumulate) if saved and not is_stock else Fraction(1)

    @override
    def keeps_modes(self) -> bool:
        return not self.branch or self.branch.keeps_modes

    def _drawn_splits(self) -> dict[str, Any]:
        return kept.draws.state_dict() if (kept := self.setup.objects.kept_splits) else {}

    def _load_schedules(self, state: dict[str, Any] | None) -> None:
        saved, weights, self._training_weights = self.start.resumed, self._training_weights, {}
        assert saved is not None
        restore_training_weights(self.trainer.optimizers, self.setup.module, weights)
        is_as_long = saved.length and saved.length["limits"] == self._length.limits and not self.changed_lengths()
        is_resized = self.setup.global_batch.is_resized or len(saved.ranks) != self.setup.world.size
        if is_resized and is_as_long and not (self.branch and self.branch.replays_schedules):
            self.own_schedules.keep_numbers(saved.schedule_numbers or [])
        elif self._length.may_differ_from(saved):
            self.own_schedules.stretch()
        if self.branch and self.branch.replays_schedules:
            self.schedules.play_again(saved)
        else:
            self.schedules.load_state_dict(saved.schedules)
        if self.branch:
            self.branch.finish(self.schedules)

    def _load_closing(self, closed_with: str | None) -> None:
        if self.trainer.is_over and self.start.resumed:
            self._closed_with = closed_with
            self._before_closing.load_state_dict(self.start.resumed.callbacks_before_closing)

    def _measured_length(self) -> Length:
        return stage_length(self.setup, self.start.resumed, (self.fit.resume and self.fit.resume.batch) or 0)

    def _uneven_length(self) -> int | None:
        """The stage's steps, where a resume has changed the length of an epoch and Lightning's estimate is off."""
        if self.start.resumed is None:
            return None
        length = self._length if self._length.steps else self._measured_length()
        return length.steps if length.basis.surplus else None

    def _begin_step(self) -> None:
        self.session.loggers.step = self.counters.run_step + 1
        self.step_metrics.begin_step()
        if self._reseeds_cudnn:
            reseed_cudnn_dropout(self.setup.hardware.device, self.setup.hardware.index)
        if self.checks_gradients:
            self.skipped.begin_step()

    def _write_row(self, *, is_expected: bool = True) -> None:
        """`is_expected` is the same on every rank, so that only then do they wait for the listeners' verdict."""
        session, counters = self.session, self.counters
        with self.trainer.profiler.profile("logging"):
            row = session.metrics_log.write_row(self.plan.name, counters.run_epoch, counters.run_step)
            if session.events.may_end_run:
                if row and not self.stopping.end_reason:
                    self.stopping.propose_end(session.events.metrics_logged(row))
                if is_expected or self.setup.world.size == 1:
                    self.stopping.sync_end_reason()
            self.progress.update(counters.steps)
        self._has_row_on_every_rank = False

    def _fail_if_over_untrained(self) -> None:
        name, steps = self.plan.name, self.counters.steps
        if steps == 0 and self.trainer.is_over and not self.trainer.should_stop:
            raise RunFailed(f"stage {name} took no step: its hooks ended every epoch before the first one.")
        if self.skipped.count >= steps > 0 and self.trainer.is_over:
            raise RunFailed(
                f"stage {name} has learnt nothing: on_nan: skip dropped all its {steps} steps, as their loss or "
                "gradient was not finite. Set on_nan: stop to see where that begins."
            )

    def _record_failure(self) -> None:
        """What the failed step has logged may say why it failed. No other rank is waited for."""
        session, step = self.session, self.session.loggers.step
        session.record.stage_reached(self.plan.index, self.counters)
        if session.record.has_trained and step > session.record.current.saved_step:  # So a resume drops the row.
            try:
                if row := session.metrics_log.write_row(self.plan.name, self.counters.run_epoch, step):
                    session.events.metrics_logged(row)
            except Exception as trouble:  # The first error matters more.
                notice(f"The metrics of step {step} could not be logged: {trouble}")

    def _at_boundary(self, *, ends_epoch: bool) -> None:
        """Save if that is due, answer requests, and leave if the run must stop."""
        stopping, session = self.stopping, self.session
        self.checkpointer.save_if_due(ends_epoch=ends_epoch)
        is_asked, stopping.has_requests = stopping.has_requests, False
        if self.control.attend(is_asked=is_asked, is_leaving=bool(stopping.signal)):
            session.signals.leaving()
            raise StoppedOnRequest(0, address_of(session.run.folder), session.record.current.saved_step)
        if (stopping.signal or stopping.has_lost_workers) and not self.trainer.is_over:
            self.checkpointer.wait()
            raise session.interruption(stopping.signal) if stopping.signal else WorkersLost(stopping.worker_loss())
        self.checkpointer.pass_boundary(ends_epoch=ends_epoch)

    def _status(self) -> str:
        epochs = f"/{self._length.epochs}" if self._length.epochs else ""
        return f"epoch {self.counters.epochs_begun}{epochs}  {self.step_metrics.for_display()}"
