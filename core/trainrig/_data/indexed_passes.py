"""What a map-style feed saves of its passes over the data, and how a resume finds the pass that it enters.

A resume has three ways to get the order of an interrupted pass. torch's own shuffle follows from the seed. A sampler
whose attributes were restored is not asked at all, and the saved indices are used. Any other sampler draws its earlier
passes again, so that it reaches the state that it had.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any, Protocol

import torch

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._data.order import LazyDraws, Order, Pass, length_of
from trainrig._data.sampler_generators import SamplerGenerators
from trainrig._ranks.world import World


class _Feed(Protocol):
    user_loader: Any
    world: World
    all_ranks: World

    @property
    def order(self) -> Order: ...


class TrainingPasses:
    def __init__(self, feed: _Feed, *, is_exact: bool) -> None:
        """Without `is_exact`, a resume goes on whatever order the sampler gives."""
        self._feed, self._is_exact = feed, is_exact
        self._drawn: list[list[int]] = []
        """The first and last number of each run of passes that training has drawn."""
        self._lazy_draws: dict[int, LazyDraws] = {}
        self._packed_items: tuple[Pass, torch.Tensor | None] | None = None
        self._expected_start: int | None = None
        """The fingerprint that a resumed sampler without a length must give, once it is read."""
        self._samples_at_seek = self._samples_before_hooks = self._samples
        self._generators = SamplerGenerators(feed.order.sampler)
        self._to_catch_up: Mapping[str, Any] | None = None
        """The saved generators, until the lazy pass that a resume enters has been read up to its place."""

    def before_hooks(self, saved: Mapping[str, Any] | None) -> None:
        self._samples_before_hooks = self._samples
        if saved and (generators := self._generators_in(saved)):
            self._generators.set(generators["now"])

    def draw(self, number: int) -> Pass:
        if self._drawn and self._drawn[-1][1] + 1 == number:
            self._drawn[-1][1] = number
        else:
            self._drawn.append([number, number])
        order = self._feed.order
        with self._generators.drawing(number, is_lazy=not order.is_listed):
            drawn = order.draw(number)
        if drawn.lazy and order.depends_on_earlier_passes:
            self._lazy_draws[number] = drawn.lazy
        return drawn

    def batches(self, drawn: Pass, skip: int) -> Iterator[Any]:
        batches, expected, self._expected_start = drawn.batches(skip), self._expected_start, None
        batches = self._generators.reading(batches) if drawn.lazy else batches
        if expected is not None and drawn.lazy:
            batches = chain(list(islice(batches, 1)), batches)
            if drawn.lazy.fingerprint != expected and self._feed.world.size == 1:
                self._refuse_other_order()
        if self._to_catch_up:
            batches = chain(list(islice(batches, 1)), batches)
            self._generators.catch_up(self._to_catch_up)
            self._to_catch_up = None
        return batches

    def state_dict(self, drawn: Pass | None, *, is_in_pass: bool) -> dict[str, Any]:
        return {
            "drawn": [list(each) for each in self._drawn],
            "last_pass": drawn and drawn.number,
            "order": drawn and (drawn.lazy or drawn).fingerprint,
            "items": self._items_to_save(drawn) if drawn and is_in_pass else None,
            "lazy_chunks": {number: each.chunks for number, each in self._lazy_draws.items()},
            "samples": (self._samples_at_seek, self._samples),
            "ranks_with_own_data": self._ranks_with_own_data,
            "sampler_generators": self._generators.state_dict(),
        }

    def enter(self, number: int, skip: int, saved: Mapping[str, Any] | None) -> Pass:
        """The pass of which `skip` batches are done. `saved` is given on resume. All ranks must call it."""
        self._samples_at_seek = self._samples
        if not saved:
            return self.draw(number)
        is_within = bool(saved["last_pass"] == number and skip)
        generators, after_hooks = self._generators_in(saved), self._generators.states()
        if generators:
            self._generators.load_starts(generators, until=number + is_within)
        if self._is_so_on_any_rank(saved.get("has_sampler", False)):
            # The sampler has its state back, so drawing a pass again would take it too far.
            self._drawn = [list(each) for each in saved["drawn"]]
            if is_within and (kept := self._saved_pass(number, saved)):
                return kept
        else:
            self._draw_earlier_passes(number, saved)
        if generators and not is_within:
            self._generators.set(after_hooks)
        drawn = self.draw(number)
        if not is_within:
            self._require_resize_kept(saved)
            return drawn
        if generators and not drawn.lazy:
            self._generators.set(generators["now"])
        elif generators and generators["shared"]:
            self._to_catch_up = generators
        if generators and generators["is_tangled"] and self._is_exact:
            raise ConfigError(
                f"data.resume: {type(self._feed.order.sampler).__name__} and other code have taken turns at one random "
                "generator in this epoch, so its order cannot be found again. Give the sampler a generator of its own. "
                "To go on regardless, set data.resume: inexact."
            )
        return self._in_saved_order(drawn, saved)

    @property
    def _samples(self) -> int | None:
        return length_of(self._feed.user_loader.dataset)

    @property
    def _ranks_with_own_data(self) -> int:
        return 0 if self._feed.world is self._feed.all_ranks else self._feed.all_ranks.size

    def _generators_in(self, saved: Mapping[str, Any]) -> Any:
        """None if they are those of another shard, whose sampler may have a seed of its own."""
        is_own = saved.get("ranks_with_own_data") == self._ranks_with_own_data
        return saved.get("sampler_generators") if is_own else None

    def _is_so_on_any_rank(self, condition: bool) -> bool:
        return bool(self._feed.all_ranks.all_reduce_max(condition)[0])

    def _items_to_save(self, drawn: Pass) -> torch.Tensor | None:
        """What a sampler gave that may not give it again. torch's own shuffle follows from the seed."""
        if not isinstance(drawn.items, list) or self._feed.world.rank:
            return None
        if self._packed_items is None or self._packed_items[0] is not drawn:
            self._packed_items = drawn, _packed(drawn.items)
        return self._packed_items[1]

    def _draw_earlier_passes(self, until: int, saved: Mapping[str, Any]) -> None:
        """Bring a sampler that goes on from pass to pass to where it was."""
        last = saved["last_pass"]
        earlier = [[last, last]]
        if self._feed.order.depends_on_earlier_passes:
            earlier = saved.get("drawn") or [[saved["first_pass"], last]]
        for first, final in earlier:
            for number in range(first, min(final + 1, until)):
                if (drawn := self.draw(number)).lazy:
                    deque(islice(drawn.batches(0), saved.get("lazy_chunks", {}).get(number, 0)), maxlen=0)

    def _saved_pass(self, number: int, saved: Mapping[str, Any]) -> Pass | None:
        """None if its indices were not saved, or are those of other data."""
        packed = self._feed.world.broadcast(saved["items"])
        is_other = (
            saved["ranks_with_own_data"] != self._ranks_with_own_data or self._samples_at_seek not in saved["samples"]
        )
        if self._is_so_on_any_rank(is_other or packed is None):
            return None
        return self._feed.order.pass_of(number, _unpacked(packed), saved["order"])

    def _in_saved_order(self, drawn: Pass, saved: Mapping[str, Any]) -> Pass:
        """Compares a pass that was drawn again with the saved one, whose indices win."""
        if saved.get("ranks_with_own_data", self._ranks_with_own_data) != self._ranks_with_own_data:
            return drawn  # The user's own shards are other ones now.
        if drawn.lazy:
            self._expected_start = saved["order"] if saved.get("lazy_chunks") is not None else None
            return drawn
        world, order = self._feed.world, self._feed.order
        packed = world.broadcast(saved.get("items"))
        has_same_samples = self._samples_at_seek in saved.get("samples", [self._samples_at_seek])
        is_found = world.broadcast(drawn.fingerprint == saved["order"])
        if packed is not None and has_same_samples:
            is_found = True
            if (items := _unpacked(packed)) != drawn.items:
                notice(
                    f"{type(order.sampler).__name__} gives another order than before, as it would with an "
                    "unseeded generator. This epoch is finished in the order that was saved."
                )
                drawn = order.pass_of(drawn.number, items, saved["order"])
        if self._is_so_on_any_rank(not is_found):
            self._refuse_other_order()
        return drawn

    def _refuse_other_order(self) -> None:
        if self._is_exact:
            raise ConfigError(
                f"data.resume: {type(self._feed.order.sampler).__name__} gives another order than before the run "
                "stopped, so samples would be lost or repeated. If your code changes the data while it trains, restore "
                "that in a load_state_dict(). Otherwise the data have changed, or the sampler needs a seed. To go on "
                "regardless, set data.resume: inexact."
            )

    def _require_resize_kept(self, saved: Mapping[str, Any]) -> None:
        """A hook had resized the data set after the last epoch, and no code has done so again since the resume."""
        at_seek, at_save = saved.get("samples", (None, None))
        is_lost = at_seek != at_save != self._samples_at_seek == self._samples_before_hooks
        if self._is_so_on_any_rank(is_lost) and self._is_exact:
            raise ConfigError(
                f"data.resume: your code had resized {type(self._feed.user_loader.dataset).__name__} to {at_save} "
                f"samples when the run stopped, and now it has {self._samples_at_seek}. Restore that in the "
                "load_state_dict() of a callback or a DataModule. To go on regardless, set data.resume: inexact."
            )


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
