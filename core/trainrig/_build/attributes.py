"""Saves and restores the attributes that `checkpoint.attributes` names."""

import inspect
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric

from trainrig._build.plain import PlainModule
from trainrig._data.generators import GENERATORS, generator_state, set_generator_state
from trainrig._data.stream_state import is_stateful
from trainrig._errors import ConfigError, suggest
from trainrig._terminal import notice

_KIND = "trainrig_kind"
"""Marks a mapping that stands for a value which would not load safely as it is."""
_HPARAMS = "hparams."


class Attribute(NamedTuple):
    path: str
    """The submodule's name in the LightningModule."""
    name: str
    shown: str
    """Its dotted name in the user's model, which patterns match."""
    value: Any


def attributes_of(root: LightningModule) -> Iterator[Attribute]:
    """Whatever the user's code has put on the modules, but for parameters, buffers and submodules."""
    is_plain = isinstance(root, PlainModule)
    for path, module in root.named_modules():
        if isinstance(module, Metric | PlainModule):
            continue
        inherited = _inherited(LightningModule if isinstance(module, LightningModule) else nn.Module)
        hyperparameters = {f"{_HPARAMS}{name}": value for name, value in vars(module).get("_hparams", {}).items()}
        for name, value in (vars(module) | hyperparameters).items():
            if name not in inherited and not (inspect.isroutine(value) or isinstance(value, type | partial)):
                dotted = f"{path}.{name}".removeprefix("model." if is_plain else ".")
                yield Attribute(path, name, dotted, value)


def saved_attributes(root: LightningModule, patterns: Sequence[str]) -> dict[str, dict[str, Any]]:
    if not patterns:
        return {}
    saved: dict[str, dict[str, Any]] = {}
    for each in attributes_of(root):
        if any(fnmatchcase(each.shown, pattern) for pattern in patterns):
            saved.setdefault(each.path, {})[each.name] = _encoded(each.value)
    return saved


def mention_unmatched(root: LightningModule, patterns: Sequence[str]) -> None:
    """Not an error, and not before training: code often makes such an attribute when it first needs it."""
    names = [each.shown for each in attributes_of(root)] if patterns else []
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            notice(f"checkpoint.attributes: no attribute matches {pattern!r} so far. {suggest(pattern, names)}")


def restore_attributes(modules: Mapping[str, nn.Module], saved: Mapping[str, Any], device: str) -> None:
    for path in saved.keys() & modules.keys():
        for name, value in saved[path].items():
            own = vars(modules[path])["_hparams"] if name.startswith(_HPARAMS) else vars(modules[path])
            key = name.removeprefix(_HPARAMS)
            own[key] = _decoded(value, own.get(key), device, name)


@cache
def _inherited(kind: type[nn.Module]) -> frozenset[str]:
    return frozenset([*vars(kind()), "_hparams", "_hparams_initial", "_hparams_name", "_is_full_backward_hook"])


def _encoded(value: Any) -> Any:
    def marked(kind: str, contents: Any, **more: Any) -> dict[str, Any]:
        return {_KIND: kind, "contents": _encoded(contents), **more}

    if isinstance(value, torch.Tensor):
        return value.detach() if value.is_cpu else marked("on device", value.cpu())
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return marked("array", data, dtype=value.dtype.str, shape=value.shape, is_scalar=np.isscalar(value))
    if isinstance(value, GENERATORS):
        return marked("generator", generator_state(value), type=_generator_type(value))
    if isinstance(value, deque):
        return marked("deque", list(value), maxlen=value.maxlen)
    if type(value) is set:
        return marked("set", list(value))
    if type(value) is bytes:
        return marked("bytes", value.hex())
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_encoded, value))
    return marked("stateful", value.state_dict()) if is_stateful(value) else value


def _decoded(saved: Any, present: Any, device: str, name: str) -> Any:
    """A container, generator or stateful object that is `present` is filled in place: others may refer to it."""
    if isinstance(saved, torch.Tensor):
        return saved.clone()
    if type(saved) in (list, tuple):
        before = list(present) if isinstance(present, list | tuple | deque) else []
        items = [_decoded(x, before[i] if i < len(before) else None, device, name) for i, x in enumerate(saved)]
        if isinstance(present, list) and isinstance(saved, list):
            present[:] = items
            return present
        return type(saved)(items)
    if not isinstance(saved, dict):
        return saved
    if _KIND in saved:
        return _unmarked(saved, _decoded(saved["contents"], None, device, name), present, device, name)
    present = present if isinstance(present, dict) else {}
    entries = {key: _decoded(item, present.get(key), device, name) for key, item in saved.items()}
    present.clear()
    present.update(entries)
    return present


def _unmarked(saved: Mapping[str, Any], contents: Any, present: Any, device: str, name: str) -> Any:
    match saved[_KIND]:
        case "on device":
            return contents.to(device)
        case "array":
            array = contents.numpy().view(saved["dtype"]).reshape(saved["shape"])
            if saved["is_scalar"] or not _may_hold(present, array):
                return array[()] if saved["is_scalar"] else array
            present[...] = array
            return present
        case "deque":
            queue = (
                present
                if isinstance(present, deque) and present.maxlen == saved["maxlen"]
                else deque(maxlen=saved["maxlen"])
            )
            queue.clear()
            queue.extend(contents)
            return queue
        case "set":
            members = present if isinstance(present, set) else set()
            members.clear()
            members.update(contents)
            return members
        case "bytes":
            return bytes.fromhex(contents)
        case "generator":
            generator = present if isinstance(present, GENERATORS) else _new_generator(saved["type"])
            set_generator_state(generator, contents)
            return generator
    if not is_stateful(present):
        raise ConfigError(
            f"checkpoint.attributes: there is no object in {name} to load its saved state_dict into. "
            "Make it in the constructor or in setup."
        )
    present.load_state_dict(contents)
    return present


def _may_hold(present: Any, array: np.ndarray[Any, Any]) -> bool:
    """Not a view, through which we would write into other data."""
    is_own = type(present) is np.ndarray and present.base is None and present.flags.writeable
    return is_own and (present.shape, present.dtype) == (array.shape, array.dtype)


def _generator_type(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "python" if isinstance(generator, random.Random) else "legacy"


def _new_generator(kind: str) -> Any:
    library, _, variant = kind.partition(" ")
    if library == "torch":
        return torch.Generator(variant)
    if library == "numpy":
        return np.random.Generator(getattr(np.random, variant)())
    return random.Random() if library == "python" else np.random.RandomState()
