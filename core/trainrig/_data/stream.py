"""The feed for iterable data sets, and for loaders that the engine cannot see into."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from typing_extensions import override

from trainrig._data import workers
from trainrig._data.digest import digest
from trainrig._data.feed import Feed, Seek
from trainrig._data.order import length_of
from trainrig._data.pinning import pinned
from trainrig._data.randomness import derive, seeded
from trainrig._data.stream_batches import Batches
from trainrig._data.stream_state import END, StreamState, is_stateful
from trainrig._hardware.world import World
from trainrig._runs import heartbeat
from trainrig._terminal import notice


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    seed: int
    shards: bool
    resume: Literal["auto", "state", "replay"]


def _allow_torchdata() -> None:
    """Its loader calls `torch.set_vital`, which torch keeps only as a stub that warns, and is to drop."""
    vars(torch).setdefault("set_vital", lambda *arguments: None)


class StreamFeed(Feed):
    """Reads a DataLoader over a stream through a stateful loader of its `Batches`, and anything else as it is."""

    def __init__(
        self, shown: Any, training: bool, settings: StreamSettings, world: World, policy: workers.WorkerPolicy | None
    ) -> None:
        """`policy` is None for a loader that the engine cannot see into."""
        super().__init__(shown, training)
        self._settings, self._world = settings, world
        self._own: Batches | None = None
        self._state: StreamState | None = None
        self._source = self.stream = shown
        self._may_load = training and settings.resume != "replay"
        self._pins = policy is not None and policy.pins(shown) and not shown.num_workers
        if policy is not None:
            _allow_torchdata()
            self.stream, self._state = shown.dataset, StreamState(shown.dataset)
            self._may_load &= settings.resume == "state" or self._state.is_whole
            self._own = Batches(shown, keeps_state=self._may_load, rewinds=None if training else self._state)
            seeds = torch.Generator().manual_seed(derive(settings.seed, "workers"))
            self._source = StatefulDataLoader(self._own, **policy.loader_arguments(shown, seeds))
        self._deals: bool | None = None if settings.shards and world.size > 1 else False
        self._pass = self._given = self._taken = 0
        self._has_ended, self._is_state_loaded, self._is_read_ahead = True, False, False
        self._resume: Mapping[str, Any] | None = None
        self._at_open: dict[str, Any] = {}
        self._before_last: dict[str, Any] = {}
        self._last_batch: Any = None

    @property
    @override
    def length(self) -> int | None:
        if self._world.size > 1:
            return None  # A rank's share shows only while reading.
        return self._own.length() if self._own else length_of(self.shown)

    @property
    @override
    def has_cycled(self) -> bool:
        return (self._resume["pass"] if self._resume else self._pass) > 0

    @override
    def close(self) -> None:
        super().close()
        if self._own and self._own.rewinds:
            self._own.rewinds.rewind()

    @override
    def begin_epoch(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        self._forget_loaded_state()
        if state and "pass" not in state:
            self._resume_between_passes(state)
        if self._state:
            self._state.set_epoch(epoch)
        elif hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    @override
    def seek(self, to: Seek) -> None:
        self._epoch, self._pass, self._given, self._is_read_ahead = to.epoch, -1, to.position, to.is_read_ahead
        state = to.state
        if state is None or "deals" not in state:  # The latter was written by a feed of another kind.
            return
        name = type(self.stream).__name__
        has_state = is_stateful(self.stream) or state.get("iterator_is_stateful")
        if getattr(self._source, "persistent_workers", False):
            notice(f"This resume may not be bit-exact: the persistent workers of {name} have state of their own.")
        elif not has_state and self._settings.resume == "auto":
            notice(
                f"{name} has no state_dict() and load_state_dict(), so the epoch's first batches are read again "
                "and dropped. The resume is bit-exact only if they come in the same order."
            )
        self._deals = state["deals"] if state["ranks"] == self._world.size else self._deals
        if to.position:
            self._resume, self._pass = state, state["pass"] - 1

    @override
    def state(self, position: int) -> dict[str, Any]:
        if position == 0:
            return self._facts() | self._between_passes()
        if position >= self._given:
            return self._snapshot()
        return self._before_last | {"next": digest(self._last_batch)}

    def _facts(self) -> dict[str, Any]:
        own = self._own is not None and bool(self._own.iterator_is_stateful)
        return {"deals": self._deals, "ranks": self._world.size, "iterator_is_stateful": own}

    def _between_passes(self) -> dict[str, Any]:
        """A loader's state after its last batch would end the next pass at once, so this is the data set's."""
        return {"kept": self._state.now() if self._state else None, "was_cut": not self._has_ended}

    def _resume_between_passes(self, state: Mapping[str, Any]) -> None:
        self._has_ended = not state.get("was_cut")
        if self._state:
            self._state.resume_between_passes(state.get("kept"), was_cut=not self._has_ended)

    def _forget_loaded_state(self) -> None:
        if self._is_state_loaded and self._state and not self._workers:
            self._state.forget_loaded_state(was_cut=not self._has_ended)
        self._is_state_loaded = False

    @property
    def _workers(self) -> int:
        return getattr(self._source, "num_workers", 0)

    def _snapshot(self) -> dict[str, Any]:
        facts = self._facts()
        is_loadable = self._may_load and not self._has_ended and self._has_state(facts)
        return {
            **facts,
            **(self._between_passes() if self._has_ended else self._at_open),
            "has_ended": self._has_ended,
            "pass": self._pass,
            "taken": self._taken,
            "source": copy.deepcopy(self._source.state_dict()) if is_loadable else None,
            "workers": self._workers,
        }

    def _has_state(self, facts: Mapping[str, Any]) -> bool:
        return is_stateful(self.stream) or bool(facts.get("iterator_is_stateful"))

    @override
    def _batches(self) -> Iterator[Any]:
        self._pass = self._pass + 1 if self.training else 0
        self.batch_sizes = []
        resume, self._resume = self._resume, None
        if resume and resume.get("has_ended"):  # It is the shorter of two loaders, and does not cycle.
            return self._resume_between_passes(resume)
        items, expected = self._open(resume), resume and resume.get("next")
        while True:
            if self._is_read_ahead:
                self._before_last = self._snapshot()
            if (batch := self._next_own(items)) is END:
                return
            batch, size = batch if self._own else (batch, None)
            if expected and resume and resume["ranks"] == self._world.size and digest(batch) != expected:
                self._mention_other_batch()
            if not self.training:
                self.batch_sizes.append(size)
            self._given, self._last_batch, expected = self._given + 1, batch, None
            yield pinned(batch) if self._pins else batch

    def _open(self, resume: Mapping[str, Any] | None) -> Iterator[Any]:
        self._forget_loaded_state()
        seed, self._taken = derive(self._settings.seed, self._epoch, self._pass), 0
        if self._own:
            self._own.seed[0] = seed
            self._own.read(self.shown)
        if resume:
            self._find_place(resume)
        elif self.training:
            self._at_open = self._between_passes()
        self._has_ended = False
        if not getattr(self._source, "persistent_workers", False):
            self.close()
        with seeded(seed):
            items = workers.start(self._source) if self._own else iter(self._source)
        self._running = items if self._own else None
        while resume and self._taken < resume["taken"]:
            self._take(items)
            heartbeat.beat()
        return items

    def _find_place(self, resume: Mapping[str, Any]) -> None:
        """Load the state that the stream had, or else the one from which its pass is read again."""
        self._at_open = {key: resume.get(key) for key in ("kept", "was_cut")}
        if resume["workers"] != self._workers:
            notice("This resume is not bit-exact: a stream's order depends on num_workers, which has changed.")
        elif resume["source"] and self._may_load and self._has_state(resume):
            self._source.load_state_dict(resume["source"])
            self._taken, self._is_state_loaded = resume["taken"], True
            return
        self._resume_between_passes(resume)
        if self._has_state(resume):
            notice(f"{type(self.stream).__name__} finds its place by reading {resume['taken']} batches again.")

    def _mention_other_batch(self) -> None:
        fix = "its state lacks something. Set data.resume: replay"
        if not self._is_state_loaded:
            fix = "its order does not repeat. Seed it anew in each epoch, or give it state_dict() and load_state_dict()"
        name = type(self.stream).__name__
        notice(f"This resume is not bit-exact: {name} goes on with another batch. Unless the data changed, {fix}.")

    def _take(self, items: Iterator[Any]) -> Any:
        self._taken += 1
        with seeded(derive(self._settings.seed, self._epoch, self._pass, self._taken)):
            batch = next(items, END)
        self._has_ended |= batch is END
        return batch

    def _next_own(self, items: Iterator[Any]) -> Any:
        batch = self._take(items)
        if self._deals is None:  # Ranks that start with the same batch have not been sharded by the user.
            self._deals = len(set(self._world.gather(digest(batch)))) == 1
        if self._deals:
            round_ = [batch, *(self._take(items) for _ in range(self._world.size - 1))]
            return END if self.training and round_[-1] is END else round_[self._world.rank]
        if self.training and self._world.all_reduce_max(batch is END)[0]:
            return END  # Every rank must take the same number of steps.
        return batch
