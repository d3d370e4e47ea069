"""The two sides of the engine that the Trainer calls: one that answers, and one that listens."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image

from trainrig._ranks.world import World


@dataclass(frozen=True)
class GivenCheckpoint:
    """A checkpoint that the engine has read, for Lightning to load."""

    path: Path
    contents: dict[str, Any]


class Data(Protocol):
    """The stage's feeds, taken together."""

    @property
    def has_uneven_steps(self) -> bool: ...

    @property
    def pace(self) -> Fraction:
        """How many batches a process takes for each one that it took when the run began."""

    def attach(self, clock: Any, *, has_batch_norm: bool) -> None:
        """Before the feeds are made."""

    def share(self, position: int) -> tuple[float, bool]:
        """The weight of this rank's training batch, and whether some rank's has been cut down to one sample."""

    def filled(self, position: int) -> Fraction:
        """What the ranks' training batches hold together, as a part of what full ones would."""

    def end_epoch(self) -> None:
        """The epoch has no more batches, and `on_train_epoch_end` is still to come."""


class Turns(Protocol):
    def batch(self, position: int) -> AbstractContextManager[None]: ...


class Setup(Protocol):
    """Gives the Trainer a stage's objects. It is the same in training, a trial and an evaluation."""

    @property
    def world(self) -> World: ...

    @property
    def data(self) -> Data: ...

    @property
    def turns(self) -> Turns | None:
        """In a fit under a strategy that `TakesTurns`."""

    def data_prepared(self) -> None:
        """Before the `setup` hooks."""

    def model_ready(self) -> None:
        """The model has all its layers, and is not yet on its device."""

    def optimizers_ready(self) -> None:
        """After `on_fit_start`, and before any saved state is loaded into them."""

    def requesting_loaders(self, epoch: int) -> AbstractContextManager[object]:
        """Around the user's `*_dataloader()` hook, and `feeds`."""

    def feeds(self, split: str, loaders: Sequence[Any]) -> list[Any]:
        """What the loops iterate in place of the loaders. Each has the loader to show to users as `user_loader`."""

    def before_training(self) -> None:
        """The training data are set up, and `on_train_start` comes next."""

    def begin_epoch(self) -> None:
        """The epoch has its loaders, and `on_train_epoch_start` comes next."""

    def seek(self, position: int, cycles: bool) -> None:
        """The epoch's loaders are about to be read, from this batch on."""

    def weighted(self, loss: torch.Tensor, batch: Any) -> torch.Tensor:
        """The batch's loss, by its share of the step. The backward pass comes next."""

    def evaluating(self) -> AbstractContextManager[object]: ...

    def before_evaluation_batches(self) -> None:
        """After the hooks at the start of a validation or a test."""

    def evaluation_batches_done(self) -> None:
        """Before the hooks at the end of a validation, a test or a prediction."""

    def metric_name(self, name: str, loader_index: int) -> str | None:
        """The name for a metric of one among several loaders, or None for Lightning's own."""


class Observer:
    """The moments of a Trainer's run, in their order. This one ignores them all, as befits a tuner's probe."""

    takes_metrics = False
    """Whether `log` gets what `self.log` has gathered. Otherwise Lightning hands it to the loggers."""
    checks_gradients = False
    """Whether `keeps_step` is asked."""

    def model_ready(self) -> None:
        """It has its weights, but for those of a checkpoint that Lightning is about to restore."""

    def optimizers_ready(self) -> None:
        """They exist, and no saved state has been loaded into them."""

    def before_training(self) -> None:
        """Before `on_train_start`."""

    def start_hooks_done(self) -> None:
        """After `on_train_start`."""

    def before_epoch(self) -> None:
        """Before `on_train_epoch_start`."""

    def before_batches(self) -> None:
        """After `on_train_epoch_start`, or where a resume enters an epoch."""

    def loss_computed(self, batch: Any, loss: torch.Tensor, *, is_before_backward: bool) -> None:
        """After `training_step`, which with manual optimization has also taken the step."""

    def keeps_step(self, loss: torch.Tensor | None) -> bool:
        """After the last backward pass of an accumulation window. False drops its gradients."""
        return True

    def batch_trained(self, loss: torch.Tensor | None) -> None:
        """After the optimizer, and before Lightning's own schedulers."""

    def batch_done(self, stepped: bool, logs: bool) -> None:
        """After the batch's hooks. `stepped` says that it closed an accumulation window."""

    def before_closing_validation(self) -> None:
        """One that runs only because the stage ends."""

    def validating(self) -> AbstractContextManager[object]:
        return nullcontext()

    def validation_done(self, stepped: bool, scheduled: bool) -> None:
        """`scheduled` is false for a validation that ran only because the stage ends."""

    def epoch_cut_short(self) -> None:
        """A clean boundary at which `max_steps` ends the epoch early."""

    def batches_done(self) -> None:
        """The epoch has no more batches, and `on_train_epoch_end` is still to come."""

    def before_training_end(self) -> None:
        """Before `on_train_end`."""

    def batch_evaluated(self) -> None:
        """After the hooks of each batch of a validation, a test or a prediction."""

    def before_prediction(self, loader_index: int, batch: Any) -> None:
        """The batch is as its loader gave it: no precision has rounded it, and no hook has changed it."""

    def batch_predicted(self, loader_index: int, batch: Any, output: Any) -> None:
        """After `on_predict_batch_end`."""

    def predictions_done(self, predict: Callable[[int, Any], Any]) -> None:
        """Before `on_predict_epoch_end`. `predict(loader_index, batch)` runs one more batch, unseen by callbacks."""

    def log(self, metrics: Mapping[str, Any]) -> None:
        """What `self.log` would have sent to the loggers."""

    def log_image(self, name: str, image: Image.Image) -> None:
        """From `trainrig.log_image`."""
