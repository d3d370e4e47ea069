"""Loads given weights into a model, and reports the keys that do not fit."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule

from trainrig._build.loss_state import FIRST_LOSS_STATE, carried_keys
from trainrig._build.objects import RunObjects
from trainrig._build.plain import PlainModule
from trainrig._build.stripped import STRIPPED, pruned_like
from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.reading import read_weights
from trainrig._errors import ConfigError, listed
from trainrig._plan.plan import StagePlan
from trainrig._runs.checkpoint_choice import choose_checkpoint
from trainrig._runs.folder import run_at
from trainrig._terminal import notice

_WRAPPERS = ("model.", "module.", "_orig_mod.", "net.")


@dataclass(frozen=True)
class Misfit:
    """The keys that a load left out."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    def __str__(self) -> str:
        parts = {"Missing": self.missing, "Unexpected": self.unexpected, "Of another shape": self.misshapen}
        return " ".join(f"{label}: {listed(keys)}." for label, keys in parts.items() if keys)


def users_model(module: LightningModule) -> torch.nn.Module:
    return module.model if isinstance(module, PlainModule) else module


def start_from_file(objects: RunObjects, stage: StagePlan, module: LightningModule) -> None:
    weights = stage.weights
    assert weights is not None
    try:
        model = users_model(module).get_submodule(weights.into)
    except AttributeError as error:
        raise stage.error(f"{error}.", "start_from", "into") from None
    try:
        file = Path(weights.path)
        if file.is_dir():
            file = choose_checkpoint(run_at(file), None).file
            notice(f"Stage {stage.name} starts from the weights in {file}")
        checkpoint = read_weights(FileStore(unsafe=True) if weights.unsafe else objects.store, file)
    except ConfigError as error:
        raise stage.error(str(error), "start_from") from None
    state = checkpoint["state_dict"]
    if isinstance(module, PlainModule) and not weights.into and _is_of_plain_module(state):
        _load_loss(objects, stage, module, checkpoint, is_same=False)
        state = _under("model.", state)
    misfit = load_state(model, state)
    is_any_loaded = len(misfit.unexpected) + len(misfit.misshapen) < len(state)
    if not is_any_loaded or (misfit and weights.strict):
        fix = " To load the rest, write start_from: {path: ..., strict: false}." if is_any_loaded else ""
        raise stage.error(f"{weights.path} does not fit the model. {misfit}{fix}", "start_from")
    if misfit:
        notice(f"{weights.path} is loaded in part. {misfit}")


def load_checkpoint(
    objects: RunObjects,
    stage: StagePlan,
    module: LightningModule,
    checkpoint: dict[str, Any],
    *,
    strict: bool,
    loss: Literal["same", "changed", "another"],
) -> None:
    """Load the weights of one of this run's checkpoints. `loss` compares the stage's with the one that was saved."""
    module.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    if isinstance(module, PlainModule) and _is_of_plain_module(state):
        if loss != "another":
            _load_loss(objects, stage, module, checkpoint, is_same=loss == "same")
        state = _under("model.", state)
    misfit = load_state(users_model(module), state)
    if misfit.misshapen or (misfit and strict and module.strict_loading):
        raise ConfigError(f"the checkpoint does not fit the model. {misfit}")


@contextmanager
def misfit_explained(module: LightningModule, state: Mapping[str, Any]) -> Iterator[None]:
    """Around Lightning's load of the checkpoint that a run resumes from."""
    try:
        yield
    except RuntimeError as error:
        own = module.state_dict()
        missing, unexpected = [key for key in own if key not in state], [key for key in state if key not in own]
        misfit = Misfit(missing, unexpected, list(_misshapen(state, own).values()))
        if not (misfit.misshapen or (misfit and module.strict_loading)):
            raise
        raise ConfigError(
            f"the checkpoint does not fit the model. {misfit} If your code adds layers while it trains, add them in "
            "on_load_checkpoint too. If you have changed the model, start a new run, with start_from."
        ) from error


