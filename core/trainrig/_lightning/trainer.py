"""The Trainer with our loops and connectors in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage

from trainrig._lightning.connectors import CheckpointConnector, DataConnector, LoaderSource, SignalConnector
from trainrig._lightning.loops import (
    AutomaticOptimization,
    EpochLoop,
    EvaluationLoop,
    FitLoop,
    ManualOptimization,
)
from trainrig._lightning.observer import Observer
from trainrig._lightning.results import EvaluationResults, LoggerConnector, describe, result_for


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
            (self.fit_loop, FitLoop),
            (epochs, EpochLoop),
            (epochs.automatic_optimization, AutomaticOptimization),
            (epochs.manual_optimization, ManualOptimization),
            (self._logger_connector, LoggerConnector),
            (self._checkpoint_connector, CheckpointConnector),
            (self._data_connector, DataConnector),
            (self._signal_connector, SignalConnector),
            *((loop, EvaluationLoop) for loop in evaluations),
        ):
            part.__class__ = extended
        for loop in evaluations:
            loop._results = EvaluationResults(observer)
        loops: tuple[Any, ...] = (self.fit_loop, *evaluations, self.predict_loop)
        for each in loops:
            each._data_source = LoaderSource(each._data_source.name, self)

    @property
    def training(self) -> bool:
        return self.state.stage is RunningStage.TRAINING  # Asked many times a step; `==` compares text.

    @training.setter
    def training(self, value: bool) -> None:
        if value or self.training:
            self.state.stage = RunningStage.TRAINING if value else None

    @property
    def epoch_loop(self) -> EpochLoop:
        return cast(EpochLoop, self.fit_loop.epoch_loop)

    @property
    def steps(self) -> int:
        """Accumulation windows completed, however many optimizers stepped in each."""
        return self.epoch_loop._batches_that_stepped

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
        self.epoch_loop.resume_position = position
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
        return describe(self.epoch_loop._results)

    def restore_running_sums(self, sums: Mapping[str, Any]) -> None:
        self.epoch_loop._results.clear()
        for key, described in sums.items():
            result = result_for(self.epoch_loop._results, key, described, self)
            for name in ("value", "cumulated_batch_size"):
                if name in described:
                    setattr(result, name, described[name].to(self.strategy.root_device))


@contextmanager
def keyboard_interrupt_kept() -> Iterator[None]:
    """Lightning turns Ctrl-C into `sys.exit(1)`."""
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
