"""Loads the samples of a batch from a map-style data set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate, get_worker_info

from trainrig._data.held import has_no_generator_to_keep, hidden_generators
from trainrig._state.generators import PairedGenerators, generator_state, own_generators, set_generator_state
from trainrig._state.randomness import derive, seed_host, seeded

_GATHERED_BYTES = 2**20
_MOST_GATHERED = 64


class Task(NamedTuple):
    pass_number: int
    position: int
    indices: Any


class Fetch(Dataset[Any]):
    """Loads and collates one batch under a seed of its own, whichever process does it."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, seed: int, paired: PairedGenerators
    ) -> None:
        self.dataset, self._collate, self._batched, self._seed = dataset, collate, batched, seed
        own = own_generators(dataset, collate)
        reseeded = paired.reseeded(seed, [*own, *self._find_hidden()])
        self._own, self._hidden = reseeded[: len(own)], reseeded[len(own) :]
        self._is_copy = False

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is no fork imports the data set's code again, which then names other generators."""
        return vars(self) | {"_hidden": [replace(each, generator=None) for each in self._hidden], "_is_copy": True}

    def _find_hidden(self) -> list[Any]:
        return [] if self.tensors else hidden_generators(self.dataset, self._collate, skips=has_no_generator_to_keep)

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        """Those of a TensorDataset, which are indexed a batch at a time and have no randomness to seed."""
        return _tensors_in(self.dataset) if self._batched and self._collate is default_collate else ()

    def __getitem__(self, task: Task) -> Any:
        seed = derive(self._seed, task.pass_number, task.position)
        if self._is_copy:
            found = zip(self._hidden, self._find_hidden(), strict=False)
            self._hidden, self._is_copy = [replace(each, generator=here) for each, here in found], False
        if get_worker_info() is not None:
            seed_host(seed)  # In a worker, nothing else draws from the generators.
            return self._load(task)
        shared = [(each.generator, generator_state(each.generator)) for each in (*self._own, *self._hidden)]
        try:
            with seeded(seed):
                return self._load(task)
        finally:
            for generator, state in shared:  # The model or a hook may draw from them too.
                set_generator_state(generator, state)

    def _load(self, task: Task) -> Any:
        for generator in (*self._own, *self._hidden):
            generator.reseed(task.pass_number, task.position)
        if not self._batched:
            return self._collate(self.dataset[task.indices])
        if several := getattr(self.dataset, "__getitems__", None):
            return self._collate(several(task.indices))
        return self._collate([self.dataset[index] for index in task.indices])


def whole_batches(dataset: Any, batches: Iterator[list[int]]) -> Iterator[list[torch.Tensor]]:
    """Small batches are gathered many at a time, because each call into torch costs more than its copying."""
    subsets, base = _unwrapped(dataset)
    row_bytes = sum(tensor[:1].nbytes for tensor in base.tensors)
    picks: list[tuple[Any, torch.Tensor]] = []
    for first in batches:
        group = [first, *islice(batches, min(_GATHERED_BYTES // max(row_bytes * len(first), 1), _MOST_GATHERED))]
        while group:
            if not picks or any(pick[0] is not subset.indices for pick, subset in zip(picks, subsets, strict=True)):
                picks = [(subset.indices, torch.as_tensor(subset.indices, dtype=torch.int64)) for subset in subsets]
            rows = torch.from_numpy(np.fromiter(chain.from_iterable(group), np.int64))
            for _, picked in picks:
                rows = picked[rows]
            tensors, sizes = base.tensors, [len(batch) for batch in group]
            versions = _versions(tensors)
            for batch in zip(*(_split(tensor[rows], sizes) for tensor in tensors), strict=True):
                del group[0]
                yield list(batch)
                if base.tensors is not tensors or _versions(tensors) != versions:
                    break  # A step has written to the data, so what was gathered ahead is stale.


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _split(rows: torch.Tensor, sizes: list[int]) -> Any:
    """Unlike `Tensor.split`, this gives each batch memory of its own, so that one may be changed or kept."""
    return torch.ops.aten.split_with_sizes_copy(rows, sizes) if len(sizes) > 1 else [rows]


def _unwrapped(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def _tensors_in(dataset: Any) -> Sequence[torch.Tensor]:
    """The tensors behind a TensorDataset or a Subset of one, if indexing them gives what collating would."""
    base = _unwrapped(dataset)[1]
    if type(base) is not TensorDataset:
        return ()
    # Indexing keeps a tensor's memory layout, where stacking samples would make it contiguous.
    is_plain = all(type(t) is torch.Tensor and t.layout == torch.strided and t.is_contiguous() for t in base.tensors)
    return base.tensors if is_plain else ()
