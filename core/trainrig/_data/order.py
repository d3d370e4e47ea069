"""Which samples this rank gets in each batch of a pass over the data."""

import math
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trainrig._data.global_batch import Cut
from trainrig._data.shares import Share, weight_of
from trainrig._ranks.world import World
from trainrig._state.randomness import derive, seeded

_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_LONGEST_LISTED = 50_000_000
_END = object()

Items = list[Any] | range | np.ndarray[Any, Any]
"""What a sampler gives in one pass. A list of numbers takes 36 bytes for each, so torch's own samplers make none."""


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One rank's part of one pass over the data."""

    number: int
    batches: Callable[[int], Iterator[Any]]
    """The indices of each batch, from a given one on."""
    length: int | None = None
    """None for a sampler that is drawn as it is read."""
    shares: dict[int, Share] = field(default_factory=dict)
    """By position, for the batches that do not divide evenly among the ranks."""
    scales: dict[int, float | None] = field(default_factory=dict)
    """By position, `Feed.scale` for the last batches of a pass that is cut otherwise than the config says."""
    fingerprint: int | None = None
    items: Items | None = None
    """What the sampler gave, before it was shared out."""
    lazy: "LazyDraws | None" = None


@dataclass
class LazyDraws:
    """How far a sampler that is drawn as it is read has come."""

    chunks: int = 0
    """The steps that it has been drawn for. Its end, once it was reached, counts as one more."""
    fingerprint: int | None = None


