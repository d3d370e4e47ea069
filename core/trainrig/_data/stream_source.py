"""Where a stream's batches come from: a DataLoader that the engine runs in its own way, or any other iterable."""

import copy
import pickle
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from typing_extensions import override

from trainrig._base.terminal import notice
from trainrig._data.held import glimpse
from trainrig._data.order import length_of
from trainrig._data.pool import Pool, WorkersLost, WorkerWatch
from trainrig._data.stream_batches import BatchedStream, Leftovers, Readers, Shared
from trainrig._data.stream_sharding import watching_for_rank
from trainrig._data.stream_state import StreamState
from trainrig._data.workers import WorkerPolicy
from trainrig._folder import heartbeat
from trainrig._state.digest import digest
from trainrig._state.randomness import derive, seeded

_SECONDS_TO_CATCH_UP = 60


class Item(NamedTuple):
    batch: Any
    size: int | None


class Source:
    """A loader that the engine cannot see into. It is read as it is, and is itself the stream."""

    state: StreamState | None = None
    """That of the data set behind the loader, where the engine can reach it."""

    def __init__(self, user_loader: Any, *, may_load: bool) -> None:
        """`may_load` says whether a resume may load the stream's saved state, in place of reading the pass again."""
        self.user_loader = self.loader = self.stream = user_loader
        self.may_load = may_load
        self.watches_rank = False
        """Whether to find out, while the next pass begins, if the stream asks which rank it is on."""
        self.passes_opened = 0
        self._items: Iterator[Any] = iter(())
        self._asks_for_rank = False

    @property
    def name(self) -> str:
        return type(self.stream).__name__

    @property
    def length(self) -> int | None:
        return length_of(self.user_loader)

    @property
    def drops_last(self) -> bool:
        return False

    @property
    def workers(self) -> int:
        """Those that the engine runs."""
        return 0

    @property
    def holds_samples(self) -> bool:
        """Whether this pass has read samples that the loader's `state_dict` would leave out."""
        return False

    @property
    def asks_for_rank(self) -> bool:
        return self._asks_for_rank or bool(self.shared(Shared.ASKS_FOR_RANK))

    def shared(self, key: Shared) -> int:
        """What the process that reads the stream has found out."""
        return 0

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def open(self, seed: int, state: Any, num_workers: int | None, *, has_changed: bool) -> None:
        """Begin a pass, from a saved `state` if there is one. `has_changed` says that hooks have changed the stream."""
        self.passes_opened += 1
        if state is not None:
            self.loader.load_state_dict(state)
        with seeded(seed), self._watched():
            self._items = self._iterator(state)

    def read(self) -> Item | None:
        """None at the end of the pass."""
        with self._watched():
            return next((Item(each, None) for each in self._items), None)

    def close(self) -> None:
        return

    def stop_idle_workers(self) -> bool:
        """For an evaluation that is done with this stream for now. Returns whether there were any."""
        if has_workers := isinstance(self.loader, DataLoader) and bool(self.loader.num_workers):
            self._items = iter(())  # torch ends the workers with their iterator, unless they persist.
        return has_workers

    def mention_idle_workers(self) -> None:
        if self.workers > 1 and self.shared(Shared.READERS) == Readers.FIRST:
            notice(
                f"{self.name} does not shard itself among the loader's workers, so one of them reads it all. To use "
                "the others, give each its part by the id and num_workers of torch.utils.data.get_worker_info()."
            )

    def _iterator(self, state: Any) -> Iterator[Any]:
        return iter(self.loader)  # type: ignore[no-any-return]

    def _watched(self) -> AbstractContextManager[None]:
        return watching_for_rank(lambda: setattr(self, "_asks_for_rank", True)) if self.watches_rank else nullcontext()


