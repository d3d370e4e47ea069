"""What a config's stage adds to Lightning's training loops: its feeds, its steps, its closing validation."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.optimization.automatic import _AutomaticOptimization
from lightning.pytorch.loops.optimization.manual import _ManualOptimization
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage
from typing_extensions import override

from trainrig._base.errors import RunFailed
from trainrig._base.terminal import notice
from trainrig._lightning.batch_counts import PacedCounts
from trainrig._lightning.data import batch_limits, feeding, last_reload_epoch
from trainrig._lightning.fillers import uneven_step
from trainrig._lightning.patches import patched
from trainrig._lightning.schedulers import frequencies_at_pace, only_lightnings_schedulers
from trainrig._lightning.trainer import ObservedTrainer


@contextmanager
def _no_silent_stop(trainer: ObservedTrainer) -> Iterator[None]:
    """Lightning takes any StopIteration for the end of training, and reports success."""
    try:
        yield
    except StopIteration as error:
        raise _stopped_by_hook(trainer) from error


def _stopped_by_hook(trainer: ObservedTrainer) -> RunFailed:
    return RunFailed(
        f"a hook raised StopIteration in epoch {trainer.current_epoch}, probably from next() on an empty iterator. "
        "To end training on purpose, set trainer.should_stop."
    )


class FitLoop(_FitLoop):
    trainer: ObservedTrainer
    epoch_loop: "EpochLoop"
    is_awaited = False
    """Set just before the run that trains. Any other run is a tuner's probe."""

    @property
    @override
    def restarting(self) -> bool:
        return False  # Our checkpoints lie on clean boundaries, where there is nothing to mend.

    @restarting.setter
    def restarting(self, restarting: bool) -> None:
        self.epoch_loop.restarting = False

    @property
    @override
    def skip(self) -> bool:
        return False  # A stage with no batches is an error, which comes next.

    @property
    @override
    def done(self) -> bool:
        out_of_epochs = self.max_epochs not in (None, -1) and self.trainer.current_epoch >= (self.max_epochs or 0)
        return self.epoch_loop.out_of_steps or out_of_epochs or self.stops_early

    @property
    def stops_early(self) -> bool:
        return self.trainer.should_stop and self._can_stop_early

    @override
    def run(self) -> None:
        if self.is_awaited:
            self.is_awaited = False
            return super().run()
        with self.trainer.nested_run():
            super().run()

    @override
    def setup_data(self) -> None:
        with feeding(self), _no_silent_stop(self.trainer):
            super().setup_data()
        self._last_train_dl_reload_epoch = last_reload_epoch(self.trainer)

    @override
    def on_run_start(self) -> None:
        if not self.trainer.is_in_nested_run:
            self.trainer.stage_setup.before_training()
        self.trainer.observer.before_training()
        super().on_run_start()
        self.trainer.observer.start_hooks_done()

    @override
    def on_advance_start(self) -> None:
        self.trainer.observer.before_epoch()
        with _no_silent_stop(self.trainer):
            self.setup_data()
            self.trainer.stage_setup.begin_epoch()
            super().on_advance_start()

    @override
    def advance(self) -> None:
        with _no_silent_stop(self.trainer):
            super().advance()

    @override
    def on_advance_end(self) -> None:
        with _no_silent_stop(self.trainer):
            super().on_advance_end()

    @override
    def on_run_end(self) -> None:
        self.trainer.observer.before_training_end()
        super().on_run_end()