def load_left_out(objects: RunObjects, stage: StagePlan, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
    """A hook has left weights out of a checkpoint. Give a new model those that the run started from."""
    saved = {*pruned_like(module, checkpoint["state_dict"]), *checkpoint.get(STRIPPED, {})}
    left_out = [key for key in module.state_dict() if key not in saved]
    if not left_out:
        return
    stages = objects.plan.stages[: stage.index + 1]
    for each in stages:
        if each.weights:
            start_from_file(objects, each, module)
    source = "start_from" if any(each.weights for each in stages) else "the model's constructor"
    caveat = " Whatever an earlier stage trained into them is lost." if stage.index else ""
    notice(f"The checkpoint leaves out {listed(left_out, 3)}, so those come from {source}.{caveat}")


def load_state(model: torch.nn.Module, state: Mapping[str, Any]) -> Misfit:
    """Load what fits. Only loading can tell, because a module may resize or rename as it loads."""
    state = pruned_like(model, _respelt(state, set(model.state_dict())))
    misshapen: dict[str, str] = {}
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError:
        misshapen = _misshapen(state, model.state_dict())
        if not misshapen:
            raise
        result = model.load_state_dict({k: v for k, v in state.items() if k not in misshapen}, strict=False)
    missing, unexpected = result or ([], [])  # An override may return nothing.
    # safetensors stores tied weights once.
    own = {key: value for key, value in model.state_dict().items() if _has_shape(value) and value.numel()}
    loaded = {value.data_ptr() for key, value in own.items() if key in state}
    missing = [key for key in missing if key not in state and not (key in own and own[key].data_ptr() in loaded)]
    return Misfit(missing, list(unexpected), list(misshapen.values()))


def _misshapen(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} {tuple(value.shape)} for {tuple(own[key].shape)}"
        for key, value in state.items()
        if _has_shape(value) and _has_shape(own.get(key)) and value.shape != own[key].shape
    }


def _respelt(state: Mapping[str, Any], own: set[str]) -> Mapping[str, Any]:
    """Add or remove the prefix of a wrapper, if more keys fit that way."""
    prefixes = [*_WRAPPERS, *(outer + inner for outer in _WRAPPERS for inner in _WRAPPERS)]
    spellings: list[Callable[[str], str]] = [
        str,
        *(lambda key, prefix=prefix: key.removeprefix(prefix) for prefix in prefixes),
        *(prefix.__add__ for prefix in _WRAPPERS),
    ]
    return _renamed(state, max(spellings, key=lambda spell: sum(spell(str(key)) in own for key in state)))


def _renamed(state: Mapping[str, Any], spell: Callable[[str], str]) -> Mapping[str, Any]:
    renamed: Any = OrderedDict((spell(str(key)), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):  # Modules read the version in which they were saved.
        renamed._metadata = {spell(f"{name}." if name else "").removesuffix("."): v for name, v in versions.items()}
    return renamed  # type: ignore[no-any-return]


def _under(prefix: str, state: Mapping[str, Any]) -> Mapping[str, Any]:
    part: Any = OrderedDict((key, value) for key, value in state.items() if key.startswith(prefix))
    part._metadata = {k: v for k, v in getattr(state, "_metadata", {}).items() if f"{k}.".startswith(prefix)}
    return _renamed(part, lambda key: key.removeprefix(prefix))


def _is_of_plain_module(state: Mapping[str, Any]) -> bool:
    return all(str(key).startswith(("model.", "loss.")) for key in state)


def _load_loss(
    objects: RunObjects, stage: StagePlan, module: PlainModule, checkpoint: Mapping[str, Any], *, is_same: bool
) -> None:
    saved, loss = _under("loss.", checkpoint["state_dict"]), module.loss
    if not saved or not isinstance(loss, torch.nn.Module):
        return
    if is_same:
        misfit = load_state(loss, saved)
    else:
        first = checkpoint.get(FIRST_LOSS_STATE)
        keys = carried_keys(loss, module.first_loss_state, first, lambda: objects.redrawn_loss(stage))
        misfit = load_state(loss, loss.state_dict() | {key: value for key, value in saved.items() if key in keys})
    if misfit:
        notice(f"Part of the loss starts afresh, because its saved state does not fit. {misfit}")


def _has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
