"""Lets any constructor build a model that no rank could hold, with the weights that it gives on one process.

All ranks run the constructor under one seed. Beyond a budget, the oldest parameters are parked: each rank keeps only
the rows that FSDP will give it. When the code comes back to one, the ranks gather it, and park it again later.
"""

import copy
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from trainrig import ConfigError
from trainrig_fsdp import FsdpOptions
from trainrig_fsdp.absent import Absent, stand_in
from trainrig_fsdp.layout import host_group, own_rows, shards_in

_FEWEST_PARKED = 256
"""Elements. A smaller parameter is not worth a collective."""
_NEVER_PARKED = 2
"""The newest parameters, which their layer has yet to initialise."""
_ALL_DONE = -1


def construct(build: Callable[[], nn.Module], options: FsdpOptions) -> nn.Module:
    built: list[nn.Module] = []
    with parking(options, built):
        built.append(build())
    return built[0]


@contextmanager
def parking(options: FsdpOptions, models: Sequence[nn.Module]) -> Iterator[None]:
    """At the end, only the parameters of `models` stay parked. Nothing else would get them back in time."""
    if not options.build_megabytes or shards_in(options.replicas) == 1:
        yield
        return
    stock: Any = nn.Parameter
    pool, deepcopy, new = _Pool(options), stock.__deepcopy__, stock.__new__

    def from_values(cls: Any, data: Any = None, requires_grad: bool = True, *_: Any, **__: Any) -> Any:
        return new(cls, data.data if isinstance(data, _OfPool) else data, requires_grad)

    def watched_copy(self: nn.Parameter, memo: dict[int, Any]) -> nn.Parameter:
        copied: nn.Parameter = deepcopy(self, memo)
        pool.add(copied)  # A copied layer registers nothing.
        return copied

    with (
        patch.multiple(nn.Parameter, __deepcopy__=watched_copy, __new__=staticmethod(from_values)),
        nn.modules.module.register_module_parameter_registration_hook(lambda _, __, each: pool.add(each)),
    ):
        yield
    pool.fetch_all_but([each for model in models for each in model.parameters()])


def take_own_rows(parameters: Iterable[nn.Parameter]) -> None:
    """For `fully_shard`, which reads no others. Those are left unset, so no rank is asked and no memory is touched."""
    for parameter in parameters:
        if isinstance(parameter, Parked):
            place = vars(parameter).pop("place")
            values = place.whole
            if values is None:
                values = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
                values[own_rows(len(values), place.pool.shards)] = place.rows
            parameter.become(values, nn.Parameter)


def agree_on_end(parameters: Iterable[nn.Parameter]) -> None:
    """Before sharding. A rank that is still asking for a parameter gets an error, where it would wait for ever."""
    for pool in dict.fromkeys(each.place.pool for each in parameters if isinstance(each, Parked)):
        pool.agree(_ALL_DONE, has_whole=True)
        pool.whole.clear()


@dataclass
class _Place:
    pool: "_Pool"
    number: int
    rows: torch.Tensor
    whole: torch.Tensor | None
    """Where the user's code has a view of the values, through which it may change them."""


