"""Collates a loader's stream into batches, in this process or in workers."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainrig._data.order import length_of
from trainrig._data.randomness import derive, seeded
from trainrig._data.stream_state import StreamState, is_stateful


class Batches(IterableDataset[Any]):
    """Each batch is read under a seed of its own, and is given with its size."""

    def __init__(self, loader: DataLoader[Any], *, keeps_state: bool, rewinds: StreamState | None) -> None:
        """With `rewinds`, every pass starts at the stream's beginning."""
        self.dataset: Any = loader.dataset
        self.read(loader)
        self.keeps_state, self.rewinds = keeps_state, rewinds
        # Workers and this process see each other's changes to these.
        self.seed = torch.zeros(1, dtype=torch.int64).share_memory_()
        self.iterator_is_stateful = torch.zeros(1, dtype=torch.bool).share_memory_()

    def read(self, loader: DataLoader[Any]) -> None:
        grouping = loader.batch_sampler
        self.collate = loader.collate_fn
        self.batch_size: int | None = getattr(grouping, "batch_size", None)
        self.drop_last: bool = getattr(grouping, "drop_last", False)

    def __iter__(self) -> Iterator[Any]:
        return _BatchIterator(self)

    def length(self) -> int | None:
        if (samples := length_of(self.dataset)) is None:
            return None
        whole, rest = divmod(samples, self.batch_size or 1)
        return whole + bool(rest and not self.drop_last)


class _BatchIterator:
    """Implements torchdata's stateful protocol, and passes it on to the data set and its iterator."""

    def __init__(self, batches: Batches) -> None:
        worker = get_worker_info()
        self._of, self._count, self._has_ended = batches, 0, False
        self._seed = derive(int(batches.seed), worker.id if worker else 0)
        self._items: Any = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        size, items = self._of.batch_size, self._started()
        self._count += 1
        with seeded(derive(self._seed, self._count)):
            samples = [] if self._has_ended else list(islice(items, size or 1))
            self._has_ended = len(samples) < (size or 1)  # The data set may have rewound itself by now.
            if not samples or (size and self._of.drop_last and len(samples) < size):
                raise StopIteration
            return (self._of.collate(samples), len(samples)) if size else (self._of.collate(samples[0]), None)

    def state_dict(self) -> dict[str, Any]:
        parts = {"dataset": self._of.dataset, "items": self._started()}
        return {"count": self._count, "has_ended": self._has_ended} | {
            key: part.state_dict() for key, part in parts.items() if self._of.keeps_state and is_stateful(part)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._items = None
        if "dataset" in state:
            self._of.dataset.load_state_dict(state["dataset"])
        if "items" in state:
            self._started().load_state_dict(state["items"])
        self._count, self._has_ended = state["count"], state["has_ended"]

    def _started(self) -> Any:
        if self._items is None:
            if self._of.rewinds:
                self._of.rewinds.rewind()
            with seeded(self._seed):
                self._items = iter(self._of.dataset)
            self._of.iterator_is_stateful[0] = is_stateful(self._items)
        return self._items