class EpochLoop(_TrainingEpochLoop):
    trainer: ObservedTrainer
    was_cut_short = False
    validates_at_stop = True
    most_batches: int | None = None
    """Ends each epoch early. Unlike `limit_train_batches`, it changes no length that the user's code sees."""
    counts_optimizer_steps = False
    """Whether `max_steps` has Lightning's meaning. Otherwise it counts accumulation windows."""
    paced: PacedCounts | None = None
    """After a resume on other processes, where a step has another number of batches."""
    _validates = False

    @property
    def out_of_steps(self) -> bool:
        return self._reaches_max_steps(self._batches_that_stepped)

    def _reaches_max_steps(self, windows: int) -> bool:
        if self.max_steps < 0:
            return False
        is_manual = self.counts_optimizer_steps and not self.trainer.lightning_module.automatic_optimization
        return self.max_steps <= (self.global_step if is_manual else windows)

    @property
    @override
    def _is_training_done(self) -> bool:
        return self.out_of_steps or self._num_ready_batches_reached()

    def logs_now(self) -> bool:
        """Whether the step in progress is logged: at the interval, and at the end of an epoch or stage."""
        step, every = self._batches_that_stepped + 1, self.trainer.log_every_n_steps
        return bool(every and step % every == 0) or self._reaches_max_steps(step) or self._num_ready_batches_reached()

    @override
    def run(self, data_fetcher: Any) -> None:
        super().run(data_fetcher)
        self.trainer.stage_setup.data.end_epoch()
        self.trainer.observer.batches_done()
        if self.validates_at_stop and not self.trainer.is_in_nested_run and self.batch_progress.current.ready:
            self._make_up_for_early_end(data_fetcher)
        if self.paced and not self.was_cut_short:  # Otherwise a longer stage would go on within the epoch.
            self.paced.end_epoch()

    @override
    def reset(self) -> None:
        self.was_cut_short = self._validates = False
        super().reset()

    @override
    def on_run_start(self, data_fetcher: Any) -> None:
        position, loaders = self.batch_progress.current.ready, data_fetcher.combined_loader
        cycles = loaders._mode == "max_size_cycle"
        self.trainer.stage_setup.seek(position, cycles)
        self.trainer.observer.before_batches()
        limits, loaders.limits = (
            loaders.limits,
            batch_limits(loaders, RunningStage.TRAINING, self.trainer.limit_train_batches),
        )
        iter(data_fetcher)
        if loaders.limits != limits:
            self._take_new_length(loaders)
        if position and cycles:  # The epoch ends when each loader has reached its end once.
            loaders._iterator._consumed = [feed.has_cycled for feed in loaders.flattened]
        data_fetcher.fetched += position
        if self.most_batches:
            with_those_read_ahead = self.most_batches + len(getattr(data_fetcher, "batches", ()))
            data_fetcher.length = min(data_fetcher.length or with_those_read_ahead, with_those_read_ahead)
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch

    @override
    def _on_after_fetch(self) -> None:
        """An epoch that ends unforeseen within an accumulation window would never step on that window's samples."""
        super()._on_after_fetch()
        # Lightning also calls this when the fetch has raised.
        if (window := self.trainer.accumulate_grad_batches) > 1 and sys.exception() is None:
            fetcher: Any = self.trainer.fit_loop._data_fetcher
            fetched, feeds = fetcher.fetched + 1, fetcher.combined_loader.flattened
            is_within = fetched % window and fetched < (fetcher.length or 0)
            if is_within and len(feeds) == 1 and feeds[0].length and feeds[0].ends_early():
                fetcher.length = fetched

    def _take_new_length(self, loaders: Any) -> None:
        trainer = self.trainer
        batches = (min if loaders._mode == "min_size" else max)(loaders.limits)
        if not math.isfinite(trainer.fit_loop.max_batches) or not math.isfinite(batches):
            return
        if isinstance(trainer.val_check_interval, float) and trainer._val_check_time_interval is None:
            trainer.fit_loop.max_batches = batches
            trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)
        else:  # An interval in batches that ended the longer epoch still validates at the end of a shorter one.
            trainer.fit_loop.max_batches = max(batches, trainer.fit_loop.max_batches)

    @override
    def advance(self, data_fetcher: Any) -> None:
        if self.paced and self._should_check_val_epoch():
            for _ in range(self.paced.validations_within_next()):  # They see the weights that they would have seen.
                self._validate()
                self.trainer.observer.validation_done(stepped=False, scheduled=True)
                if self.trainer.is_stopping_early:
                    self._validates = True
                    raise StopIteration
        if turns := self.trainer.stage_setup.turns:
            with turns.batch(self.batch_idx + 1):
                return self._advance(data_fetcher)
        self._advance(data_fetcher)

    def _advance(self, data_fetcher: Any) -> None:
        setup = self.trainer.stage_setup
        # A step that takes its batches from `dataloader_iter` is at no position that is known beforehand.
        if setup.data.has_uneven_steps and not isinstance(data_fetcher, _DataLoaderIterDataFetcher):
            weight, has_lone_sample = setup.data.share(self.batch_idx + 1)
            if weight != 1 or has_lone_sample:
                with uneven_step(self.trainer, weight, has_lone_sample=has_lone_sample):
                    return super().advance(data_fetcher)
        super().advance(data_fetcher)

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        """The observer has the ranks agree on stopping."""

    @override
    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        trainer = self.trainer
        paced = frequencies_at_pace(trainer, self.paced.begun()) if self.paced else nullcontext()
        with only_lightnings_schedulers(trainer), paced:
            super()._update_learning_rates(interval, update_plateau_schedulers)

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._validates

    @override
    def on_advance_end(self, data_fetcher: Any) -> None:
        trainer, observer = self.trainer, self.trainer.observer
        stepped, is_last = not self._should_accumulate(), self._num_ready_batches_reached()
        observer.batch_done(stepped, stepped and (self.logs_now() or trainer.should_stop))
        scheduled = self._is_validation_due(data_fetcher, is_last=is_last) or (
            is_last and self._validates_at_epoch_end()
        )
        if trainer._val_check_time_interval is not None:
            scheduled = bool(trainer.stage_setup.world.all_reduce_max(scheduled)[0])
        ends_stage = (
            (stepped and self._reaches_max_steps(self._batches_that_stepped + 1))
            or (is_last and trainer.current_epoch + 1 == trainer.max_epochs)
            or (trainer.should_stop and trainer.fit_loop._can_stop_early)
        )
        self._validates = scheduled or (ends_stage and trainer.enable_validation and not trainer.is_in_nested_run)
        if self._validates and not scheduled:
            observer.before_closing_validation()
        try:
            super().on_advance_end(data_fetcher)
        except StopIteration as error:
            raise _stopped_by_hook(trainer) from error
        if self._validates:
            observer.validation_done(stepped, scheduled)
        if self.out_of_steps and not is_last:
            self.was_cut_short = True
            observer.epoch_cut_short()

    def _is_validation_due(self, data_fetcher: Any, *, is_last: bool) -> bool:
        if not (self.paced and self.paced.interval):
            return super()._should_check_val_fx(data_fetcher)
        is_due = self.paced.is_validation_due(is_last=is_last)
        with patched(self.trainer, "val_check_batch", 1 if is_due else sys.maxsize):
            return super()._should_check_val_fx(data_fetcher)

    def _validates_at_epoch_end(self) -> bool:
        """Lightning counts up to the stated number of batches, so a shorter epoch would lose its validation."""
        trainer = self.trainer
        if not self._should_check_val_epoch() or trainer.check_val_every_n_epoch is None:
            return False
        stated, interval = trainer.num_training_batches, trainer.val_check_batch
        if self.paced and self.paced.interval and math.isfinite(stated):
            stated, interval = self.paced.begun(int(stated)), self.paced.interval
        return interval is not None and math.isfinite(stated) and stated % interval == 0

    def _make_up_for_early_end(self, data_fetcher: Any) -> None:
        """The batch that turned out to be the last was not known to be, so nothing was validated after it."""
        trainer, progress = self.trainer, self.batch_progress
        was_foreseen = self.done and not self._was_skipped()
        if not self.done and not self.most_batches and math.isfinite(data_fetcher.length or math.inf):
            notice(
                f"An epoch ended after {progress.current.ready} batches, and its loader's length is "
                f"{data_fetcher.length}. Whatever counts on that length, such as a scheduler, falls short."
            )
        scheduled = not self.done and self._validates_at_epoch_end()
        ends_stage = trainer.current_epoch + 1 == trainer.max_epochs and not was_foreseen
        is_due = scheduled or ends_stage or trainer.is_stopping_early
        if self._validates or not is_due or not trainer.enable_validation:
            return
        trainer.validating = True
        call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        self._batches_that_stepped -= 1  # A validation belongs to the step before it.
        self._validate()
        self._batches_that_stepped += 1
        trainer.observer.validation_done(stepped=True, scheduled=scheduled)

    def _validate(self) -> None:
        trainer = self.trainer
        trainer.validating, first_loop_iter = True, trainer._logger_connector._first_loop_iter
        self.val_loop.run()
        trainer.training, trainer._logger_connector._first_loop_iter = True, first_loop_iter

    def _was_skipped(self) -> bool:
        """Whether `on_train_batch_start` returned -1, which leaves its batch unfinished."""
        return self.batch_progress.current.completed < self.batch_progress.current.ready


