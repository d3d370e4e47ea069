"""Finds the checkpoint to resume from, and reads files of weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainrig._checkpoints.state import StageState, own_state_in
from trainrig._checkpoints.store import BEST, LAST, PREVIOUS, CheckpointStore
from trainrig._errors import ConfigError
from trainrig._terminal import notice


def read_sound(store: CheckpointStore, path: Path) -> Any:
    if damage := store.damage(path):
        raise ConfigError(f"{path} is damaged: {damage}.")
    return store.read(path)


def read_state(store: CheckpointStore, path: Path) -> StageState:
    return own_state_in(store.read(path), path)


def read_weights(store: CheckpointStore, path: Path) -> dict[str, Any]:
    """One of our checkpoints or a Lightning one as it is, and any other weights under the key `state_dict`."""
    if path.suffix == ".safetensors":
        try:
            return {"state_dict": safetensors.torch.load_file(path)}
        except safetensors.SafetensorError as error:
            raise ConfigError(f"{path} is damaged: {error}.") from None
    found = store.read(path)
    if isinstance(found, torch.nn.Module):
        return {"state_dict": found.state_dict()}
    if isinstance(found, dict) and isinstance(found.get("state_dict"), Mapping):
        return found
    for key in ("model_state_dict", "model"):
        if isinstance(found, Mapping) and isinstance(found.get(key), Mapping):
            found = found[key]
            break
    if not isinstance(found, Mapping) or not any(isinstance(value, torch.Tensor) for value in found.values()):
        raise ConfigError(f"{path} holds no state dict.")
    return {"state_dict": found}


def newest_sound(store: CheckpointStore, folder: Path) -> Path | None:
    """The newest checkpoint that a run can resume from, or None if it has written none."""
    numbered = [(int(m[1]), file) for file in folder.glob("*.ckpt") if (m := re.search(r"-step(\d+)$", file.stem))]
    candidates = [folder / LAST, folder / PREVIOUS, *(file for _, file in sorted(numbered, reverse=True))]
    damaged = []
    for file in (file for file in [*candidates, folder / BEST] if file.is_file()):
        if damage := store.damage(file):
            damaged.append(f"{file} is damaged: {damage}.")
        elif read_state(store, file).resumable:
            if damaged:
                notice(f"{damaged[0]} Falling back on {file.name}.")
            return file
    if damaged:
        raise ConfigError(*damaged, "No checkpoint is left to resume from. Start a new run, without --resume.")
    return None
