"""An optimizer's state goes by the position of each parameter. These functions match it by name instead."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from trainrig._build.parameters import named_parameters
from trainrig._state.stripped import bare_name

OPTIONAL_BUFFERS = {
    "amsgrad": ("max_exp_avg_sq", "exp_avg_sq"),
    "centered": ("grad_avg", "square_avg"),
    "momentum": ("momentum_buffer", "square_avg"),
}
"""Settings of Adam and RMSprop that need one more buffer for each parameter: its name, and one that has its shape."""


def optimized_names(trainer: Trainer) -> list[list[str | None]]:
    """For each optimizer, the name of the parameter at each index of its state."""
    names = {parameter: name for name, parameter in named_parameters(trainer.lightning_module).items()}
    return [[names.get(p) for group in each.param_groups for p in group["params"]] for each in trainer.optimizers]


def order_parameters(trainer: Trainer, saved_orders: list[list[str | None]]) -> None:
    """Put each group's parameters in the saved order. A list made from a set, or after pruning, has another."""
    for optimizer, names, saved in zip(trainer.optimizers, optimized_names(trainer), saved_orders, strict=False):
        places = {bare_name(name): place for place, name in enumerate(saved) if name}
        if len(places) != len(names) or {bare_name(name or "") for name in names} != places.keys():
            continue
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        place_of = {each: places[bare_name(name or "")] for each, name in zip(parameters, names, strict=True)}
        for group in optimizer.param_groups:
            group["params"].sort(key=place_of.__getitem__)


def load_by_name(trainer: Trainer, saved_states: list[dict[str, Any]], saved_names: list[list[str | None]]) -> None:
    """For `keep_optimizer`: each parameter gets the state that it had. The settings stay as they were built."""
    states = [each.state_dict() for each in trainer.optimizers]
    for built, names, saved, before in zip(states, optimized_names(trainer), saved_states, saved_names, strict=False):
        # A new parameter keeps what the constructor gave it, which some optimizers never make again.
        built["state"] |= copy.deepcopy(state_by_name(trainer, names, saved, before))
        _add_missing_buffers(built)
    trainer.strategy.load_optimizer_state_dict({"optimizer_states": states})


def state_by_name(
    trainer: Trainer, names: list[str | None], saved: Mapping[str, Any], names_before: list[str | None]
) -> dict[int, Any]:
    """What a saved optimizer has for the parameters of these names, by their places now."""
    parameters = named_parameters(trainer.lightning_module)
    by_name = {names_before[index]: state for index, state in saved["state"].items()}
    return {
        index: by_name[name]
        for index, name in enumerate(names)
        if name is not None and name in by_name and _fits(by_name[name], parameters[name])
    }


def _add_missing_buffers(optimizer_state: Mapping[str, Any]) -> None:
    """torch makes a parameter's buffers only at its first step, and a later stage may turn on one more."""
    for group in optimizer_state["param_groups"]:
        for state in (optimizer_state["state"].get(index, {}) for index in group["params"]):
            for setting, (name, like) in OPTIONAL_BUFFERS.items():
                if group.get(setting) and name not in state and like in state:
                    state[name] = torch.zeros_like(state[like])


def _fits(state: Mapping[str, Any], parameter: torch.Tensor) -> bool:
    tensors = [value for value in state.values() if isinstance(value, torch.Tensor)]
    return all(each.shape == parameter.shape for each in tensors if each.numel() >= parameter.numel() > 1)
