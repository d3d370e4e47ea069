"""Keeps a run's effects on the process within the run, and Lightning quiet about the engine's own choices."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from trainrig._data.randomness import undisturbed
from trainrig._hardware.resolve import Hardware
from trainrig._imports import project
from trainrig._plan.plan import Plan
from trainrig._terminal import notices_once

_CHATTY_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.accelerators.cuda",
    "lightning_utilities.core.rank_zero",
)
_ABOUT_OUR_CHOICES = (
    r"The number of training batches .* is smaller than the logging interval",
    r"You defined a `validation_step` but have no `val_dataloader`",
    r"(GPU|TPU|HPU) available but not used",
    r"It is recommended to use `self\.log\(.*sync_dist=True",
    r"Total length of .* across ranks is zero",
    r"Your `IterableDataset` has `__len__` defined",
    r"Checkpoint directory .* exists and is not empty",
    r"Couldn't infer the batch indices",
    r"'set_vital' is deprecated",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Neither dataset nor iter\(dataset\) defines state_dict",
)
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "MASTER_ADDR", "MASTER_PORT")


@contextmanager
def contained(plan: Plan, hardware: Hardware) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(project(plan.roots))
        undo.enter_context(notices_once(silent=not hardware.world.leads))
        undo.enter_context(undisturbed(hardware.device, hardware.index))
        undo.enter_context(warnings.catch_warnings())
        for pattern in _ABOUT_OUR_CHOICES:
            warnings.filterwarnings("ignore", pattern)
        if hardware.world.size > 1:  # A rank may have no samples.
            warnings.filterwarnings("ignore", r"The ``compute`` method of metric .* was called before")
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for name in _VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(_set_deterministic, *_deterministic())
        if dist.is_available() and not dist.is_initialized():
            undo.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_deterministic(enabled: bool, warn_only: bool) -> None:
    if _deterministic() != (enabled, warn_only):  # Setting it imports the compiler, which takes seconds.
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
