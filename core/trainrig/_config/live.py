"""What can be observed of a live object, so that a resume can tell whether it was built with other settings.

None of the user's code is called: only attributes are read. An attribute counts as a setting if it holds an argument
of the object's constructor. Any other may be a clock's reading, a handle or a cache.
"""

import dis
import inspect
import math
import os
import re
import sys
import weakref
import zlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import groupby
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from trainrig._base.secrets import is_everyday, is_plain_value, is_secret_variable, secrets_in
from trainrig._config.tree import Live, Node

# These say where, when, how fast, how loudly or for how long a run trains. A resume may change that.
_FREE = re.compile(
    r"(.*_)?(workers?|worker_init_fn|threads|jobs|devices?|gpus?|accelerator|rank|replicas|world_size|nodes|timeout"
    r"|pin_memory|prefetch_factor|multiprocessing_context|in_order|verbose|download|resume|ckpt|checkpoint"
    r"|dir|dirpath|path|root|folder|file|filename|url|host|port|trainer|logger|(max|num|n|total)_(epochs|steps)"
    r"|version|date|timestamp|(run|job|experiment)_(id|name))|epochs"
)
# A longer or less regular text may be a secret under any name.
_WORD = re.compile(r"(?!.*[A-Za-z0-9]{16})(\w[\w.\-/]{0,39})?")
_DEEPEST, _MOST_VALUES = 6, 8
_UNKNOWN = object()

_changed_by_training: dict[int, set[str]] = {}
"""For each object that a run in this process has used, by its id: the settings that the run changed."""


def settings_of(value: object) -> dict[str, Any]:
    """Plain data, by `Class.argument`. Objects of one class share their keys, so a large model has few."""
    seen = _Observation(value)
    changed = {key for each in seen.objects for key in _changed_by_training.get(each, ())}
    return {key: each for key, each in seen.settings().items() if key not in changed}


@contextmanager
def changes_excused(values: Sequence[object]) -> Iterator[None]:
    """Note which settings training changes in the block, so that a later run with these objects skips them."""
    before = [_Observation(value).settings() for value in values]
    try:
        yield
    finally:
        for value, was in zip(values, before, strict=True):
            seen = _Observation(value)
            if changed := {key for key, now in seen.settings().items() if was.get(key, _UNKNOWN) != now}:
                for each in seen.objects.values():
                    _remember(each, changed)


def _remember(thing: object, changed: set[str]) -> None:
    with suppress(TypeError):  # It takes no weak reference, so its id might be used again.
        if id(thing) not in _changed_by_training:
            weakref.finalize(thing, _changed_by_training.pop, id(thing), None)
        _changed_by_training.setdefault(id(thing), set()).update(changed)


def holds_modules(tree: Node) -> bool:
    """Whether the model or a loss is, or is built around, a module that the caller has too."""
    owned = [node.value for path, node in tree.walk() if {"model", "loss"} & {*path[:1], *path[2:3]}]
    values = [each.value for each in owned if isinstance(each, Live)]
    return any(_is(part, "torch.nn", "Module") for value in values for part in (value, *_bound_to(value)))


def _bound_to(factory: object) -> list[object]:
    if isinstance(factory, partial):
        return [*factory.args, *factory.keywords.values()]
    if isinstance(factory, FunctionType):
        found = inspect.getclosurevars(factory)
        return [*found.nonlocals.values(), *found.globals.values(), *(factory.__defaults__ or ())]
    return []


class _Observation:
    def __init__(self, root: object) -> None:
        self.objects: dict[int, object] = {}
        self._values: dict[str, dict[str, Any]] = {}
        self._shapes: list[tuple[int, ...]] = []
        self._layers: set[str] = set()
        if type(root) in (list, tuple):  # A data set, as its samples.
            self._note("length", len(root))  # type: ignore[arg-type]
        elif (shape := _shape(root)) is not None:
            self._note("shape", shape)
        else:
            self._visit(root, 0)

    def settings(self) -> dict[str, Any]:
        found = {key: list(values.values()) for key, values in self._values.items() if len(values) <= _MOST_VALUES}
        settings = {key: values[0] if len(values) == 1 else values for key, values in found.items()}
        if self._shapes:
            count, checksum = sum(map(math.prod, self._shapes)), zlib.crc32(repr(sorted(self._shapes)).encode())
            settings["parameters"] = f"{count} in {len(self._shapes)} tensors, shapes {checksum:08x}"
        return settings | ({"layers": sorted(self._layers)} if self._layers else {})

    def _note(self, key: str, value: Any) -> None:
        self._values.setdefault(key, {})[repr(value)] = value

    def _visit(self, thing: Any, depth: int) -> None:
        kind, own = type(thing), _attributes(thing)
        if id(thing) in self.objects or depth > _DEEPEST or issubclass(kind, type | ModuleType | FunctionType):
            return
        self.objects[id(thing)] = thing
        if issubclass(kind, partial):
            self._take("partial.func", "func", thing.func, depth)
            self._take("partial", "keywords", thing.keywords, depth)
            return self._take("partial.args", "args", thing.args, depth)
        for name in _arguments_kept(kind):
            if name in own:
                self._take(f"{kind.__name__}.{name}", name, own[name], depth)
        self._take("hparams", "hparams", own.get("_hparams", {}), depth)
        if _is(thing, "torch.utils.data", "Dataset"):
            self._note_sizes(kind.__name__, own)
        if _is(thing, "torch.nn", "Module"):
            self._layers |= {kind.__name__} if kind.__module__.startswith("torch.nn.modules.") else set()
            self._shapes += [tuple(shape) for each in _parts(own, "_parameters") if (shape := _shape(each))]
            for child in _parts(own, "_modules"):
                self._visit(child, depth)

    def _note_sizes(self, label: str, own: dict[str, Any]) -> None:
        """Note the sizes of a data set's lists and arrays, in place of its length, which would run its own code."""
        for name, value in own.items():
            size = len(value) if type(value) in (list, range) else _shape(value)
            if size and not name.startswith("_") and "cache" not in name:
                self._note(f"{label}.{name}.size", size)

    def _take(self, key: str, name: str, value: Any, depth: int) -> None:
        if _is_left_out(name) or depth > _DEEPEST:
            return
        value = _unwrapped(value)
        if (plain := _plain(name, value)) is not _UNKNOWN:
            self._note(key, plain)
        elif issubclass(type(value), dict):
            for inner, item in dict.items(value) if dict.__len__(value) <= 256 else ():
                if type(inner) is str and _plain("", inner) is not _UNKNOWN:
                    self._take(f"{key}.{inner}", inner, item, depth + 1)
        elif type(value) in (list, tuple):
            for item in value if len(value) <= 2 * _MOST_VALUES else ():
                self._take(key, name, item, depth + 1)
        elif (shape := _shape(value)) is not None:
            self._note(f"{key}.size", shape)
        elif _attributes(value) and not issubclass(type(value), type | FunctionType):
            if not _is(value, "torch.nn", "Module"):
                self._note(key, type(value).__name__)
            self._visit(value, depth + 1)