class Order:
    """Draws passes from a sampler under seeded generators, and shards them.

    With a `batch_size`, the sampler gives single samples: the ranks split each global batch, as one process
    with a larger batch would have had it. Without, it gives whole batches, which are dealt out unbroken.
    A training pass's last samples go to the first ranks, and a rank that gets none repeats rank 0's as a filler.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int | None,
        drop_last: bool,
        training: bool,
        seed: int,
        world: World,
        lookahead: dict[int, tuple[Iterator[Any], Any]] | None = None,
        fewest: int | None = None,
        cut: Cut | None = None,
    ) -> None:
        """We read one index past the epoch to see whether the sampler ends. `lookahead` keeps that for the next epoch.

        `fewest` is the number of samples that a rank needs for a training batch. None is for comparing the ranks'
        shares: it makes no fillers, and leaves out the step that would need them.

        With a `cut`, several batches may stand for one of the config's. That one is what `drop_last` drops.
        """
        self.sampler, self.batch_size, self.world = sampler, batch_size, world
        self._drop_last, self._training, self._seed = drop_last, training, seed
        self._fewest = fewest and min(fewest, batch_size or 1)
        self._lookahead = {} if lookahead is None else lookahead
        inner = getattr(sampler, "sampler", None)
        self._parts = [sampler] if inner is None or inner is sampler else [sampler, inner]
        self._items = length_of(sampler)
        is_range = type(sampler) is data.SequentialSampler and not training
        self.is_listed = self._items is not None and (self._items <= _LONGEST_LISTED or is_range)
        self._is_stock = type(sampler) in _STATELESS and getattr(sampler, "generator", None) is None
        cut = cut or Cut(batch_size, 1)
        self._is_recut, self._limit, self._first_stride = cut.span is not None, cut.limit, self._stride * cut.pace
        whole = self._stride * cut.span if cut.span and self.is_listed else self._first_stride
        self._configs_stride = int(whole) if whole.denominator == 1 else self._stride

    @property
    def depends_on_earlier_passes(self) -> bool:
        return not self._is_stock and not any(hasattr(p, "set_epoch") for p in self._parts)

    def names_its_rank(self, ranks: int) -> bool:
        """As a DistributedSampler does."""
        return any(
            hasattr(part, "rank") and ranks in (vars(part).get("num_replicas"), vars(part).get("world_size"))
            for part in self._parts
        )

    def is_sharded_by_user(self, dataset: Any) -> bool:
        """By a distributed sampler, or by giving the ranks disjoint parts. All ranks must ask."""
        if self.world.size == 1:
            return False
        is_sharded = self.names_its_rank(self.world.size)
        is_subset = isinstance(dataset, data.Subset)
        if not is_sharded and self.is_listed and (is_subset or type(self.sampler) not in _STATELESS[:2]):
            drawn = _part(self._listed(0), 0, None)
            drawn = [index for item in drawn for index in (item if isinstance(item, list) else [item])]
            if all(isinstance(index, int) for index in drawn):
                parts = self.world.gather({int(dataset.indices[i]) for i in drawn} if is_subset else set(drawn))
                is_sharded = sum(map(len, parts)) == len(set().union(*parts)) > 0
        return is_sharded or len(set(self.world.gather(length_of(dataset)))) > 1

    def batches(self) -> int | None:
        """How many batches this rank has in a pass, by the sampler's length."""
        return None if self._items is None else self._batches_in(self._limited(self._usable(self._items)))

    def draw(self, number: int, *, agreed: bool = True) -> Pass:
        """No sample is loaded. All ranks must call it, unless `agreed` is false."""
        if not self.is_listed:
            return self._lazy_pass(number)
        items = self._listed(number)
        fingerprint = zlib.crc32(repr((len(items), _part(items, 0, 8))).encode())
        if agreed and not self._is_stock:  # One with an unseeded generator would give each rank another order.
            items = self.world.broadcast(items)
        return self.pass_of(number, items, fingerprint)

    def pass_of(self, number: int, items: Items, fingerprint: int | None) -> Pass:
        stride, usable = self._stride, self._usable(len(items))
        whole, rest = divmod(end := self._limited(usable), stride)
        return Pass(
            number=number,
            batches=lambda skip: self._dealt(_chunks(items, skip * stride, end, stride)),
            length=self._batches_in(end),
            shares={whole: self._share(_part(items, end - rest, end))} if rest and self._training else {},
            scales=self._scales(usable, end),
            fingerprint=fingerprint,
            items=items,
        )

    def without_padding(self, drawn: Pass, ranks: World) -> Pass:
        """A distributed sampler repeats samples to give all ranks as many. All ranks must call it."""
        if drawn.items is None:
            return drawn
        items = _part(drawn.items, 0, None)
        own = [index for item in items for index in (item if isinstance(item, list) else [item])]
        parts = ranks.gather(own if all(isinstance(index, int) for index in own) else [])
        firsts: dict[int, tuple[int, int]] = {}
        for rank, part in enumerate(parts):
            for place, index in enumerate(part):
                firsts[index] = min(firsts.get(index, (place, rank)), (place, rank))
        surplus = sum(map(len, parts)) - len(firsts)
        if not 0 < surplus < max(len(firsts), ranks.size):  # So many repeats are the sampler's purpose.
            return drawn
        is_first = iter([firsts.get(index) == (place, ranks.rank) for place, index in enumerate(own)])
        kept: list[Any] = []
        for item in items:
            if indices := [index for index in (item if isinstance(item, list) else [item]) if next(is_first)]:
                kept.append(indices if isinstance(item, list) else item)
        return self.pass_of(drawn.number, kept, drawn.fingerprint)

    def indices(self, number: int, skip: int) -> Iterator[Any]:
        """This rank's batches of a pass, from the `skip`th on, without asking the other ranks."""
        return self.draw(number, agreed=False).batches(skip)

    def _batches_in(self, items: int) -> int:
        whole, rest = divmod(items, self._stride)
        return whole + (rest > (0 if self._training else self.world.rank))

    def _dealt(self, chunks: Iterator[list[Any]]) -> Iterator[Any]:
        pieces = chunks if self.world.size == 1 else filter(None, map(self._piece, chunks))
        return pieces if self.batch_size else (piece[0] for piece in pieces)

    @property
    def _is_shuffle(self) -> bool:
        sampler = self.sampler
        is_stock_random = self._is_stock and type(sampler) is data.RandomSampler
        return is_stock_random and not sampler.replacement and self._items == len(sampler.data_source)

    @property
    def _stride(self) -> int:
        return (self.batch_size or 1) * self.world.size

    def _usable(self, items: int) -> int:
        if not self._training:
            return items - items % (self.batch_size or 1) if self._drop_last else items
        rest = items % self._configs_stride
        return items - rest if self._drop_last or (not self._fewest and rest < self.world.size) else items

    def _limited(self, items: int) -> int:
        """How many of them the first processes would take before they reach `limit_train_batches`."""
        if (limit := self._limit) is None:
            return items
        stride = self._first_stride
        return min(items, math.ceil(stride * (limit if type(limit) is int else int(math.ceil(items / stride) * limit))))

    def _scales(self, usable: int, end: int) -> dict[int, float | None]:
        """A short batch of the config's counts as much as a full one, however it has been cut."""
        stride, whole, size = self._stride, self._configs_stride, self.batch_size or 1
        if whole == stride and end == usable:
            return {}
        full = usable - (rest := usable % whole)
        scales: dict[int, float | None] = {}
        for start in range(min(full, end) // stride * stride, end, stride):
            items, is_in_short = min(stride, end - start), start + self.world.rank * size >= full
            is_mixed = full % size and start < full < start + items  # One batch has samples of both weights.
            scales[start // stride] = (
                None if is_mixed else (items * whole / rest if is_in_short and rest else items) / stride
            )
        return scales

    def _sizes(self, items: int) -> list[int]:
        """How many of a step's items each of the first ranks gets."""
        takers, most = min(items, self.world.size), self.batch_size or 1
        if self._configs_stride % self._stride:  # Full batches end where the config's do.
            return [min(most, items - start) for start in range(0, items, most)]
        if self._training and self._fewest:
            takers = max(min(takers, items // self._fewest), math.ceil(items / most))
        size, extra = divmod(items, takers)
        return [size + (rank < extra) for rank in range(takers)]

    def _piece(self, chunk: list[Any]) -> list[Any]:
        rank, size = self.world.rank, self.batch_size or 1
        if len(chunk) == size * self.world.size:
            return chunk[rank * size : (rank + 1) * size]
        sizes = self._sizes(len(chunk))
        if rank >= len(sizes):
            return chunk[: sizes[0]] if self._training else []
        return chunk[sum(sizes[:rank]) : sum(sizes[: rank + 1])]

    def _share(self, chunk: list[Any]) -> Share:
        sizes = self._sizes(len(chunk))
        if self.batch_size:
            has_lone_sample = sizes[-1] < (self._fewest or 1)
        else:
            has_lone_sample = any(isinstance(batch, list) and len(batch) == 1 for batch in chunk)
        return Share(
            weight_of(self.world.rank, self.world.size, sizes),
            has_lone_sample and (self.world.size > 1 or self._is_recut),
            Fraction(len(chunk), self._stride),
        )

    def _begin(self, number: int) -> Iterator[Any]:
        for part in self._parts:
            if self._training and hasattr(part, "set_epoch"):  # In evaluation, Lightning's own call stands.
                part.set_epoch(number)
        items: Iterator[Any] = iter(self.sampler)
        return items

    def _listed(self, number: int) -> Items:
        if type(self.sampler) is data.SequentialSampler:
            return range(len(self.sampler))
        with seeded(derive(self._seed, number)):
            if self._is_shuffle:
                return _permutation(len(self.sampler)).numpy()  # The sampler would draw two, and yield one by one.
            items = self._begin(number)
            return list(items) if self._is_stock else self._bounded(items)

    def _bounded(self, items: Iterator[Any]) -> list[Any]:
        """No more batches than the sampler's length allows, since it may never end."""
        earlier, held = self._lookahead.pop(id(self.sampler), (None, None))
        drawn = [held] if earlier is items else []
        drawn += map(_plain, islice(items, 1))  # A sampler may know its length only once it has begun.
        size = self.batch_size or 1
        most = math.ceil(len(self.sampler) / size) * size
        # One more, so that a sampler which does end gets to run what follows its last item.
        drawn += map(_plain, islice(items, max(most + 1 - len(drawn), 0)))
        if len(drawn) > most:
            self._lookahead[id(self.sampler)] = items, drawn[most]
        return drawn[:most]

    def _lazy_pass(self, number: int) -> Pass:
        """It is drawn a batch of the config's at a time, so it is the same on any number of processes."""
        stride, draws, drawn = self._stride, LazyDraws(), 0
        most = None if self._limit is None else self._limited(self._items or sys.maxsize)
        # The last share before a limit is asked for before its batch is drawn.
        shares = {most // stride: self._share([None] * (most % stride))} if most and most % stride else {}
        scales: dict[int, float | None] = {}

        def configs_chunks() -> Iterator[list[Any]]:
            nonlocal drawn
            drawn = 0
            for chunk in self._lazy_chunks(number):
                if not drawn:
                    draws.fingerprint = zlib.crc32(repr(chunk).encode())
                drawn += len(chunk)
                yield chunk

        def chunks() -> Iterator[list[Any]]:
            items, position = islice(chain.from_iterable(configs_chunks()), most), 0
            while chunk := list(islice(items, stride)):
                if len(chunk) < stride and self._training:
                    shares[position] = self._share(chunk)
                if len(chunk) < stride or drawn % self._configs_stride:
                    scales.update(self._scales(drawn, drawn))
                draws.chunks = position = position + 1
                yield chunk
            draws.chunks += 1

        def batches(skip: int) -> Iterator[Any]:
            return self._dealt(islice(chunks(), skip, None))

        return Pass(number=number, batches=batches, shares=shares, scales=scales, lazy=draws)

    def _lazy_chunks(self, number: int) -> Iterator[list[Any]]:
        with seeded(derive(self._seed, number)):
            items = _shuffled(len(self.sampler)) if self._is_shuffle else self._begin(number)
        for position in count():
            with seeded(derive(self._seed, number, position)):
                chunk = [_plain(item) for item in islice(items, self._configs_stride)]
            if not (chunk := chunk[: self._usable(len(chunk))]):
                return
            yield chunk


class DrawnBatches(Sequence[Any]):
    """The indices of each batch of a pass that has a length, made as they are asked for."""

    def __init__(self, drawn: Pass) -> None:
        self._drawn = drawn

    def __len__(self) -> int:
        return self._drawn.length or 0

    def __getitem__(self, position: Any) -> Any:
        return next(self._drawn.batches(range(len(self))[position]))


def yields_batches(sampler: Any) -> bool:
    if isinstance(sampler, data.BatchSampler) or type(sampler) in _STATELESS:
        return isinstance(sampler, data.BatchSampler)
    with seeded(0):
        first = next(iter(sampler), _END)
    return isinstance(_plain(first), list)


def _permutation(size: int, generator: torch.Generator | None = None) -> torch.Tensor:
    """torch draws the same one in either width."""
    return torch.randperm(size, generator=generator, dtype=torch.int32 if size < 2**31 else torch.int64)


def _shuffled(size: int) -> Iterator[int]:
    """What torch's RandomSampler gives, without its list."""
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    for block in _permutation(size, generator).split(2**16):
        yield from block.tolist()


def _part(items: Items, start: int, stop: int | None) -> list[Any]:
    part = items[start:stop]
    return part.tolist() if isinstance(part, np.ndarray) else list(part)


def _chunks(items: Items, start: int, stop: int, size: int) -> Iterator[list[Any]]:
    return (_part(items, first, min(first + size, stop)) for first in range(start, stop, size))


def _plain(item: Any) -> Any:
    """An index or a batch of them as Python values, in a list that the sampler cannot change later."""
    if type(item) is int:
        return item
    if isinstance(item, torch.Tensor) or type(item).__module__ == "numpy":
        return item.tolist()
    return list(item) if isinstance(item, list) else item
