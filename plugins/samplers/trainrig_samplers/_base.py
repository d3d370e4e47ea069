"""What the samplers share: epochs, and drawing from groups of items."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Sampler

from trainrig import ConfigError

Indices = NDArray[np.int64]


class SamplerError(ConfigError, ValueError):
    """The data cannot satisfy the options."""


class EpochSampler(Sampler[Any], ABC):
    """An epoch depends on the seed and its number alone.

    Until `set_epoch` is called, each iteration is the next epoch, so that a plain loop does not repeat itself.
    """

    def __init__(self, seed: int, generator: torch.Generator | None) -> None:
        self.seed = seed if generator is None else generator.initial_seed()
        self.epoch = 0
        self._is_told = False

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_told = epoch, True

    def __iter__(self) -> Iterator[Any]:
        drawn = self._draw(np.random.default_rng([self.seed, self.epoch]))
        if not self._is_told:
            self.epoch += 1
        yield from drawn.tolist()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _draw(self, rng: np.random.Generator) -> Indices:
        """One epoch: a row for each batch, or for a plain sampler one index after another."""


class EpochBatchSampler(EpochSampler, ABC):
    batch_size: int

    @property
    def sampler(self) -> "EpochBatchSampler":
        """Where a stock Lightning Trainer looks for `set_epoch`."""
        return self


class Groups:
    """Items by their key: a label's samples, or a category's labels."""

    def __init__(self, keys: Iterable[Hashable], what: str = "label") -> None:
        values: Any = keys.tolist() if hasattr(keys, "tolist") else [plain(key) for key in keys]
        numbers: dict[Hashable, int] = {}
        try:
            self.codes: Indices = np.array([numbers.setdefault(key, len(numbers)) for key in values], np.int64)
        except TypeError:
            raise SamplerError(f"each {what} should be one integer or string, unlike {values[0]!r:.60}.") from None
        if not numbers:
            raise SamplerError("the data set is empty.")
        if odd := [key for key in numbers if not isinstance(key, int | str) and not _is_whole(key)]:
            raise SamplerError(f"each {what} should be one integer or string, unlike {odd[0]!r:.60}.")
        self.names = list(numbers)
        self.sizes: Indices = np.bincount(self.codes)
        self.starts: Indices = np.cumsum(self.sizes) - self.sizes
        self.members: Indices = np.argsort(self.codes, kind="stable")

    def __len__(self) -> int:
        return len(self.names)

    def require(self, least: int, what: str, members: str, fix: str) -> None:
        if (short := np.flatnonzero(self.sizes < least)).size:
            name, others = self.names[short[0]], f", and so do {short.size - 1} more" if short.size > 1 else ""
            raise SamplerError(f"the {what} {name!r} has fewer than {least} {members}{others}. {fix}")

    def pick(self, groups: Indices, count: int, rng: np.random.Generator) -> Indices:
        """`count` distinct members for each entry of `groups`. A smaller group gives each once, then repeats."""
        sizes = self.sizes[groups.ravel()]
        chosen = np.empty((len(sizes), count), np.int64)
        for column in range(count):  # Floyd's algorithm, for all groups at once.
            top = np.minimum(np.maximum(sizes - count, 0) + column, sizes - 1)
            drawn = rng.integers(0, top + 1)
            is_taken = (chosen[:, :column] == drawn[:, None]).any(axis=1) & (column < sizes)
            chosen[:, column] = np.where(is_taken, top, drawn)
        picked: Indices = self.members[self.starts[groups.ravel(), None] + chosen]
        return picked.reshape(*groups.shape, count)


def plain(key: Any) -> Any:
    """A tensor would be hashed by its identity."""
    return key.tolist() if type(key) not in (int, str) and hasattr(key, "tolist") else key


def at_least(least: int, **options: int) -> None:
    for name, value in options.items():
        if value < least:
            raise SamplerError(f"{name} should be at least {least}. It is {value}.")


def _is_whole(key: object) -> bool:
    return isinstance(key, float) and key.is_integer()
