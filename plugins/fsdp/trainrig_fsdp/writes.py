"""What users' code does to weights by hand, and FSDP alone would drop or get wrong without a word."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from trainrig import ConfigError
from trainrig_fsdp.layout import own_rows

_REBOUND = (
    "strategy: fsdp cannot follow `tensor.data = new`, and the change would be lost. Write in place, as with "
    "`tensor.data.copy_(new)`, or use strategy: ddp."
)
_READ_ALONE = (
    "strategy: under fsdp, a sum, norm or maximum over weights or gradients needs the parts of all ranks, and not all "
    "of them asked for it. Call .item() or .full_tensor() on every rank, and then use the number where you like."
)
_READERS = ("item", "tolist", "__float__", "__int__", "__bool__")
_LONGEST_WAIT = 300
"""Seconds. Ranks that run the same hook are never so far apart."""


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
def guarded_dtensors(group: dist.ProcessGroup, timeout: float) -> Iterator[None]:
    """Setting a DTensor's `data` does nothing, and `item` gives a rank's part of a sum as if it were the sum.

    `group` has all ranks, on gloo. They meet there to read a sum, so that one that reads alone fails and does not hang.
    """

    def set_data(tensor: DTensor, new: Any) -> None:
        # `weight.data -= step` sets it too, to what it is already.
        if not isinstance(new, DTensor) or new.to_local().data_ptr() != tensor.to_local().data_ptr():
            raise ConfigError(_REBOUND)

    def reader(stock: Callable[[torch.Tensor], Any]) -> Callable[[DTensor], Any]:
        def read(tensor: DTensor) -> Any:
            if tensor.device_mesh.size(-1) == 1 or not any(each.is_partial() for each in tensor.placements):
                return stock(tensor)
            try:
                dist.monitored_barrier(group, timedelta(seconds=min(timeout, _LONGEST_WAIT)))
            except RuntimeError as error:
                raise ConfigError(_READ_ALONE) from error
            return stock(tensor.detach().full_tensor())  # type: ignore[attr-defined]

        return read

    guards: dict[str, Any] = {name: reader(getattr(torch.Tensor, name)) for name in _READERS}
    guards["data"] = property(vars(torch.Tensor.__base__)["data"].__get__, set_data)
    for name, guard in guards.items():
        setattr(DTensor, name, guard)
    try:
        yield
    finally:
        for name in guards:
            delattr(DTensor, name)
