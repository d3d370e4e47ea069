"""Looks at what an object holds, to tell whether it has changed. None of the user's code is called."""

import array
import gc
import logging
import random
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from io import IOBase
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from trainrig._base.libraries import is_library_file
from trainrig._registry.imports import ALIAS
from trainrig._state.generators import GENERATORS, LONGEST_SEARCHED, own_generators
from trainrig._state.walk import Kind, is_client, kind_of, never, per_class

_ATOMS = (str, bytes, int, float, type(None), range, PurePath, np.generic)
_UNENTERED = (
    *(torch.Tensor, *GENERATORS, LightningModule, Trainer),
    *(ModuleType, CodeType, FrameType, BuiltinFunctionType, IOBase, logging.Logger, weakref.ref),
)
_MOST_PARTS, _MOST_BYTES = 100_000, 256 * 2**20
_OUTLINE_PARTS, _OUTLINE_ITEMS = 5_000, 256
_GLIMPSED_VALUES, _GLIMPSED_ITEMS = 64, 16


class Checksum(NamedTuple):
    value: int
    is_complete: bool
    """False where there was too much to read, or a way to the model, so that a change may go unseen."""


def checksum(*holders: object) -> Checksum:
    value, room, is_complete, count = 0, _MOST_BYTES, True, 0
    for part in islice(_walk(holders, _MOST_PARTS, never), _MOST_PARTS):
        count += 1
        if isinstance(part, np.ndarray | torch.Tensor) and not isinstance(part, np.memmap):
            values = _as_array(part)
            if values is not None and values.nbytes <= room:
                room, value = room - values.nbytes, zlib.crc32(np.ascontiguousarray(values).data, value)
            else:
                is_complete, value = False, zlib.crc32(repr(glimpse(part)).encode(), value)
        is_complete &= not isinstance(part, LightningModule | Trainer)
        value = zlib.crc32(_mark(part).encode(errors="replace"), value)
    return Checksum(value, is_complete and count < _MOST_PARTS)


def held_by(*holders: object, skips: Callable[[object], bool] = never) -> list[object]:
    """Attributes, items, closures and the globals that the user's code names, nearest first. Long lists are sampled."""
    return list(islice(_walk(holders, _OUTLINE_ITEMS, skips), _OUTLINE_PARTS))


