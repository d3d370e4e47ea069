"""Samplers for classification with unequal classes."""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch

from trainrig import notice
from trainrig_samplers._base import EpochBatchSampler, EpochSampler, Groups, Indices, SamplerError, at_least


class ClassBalanceSampler(EpochSampler):
    """Equally many items of every class, shuffled. No item repeats before all of its class have been given."""

    def __init__(
        self,
        labels: Iterable[Hashable],
        mode: str | int = "downsampling",
        *,
        seed: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(seed, generator)
        self._classes = Groups(labels)
        counts = {"downsampling": int(self._classes.sizes.min()), "upsampling": int(self._classes.sizes.max())}
        if isinstance(mode, str) and mode not in counts:
            raise SamplerError(f"mode should be downsampling, upsampling or a count. It is {mode!r}.")
        self._count = counts[mode] if isinstance(mode, str) else mode
        at_least(1, mode=self._count)

    def __len__(self) -> int:
        return self._count * len(self._classes)

    def _draw(self, rng: np.random.Generator) -> Indices:
        classes = self._classes
        order = rng.permutation(len(classes.codes))
        shuffled_within = order[np.argsort(classes.codes[order], kind="stable")]
        places = classes.starts[:, None] + np.arange(self._count) % classes.sizes[:, None]
        return rng.permutation(shuffled_within[places].ravel())


class ClassIncrementalSampler(EpochBatchSampler):
    """With r = floor(sqrt(old items / new items)), a batch has `batch_size // (1 + r)` new items, and the rest old.

    An epoch has as many batches as it takes to give every new item.
    """

    def __init__(
        self,
        labels: Iterable[Hashable],
        batch_size: int,
        old_classes: Sequence[Hashable],
        new_classes: Sequence[Hashable],
        *,
        seed: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(seed, generator)
        at_least(1, old_classes=len(old_classes), new_classes=len(new_classes))
        classes, old, new = Groups(labels), set(old_classes), set(new_classes)
        present = set(classes.names)
        for wrong, complaint in (
            (old & new, "is in both old_classes and new_classes"),
            ((old | new) - present, "has no items in the data set"),
            (present - old - new, "is in neither old_classes nor new_classes"),
        ):
            if wrong:
                raise SamplerError(f"the label {min(wrong, key=repr)!r} {complaint}.")
        is_new = np.array([name in new for name in classes.names])[classes.codes]
        self._old, self._new = np.flatnonzero(~is_new), np.flatnonzero(is_new)
        ratio = math.isqrt(len(self._old) // len(self._new))
        self.batch_size, self._new_in_batch = batch_size, batch_size // (1 + ratio)
        if self._new_in_batch == 0:
            raise SamplerError(f"a batch of {batch_size} has no room for a new item. Use at least {1 + ratio}.")
        if ratio == 0:
            notice("class_incremental gives no old items, because the new ones outnumber them.")

    def __len__(self) -> int:
        return math.ceil(len(self._new) / self._new_in_batch)

    def _draw(self, rng: np.random.Generator) -> Indices:
        shares = ((self._new, self._new_in_batch), (self._old, self.batch_size - self._new_in_batch))
        parts = [np.resize(rng.permutation(items), (len(self), count)) for items, count in shares]
        return rng.permuted(np.hstack(parts), axis=1)
