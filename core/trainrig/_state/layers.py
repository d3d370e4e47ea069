"""Finds the buffers and layer settings that are no longer as the model's constructor left them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from trainrig._base.signatures import signature
from trainrig._state.digest import digest

_NO_LAYERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True)
class _Layer:
    module: nn.Module | None = None
    """Kept, so that its id stays its own."""
    settings: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, str] = field(default_factory=dict)
    """The digest of each buffer that has not been seen to change."""


class InitialModuleState:
    """What is unchanged need not be saved, and follows the user's code if that is edited before a resume.

    All of a layer that was made later, as in `setup`, counts as changed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers = {
            id(each): _Layer(each, _settings(each), {name: digest(b) for name, b in each.named_buffers(recurse=False)})
            for each in model.modules()
        }
        self.buffers = {
            f"{path}.{name}".lstrip("."): each
            for path, module in model.named_modules()
            for name, each in self._layers[id(module)].buffers.items()
        }
        """The digest of each as it was built, by its name in the model."""
        self.trained: set[str] = set()
        """The parameters that have trained, in this process or an earlier one. They may be frozen by now."""

    def has(self, module: nn.Module) -> bool:
        return id(module) in self._layers

    def has_changed(self, module: nn.Module, buffer: str) -> bool:
        """Once it has, it counts as changed for good: a hook that runs again on resume may change it again."""
        digests = self._of(module).buffers
        if buffer in digests and digests[buffer] != digest(getattr(module, buffer)):
            del digests[buffer]
        return buffer not in digests

    def state_of(self, root: nn.Module) -> dict[str, Any]:
        buffers: dict[str, dict[str, torch.Tensor | None]] = {}
        settings: dict[str, dict[str, Any]] = {}
        for path, module in root.named_modules():
            for name in sorted(module._non_persistent_buffers_set):
                if self.has_changed(module, name):
                    buffer = getattr(module, name, None)
                    buffers.setdefault(path, {})[name] = None if buffer is None else buffer.detach().cpu()
            built = self._of(module).settings
            if changed := {k: v for k, v in _settings(module).items() if k not in built or built[k] != v}:
                settings[path] = changed
        return {"buffers": buffers, "settings": settings}

    def restore(self, modules: Mapping[str, nn.Module], saved: Mapping[str, Any], device: torch.device) -> None:
        if "settings" not in saved:  # An earlier release wrote it.
            return
        for path, module in modules.items():
            vars(module).update(self._of(module).settings | saved["settings"].get(path, {}))
            for name, value in saved["buffers"].get(path, {}).items():
                self._of(module).buffers.pop(name, None)
                if digest(getattr(module, name, None)) != digest(value) or not hasattr(module, name):
                    vars(module).pop(name, None)
                    module.register_buffer(name, value if value is None else value.to(device, copy=True), False)

    def _of(self, module: nn.Module) -> _Layer:
        return self._layers.get(id(module)) or _Layer()


def _settings(module: nn.Module) -> dict[str, Any]:
    kind: Any = type(module)
    own = vars(module)
    return {name: own[name] for name in _arguments_of_torch(kind) if name in own and _is_plain(own[name])}


@cache
def _arguments_of_torch(kind: type) -> tuple[str, ...]:
    """Those of the layers of torch's that a class is or extends. The user's own attributes may guard unsaved state."""
    layers = [each for each in kind.__mro__ if each.__module__.startswith("torch.nn.") and each not in _NO_LAYERS]
    constructors = [vars(each)["__init__"] for each in layers if "__init__" in vars(each)]
    return tuple(dict.fromkeys(name for each in constructors for name in signature(each).parameters))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)
