"""Logs how long a step takes, how much of that is waiting for data, and the samples in a second."""

import time
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from trainrig import Step


class Timer(Callback):
    """The figures are means since the step that was logged last. Validation does not count."""

    def __init__(self) -> None:
        self._since = self._waiting = self._total = 0.0
        self._samples = self._steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._waiting += time.perf_counter() - self._since

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Otherwise the next batch's transfer waits for this step, and counts as data.
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).synchronize()
        now = time.perf_counter()
        self._total, self._since = self._total + now - self._since, now
        self._samples += _samples(batch) * trainer.world_size
        step = Step(trainer)
        if step.is_closing:
            self._steps += 1
        if step.is_logged:
            figures = {"time/data": self._waiting / self._steps, "time/step": self._total / self._steps}
            if self._samples:
                figures["time/samples_per_second"] = self._samples / self._total
            pl_module.log_dict(figures, on_step=True, on_epoch=False)
            self._waiting, self._total, self._samples, self._steps = 0.0, 0.0, 0, 0


def _samples(batch: Any) -> int:
    """0 for a batch with no tensor in it to count by."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That the size of such a batch is a guess.
        try:
            return extract_batch_size(batch)
        except MisconfigurationException:
            return 0
