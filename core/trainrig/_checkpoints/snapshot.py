"""Makes a checkpoint safe to load with `weights_only=True`, and apart from the state that training changes."""

import io
import pickle
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch

from trainrig._base.errors import ConfigError, dotted, listed

ATOMS = frozenset({type(None), bool, int, float, str})
_MOST_PINNED_BYTES = 4 * 2**30
"""A GPU copies into pinned memory several times as fast. But that cannot be swapped, and torch may take double."""


class Snapshots:
    """Tensors are copied into buffers that are kept: allocating them anew takes far longer than the copy."""

    def __init__(self, copies: bool, unsafe: bool = False) -> None:
        self._copies, self._allows_objects = copies, unsafe
        self._buffers: dict[tuple[Any, ...], torch.Tensor] = {}

    def take(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The snapshot is valid until the next one is taken."""
        self._unsafe: list[str] = []
        self._seen: dict[Any, torch.Tensor] = {}
        self._bytes_from_devices = 0
        self._earlier, self._buffers = self._buffers, {}
        snapshot: dict[str, Any] = self._copy(checkpoint, ())
        self._earlier, self._seen = {}, {}
        if self._unsafe:
            raise ConfigError(
                f"a checkpoint would not load safely, because of: {listed(self._unsafe)}. To save such objects as "
                "Lightning does, set checkpoint.unsafe: true. Or keep to tensors, numbers, text, lists and dicts."
            )
        return snapshot

    def drop_buffers(self) -> None:
        """They then live as long as the last snapshot does."""
        self._buffers = {}

    def _copy(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind in (dict, OrderedDict, Counter):
            copied: Any = kind()
            for key, item in value.items():
                label = key if type(key) in ATOMS else self._copy(key, path)
                copied[label] = item if type(item) in ATOMS else self._copy(item, (*path, key))
            for name in ("_metadata", "__deepcopy__"):  # A state dict's, and a left-out hyperparameter's.
                if hasattr(value, name):
                    setattr(copied, name, getattr(value, name))
            if kind is OrderedDict:  # A hyperparameter from a Hydra file gives its keys as attributes.
                vars(copied).update({name: copied[name] for name in vars(value) if name in copied})
            return copied
        if kind in (list, tuple):
            return kind([x if type(x) in ATOMS else self._copy(x, (*path, i)) for i, x in enumerate(value)])
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.generic):  # A schedule written with NumPy leaves these in the optimizer.
            return value.item()
        if self._allows_objects:
            return _pickled_copy(value, path)
        if isinstance(value, dict) and not loads_safely(value):
            return self._copy(dict(value), path)
        if not loads_safely(value):
            self._unsafe.append(f"{dotted([key for key in path if key != ''])} ({kind.__name__})")
            return None
        return pickle.loads(pickle.dumps(value))

    def _tensor(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> torch.Tensor:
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
            buffer, is_on_device = self._earlier.get(path), tensor.device.type not in ("cpu", "mps", "meta")
            self._bytes_from_devices += tensor.nbytes if is_on_device else 0
            if buffer is None or (buffer.dtype, buffer.shape, buffer.stride()) != identity[2:]:
                buffer = torch.empty_like(tensor, device="cpu", requires_grad=False)
                if is_on_device and self._bytes_from_devices <= _MOST_PINNED_BYTES:
                    buffer = buffer.pin_memory()
            self._seen[identity] = self._buffers[path] = buffer.copy_(tensor.detach())
        return self._seen[identity]


def _pickled_copy(value: Any, path: tuple[Any, ...]) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ConfigError(f"a checkpoint cannot hold {dotted(path)}, which does not pickle: {error}.") from error


def loads_safely(value: Any) -> bool:
    buffer = io.BytesIO()
    try:
        torch.serialization.save(value, buffer)
        buffer.seek(0)
        torch.serialization.load(buffer, weights_only=True)  # Scripts replace `torch.load` by one that trusts all.
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True
