"""Logs the memory that this process holds on its device."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from trainrig import RunInfo, Step

_MIB = 2**20


class DeviceMemory(Callback):
    def __init__(self, run: RunInfo) -> None:
        self._device = run.device

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if Step(trainer).is_logged:
            index = pl_module.device.index or 0
            figures = {
                "memory/in_use_mib": self._device.memory_in_use(index) / _MIB,
                "memory/peak_mib": self._device.peak_memory(index) / _MIB,
            }
            pl_module.log_dict(figures, on_step=True, on_epoch=False)
