"""Reads and writes what an object holds, without calling any of its own code."""

import dis
import inspect
import logging
import random
import socket
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache
from io import IOBase
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from trainrig._base.errors import ConfigError
from trainrig._base.libraries import is_library_file
from trainrig._base.signatures import signature
from trainrig._state.generators import GENERATORS

T = TypeVar("T")


class Kind(Enum):
    ATOM = auto()
    TUPLE = auto()
    LIST = auto()
    """A deque or a set too."""
    DICT = auto()
    OBJECT = auto()
    """One whose whole state is in its attributes."""
    ARRAY = auto()
    TENSOR = auto()
    GENERATOR = auto()
    """Of random numbers."""
    ITERATOR = auto()
    TABLE = auto()
    """Of pandas."""
    OF_THE_RUN = auto()
    """A Trainer, a logger or a loader, which each process makes for itself."""
    OPAQUE = auto()


CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
ATOMS = frozenset({type(None), bool, int, float, str})
FRAMEWORKS = ("lightning.", "lightning_fabric.", "pytorch_lightning.", "trainrig.")
_TORCHS_MACHINERY = ("torch._", "torch.distributed.", "torch.cuda.", "torch.profiler.", "torch.utils.hooks")
_NOT_ENTERED = ("pandas", "omegaconf", "tqdm", "rich", "threading", "queue", "multiprocessing", "concurrent", "wandb")
"""Packages whose objects keep caches or handles in their attributes."""
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MOST_PARTS_OF_CLIENT = 300
_MOST_SMALL_PARTS, _MOST_SMALL_BYTES = 2_000, 2**18
_caches: list[Any] = []


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answer for each class, but not for ever, since users' modules are imported anew."""
    _caches.append(cached := lru_cache(maxsize=4096)(function))
    return cached


def forget_classes() -> None:
    """A class that a function defines may hold a model in a closure, and with it loaders and their workers."""
    for each in _caches:
        each.cache_clear()


@per_class
def kind_of(cls: type) -> Kind:
    if cls in ATOMS:
        return Kind.ATOM
    for kind, bases in (
        (Kind.TENSOR, torch.Tensor),
        (Kind.OPAQUE, (np.memmap, np.ma.MaskedArray, random.SystemRandom, Enum, PurePath, type, torch.Size)),
        (Kind.ARRAY, np.ndarray),
        (Kind.GENERATOR, GENERATORS),
        (Kind.DICT, dict),
        (Kind.LIST, CONTAINERS),
        (Kind.TUPLE, tuple),
        (Kind.OF_THE_RUN, (DataLoader, IterableDataset, logging.Logger, logging.Handler)),
    ):
        if issubclass(cls, bases):
            return kind
    names = {each.__name__ for each in cls.__mro__ if each.__module__.startswith((*FRAMEWORKS, "torch."))}
    is_machinery = cls.__module__.startswith((*FRAMEWORKS, *_TORCHS_MACHINERY))
    if names & {"Trainer", "Logger", "Strategy", "Profiler", "LightningOptimizer"} or (
        is_machinery and names.isdisjoint({"Module", "Callback", "LightningDataModule", "Sampler"})
    ):
        return Kind.OF_THE_RUN
    if cls.__module__.startswith("pandas") and cls.__name__ in ("DataFrame", "Series"):
        return Kind.TABLE
    is_built_in_iterator = hasattr(cls, "__next__") and not (_is_python(cls) or issubclass(cls, IOBase))
    if is_built_in_iterator or "_BaseDataLoaderIter" in names:
        return Kind.ITERATOR
    return Kind.OBJECT if _is_python(cls) and cls.__module__.partition(".")[0] not in _NOT_ENTERED else Kind.OPAQUE


def _is_python(cls: type) -> bool:
    """Whether none of its state lies in memory that only compiled code can read."""
    bases = [each for each in cls.__mro__[:-1] if each.__module__ != "typing"]
    return bool(bases) and all(
        each.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and isinstance(vars(each).get("__new__"), staticmethod | None)
        for each in bases
        if each is not SimpleNamespace  # It is compiled, but has nothing beside its `__dict__`.
    )


