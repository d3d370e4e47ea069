"""Lightning's loops, reporting their boundaries and able to start in the middle of an epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from lightning.pytorch.loops.optimization.manual import _ManualOptimization
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

if TYPE_CHECKING:
    from trainrig._lightning.trainer import ObservedTrainer


class FitLoop(_FitLoop):
    trainer: ObservedTrainer
    epoch_loop: EpochLoop

    @property
    def restarting(self) -> bool:
        return False  # Our checkpoints lie on clean boundaries, where there is nothing to mend.

    @restarting.setter
    def restarting(self, restarting: bool) -> None:
        self.epoch_loop.restarting = False

    @property
    def skip(self) -> bool:
        return False  # A stage that is resumed at its very end still has `on_train_end` to run.

    @property
    def done(self) -> bool:
        out_of_epochs = self.max_epochs not in (None, -1) and self.trainer.current_epoch >= (self.max_epochs or 0)
        return self.epoch_loop.out_of_steps or out_of_epochs or (self.trainer.should_stop and self._can_stop_early)

    def setup_data(self) -> None:
        super().setup_data()
        if every := self.trainer.reload_dataloaders_every_n_epochs:
            self._last_train_dl_reload_epoch = self.trainer.current_epoch // every * every

    def on_run_start(self) -> None:
        self.trainer.observer.before_training()
        super().on_run_start()
        self.trainer.observer.training_started()

    def on_advance_start(self) -> None:
        if self.epoch_loop.resume_position is None:
            self.trainer.observer.before_epoch()
            super().on_advance_start()

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self.trainer.observer.epoch_done(whole=not self.epoch_loop.was_cut_short)

    def on_run_end(self) -> None:
        super().on_run_end()
        self.trainer.observer.training_done()


class EpochLoop(_TrainingEpochLoop):
    trainer: ObservedTrainer
    resume_position: int | None = None
    was_cut_short = False
    _validates = False
    _scheduled = False
    _takes_batch_idx: bool | None = None

    @property
    def out_of_steps(self) -> bool:
        return 0 <= self.max_steps <= self._batches_that_stepped

    @property
    def _is_training_done(self) -> bool:
        return self.out_of_steps or self._num_ready_batches_reached()

    def logs_now(self) -> bool:
        """Whether the step in progress is logged: at the interval, and at the end of an epoch or stage."""
        step, every = self._batches_that_stepped + 1, self.trainer.log_every_n_steps
        return bool(every and step % every == 0) or step == self.max_steps or self._num_ready_batches_reached()

    def reset(self) -> None:
        position, self.resume_position, self.was_cut_short = self.resume_position, None, False
        if position is None:
            super().reset()
        else:
            progress: Any = self.batch_progress.current
            progress.ready = progress.started = progress.processed = progress.completed = position

    def on_run_start(self, data_fetcher: Any) -> None:
        position = self.batch_progress.current.ready
        self.trainer.observer.before_batches(position, data_fetcher.combined_loader._mode == "max_size_cycle")
        iter(data_fetcher)
        data_fetcher.fetched += position
        data_fetcher._start_profiler, data_fetcher._stop_profiler = (
            self._on_before_fetch,
            self._on_after_fetch,
        )

    def _broadcast_sigterm_tensor(self) -> None:
        """The observer has the ranks agree on stopping."""

    def _build_kwargs(self, kwargs: Any, batch: Any, batch_idx: int) -> Any:
        if self._takes_batch_idx is None:  # Lightning would inspect the signature at every step.
            self._takes_batch_idx = "batch_idx" in super()._build_kwargs(kwargs, batch, batch_idx)
        return {"batch": batch, "batch_idx": batch_idx} if self._takes_batch_idx else {"batch": batch}

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if self.trainer.strategy.lr_scheduler_configs:
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._validates

    def on_advance_end(self, data_fetcher: Any) -> None:
        trainer, observer = self.trainer, self.trainer.observer
        stepped = not self._should_accumulate()
        observer.batch_done(stepped, stepped and (self.logs_now() or trainer.should_stop))
        scheduled = super()._should_check_val_fx(data_fetcher)
        if trainer._val_check_time_interval is not None:
            scheduled = bool(observer.world.largest(scheduled)[0])
        ends_stage = (
            (stepped and self._batches_that_stepped + 1 == self.max_steps)
            or (trainer.current_epoch + 1 == trainer.max_epochs and self._num_ready_batches_reached())
            or (trainer.should_stop and trainer.fit_loop._can_stop_early)
        )
        self._validates = scheduled or (ends_stage and trainer.enable_validation)
        super().on_advance_end(data_fetcher)
        if self._validates:
            observer.validation_done(stepped, scheduled)
        if self.out_of_steps and not self._num_ready_batches_reached():
            self.was_cut_short = True
            observer.epoch_cut_short()
        elif stepped and not self.done:
            observer.step_done()


class _StepResult(ClosureResult):
    @classmethod
    def from_training_step_output(cls, training_step_output: Any, normalize: int = 1) -> ClosureResult:
        if normalize == 1 and type(training_step_output) is torch.Tensor:
            return cls(training_step_output)  # Dividing by 1 would add a node to the graph.
        return super().from_training_step_output(training_step_output, normalize)


class AutomaticOptimization(_AutomaticOptimization):
    trainer: ObservedTrainer
    output_result_cls = _StepResult

    def run(self, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        output = super().run(optimizer, batch_idx, kwargs)
        self.trainer.observer.batch_trained(output.get("loss"))
        return output

    def _training_step(self, kwargs: Any) -> Any:
        result = super()._training_step(kwargs)
        weight = self.trainer.observer.loss_weight(self.trainer.fit_loop.batch_idx)
        if weight != 1.0 and result.closure_loss is not None:
            result.closure_loss = result.closure_loss * weight
            result._clone_loss()
        return result


class ManualOptimization(_ManualOptimization):
    trainer: ObservedTrainer

    def run(self, kwargs: Any) -> Any:
        output = super().run(kwargs)
        loss = output.get("loss")
        self.trainer.observer.batch_trained(loss.detach() if isinstance(loss, torch.Tensor) else None)
        return output


class EvaluationLoop(_EvaluationLoop):
    """Runs with no collective until the last batch is done, because the ranks' shares may differ in length."""

    trainer: ObservedTrainer

    @property
    def skip(self) -> bool:
        return not self.trainer.observer.world.largest(not super().skip)[0]

    def run(self) -> Any:
        with self.trainer.observer.evaluating():
            return super().run()

    def _store_dataloader_outputs(self) -> None:
        if self.trainer.observer.world.size == 1:
            super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        self.trainer.observer.evaluation_batches_done()
        if self.trainer.observer.world.size > 1:
            self.trainer._logger_connector.epoch_end_reached()
            for index in range(self.num_dataloaders):
                self._results.dataloader_idx = index if self._is_sequential and self.num_dataloaders > 1 else None
                self._logged_outputs.append(self.trainer._logger_connector.update_eval_epoch_metrics())
        return super().on_run_end()
