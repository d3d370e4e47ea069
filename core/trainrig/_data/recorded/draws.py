"""Follows random generators from one batch to the next, cheaply enough for every step."""

import ctypes
import io
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
Mark = tuple[bytes | None, object]
"""Changes whenever a generator does. The first part changes only when a Mersenne Twister makes a new block of words."""
GeneratorState = tuple[Any, Any]
"""A generator's state: that block, or None to leave it as it is, and the rest."""

CALLS_KEPT = 8
_MOST_BYTES = 16 * 2**20
_BLOCK_BYTES = 624 * 4
_TORCHS_BLOCK = slice(24, 24 + 624 * 8)


def mark_of(generator: Any) -> Mark:
    """Asking Python or NumPy for a state takes 10 to 50 times as long as reading the generator's memory."""
    if isinstance(generator, torch.Generator):
        return state_of(generator)
    if isinstance(generator, random.Random):
        memory = _memory_of(generator, random.Random.__mro__[1])
        return memory[8:], (memory[:8], vars(generator).get("gauss_next"))
    if isinstance(generator, np.random.RandomState) and type(bits := generator._bit_generator) is np.random.MT19937:
        memory = ctypes.string_at(bits.ctypes.state_address, _BLOCK_BYTES + 4)
        return memory[:_BLOCK_BYTES], (memory[_BLOCK_BYTES:], _memory_of(generator, np.random.RandomState))
    return None, pickle.dumps(state_of(generator))


def _memory_of(thing: object, kind: type) -> bytes:
    return ctypes.string_at(id(thing) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


def state_of(generator: Any, mark: Mark | None = None) -> GeneratorState:
    """Its mark, if that is at hand, may save the work."""
    if isinstance(generator, torch.Generator):
        if mark:
            return mark
        state = generator.get_state().numpy().tobytes()
        return state[_TORCHS_BLOCK], (state[: _TORCHS_BLOCK.start], state[_TORCHS_BLOCK.stop :])
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return words[:-1], (version, words[-1], gauss)
    if isinstance(generator, np.random.Generator):
        return None, generator.bit_generator.state
    whole = generator.get_state(legacy=False)
    return whole["state"].pop("key") if whole["bit_generator"] == "MT19937" else None, whole


def set_state_of(generator: Any, state: GeneratorState) -> None:
    block, rest = state_of(generator)[0] if state[0] is None else state[0], state[1]
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(block.join(rest)), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((rest[0], (*block, rest[1]), rest[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = rest
    else:
        generator.set_state(rest if block is None else rest | {"state": rest["state"] | {"key": block}})


def packed(data: bytes | bytearray) -> torch.Tensor:
    """In a form that loads quickly with `weights_only=True`."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def unpacked(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()


class GeneratorLog:
    """Records what a series of calls finds in some generators, where other code has drawn from those in between.

    Calls that have a generator to themselves need only its first state. Once the record is full, it keeps the latest
    calls alone. That is enough where a draw bears only on its own batch, and the replay's check tells if it is not.
    """

    def __init__(
        self, generators: Mapping[str, Any], saved: torch.Tensor | None = None, kept: int = CALLS_KEPT
    ) -> None:
        """With `saved`, the calls find the generators as those of the same number did."""
        self.generators = generators
        self._calls = 0
        self._left: dict[str, Mark] = {}
        """How the latest call that used each generator left it. A replay has it so too."""
        self._seen: dict[str, tuple[Mark, GeneratorState]] = {}
        self._record = bytearray()
        self._latest: deque[bytes] = deque(maxlen=kept)
        self._replayed = dict(_unpickled(unpacked(saved))) if saved is not None else {}

    def during(self, call: Callable[[], T]) -> T:
        number, generators, is_full = self._calls, self.generators, len(self._record) > _MOST_BYTES
        self._calls += 1
        for name, state in self._replayed.pop(number, {}).items():
            if name in generators:
                set_state_of(generators[name], state)
        before = {name: mark_of(each) for name, each in generators.items()}
        for name, mark in before.items():
            if (is_full or mark != self._left.get(name)) and mark != self._seen.get(name, (None,))[0]:
                self._seen[name] = mark, state_of(generators[name], mark)
        try:
            return call()
        finally:
            found: dict[str, GeneratorState] = {}
            for name, mark in before.items():
                # At first, a seed may be read without a draw.
                if (after := mark_of(generators[name])) != mark or number < 2:
                    left, self._left[name] = None if is_full else self._left.get(name), after
                    if mark != left:
                        block, rest = self._seen[name][1]
                        found[name] = None if left and left[0] == mark[0] else block, rest
            if found:
                (self._latest.append if is_full else self._record.extend)(pickle.dumps((number, found)))

    def state_dict(self) -> torch.Tensor:
        return packed(b"".join([self._record, *self._latest]))


def _unpickled(data: bytes) -> Iterator[Any]:
    file = io.BytesIO(data)
    while file.tell() < len(data):
        yield pickle.load(file)
