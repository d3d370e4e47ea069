"""Lightning's handling of checkpoints, loaders and signals, with the engine's part in each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities import CombinedLoader

if TYPE_CHECKING:
    from trainrig._lightning.trainer import ObservedTrainer


class CheckpointConnector(_CheckpointConnector):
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

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self.trainer.observer.model_ready()
        super()._restore_modules_and_callbacks(checkpoint_path, weights_only)

    def restore_training_state(self) -> None:
        if self.trainer.training:
            self.trainer.observer.optimizers_ready()
        super().restore_training_state()


class DataConnector(_DataConnector):
    trainer: ObservedTrainer

    def prepare_data(self) -> None:
        super().prepare_data()
        self.trainer.observer.data_prepared()


class LoaderSource(_DataLoaderSource):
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


class SignalConnector(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Lightning's handlers save nothing, broadcast from within a handler, and requeue SLURM jobs."""


def _containers_copied(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    copied = value.copy()
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        copied[key] = _containers_copied(item)
    if hasattr(value, "_metadata"):
        copied._metadata = value._metadata  # type: ignore[union-attr]
    return copied
