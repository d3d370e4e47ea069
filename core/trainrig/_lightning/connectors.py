"""Lightning's handling of checkpoints and signals, with the engine's part in each."""

from typing import Any

from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from typing_extensions import override

from trainrig._lightning.observer import GivenCheckpoint
from trainrig._lightning.schedulers import only_lightnings_schedulers
from trainrig._lightning.trainer import ObservedTrainer


class CheckpointConnector(_CheckpointConnector):
    trainer: ObservedTrainer
    given: GivenCheckpoint | None = None
    """That of an evaluation."""

    @override
    def _select_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.trainer.is_running:  # Lightning would look for a file of SLURM's or of an OnExceptionCheckpoint.
            return None
        return super()._select_ckpt_path(state_fn, ckpt_path, *args, **kwargs)

    @override
    def _get_loops_state_dict(self) -> dict[str, Any]:
        # The other loops never run in a Trainer that fits, and their zeros would be a third of what is pickled.
        idle: dict[str, Any] = {name: {} for name in ("validate_loop", "test_loop", "predict_loop")}
        return {"fit_loop": self.trainer.fit_loop.state_dict()} | idle

    @override
    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        if self.trainer.is_in_nested_run:
            return super()._restore_modules_and_callbacks(checkpoint_path, weights_only)
        self.trainer.stage_setup.model_ready()
        self.trainer.observer.model_ready()
        if self.given is None:
            return
        self._ckpt_path, checkpoint = str(self.given.path), self.given.contents
        if "pytorch-lightning_version" not in checkpoint:  # Bare weights, which `model_ready` has loaded.
            return
        self._loaded_checkpoint = _pl_migrate_checkpoint(checkpoint, self._ckpt_path)
        self.restore_datamodule()
        self.restore_callbacks()

    @override
    def restore_training_state(self) -> None:
        trainer = self.trainer
        if trainer.is_in_nested_run:
            super().restore_training_state()
        elif trainer.training:
            trainer.stage_setup.optimizers_ready()
            trainer.observer.optimizers_ready()
            super().restore_training_state()

    @override
    def restore(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        """A tuner undoes its probe with this, possibly while the run's own checkpoint is half restored."""
        before = self._ckpt_path, self._loaded_checkpoint
        with self.trainer.nested_run():
            super().restore(checkpoint_path, weights_only=False)  # It has written the file itself, a moment ago.
        self._ckpt_path, self._loaded_checkpoint = before

    @override
    def restore_lr_schedulers(self) -> None:
        with only_lightnings_schedulers(self.trainer):
            super().restore_lr_schedulers()


class SignalConnector(_SignalConnector):
    @override
    def register_signal_handlers(self) -> None:
        """Lightning's handlers save nothing, broadcast from within a handler, and requeue SLURM jobs."""
