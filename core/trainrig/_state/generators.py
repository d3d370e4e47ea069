"""The generators that a data set or its transforms keep for themselves, which each batch reseeds."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainrig._state.randomness import derive

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DEEPEST = 8
LONGEST_SEARCHED = 64
"""Longer lists and mappings hold samples, not transforms."""


def parts_of(*holders: object) -> Iterator[object]:
    """The objects that these hold in their attributes and short containers, nearest first."""
    seen: set[int] = set()
    level = list(holders)
    for _ in range(_DEEPEST):
        deeper: list[object] = []
        for thing in level:
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            yield thing
            if isinstance(thing, (type, type(random), torch.Tensor, *GENERATORS)):
                continue
            if isinstance(thing, list | tuple | dict):
                if len(thing) <= LONGEST_SEARCHED:
                    deeper += thing.values() if isinstance(thing, dict) else thing
            elif not type(thing).__module__.startswith(("lightning.", "logging", "trainrig._")):
                deeper += getattr(thing, "__dict__", {}).values()
        level = deeper


def own_generators(*holders: object) -> list[Any]:
    found = [each for each in parts_of(*holders) if isinstance(each, GENERATORS)]
    return [each for each in found if not isinstance(each, random.SystemRandom)]


@dataclass(frozen=True)
class Reseeded:
    """A generator, and the two numbers from which its seed for each batch follows."""

    generator: Any
    feed_seed: int
    place: int

    def reseed(self, pass_number: int, position: int) -> None:
        seed, generator = derive(derive(self.feed_seed, pass_number, position), self.place), self.generator
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


class FirstStates:
    """How each generator stood when the run first saw it, before anything was reseeded."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, bytes]] = {}

    def copy(self) -> "FirstStates":
        other = FirstStates()
        other._states = dict(self._states)
        return other

    def of(self, generator: Any) -> bytes:
        if id(generator) not in self._states:  # The generator is kept, so that its id stays its own.
            self._states[id(generator)] = generator, hashlib.sha256(pickle.dumps(generator_state(generator))).digest()
        return self._states[id(generator)][1]


class PairedGenerators:
    """Gives one seed to the generators of a split that started out equal.

    That is how an image's flips are kept in step with those of its mask, within a data set or across loaders.
    """

    def __init__(self, first_states: FirstStates) -> None:
        self._first_states = first_states
        self._eldest: dict[bytes, Reseeded] = {}

    def reseeded(self, feed_seed: int, generators: list[Any]) -> list[Reseeded]:
        return [self._paired(Reseeded(each, feed_seed, place)) for place, each in enumerate(generators)]

    def _paired(self, own: Reseeded) -> Reseeded:
        eldest = self._eldest.setdefault(self._first_states.of(own.generator), own)
        # One generator that two loaders share is no pair: it gives each of them other numbers.
        return own if eldest.generator is own.generator else Reseeded(own.generator, eldest.feed_seed, eldest.place)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def plain_state(generator: Any) -> Any:
    """Its state in types that load with `weights_only=True`."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.hex() if isinstance(value, bytes) else value.tolist() if isinstance(value, np.ndarray) else value

    state = generator_state(generator)
    return state if isinstance(generator, random.Random) else plain(state)


def set_plain_state(generator: Any, state: Any) -> None:
    set_generator_state(generator, bytes.fromhex(state) if isinstance(state, str) else state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


def type_of_generator(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "python" if isinstance(generator, random.Random) else "legacy"


def new_generator(kind: str) -> Any:
    library, _, variant = kind.partition(" ")
    if library == "torch":
        return torch.Generator(variant)
    if library == "numpy":
        return np.random.Generator(getattr(np.random, variant)())
    return random.Random() if library == "python" else np.random.RandomState()
