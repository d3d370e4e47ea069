"""A stage of a real run: what is logged, saved and decided at each of its boundaries."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._assembly.assembly import build_callbacks
from trainrig._assembly.plain import PlainModule
from trainrig._errors import Interrupted
from trainrig._plan.plan import StagePlan
from trainrig._registry.contracts import StageChanges
from trainrig._reporting.profile import StepProfiler
from trainrig._reporting.progress import Progress, described
from trainrig._training.saved_stage import SavedStage
from trainrig._training.session import Session

_CHECK_STEPS = 3


class StageRun(SavedStage):
    def __init__(self, session: Session, stage: StagePlan, changes: StageChanges, last: Path | None) -> None:
        shop, journal = session.shop, session.journal
        callbacks = build_callbacks(shop.plan, stage, session.run)
        forced: dict[str, Any] = {}
        if session.is_check:
            callbacks = [each for each in callbacks if not isinstance(each, Checkpoint)]
            forced |= {"min_epochs": None, "min_steps": None}
            if stage.keys.trainer.get("limit_val_batches") != 0:
                forced["limit_val_batches"] = _CHECK_STEPS
        self._profiler = None
        if session.profiles:
            if stage.keys.trainer.get("profiler"):
                raise stage.error("--profile takes the place of this profiler. Use one.", "trainer", "profiler")
            self._profiler = forced["profiler"] = StepProfiler(shop.hardware.device.name != "cpu")
        # Where no real logger runs, code that reaches for `self.logger.experiment` must still work.
        stand_in = [DummyLogger()] if session.is_check or not shop.hardware.world.leads else []
        loggers = [*journal.loggers, *stand_in, journal]
        super().__init__(session, stage, changes, last, callbacks=callbacks, loggers=loggers, forced=forced)
        self.signal = 0
        """The signal on which the ranks have agreed to stop."""
        self._journal, self._cadence = journal, stage.keys.checkpoint
        self._score: float | None = None
        self._rates: list[Any] = []
        self._save_by = float("inf")
        self._time_is_up = False
        self._progress: Progress | None = None
        self._scores_shown: dict[str, float] = {}

    def train(self) -> None:
        self._journal.stage_start = self._journal.step = self.first_step
        try:
            self.fit(self.resume_from)
        except Exception:
            self.writer.wait()  # A checkpoint that is under way is the best there is to resume from.
            raise
        finally:
            self.session.signals.deferred = False
            if self._progress:
                self._progress.close(self.step - self.first_step)
        if self._profiler and self.world.leads:
            spent = {name: now - self._logger_seconds.get(name, 0.0) for name, now in self._journal.seconds.items()}
            self._profiler.report(self.stage.name, self.step - self._resumed_at, spent)

    def training_started(self) -> None:
        super().training_started()
        self.session.on_first_step()
        self.session.recorder(force=True)()
        for logger in self._journal.loggers if self.step == 0 else ():
            logger.log_graph(self.module)
        self.session.signals.deferred = True
        self._restart_clock()
        self._logger_seconds = dict(self._journal.seconds)
        self._resumed_at = self.step
        shown = self.world.leads and not self.stage.turns_off("enable_progress_bar")
        shown = shown and not any(isinstance(each, ProgressBar) for each in self.trainer.callbacks)
        self._progress = Progress(self.stage.name, self.length.steps, self.step - self.first_step, self._status, shown)
        if self._profiler:
            self._profiler.begin()

    def before_batches(self, position: int, cycles: bool) -> None:
        super().before_batches(position, cycles)
        self._journal.step = self.step + 1

    def batch_trained(self, loss: torch.Tensor | None) -> None:
        self.session.has_trained = True
        if loss is not None:
            self.losses.add(loss, self.step + 1, self.trainer.accumulate_grad_batches)
        self._rates = [group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups]

    def batch_done(self, stepped: bool, logs: bool) -> None:
        self.step += stepped
        if self.session.is_check and self.step - self.first_step >= _CHECK_STEPS:
            self.trainer.should_stop = True
        self._agree()
        if logs or (stepped and self.trainer.should_stop):
            self._log_training()
        super().batch_done(stepped, logs)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.losses.settle()
        with super().evaluating(), self.trainer.profiler.profile("validation"):
            yield

    def validation_done(self, stepped: bool, scheduled: bool) -> None:
        if self.schedules and scheduled:
            self.schedules.end_validation(self.trainer)
        if self.ranking.monitor:
            self._score = self.ranking.monitor.after_validation(self.trainer)
        self._agree()
        if not stepped and self.ranking.wants(self._score):  # By the next boundary, the weights will differ.
            self._save(resumable=False)
        metrics = self.trainer.callback_metrics
        self._scores_shown = {name: float(value) for name, value in metrics.items() if name.startswith("val")}
        if self._progress:
            self._progress.update(self.step - self.first_step, validated=True)

    def step_done(self) -> None:
        self._boundary(epoch=self.trainer.current_epoch, is_due=False)
        self._journal.step = self.step + 1

    def epoch_done(self, whole: bool) -> None:
        trainer = self.trainer
        if trainer.position == 0:
            raise self.stage.error(f"the training data gave no batch in epoch {trainer.current_epoch - 1}.", "data")
        if self.schedules and whole:
            self.schedules.end_epoch(trainer)
        if self.ranking.monitor and (score := self.ranking.monitor.after_epoch(trainer)) is not None:
            self._score = score
        super().epoch_done(whole)
        self._agree()
        every = self._cadence.every_epochs
        is_due = trainer.is_over or (every > 0 and trainer.current_epoch % every == 0)
        self._boundary(epoch=trainer.current_epoch - 1, is_due=is_due)

    def training_done(self) -> None:
        if not self.is_saved_as_done:
            self._save(done=True)
        self.writer.wait()
        if self.world.leads:
            self.ranking.remove_strays()
        self.session.recorder(force=True)()
        self._agree()  # The other ranks read the checkpoint next.

    def log(self, metrics: Any) -> None:
        self._journal.note(metrics)

    def stop(self) -> None:
        self.session.stopped_together = True
        raise Interrupted(self.signal, str(self.run.folder), self.step)

    def _boundary(self, epoch: int, is_due: bool) -> None:
        with self.trainer.profiler.profile("logging"):
            self._journal.end_step(self.stage.name, self.first_epoch + epoch, self.step)
            if self._progress:
                self._progress.update(self.step - self.first_step)
        self.writer.raise_failure()
        every = self._cadence.every_steps
        is_due = is_due or (every > 0 and self.step % every == 0) or self._time_is_up
        if is_due or self.signal or self.ranking.wants(self._score):
            is_over = self.trainer.is_over
            # An `on_train_end` may change the weights, as weight averaging does; then the stage is saved again.
            holders = (self.module, *self.trainer.callbacks)
            self._save(done=is_over and not any(is_overridden("on_train_end", each) for each in holders))
            if self.signal and not is_over:
                self.writer.wait()
                self.stop()
        self._score = None

    def _save(self, *, resumable: bool = True, done: bool = False) -> None:
        with self.trainer.profiler.profile("logging"):
            self._journal.save_loggers()
        with self.trainer.profiler.profile("checkpoints"):
            self.save(self._score, resumable=resumable, done=done)
        self._score = None
        if resumable:
            self._restart_clock()

    def _restart_clock(self) -> None:
        self._save_by = time.monotonic() + (self._cadence.every_seconds or float("inf"))
        self._time_is_up = False

    def _agree(self) -> None:
        """One collective carries everything that a rank may have seen alone."""
        own = (self.session.signals.received, time.monotonic() >= self._save_by, self.trainer.should_stop)
        self.signal, time_is_up, should_stop = self.world.largest(*own)
        self._time_is_up, self.trainer.should_stop = bool(time_is_up), bool(should_stop)

    def _log_training(self) -> None:
        optimizers = self.trainer.optimizers
        metrics = {"lr": float(self._rates[0])} if self._rates else {}
        if len(self._rates) > 1:
            labels = [
                (f"optimizer{number}/" if len(optimizers) > 1 else "") + str(group.get("name", f"group{index}"))
                for number, optimizer in enumerate(optimizers)
                for index, group in enumerate(optimizer.param_groups)
            ]
            metrics |= {f"lr/{label}": float(rate) for label, rate in zip(labels, self._rates, strict=False)}
        loss = self.losses.mean()
        if isinstance(self.module, PlainModule):
            means = [each for each in self.world.gather(loss) if each is not None]
            if means:
                metrics["train/loss"] = sum(means) / len(means)
                self.trainer.callback_metrics["train/loss"] = torch.tensor(metrics["train/loss"])
        self._journal.note(metrics)

    def _status(self) -> str:
        loss = self.losses.mean() if self.losses.recent or self.module.automatic_optimization else None
        shown = ({} if loss is None else {"loss": loss}) | self._scores_shown
        if not isinstance(self.module, PlainModule):
            shown |= self.trainer.progress_bar_metrics if self.trainer.state.stage else {}
        epochs = f"/{self.length.epochs}" if self.length.epochs else ""
        return f"epoch {self.epochs_begun}{epochs}  {described(shown)}"
