"""Makes a checkpoint safe to load with `weights_only=True`, and apart from the state that training changes."""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainrig._config.record import is_secret
from trainrig._config.tree import KeyPath, dotted
from trainrig._errors import ConfigError, listed
from trainrig._terminal import notice

_ATOMS = frozenset({type(None), bool, int, float, str})
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class Snapshots:
    """Tensors are copied into buffers that are kept: allocating them anew takes far longer than the copy."""

    def __init__(self, copies: bool) -> None:
        self._copies = copies
        self._buffers: dict[KeyPath, torch.Tensor] = {}

    def take(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The snapshot is valid until the next one is taken."""
        _drop_unsafe_hyperparameters(checkpoint)
        self._unsafe: list[str] = []
        self._seen: dict[Any, torch.Tensor] = {}
        self._earlier, self._buffers = self._buffers, {}
        snapshot: dict[str, Any] = self._copy(checkpoint, ())
        self._earlier, self._seen = {}, {}
        if self._unsafe:
            raise ConfigError(
                f"a checkpoint would not load safely, because of: {listed(self._unsafe)}. Keep tensors, numbers, "
                "text, lists and dicts in such state, or allow the type with torch.serialization.add_safe_globals."
            )
        return snapshot

    def _copy(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind in (dict, OrderedDict, Counter):
            copied: Any = kind()
            for key, item in value.items():
                label = key if type(key) in _ATOMS else self._copy(key, path)
                copied[label] = item if type(item) in _ATOMS else self._copy(item, (*path, key))
            if hasattr(value, "_metadata"):
                copied._metadata = value._metadata
            return copied
        if kind in (list, tuple):
            return kind([x if type(x) in _ATOMS else self._copy(x, (*path, i)) for i, x in enumerate(value)])
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.generic):  # A schedule written with NumPy leaves these in the optimizer.
            return value.item()
        if isinstance(value, dict) and not _loads_safely(value):
            return self._copy(dict(value), path)
        if not _loads_safely(value):
            self._unsafe.append(f"{dotted(path)} ({kind.__name__})")
            return None
        return pickle.loads(pickle.dumps(value))

    def _tensor(self, tensor: torch.Tensor, path: KeyPath) -> torch.Tensor:
        if not self._copies or torch.nn.parameter.is_lazy(tensor):
            return tensor
        if (
            type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            or tensor.layout != torch.strided
            or tensor.is_quantized
        ):
            return tensor.detach().clone()
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity not in self._seen:  # Tied weights stay tied.
            buffer = self._earlier.get(path)
            if buffer is None or (buffer.dtype, buffer.shape, buffer.stride()) != identity[2:]:
                buffer = torch.empty_like(tensor, device="cpu", requires_grad=False)
            self._seen[identity] = self._buffers[path] = buffer.copy_(tensor.detach())
        return self._seen[identity]


def _drop_unsafe_hyperparameters(checkpoint: dict[str, Any]) -> None:
    dropped = []
    for section in _HYPERPARAMETERS:
        if isinstance(values := checkpoint.get(section), Mapping):
            unsafe = [key for key, value in values.items() if _holds_secret(key, value) or not _is_safe(value)]
            checkpoint[section] = {key: value for key, value in values.items() if key not in unsafe}
            dropped += unsafe
    checkpoint.pop("hparams_type", None)
    checkpoint.pop("datamodule_hparams_type", None)
    if dropped:
        notice(
            f"Checkpoints leave out the hyperparameters {listed(dropped)}, which are secret or not safe to load. "
            "The run's config rebuilds them."
        )


def _holds_secret(key: object, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_secret(*item) for item in value.items())
    return is_secret(key, value)


def _is_safe(value: Any) -> bool:
    if type(value) in _ATOMS or type(value) is torch.Tensor:
        return True
    if type(value) in (list, tuple, dict):
        return all(map(_is_safe, [*value, *value.values()] if type(value) is dict else value))
    return not isinstance(value, torch.nn.Module) and _loads_safely(value)


def _loads_safely(value: Any) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True