def _is_left_out(name: str) -> bool:
    return bool(_FREE.fullmatch(name.lstrip("_").lower())) or is_secret_variable(name)


def _is_from_environment(text: str) -> bool:
    is_harmless = is_everyday(text) or is_plain_value(text)
    return any(value == text and (not is_harmless or is_secret_variable(name)) for name, value in os.environ.items())


def _plain(name: str, value: Any) -> Any:
    """The value as YAML holds it, or `_UNKNOWN` for any other and for what may be a secret."""
    kind = type(value)
    if kind in (list, tuple) and len(value) <= 2 * _MOST_VALUES:
        items = [_plain(name, each) if type(each) not in (list, tuple) else _UNKNOWN for each in value]
        return _UNKNOWN if any(each is _UNKNOWN for each in items) else items
    if _is(value, "numpy", "number") or _is(value, "numpy", "bool_"):
        value = value.item()
    elif issubclass(kind, Enum):
        value = _attributes(value).get("_name_", _UNKNOWN)
    elif issubclass(kind, type | FunctionType):
        return value.__name__
    if type(value) is float and not math.isfinite(value):
        return str(value)
    is_word = type(value) is str and _WORD.fullmatch(value) and not _is_from_environment(value)
    is_plain = is_word or value is None or type(value) in (bool, int, float)
    return value if is_plain and not secrets_in(name, value) else _UNKNOWN


def _unwrapped(value: Any) -> Any:
    """The contents of what holds a script's options. Asking OmegaConf for them would resolve references."""
    if type(value).__module__.startswith("omegaconf."):
        return _attributes(value).get("_content", _attributes(value).get("_val"))
    return _attributes(value) if issubclass(type(value), Namespace | SimpleNamespace) else value


def _shape(value: Any) -> list[int] | None:
    is_lazy = _is(value, "torch.nn.parameter", "UninitializedTensorMixin")
    is_tensor = _is(value, "torch", "Tensor") and not is_lazy and not value.is_nested
    return list(map(int, value.shape)) if is_tensor or _is(value, "numpy", "ndarray") else None


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing. If the library is not imported yet, no object can be of its class."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _attributes(thing: object) -> dict[str, Any]:
    try:
        own = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return own if isinstance(own, dict) else {}


def _parts(own: dict[str, Any], name: str) -> list[Any]:
    """A module's `_parameters` or `_modules`. A TorchScript module has no such dicts, and gives none."""
    return [each for each in own[name].values() if each is not None] if isinstance(own.get(name), dict) else []


def _arguments_kept(kind: type) -> list[str]:
    constructors = (inspect.unwrap(vars(base)["__init__"]) for base in kind.__mro__ if "__init__" in vars(base))
    codes = [each.__code__ for each in constructors if isinstance(each, FunctionType)]
    return list(dict.fromkeys(name for code in codes for name in _attributes_from_arguments(code)))


@lru_cache(maxsize=1024)
def _attributes_from_arguments(code: CodeType) -> list[str]:
    """Each argument's own name, and those that a line with no call sets from one: `self.learning_rate = lr`."""
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    arguments = code.co_varnames[1:count]
    names = list(arguments)
    for _, group in groupby(dis.get_instructions(code), lambda each: each.positions and each.positions.lineno):
        line = list(group)
        loaded = [each.argval for each in line if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))]
        used = {name for each in loaded for name in (each if isinstance(each, tuple) else [each])} & {*arguments}
        if used and not any(map(_is_left_out, used)) and not any(each.opname.startswith("CALL") for each in line):
            names += [each.argval for each in line if each.opname == "STORE_ATTR"]
    return names
