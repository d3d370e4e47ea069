"""Digests of the state that a resume may have lost. It explains a difference, and is none by itself."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader, Dataset

from trainrig._base.signatures import is_routine
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._state.digest import attributes, digest
from trainrig._state.generators import GENERATORS
from trainrig._state.module_state import users_model
from trainrig._state.walk import inherited_attributes
from trainrig._state.watch import holders_of_modules

_MOST_ITEMS = 200
_MOST_ELEMENTS = 2**22
_SEEN_ELSEWHERE = (Trainer, Callback, Logger, LightningDataModule, torch.optim.Optimizer, DataLoader, Dataset)


class UnsavedState(NamedTuple):
    kind: Literal["model", "holder", "data"]
    """The model's attribute, that of something which can have a `state_dict`, or that of the training data."""
    name: str
    owner: str = ""

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}".strip(".")


def suspects(trainer: ObservedTrainer, callbacks: list[Callback]) -> dict[UnsavedState, str]:
    module = trainer.lightning_module
    found = {
        UnsavedState("model", f"{holder.label}.{name}".strip(".")): each
        for holder in holders_of_modules(users_model(module), "model", "")
        for name, each in _own(holder.value)
    }
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    holders = [*callbacks, getattr(trainer, "datamodule", None), *trainer.optimizers, *schedulers]
    for holder in holders:
        if not type(holder).__module__.startswith(("trainrig.", "torch.")):
            found |= {UnsavedState("holder", name, type(holder).__name__): each for name, each in _own(holder)}
    for part in _parts_of_data(trainer):
        found |= {UnsavedState("data", name, type(part).__name__): each for name, each in _own(part)}
    return found


def fingerprint(value: Any) -> str:
    return digest(_bounded(value, depth=5))


def _own(holder: Any) -> Iterator[tuple[str, str]]:
    kind: type = type(holder)
    for name, value in getattr(holder, "__dict__", {}).items():
        if name not in inherited_attributes(kind) and name != "_hparams":
            yield name, fingerprint(value)
    for name, value in vars(holder).get("_hparams", {}).items() if hasattr(holder, "__dict__") else ():
        yield f"hparams.{name}", fingerprint(value)


def _parts_of_data(trainer: ObservedTrainer) -> Iterator[Any]:
    for feed in trainer.stage_setup.data.feeds_of("train"):  # type: ignore[attr-defined]
        loader = feed.user_loader
        parts = [getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler", "collate_fn")]
        yield from parts if isinstance(loader, DataLoader) else [loader]
        if (inner := getattr(parts[0], "dataset", None)) is not None:
            yield inner


def _bounded(value: Any, depth: int) -> Any:
    """An attribute may lead to a whole data set, or back to its holder."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not torch.nn.parameter.is_lazy(value):
        is_large = not value.is_nested and value.numel() > _MOST_ELEMENTS
        return value.flatten()[:: value.numel() // _MOST_ELEMENTS + 1] if is_large else value
    if isinstance(value, (torch.Tensor, *GENERATORS)) or hasattr(type(value), "tobytes"):
        return value
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, Enum):
        return value.name
    if not depth or isinstance(value, (type, *_SEEN_ELSEWHERE)) or is_routine(value) or inspect.ismodule(value):
        return type(value).__name__
    if isinstance(value, torch.nn.Module):
        return [_bounded(each, 1) for each in (*value.parameters(), *value.buffers())]
    if isinstance(value, Mapping):
        items = islice(value.items(), _MOST_ITEMS)
        return len(value), {repr(_bounded(key, 0)): _bounded(item, depth - 1) for key, item in items}
    if isinstance(value, list | tuple | deque):
        return len(value), [_bounded(item, depth - 1) for item in islice(reversed(value), _MOST_ITEMS)]
    if isinstance(value, set | frozenset):
        return {each for each in value if isinstance(each, str | int | float)}, len(value)
    return _bounded(attributes(value), depth - 1) if hasattr(value, "__dict__") else type(value).__name__
