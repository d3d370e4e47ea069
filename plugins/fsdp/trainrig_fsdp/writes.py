"""What users' code does to weights by hand, and FSDP alone would drop or get wrong without a word."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainrig import ConfigError
from trainrig_fsdp.layout import own_rows

_REBOUND = (
    "strategy: fsdp cannot follow `tensor.data = new`, and the change would be lost. Write in place, as with "
    "`tensor.data.copy_(new)`, or use strategy: ddp."
)
_log = logging.getLogger("trainrig")


class WriteBack:
    """A unit runs on gathered copies of its weights. What it writes to them, as a clamp does, goes into the shards."""

    def __init__(self, unit: nn.Module, places: list[tuple[nn.Module, str]]) -> None:
        """`places` has the owner and the name of each weight that the unit gathers."""
        self._shards: list[tuple[nn.Module, str, DTensor]] = [(*place, getattr(*place)) for place in places]
        self._gathered: list[tuple[torch.Tensor, int, DTensor]] = []
        unit.register_forward_pre_hook(self._enter)
        unit.register_forward_hook(self._leave, prepend=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, *_: Any) -> None:
        found = ((getattr(owner, name), shard) for owner, name, shard in self._shards)
        self._gathered = [(whole, whole.data_ptr(), shard) for whole, shard in found if whole is not shard]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, *_: Any) -> None:
        # A write through `.data` leaves no trace, and comparing would cost more than copying.
        with torch.no_grad():
            for whole, address, shard in self._gathered:
                if whole.data_ptr() != address:
                    raise ConfigError(_REBOUND)
                shard.to_local().data.copy_(whole[own_rows(len(whole), shard.device_mesh.size(-1))])


def places_of_whole_weights(unit: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (owner, name)
        for owner in unit.modules()
        for name, each in owner.named_parameters(recurse=False)
        if not isinstance(each, DTensor)
    ]


@contextmanager
def guarded_dtensors() -> Iterator[None]:
    """Setting a DTensor's `data` does nothing, and `item` gives a rank's part of a sum as if it were the sum."""

    def set_data(tensor: DTensor, new: Any) -> None:
        # `weight.data -= step` sets it too, to what it is already.
        if not isinstance(new, DTensor) or new.to_local().data_ptr() != tensor.to_local().data_ptr():
            raise ConfigError(_REBOUND)

    def item(tensor: DTensor) -> Any:
        if tensor.device_mesh.size(-1) > 1 and any(each.is_partial() for each in tensor.placements):
            _log.warning(
                "Under fsdp, .item() of a sum, norm or maximum over weights or gradients covers only this rank's "
                "part. Call .full_tensor().item(), on every rank."
            )
        return torch.Tensor.item(tensor)

    guards = {"data": property(vars(torch.Tensor.__base__)["data"].__get__, set_data), "item": item}
    for name, guard in guards.items():
        setattr(DTensor, name, guard)
    try:
        yield
    finally:
        for name in guards:
            delattr(DTensor, name)
