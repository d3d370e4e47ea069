"""Tells whether two batches, or two states, hold the same values."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> str:
    return hashlib.sha256(repr(_contents(value)).encode()).hexdigest()


def _contents(value: Any, depth: int = 16) -> Any:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        parts = dense.unbind() if dense.is_nested else [dense]
        return [hashlib.sha256(each.contiguous().view(-1).view(torch.uint8).numpy().data).digest() for each in parts]
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, str | bytes | int | float | None):
        return value
    if depth and isinstance(value, Mapping | list | tuple):
        return [_contents(item, depth - 1) for item in (value.values() if isinstance(value, Mapping) else value)]
    if depth and hasattr(value, "__dict__"):
        return _contents(vars(value), depth - 1)
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
