"""Checkpoints that hold whatever a script's hooks put in them, and still load with `weights_only=True`."""

import copy
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.nn.parameter import is_lazy

from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.snapshot import ATOMS
from trainrig._checkpoints.state import PICKLED, SECTION

_NEVER_PICKLED = (SECTION, *(each.CHECKPOINT_HYPER_PARAMS_KEY for each in (LightningModule, LightningDataModule)))
_FROM_SCRIPT = ("script", "metrics", "tuned", "components", "sums")
"""The parts of our own section, and of each rank's in it, that hold the script's values as they are."""


class Unpicklable(Exception):
    """Its argument says what, and why."""


@dataclass(frozen=True)
class ObjectStore(FileStore):
    """Objects that callbacks and hooks put in a checkpoint are kept as bytes, so that the file still loads safely."""

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        whole = {key: x if key in _NEVER_PICKLED else self._pickled(x, str(key)) for key, x in checkpoint.items()}
        return with_scripts_values(whole, self._pickled)

    def _pickled(self, value: Any, place: str) -> Any:
        kind = type(value)
        if kind in ATOMS or kind in (torch.Tensor, torch.nn.Parameter) or is_lazy(value):
            return value
        if kind in (list, tuple):
            return kind(self._pickled(each, place) for each in value)
        if kind in (dict, OrderedDict) and all(type(key) in ATOMS for key in value):
            copied = copy.copy(value)  # With a state dict's `_metadata`.
            copied.update({key: self._pickled(each, f"{place}.{key}") for key, each in value.items()})
            return copied
        try:
            data = pickle.dumps(value)
        except (pickle.PickleError, AttributeError, TypeError, RuntimeError) as error:
            raise Unpicklable(f"its checkpoint's {place} does not pickle ({error})") from error
        return value if self.unsafe else {PICKLED: torch.frombuffer(bytearray(data), dtype=torch.uint8)}


def with_scripts_values(checkpoint: dict[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """A copy in which `change(value, key)` has replaced each part of our section that holds the script's values."""

    def changed(parts: dict[str, Any]) -> dict[str, Any]:
        return parts | {key: change(parts[key], key) for key in _FROM_SCRIPT if key in parts}

    section = checkpoint[SECTION]
    return checkpoint | {SECTION: changed(section) | {"ranks": list(map(changed, section["ranks"]))}}
