"""Looks at what a rank's first batch does besides computing a loss, which the other ranks' batches would not see."""

import pickle
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from trainrig_elastic import refusals
from trainrig_elastic.buffers import Buffers

_OWN_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def checked_first_batch(
    module: LightningModule, step: Callable[..., Any], arguments: tuple[Any, ...], steering: Collection[str]
) -> Any:
    """Gives the output of `step(*arguments)`. If that changes an attribute, it is run again to see if that matters."""
    stock_log = module.log

    def log(name: str, *given: Any, **named: Any) -> None:
        if {name, f"{name}_step", f"{name}_epoch"} & set(steering):
            raise refusals.steered_by_training(name)
        stock_log(name, *given, **named)

    buffers, generators, weights = Buffers(module), _generator_states(module.device), _weights(module)
    again, attributes = tree_map_only(Tensor, torch.clone, arguments), _attributes(module)
    buffers.note()
    with _logging_to(module, log):
        output = step(*arguments)
    for name, _ in sorted(_weights(module).items() - weights.items()):
        cause = f"training_step changes the parameter {name}, so it would change once for each of a rank's batches"
        raise refusals.refusal(cause, "Move that to on_train_batch_end")
    changed = [name for name, value in _attributes(module).items() if attributes.get(name) != value]
    if changed and _loss_of(output) is not None:
        with _without_trace(module), _logging_to(module, lambda *_, **__: None):
            buffers.put_back()
            _set_generator_states(generators, module.device)
            repeated = _loss_of(step(*again))
        if repeated != _loss_of(output):
            cause = f"a batch's loss depends on what the rank's earlier batches left in {', '.join(changed[:3])}"
            raise refusals.refusal(cause, "Go by global_step, a buffer or torch's own generator")
    return output


def _loss_of(output: Any) -> str | None:
    loss = output.get("loss") if isinstance(output, dict) else output
    return repr(loss.tolist()) if isinstance(loss, Tensor) else None


def _weights(module: nn.Module) -> dict[str, int]:
    """A checksum of each parameter's bits, since a change through `.data` leaves no other sign."""
    as_integers = {2: torch.int16, 4: torch.int32}
    return {
        name: int(each.detach().reshape(-1).view(as_integers.get(each.element_size(), torch.int64)).sum())
        for name, each in module.named_parameters()
    }


def _attributes(module: nn.Module) -> dict[str, object]:
    """The numbers, tensors and generators that the layers hold outside their state dicts."""
    found: dict[str, object] = {}
    for path, layer in module.named_modules():
        is_users = not isinstance(layer, Metric) and not type(layer).__module__.startswith(("torch.", "trainrig."))
        for name, value in vars(layer).items() if is_users else ():
            key = f"{path}.{name}".lstrip(".")
            if isinstance(value, int | float):
                found[key] = repr(value)
            elif isinstance(value, Tensor):
                found[key] = id(value), value.is_inference() or value._version
            elif isinstance(value, torch.Generator):
                found[key] = value.get_state().tolist()
            elif isinstance(value, _OWN_GENERATORS) and not isinstance(value, random.SystemRandom):
                found[key] = pickle.dumps(value)
    return found


@contextmanager
def _logging_to(module: LightningModule, log: Callable[..., None]) -> Iterator[None]:
    vars(module)["log"] = log
    try:
        yield
    finally:
        del vars(module)["log"]


@contextmanager
def _without_trace(module: LightningModule) -> Iterator[None]:
    """Attributes, lists, metrics' states, buffers and random numbers end as they are now."""
    buffers, generators = Buffers(module), _generator_states(module.device)
    layers = [(layer, dict(vars(layer))) for layer in module.modules()]
    held = [value for _, attributes in layers for value in attributes.values()]
    lists = [(each, list(each)) for each in held if type(each) is list]
    tensors = [(each, each.clone()) for each in held if type(each) is Tensor and not each.requires_grad]
    buffers.note()
    yield
    for layer, attributes in layers:
        vars(layer).update(attributes)
    for each, items in lists:
        each[:] = items
    for tensor, values in tensors:
        if not torch.equal(tensor, values):
            tensor.data.copy_(values)
    buffers.put_back()
    _set_generator_states(generators, module.device)


def _generator_states(device: torch.device) -> tuple[Any, ...]:
    of_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), of_device


def _set_generator_states(states: tuple[Any, ...], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.get_device_module(device).set_rng_state(states[3], device)
