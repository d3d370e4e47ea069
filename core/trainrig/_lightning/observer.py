"""The moments of a run that the Trainer reports to the engine."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader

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
