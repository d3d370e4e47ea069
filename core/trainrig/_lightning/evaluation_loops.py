"""Lightning's loops for validating, testing and predicting, on shares of the data that may differ in length."""

from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BasePredictionWriter, ProgressBar
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.prediction_loop import _PredictionLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from trainrig._lightning.data import batch_limits, feeding
from trainrig._lightning.trainer import ObservedTrainer


class EvaluationLoop(_EvaluationLoop):
    """Runs with no collective until the last batch is done."""

    trainer: ObservedTrainer

    @property
    @override
    def skip(self) -> bool:
        return not self.trainer.stage_setup.world.all_reduce_max(not super().skip)[0]

    @override
    def run(self) -> Any:
        with self.trainer.observer.validating(), self.trainer.stage_setup.evaluating():
            return super().run()

    @override
    def setup_data(self) -> None:
        with feeding(self):
            super().setup_data()

    @override
    def reset(self) -> None:
        _hold_feeds(self._combined_loader)
        super().reset()

    @override
    def on_run_start(self) -> None:
        super().on_run_start()
        trainer = self.trainer
        trainer.stage_setup.before_evaluation_batches()
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        self._max_batches = _begin_feeds(self._combined_loader, self._stage, limit)
        _start_reading(self._data_fetcher, self.max_batches)

    @override
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        self.trainer.observer.batch_evaluated()

    @override
    def _store_dataloader_outputs(self) -> None:
        if self.trainer.stage_setup.world.size == 1:
            super()._store_dataloader_outputs()

    @override
    def on_run_end(self) -> Any:
        self.trainer.stage_setup.evaluation_batches_done()
        if self.trainer.stage_setup.world.size > 1:
            self.trainer._logger_connector.epoch_end_reached()
            for index in range(self.num_dataloaders):
                self._results.dataloader_idx = index if self._is_sequential and self.num_dataloaders > 1 else None
                self._logged_outputs.append(self.trainer._logger_connector.update_eval_epoch_metrics())
        return super().on_run_end()


class PredictionLoop(_PredictionLoop):
    trainer: ObservedTrainer
    _is_running = _is_read_at_end = False

    @property
    @override
    def skip(self) -> bool:
        return not self.trainer.stage_setup.world.all_reduce_max(not super().skip)[0]

    @override
    def run(self) -> Any:
        if self._is_running:  # A BatchSizeFinder's probe.
            with self.trainer.nested_run():
                return super().run()
        self._is_running = True
        try:
            return super().run()
        finally:
            self._is_running = False

    @override
    def setup_data(self) -> None:
        with feeding(self):
            super().setup_data()

    @override
    def reset(self) -> None:
        _hold_feeds(self._combined_loader)
        super().reset()

    @override
    def on_run_start(self) -> None:
        super().on_run_start()
        limit = self.trainer.limit_predict_batches
        self.max_batches = _begin_feeds(self._combined_loader, RunningStage.PREDICTING, limit)
        _start_reading(self._data_fetcher, self.max_batches)
        holders: list[LightningModule | Callback] = [self.trainer.lightning_module, *self.trainer.callbacks]
        self._is_read_at_end = any(map(_may_read_predictions, holders))

    @override
    def _get_batch_indices(self, dataloader: Any) -> Any:
        return dataloader.batch_indices or super()._get_batch_indices(dataloader)

    @override
    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        self.trainer.observer.before_prediction(dataloader_idx, batch)
        super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        self.trainer.observer.batch_evaluated()
        if self._return_predictions:
            kept = self._predictions[dataloader_idx]
            self.trainer.observer.batch_predicted(dataloader_idx, batch, kept[-1])
            if not self._is_read_at_end:
                kept.clear()

    @override
    def on_run_end(self) -> Any:
        self.trainer.stage_setup.evaluation_batches_done()
        self.trainer.observer.predictions_done(self._predict_unseen)
        return super().on_run_end()

    def _predict_unseen(self, loader_index: int, batch: Any) -> Any:
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader_index)
        keywords = self._build_kwargs(batch, 0, loader_index if self.num_dataloaders > 1 else None)
        arguments = self._build_step_args_from_hook_kwargs(keywords, "predict_step")
        return move_data_to_device(call._call_strategy_hook(trainer, "predict_step", *arguments), "cpu")


def _may_read_predictions(holder: LightningModule | Callback) -> bool:
    """From `trainer.predict_loop.predictions`, which must then have them all."""
    if isinstance(holder, BasePredictionWriter):
        is_stock = type(holder).on_predict_epoch_end is BasePredictionWriter.on_predict_epoch_end
        if is_stock and not is_overridden("on_predict_end", holder):
            return holder.interval.on_epoch
    return not isinstance(holder, ProgressBar) and any(
        is_overridden(hook, holder) for hook in ("on_predict_epoch_end", "on_predict_end")
    )


def _hold_feeds(combined: CombinedLoader | None) -> None:
    """Lightning reads ahead before the start hooks, and only on the ranks that have a share."""
    assert combined is not None
    for feed in combined.flattened:
        feed.is_ready = False


def _begin_feeds(combined: CombinedLoader | None, stage: RunningStage, limit: int | float) -> list[int | float]:
    """Returns the number of batches to take from each."""
    assert combined is not None
    for feed in combined.flattened:
        feed.begin_evaluation()
    return batch_limits(combined, stage, limit)


def _start_reading(fetcher: Any, limits: list[int | float]) -> None:
    fetcher.combined_loader.limits = limits
    iter(fetcher)
