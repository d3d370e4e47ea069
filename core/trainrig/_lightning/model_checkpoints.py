"""A script's own ModelCheckpoints: what they do not save themselves, and the files that they make and delete."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from trainrig._lightning.interception import intercepted

Told = Callable[[str], None]

_PROGRESS = ("current_score", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")


def _of(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def progress(trainer: Trainer) -> dict[str, dict[str, Any]]:
    return {x.state_key: {name: getattr(x, name) for name in _PROGRESS if hasattr(x, name)} for x in _of(trainer)}


def restore_progress(trainer: Trainer, states: Mapping[str, Mapping[str, Any]]) -> None:
    for each in _of(trainer):
        vars(each).update(states.get(each.state_key, {}))


def kept_files(trainer: Trainer) -> set[str]:
    return {path for x in _of(trainer) for path in (*x.best_k_models, x.best_model_path, x.last_model_path) if path}


def best_files(trainer: Trainer) -> set[str]:
    """Those that a script is likely to read after the fit."""
    return {path for x in _of(trainer) for path in (x.best_model_path, x.last_model_path) if path}


def folders(trainer: Trainer) -> list[str]:
    """Those that the script itself has named for its checkpoints and logs."""
    named = [each.dirpath for each in _of(trainer)] + [trainer.default_root_dir]
    named += [each.root_dir for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]
    return [str(each) for each in named if each]


def move_to_new_folders(
    trainer: Trainer, states: Mapping[str, Any], progresses: Mapping[str, dict[str, Any]]
) -> dict[str, str]:
    """Rewrite saved states in place for the folders in use now, and return each kept file's old and new path.

    A project may have moved, or name its folder for the time of day. Lightning would then forget the best scores.
    """
    moves: dict[str, str] = {}
    for each in _of(trainer):
        state = states.get(each.state_key) or {}
        old, new = str(state.get("dirpath")), str(each.dirpath)
        if not state.get("dirpath") or old == new or "://" in old + new:
            continue
        holders = (state, progresses.get(each.state_key, {}))
        paths = {*state["best_k_models"], *(x.get(name) or "" for x in holders for name in _PATHS)}
        own = {path: new + path.removeprefix(old) for path in paths if path.startswith(old + os.sep)}
        for holder in holders:
            holder.update({name: own[holder[name]] for name in _PATHS if holder.get(name) in own})
        state["best_k_models"] = {own.get(path, path): score for path, score in state["best_k_models"].items()}
        state["dirpath"] = each.dirpath
        moves |= own
    return moves


@contextmanager
def watching_files(trainer: Trainer, making: Told, writing: Told, deleting: Told) -> Iterator[None]:
    """Each is told beforehand. A ModelCheckpoint asks whether a name is taken just before it uses that name."""

    def file_exists(stock: Any, filepath: Any, trainer: Trainer) -> Any:
        if not (exists := stock(filepath, trainer)):
            making(str(filepath))
        return exists

    def save_checkpoint(stock: Any, trainer: Trainer, filepath: Any) -> None:
        writing(str(filepath))
        stock(trainer, filepath)

    def remove_checkpoint(stock: Any, trainer: Trainer, filepath: Any) -> None:
        deleting(str(filepath))
        stock(trainer, filepath)

    with ExitStack() as undo:
        for each in _of(trainer):
            undo.enter_context(intercepted(each, "file_exists", file_exists))
            undo.enter_context(intercepted(each, "_save_checkpoint", save_checkpoint))
            undo.enter_context(intercepted(each, "_remove_checkpoint", remove_checkpoint))
        yield
