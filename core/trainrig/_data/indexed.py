"""The feed for map-style data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data
from torchdata.stateful_dataloader.sampler import BatchSampler as StatefulBatchSampler
from typing_extensions import override

from trainrig._data import workers
from trainrig._data.feed import Feed, Seek
from trainrig._data.fetch import Contents, Fetch, Task, whole_batches
from trainrig._data.generators import Twins, own_generators
from trainrig._data.order import DrawnBatches, Order, Pass
from trainrig._data.pinning import pinned
from trainrig._data.randomness import derive
from trainrig._hardware.world import World
from trainrig._terminal import notice


@dataclass(frozen=True, kw_only=True)
class Seeds:
    order: int
    batches: int
    twins: Twins


class IndexedFeed(Feed):
    def __init__(
        self,
        shown: data.DataLoader[Any],
        training: bool,
        seeds: Seeds,
        policy: workers.WorkerPolicy,
        world: World,
        *,
        keeps_batches_whole: bool = False,
    ) -> None:
        """With `keeps_batches_whole`, even torch's own BatchSampler is dealt out to the ranks a batch at a time."""
        super().__init__(shown, training)
        self._seeds, self._policy, self._keeps_batches_whole = seeds, policy, keeps_batches_whole
        self._worker_seeds = torch.Generator().manual_seed(derive(seeds.order, "workers"))
        self._held_over: dict[int, tuple[Iterator[Any], Any]] = {}
        self.world = world
        if self.order.is_sharded_by_user(shown.dataset):
            self.world = World()
        self._splits_batches = self.world.size > 1 and self.order.batch_size is not None
        self._fetch = self._new_fetch()
        self._tasks = _Tasks()
        self._pool: data.DataLoader[Any] | None = None
        self._contents: Contents | None = None
        self._pass: Pass | None = None
        """The pass that was drawn last."""
        self._is_pass_unread = False
        self._next_pass, self._skip = 0, 0
        self._drawn: list[list[int]] = []
        """The first and last number of each run of passes that training has drawn."""
        self._passes: int | None = None
        self._epochs_first_pass = 0
        self._first_length, self._has_changed_length = self.stated_length, False

    @property
    def order(self) -> Order:
        """As the loader has it now."""
        grouping = self.shown.batch_sampler
        grouping = grouping.whole if isinstance(grouping, RankBatches) else grouping
        if type(grouping) in (data.BatchSampler, StatefulBatchSampler) and not self._keeps_batches_whole:
            sampler, size, drop_last = grouping.sampler, grouping.batch_size, grouping.drop_last
        else:
            sampler, size, drop_last = self.shown.sampler if grouping is None else grouping, None, False
            sampler = sampler.whole if isinstance(sampler, RankBatches) else sampler
        return Order(sampler, size, drop_last, self.training, self._seeds.order, self.world, self._held_over)

    @property
    @override
    def stated_length(self) -> int | None:
        batches = self.order.batches()
        if batches is not None and type(self.shown).__len__ is not data.DataLoader.__len__:
            return min(batches, len(self.shown))
        return batches

    @property
    @override
    def length(self) -> int | None:
        if not self.training or self._pass is None or self._pass.length is None:
            return self.stated_length
        has_own_length = type(self.shown).__len__ is not data.DataLoader.__len__
        return min(self._pass.length, len(self.shown)) if has_own_length else self._pass.length

    @override
    def weight(self, position: int) -> float:
        drawn = self._pass
        return drawn.last_weight if drawn is not None and position + 1 == drawn.length else 1.0

    @property
    @override
    def knows_weights(self) -> bool:
        return self._splits_batches

    @property
    @override
    def has_cycled(self) -> bool:
        return self._pass is not None and self._pass.number > self._epochs_first_pass

    @override
    def seek(self, to: Seek) -> None:
        length = self.stated_length
        self._has_changed_length |= length != self._first_length
        done, self._skip = divmod(to.position, length) if to.passes and length else (0, to.position)
        self._epoch, self._passes, self._epochs_first_pass = to.epoch, to.passes, to.epoch * (to.passes or 1)
        self._next_pass = self._epochs_first_pass + done
        saved = to.state if to.state and to.state.get("last_pass") is not None else None
        if saved:
            self._catch_up(saved)
        # Drawn now, so that the loop learns how many batches the epoch really has.
        self._pass, self._is_pass_unread = self._draw(self._next_pass), True
        if saved and saved["last_pass"] == self._next_pass:
            self._compare(self._pass, saved["order"])

    @override
    def state(self, position: int) -> dict[str, Any]:
        return {
            "drawn": [list(each) for each in self._drawn],
            "last_pass": self._pass and self._pass.number,
            "order": self._pass and self._pass.fingerprint,
            "has_changed_length": self._has_changed_length,
        }

    @override
    def samples_at(self, position: int) -> Any:
        drawn = self._pass
        if drawn is None or not drawn.length:
            return None
        done, within = divmod(position, drawn.length) if self._passes else (0, position)
        return next(drawn.batches(within), None) if self._epochs_first_pass + done == drawn.number else None

    @override
    def begin_evaluation(self) -> None:
        order = self.order
        # A sampler with a generator of its own is drawn once, so that every validation has the same samples.
        is_reusable = self._pass is not None and self._pass.length is not None and self._pass.length == order.batches()
        if any(self.world.all_reduce_max(not (is_reusable and own_generators(order.sampler)))):
            self._pass = order.draw(0)
        self._is_pass_unread = True

    def fetch(self, indices: Any) -> Any:
        """One batch, outside any pass."""
        return self._fetch[Task(0, 0, indices)]

    def peek(self) -> Iterator[Any]:
        """This rank's indices, for users' code that iterates the shown loader, possibly on this rank alone."""
        return self.order.indices(self._pass.number if self._pass else 0, skip=0)

    def _draw(self, number: int) -> Pass:
        if self._drawn and self._drawn[-1][1] + 1 == number:
            self._drawn[-1][1] = number
        else:
            self._drawn.append([number, number])
        return self.order.draw(number)

    def _catch_up(self, state: Mapping[str, Any]) -> None:
        """Bring the sampler to where it was, and see whether it then gives the order that it gave before."""
        order, last = self.order, state["last_pass"]
        self._has_changed_length |= state.get("has_changed_length", False)
        earlier = [[last, last]]
        if order.depends_on_earlier_passes:
            earlier = state.get("drawn") or [[state["first_pass"], last]]
        for first, final in earlier:
            for number in range(first, min(final + 1, self._next_pass)):
                drawn = self._draw(number)
                # Where the user's code resizes the data between epochs, an earlier epoch cannot be drawn again.
                if number == last and not self._has_changed_length:
                    self._compare(drawn, state["order"])

    def _compare(self, drawn: Pass, expected: int | None) -> None:
        if drawn.fingerprint != expected:
            notice(
                f"This resume is not bit-exact: {type(self.order.sampler).__name__} gives another order than "
                "before. Either the data changed, or the sampler has an unseeded generator of its own."
            )

    @override
    def _batches(self) -> Iterator[Any]:
        number, skip = self._next_pass, self._skip
        batches = self._training_indices() if self.training else self._evaluation_indices()
        self._read_loader()
        tasks = (Task(number, position, batch) for position, batch in enumerate(batches, skip))
        if (is_plain := self._fetch.is_plain_tensors) or not self.shown.num_workers:
            loaded = whole_batches(self._fetch.dataset, batches) if is_plain else map(self._fetch.__getitem__, tasks)
            yield from map(pinned, loaded) if self._policy.pins(self.shown) else loaded
            return
        if self._pool is None:
            arguments = self._policy.loader_arguments(self.shown, self._worker_seeds)
            self._pool = data.DataLoader(self._fetch, sampler=self._tasks, **arguments)
        self._tasks.waiting = tasks
        self._running = workers.start(self._pool)
        yield from self._running

    def _training_indices(self) -> Iterator[Any]:
        if self._pass is None or not self._is_pass_unread:  # It cycles beside a longer loader.
            self._pass = self._draw(self._next_pass)
        skip, self._skip, self._is_pass_unread = self._skip, 0, False
        self._next_pass += 1
        return self._pass.batches(skip)

    def _evaluation_indices(self) -> Iterator[Any]:
        if not self._is_pass_unread:
            self.begin_evaluation()
        assert self._pass is not None
        given: list[Any] = []
        is_listed = self._pass.length is not None
        self.batch_indices = DrawnBatches(self._pass) if is_listed else given
        self._is_pass_unread, self.batch_sizes = False, []
        for indices in self._pass.batches(0):
            if not is_listed:
                given.append(indices)
            self.batch_sizes.append(len(indices) if isinstance(indices, list) else None)
            yield indices

    def _read_loader(self) -> None:
        """Take over what the user's code has changed in the loader since the last pass."""
        loader, pool = self.shown, self._pool
        is_kept = pool is not None and pool.persistent_workers and pool.num_workers == loader.num_workers
        if loader.num_workers and self._policy.keeps_workers and not loader.persistent_workers:
            # The user did not ask for workers that hold on to an old copy of the data.
            before, self._contents = self._contents, Contents(loader.dataset, loader.collate_fn)
            is_kept = is_kept and before is not None and before.is_same(self._contents)
        if not is_kept:
            self.close()
            self._fetch, self._pool = self._new_fetch(), None

    def _new_fetch(self) -> Fetch:
        loader, seeds = self.shown, self._seeds
        return Fetch(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, seeds.batches, seeds.twins)


class RankBatches:
    """This rank's share of a loader's batches. Other attributes are those of the user's own sampler."""

    whole: Any
    _feed: IndexedFeed

    def __init__(self, whole: Any, feed: IndexedFeed) -> None:
        vars(self).update(whole=whole, _feed=feed)

    def __getattr__(self, name: str) -> Any:
        if name == "whole":  # Asked for while it is being copied.
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.whole, name, value)

    def __iter__(self) -> Iterator[Any]:
        return self._feed.peek()

    def __len__(self) -> int:
        if (length := self._feed.order.batches()) is None:
            raise TypeError("this sampler has no length")
        return length


class _Tasks:
    def __init__(self) -> None:
        self.waiting: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.waiting
