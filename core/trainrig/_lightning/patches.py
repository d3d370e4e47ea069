"""Attributes that are put on users' objects for the length of a stage."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelPruning, WeightAveraging
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision, Precision
from torch.optim import Optimizer

_ABSENT = object()


@contextmanager
def patched(thing: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on one instance, past any `__setattr__`."""
    before = vars(thing).get(name, _ABSENT)
    vars(thing)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            vars(thing).pop(name, None)
        else:
            vars(thing)[name] = before


def with_optimizer(module: LightningModule, build: Callable[[], Optimizer]) -> AbstractContextManager[None]:
    return patched(module, "configure_optimizers", build)


def without_callbacks(module: LightningModule) -> AbstractContextManager[None]:
    return patched(module, "configure_callbacks", list)


def with_empty_shares(module: LightningModule) -> AbstractContextManager[None]:
    """Evaluation is not padded, so a rank may get no batch."""
    return patched(module, "allow_zero_length_dataloader_with_multiple_devices", True)


@contextmanager
def held_open(
    logger: Logger, log_metrics: Callable[..., None], log_hyperparams: Callable[..., None], save: Callable[[], None]
) -> Iterator[None]:
    """Route a logger's direct calls, and keep Lightning from ending it with each stage."""
    with (
        patched(logger, "log_metrics", log_metrics),
        patched(logger, "log_hyperparams", log_hyperparams),
        patched(logger, "save", save),
        patched(logger, "finalize", lambda status: None),
    ):
        yield


def lottery_ticket(callback: Callback) -> object:
    """ModelPruning's copy of the first weights, which it does not save. On a CPU, the model comes to share it."""
    return callback._original_layers if isinstance(callback, ModelPruning) else None


def convert_lottery_ticket(callback: Callback, precision: Precision) -> None:
    """The copy is taken before the model gets its dtype, and Lightning would hand it back with the old one."""
    if isinstance(callback, ModelPruning) and isinstance(precision, DoublePrecision | HalfPrecision):
        for layer in (callback._original_layers or {}).values():
            precision.convert_module(layer["data"])


def swaps_weights(callback: Callback) -> bool:
    """Whether it has the model validated and saved with other weights. Any callback can say so by that attribute."""
    return getattr(callback, "swaps_weights", isinstance(callback, WeightAveraging))


def saves_pruned_weights(callback: Callback) -> bool:
    """It then takes a checkpoint's weights from the model anew, whatever an earlier callback has put there."""
    return isinstance(callback, ModelPruning) and callback._make_pruning_permanent