def own_dict(thing: object) -> dict[str, Any]:
    """Its `__dict__` itself, or an empty stand-in."""
    return object.__getattribute__(thing, "__dict__") if type(thing).__dictoffset__ else {}


@per_class
def _slots(cls: type) -> dict[str, Any]:
    declaring = [each for each in cls.__mro__ if "__slots__" in vars(each)]
    return {name: slot for each in declaring for name, slot in vars(each).items() if inspect.ismemberdescriptor(slot)}


def attributes(thing: object) -> dict[str, Any]:
    """Its `__dict__` and slots. The result may be the `__dict__` itself, so do not change it."""
    if not (slots := _slots(type(thing))):
        return own_dict(thing)
    found = dict(own_dict(thing))
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(thing)
        except AttributeError:  # It has not been set.
            continue
    return found


def set_attribute(thing: object, name: str, value: Any) -> None:
    cls: type = type(thing)
    if slot := _slots(cls).get(name):
        slot.__set__(thing, value)
    else:
        own_dict(thing)[name] = value


def delete_attribute(thing: object, name: str) -> None:
    cls: type = type(thing)
    if name in attributes(thing):
        _slots(cls)[name].__delete__(thing) if name in _slots(cls) else own_dict(thing).pop(name)


def base_of(container: object) -> Any:
    """The built-in type, whose methods work where a subclass has changed or disabled its own."""
    return next(each for each in (*CONTAINERS, tuple) if issubclass(type(container), each))


def items(container: Any) -> list[Any]:
    """For a dict, its keys and then its values."""
    base = base_of(container)
    return [*base.keys(container), *base.values(container)] if issubclass(base, dict) else [*base.__iter__(container)]


