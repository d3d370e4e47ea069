"""The feed for map-style data."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from trainrig._data import workers
from trainrig._data.feed import Feed
from trainrig._data.order import Order
from trainrig._data.randomness import derive, own_generators, reseed, seeded
from trainrig._terminal import notice

Task = tuple[int, Any]
_GATHERED_BYTES = 2**20


class IndexedFeed(Feed):
    def __init__(
        self,
        loader: DataLoader[Any],
        training: bool,
        order: Order,
        fetch: "Fetch",
        settings: workers.WorkerSettings,
        seed: int,
    ) -> None:
        super().__init__(loader, training)
        self.order, self._fetch, self._seed = order, fetch, seed
        if order.batch_size:  # The config may have replaced the loader's own.
            self.batch_size, self.sampler = order.batch_size, order.sampler
        self._tasks = _Tasks()
        self._pool = None
        if settings.count and not fetch.is_whole_batch:
            self._pool = DataLoader(fetch, sampler=self._tasks, **settings.loader_arguments(loader, seed))
        self._next_pass, self._skip = 0, 0
        self._first_pass: int | None = None
        self._last_pass: int | None = None
        self._expected: int | None = None
        self._evaluation_order: list[Any] | None = None
        self._last_weight = order.last_batch_weight()

    @property
    def length(self) -> int | None:
        return self.order.batches()

    def weight(self, position: int) -> float:
        return self._last_weight if self._last_weight != 1.0 and position + 1 == self.length else 1.0

    def seek(self, epoch: int, position: int, passes: int | None, state: Mapping[str, Any] | None) -> None:
        done, self._skip = divmod(position, self.length) if passes and self.length else (0, position)
        self._epoch, self._next_pass = epoch, epoch * (passes or 1) + done
        if state and state.get("last_pass") is not None:
            self._catch_up(state)
        if self._first_pass is None:
            self._first_pass = self._next_pass

    def state(self, position: int) -> dict[str, Any]:
        return {"first_pass": self._first_pass, "last_pass": self._last_pass, "order": self.order.fingerprint}

    def _catch_up(self, state: Mapping[str, Any]) -> None:
        """Bring the sampler to where it was, and see whether it then gives the order that it gave before."""
        self._first_pass, self._last_pass = state["first_pass"], state["last_pass"]
        start = state["first_pass"] if self.order.depends_on_earlier_passes else state["last_pass"]
        for number in range(start, self._next_pass):
            self.order.replay(number)
            if number == state["last_pass"]:
                self._compare(state["order"])
        if self._next_pass == state["last_pass"]:
            self._expected = state["order"]

    def _compare(self, expected: int | None) -> None:
        if self.order.fingerprint != expected:
            notice(
                f"This resume is not bit-exact: {type(self.order.sampler).__name__} gives another order than "
                "before. Either the data changed, or the sampler has an unseeded generator of its own."
            )

    def _batches(self) -> Iterator[Any]:
        number, skip = self._next_pass, self._skip
        if self.training:
            self._next_pass, self._skip, self._last_pass = number + 1, 0, number
            batches = self.order.indices(number, skip)
            if self._expected is not None:
                self._compare(self._expected)
                self._expected = None
        elif self.length is None:
            batches = self.order.indices(0, 0)
        else:
            if self._evaluation_order is None:
                self._evaluation_order = list(self.order.indices(0, 0))
            batches = iter(self._evaluation_order)

        if self._fetch.is_whole_batch:
            yield from self._fetch.whole_batches(batches)
            return
        tasks = ((derive(self._seed, number, i), batch) for i, batch in enumerate(batches, skip))
        if self._pool is None:
            yield from map(self._fetch.__getitem__, tasks)
            return
        if not self._pool.persistent_workers:
            self.close()
        self._tasks.waiting = tasks
        self._running = workers.start(self._pool)
        yield from self._running


class Fetch(Dataset[Any]):
    """Loads and collates one batch under a seed of its own, whichever process does it."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched
        self._tensors, self._rows = _as_tensors(dataset) if batched and collate is default_collate else ((), None)
        self._generators = own_generators(dataset, collate)

    @property
    def is_whole_batch(self) -> bool:
        """Plain tensors are indexed a batch at a time, and have no randomness to seed."""
        return bool(self._tensors)

    def whole_batches(self, batches: Iterator[list[int]]) -> Iterator[list[torch.Tensor]]:
        """Small batches are gathered many at a time, because each call into torch costs more than its copying."""
        row_bytes = sum(tensor[:1].nbytes for tensor in self._tensors)
        for first in batches:
            group = [first, *islice(batches, min(_GATHERED_BYTES // max(row_bytes * len(first), 1), 64))]
            rows = torch.from_numpy(np.fromiter(chain.from_iterable(group), np.int64))
            rows = rows if self._rows is None else self._rows[rows]
            sizes = [len(batch) for batch in group]
            parts = [_split(tensor[rows], sizes) for tensor in self._tensors]
            yield from map(list, zip(*parts, strict=True))

    def __getitem__(self, task: Task) -> Any:
        seed, indices = task
        with seeded(seed):
            for position, generator in enumerate(self._generators):
                reseed(generator, derive(seed, position))
            if not self._batched:
                return self._collate(self.dataset[indices])
            if several := getattr(self.dataset, "__getitems__", None):
                return self._collate(several(indices))
            return self._collate([self.dataset[index] for index in indices])


class _Tasks:
    def __init__(self) -> None:
        self.waiting: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.waiting


def _split(rows: torch.Tensor, sizes: list[int]) -> Any:
    """Unlike `Tensor.split`, this gives each batch memory of its own, so that one may be changed or kept."""
    return torch.ops.aten.split_with_sizes_copy(rows, sizes) if len(sizes) > 1 else [rows]


def _as_tensors(dataset: Any) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None]:
    """The tensors behind a TensorDataset, and the rows that Subsets pick from them."""
    if type(dataset) is Subset:
        tensors, rows = _as_tensors(dataset.dataset)
        if not tensors:
            return (), None
        picked = torch.as_tensor(dataset.indices, dtype=torch.int64)
        return tensors, picked if rows is None else rows[picked]
    is_plain = type(dataset) is TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.layout == torch.strided for tensor in dataset.tensors
    )
    # Indexing keeps a tensor's memory layout, where stacking samples would make it contiguous.
    return (dataset.tensors, None) if is_plain and all(t.is_contiguous() for t in dataset.tensors) else ((), None)
