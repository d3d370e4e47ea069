"""Every use of a private Lightning name. tests/core/test_lightning_internals.py guards each one.

The Trainer's own loops do the training. The subclasses here tell an `Observer` about the moments that
callbacks cannot see: the clean boundaries between steps and epochs, where a run can be saved and taken up
again without Lightning's restart logic, and the end of an evaluation, where the ranks pool their results.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from lightning.pytorch.loops.optimization.manual import _ManualOptimization
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device

from trainrig._hardware.world import World


class Observer:
    """The moments of a Trainer's run, in their order."""

    world = World()

    def data_prepared(self) -> None:
        """Before the `setup` hooks."""

    def model_ready(self) -> None:
        """The model has all its layers, and is not yet on its device."""

    def optimizers_ready(self) -> None:
        """They exist, and no saved state has been loaded into them."""

    def loaders(self, split: str, request: Callable[[], CombinedLoader], epoch: int) -> CombinedLoader:
        return request()

    def before_training(self) -> None:
        """The training data are set up, and `on_train_start` comes next."""

    def training_started(self) -> None:
        """After `on_train_start`."""

    def before_epoch(self) -> None:
        """Before `on_train_epoch_start`."""

    def before_batches(self, position: int, cycles: bool) -> None:
        """The epoch's loaders are about to be read, from this batch on."""

    def loss_weight(self, position: int) -> float:
        return 1.0

    def batch_trained(self, loss: torch.Tensor | None) -> None:
        """After the optimizer, and before Lightning's own schedulers."""

    def batch_done(self, stepped: bool, logs: bool) -> None:
        """After the batch's hooks. `stepped` says that it closed an accumulation window."""

    def evaluating(self) -> AbstractContextManager[object]:
        return nullcontext()

    def evaluation_batches_done(self) -> None:
        """Before the hooks at the end of an evaluation."""

    def metric_name(self, name: str, loader_index: int) -> str | None:
        """The name for a metric of one among several loaders, or None for Lightning's own."""
        return None

    def validation_done(self, stepped: bool, scheduled: bool) -> None:
        """`scheduled` is false for a validation that ran only because the stage ends."""

    def step_done(self) -> None:
        """A clean boundary within an epoch."""

    def epoch_cut_short(self) -> None:
        """A clean boundary at which `max_steps` ends the epoch early."""

    def epoch_done(self, whole: bool) -> None:
        """A clean boundary between epochs."""

    def training_done(self) -> None:
        """After `on_train_end`."""

    def log(self, metrics: Mapping[str, Any]) -> None:
        """What `self.log` would have sent to the loggers."""


class ObservedTrainer(Trainer):
    # The Trainer's connectors set these.
    callbacks: list[Callback]
    profiler: Profiler
    log_every_n_steps: int
    reload_dataloaders_every_n_epochs: int
    _val_check_time_interval: float | None

    def __init__(self, observer: Observer, **arguments: Any) -> None:
        self.observer = observer
        super().__init__(**arguments)
        epochs = self.fit_loop.epoch_loop
        evaluations = (epochs.val_loop, self.validate_loop, self.test_loop)
        # The parts are configured already, so they change class instead of being built again.
        for part, extended in (
            (self.fit_loop, _Fit),
            (epochs, _Epoch),
            (epochs.automatic_optimization, _Automatic),
            (epochs.manual_optimization, _Manual),
            (self._logger_connector, _Logging),
            (self._checkpoint_connector, _Checkpoints),
            (self._data_connector, _Data),
            (self._signal_connector, _NoSignals),
            *((loop, _Evaluation) for loop in evaluations),
        ):
            part.__class__ = extended
        for loop in evaluations:
            loop._results = _EvaluationResults(observer)
        loops: tuple[Any, ...] = (self.fit_loop, *evaluations, self.predict_loop)
        for each in loops:
            each._data_source = _Source(each._data_source.name, self)

    @property
    def training(self) -> bool:
        return self.state.stage is RunningStage.TRAINING  # Asked many times a step; `==` compares text.

    @training.setter
    def training(self, value: bool) -> None:
        if value or self.training:
            self.state.stage = RunningStage.TRAINING if value else None

    @property
    def _epochs(self) -> "_Epoch":
        loop: Any = self.fit_loop.epoch_loop
        return loop  # type: ignore[no-any-return]

    @property
    def steps(self) -> int:
        """Accumulation windows completed, however many optimizers stepped in each."""
        return self._epochs._batches_that_stepped

    @property
    def position(self) -> int:
        """Batches of this epoch that have been trained on."""
        fetcher: Any = self.fit_loop._data_fetcher
        return int(fetcher.fetched - len(getattr(fetcher, "batches", ())))

    @property
    def is_over(self) -> bool:
        return self.fit_loop.done

    def checkpoint(self) -> dict[str, Any]:
        return self._checkpoint_connector.dump_checkpoint(weights_only=False)

    def loop_state(self) -> dict[str, Any]:
        return self._checkpoint_connector._get_loops_state_dict()

    def reenter_epoch(self, position: int) -> None:
        """Take up an epoch at a batch. Its start hooks run again, for whatever they set that is not saved."""
        call._call_callback_hooks(self, "on_train_epoch_start")
        call._call_lightning_module_hook(self, "on_train_epoch_start")
        self._epochs.resume_position = position
        self._logger_connector._first_loop_iter = False  # Otherwise the next `self.log` clears the sums.

    def restore_again(self) -> None:
        """Load the checkpoint once more, over whatever the start hooks did to the state in it."""
        connector: Any = self._checkpoint_connector
        connector._loaded_checkpoint, connector.kept = connector.kept, {}
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = {}

    def running_sums(self) -> dict[str, Any]:
        """What `self.log(on_epoch=True)` has gathered so far in this epoch."""
        return _describe(self._epochs._results)

    def restore_running_sums(self, sums: Mapping[str, Any]) -> None:
        self._epochs._results.clear()
        for key, described in sums.items():
            result = _result_for(self._epochs._results, key, described, self)
            for name in ("value", "cumulated_batch_size"):
                if name in described:
                    setattr(result, name, described[name].to(self.strategy.root_device))


