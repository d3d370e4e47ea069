"""The feed for map-style data."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice, pairwise, tee
from typing import Any

import torch
from torch.utils import data
from torchdata.stateful_dataloader.sampler import BatchSampler as StatefulBatchSampler
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._data import workers
from trainrig._data.feed import Feed, Seek
from trainrig._data.fetch import Fetch, Task, whole_batches
from trainrig._data.holders import is_in_plain_sight, parts_of_sampler
from trainrig._data.indexed_workers import IndexedWorkers
from trainrig._data.order import DrawnBatches, LazyDraws, Order, Pass, length_of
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


class IndexedFeed(Feed):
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
        span: Fraction | None = None,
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
        self._fewest, self._is_exact, self._span = fewest, is_exact, span
        self._loads: Callable[[int, int], bool] | None = None
        self.world = self._all_ranks = world
        if world.size > 1 and self._is_sharded_by_user():
            self.world = World()
        self._splits_batches = self.world.size > 1 and self.order.batch_size is not None
        self._fetch = self._new_fetch()
        self._pass: Pass | None = None
        """The pass that was drawn last."""
        self._is_pass_unread = False
        self._next_pass, self._skip = 0, 0
        self._drawn: list[list[int]] = []
        """The first and last number of each run of passes that training has drawn."""
        self._lazy_draws: dict[int, LazyDraws] = {}
        self._saved_items: tuple[Pass, torch.Tensor | None] | None = None
        self._replayed: tuple[Pass, list[object]] | None = None
        self._fetches_to_observe = 2
        self._expected_start: int | None = None
        self._passes: int | None = None
        self._epochs_first_pass = 0
        self._first_length, self._has_changed_length = self.stated_length, False
        self._samples_at_seek = self._samples_before_hooks = length_of(user_loader.dataset)

    @property
    def order(self) -> Order:
        """As the loader has it now."""
        grouping = self.user_loader.batch_sampler
        grouping = grouping.whole if isinstance(grouping, RankBatches) else grouping
        if type(grouping) in (data.BatchSampler, StatefulBatchSampler) and not self._keeps_batches_whole:
            sampler, size, drop_last = grouping.sampler, grouping.batch_size, grouping.drop_last
        else:
            sampler, size, drop_last = self.user_loader.sampler if grouping is None else grouping, None, False
            sampler = sampler.whole if isinstance(sampler, RankBatches) else sampler
        seed = self._seeds.order
        return Order(
            sampler, size, drop_last, self.training, seed, self.world, self._lookahead, self._fewest, self._span
        )

    @property
    @override
    def stated_length(self) -> int | None:
        batches = self.order.batches()
        if batches is not None and type(self.user_loader).__len__ is not data.DataLoader.__len__:
            return min(batches, len(self.user_loader))
        return batches

    @property
    @override
    def length(self) -> int | None:
        if not (self.training or self.is_ready) or self._pass is None or self._pass.length is None:
            return self.stated_length
        has_own_length = type(self.user_loader).__len__ is not data.DataLoader.__len__
        return min(self._pass.length, len(self.user_loader)) if has_own_length else self._pass.length

    @override
    def share(self, position: int) -> Share:
        if (drawn := self._pass) is None or not drawn.shares:
            return EVEN
        return drawn.shares.get(position % drawn.length if self._passes and drawn.length else position, EVEN)

    @override
    def scale(self, position: int) -> float:
        return self._pass.scales.get(position, 1.0) if self._pass and len(self.group) == 1 else 1.0

    def take_turns(self, loads: Callable[[int, int], bool] | None) -> None:
        """Give the batches of one process, with None in place of those that `loads(position, first)` declines."""
        self.world = self._all_ranks = World()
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
        outer = self.user_loader.sampler if self.user_loader.batch_sampler is None else self.user_loader.batch_sampler
        outer = outer.whole if isinstance(outer, RankBatches) else outer
        inner = own_dict(outer).get("sampler", outer)
        return [outer] if inner is outer else [outer, inner]

    @override
    def replayed(self) -> Sequence[object]:
        """The generators that each batch reseeds, and a sampler whose state only drawing from it again gives back."""
        reseeded, drawn = [each.generator for each in self._fetch.generators], self._pass
        if drawn is None or not self.training:
            return reseeded
        if self._replayed is None or self._replayed[0] is not drawn:
            first = drawn.items[0] if isinstance(drawn.items, list) and drawn.items else 0
            can_save_items = drawn.lazy is None and type(first[0] if type(first) is list and first else first) is int
            is_read_ahead = any(each.stated_length is None for each in self.group)
            is_observed = can_save_items and not is_read_ahead and all(map(is_in_plain_sight, self.samplers))
            self._replayed = drawn, [] if is_observed else parts_of_sampler(self.samplers[0])
        return [*reseeded, *self._replayed[1]]

    @override
    def close(self) -> None:
        self._workers.close()

    @override
    def begin_epoch(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        self._samples_before_hooks = length_of(self.user_loader.dataset)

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
        self._epoch, self._passes, self._epochs_first_pass = to.epoch, to.passes, to.epoch * (to.passes or 1)
        self._next_pass = self._epochs_first_pass + done
        saved = to.state if to.state and to.state.get("last_pass") is not None else None
        self._samples_at_seek, self.is_ready = length_of(self.user_loader.dataset), True
        is_within = bool(saved and saved["last_pass"] == self._next_pass and self._skip)
        if saved and self._all_ranks.all_reduce_max(saved.get("has_sampler", False))[0]:
            # The sampler has its state back, so drawing a pass again would take it too far.
            self._has_changed_length |= saved["has_changed_length"]
            self._drawn = [list(each) for each in saved["drawn"]]
            if is_within and (kept := self._saved_pass(saved)):
                self._pass, self._is_pass_unread = kept, True
                return
        elif saved:
            self._catch_up(saved)
        # Drawn now, so that the loop learns how many batches the epoch really has.
        self._pass, self._is_pass_unread = self._draw(self._next_pass), True
        if saved and is_within:
            self._pass = self._as_before(self._pass, saved)
        elif saved:
            self._require_resize_kept(saved)

    @override
    def state(self, position: int) -> dict[str, Any]:
        drawn, samples = self._pass, length_of(self.user_loader.dataset)
        return {
            "drawn": [list(each) for each in self._drawn],
            "last_pass": drawn and drawn.number,
            "order": drawn and (drawn.lazy or drawn).fingerprint,
            "items": self._items_to_save() if position else None,
            "lazy_chunks": {number: each.chunks for number, each in self._lazy_draws.items()},
            "samples": (self._samples_at_seek, samples),
            "ranks_with_own_data": self._ranks_with_own_data,
            "has_changed_length": self._has_changed_length or self.stated_length != self._first_length,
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
        if self._pass and self.world is not self._all_ranks and order.names_its_rank(self._all_ranks.size):
            self._pass = order.without_padding(self._pass, self._all_ranks)
        self._is_pass_unread = self.is_ready = True

    def fetch(self, indices: Any) -> Any:
        """One batch, outside any pass."""
        return self._fetch[Task(0, 0, indices)]

    def peek(self) -> Iterator[Any]:
        """This rank's indices, for users' code that iterates its loader, possibly on this rank alone."""
        return self.order.indices(self._pass.number if self._pass else 0, skip=0)

    def _draw(self, number: int) -> Pass:
        if self._drawn and self._drawn[-1][1] + 1 == number:
            self._drawn[-1][1] = number
        else:
            self._drawn.append([number, number])
        order = self.order
        drawn = order.draw(number)
        if drawn.lazy and order.depends_on_earlier_passes:
            self._lazy_draws[number] = drawn.lazy
        return drawn

    def _is_sharded_by_user(self) -> bool:
        dataset = self.user_loader.dataset
        return self.order.is_sharded_by_user(dataset) or has_own_samples(dataset, self.world)

    @property
    def _ranks_with_own_data(self) -> int:
        return 0 if self.world is self._all_ranks else self._all_ranks.size

    def _catch_up(self, state: Mapping[str, Any]) -> None:
        """Bring a sampler that goes on from pass to pass to where it was."""
        order, last = self.order, state["last_pass"]
        self._has_changed_length |= state.get("has_changed_length", False)
        earlier = [[last, last]]
        if order.depends_on_earlier_passes:
            earlier = state.get("drawn") or [[state["first_pass"], last]]
        for first, final in earlier:
            for number in range(first, min(final + 1, self._next_pass)):
                if (drawn := self._draw(number)).lazy:
                    deque(islice(drawn.batches(0), state.get("lazy_chunks", {}).get(number, 0)), maxlen=0)

    def _items_to_save(self) -> torch.Tensor | None:
        """What a sampler gave that may not give it again. torch's own shuffle follows from the seed."""
        drawn = self._pass
        if drawn is None or not isinstance(drawn.items, list) or self.world.rank:
            return None
        if self._saved_items is None or self._saved_items[0] is not drawn:
            self._saved_items = drawn, _packed(drawn.items)
        return self._saved_items[1]

    def _saved_pass(self, saved: Mapping[str, Any]) -> Pass | None:
        """All ranks must call it."""
        packed = self.world.broadcast(saved["items"])
        is_other = (
            saved["ranks_with_own_data"] != self._ranks_with_own_data or self._samples_at_seek not in saved["samples"]
        )
        if self._all_ranks.all_reduce_max(is_other or packed is None)[0]:
            return None
        return self.order.pass_of(self._next_pass, _unpacked(packed), saved["order"])

    def _as_before(self, drawn: Pass, saved: Mapping[str, Any]) -> Pass:
        """The pass that a resume enters, as the run had drawn it. All ranks must call it."""
        if saved.get("ranks_with_own_data", self._ranks_with_own_data) != self._ranks_with_own_data:
            return drawn  # The user's own shards are other ones now.
        if drawn.lazy:
            self._expected_start = saved["order"] if saved.get("lazy_chunks") is not None else None
            return drawn
        packed = self.world.broadcast(saved.get("items"))
        has_same_samples = self._samples_at_seek in saved.get("samples", [self._samples_at_seek])
        is_found = self.world.broadcast(drawn.fingerprint == saved["order"])
        if packed is not None and has_same_samples:
            is_found = True
            if (items := _unpacked(packed)) != drawn.items:
                notice(
                    f"{type(self.order.sampler).__name__} gives another order than before, as it would with an "
                    "unseeded generator. This epoch is finished in the order that was saved."
                )
                drawn = self.order.pass_of(drawn.number, items, saved["order"])
        if self._all_ranks.all_reduce_max(not is_found)[0]:
            self._refuse_other_order()
        return drawn

    def _refuse_other_order(self) -> None:
        if self._is_exact:
            raise ConfigError(
                f"data.resume: {type(self.order.sampler).__name__} gives another order than before the run stopped, "
                "so samples would be lost or repeated. If your code changes the data while it trains, restore that "
                "in a load_state_dict(). Otherwise the data have changed, or the sampler needs a seed. To go on "
                "regardless, set data.resume: inexact."
            )

    def _require_resize_kept(self, saved: Mapping[str, Any]) -> None:
        """A hook had resized the data set after the last epoch, and no code has done so again since the resume."""
        at_seek, at_save = saved.get("samples", (None, None))
        is_lost = at_seek != at_save != self._samples_at_seek == self._samples_before_hooks
        if self._all_ranks.all_reduce_max(is_lost)[0] and self._is_exact:
            raise ConfigError(
                f"data.resume: your code had resized {type(self.user_loader.dataset).__name__} to {at_save} samples "
                f"when the run stopped, and now it has {self._samples_at_seek}. Restore that in the load_state_dict() "
                "of a callback or a DataModule. To go on regardless, set data.resume: inexact."
            )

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
            self._pass = self._draw(self._next_pass)
        skip, self._skip, self._is_pass_unread = self._skip, 0, False
        self._next_pass += 1
        batches, expected, self._expected_start = self._pass.batches(skip), self._expected_start, None
        if expected is not None and self._pass.lazy:
            batches = chain(list(islice(batches, 1)), batches)
            if self._pass.lazy.fingerprint != expected and self.world.size == 1:
                self._refuse_other_order()
        return batches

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


def _packed(items: list[Any]) -> torch.Tensor | None:
    """Indices as they are. Each batch of a batch sampler is followed by -1."""
    is_batched = all(type(item) is list for item in items)
    indices = list(chain.from_iterable(items)) if is_batched else items
    if not indices or set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    flat = [index for batch in items for index in (*batch, -1)] if is_batched else items
    return torch.tensor(flat, dtype=torch.int32 if max(indices) < 2**31 else torch.int64, device="cpu")


def _unpacked(packed: torch.Tensor) -> list[Any]:
    flat: list[int] = packed.tolist()
    ends = [place for place, index in enumerate(flat) if index < 0]
    return [flat[start + 1 : end] for start, end in pairwise([-1, *ends])] if ends else flat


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
