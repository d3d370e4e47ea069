"""Notes what objects hold, and later puts that back in place, since other objects refer to them."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from trainrig._ranks.shards import local
from trainrig._state import walk
from trainrig._state.generators import generator_state, set_generator_state
from trainrig._state.walk import Kind

_DATA = (Dataset, DataLoader, LightningDataModule)
_MOST_ITEMS, _MOST_BYTES = 100_000, 2**24
"""Within data, what is larger is taken for the samples themselves, and is not copied."""


@contextmanager
def rolled_back(roots: Iterable[Any], apart: Iterable[object] = ()) -> Iterator[None]:
    """Whatever the block changes in these objects, or in any that they hold, is undone. Tensors wait on the host."""
    waiting = deque((each, False, True) for each in roots)
    seen = {id(each): each for each in apart}
    captured: deque[tuple[Any, bool, bool]] = deque()  # It may be data, so it comes after what is known not to be.
    with ExitStack() as undo:
        while waiting or captured:
            thing, is_data, is_root = (waiting or captured).popleft()
            kind = walk.kind_of(type(thing))
            if kind is Kind.ATOM or id(thing) in seen or (is_data and _is_large(thing, kind)):
                continue
            seen[id(thing)], is_data = thing, is_data or issubclass(type(thing), _DATA)
            if kind is Kind.TENSOR:
                undo.enter_context(_tensor_kept(thing))
                continue
            captured += ((each, True, False) for each in _captured_by(thing))
            if type(thing) is CellType:
                with suppress(ValueError):  # Its variable has no value yet.
                    undo.callback(setattr, thing, "cell_contents", thing.cell_contents)
                    captured.append((thing.cell_contents, True, False))
            if kind is Kind.OBJECT and not is_root and walk.is_client(thing):
                continue
            if kind is Kind.OF_THE_RUN and (is_root or issubclass(type(thing), _DATA)):
                kind = Kind.OBJECT
            for read, write in accessors(thing, kind):
                undo.callback(write, read())
            held = walk.items(thing) if kind in (Kind.LIST, Kind.DICT, Kind.TUPLE) else []
            held += walk.attributes(thing).values() if kind in (Kind.LIST, Kind.DICT, Kind.OBJECT) else ()
            waiting += ((each, is_data, False) for each in held)
            if isinstance(thing, DataLoader):  # Its persistent workers have state of their own, so others load.
                vars(thing)["_iterator"] = None
        yield


def accessors(thing: Any, kind: Kind) -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to read and write the state that the thing itself has."""
    if kind is Kind.GENERATOR:
        yield partial(generator_state, thing), partial(set_generator_state, thing)
    elif kind is Kind.ARRAY and thing.flags.writeable:
        yield thing.copy, partial(np.copyto, thing)
    elif kind in (Kind.LIST, Kind.DICT):
        yield partial(walk.items, thing), partial(_refill, thing)
    if kind in (Kind.OBJECT, Kind.LIST, Kind.DICT):
        yield lambda: dict(walk.attributes(thing)), partial(_set_attributes, thing)


def _captured_by(thing: object) -> Iterable[Any]:
    """What a function of the user's works on, as a forward hook does."""
    if type(thing) is partial:
        return thing.func, thing.args, thing.keywords
    function = thing.__func__ if type(thing) is MethodType else thing
    if type(function) is not FunctionType:
        return ()
    module = function.__globals__.get("__name__", "")  # A wrapper has the `__module__` of what it wraps.
    if walk.is_library(module) or module.startswith(walk.FRAMEWORKS):
        return ()
    return getattr(thing, "__self__", None), *(function.__closure__ or ())


def _is_large(thing: Any, kind: Kind) -> bool:
    if kind in (Kind.ARRAY, Kind.TENSOR):
        return walk.bytes_in(thing) > _MOST_BYTES
    return kind in (Kind.LIST, Kind.DICT, Kind.TUPLE) and walk.base_of(thing).__len__(thing) > _MOST_ITEMS


@contextmanager
def _tensor_kept(tensor: torch.Tensor) -> Iterator[None]:
    """A parameter has no gradient meanwhile, so that a backward pass cannot add to it."""
    with ExitStack() as undo:
        if torch.nn.parameter.is_lazy(tensor):
            yield
            return
        if isinstance(tensor, torch.nn.Parameter):
            undo.callback(setattr, tensor, "grad", tensor.grad)
            undo.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.grad = None
        own = local(tensor.data)
        is_plain = type(own) is torch.Tensor and own.layout == torch.strided and not own.is_meta
        if is_plain and own.untyped_storage().nbytes():  # FSDP frees that of a gathered parameter.
            undo.callback(_put_values, tensor, own, own.to("cpu", copy=True))
        yield


def _put_values(tensor: torch.Tensor, own: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(own.is_inference()):
        if not own.cpu().equal(values) and 0 not in own.stride():
            own.copy_(values)
        if local(tensor) is tensor and tensor.data_ptr() != own.data_ptr():
            tensor.data = own


def _refill(container: Any, items: list[Any]) -> None:
    present = walk.items(container)
    if len(present) != len(items) or not all(map(operator.is_, present, items)):
        walk.refill(container, items)


def _set_attributes(thing: object, values: dict[str, Any]) -> None:
    for name in walk.attributes(thing).keys() - values.keys():
        walk.delete_attribute(thing, name)
    for name, value in values.items():
        walk.set_attribute(thing, name, value)
