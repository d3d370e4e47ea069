"""Looks at what a rank's first batch does besides computing a loss, which the other ranks' batches would not see."""

import pickle
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from trainrig import Device, rng_state, set_rng_state
from trainrig_elastic import refusals
from trainrig_elastic.buffers import Buffers

_OWN_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def checked_first_batch(
    module: LightningModule,
    device: Device,
    step: Callable[..., Any],
    arguments: tuple[Any, ...],
    steering: Collection[str],
) -> Any:
    """Gives the output of `step(*arguments)`. If that changes an attribute, it is run again to see if that matters."""
    stock_log = module.log

    def log(name: str, *given: Any, **named: Any) -> None:
        if {name, f"{name}_step", f"{name}_epoch"} & set(steering):
            raise refusals.steered_by_training(name)
        stock_log(name, *given, **named)

    index = module.device.index or 0
    buffers, generators, weights = Buffers(module), rng_state(device, index), _weights(module)
    again, attributes = tree_map_only(Tensor, torch.clone, arguments), _attributes(module)
    buffers.note()
    with patch.object(module, "log", log):
        output = step(*arguments)
    for name, _ in sorted(_weights(module).items() - weights.items()):
        cause = f"training_step changes the parameter {name}, so it would change once for each of a rank's batches"
        raise refusals.refusal(cause, "Move that to on_train_batch_end")
    changed = [name for name, value in _attributes(module).items() if attributes.get(name) != value]
    if changed and _loss_of(output) is not None:
        after = rng_state(device, index)
        with _without_trace(module), patch.object(module, "log", lambda *_, **__: None):
            buffers.put_back()
            set_rng_state(generators, device, index)
            repeated = _loss_of(step(*again))
        set_rng_state(after, device, index)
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
def _without_trace(module: LightningModule) -> Iterator[None]:
    """Attributes, lists, metrics' states and buffers end as they are now."""
    buffers = Buffers(module)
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
