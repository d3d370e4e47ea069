"""The feed for map-style data."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, tee
from typing import Any

import torch
from torch.utils import data
from torchdata.stateful_dataloader.sampler import BatchSampler as StatefulBatchSampler
from typing_extensions import override

from trainrig._data import workers
from trainrig._data.feed import Feed, Seek
from trainrig._data.fetch import Fetch, Task, whole_batches
from trainrig._data.global_batch import Cut
from trainrig._data.holders import is_in_plain_sight, parts_of_sampler
from trainrig._data.indexed_passes import TrainingPasses
from trainrig._data.indexed_workers import IndexedWorkers
from trainrig._data.order import DrawnBatches, Order, Pass
from trainrig._data.pinning import pinned
from trainrig._data.pool import WorkersLost, WorkerWatch
from trainrig._data.shares import EVEN, Share
from trainrig._data.splits import has_own_samples
from trainrig._ranks.world import World
from trainrig._state.generators import PairedGenerators, own_generators
from trainrig._state.randomness import derive
from trainrig._state.walk import own_dict


@dataclass(frozen=True, kw_only=True)
class Seeds:
    order: int
    batches: int
    paired: PairedGenerators


def is_plain_batch_sampler(sampler: object) -> bool:
    """Whether it only cuts another sampler's indices into batches, so that the engine may cut them otherwise."""
    return type(sampler) in (data.BatchSampler, StatefulBatchSampler)


