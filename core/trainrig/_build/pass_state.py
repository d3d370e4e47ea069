"""What a forward pass may read and change, noted so that `recompute` can run it again from the same state."""

import operator
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from trainrig._lightning.patches import patched
from trainrig._state import walk
from trainrig._state.generators import GENERATORS, generator_state, set_generator_state
from trainrig._state.walk import Kind

_OF_THE_RUN = (nn.Module, Dataset)
"""An argument may refer to these, and through them to everything in the process."""
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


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
            if name not in _TORCHS_ATTRIBUTES and isinstance(each, (*walk.CONTAINERS, *GENERATORS))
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
    found = walk.parts(list(arguments), lambda part: isinstance(part, _OF_THE_RUN))
    return (each for each in islice(found, 1, None) if type(each) not in walk.ATOMS)


def _accessors(thing: Any) -> Iterator[tuple[Any, Any]]:
    """How to read and write the state that the thing itself has."""
    kind = walk.kind_of(type(thing))
    if kind is Kind.GENERATOR:
        yield partial(generator_state, thing), partial(set_generator_state, thing)
    elif kind is Kind.ARRAY and thing.flags.writeable:
        yield thing.copy, partial(np.copyto, thing)
    elif kind in (Kind.LIST, Kind.DICT):
        yield partial(walk.items, thing), partial(_refill, thing)
    if kind in (Kind.OBJECT, Kind.LIST, Kind.DICT):
        yield lambda: dict(walk.attributes(thing)), partial(_set_attributes, thing)


def _refill(container: Any, items: list[Any]) -> None:
    present = walk.items(container)
    if len(present) != len(items) or not all(map(operator.is_, present, items)):
        walk.refill(container, items)


def _set_attributes(thing: object, values: dict[str, Any]) -> None:
    for name in walk.attributes(thing).keys() - values.keys():
        walk.delete_attribute(thing, name)
    for name, value in values.items():
        walk.set_attribute(thing, name, value)
