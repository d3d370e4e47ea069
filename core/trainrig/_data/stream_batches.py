"""Collates a loader's stream into batches, in this process or in workers."""

import pickle
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainrig._data.order import length_of
from trainrig._data.stream_sharding import watch_worker_info, watching_for_rank
from trainrig._data.stream_state import AttributeSnapshot, StreamState
from trainrig._state.digest import digest
from trainrig._state.randomness import derive, seeded
from trainrig._state.walk import is_stateful


class Shared(IntEnum):
    """The places in a tensor that the workers and the training process share."""

    SEED = 0
    ITERATOR_IS_STATEFUL = 1
    READERS = 2
    FIRST_BATCH = 3
    WATCHES_RANK = 4
    ASKS_FOR_RANK = 5
    DRAWS_RANDOM_NUMBERS = 6
    CHANGES_IN_WORKERS = 7


class Readers(IntEnum):
    """Which workers read the stream. The first worker finds out while it reads its first batch."""

    UNKNOWN = 0
    ALL = 1
    """The stream has asked how many workers there are, so it shards itself."""
    FIRST = 2
    """It has not asked which worker it is on, so each would read all of it."""
    THOSE_THAT_DIFFER = 3
    """It has asked only for its worker's id. A worker that repeats the first worker's batch stays idle."""
    THOSE_THAT_DIFFER_UNDER_ONE_SEED = 4
    """It has not asked, but a `worker_init_fn` may have told it."""


@dataclass(frozen=True)
class Leftovers:
    """A worker's last samples, which do not fill a batch. They are pickled, so that they travel in one piece."""

    samples: bytes


class BatchedStream(IterableDataset[Any]):
    """Each batch is read under a seed of its own, and is given with its size."""

    def __init__(self, loader: DataLoader[Any], state: StreamState, *, keeps_state: bool, rewinds: bool) -> None:
        """With `rewinds`, every pass starts at the stream's beginning."""
        self.dataset: Any = loader.dataset
        self.take_settings(loader)
        self.state, self.keeps_state, self.rewinds = state, keeps_state, rewinds
        self.shared = torch.zeros(len(Shared), dtype=torch.int64).share_memory_()
        self.worker: _Worker | None = None
        """Set in each worker's own copy."""

    def take_settings(self, loader: DataLoader[Any]) -> None:
        grouping = loader.batch_sampler
        self.collate, self.users_init = loader.collate_fn, loader.worker_init_fn
        self.batch_size: int | None = getattr(grouping, "batch_size", None)
        self.drop_last: bool = getattr(grouping, "drop_last", False)
        self.outlives_pass = loader.persistent_workers

    def start_worker(self, number: int) -> None:
        """The `worker_init_fn`, around the user's own."""
        self.worker = _Worker(number, self.shared)
        if self.users_init is not None:
            self.users_init(number)
            self.worker.asked.discard("id")  # It is given that anyway, and mostly makes a seed of it.

    def __iter__(self) -> Iterator[Any]:
        return _BatchIterator(self)

    def length(self) -> int | None:
        if (samples := length_of(self.dataset)) is None:
            return None
        whole, rest = divmod(samples, self.batch_size or 1)
        return whole + bool(rest and not self.drop_last)


class _Worker:
    """What a worker process keeps from pass to pass."""

    def __init__(self, number: int, shared: torch.Tensor) -> None:
        self.number, self._shared = number, shared
        info: Any = get_worker_info()
        self._info, self.is_one_of_several = info, info.num_workers > 1
        self.asked: set[str] = set()
        self.is_idle: bool | None = None
        self.loaded: _BatchIterator | None = None
        """The iterator of the last pass, if that began at a loaded state."""
        watch_worker_info(self._on_read)

    def readers(self) -> Readers:
        """Any worker but the first waits until that one knows."""
        while self.number and self._shared[Shared.READERS] == Readers.UNKNOWN:
            time.sleep(0.002)
        return Readers(int(self._shared[Shared.READERS]))

    def decide(self, first_batch: Any, *, has_init: bool) -> None:
        if self.readers() != Readers.UNKNOWN:
            return
        if "id" in self.asked:
            self.announce(Readers.THOSE_THAT_DIFFER, derive(digest(first_batch)))
        else:
            readers = Readers.THOSE_THAT_DIFFER_UNDER_ONE_SEED if has_init else Readers.FIRST
            self.announce(readers, derive(digest(first_batch)) if has_init else 0)

    def announce(self, readers: int, first_batch: int) -> None:
        self._shared[Shared.FIRST_BATCH] = first_batch
        self._shared[Shared.READERS] = readers
        if readers == Readers.FIRST:  # A later part of a chain may yet ask, and must then give all that it has.
            object.__setattr__(self._info, "num_workers", 1)

    def _on_read(self, name: str) -> None:
        if name not in self.asked:
            self.asked.add(name)
            if name == "num_workers" and self.number == 0 and self.readers() == Readers.UNKNOWN:
                self.announce(Readers.ALL, 0)


