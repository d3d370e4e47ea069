"""C categories by P labels by K instances."""

import math
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import torch

from trainrig_samplers._base import Groups, Indices, SamplerError, at_least, plain
from trainrig_samplers.balance import BalanceSampler


class _ByCategory(BalanceSampler):
    def _group(self, label2category: Mapping[Hashable, Hashable], n_categories: int, fix: str | None) -> None:
        """`fix` is the advice for a category with too few labels, or None if that is allowed."""
        at_least(1, n_categories=n_categories)
        known = {plain(label): category for label, category in label2category.items()}
        if homeless := [label for label in self._labels.names if label not in known]:
            raise SamplerError(f"the label {homeless[0]!r} has no category in label2category.")
        self._categories = Groups([known[label] for label in self._labels.names], "category")
        if n_categories > len(self._categories):
            raise SamplerError(f"n_categories is {n_categories}, and the data have only {len(self._categories)}.")
        if fix:
            self._categories.require(self.n_labels, "category", "labels", fix)
        self.n_categories, self.batch_size = n_categories, self.batch_size * n_categories


class CategoryBalanceSampler(_ByCategory):
    """An epoch has `ceil(labels / n_labels)` independent batches, each of distinct categories."""

    def __init__(
        self,
        labels: Iterable[Hashable],
        label2category: Mapping[Hashable, Hashable],
        n_categories: int,
        n_labels: int,
        n_instances: int,
        resample_labels: bool = False,
        weight_categories: bool = True,
        *,
        seed: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(labels, n_labels, n_instances, seed=seed, generator=generator)
        self._group(
            label2category, n_categories, None if resample_labels else "Lower n_labels, or set resample_labels."
        )
        weights = self._categories.sizes if weight_categories else np.ones(len(self._categories))
        self._chances = weights / weights.sum()

    def __len__(self) -> int:
        return math.ceil(len(self._labels) / self.n_labels)

    def _draw_labels(self, rng: np.random.Generator) -> Indices:
        # The first distinct values of draws with replacement are a draw without, and cost no pass over all.
        count, wanted = len(self._categories), self.n_categories
        batches = []
        for draws in rng.choice(count, (len(self), 2 * wanted), p=self._chances).tolist():
            distinct = list(dict.fromkeys(draws))[:wanted]
            if len(distinct) < wanted:
                left = self._chances.copy()
                left[distinct] = 0
                distinct += rng.choice(count, wanted - len(distinct), replace=False, p=left / left.sum()).tolist()
            batches.append(distinct)
        return self._categories.pick(np.array(batches), self.n_labels, rng)


class DistinctCategoryBalanceSampler(_ByCategory):
    """A category gives its unused labels first. Once it has none it leaves the pool, which resets when too small."""

    def __init__(
        self,
        labels: Iterable[Hashable],
        label2category: Mapping[Hashable, Hashable],
        n_categories: int,
        n_labels: int,
        n_instances: int,
        epoch_size: int,
        *,
        seed: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(labels, n_labels, n_instances, seed=seed, generator=generator)
        self._group(label2category, n_categories, "Lower n_labels.")
        at_least(1, epoch_size=epoch_size)
        self.epoch_size = epoch_size

    def __len__(self) -> int:
        return self.epoch_size

    def _draw_labels(self, rng: np.random.Generator) -> Indices:
        groups, drawn = self._categories, []
        pool: list[int] = []
        queues: dict[int, Indices] = {}
        for _ in range(self.epoch_size):
            if len(pool) < self.n_categories:
                pool, queues, used = list(range(len(groups))), {}, [0] * len(groups)
            # From the back, so that taking one out of the pool does not move those still to come.
            for place in sorted(rng.choice(len(pool), self.n_categories, replace=False), reverse=True):
                category = pool[place]
                if category not in queues:
                    start = groups.starts[category]
                    queues[category] = rng.permutation(groups.members[start : start + groups.sizes[category]])
                queue, first = queues[category], used[category]
                fresh, used[category] = queue[first : first + self.n_labels], first + self.n_labels
                if len(fresh) < self.n_labels:
                    fresh = np.append(fresh, rng.choice(queue[:first], self.n_labels - len(fresh), replace=False))
                drawn.append(fresh)
                if used[category] >= len(queue):
                    pool[place] = pool[-1]
                    pool.pop()
        return np.array(drawn)
