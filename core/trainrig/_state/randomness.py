"""Seeds, and the state of Python's, NumPy's and torch's generators."""

import hashlib
import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.random  # NumPy imports it on first use.
import torch

from trainrig._registry.contracts import Device
from trainrig._registry.isolation import device_generator_kept, keep_numpy, keep_python
from trainrig._state.cudnn_dropout import set_cudnn_dropout_state


def derive(*parts: object) -> int:
    """A 32-bit seed that stands for these values."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_everything(seed: int) -> None:
    """Seed the host and every device."""
    seed_host(seed)
    torch.manual_seed(torch.initial_seed())


def seed_host(seed: int) -> None:
    seed = max(seed, 0)  # A script that has set no seed records -1.
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Run with the host's generators seeded, then put them back as they were."""
    put_python_back, put_numpy_back, of_torch = keep_python(), keep_numpy(), torch.default_generator.get_state()
    if seed is not None:
        seed_host(seed)
    try:
        yield
    finally:
        put_python_back()
        put_numpy_back()
        torch.default_generator.set_state(of_torch)


@contextmanager
def undisturbed(device: Device, index: int) -> Iterator[None]:
    """Leave the generators of the host and the device as they were found."""
    with device_generator_kept(device, index), seeded(None):
        yield


def rng_state(device: Device, index: int) -> dict[str, Any]:
    """Every generator's state, in types that load with `weights_only=True`."""
    version, words, gauss = random.getstate()
    legacy: Any = np.random.get_state()
    return {
        "python": (version, struct.pack(f"<{len(words)}I", *words).hex(), gauss),
        "numpy": (legacy[0], legacy[1].astype("<u4").tobytes().hex(), *legacy[2:]),
        "torch": torch.default_generator.get_state().numpy().tobytes().hex(),
        device.name: device.rng_state(index),
    }


def set_rng_state(state: Mapping[str, Any], device: Device, index: int) -> None:
    """Put back what `rng_state` has given."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.frombuffer(bytes.fromhex(words), "<u4").tolist()), gauss))
    name, keys, position, has_gauss, cached = state["numpy"]
    np.random.set_state((name, np.frombuffer(bytes.fromhex(keys), "<u4"), position, has_gauss, cached))
    torch.default_generator.set_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
    if state.get(device.name) is not None:
        device.set_rng_state(state[device.name], index)
        if state.get("cudnn") is not None:
            set_cudnn_dropout_state(state["cudnn"], index)
