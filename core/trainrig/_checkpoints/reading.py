"""Finds the checkpoint to resume from, and reads files of weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainrig._checkpoints import pretrained
from trainrig._checkpoints.state import StageState, own_state_in
from trainrig._checkpoints.store import BEST, LAST, PREVIOUS, CheckpointStore, Damaged
from trainrig._checkpoints.top_k import ranked_name
from trainrig._errors import ConfigError, listed
from trainrig._terminal import notice


def refuse_damaged(store: CheckpointStore, path: Path) -> None:
    if damage := store.damage(path):
        others = sorted(file.name for file in path.parent.glob("*.ckpt") if not file.samefile(path))
        way_out = f"Restore it, or name another: {listed(others)}." if others else "Restore it from a copy."
        raise Damaged(f"{path} is damaged: {damage}. {way_out}")


def read_state(store: CheckpointStore, path: Path) -> StageState:
    return own_state_in(store.read(path), path)


def read_weights(store: CheckpointStore, path: Path) -> dict[str, Any]:
    """One of our checkpoints or a Lightning one as it is, and any other weights under the key `state_dict`."""
    if path.name.endswith(pretrained.INDEX):
        shards = [read_weights(store, file)["state_dict"] for file in pretrained.shards_of(path)]
        return {"state_dict": {key: value for shard in shards for key, value in shard.items()}}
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
        state = _state_or_damage(store, file)
        if isinstance(state, str):
            damaged.append(state)
        elif state.resumable:
            if file.name != LAST:
                notice(f"{damaged[0] if damaged else f'{folder / LAST} is missing.'} Falling back on {file.name}.")
            return file
    if damaged:
        raise ConfigError(*damaged, "No checkpoint is left to resume from. Start a new run, without --resume.")
    return None


def previous_in_stage(store: CheckpointStore, last: Path, stage: int) -> tuple[Path, StageState] | None:
    """The checkpoint before the last one, if it is sound and that stage could go on from it."""
    file = last.with_name(PREVIOUS)
    state = _state_or_damage(store, file) if file.is_file() else None
    if isinstance(state, StageState) and state.stage == stage and state.resumable and not state.stages[-1].ended_by:
        return file, state
    return None


def sound_or_twin(store: CheckpointStore, file: Path, ranked: str) -> Path | None:
    """`file` if it is sound. Otherwise any that holds the checkpoint which was ranked under the name `ranked`."""
    if file.is_file() and not store.damage(file):
        return file
    for twin in (file.with_name(name) for name in (ranked, BEST, PREVIOUS, LAST)):
        state = _state_or_damage(store, twin) if twin != file and twin.is_file() else None
        if not isinstance(state, StageState) or ranked_name(state.stages[-1].name, state.step) != ranked:
            continue
        if twin.name in (ranked, BEST) or not state.stages[-1].ended_by:  # `on_train_end` may have changed the weights.
            notice(f"{file} is damaged or missing. {twin.name} has the same weights, and is used.")
            return twin
    return None


def _state_or_damage(store: CheckpointStore, file: Path) -> StageState | str:
    if damage := store.damage(file):
        return f"{file} is damaged: {damage}."
    try:
        return read_state(store, file)
    except Damaged as error:
        return str(error)
