"""Short epochs that together pass over all the data."""

from collections.abc import Sized

import numpy as np
import torch

from trainrig_samplers._base import EpochSampler, Indices, SamplerError, at_least


class MiniEpochSampler(EpochSampler):
    """Each epoch is the next `length` items. One that reaches the end of a pass goes on into the next."""

    def __init__(
        self,
        data_source: Sized,
        length: int,
        shuffle: bool = True,
        *,
        seed: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(seed, generator)
        at_least(1, length=length)
        self._items, self._length, self._shuffle = len(data_source), length, shuffle
        if length > self._items:
            raise SamplerError(f"length is {length}, and the data set has only {self._items} items.")

    def __len__(self) -> int:
        return self._length

    def _draw(self, rng: np.random.Generator) -> Indices:
        number, start = divmod(self.epoch * self._length, self._items)
        ending = self._pass(number)[start : start + self._length]
        if len(ending) == self._length:
            return ending
        return np.concatenate([ending, self._pass(number + 1)[: self._length - len(ending)]])

    def _pass(self, number: int) -> Indices:
        if not self._shuffle:
            return np.arange(self._items)
        return np.random.default_rng([self.seed, number]).permutation(self._items)