def step_in_progress(trainer: Trainer) -> int:
    """The stage's step that a batch, or the validation or epoch end after it, belongs to. The first is 1."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return trainer.fit_loop.epoch_loop._batches_that_stepped + int(epochs.processed < epochs.ready)


def closes_step(trainer: Trainer) -> bool:
    """Whether the batch in progress is the last of its accumulation window."""
    return not trainer.fit_loop._should_accumulate()


def is_logged_step(trainer: Trainer) -> bool:
    return closes_step(trainer) and trainer._logger_connector.should_update_logs


class LeanModule(LightningModule):
    """For a module of our own, which is known to have no batch-transfer hooks."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Set twice for each hook, and nn.Module's way of doing it is slow.
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if self.trainer.datamodule is None:
            return batch
        return super()._on_before_batch_transfer(batch, dataloader_idx)

    def _apply_batch_transfer_handler(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        if self.trainer.datamodule is not None:
            return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)
        device = device or self.device
        if type(batch) is list and all(
            type(each) is torch.Tensor and each.device == device for each in batch
        ):
            return batch
        return move_data_to_device(batch, device)


def _containers_copied(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    copied = value.copy()
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        copied[key] = _containers_copied(item)
    if hasattr(value, "_metadata"):
        copied._metadata = value._metadata  # type: ignore[union-attr]
    return copied


class _Fit(_FitLoop):
    trainer: ObservedTrainer
    epoch_loop: "_Epoch"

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
        out_of_epochs = self.max_epochs not in (None, -1) and self.trainer.current_epoch >= (
            self.max_epochs or 0
        )
        return (
            self.epoch_loop.out_of_steps
            or out_of_epochs
            or (self.trainer.should_stop and self._can_stop_early)
        )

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


class _Epoch(_TrainingEpochLoop):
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
        return (
            bool(every and step % every == 0) or step == self.max_steps or self._num_ready_batches_reached()
        )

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


class _Automatic(_AutomaticOptimization):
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


class _Manual(_ManualOptimization):
    trainer: ObservedTrainer

    def run(self, kwargs: Any) -> Any:
        output = super().run(kwargs)
        loss = output.get("loss")
        self.trainer.observer.batch_trained(loss.detach() if isinstance(loss, torch.Tensor) else None)
        return output


class _Evaluation(_EvaluationLoop):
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
                self._results.dataloader_idx = (
                    index if self._is_sequential and self.num_dataloaders > 1 else None
                )
                self._logged_outputs.append(self.trainer._logger_connector.update_eval_epoch_metrics())
        return super().on_run_end()


class _EvaluationResults(_ResultCollection):
    def __init__(self, observer: Observer) -> None:
        super().__init__(training=False)
        self._observer = observer

    def log(self, *args: Any, **kwargs: Any) -> None:
        super().log(*args, **kwargs | {"sync_dist": False})  # Pooled at the end, asked for or not.

    def _forked_name(self, result_metric: _ResultMetric, on_step: bool) -> tuple[str, str]:
        meta = result_metric.meta
        if meta.add_dataloader_idx and meta.dataloader_idx is not None:
            name = self._observer.metric_name(meta.name, meta.dataloader_idx)
            if name is not None:
                return name, name + meta.forked_name(on_step).removeprefix(meta.name)
        return super()._forked_name(result_metric, on_step)


class _Logging(_LoggerConnector):
    trainer: ObservedTrainer
    _pooled: frozenset[str] = frozenset()

    @property
    def should_update_logs(self) -> bool:
        if self.trainer.training:
            return self.trainer._epochs.logs_now() or self.trainer.should_stop
        return super().should_update_logs

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if metrics:
            self._logged_metrics.update(metrics)
            self.trainer.observer.log(metrics)

    def on_batch_end(self) -> None:
        if results := self.trainer._results:
            super().on_batch_end()
        elif results is not None:
            results.batch = None

    def update_train_step_metrics(self) -> None:
        if self.trainer._epochs._results:
            super().update_train_step_metrics()

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self._pool()

    def on_epoch_end(self) -> None:
        self._pool()
        super().on_epoch_end()
        self._pooled = frozenset()

    def _pool(self) -> None:
        """Give every rank the same epoch values: each logged sample counts once, whichever rank had it."""
        trainer, results = self.trainer, self.trainer._results
        if trainer.observer.world.size == 1 or results is None:
            return
        latest = {name: value.cpu() for name, value in self._callback_metrics.items()}
        own = {key: each for key, each in _describe(results).items() if key not in self._pooled}
        ranks = trainer.observer.world.gather((own, latest))
        device = trainer.strategy.root_device
        self._callback_metrics.update({name: value.to(device) for name, value in ranks[0][1].items()})
        keys = sorted({key for described, _ in ranks for key in described})
        for key in keys:
            parts = [described[key] for described, _ in ranks if key in described]
            result = _result_for(results, key, parts[0], trainer)
            if result.is_tensor:
                result._computed = _reduced(parts).to(device)
            else:  # A torchmetrics Metric syncs by itself, so every rank computes them in this order.
                result._computed = result.value.compute()
        self._pooled |= set(keys)


def _describe(results: _ResultCollection) -> dict[str, Any]:
    described = {}
    for key, result in results.items():
        meta = result.meta
        if meta.on_epoch and not result.has_reset and meta.sync.group is None:
            settings = {
                field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"
            }
            described[key] = {
                "meta": settings | {"reduce_fx": meta.reduce_fx.__name__},
                "sync": (meta.sync.should, meta.sync.rank_zero_only),
            }
            for name in ("value", "cumulated_batch_size") if result.is_tensor else ():
                if hasattr(result, name):
                    described[key][name] = getattr(result, name).detach().cpu()
    return described


def _result_for(results: _ResultCollection, key: str, described: Mapping[str, Any], trainer: Trainer) -> Any:
    if key not in results:
        meta = _Metadata(**described["meta"])
        should, rank_zero_only = described["sync"]
        meta.sync = _Sync(fn=trainer.strategy.reduce, _should=should, rank_zero_only=rank_zero_only)
        results[key] = _ResultMetric(meta, is_tensor="value" in described).to(trainer.strategy.root_device)
    result = results[key]
    if not result.is_tensor and not hasattr(result, "value"):
        result.value = trainer.lightning_module.get_submodule(result.meta.metric_attribute)
    result.has_reset, result._update_count = False, 1
    return result


def _reduced(parts: list[dict[str, Any]]) -> torch.Tensor:
    values, reduction = torch.stack([part["value"] for part in parts]), parts[0]["meta"]["reduce_fx"]
    if reduction == "mean":
        samples = sum(int(part["cumulated_batch_size"]) for part in parts)
        return (values.double().sum() / samples).to(values.dtype)
    reduced: torch.Tensor = getattr(torch, reduction)(values)
    return reduced


class _Checkpoints(_CheckpointConnector):
    trainer: ObservedTrainer
    kept: dict[str, Any]

    @property
    def _hpc_resume_path(self) -> None:
        return None  # Under SLURM, Lightning would load any hpc_ckpt_* file it finds.

    def _get_loops_state_dict(self) -> dict[str, Any]:
        # The other loops never run in a Trainer that fits, and their zeros would be a third of what is pickled.
        idle: dict[str, Any] = {name: {} for name in ("validate_loop", "test_loop", "predict_loop")}
        return {"fit_loop": self.trainer.fit_loop.state_dict()} | idle

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        super().resume_start(checkpoint_path, weights_only)
        self.kept = _containers_copied(self._loaded_checkpoint)  # Hooks may take things out of the original.

    def _restore_modules_and_callbacks(
        self, checkpoint_path: Any = None, weights_only: bool | None = None
    ) -> None:
        self.trainer.observer.model_ready()
        super()._restore_modules_and_callbacks(checkpoint_path, weights_only)

    def restore_training_state(self) -> None:
        if self.trainer.training:
            self.trainer.observer.optimizers_ready()
        super().restore_training_state()


class _Data(_DataConnector):
    trainer: ObservedTrainer

    def prepare_data(self) -> None:
        super().prepare_data()
        self.trainer.observer.data_prepared()


class _Source(_DataLoaderSource):
    def __init__(self, name: str, trainer: ObservedTrainer) -> None:
        super().__init__(None, name)
        self._trainer = trainer

    def dataloader(self) -> Any:
        split = self.name.removesuffix("_dataloader")
        every = self._trainer.reload_dataloaders_every_n_epochs

        def request() -> CombinedLoader:
            loaders = _DataLoaderSource.dataloader(self)
            if isinstance(loaders, CombinedLoader):  # The user may keep theirs, so it is not changed.
                return CombinedLoader(loaders.iterables, loaders._mode)
            return CombinedLoader(loaders, "max_size_cycle" if split == "train" else "sequential")

        epoch = self._trainer.current_epoch // every * every if every else 0
        return self._trainer.observer.loaders(split, request, epoch)


class _NoSignals(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Lightning's handlers save nothing, broadcast from within a handler, and requeue SLURM jobs."""


@contextmanager
def keyboard_interrupt_kept() -> Iterator[None]:
    """Lightning turns Ctrl-C into `sys.exit(1)`."""
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
