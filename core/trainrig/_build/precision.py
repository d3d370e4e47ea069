"""Gives a model's weights the width that `precision` names, and keeps a plain module's targets out of 16 bits."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils._pytree import tree_leaves

from trainrig._config.plan.plan import Plan

_HALF = (torch.float16, torch.bfloat16)
_WITH_32_BIT_WEIGHTS = ("32-true", "16-mixed", "bf16-mixed", "auto")


def widen_trained_weights(model: torch.nn.Module, plan: Plan) -> None:
    """Pretrained weights often come in 16 bits, which round most of a step away. Lightning leaves them so.

    Frozen weights stay as they are where all that trains is wide already, as with an adapter. Otherwise they follow,
    since the model's layers expect each other's dtype.
    """
    if plan.keys.precision not in _WITH_32_BIT_WEIGHTS:
        return
    if any(each.requires_grad and each.dtype in _HALF for each in model.parameters()):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dtype in _HALF:
                tensor.data = tensor.data.float()


def cast_floats(values: Any, dtype: torch.dtype, but: Collection[int] = ()) -> Any:
    """`but` has the ids of the tensors that stay as they are."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and id(tensor) not in but else tensor

    return apply_to_collection(values, torch.Tensor, convert)


def widened(output: Any) -> Any:
    return output.float() if isinstance(output, torch.Tensor) and output.dtype in _HALF else output


def in_one_precision(arguments: tuple[Any, Any], loss: object, half: torch.dtype) -> Any:
    """The output and its target. Real-valued ones meet in 32 bits, unless the loss has layers, which have 16."""
    if not any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in tree_leaves(arguments[1])):
        return arguments
    has_layers = isinstance(loss, torch.nn.Module) and next(loss.parameters(), None) is not None
    return cast_floats(arguments, half if has_layers else torch.float32)


def in_full_precision(device_type: str) -> AbstractContextManager[None]:
    """A mixed precision has turned autocast on, and a true half one has changed the default dtype."""
    is_lowered = torch.is_autocast_enabled(device_type) or torch.get_default_dtype() in _HALF
    return _full_precision(device_type) if is_lowered else nullcontext()


@contextmanager
def _full_precision(device_type: str) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(before, torch.float32))
    try:
        with torch.autocast(device_type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)