class _BatchIterator:
    """Implements torchdata's stateful protocol, and passes it on to the data set and its iterator."""

    def __init__(self, batches: BatchedStream) -> None:
        self._batched, self._worker, self._shared = batches, batches.worker, batches.shared
        self._number = self._worker.number if self._worker else 0
        self._count, self.has_ended, self._is_new = 0, False, True
        self._seed = derive(int(self._shared[Shared.SEED]), self._number)
        self._items: Any = None
        if self._worker and self._worker.loaded:
            batches.state.forget_loaded_state(was_cut=not self._worker.loaded.has_ended)
            self._worker.loaded = None
        self._attributes = AttributeSnapshot(batches.dataset) if self._worker and batches.outlives_pass else None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        is_first, self._is_new = self._is_new, False
        batch = self._first() if is_first else self._read()
        if self._attributes and (is_first or self.has_ended) and self._attributes.have_changed(with_generators=True):
            self._shared[Shared.CHANGES_IN_WORKERS] = True
        if batch is None:
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        parts = {"dataset": self._batched.dataset, "items": self._started()}
        own: dict[str, Any] = {"count": self._count, "has_ended": self.has_ended}
        if self._worker and self._number == 0:
            own["readers"] = tuple(self._shared[Shared.READERS : Shared.FIRST_BATCH + 1].tolist())
        return own | {
            key: part.state_dict() for key, part in parts.items() if self._batched.keeps_state and is_stateful(part)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._items = None
        if self._worker:
            self._worker.loaded = self
            if self._number == 0 and (saved := state.get("readers", (Readers.ALL, 0)))[0] != Readers.UNKNOWN:
                self._worker.announce(*saved)
        if "dataset" in state:
            self._batched.dataset.load_state_dict(state["dataset"])
        if "items" in state:
            self._started().load_state_dict(state["items"])
        self._count, self.has_ended = state["count"], state["has_ended"]

    def _first(self) -> Any:
        worker = self._worker
        if worker and worker.number:
            return self._read() if self._count else self._first_unless_repeated(worker)
        batch = None
        try:
            with self._watched():
                batch = self._read(self._note_draws)
        finally:  # The other workers are waiting, also if this one fails.
            if worker:
                worker.decide(batch, has_init=self._batched.users_init is not None)
        return batch

    def _first_unless_repeated(self, worker: _Worker) -> Any:
        readers, own_seed = worker.readers(), self._seed
        self.has_ended |= readers == Readers.FIRST or bool(worker.is_idle)
        if readers == Readers.THOSE_THAT_DIFFER_UNDER_ONE_SEED and not self.has_ended:
            self._seed, self._items = derive(int(self._shared[Shared.SEED]), 0), None
        batch, self._seed = self._read(), own_seed
        if worker.is_idle is None and readers >= Readers.THOSE_THAT_DIFFER:
            worker.is_idle = derive(digest(batch)) == int(self._shared[Shared.FIRST_BATCH])
        self.has_ended |= bool(worker.is_idle)
        return None if worker.is_idle else batch

    def _read(self, after: Callable[[int], None] | None = None) -> Any:
        """A batch and its size, a `Leftovers`, or None at the end."""
        size, items = self._batched.batch_size, self._started()
        self._count += 1
        with seeded(seed := derive(self._seed, self._count)):
            samples = [] if self.has_ended else list(islice(items, size or 1))
            self.has_ended = len(samples) < (size or 1)  # The data set may have rewound itself by now.
            if not samples or (self.has_ended and self._batched.drop_last):
                return None
            if self.has_ended and self._joins_leftovers():
                return Leftovers(pickle.dumps(samples))
            if after:
                after(seed)
            return (self._batched.collate(samples), len(samples)) if size else (self._batched.collate(samples[0]), None)

    def _joins_leftovers(self) -> bool:
        """A short batch from each worker would make more batches than the length says, and the last would be lost."""
        worker = self._worker
        is_shared = worker is not None and worker.is_one_of_several and worker.readers() == Readers.ALL
        return is_shared and length_of(self._batched.dataset) is not None

    def _note_draws(self, seed: int) -> None:
        with seeded(None):
            found = _next_numbers()
        with seeded(seed):
            if found != _next_numbers():
                self._shared[Shared.DRAWS_RANDOM_NUMBERS] = True

    def _watched(self) -> AbstractContextManager[None]:
        if self._number or not self._shared[Shared.WATCHES_RANK]:
            return nullcontext()
        return watching_for_rank(lambda: self._shared.__setitem__(Shared.ASKS_FOR_RANK, True))

    def _started(self) -> Any:
        if self._items is None:
            if self._batched.rewinds:
                self._batched.state.rewind()
            with seeded(self._seed), self._watched():
                self._items = iter(self._batched.dataset)
            self._shared[Shared.ITERATOR_IS_STATEFUL] = is_stateful(self._items)
        return self._items


def _next_numbers() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), device="cpu").item()
