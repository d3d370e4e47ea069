"""The feed for iterable data sets, and for loaders that the engine cannot see into."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._data import workers
from trainrig._data.feed import Feed, Seek
from trainrig._data.global_batch import Cut
from trainrig._data.held import held_by
from trainrig._data.pinning import pinned
from trainrig._data.pool import WorkersLost, WorkerWatch
from trainrig._data.shares import EVEN, Share, weight_of
from trainrig._data.stream_reader import Clock, Resume, StreamReader
from trainrig._data.stream_sharding import Sharing, sharing_of
from trainrig._data.stream_source import DataLoaderSource, Item, Source
from trainrig._ranks.world import World


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    seed: int
    shards: bool
    """False leaves every rank with the stream that it has."""
    is_sharded: bool | None
    """Whether streams that differ between the ranks are parts of one. None is for the feed to find out."""
    resume: Resume
    clock: Clock | None = None
    cut: Cut | None = None


class StreamFeed(Feed):
    """Shares a stream's batches out among the ranks, so that each is trained on once and all take the same steps."""

    def __init__(
        self,
        user_loader: Any,
        training: bool,
        settings: StreamSettings,
        world: World,
        policy: workers.WorkerPolicy | None,
        watch: WorkerWatch,
    ) -> None:
        """`policy` is None for a loader that the engine cannot see into."""
        super().__init__(user_loader, training)
        self._settings, self._world, self.is_opaque = settings, world, policy is None
        self._source = (
            Source(user_loader, may_load=training and settings.resume != "replay")
            if policy is None
            else DataLoaderSource(user_loader, policy, watch, training=training, resume=settings.resume)
        )
        self._reader = StreamReader(
            self._source, settings.clock, training=training, seed=settings.seed, resume=settings.resume
        )
        self.stream, self._watch = self._source.stream, watch
        self._pins = policy is not None and policy.pins(user_loader) and not user_loader.num_workers
        self._sharing: Sharing | None = "own" if world.size == 1 or not settings.shards else None
        self._epoch: int | None = None
        """None in an evaluation."""
        self._pass = self._given = 0
        """The pass within the epoch, and the batches that the loop has been given in the epoch."""
        self._is_open = self._is_read_ahead = False
        self._shares: dict[int, Share] = {}
        """Of this epoch's latest positions."""
        self._first_pass_end: int | None = None
        cut = settings.cut or Cut(None, 1)
        self._round = int(world.size * cut.pace) if (world.size * cut.pace).denominator == 1 else world.size
        """The batches that the run's first processes took at once. They are weighed, dropped and limited together."""
        self._most = cut.limit * self._round if type(cut.limit) is int else math.inf
        self._undealt: deque[tuple[Item, Share]] = deque()
        """The rest of a round. A round lies within a step, so this is empty at every save."""

    @property
    @override
    def length(self) -> int | None:
        if self._world.size > 1 or (length := self._source.length) is None:
            return None  # A rank's share shows only while reading.
        return length - length % self._round if self._source.drops_last else length

    @property
    @override
    def has_cycled(self) -> bool:
        return self._pass > 0

    @override
    def share(self, position: int) -> Share:
        if position in self._shares or not 0 < (room := self._room(position)) < self._world.size:
            return self._shares.get(position, EVEN)
        return Share(float(self._world.rank < room), filled=Fraction(room, self._world.size))  # It is yet to be read.

    def _room(self, position: int) -> int:
        """How many ranks' batches at that position lie within `limit_train_batches`."""
        return int(max(min(self._most - position * self._world.size, self._world.size), 0))

    @override
    def is_in_first_pass(self, position: int) -> bool:
        return self._first_pass_end is None or position < self._first_pass_end

    @override
    def replayed(self) -> Sequence[object]:
        return held_by(self.user_loader, skips=lambda part: isinstance(part, torch.nn.Module)) if self.training else ()

    @override
    def close(self) -> None:
        self._source.close()

    def go_on_from(self, earlier: "StreamFeed") -> None:
        """A reload has given the same stream again."""
        self._reader.go_on_from(earlier._reader)

    @override
    def begin_epoch(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        state = state if state and "ranks" in state else None  # Otherwise a feed of another kind wrote it.
        if state and state["ranks"] > 1 and self._sharing is None:
            self._sharing = state.get("sharing", {True: "dealt", False: "own", None: None}[state.get("deals")])
        is_found = self._reader.begin_epoch(epoch, state)
        if state:
            self._require_place(is_found, state)

    @override
    def end_epoch(self) -> None:
        self._reader.end_pass()

    @override
    def ends_early(self) -> bool:
        return not self._undealt and self._reader.peek() is None

    @override
    def seek(self, to: Seek) -> None:
        self._epoch, self._pass, self._given, self._is_read_ahead = to.epoch, -1, to.position, to.is_read_ahead
        self._shares, self._first_pass_end, self._is_open, self.is_ready = {}, None, False, True
        self._undealt.clear()
        if to.position and to.state and "ranks" in to.state:
            self._pass, self._is_open = to.state["pass"], True
            self._first_pass_end = 0 if self._pass else None
            self._source.watches_rank = self._sharing is None
            is_reader = self._sharing != "from rank 0" or self._world.is_rank_zero
            self._require_place(not is_reader or self._reader.find_place(to.epoch, to.state), to.state)

    @override
    def state(self, position: int) -> dict[str, Any]:
        reader = self._reader
        facts = {"sharing": self._sharing, "ranks": self._world.size}
        if position == 0:
            return facts | reader.for_saving(reader.between_passes())
        place = reader.snapshot() if position >= self._given else reader.marked()
        return facts | reader.for_saving(place) | {"pass": self._pass}

    @override
    def begin_evaluation(self) -> None:
        self.is_ready, self._is_open = True, False
        if self._sharing is None:  # Now, because later the ranks are at different loaders.
            self._open()
            self._find_sharing()
            if self._source.stop_idle_workers():  # Otherwise those of all sets would be waiting at once.
                self._is_open = False

    def _require_place(self, is_found: bool, state: Mapping[str, Any]) -> None:
        """All ranks must call it."""
        is_resized = state["ranks"] != self._world.size
        is_lost = not is_found and (not is_resized or "pass" in state)
        if not self._world.all_reduce_max(is_lost)[0] or self._settings.resume == "inexact":
            return
        cause = "its order does not repeat. Seed it, or give it state_dict() and load_state_dict(). "
        cause += "Other code must not draw from its generator between its batches"
        if self._settings.resume == "state":
            cause = "its state lacks something. Set data.resume: replay"
        if is_resized:
            cause = f"it shards itself by rank, so finish this epoch on {state['ranks']} process(es)"
        raise ConfigError(
            f"data.resume: {self._source.name} gives other batches than before the run stopped, so samples would be "
            f"lost or repeated. Unless the data have changed, {cause}. To go on regardless, set data.resume: inexact."
        )

    def _open(self) -> None:
        self._pass, self._is_open = self._pass + 1 if self.training else 0, True
        self._source.watches_rank = self._sharing is None
        if self._sharing != "from rank 0" or self._world.is_rank_zero:
            self._reader.open(self._epoch, self._pass)

    def _find_sharing(self) -> None:
        ranks, name = self._world.gather(self._reader.evidence()), self._source.name
        local_size = self._world.broadcast(self._world.local_size)
        self._sharing = sharing_of(ranks, local_size, name, self._settings.is_sharded)
        if self._sharing == "from rank 0":
            notice(f"{name} is not sharded, and differs by chance from rank to rank, so rank 0 reads it for all.")
            if not self._world.is_rank_zero:
                self._reader.leave()

    @override
    def _batches(self) -> Iterator[Any]:
        if not self._is_open:
            self._open()
        self._is_open, self.batch_sizes = False, []
        if self._sharing is None:
            self._find_sharing()
        opened = self._source.passes_opened
        try:
            yield from self._rest_of_pass()
        except WorkersLost:
            if self.training and self._world.size == len(self.group) == 1:
                if self._is_read_ahead:
                    # Lightning holds one more batch. We let it train on that, so that the run can save at the mark.
                    # It asks for another before it would use this stand-in.
                    self._given += 1
                    yield None
                else:
                    self._watch.save_if_at_boundary()
            raise
        finally:  # Lightning drops this generator when it goes on to the next set.
            if not self.training and opened == self._source.passes_opened:
                self._source.stop_idle_workers()

    def _rest_of_pass(self) -> Iterator[Any]:
        while True:
            if self._is_read_ahead:
                self._reader.mark()
            if (item := self._next_own()) is None:
                self._first_pass_end = self._given if self._first_pass_end is None else self._first_pass_end
                return
            if not self.training:
                self.batch_sizes.append(item.size)
            self._given += 1
            yield pinned(item.batch) if self._pins else item.batch

    def _next_own(self) -> Item | None:
        ranks, rank = self._world.size, self._world.rank
        if ranks == self._round == 1:
            return self._reader.take()
        if self._sharing != "dealt" and ranks > 1:
            return self._next_of_shards() if self.training else next(iter(self._take(1)), None)
        if self.training:
            return self._next_dealt()
        items = self._take(ranks)
        return items[rank] if rank < len(items) else None

    def _next_dealt(self) -> Item | None:
        """Each batch has the weight that it has within its round."""
        world, room, whole = self._world, self._room(self._given), self._round
        while len(self._undealt) < room and (items := self._take(whole)):
            if len(items) == whole or not self._source.drops_last:
                sizes, has_lone_sample = [x.size for x in items], len(items) < whole and any(map(self._is_lone, items))
                self._undealt += (
                    (x, Share(weight_of(at, whole, sizes), has_lone_sample)) for at, x in enumerate(items)
                )
            if len(items) < whole:
                break
        if not (dealt := [self._undealt.popleft() for _ in range(min(room, len(self._undealt)))]):
            return None
        item, share = dealt[world.rank] if world.rank < len(dealt) else (dealt[0][0], Share(0.0))
        self._note_share(share.weight, any(each.has_lone_sample for _, each in dealt), len(dealt))
        return item

    def _next_of_shards(self) -> Item | None:
        """Ranks that still have batches read more, for those that have run out."""
        world, own = self._world, self._take(1)
        sizes = world.gather_numbers((own[0].size or 0) if own else None)
        if len(sizes) == world.size:
            self._note_sizes([int(size) for size in sizes], 1 in sizes and self.user_loader.batch_size != 1)
            return own[0]
        if not sizes:
            return None
        has_more = bool(own)
        while True:
            ranks = world.gather((has_more, [(each.size, self._is_lone(each)) for each in own]))
            readers = [rank for rank, (more, _) in enumerate(ranks) if more]
            if not readers or not (missing := world.size - sum(len(held) for _, held in ranks)):
                break
            if has_more:
                wanted = len(range(readers.index(world.rank), missing, len(readers)))
                own += (taken := self._take(wanted))
                has_more = len(taken) == wanted
        places = _destinations([len(held) for _, held in ranks])
        facts = [ranks[source][1][slot] for source, slot in places]
        self._note_sizes([size for size, _ in facts], any(is_lone for _, is_lone in facts))
        mine = None
        for rank, (source, slot) in enumerate([*places, *places[:1] * (world.size - len(places))]):
            item = world.send(own[slot] if source == world.rank else None, source, rank)
            mine = item if rank == world.rank else mine
        return mine

    def _take(self, count: int) -> list[Item]:
        """Lightning cannot stop at the length of a stream that the ranks share, and the stream may never end."""
        if (length := self._source.length) is not None:
            count = min(count, length - self._reader.taken)
        return [item for _ in range(count) if (item := self._reader.take()) is not None]

    def _note_sizes(self, sizes: list[int | None], has_lone_sample: bool) -> None:
        world, sizes = self._world, sizes[: self._room(self._given)]
        whole = world.size if world.size % self._round else self._round
        rank, first = world.rank % whole, world.rank // whole * whole
        self._note_share(weight_of(rank, whole, sizes[first : first + whole]), has_lone_sample, len(sizes))

    def _note_share(self, weight: float, has_lone_sample: bool, batches: int) -> None:
        self._shares.pop(self._given - 3, None)
        self._shares[self._given] = Share(weight, has_lone_sample, Fraction(batches, self._world.size))

    def _is_lone(self, item: Item) -> bool:
        if item.size is not None:
            return item.size == 1 and self.user_loader.batch_size != 1
        leaves = tree_leaves(dict(item.batch) if isinstance(item.batch, Mapping) else item.batch)
        return next((len(each) == 1 for each in leaves if isinstance(each, torch.Tensor) and each.dim()), False)


def _destinations(counts: list[int]) -> list[tuple[int, int]]:
    """For each of the first ranks, which rank holds its batch and at which place. A rank keeps its own first one."""
    takers = range(sum(counts))
    spare = [(rank, slot) for rank, count in enumerate(counts) for slot in range(int(rank in takers), count)]
    return [(rank, 0) if counts[rank] else spare.pop(0) for rank in takers]
