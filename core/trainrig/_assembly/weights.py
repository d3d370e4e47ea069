"""Loads given weights into a model, and reports the keys that do not fit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from trainrig._assembly.plain import PlainModule
from trainrig._checkpoints.reading import read_weights
from trainrig._errors import ConfigError, listed
from trainrig._plan.plan import StagePlan
from trainrig._terminal import notice

_WRAPPERS = ("model.", "module.", "_orig_mod.", "net.")


def users_model(module: LightningModule) -> torch.nn.Module:
    return module.model if isinstance(module, PlainModule) else module


def start_from_file(stage: StagePlan, module: LightningModule) -> None:
    weights = stage.weights
    assert weights is not None
    try:
        model = users_model(module).get_submodule(weights.into)
    except AttributeError as error:
        raise stage.error(f"{error}.", "start_from", "into") from None
    try:
        state = read_weights(Path(weights.path), weights.unsafe)
    except ConfigError as error:
        raise stage.error(str(error), "start_from") from None
    if isinstance(module, PlainModule) and not weights.into:
        state = _without_loss(state, module)
    state, report = fit_keys(state, model)
    if not state or (report and weights.strict):
        fix = " To load the rest, write start_from: {path: ..., strict: false}." if state else ""
        raise stage.error(f"{weights.path} does not fit the model. {report}{fix}", "start_from")
    if report:
        notice(f"{weights.path} is loaded in part. {report}")
    model.load_state_dict(state, strict=False)


def load_own(checkpoint: dict[str, Any], module: LightningModule, *, with_loss: bool) -> None:
    """Load the weights of one of this run's checkpoints."""
    module.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    if isinstance(module, PlainModule):
        state = _without_loss(state, module if with_loss else None)
    state, report = fit_keys(state, users_model(module))
    if report and module.strict_loading:
        raise ConfigError(f"the checkpoint does not fit the model. {report}")
    users_model(module).load_state_dict(state, strict=False)


def fit_keys(state: Mapping[str, Any], model: torch.nn.Module) -> tuple[dict[str, Any], str]:
    """The entries that fit, under the model's own keys, and a report on the others."""
    own = model.state_dict()
    prefixes = ["", *_WRAPPERS, *(outer + inner for outer in _WRAPPERS for inner in _WRAPPERS)]
    spellings = [{key.removeprefix(prefix): value for key, value in state.items()} for prefix in prefixes]
    spellings += [{prefix + key: value for key, value in state.items()} for prefix in _WRAPPERS]
    found = max(spellings, key=lambda each: len(each.keys() & own.keys()))
    misshapen = {
        key: f"{key} {tuple(value.shape)} for {tuple(own[key].shape)}"
        for key, value in found.items()
        if _has_shape(value) and _has_shape(own.get(key)) and value.shape != own[key].shape
    }
    # safetensors stores tied weights once.
    loaded = {own[key].data_ptr() for key in found if _has_shape(own.get(key)) and own[key].numel()}
    missing = [key for key in own if key not in found and not (_has_shape(own[key]) and own[key].data_ptr() in loaded)]
    parts = {
        "Missing": missing,
        "Unexpected": [key for key in found if key not in own],
        "Of another shape": list(misshapen.values()),
    }
    report = " ".join(f"{label}: {listed(keys)}." for label, keys in parts.items() if keys)
    return {key: value for key, value in found.items() if key in own and key not in misshapen}, report


def _without_loss(state: Mapping[str, Any], taker: PlainModule | None) -> Mapping[str, Any]:
    """Split a plain module's checkpoint, and give `taker` the state of the loss if it fits."""
    if not all(key.startswith(("model.", "loss.")) for key in state):
        return state
    saved = {key.removeprefix("loss."): value for key, value in state.items() if key.startswith("loss.")}
    if saved and taker is not None and isinstance(taker.loss, torch.nn.Module):
        saved, report = fit_keys(saved, taker.loss)
        if report:
            notice(f"The loss starts afresh, because its saved state does not fit. {report}")
        else:
            taker.loss.load_state_dict(saved)
    return {key: value for key, value in state.items() if key.startswith("model.")}


def _has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