def pairs(dict_items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(dict_items, dict_items[len(dict_items) // 2 :], strict=False)


def refill(container: Any, new_items: list[Any]) -> None:
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in pairs(new_items):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, new_items)


def length_of(value: Any) -> int | None:
    """Of a container or an array."""
    kind = kind_of(type(value))
    if kind in (Kind.ARRAY, Kind.TENSOR):
        return len(value) if value.ndim else None
    return len(items(value)) if kind in (Kind.LIST, Kind.TUPLE, Kind.DICT) else None


def never(part: object) -> bool:
    return False


def parts(value: Any, skips: Callable[[Any], bool] = never) -> Iterator[Any]:
    """The value and all that it holds, nearest first. Each object comes once, and `skips` leaves one out."""
    waiting, seen = deque([iter([value])]), set[int]()
    while waiting:
        for part in waiting.popleft():
            kind = kind_of(type(part))
            if kind is not Kind.ATOM and (id(part) in seen or skips(part)):
                continue
            seen.add(id(part))
            yield part
            if kind is Kind.OBJECT:
                waiting.append(iter(attributes(part).values()))
            elif kind in (Kind.LIST, Kind.TUPLE, Kind.DICT):
                waiting.append(iter(dict.values(part)) if kind is Kind.DICT else base_of(part).__iter__(part))
                waiting.append(iter(own_dict(part).values()))


def is_library(module: str) -> bool:
    return is_library_file(str(getattr(sys.modules.get(module), "__file__", "")))


def is_client(thing: object) -> bool:
    """A library's object around a connection, a file or a thread. Its other attributes belong to that, as tokens do."""
    cls = type(thing)
    if not is_library(cls.__module__) or issubclass(cls, torch.nn.Module | Dataset):
        return False
    held = {type(each) for each in islice(parts(thing), _MOST_PARTS_OF_CLIENT)}
    return any(issubclass(x, IOBase | socket.socket) or x.__module__ in ("_thread", "threading", "queue") for x in held)


def is_large(value: Any, skips: Callable[[Any], bool] = never) -> bool:
    found = list(islice(parts(value, skips), _MOST_SMALL_PARTS))
    arrays = [each for each in found if kind_of(type(each)) in (Kind.ARRAY, Kind.TENSOR)]
    frames = [each for each in found if kind_of(type(each)) is Kind.TABLE]
    size = sum(map(bytes_in, arrays)) + sum(8 * each.size for each in frames)
    return len(found) == _MOST_SMALL_PARTS or size > _MOST_SMALL_BYTES


def bytes_in(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return array.nbytes
    return 0 if torch.nn.parameter.is_lazy(array) else int(array.numel() * array.element_size())


def may_hold(present: Any, array: np.ndarray[Any, Any], *, may_be_view: bool) -> bool:
    """Through a view, we would write into other data."""
    if kind_of(type(present)) is not Kind.ARRAY or not present.flags.writeable:
        return False
    return (may_be_view or present.base is None) and (present.shape, present.dtype) == (array.shape, array.dtype)


def functions_of(classes: Iterable[type]) -> Iterator[CodeType]:
    """The code of their methods and properties, and of the functions defined in those."""
    members = [each for cls in classes for each in vars(cls).values()]
    members += [part for each in members if isinstance(each, property) for part in (each.fget, each.fset)]
    return code_in(members + [each.__func__ for each in members if type(each) in (staticmethod, classmethod)])


def code_in(members: Iterable[Any]) -> Iterator[CodeType]:
    waiting = [inspect.unwrap(each).__code__ for each in members if _is_function(each)]
    while waiting:
        yield (code := waiting.pop())
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]


def _is_function(member: object) -> bool:
    return type(member) is FunctionType and type(inspect.unwrap(member)) is FunctionType


_STORE_ATTR, _EXTENDED_ARG = dis.opmap["STORE_ATTR"], dis.opmap["EXTENDED_ARG"]


def assigned_by(code: CodeType) -> set[str]:
    """The attributes that it sets. `dis` would take twenty times as long."""
    names, high = set(), 0
    for operation, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == _STORE_ATTR:
            names.add(code.co_names[high | argument])
        high = (high | argument) << 8 if operation == _EXTENDED_ARG else 0
    return names


@per_class
def inherited_attributes(cls: type) -> frozenset[str]:
    """Those that torch, Lightning or we manage in a module, a callback or a DataModule."""
    bases = [each for each in cls.__mro__ if _is_framework(each)]
    names = {name for base in bases for name in _assigned_in(base)}
    if issubclass(cls, torch.nn.Module):
        names |= vars(torch.nn.Module()).keys()
    return frozenset(
        names - {"_hparams"} | {"log", "log_dict", "_hparams_initial", "_hparams_name"} if bases else names
    )


def _is_framework(cls: type) -> bool:
    is_metric_base = cls.__module__ in ("torchmetrics.metric", "torchmetrics.collections")
    is_of_theirs = cls.__module__.startswith((*FRAMEWORKS, "torch.nn.", "torch._dynamo.", "torch.distributed."))
    return is_metric_base or (is_of_theirs and not issubclass(cls, Sampler))  # Nothing else saves a sampler's epoch.


@per_class
def _assigned_in(cls: type) -> frozenset[str]:
    return frozenset(name for code in functions_of([cls]) for name in assigned_by(code))


def is_stateful(thing: Any) -> bool:
    kind: Any = type(thing)
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict") and _needs_no_arguments(kind)


@per_class
def _needs_no_arguments(kind: Any) -> bool:
    """Some libraries' streams have a `state_dict` that only their own loader can call."""
    method = getattr(kind, "state_dict", None)
    parameters = list(signature(method).parameters.values())[1:] if inspect.isfunction(method) else []
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters
    )


def require_stateful(thing: Any, name: str) -> Any:
    if not is_stateful(thing):
        raise ConfigError(
            f"checkpoint.attributes: there is no object in {name} to load its saved state_dict into. "
            "Make it in the constructor or in setup."
        )
    return thing
