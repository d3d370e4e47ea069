"""Tells whether two batches, or two states, hold the same values."""

import hashlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainrig._ranks.shards import local
from trainrig._state.generators import GENERATORS, generator_state


def digest(value: Any) -> str:
    return hashlib.sha256(repr(_contents(value)).encode()).hexdigest()


def attributes(value: Any) -> dict[str, Any]:
    """What a cache holds, as in a pandas Index, depends on how the object has been used."""
    return {name: each for name, each in vars(value).items() if name != "_cache"}


def _contents(value: Any, depth: int = 16) -> Any:
    if isinstance(value, torch.Tensor):
        return _tensor_contents(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype == object):
        value = value.tolist()
    if isinstance(value, GENERATORS):
        value = generator_state(value)
    if callable(getattr(type(value), "tobytes", None)):
        return hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, str | bytes | int | float | None):
        return value
    if depth and isinstance(value, Mapping):
        return sorted(repr((_contents(key, 1), _contents(item, depth - 1))) for key, item in value.items())
    if depth and isinstance(value, list | tuple | deque):
        return [_contents(item, depth - 1) for item in value]
    if depth and isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, depth - 1)) for item in value)
    if depth and hasattr(value, "__dict__"):
        return _contents(attributes(value), depth - 1)
    kind: Any = type(value)
    return kind.__name__ if kind.__repr__ is object.__repr__ else repr(value)


def _tensor_contents(tensor: torch.Tensor) -> Any:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = local(tensor).detach().cpu()
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_conj()
    return [(each.shape, _hashed(each)) for each in (dense.unbind() if dense.is_nested else [dense])]


def _hashed(tensor: torch.Tensor) -> bytes:
    # A tensor that NumPy has seen can never be resized again, so it gets a copy.
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    copy.view(tensor.shape).copy_(tensor)
    return hashlib.sha256(copy.view(torch.uint8).numpy().data).digest()