class DataLoaderSource(Source):
    """A plain DataLoader over a stream. While it is open, `loader` is torchdata's, with the user's settings."""

    state: StreamState

    def __init__(
        self, user_loader: Any, policy: WorkerPolicy, watch: WorkerWatch, *, training: bool, resume: str
    ) -> None:
        # torchdata's loader calls `torch.set_vital`, which torch keeps only as a stub that warns, and is to drop.
        vars(torch).setdefault("set_vital", lambda *arguments: None)
        self.state = StreamState(user_loader.dataset)
        may_load = training and resume != "replay" and (resume == "state" or self.state.is_whole)
        super().__init__(user_loader, may_load=may_load)
        self.stream, self._policy, self._watch = user_loader.dataset, policy, watch
        self._batched = BatchedStream(user_loader, self.state, keeps_state=may_load, rewinds=not training)
        self._leftovers: list[Any] | None = None

    @property
    @override
    def length(self) -> int | None:
        return self._batched.length()

    @property
    @override
    def drops_last(self) -> bool:
        return self._batched.drop_last

    @property
    @override
    def workers(self) -> int:
        return int(self.loader.num_workers)

    @property
    @override
    def holds_samples(self) -> bool:
        return self._leftovers is not None

    @override
    def shared(self, key: Shared) -> int:
        return int(self._batched.shared[key])

    @override
    def set_epoch(self, epoch: int) -> None:
        self.state.set_epoch(epoch)

    @override
    def open(self, seed: int, state: Any, num_workers: int | None, *, has_changed: bool) -> None:
        settings, batched, self._leftovers = copy.copy(self.user_loader), self._batched, None
        batched.take_settings(settings)
        if num_workers not in (None, settings.num_workers):  # A stream's order depends on their number.
            vars(settings).update(num_workers=num_workers, prefetch_factor=settings.prefetch_factor or 2)
        batched.shared[Shared.SEED], batched.shared[Shared.WATCHES_RANK] = seed, self.watches_rank
        persist = self.loader is not self.user_loader and self.loader.persistent_workers
        # Workers in which the stream keeps something of its own stay, though they miss what has changed here.
        are_current = self.shared(Shared.CHANGES_IN_WORKERS) or (not has_changed and state is None)
        if not (persist and self.workers == settings.num_workers and are_current):
            self.close()
            batched.shared[Shared.READERS] = Readers.UNKNOWN
            vars(settings)["worker_init_fn"] = batched.start_worker
            seeds = torch.Generator().manual_seed(derive(seed, "workers"))
            self.loader = StatefulDataLoader(batched, **self._policy.loader_arguments(settings, seeds))
        super().open(seed, state, num_workers, has_changed=has_changed)

    @override
    def read(self) -> Item | None:
        """The workers' short last batches are joined, so that there are as many batches as the length says."""
        size = self._batched.batch_size or 1
        while len(self._leftovers or ()) < size:
            if (found := next(self._items, None)) is None:
                break
            if not isinstance(found, Leftovers):
                return Item(*found)
            self._leftovers = [*(self._leftovers or ()), *pickle.loads(found.samples)]
        if not self._leftovers:
            return None
        samples, self._leftovers = self._leftovers[:size], self._leftovers[size:]
        return Item(self._batched.collate(samples), len(samples))

    @override
    def close(self) -> None:
        if isinstance(self._items, _WorkersPass):
            self._items.stop()
        self.loader, self._items = self.user_loader, iter(())
        if self._batched.rewinds:
            self.state.rewind()

    @override
    def stop_idle_workers(self) -> bool:
        if has_idle := bool(self.workers) and not self.loader.persistent_workers:
            self.close()
        return has_idle

    @override
    def _iterator(self, state: Any) -> Iterator[Any]:
        if not self.workers:
            return super()._iterator(state)
        # New workers would lack what the stream has kept in the old ones from earlier passes.
        return _WorkersPass(self.loader, self._watch, state, may_repeat=not self.shared(Shared.CHANGES_IN_WORKERS))

    @override
    def _watched(self) -> AbstractContextManager[None]:
        """`BatchedStream` watches for itself, in whichever process reads it."""
        return nullcontext()


class _WorkersPass:
    """One pass through workers. If they are lost, new ones read it again up to here, so that the run can save."""

    def __init__(self, loader: StatefulDataLoader, watch: WorkerWatch, state: Any, *, may_repeat: bool) -> None:
        """`state` is what the loader has loaded for this pass, if anything."""
        self._loader, self._watch, self._state, self._may_repeat = loader, watch, state, may_repeat
        self._seeds = loader.generator.get_state()
        self._given, self._last = 0, glimpse(None)
        self._pool = Pool(loader, watch)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._pool)
        except WorkersLost as loss:
            if not self._watch.wants_replacement(loss) or not self._may_repeat:
                raise
            item = self._from_new_workers(loss)
        self._given, self._last = self._given + 1, glimpse(item)
        return item

    def stop(self) -> None:
        self._pool.stop()

    def _from_new_workers(self, loss: WorkersLost) -> Any:
        loader, lost, self._may_repeat = self._loader, self._loader._iterator, False
        deadline, item = time.monotonic() + _SECONDS_TO_CATCH_UP, None
        loader._iterator = None
        loader.generator.set_state(self._seeds)
        try:
            if self._state is not None:
                loader.load_state_dict(self._state)
            self._pool = Pool(loader, self._watch)
            for _ in range(self._given):
                if (item := next(self._pool, None)) is None or time.monotonic() > deadline:
                    raise loss
                heartbeat.beat()
            if digest(glimpse(item)) != digest(self._last):
                raise loss
            return next(self._pool)
        except WorkersLost:
            self._pool.stop()
            loader._iterator = lost  # It has the state after the last batch that was given.
            raise