def outline(parts: list[object]) -> list[str]:
    """A text for each part, and for a sample of each array's values. A generator's state is left out."""
    marks = [_mark(part) for part in parts]
    arrays = [part for part in parts if isinstance(part, np.ndarray | torch.Tensor) and not isinstance(part, np.memmap)]
    for each in arrays:
        marks += map(repr, _spread(each, min(_OUTLINE_PARTS // len(arrays) + 1, _OUTLINE_ITEMS)))
    return marks


def glimpse(value: Any, depth: int = 6) -> list[Any]:
    """A few numbers and texts from all over a batch or a column. It is cheap enough for every step."""
    if isinstance(value, torch.Tensor | np.ndarray):
        values = _spread(value, _GLIMPSED_VALUES)
        return glimpse(values, depth) if isinstance(value, np.ndarray) and value.dtype.hasobject else values
    if isinstance(value, _ATOMS):
        return [value]
    if not isinstance(value, list | tuple):
        value = list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())
    items = value[:: len(value) // _GLIMPSED_ITEMS + 1] if depth else ()
    return [each for item in items for each in glimpse(item, depth - 1)]


def checksum_of_glimpse(*values: Any) -> int:
    return zlib.crc32(repr([glimpse(each, depth=8) for each in values]).encode())


def is_live_iterator(part: object) -> bool:
    """One of Python's own, such as a generator or an open file, whose place cannot be seen."""
    if isinstance(part, IOBase):
        return not part.closed and part.readable()
    return isinstance(part, Iterator) and not hasattr(part, "__dict__")


def is_users_code(code: CodeType, names: Mapping[str, Any]) -> bool:
    """`names` are the globals of its module."""
    is_library = code.co_filename.startswith("<frozen") or is_library_file(code.co_filename)
    return not is_library and not str(names.get("__name__")).startswith("trainrig.")


def shared_generators() -> dict[str, Any]:
    python, numpy = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    return {"python": python, "numpy": numpy, "torch": torch.default_generator}


def own_generators_among(parts: list[object]) -> list[Any]:
    shared = shared_generators().values()
    found = [part for part in parts if isinstance(part, GENERATORS) and not isinstance(part, random.SystemRandom)]
    return [each for each in found if not any(each is one for one in shared)]


def hidden_generators(*holders: object, skips: Callable[[object], bool] = never) -> list[Any]:
    """The generators that these reach through globals and closures, where no watch looks."""
    if not (found := own_generators_among(held_by(*holders, skips=skips))):
        return []
    in_sight = set(map(id, own_generators(*holders)))
    return [each for each in found if id(each) not in in_sight]


def has_no_generator_to_keep(part: Any) -> bool:
    """A long container holds samples, and a client's generator makes ids that must not come again."""
    if type(part) in (list, tuple, dict, set):
        return len(part) > LONGEST_SEARCHED
    return kind_of(type(part)) is Kind.OBJECT and is_client(part)


def named_by(code: object) -> list[tuple[str, object]]:
    """The attributes of a user's class, or the globals that a user's function names, by their dotted names."""
    if issubclass(type(code), type):
        kinds = filter(_is_users_class, cast(type, code).__mro__)
        members = [(kind.__name__, *each) for kind in kinds for each in vars(kind).items()]
        # Of the special names only the methods, since Python adds caches of its own there.
        return [(f"{of}.{name}", x) for of, name, x in members if type(x) is FunctionType or not name.startswith("__")]
    if type(code) is not FunctionType or not is_users_code(code.__code__, code.__globals__):
        return []
    found, scopes, names = [], [code.__globals__], _names_in(code.__code__)
    for scope in scopes:
        module = str(scope.get("__name__"))
        prefix = "" if module.startswith(ALIAS) else f"{module}."  # An alias changes when the project is moved.
        found += (named := [(prefix + name, scope[name]) for name in names if name in scope])
        for inner in (vars(each) for _, each in named if _is_users_module(each)):
            scopes += [] if any(inner is each for each in scopes) else [inner]
    return found


def _walk(holders: tuple[object, ...], most_items: int, skips: Callable[[object], bool]) -> Iterator[object]:
    seen: dict[int, object] = {}
    waiting = deque(holders)
    while waiting:
        part = waiting.popleft()
        if type(part) in weakref.ProxyTypes:  # Even `isinstance` fails on a dead one.
            continue
        if isinstance(part, _ATOMS):
            yield part
        elif id(part) not in seen and not skips(part):
            seen[id(part)] = part  # It is kept, so that its id stays its own.
            yield part
            if len(waiting) < _MOST_PARTS:
                waiting += _inside(part, most_items)


def _inside(part: Any, most: int) -> list[object]:
    if type(part) is BuiltinFunctionType and isinstance(part.__self__, GENERATORS):
        return [part.__self__]
    if isinstance(part, _UNENTERED) or is_live_iterator(part):
        return []
    if isinstance(part, np.ndarray):
        return _spread(part, most) if part.dtype.hasobject else []
    if isinstance(part, type):
        return [each for _, each in named_by(part)]
    if isinstance(part, FunctionType):
        own = [*(part.__defaults__ or ()), *(part.__kwdefaults__ or {}).values(), *vars(part).values()]
        of_user = own if is_users_code(part.__code__, part.__globals__) else []
        return [*(part.__closure__ or ()), *(each for _, each in named_by(part)), *of_user]
    if type(part) in (list, tuple):
        return list(part[:: len(part) // most + 1])
    if type(part) in (dict, set, frozenset, deque):
        return list(islice(part.values() if isinstance(part, dict) else part, most))
    getattr(part, "__dict__", None)  # Python makes it on first use, which would look like a change later.
    return gc.get_referents(part)[:most]


@per_class
def _is_users_class(kind: type) -> bool:
    """It may have no methods, or only those that a library has wrapped, as torch does an optimizer's `step`."""
    if kind.__module__ == "__main__" or _is_users_module(sys.modules.get(kind.__module__)):
        return True
    methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
    return any(is_users_code(each.__code__, each.__globals__) for each in methods)


def _is_users_module(module: object) -> bool:
    """A folder without an `__init__.py` has no file."""
    names = vars(module) if type(module) is ModuleType else {}
    place = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
    return place is not None and not is_library_file(place) and str(names["__name__"]).partition(".")[0] != "trainrig"


def _names_in(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return [*code.co_names, *inner]


def _mark(part: object) -> str:
    if isinstance(part, bytes | bytearray | array.array):
        return str(zlib.crc32(part))
    if isinstance(part, _ATOMS):
        return repr(part)
    if isinstance(part, np.ndarray | torch.Tensor) and _is_dense(part):
        return f"{part.dtype}{tuple(part.shape)}"
    if isinstance(part, list | tuple | dict | set | deque):
        return f"{type(part).__name__} of {len(part)}"
    return part.__qualname__ if isinstance(part, FunctionType | type) else type(part).__name__


def _is_dense(values: np.ndarray[Any, Any] | torch.Tensor) -> bool:
    if isinstance(values, np.ndarray):
        return True
    is_plain = type(values) in (torch.Tensor, torch.nn.Parameter) and values.layout == torch.strided
    return is_plain and values.is_cpu and not values.is_nested and not values.is_quantized


def _spread(values: np.ndarray[Any, Any] | torch.Tensor, most: int) -> list[Any]:
    """Evenly spaced values. Those on a device are not read, since the host would have to wait."""
    if isinstance(values, np.ndarray):
        return list(np.asarray(values).flat[:: values.size // most + 1].tolist())
    if not _is_dense(values):
        return []
    step = values.numel() // most + 1
    if values.is_contiguous():
        return values.view(-1)[::step].tolist()
    return values.take(torch.arange(0, values.numel(), step)).tolist()


def _as_array(values: np.ndarray[Any, Any] | torch.Tensor) -> np.ndarray[Any, Any] | None:
    """Its bytes, or None where they cannot be had without a large copy."""
    if not _is_dense(values) or values.nbytes > _MOST_BYTES:
        return None
    if isinstance(values, np.ndarray):
        return np.empty(0) if values.dtype.hasobject else np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    # `numpy()` would forbid resizing the tensor from then on.
    return np.from_dlpack(
        values.detach().resolve_conj().contiguous().as_strided([values.numel()], [1]).view(torch.uint8)
    )
