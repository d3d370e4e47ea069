"""The files that users' own ModelCheckpoints and `trainer.save_checkpoint` write. They are Lightning's, plus a mark."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

FOLDER = "model_checkpoints"
"""In a run folder. It has a folder for each stage, where a ModelCheckpoint saves unless it has a dirpath."""

_MARK = "trainrig_written_at"
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "datamodule_hparams_type")
_NOT_NEEDED = (*_HYPERPARAMETERS, "optimizer_states", "lr_schedulers")  # A schedule may leave NumPy's numbers there.


class WrittenAt(NamedTuple):
    stage: str
    steps_before: int
    """Those of the earlier stages."""
    step: int
    """Over the whole run."""

    def mark(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_MARK] = dict(zip(self._fields, self, strict=True))


def written_at(checkpoint: Mapping[str, Any]) -> WrittenAt | None:
    return WrittenAt(*(checkpoint[_MARK][name] for name in WrittenAt._fields)) if _MARK in checkpoint else None


def best_files(checkpoint: Mapping[str, Any], run_folder: Path) -> dict[Path, str]:
    """The best file of each ModelCheckpoint whose state a checkpoint holds, with the metric that chose it."""
    found = {}
    for state in checkpoint.get("callbacks", {}).values():
        if isinstance(state, Mapping) and state.get("monitor") and state.get("best_model_path"):
            file = Path(state["best_model_path"])
            moved = [run_folder / file.relative_to(each.parent) for each in file.parents if each.name == FOLDER]
            found[next((each for each in moved if each.is_file()), file)] = state["monitor"]
    return found


def read_for_evaluation(path: Path) -> dict[str, Any] | None:
    """Safely, without the objects in parts that an evaluation does not need. None if the rest is unsafe or damaged."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Skipped, name) for name in names]):
            found = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, RuntimeError, OSError):
        return None  # The caller has the store's own refusal to give.
    if not isinstance(found, dict) or "state_dict" not in found:
        return None
    rest = {key: value for key, value in found.items() if not (key in _NOT_NEEDED and _holds_skipped(value))}
    return None if _holds_skipped(rest) else rest


class _Skipped:
    """Stands for each class and function that a file names and torch does not trust, so that none is imported."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _holds_skipped(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_skipped, value.items()))
    if isinstance(value, list | tuple | set):
        return any(map(_holds_skipped, value))
    return value is _Skipped or isinstance(value, _Skipped)
