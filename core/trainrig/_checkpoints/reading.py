"""Reads checkpoints and files of weights. Nothing is unpickled unsafely unless the user asks for it."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainrig._checkpoints.writer import BEST, LAST, PREVIOUS
from trainrig._errors import ConfigError
from trainrig._runs.record import check_format
from trainrig._terminal import notice

SECTION = "trainrig"


def read_file(path: Path, *, unsafe: bool = False) -> Any:
    """Tensors are mapped, not read, so looking at a large checkpoint's counters is cheap."""
    try:
        return torch.load(path, map_location="cpu", weights_only=not unsafe, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found:
            raise ConfigError(
                f"{path} holds a {found[1]}, and unpickling that could run code. If you trust the file, "
                "start from it with start_from: {path: ..., unsafe: true}."
            ) from None
        reason = error.strerror if isinstance(error, OSError) else str(error).partition(". ")[0] or "it is empty"
        raise ConfigError(f"{path} is damaged, or is no checkpoint: {reason}.") from None


def read_weights(path: Path, unsafe: bool) -> Mapping[str, Any]:
    """The state dict in one of our checkpoints, a Lightning one, a bare state dict or a safetensors file."""
    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise ConfigError(f"{path} is damaged: {error}.") from None
    found = read_file(path, unsafe=unsafe)
    if isinstance(found, torch.nn.Module):
        return found.state_dict()
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(found, Mapping) and isinstance(found.get(key), Mapping):
            found = found[key]
            break
    if not isinstance(found, Mapping) or not any(isinstance(value, torch.Tensor) for value in found.values()):
        raise ConfigError(f"{path} holds no state dict.")
    return {str(key): value for key, value in found.items()}


def refuse_damaged(path: Path) -> None:
    """torch does not check an archive's checksums."""
    if damage := _damage(path):
        raise ConfigError(f"{path} is damaged: {damage}.")


def read_own(path: Path, *, verify: bool = True) -> dict[str, Any]:
    if verify:
        refuse_damaged(path)
    checkpoint: dict[str, Any] = read_file(path)
    if not isinstance(checkpoint, dict) or SECTION not in checkpoint:
        raise ConfigError(f"{path} was not written by trainrig.")
    check_format(checkpoint[SECTION]["format"], path)
    return checkpoint


def newest_sound(folder: Path) -> Path | None:
    """The newest checkpoint that a run can resume from, or None if it has written none."""
    numbered = [(int(m[1]), file) for file in folder.glob("*.ckpt") if (m := re.search(r"-step(\d+)$", file.stem))]
    candidates = [folder / LAST, folder / PREVIOUS, *(file for _, file in sorted(numbered, reverse=True))]
    damaged = []
    for file in (file for file in [*candidates, folder / BEST] if file.is_file()):
        if damage := _damage(file):
            damaged.append(f"{file} is damaged: {damage}.")
        elif read_own(file, verify=False)[SECTION]["resumable"]:
            if damaged:
                notice(f"{damaged[0]} Falling back on {file.name}.")
            return file
    if damaged:
        raise ConfigError(*damaged, "No checkpoint is left to resume from. Start a new run, without --resume.")
    return None


def _damage(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            bad = archive.testzip()
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError, RuntimeError, OSError) as error:
        return f"it is cut short or overwritten ({error})"
    return None if bad is None else f"{bad} fails its checksum"
