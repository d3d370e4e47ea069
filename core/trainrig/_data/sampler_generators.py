"""Lets a sampler draw a pass again from a generator that other code may have drawn from since."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from trainrig._data.held import has_no_generator_to_keep, held_by, own_generators_among
from trainrig._data.holders import is_another_holder
from trainrig._state.generators import plain_state, set_plain_state


class SamplerGenerators:
    def __init__(self, sampler: object) -> None:
        parts = held_by(sampler, skips=lambda x: is_another_holder(x) or has_no_generator_to_keep(x))
        self._generators = own_generators_among(parts)
        self._starts: dict[int, dict[int, Any]] = {}
        """By pass and generator, the states that were not those which the pass before had left."""
        self._left: dict[int, Any] = {}
        self._after_read: list[Any] = []
        self._shared: set[int] = set()
        """Those that other code has drawn from during the lazy pass."""
        self._is_tangled = False
        """Whether the sampler has drawn from one of these afterwards, so that the pass cannot be read again."""

    def states(self) -> list[Any]:
        return list(map(plain_state, self._generators))

    def set(self, states: list[Any]) -> None:
        if len(states) == len(self._generators):
            for generator, state in zip(self._generators, states, strict=True):
                if state is not None:
                    set_plain_state(generator, state)

    @contextmanager
    def drawing(self, number: int, *, is_lazy: bool) -> Iterator[None]:
        """Around a pass's draw, the first or a repeated one. Which of them a lazy pass will use is not known yet."""
        for at, state in self._starts.get(number, {}).items():
            set_plain_state(self._generators[at], state)
        before, self._after_read, self._shared, self._is_tangled = self.states(), [], set(), False
        yield
        for at, (start, end) in enumerate(zip(before, self.states(), strict=True)):
            if is_lazy or end != start:
                if start != self._left.get(at):
                    self._starts.setdefault(number, {})[at] = start
                self._left[at] = None if is_lazy else end

    def reading(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Those of a lazy pass, between which other code runs."""
        return self._reading(batches) if self._generators else batches

    def _reading(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            self._shared |= _differing(self._after_read, before := self.states())
            read, self._after_read = list(islice(batches, 1)), self.states()
            self._is_tangled |= not self._shared.isdisjoint(_differing(before, self._after_read))
            if not read:
                return
            yield read[0]

    def catch_up(self, saved: Mapping[str, Any]) -> None:
        """With what other code had drawn, once a lazy pass has been read again."""
        for at in saved["shared"] if len(saved["now"]) == len(self._generators) else ():
            set_plain_state(self._generators[at], saved["now"][at])

    def state_dict(self) -> dict[str, Any]:
        starts, now = {number: dict(each) for number, each in self._starts.items()}, self.states()
        shared = sorted(self._shared | _differing(self._after_read, now))
        # One that the sampler only reaches is the fit's to save, and each rank may have seeded it in its own way.
        now = [state if any(at in each for each in starts.values()) else None for at, state in enumerate(now)]
        return {"starts": starts, "now": now, "shared": shared, "is_tangled": self._is_tangled}

    def load_starts(self, saved: Mapping[str, Any], *, until: int) -> None:
        if len(saved["now"]) == len(self._generators):
            self._starts = {number: dict(each) for number, each in saved["starts"].items() if number < until}


def _differing(states: list[Any], others: list[Any]) -> set[int]:
    return {at for at, (one, other) in enumerate(zip(states, others, strict=False)) if one != other}
