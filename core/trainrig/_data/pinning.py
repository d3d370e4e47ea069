"""Puts a batch into memory from which a device can copy it while the host goes on."""

from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection


@runtime_checkable
class _Pinnable(Protocol):
    def pin_memory(self) -> Any: ...


def pinned(batch: Any) -> Any:
    return apply_to_collection(batch, _Pinnable, _pin, allow_frozen=True)


def _pin(thing: _Pinnable) -> Any:
    """Unlike a DataLoader, this passes over what torch cannot pin: a tensor on a device, or an expanded one."""
    if isinstance(thing, torch.Tensor):
        is_dense = thing.layout == torch.strided and not thing.is_nested and 0 not in thing.stride()
        return thing.pin_memory() if thing.is_cpu and is_dense else thing
    return thing.pin_memory()
