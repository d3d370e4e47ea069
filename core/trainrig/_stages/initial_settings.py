"""A stage's optimizers as they were built. A branch tells by this which of their settings its config has changed."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer

from trainrig._state.module_state import frozen_names
from trainrig._state.stripped import bare_name


@dataclass(frozen=True)
class InitialOptimizerSettings:
    optimizers: list[str]
    """Their classes."""
    groups: list[list[dict[str, Any]]]
    """For each optimizer, the settings of each parameter group."""
    schedulers: list[dict[str, Any]]
    """For each of the module's own, a digest of each entry of its state, and its class."""
    frozen: int
    buffers: dict[str, str] = field(default_factory=dict)
    """The digest of each of the model's."""

    @classmethod
    def of(cls, trainer: Trainer, buffers: dict[str, str]) -> "InitialOptimizerSettings":
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return cls(
            optimizers=[type(each).__qualname__ for each in trainer.optimizers],
            groups=[list(map(settings_of, each.param_groups)) for each in trainer.optimizers],
            schedulers=[
                {str(key): _digest(value) for key, value in each.state_dict().items()} | {"": type(each).__qualname__}
                for each in schedulers
            ],
            frozen=_digest(sorted(map(bare_name, frozen_names(trainer.lightning_module)))),
            buffers=buffers,
        )


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")}


def _plain(value: Any) -> Any:
    """Numbers and text, with None for any other object."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, torch.Tensor) and value.numel() > 1:
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if type(value) in (bool, int, float, str) else None


def _digest(value: Any) -> int:
    return zlib.crc32(ascii(_plain(value)).encode())
