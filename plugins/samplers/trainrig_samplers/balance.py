"""P labels by K instances."""

from collections.abc import Hashable, Iterable

import numpy as np
import torch

from trainrig_samplers._base import EpochBatchSampler, Groups, Indices, SamplerError, at_least


class BalanceSampler(EpochBatchSampler):
    """An epoch has `labels // n_labels` batches, and no label twice."""

    def __init__(
        self,
        labels: Iterable[Hashable],
        n_labels: int,
        n_instances: int,
        *,
        seed: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(seed, generator)
        at_least(2, n_labels=n_labels, n_instances=n_instances)
        self._labels = Groups(labels)
        if n_labels > len(self._labels):
            raise SamplerError(f"n_labels is {n_labels}, and the data have only {len(self._labels)} labels.")
        self._labels.require(2, "label", "items", "A label needs a pair: leave such ones out of the data.")
        self.n_labels, self.n_instances, self.batch_size = n_labels, n_instances, n_labels * n_instances

    def __len__(self) -> int:
        return len(self._labels) // self.n_labels

    def _draw(self, rng: np.random.Generator) -> Indices:
        return self._labels.pick(self._draw_labels(rng), self.n_instances, rng).reshape(-1, self.batch_size)

    def _draw_labels(self, rng: np.random.Generator) -> Indices:
        return rng.permutation(len(self._labels))[: len(self) * self.n_labels]