class _Pool:
    def __init__(self, options: FsdpOptions) -> None:
        self.shards = shards_in(options.replicas)
        self._group = host_group("building", self.shards)
        self._budget = options.build_megabytes * 10**6
        self._numbers = count()
        self.whole: dict[int, tuple[nn.Parameter, int]] = {}
        """With their sizes, oldest first. They are held, so that the ranks' garbage collectors decide nothing."""
        self.absent: weakref.WeakValueDictionary[int, Absent] = weakref.WeakValueDictionary()

    def add(self, parameter: nn.Parameter) -> None:
        if type(parameter) is nn.Parameter and parameter.numel() >= _FEWEST_PARKED:
            self.whole[id(parameter)] = parameter, parameter.numel() * parameter.element_size()
            self.trim()

    def trim(self) -> None:
        while len(self.whole) > _NEVER_PARKED and sum(size for _, size in self.whole.values()) > self._budget:
            parameter, _ = self.whole.pop(next(iter(self.whole)))
            is_dense = parameter.layout == torch.strided and parameter.is_contiguous()
            if type(parameter) is nn.Parameter and parameter.is_cpu and is_dense and parameter.dim():
                self._park(parameter)

    def _park(self, parameter: Any) -> None:
        shape, dtype, offset, stride = parameter.shape, parameter.dtype, parameter.storage_offset(), parameter.stride()
        own = own_rows(shape[0], self.shards)
        rows, storage = parameter.data[own].clone(), weakref.ref(parameter.untyped_storage())
        parameter.data = stand_in(shape, dtype)
        whole = None
        # One that cannot be resized is a mapped file, which other parameters share without being views of this one.
        if (shared := storage()) is not None and shared.resizable():
            whole = torch.empty(0, dtype=dtype, device="cpu").set_(shared, offset, shape, stride)
            rows = whole[own]
        parameter.__class__ = Parked
        parameter.place = _Place(self, next(self._numbers), rows, whole)
        self.absent[id(parameter)] = parameter

    def gather(self, place: _Place, shape: torch.Size) -> torch.Tensor:
        if self.agree(place.number, has_whole=place.whole is not None):
            assert place.whole is not None
            return place.whole
        values = torch.empty(shape, dtype=place.rows.dtype, device="cpu") if place.whole is None else place.whole
        values[own_rows(shape[0], self.shards)] = place.rows
        for rank, rows in enumerate(values.chunk(self.shards)):
            dist.broadcast(rows.view(-1).view(torch.uint8), group=self._group, group_src=rank)
        return values

    def agree(self, number: int, *, has_whole: bool) -> bool:
        """Whether every rank has the whole parameter."""
        extremes = torch.tensor([number, -number, has_whole], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MIN, group=self._group)
        lowest, highest_negated, all_have_whole = extremes.tolist()
        if lowest != -highest_negated:
            raise ConfigError(
                "the ranks use different weights while the model is built, and each holds only a part of them. Run the "
                "same code on every rank, or build the model whole, with strategy.args.build_megabytes: 0."
            )
        return bool(all_have_whole)

    def fetch_all_but(self, parameters: list[nn.Parameter]) -> None:
        kept = set(map(id, parameters))
        if any(isinstance(each, Absent) and id(each) not in kept for each in self.absent.values()):
            gc.collect()  # So that all ranks have the same ones.
        for each in [each for each in self.absent.values() if id(each) not in kept]:
            if isinstance(each, Absent):
                each.fetch()
        self.whole = {key: each for key, each in self.whole.items() if key in kept}
        self.trim()


class _OfPool(Absent):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.fetch()
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fetch()
        return self.__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<a parameter of shape {tuple(self.shape)}, which the ranks hold in parts>"

    @classmethod
    def shortcut(cls, name: str, args: Sequence[Any]) -> Any:
        """`state_dict` and `load_state_dict` ask no other rank."""
        parameter = _parameter_behind(args[0]) if args else None
        if parameter is None:
            return None
        if name == "detach":
            detached = stand_in(parameter.shape, parameter.dtype).as_subclass(_Detached)
            detached.parameter = parameter
            parameter.place.pool.absent[id(detached)] = detached
            return detached
        if name == "copy_" and len(args) == 2 and getattr(args[1], "shape", None) == parameter.shape:
            if _parameter_behind(args[1]) is parameter:
                return args[0]
            place, source = parameter.place, args[1]
            with torch.no_grad():
                if place.whole is None:
                    place.rows.copy_(source[own_rows(len(source), place.pool.shards)])
                else:
                    place.whole.copy_(source[:])
            return args[0]
        return None


class Parked(_OfPool, nn.Parameter):
    place: _Place

    def fetch(self) -> None:
        place = vars(self).pop("place")
        self.become(place.pool.gather(place, self.shape), nn.Parameter)
        place.pool.whole[id(self)] = self, self.numel() * self.element_size()

    @property
    def after_use(self) -> Callable[[], None]:
        return self.place.pool.trim


class _Detached(_OfPool):
    """What `detach` gives for a parked parameter. Once it is used, it is a view of that."""

    parameter: nn.Parameter

    def fetch(self) -> None:
        self.become(vars(self).pop("parameter").data, torch.Tensor)


def _parameter_behind(tensor: object) -> Parked | None:
    parameter = tensor.parameter if isinstance(tensor, _Detached) else tensor
    return parameter if isinstance(parameter, Parked) else None
