"""Where a step stands, for our own callbacks; and a module that skips idle hooks."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device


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
        if vars(self.trainer)["datamodule"] is None:
            return batch
        return super()._on_before_batch_transfer(batch, dataloader_idx)

    def _apply_batch_transfer_handler(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        if vars(self.trainer)["datamodule"] is not None:
            return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)
        device = device or self.device
        if type(batch) is list and all(type(each) is torch.Tensor and each.device == device for each in batch):
            return batch
        return move_data_to_device(batch, device)
