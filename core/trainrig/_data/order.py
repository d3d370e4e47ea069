"""Which samples this rank gets in each batch of a pass over the data."""

import zlib
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils import data

from trainrig._data.randomness import derive, seeded
from trainrig._hardware.world import World

_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_LONGEST_LISTED = 50_000_000
_END = object()


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


class Order:
    """Draws passes from a sampler under seeded generators, and shards them.

    With a `batch_size`, the sampler gives single samples: the ranks split each global batch, as one process
    with a larger batch would have had it. Without, it gives whole batches, which are dealt out unbroken.
    """

    def __init__(
        self, sampler: Any, batch_size: int | None, drop_last: bool, training: bool, seed: int, world: World
    ) -> None:
        self.sampler, self.batch_size, self.world = sampler, batch_size, world
        self._drop_last, self._training, self._seed = drop_last, training, seed
        inner = getattr(sampler, "sampler", None)
        self._parts = [sampler] if inner is None or inner is sampler else [sampler, inner]
        self._items = length_of(sampler)
        self._is_listed = self._items is not None and self._items <= _LONGEST_LISTED
        self._is_stock = type(sampler) in _STATELESS and getattr(sampler, "generator", None) is None
        self.fingerprint: int | None = None
        """Stands for the pass that was drawn last."""

    @property
    def depends_on_earlier_passes(self) -> bool:
        return self._is_listed and not self._is_stock and not any(hasattr(p, "set_epoch") for p in self._parts)

    def leave_alone_if_sharded(self, dataset: Any) -> None:
        """Stop sharding if the user has done it: by a distributed sampler, or by giving the ranks disjoint parts."""
        if self.world.size == 1:
            return
        is_sharded = any(
            hasattr(part, "rank") and self.world.size in (vars(part).get("num_replicas"), vars(part).get("world_size"))
            for part in self._parts
        )
        is_subset = isinstance(dataset, data.Subset)
        if not is_sharded and self._is_listed and (is_subset or type(self.sampler) not in _STATELESS[:2]):
            drawn = self._draw(0)
            drawn = [index for item in drawn for index in (item if isinstance(item, list) else [item])]
            if all(isinstance(index, int) for index in drawn):
                parts = self.world.gather({int(dataset.indices[i]) for i in drawn} if is_subset else set(drawn))
                is_sharded = sum(map(len, parts)) == len(set().union(*parts)) > 0
        if is_sharded or len(set(self.world.gather(length_of(dataset)))) > 1:
            self.world = World()

    def batches(self) -> int | None:
        """How many batches this rank has in a pass."""
        if self._items is None:
            return None
        whole, rest = divmod(self._usable(self._items), self._stride)
        return whole + (rest > self.world.rank)

    def last_batch_weight(self) -> float:
        """What makes the mean over the ranks' unequal last batches equal to the mean over their samples."""
        rest = self._usable(self._items or 0) % self._stride
        return len(self._piece(list(range(rest)))) * self.world.size / rest if rest else 1.0

    def replay(self, number: int) -> None:
        """Draw a pass for its effect on the sampler. No sample is loaded."""
        if self._is_listed:
            self._draw_agreed(number)

    def indices(self, number: int, skip: int) -> Iterator[Any]:
        """This rank's batches of a pass, from the `skip`th on."""
        stride = self._stride
        if self._is_listed:
            items = self._draw_agreed(number)
            items = items[: self._usable(len(items))]
            chunks: Iterator[list[Any]] = (items[i : i + stride] for i in range(skip * stride, len(items), stride))
        else:
            chunks = islice(self._lazy_chunks(number), skip, None)
        pieces = chunks if self.world.size == 1 else filter(None, map(self._piece, chunks))
        return pieces if self.batch_size else (piece[0] for piece in pieces)

    @property
    def _stride(self) -> int:
        return (self.batch_size or 1) * self.world.size

    def _usable(self, items: int) -> int:
        if not self._training:
            return items - items % (self.batch_size or 1) if self._drop_last else items
        rest = items % self._stride
        # Splitting must not leave a rank with no sample, nor with one, which BatchNorm cannot train on.
        least = self.world.size * (2 if self.world.size > 1 and items > rest else 1)
        return items - rest if self._drop_last or rest < least else items

    def _piece(self, chunk: list[Any]) -> list[Any]:
        size, extra = divmod(len(chunk), self.world.size)
        start = self.world.rank * size + min(self.world.rank, extra)
        return chunk[start : start + size + (self.world.rank < extra)]

    def _begin(self, number: int) -> Iterator[Any]:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
        items: Iterator[Any] = iter(self.sampler)
        return items

    def _draw(self, number: int) -> list[Any]:
        with seeded(derive(self._seed, number)):
            sampler = self.sampler
            is_shuffle = self._is_stock and type(sampler) is data.RandomSampler and not sampler.replacement
            if is_shuffle and self._items == len(sampler.data_source):
                return torch.randperm(len(sampler)).tolist()  # The sampler would draw two, and yield one by one.
            items = self._begin(number)
            return list(items) if self._is_stock else [_plain(item) for item in items]

    def _draw_agreed(self, number: int) -> list[Any]:
        items = self._draw(number)
        self.fingerprint = zlib.crc32(repr((len(items), items[:8])).encode())
        # A sampler with an unseeded generator of its own would give each rank another order.
        return items if self._is_stock else self.world.share(items)

    def _lazy_chunks(self, number: int) -> Iterator[list[Any]]:
        with seeded(derive(self._seed, number)):
            items = self._begin(number)
        for position in count():
            with seeded(derive(self._seed, number, position)):
                chunk = [_plain(item) for item in islice(items, self._stride)]
            if not (chunk := chunk[: self._usable(len(chunk))]):
                return
            yield chunk


def yields_batches(sampler: Any) -> bool:
    if isinstance(sampler, data.BatchSampler) or type(sampler) in _STATELESS:
        return isinstance(sampler, data.BatchSampler)
    with seeded(0):
        first = next(iter(sampler), _END)
    return isinstance(_plain(first), list)


def _plain(item: Any) -> Any:
    """An index or a batch of them as Python values, in a list that the sampler cannot change later."""
    if type(item) is int:
        return item
    if isinstance(item, torch.Tensor) or type(item).__module__ == "numpy":
        return item.tolist()
    return list(item) if isinstance(item, list) else item
