"""The files that users' own ModelCheckpoints and `trainer.save_checkpoint` write. They are Lightning's, plus a mark."""

import math
import os
import pickle
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from trainrig._folder.record import KeptScore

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


def mark_writer(checkpoint: dict[str, Any], run_id: str, states: Iterable[Mapping[str, Any]]) -> None:
    """Add the run, and the scores in the ModelCheckpoints' `states`, which a file of weights alone leaves out."""
    checkpoint[_MARK] |= {"run": run_id, "scores": _current_scores(states)}


def writer_of(checkpoint: Mapping[str, Any]) -> str | None:
    """The id of the run that wrote it, if it says."""
    run_id: str | None = checkpoint.get(_MARK, {}).get("run")
    return run_id


class BestFile(NamedTuple):
    monitor: str
    score: float | None
    """Lightning forgets it when a run is resumed with another dirpath."""

    def is_contradicted_by(self, checkpoint: Mapping[str, Any]) -> bool:
        """Whether the checkpoint says that it was saved for another score."""
        scores = checkpoint.get(_MARK, {}).get("scores") or _current_scores(checkpoint.get("callbacks", {}).values())
        return self.score is not None and bool(scores) and [self.monitor, self.score] not in scores


def best_files(checkpoint: Mapping[str, Any], run_folder: Path) -> dict[Path, BestFile]:
    """The best file of each ModelCheckpoint whose state a checkpoint holds."""
    found = {}
    for state in checkpoint.get("callbacks", {}).values():
        if isinstance(state, Mapping) and state.get("monitor") and state.get("best_model_path"):
            file, score = Path(state["best_model_path"]), state.get("best_model_score")
            moved = [run_folder / file.relative_to(each.parent) for each in file.parents if each.name == FOLDER]
            best = BestFile(state["monitor"], None if score is None else float(score))
            found[next((each for each in moved if each.is_file()), file)] = best
    return found


def spare_of(recorded: str | Path, fit: str, checkpoints: Path) -> Path:
    """Where a script's run keeps a copy of a ModelCheckpoint's file."""
    return checkpoints / "spares" / f"{fit}-{zlib.crc32(os.fsencode(recorded)):08x}.ckpt"


def file_or_spare(file: Path, fit: str, checkpoints: Path) -> Path:
    """The run has recorded the path from wherever the script was started."""
    endings = [file, *map(file.relative_to, reversed(file.parents))]
    return next(filter(Path.is_file, [file, *(spare_of(each, fit, checkpoints) for each in endings)]), file)


def follow_move(checkpoint: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """A ModelCheckpoint that finds another dirpath in its state forgets its best, and keeps the next whatever it is."""

    def moved(value: Any, old: str, new: str) -> Any:
        if isinstance(value, dict):
            return {moved(key, old, new): moved(each, old, new) for key, each in value.items()}
        return new + value[len(old) :] if isinstance(value, str) and Path(value).is_relative_to(old) else value

    for key, state in checkpoint.get("callbacks", {}).items():
        if isinstance(state, dict) and "best_k_models" in state and isinstance(old := state.get("dirpath"), str):
            places = [
                run_folder / Path(old).relative_to(each.parent) for each in Path(old).parents if each.name == FOLDER
            ]
            if places and places[0].is_dir():
                checkpoint["callbacks"][key] = moved(state, old, os.path.realpath(places[0]))
    return checkpoint


def _current_scores(states: Iterable[object]) -> list[list[Any]]:
    scored = [each for each in states if isinstance(each, Mapping) and each.get("current_score") is not None]
    return [[each.get("monitor"), float(each["current_score"])] for each in scored]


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


def kept_by_users(trainer: Trainer) -> dict[str, KeptScore]:
    """By monitor, the best score for which one of their ModelCheckpoints has kept a file."""
    kept = {}
    for each in trainer.checkpoint_callbacks:
        if isinstance(each, ModelCheckpoint) and each.monitor and each.best_model_score is not None:
            kept[each.monitor] = KeptScore(mode=each.mode, value=float(each.best_model_score))
    return {monitor: score for monitor, score in kept.items() if math.isfinite(score.value)}
