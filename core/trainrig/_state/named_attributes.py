"""Reads the attributes that trainrig 0.2 saved for `checkpoint.attributes`."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainrig._state.generators import GENERATORS, new_generator, set_generator_state
from trainrig._state.walk import may_hold, require_stateful

_KIND = "trainrig_kind"
"""Marks a mapping that stands for a value which would not load safely as it is."""
_HPARAMS = "hparams."


def restore_attributes(modules: Mapping[str, nn.Module], saved: Mapping[str, Any], device: torch.device) -> None:
    for path in saved.keys() & modules.keys():
        for name, value in saved[path].items():
            own = vars(modules[path])["_hparams"] if name.startswith(_HPARAMS) else vars(modules[path])
            key = name.removeprefix(_HPARAMS)
            own[key] = _decoded(value, own.get(key), device, name)


def _decoded(saved: Any, present: Any, device: torch.device, name: str) -> Any:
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


def _unmarked(saved: Mapping[str, Any], contents: Any, present: Any, device: torch.device, name: str) -> Any:
    match saved[_KIND]:
        case "on device":
            return contents.to(device)
        case "array":
            array = contents.numpy().view(saved["dtype"]).reshape(saved["shape"])
            if saved["is_scalar"] or not may_hold(present, array, may_be_view=False):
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
            generator = present if isinstance(present, GENERATORS) else new_generator(saved["type"])
            set_generator_state(generator, contents)
            return generator
    require_stateful(present, name).load_state_dict(contents)
    return present
