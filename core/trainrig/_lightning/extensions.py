"""Puts a stage's own loops and connectors into its Trainer."""

from trainrig._lightning.connectors import CheckpointConnector, SignalConnector
from trainrig._lightning.data import DataConnector
from trainrig._lightning.evaluation_loops import EvaluationLoop, PredictionLoop
from trainrig._lightning.loops import AutomaticOptimization, EpochLoop, FitLoop, ManualOptimization
from trainrig._lightning.results import EvaluationResults, LoggerConnector
from trainrig._lightning.speed import speed_up
from trainrig._lightning.trainer import ObservedTrainer


def extend(trainer: ObservedTrainer) -> None:
    epochs = trainer.fit_loop.epoch_loop
    evaluations = (epochs.val_loop, trainer.validate_loop, trainer.test_loop)
    # The parts are configured already, so they change class instead of being built again.
    for part, extended in (
        (trainer.fit_loop, FitLoop),
        (epochs, EpochLoop),
        (epochs.automatic_optimization, AutomaticOptimization),
        (epochs.manual_optimization, ManualOptimization),
        (trainer.predict_loop, PredictionLoop),
        (trainer._logger_connector, LoggerConnector),
        (trainer._checkpoint_connector, CheckpointConnector),
        (trainer._data_connector, DataConnector),
        (trainer._signal_connector, SignalConnector),
        *((loop, EvaluationLoop) for loop in evaluations),
    ):
        part.__class__ = extended
    for loop in evaluations:
        loop._results = EvaluationResults(trainer.stage_setup)
    speed_up(trainer)
