"""The feed for iterable data sets, and for loaders that the engine cannot see into."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from typing_extensions import override

from trainrig._data import workers
from trainrig._data.feed import Feed
from trainrig._data.order import length_of
from trainrig._data.randomness import derive, seeded
from trainrig._hardware.world import World
from trainrig._terminal import notice

_END = object()


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class StreamFeed(Feed):
    """Reads a DataLoader over a stream through a stateful loader of its `Batches`, and anything else as it is."""

    def __init__(
        self, shown: Any, training: bool, seed: int, world: World, shard: bool, policy: workers.WorkerPolicy | None
    ) -> None:
        """`policy` is None for a loader that the engine cannot see into."""
        super().__init__(shown, training)
        self._seed, self._world = seed, world
        self._own: Batches | None = None
        self._source = self._keeper = shown
        if policy is not None:
            self._own, self._keeper = Batches(shown), shown.dataset
            seeds = torch.Generator().manual_seed(derive(seed, "workers"))
            self._source = StatefulDataLoader(self._own, **policy.loader_arguments(shown, seeds))
        self._deals: bool | None = None if shard and world.size > 1 else False
        self._pass = self._given = self._taken = 0
        self._resume: Mapping[str, Any] | None = None
        self._before_last: dict[str, Any] = {}

    @property
    @override
    def length(self) -> int | None:
        if self._world.size > 1:
            return None  # A rank's share shows only while reading.
        return self._own.length() if self._own else length_of(self.shown)

    @override
    def seek(self, epoch: int, position: int, passes: int | None, state: Mapping[str, Any] | None) -> None:
        self._epoch, self._pass, self._given = epoch, -1, position
        if state is None or "deals" not in state:  # The latter was written by a feed of another kind.
            return
        name = type(self._keeper).__name__
        if getattr(self._source, "persistent_workers", False):
            notice(f"This resume may not be bit-exact: the persistent workers of {name} have state of their own.")
        elif not is_stateful(self._keeper) and not state.get("iterator_is_stateful"):
            notice(
                f"{name} has no state_dict() and load_state_dict(), so the epoch's first batches are read again "
                "and dropped. The resume is bit-exact only if they come in the same order."
            )
        self._deals = state["deals"] if state["ranks"] == self._world.size else self._deals
        if position:
            self._resume, self._pass = state, state["pass"] - 1
        elif state.get("kept") is not None:
            self._keeper.load_state_dict(state["kept"])

    @override
    def state(self, position: int) -> dict[str, Any]:
        if position == 0:
            # A loader's state after its last batch would end the next epoch at once, unlike a data set's.
            kept = self._keeper.state_dict() if self._own and is_stateful(self._keeper) else None
            return self._facts() | {"kept": copy.deepcopy(kept)}
        # For data without a length, Lightning reads one batch ahead.
        return self._snapshot() if position >= self._given else self._before_last

    def _facts(self) -> dict[str, Any]:
        own = self._own is not None and self._own.iterator_is_stateful
        return {"deals": self._deals, "ranks": self._world.size, "iterator_is_stateful": own}

    def _snapshot(self) -> dict[str, Any]:
        source = copy.deepcopy(self._source.state_dict()) if is_stateful(self._source) else None
        workers = getattr(self._source, "num_workers", 0)
        return self._facts() | {
            "pass": self._pass,
            "taken": self._taken,
            "source": source,
            "workers": workers,
        }

    @override
    def _batches(self) -> Iterator[Any]:
        self._pass = self._pass + 1 if self.training else 0
        self.batch_sizes = []
        items, has_length = self._open(), self.length is not None
        while True:
            if self.training and not has_length:
                self._before_last = self._snapshot()
            if (batch := self._next_own(items)) is _END:
                return
            batch, size = batch if self._own else (batch, None)
            if not self.training:
                self.batch_sizes.append(size)
            self._given += 1
            yield batch

    def _open(self) -> Iterator[Any]:
        resume, self._resume, self._taken = self._resume, None, 0
        seed = derive(self._seed, self._epoch, self._pass)
        if self._own:
            self._own.seed[0] = seed
            self._own.read(self.shown)
        is_loadable = resume and resume["source"] and resume["workers"] == getattr(self._source, "num_workers", 0)
        if resume and is_loadable:
            self._source.load_state_dict(resume["source"])
            self._taken = resume["taken"]
        elif resume and resume["source"]:
            notice("This resume is not bit-exact: a stream's order depends on num_workers, which has changed.")
        if not getattr(self._source, "persistent_workers", False):
            self.close()
        with seeded(seed):
            items = workers.start(self._source) if self._own else iter(self._source)
        self._running = items if self._own else None
        while resume and self._taken < resume["taken"]:
            self._take(items)
        return items

    def _take(self, items: Iterator[Any]) -> Any:
        self._taken += 1
        with seeded(derive(self._seed, self._epoch, self._pass, self._taken)):
            return next(items, _END)

    def _next_own(self, items: Iterator[Any]) -> Any:
        batch = self._take(items)
        if self._deals is None:  # Ranks that start with the same batch have not been sharded by the user.
            self._deals = len(set(self._world.gather(_digest(batch)))) == 1
        if self._deals:
            round_ = [batch, *(self._take(items) for _ in range(self._world.size - 1))]
            return _END if self.training and round_[-1] is _END else round_[self._world.rank]
        if self.training and self._world.all_reduce_max(batch is _END)[0]:
            return _END  # Every rank must take the same number of steps.
        return batch


class Batches(IterableDataset[Any]):
    """Collates a loader's stream into batches, each read under a seed of its own, and given with its size."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.read(loader)
        self.seed = torch.zeros(1, dtype=torch.int64).share_memory_()  # Persistent workers see it change.
        self.iterator_is_stateful = False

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
            key: part.state_dict() for key, part in parts.items() if is_stateful(part)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._items = None
        if "dataset" in state:
            self._of.dataset.load_state_dict(state["dataset"])
        if "items" in state:
            self._started().load_state_dict(state["items"])
        if not {"dataset", "items"} & state.keys():
            for _ in range(state["count"]):
                next(self, None)
        self._count, self._has_ended = state["count"], state["has_ended"]

    def _started(self) -> Any:
        if self._items is None:
            with seeded(self._seed):
                self._items = iter(self._of.dataset)
            self._of.iterator_is_stateful = is_stateful(self._items)
        return self._items


def _digest(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple(_digest(item) for item in value.values())
    if isinstance(value, list | tuple):
        return tuple(map(_digest, value))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return _digest(vars(value)) if hasattr(value, "__dict__") else None if value is _END else repr(value)