class AutomaticOptimization(_AutomaticOptimization):
    trainer: ObservedTrainer

    @override
    def run(self, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        output = super().run(optimizer, batch_idx, kwargs)
        self.trainer.observer.batch_trained(output.get("loss"))
        return output

    @override
    def _training_step(self, kwargs: Any) -> Any:
        result = super()._training_step(kwargs)
        if result.closure_loss is None:
            return result
        weighted = self.trainer.stage_setup.weighted(result.closure_loss, kwargs.get("batch"))
        if weighted is not result.closure_loss:
            result.closure_loss = weighted
            result._clone_loss()
        self.trainer.observer.loss_computed(kwargs.get("batch"), weighted.detach(), is_before_backward=True)
        return result

    @override
    def _optimizer_step(self, batch_idx: int, train_step_and_backward_closure: Callable[[], Any]) -> None:
        trainer = self.trainer

        def checked_closure() -> Any:
            loss = train_step_and_backward_closure()
            if trainer.observer.keeps_step(loss):
                return loss
            trainer.lightning_module.zero_grad(set_to_none=True)  # An optimizer leaves such parameters alone.
            return loss if trainer.scaler is None else None  # The scaler needs to be told.

        is_checked = trainer.observer.checks_gradients
        super()._optimizer_step(batch_idx, checked_closure if is_checked else train_step_and_backward_closure)


class ManualOptimization(_ManualOptimization):
    trainer: ObservedTrainer

    @override
    def run(self, kwargs: Any) -> Any:
        output = super().run(kwargs)
        loss = output["loss"].detach() if isinstance(output.get("loss"), torch.Tensor) else None
        if loss is not None:
            self.trainer.observer.loss_computed(kwargs.get("batch"), loss, is_before_backward=False)
        self.trainer.observer.batch_trained(loss)
        return output