class IndexedFeed(Feed):
    """`Order` says which samples each batch has, and `Fetch` loads them, here or in `IndexedWorkers`."""

    def __init__(
        self,
        user_loader: data.DataLoader[Any],
        training: bool,
        seeds: Seeds,
        policy: workers.WorkerPolicy,
        watch: WorkerWatch,
        world: World,
        *,
        keeps_batches_whole: bool = False,
        fewest: int = 1,
        is_exact: bool = True,
        cut: Cut | None = None,
    ) -> None:
        """With `keeps_batches_whole`, even torch's own BatchSampler is dealt out to the ranks a batch at a time.

        `fewest` is the number of samples that a rank needs for a training batch. Without `is_exact`, a resume goes on
        whatever order the sampler gives.
        """
        super().__init__(user_loader, training)
        self._seeds, self._policy, self._keeps_batches_whole = seeds, policy, keeps_batches_whole
        self._watch = watch
        self._workers = IndexedWorkers(policy, watch, derive(seeds.order, "workers"), training=training)
        self._lookahead: dict[int, tuple[Iterator[Any], Any]] = {}
        self._fewest, self._cut = fewest, cut
        self._loads: Callable[[int, int], bool] | None = None
        self.all_ranks = self.world = world
        """The ranks among which the feed shards. That is this one alone if the user's code shards the data."""
        if world.size > 1 and self._is_sharded_by_user():
            self.world = World()
        self._splits_batches = self.world.size > 1 and self.order.batch_size is not None
        self._fetch = self._new_fetch()
        self._pass: Pass | None = None
        """The pass that was drawn last."""
        self._is_pass_unread = False
        self._next_pass, self._skip = 0, 0
        self._passes = TrainingPasses(self, is_exact=is_exact)
        self._replayed: tuple[Pass, list[object]] | None = None
        self._fetches_to_observe = 2
        self._passes_per_epoch: int | None = None
        """Set when the loader cycles beside a longer one."""
        self._epochs_first_pass = 0
        self._first_length, self._has_changed_length = self.stated_length, False

    @property
    def order(self) -> Order:
        """As the loader has it now."""
        sampler, size, drop_last = self._users_sampler, None, False
        is_batched = self.user_loader.batch_sampler is not None
        if is_batched and is_plain_batch_sampler(sampler) and not self._keeps_batches_whole:
            sampler, size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
        seed = self._seeds.order
        return Order(
            sampler, size, drop_last, self.training, seed, self.world, self._lookahead, self._fewest, self._cut
        )

    @property
    @override
    def stated_length(self) -> int | None:
        batches = self.order.batches()
        return None if batches is None else self._within_own_length(batches)

    @property
    @override
    def length(self) -> int | None:
        if not (self.training or self.is_ready) or self._pass is None or self._pass.length is None:
            return self.stated_length
        return self._within_own_length(self._pass.length)

    @override
    def share(self, position: int) -> Share:
        drawn = self._pass
        return drawn.shares.get(self._within(drawn, position), EVEN) if drawn and drawn.shares else EVEN

    @override
    def scale(self, position: int) -> float | None:
        drawn = self._pass
        return drawn.scales.get(self._within(drawn, position), 1.0) if drawn and drawn.scales else 1.0

    @override
    def filled(self, position: int) -> Fraction:
        return self.share(position).filled if self.world is self.all_ranks else EVEN.filled

    def _within(self, drawn: Pass, position: int) -> int:
        return position % drawn.length if self._passes_per_epoch and drawn.length else position

    def take_turns(self, loads: Callable[[int, int], bool] | None) -> None:
        """Give the batches of one process, with None in place of those that `loads(position, first)` declines."""
        self.world = self.all_ranks = World()
        self._loads, self._splits_batches, self._first_length = loads, False, self.stated_length

    @property
    def fingerprint(self) -> int | None:
        """Of the pass that was drawn last."""
        return self._pass.fingerprint if self._pass else None

    @override
    def is_in_first_pass(self, position: int) -> bool:
        if self._pass is None or self._pass.length is None:
            return not self.has_cycled
        return position < self._pass.length

    @property
    def samplers(self) -> list[Any]:
        """The user's own, from the outermost in."""
        outer = self._users_sampler
        inner = own_dict(outer).get("sampler", outer)
        return [outer] if inner is outer else [outer, inner]

    @override
    def replayed(self) -> Sequence[object]:
        """A sampler whose state only drawing from it again gives back."""
        if (drawn := self._pass) is None or not self.training:
            return ()
        if self._replayed is None or self._replayed[0] is not drawn:
            first = drawn.items[0] if isinstance(drawn.items, list) and drawn.items else 0
            can_save_items = drawn.lazy is None and type(first[0] if type(first) is list and first else first) is int
            is_read_ahead = any(each.stated_length is None for each in self.group)
            is_observed = can_save_items and not is_read_ahead and all(map(is_in_plain_sight, self.samplers))
            self._replayed = drawn, [] if is_observed else parts_of_sampler(self.samplers[0])
        return self._replayed[1]

    @override
    def close(self) -> None:
        self._workers.close()

    @override
    def begin_epoch(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        self._passes.before_hooks(state)

    @property
    @override
    def tensors(self) -> Sequence[torch.Tensor]:
        return self._fetch.tensors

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
        self._passes_per_epoch, self._epochs_first_pass = to.passes, to.epoch * (to.passes or 1)
        self._next_pass, self.is_ready = self._epochs_first_pass + done, True
        saved = to.state if to.state and to.state.get("last_pass") is not None else None
        self._has_changed_length |= bool(saved and saved.get("has_changed_length"))
        # Drawn now, so that the loop learns how many batches the epoch really has.
        self._pass, self._is_pass_unread = self._passes.enter(self._next_pass, self._skip, saved), True

    @override
    def state(self, position: int) -> dict[str, Any]:
        has_changed_length = self._has_changed_length or self.stated_length != self._first_length
        return self._passes.state_dict(self._pass, is_in_pass=position > 0) | {"has_changed_length": has_changed_length}

    @override
    def samples_at(self, position: int) -> Any:
        drawn = self._pass
        if drawn is None or not drawn.length:
            return None
        done, within = divmod(position, drawn.length) if self._passes_per_epoch else (0, position)
        return next(drawn.batches(within), None) if self._epochs_first_pass + done == drawn.number else None

    @override
    def begin_evaluation(self) -> None:
        order = self.order
        # A sampler with a generator of its own is drawn once, so that every validation has the same samples.
        is_reusable = self._pass is not None and self._pass.length is not None and self._pass.length == order.batches()
        if any(self.world.all_reduce_max(not (is_reusable and own_generators(order.sampler)))):
            self._pass = order.draw(0)
        if self._pass and self.world is not self.all_ranks and order.names_its_rank(self.all_ranks.size):
            self._pass = order.without_padding(self._pass, self.all_ranks)
        self._is_pass_unread = self.is_ready = True

    def fetch(self, indices: Any) -> Any:
        """One batch, outside any pass."""
        return self._fetch[Task(0, 0, indices)]

    def peek(self) -> Iterator[Any]:
        """This rank's indices, for users' code that iterates its loader, possibly on this rank alone."""
        return self.order.indices(self._pass.number if self._pass else 0, skip=0)

    @property
    def _users_sampler(self) -> Any:
        """The loader's batch sampler, or else its sampler."""
        loader = self.user_loader
        outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        return outer.whole if isinstance(outer, RankBatches) else outer

    def _within_own_length(self, batches: int) -> int:
        """A subclass of DataLoader may end an epoch early by its `__len__`."""
        has_own_length = type(self.user_loader).__len__ is not data.DataLoader.__len__
        return min(batches, len(self.user_loader)) if has_own_length else batches

    def _is_sharded_by_user(self) -> bool:
        dataset = self.user_loader.dataset
        return self.order.is_sharded_by_user(dataset) or has_own_samples(dataset, self.world)

    @override
    def _batches(self) -> Iterator[Any]:
        number, skip = self._next_pass, self._skip
        batches = self._training_indices() if self.training else self._evaluation_indices()
        if not self._workers.are_current(self.user_loader, self._fetch):  # The user's code may have changed the loader.
            self._workers.close()
            self._fetch = self._new_fetch()
        tasks = (Task(number, position, batch) for position, batch in enumerate(batches, skip))
        if (loads := self._loads) is None:
            yield from self._loaded(tasks, batches)
            return
        every, ahead = tee(tasks)
        own = (task for task in ahead if loads(task.position, skip))
        with closing(self._loaded(own, (task.indices for task in own))) as loaded:
            yield from (next(loaded) if loads(task.position, skip) else None for task in every)

    def _loaded(self, tasks: Iterator[Task], batches: Iterator[Any]) -> Generator[Any, None, None]:
        """`batches` are the indices of the `tasks`. Only one of the two is read."""
        if (is_plain := bool(self._fetch.tensors)) or not self.user_loader.num_workers:
            loaded = whole_batches(self._fetch.dataset, batches) if is_plain else self._fetched(tasks)
            yield from map(pinned, loaded) if self._policy.pins(self.user_loader) else loaded
            return
        try:
            yield from self._workers.load(self.user_loader, self._fetch, tasks)
        except WorkersLost:
            if self.training and len(self.group) == 1:
                self._watch.save_if_at_boundary()
            raise

    def _fetched(self, tasks: Iterator[Task]) -> Iterator[Any]:
        for task in islice(tasks, self._fetches_to_observe):
            self._fetches_to_observe -= 1
            with self.around_first_fetches(self.user_loader.dataset, self.user_loader.collate_fn):
                batch = self._fetch[task]
            yield batch
        yield from map(self._fetch.__getitem__, tasks)

    def _training_indices(self) -> Iterator[Any]:
        if self._pass is None or not self._is_pass_unread:  # It cycles beside a longer loader.
            self._pass = self._passes.draw(self._next_pass)
        skip, self._skip, self._is_pass_unread = self._skip, 0, False
        self._next_pass += 1
        return self._passes.batches(self._pass, skip)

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

    def _new_fetch(self) -> Fetch:
        loader, seeds = self.user_loader, self._seeds
        return Fetch(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, seeds.batches, seeds.paired)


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
