"""Validates less often when epochs are short, and shortens every patience to match."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrig import ConfigError, notice


class AdaptiveValidation(Callback):
    def __init__(self, min_steps: int, max_interval: int) -> None:
        self._min_steps, self._max_interval = min_steps, max_interval

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning's EarlyStopping decides in its `setup` to look at each epoch's end, unless validation is rarer."""
        every, trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch, self._max_interval
        for callback in _stoppers(trainer):
            EarlyStopping.setup(callback, trainer, pl_module, stage)
        trainer.check_val_every_n_epoch = every

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.check_val_every_n_epoch != 1 or getattr(trainer, "val_check_interval", None) != 1.0:
            raise ConfigError(
                "adaptive_validation sets how often to validate. "
                "Remove it, or trainer.check_val_every_n_epoch and trainer.val_check_interval."
            )
        if math.isinf(trainer.num_training_batches):
            raise ConfigError("adaptive_validation needs training data with a length. Remove it.")
        steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        interval = min(math.ceil(self._min_steps / steps), self._max_interval)
        if interval == 1 or not trainer.enable_validation:
            return
        trainer.check_val_every_n_epoch = interval
        notice(f"An epoch has only {steps} step(s), so validation runs every {interval} epochs.")
        for callback in _stoppers(trainer):
            _shorten(callback, interval)
        for config in trainer.lr_scheduler_configs:
            is_plateau = isinstance(config.scheduler, ReduceLROnPlateau) and config.interval == "epoch"
            if is_plateau and not (config.monitor or "").startswith("train"):
                _shorten(config.scheduler, interval)
                config.frequency *= interval  # Lightning would step it with stale values in between.


def _stoppers(trainer: Trainer) -> list[EarlyStopping]:
    """The EarlyStopping callbacks that monitor a validation metric."""
    callbacks = vars(trainer)["callbacks"]
    return [each for each in callbacks if isinstance(each, EarlyStopping) and not each.monitor.startswith("train")]


def _shorten(waiter: Any, interval: int) -> None:
    waiter.patience = math.ceil(waiter.patience / interval)
