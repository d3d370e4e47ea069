"""What a forward pass may read and change, noted so that `recompute` can run it again from the same state."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from trainrig._data.held import has_no_generator_to_keep, held_by, own_generators_among
from trainrig._lightning.patches import patched
from trainrig._state import walk
from trainrig._state.generators import GENERATORS
from trainrig._state.rollback import accessors

_NOT_ENTERED = (nn.Module, Dataset)
"""An argument may refer to these, and through them to everything in the process."""
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


class _Noted(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any


class ForwardState:
    """The module's buffers and attributes, the generators, and what the arguments hold, such as a cache of keys.

    Tensors are not copied, but for buffers. Containers and objects are put back in place, since others refer to them.
    """

    def __init__(self, module: nn.Module, others: Sequence[Any]) -> None:
        """`others` are the parts of its arguments, and the generators that it reaches indirectly."""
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
        pairs: list[tuple[Any, Any]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        pairs += [pair for each in (*held, *others) for pair in accessors(each, walk.kind_of(type(each)))]
        self._noted = [_Noted(read, write, read()) for read, write in pairs]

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


def generators_reached(module: nn.Module) -> list[Any]:
    """Through its attributes' own parts, and the globals, classes and closures of its code."""
    owners = list(module.modules())
    attributes = [each for owner in owners for name, each in vars(owner).items() if name not in _TORCHS_ATTRIBUTES]
    holders = [*dict.fromkeys(map(type, owners)), *(each for each in attributes if type(each) not in walk.ATOMS)]
    return own_generators_among(held_by(*holders, skips=has_no_generator_to_keep))


def held_by_arguments(arguments: Iterable[Any]) -> Iterator[Any]:
    """The arguments, and whatever they hold in containers and attributes."""
    found = walk.parts(list(arguments), lambda part: isinstance(part, _NOT_ENTERED))
    return (each for each in islice(found, 1, None) if type(each) not in walk.ATOMS)
