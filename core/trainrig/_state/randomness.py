"""Seeds, and the state of Python's, NumPy's and torch's generators."""

import hashlib
import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainrig._registry.contracts import Device


def derive(*parts: object) -> int:
    """A 32-bit seed that stands for these values."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_everything(seed: int) -> None:
    """Seed the host and every device."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Run with the host's generators seeded, then put them back as they were."""
    of_python, of_torch = random.getstate(), torch.default_generator.get_state()
    of_numpy: Any = np.random.get_state(legacy=False)
    if "key" in of_numpy["state"]:  # NumPy reads it back a word at a time, and from a list three times as fast.
        of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()
    if seed is not None:
        seed_host(seed)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.default_generator.set_state(of_torch)


@contextmanager
def undisturbed(device: Device, index: int) -> Iterator[None]:
    """Leave the generators of the host and the device as they were found."""
    state = device.rng_state(index)
    try:
        with seeded(None):
            yield
    finally:
        if state is not None:
            device.set_rng_state(state, index)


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
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.frombuffer(bytes.fromhex(words), "<u4").tolist()), gauss))
    name, keys, position, has_gauss, cached = state["numpy"]
    np.random.set_state((name, np.frombuffer(bytes.fromhex(keys), "<u4"), position, has_gauss, cached))
    torch.default_generator.set_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
    if state.get(device.name) is not None:
        device.set_rng_state(state[device.name], index)


def has_cudnn_dropout(model: torch.nn.Module, device: Device) -> bool:
    """cuDNN keeps the state of a recurrent layer's dropout outside the device's generator, where no save reaches."""
    layers = [each for each in model.modules() if isinstance(each, torch.nn.RNNBase)]
    return device.name == "cuda" and any(each.dropout and each.num_layers > 1 for each in layers)


def reseed_cudnn_dropout(device: Device, index: int) -> None:
    """Setting the generator's state makes cuDNN draw a new seed from it, as it does after a resume."""
    if (state := device.rng_state(index)) is not None:
        device.set_rng_state(state, index)
