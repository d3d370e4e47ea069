"""What a forward pass may read and change, noted so that `recompute` can run it again from the same state."""

import inspect
import logging
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import Dataset

from trainrig._lightning.patches import patched
from trainrig._state.generators import GENERATORS, generator_state, set_generator_state

_CONTAINERS = (OrderedDict, dict, list, set, deque)
_VALUES = (str, bytes, int, float, type(None), type, ModuleType)
_NOT_ENTERED = (torch.Tensor, np.ndarray, *GENERATORS)
_OF_THE_RUN = (nn.Module, Trainer, Dataset, logging.Logger)
"""An argument may refer to these, and through them to everything in the process."""
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
_UNSET = object()


class _Noted(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any


class PassState:
    """The module's buffers and attributes, the generators, and what the arguments hold, such as a cache of keys.

    Tensors are not copied, but for buffers. Containers and objects are put back in place, since others refer to them.
    """

    def __init__(self, module: nn.Module, parts_of_arguments: Sequence[Any]) -> None:
        owners = list(module.modules())
        self._buffers = [
            (owner, name, each.clone()) for owner in owners for name, each in owner.named_buffers(recurse=False)
        ]
        attributes = [(owner, name, each) for owner in owners for name, each in vars(owner).items()]
        self._attributes = [each for each in attributes if isinstance(each[2], int | float | torch.Tensor)]
        held = [
            each
            for _, name, each in attributes
            if name not in _TORCHS_ATTRIBUTES and isinstance(each, (*_CONTAINERS, *GENERATORS))
        ]
        accessors: list[tuple[Any, Any]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        accessors += [pair for each in (*held, *parts_of_arguments) for pair in _accessors(each)]
        self._noted = [_Noted(read, write, read()) for read, write in accessors]

    @contextmanager
    def put_back(self) -> Iterator[None]:
        with ExitStack() as undo:
            for owner, name, copy in self._buffers:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, copy.clone())
            for owner, name, value in self._attributes:
                undo.enter_context(patched(owner, name, value))
            for read, write, value in self._noted:
                undo.callback(write, read())
                write(value)
            yield


def parts_of(arguments: Iterable[Any]) -> Iterator[Any]:
    """The arguments, and whatever they hold in containers and attributes."""
    waiting, seen = list(arguments), set[int]()
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, (*_VALUES, *_OF_THE_RUN)) or inspect.isroutine(each):
            continue
        seen.add(id(each))
        yield each
        if isinstance(each, _NOT_ENTERED):
            continue
        if isinstance(each, (tuple, *_CONTAINERS)):
            waiting += each.values() if isinstance(each, dict) else each
        if hasattr(each, "__dict__"):
            waiting.append(vars(each))
        waiting += _slot_values(each)


def _accessors(thing: Any) -> Iterator[tuple[Any, Any]]:
    """How to read and write the state that the thing itself has. Its `__dict__` is a part of its own."""
    kind: type = type(thing)
    if isinstance(thing, GENERATORS):
        yield partial(generator_state, thing), partial(set_generator_state, thing)
    elif isinstance(thing, np.ndarray):
        if thing.flags.writeable:
            yield thing.copy, partial(np.copyto, thing)
    elif isinstance(thing, _CONTAINERS):
        yield partial(_contents, thing), partial(_refill, thing)
    elif _slots(kind):
        yield partial(_slot_values, thing), partial(_set_slots, thing)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    """With the built-in type's own methods, which a subclass such as transformers' outputs may have disabled."""
    present = _contents(container)
    if len(present) == len(contents) and all(map(operator.is_, present, contents)):
        return
    kind: Any = next(each for each in _CONTAINERS if isinstance(container, each))
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, contents)


@cache
def _slots(kind: type) -> list[Any]:
    declaring = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    return [slot for each in declaring for slot in vars(each).values() if inspect.ismemberdescriptor(slot)]


def _slot_values(thing: object) -> list[Any]:
    kind: type = type(thing)
    return [getattr(thing, slot.__name__, _UNSET) for slot in _slots(kind)]


def _set_slots(thing: object, values: list[Any]) -> None:
    kind: type = type(thing)
    for slot, present, value in zip(_slots(kind), _slot_values(thing), values, strict=True):
        if value is _UNSET and present is not _UNSET:
            slot.__delete__(thing)
        elif value is not present:
            slot.__set__(thing, value)
