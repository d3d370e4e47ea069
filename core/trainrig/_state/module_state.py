"""What a module's `state_dict` lacks for an exact resume. Each rank has its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torchmetrics import Metric

from trainrig._ranks.metrics import metric_state, set_metric_state, take_over_states
from trainrig._ranks.world import World
from trainrig._state.compiled import keyed_like, uncompiled_name
from trainrig._state.layers import InitialModuleState
from trainrig._state.named_attributes import restore_attributes
from trainrig._state.stripped import bare_name

OBSERVED, BEFORE_HOOKS, AS_SCORED = "observed", "before_hooks", "as_scored"
"""What has changed in any attribute; that as it was before hooks that a resume runs again; and at the top score."""
AT_END = "at_end"
"""Where `max_steps` cut an epoch short, the state is that of the last step, and this key has that of the end."""
GROWN = "grown"
"""The entries of the state dict that the fit has added, resized or removed."""
HIDDEN = "hidden_generators"
"""The states of the generators that the user's code keeps in a global, a class or a closure."""
FROZEN_AT_START = "frozen_at_start"
"""What earlier stages left frozen. The optimizer and the strategy of a later one were built around that."""


def module_state(
    module: LightningModule, initial_module_state: InitialModuleState, *, with_gradients: bool
) -> dict[str, Any]:
    modules, parameters = dict(module.named_modules()), dict(module.named_parameters())
    pending = {name: each.grad for name, each in parameters.items() if with_gradients and each.grad is not None}
    return initial_module_state.state_of(module) | {
        "in_eval_mode": [name for name, each in modules.items() if not each.training],
        "frozen": frozen_names(module),
        "order": [name for name, _ in module.named_parameters(remove_duplicate=False)],
        "metrics": {name: metric_state(m) for name, m in modules.items() if isinstance(m, Metric) and m.update_called},
        "gradients": move_data_to_device(pending, "cpu") if pending else {},
    }


def buffers_of_copies(callbacks: Sequence[Callback], module: LightningModule) -> dict[str, torch.Tensor]:
    """Those of the modules that callbacks hold, such as an average of the model."""
    own = set(map(id, module.modules()))
    held = [(f"{each.state_key}.{name}", value) for each in callbacks for name, value in vars(each).items()]
    copies = {key: value for key, value in held if isinstance(value, nn.Module) and id(value) not in own}
    return {name: buffer for key, copy in copies.items() for name, buffer in copy.named_buffers(key)}


def latest(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state that belongs to the checkpoint's weights."""
    return state.get(AT_END) or state


def as_validated(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lightning's WeightAveraging also validates with its own copy of the buffers that no `state_dict` holds."""
    state = latest(state)
    averages = {key.partition("._average_model.module.")[2]: each for key, each in state.get("copies", {}).items()}
    buffers = {
        path: {name: averages.get(f"{path}.{name}".lstrip("."), each) for name, each in own.items()}
        for path, own in state.get("buffers", {}).items()
    }
    return {**state, "buffers": buffers}


def modules_of(module: LightningModule, *, with_loss: bool) -> dict[str, nn.Module]:
    """A plain model's loss and metrics belong to one stage."""
    if with_loss or (model := users_model(module)) is module:
        return dict(module.named_modules())
    return dict(model.named_modules(prefix="model"))


def users_model(module: nn.Module) -> nn.Module:
    """The plain model within the engine's wrapper, or else the LightningModule itself."""
    return module.plain_model if hasattr(type(module), "plain_model") else module  # type: ignore[return-value]


def restore_values(
    module: LightningModule,
    state: Mapping[str, Any],
    layers: InitialModuleState,
    device: torch.device,
    *,
    with_loss: bool,
) -> None:
    """Buffers, torch's settings and the parameters' order. `device` is the one that the model is to run on."""
    modules = modules_of(module, with_loss=with_loss)
    by_path = {key: keyed_like(module, state[key]) for key in ("buffers", "settings", "attributes") if key in state}
    state = {**state, **by_path}
    layers.restore(modules, state, module.device)
    restore_attributes(modules, state.get("attributes", {}), device)
    _restore_order(modules, state.get("order", []))


def _restore_order(modules: Mapping[str, nn.Module], names: Sequence[str]) -> None:
    """Pruning moves a parameter to the end of its layer, and a sum over parameters rounds by their order."""
    places = {bare_name(name): place for place, name in enumerate(names)}
    for path, module in modules.items():
        own = {key: places.get(bare_name(f"{path}.{key}".lstrip("."))) for key in dict(module._parameters.items())}
        known = {key: place for key, place in own.items() if place is not None}
        if (order := sorted(known, key=known.__getitem__)) != list(known):
            for key in order:
                module._parameters[key] = module._parameters.pop(key)


def frozen_names(module: LightningModule) -> list[str]:
    return [name for name, each in module.named_parameters() if not each.requires_grad]


def restore_frozen(modules: Mapping[str, nn.Module], names: Sequence[str]) -> None:
    frozen = set(map(bare_name, names))
    seen: set[nn.Parameter] = set()  # A tied one is saved under its first name.
    for path, module in modules.items():
        for name, parameter in module.named_parameters(path, recurse=False):
            if parameter not in seen:
                parameter.requires_grad = bare_name(name) not in frozen
            seen.add(parameter)


def restore_modes(modules: Mapping[str, nn.Module], state: Mapping[str, Any]) -> None:
    in_eval_mode = set(map(uncompiled_name, state["in_eval_mode"]))
    for path, module in modules.items():
        module.training = uncompiled_name(path) not in in_eval_mode
    restore_frozen(modules, state["frozen"])


def restore_metrics(modules: Mapping[str, nn.Module], state: Mapping[str, Any]) -> None:
    saved = {uncompiled_name(path): each for path, each in state["metrics"].items()}
    for path, module in modules.items():
        if isinstance(module, Metric) and uncompiled_name(path) in saved:
            set_metric_state(module, saved[uncompiled_name(path)])


def take_over_metrics(
    modules: Mapping[str, nn.Module], ranks: Sequence[Mapping[str, Any]], world: World, *, is_exact: bool
) -> None:
    saved = [{uncompiled_name(path): each for path, each in state["metrics"].items()} for state in ranks]
    for path, module in modules.items():
        name = uncompiled_name(path)
        if isinstance(module, Metric) and (states := [each[name] for each in saved if name in each]):
            take_over_states(module, states, world, is_exact=is_exact)


def restore_gradients(module: LightningModule, state: Mapping[str, Any]) -> None:
    saved = keyed_like(module, state["gradients"])
    for name, parameter in module.named_parameters():
        if name in saved:
            parameter.grad = saved[name].to(parameter.device, copy=True)
