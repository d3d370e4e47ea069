"""The values that a sweep may try, and the overrides that select them."""

import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import product
from typing import Any

from trainrig import ConfigError
from trainrig_sweep._options import Range, identity

Point = dict[str, Any]
"""A value for each swept key."""

_MOST_CORNERS = 256
_MOST_KEYS = 100
_MOST_REFERRED_TO = 64


def is_long_list(values: object) -> bool:
    """Whether it is a long list of numbers. Those are left out of the runs' configs, which they would slow down."""
    if not isinstance(values, list) or len(values) <= _MOST_REFERRED_TO:
        return False
    return all(type(each) is int or (type(each) is float and math.isfinite(each)) for each in values)


class Listed:
    def __init__(self, place: str, values: list[Any]) -> None:
        self.place, self.size, self.corners = place, len(values), values
        self._indices = {identity(value): index for index, value in enumerate(values)}
        self._is_long = is_long_list(values)

    def __contains__(self, value: Any) -> bool:
        return identity(value) in self._indices

    def values(self) -> Sequence[Any]:
        return self.corners

    def index(self, value: Any) -> int:
        return self._indices[identity(value)]

    def text(self, value: Any) -> str:
        """A reference keeps what a copy would lose: the file and line, the folder of its paths, and its secrets."""
        return repr(value) if self._is_long else f"${{config:{self.place}[{self.index(value)}]}}"


class Ranged:
    def __init__(self, given: Range) -> None:
        self.given, self._type = given, int if given.is_whole else float
        self.step = given.step or (1 if given.is_whole else None)
        self.size = round((given.high - given.low) / self.step) + 1 if self.step else math.inf
        self.corners = [self._type(given.low), self._type(given.high)]

    def __contains__(self, value: Any) -> bool:
        is_within = type(value) is self._type and self.given.low <= value <= self.given.high
        return is_within and (not self.step or self.nearest(value) == value)

    def values(self) -> Sequence[Any]:
        return [self._after(steps) for steps in range(int(self.size))]

    def nearest(self, value: float) -> float:
        """A drawn number, with no more digits than someone would type."""
        low, high = self.corners
        if self.step:
            return self._after(round((value - low) / self.step))
        digits = 4 + max(math.ceil(math.log10(max(abs(low), abs(high)) / (high - low) / 2)), 0)
        return min(max(float(f"{value:.{digits}g}"), low), high)

    def text(self, value: float) -> str:
        return repr(value)

    def _after(self, steps: int) -> float:
        return self._type(Decimal(str(self.given.low)) + steps * Decimal(str(self.step)))


class Space:
    """The keys of `sweep.parameters`, or those of `sweep.repeats`."""

    def __init__(self, place: str, given: Mapping[str, Range | list[Any]]) -> None:
        if len(given) > _MOST_KEYS:
            raise ConfigError(f"{place} may have at most {_MOST_KEYS} keys, and has {len(given):,}. Sweep fewer.")
        self.dimensions = {
            key: Ranged(values) if isinstance(values, Range) else Listed(f"{place}.{key}", values)
            for key, values in given.items()
        }
        sizes = [each.size for each in self.dimensions.values()]
        self.size = math.inf if math.inf in sizes else math.prod(sizes)  # The product may be too large for a float.
        self.first: Point = {key: each.corners[0] for key, each in self.dimensions.items()}

    def grid(self) -> Iterator[Point]:
        return self._crossed([each.values() for each in self.dimensions.values()])

    def corners(self) -> list[Point]:
        """Each listed value and each end of a range: in all combinations if they are few, or else one at a time.

        Where even those are many, all keys go through their values together.
        """
        corners = {key: each.corners for key, each in self.dimensions.items()}
        if math.prod(map(len, corners.values())) <= _MOST_CORNERS:
            return list(self._crossed(list(corners.values())))
        if sum(len(values) - 1 for values in corners.values()) > _MOST_CORNERS:
            steps = range(max(map(len, corners.values())))
            return [{key: values[step % len(values)] for key, values in corners.items()} for step in steps]
        return [self.first, *(self.first | {key: value} for key, values in corners.items() for value in values[1:])]

    def texts(self, point: Point) -> dict[str, str]:
        """What an override has after its equals sign."""
        return {key: each.text(point[key]) for key, each in self.dimensions.items()}

    def _crossed(self, values: Sequence[Sequence[Any]]) -> Iterator[Point]:
        return (dict(zip(self.dimensions, row, strict=True)) for row in product(*values))


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """Each key's last word, unless another has it too."""
    words = {key: key.removesuffix(".name").rpartition(".")[2].removeprefix("x-") for key in keys}
    return {key: word if list(words.values()).count(word) == 1 else key for key, word in words.items()}


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def described(point: Point) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in point.items())


def label(repeat: Point) -> str:
    """Part of a folder's name, such as `fold2-seed0`. It stays the same as the lists grow or are reordered."""
    parts = []
    for key, word in sorted(short_keys(list(repeat)).items()):
        value = repeat[key]
        is_plain = type(value) in (int, float) or (
            isinstance(value, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,15}", value)
        )
        text = str(value) if is_plain else f"_{zlib.crc32(identity(value).encode()):08x}"
        parts.append(re.sub(r"[^\w.]", "", word)[:24] + ("_" if is_plain and isinstance(value, str) else "") + text)
    return "-".join(parts)
