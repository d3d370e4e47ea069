"""One process's reading of a stream, and how it finds its place again."""

import copy
import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from trainrig._base.terminal import notice, say
from trainrig._data import workers
from trainrig._data.held import glimpse
from trainrig._data.order import length_of
from trainrig._data.pool import WorkersLost, WorkerWatch
from trainrig._data.stream_batches import Batches, Readers, Sign, Tail
from trainrig._data.stream_sharding import Evidence, holdings_of, watching_for_rank
from trainrig._data.stream_state import Holdings, StreamState
from trainrig._data.stream_workers import StreamWorkers
from trainrig._folder import heartbeat
from trainrig._state.digest import digest
from trainrig._state.generators import plain_state, set_plain_state
from trainrig._state.randomness import derive, seeded
from trainrig._state.walk import is_stateful

_SECONDS_BETWEEN_LINES = 10

Resume = Literal["auto", "state", "replay", "inexact"]


class Clock(Protocol):
    """The Trainer's `current_epoch` and `global_step`, by which a stream may seed itself."""

    def now(self) -> tuple[int, int]: ...

    def set_to(self, epoch: int, step: int) -> AbstractContextManager[None]: ...


class Item(NamedTuple):
    batch: Any
    size: int | None


@dataclass
class PassLog:
    """What is needed to read a pass again, and to see that it went the same way."""

    epoch: Any
    """None in an evaluation."""
    number: int
    taken: int = 0
    times: list[tuple[int, int]] = field(default_factory=list)
    """The clock when the pass was opened, and when its latest batch was read."""
    batches: int = 0
    """Unlike `taken`, it does not count the read that found the end."""
    first: str | None = None
    last: str | None = None
    """Digests of a glimpse of its first and latest batch."""
    generators: list[Any] = field(default_factory=list)
    """How the stream's own stood when the pass was opened."""
    follows_hooks: bool = False
    """The user's hooks changed the stream before this pass, in a way that a replay does not repeat."""
    holdings: tuple[str, str] | None = None
    """Digests of the stream's attributes before and after a pass that is over."""


def _allow_torchdata() -> None:
    """Its loader calls `torch.set_vital`, which torch keeps only as a stub that warns, and is to drop."""
    vars(torch).setdefault("set_vital", lambda *arguments: None)


class StreamReader:
    """Reads a DataLoader over a stream through a stateful loader of its `Batches`, and anything else as it is.

    A resume loads the stream's state where there is one, and otherwise reads the pass again. A stream that goes on
    from pass to pass has the earlier passes read again too. Either way the batch at which it arrives is checked.
    """

    def __init__(
        self,
        loader: Any,
        policy: workers.WorkerPolicy | None,
        watch: WorkerWatch,
        clock: Clock | None,
        *,
        training: bool,
        seed: int,
        resume: Resume,
    ) -> None:
        """`policy` is None for a loader that the engine cannot see into."""
        self._loader, self._policy, self._clock = loader, policy, clock if training else None
        self._training, self._seed, self._resume = training, seed, resume
        self._watch, self.passes_opened = watch, 0
        self._source = self.stream = loader
        self._own: Batches | None = None
        self._may_load = training and resume != "replay"
        if policy is not None:
            _allow_torchdata()
            self.stream, state = loader.dataset, StreamState(loader.dataset)
            self._may_load &= resume == "state" or state.is_whole
            self._own = Batches(loader, state, keeps_state=self._may_load, rewinds=not training)
        self.name = type(self.stream).__name__
        self.has_ended, self._is_state_loaded = True, False
        self._items: Iterator[Any] = iter(())
        self._tails: list[Any] | None = None
        self._log: PassLog | None = None
        self._history: list[PassLog] = []
        """The earlier passes that have brought the stream to where this one began."""
        self._last_glimpse: list[Any] | None = None
        self._at_open: dict[str, Any] = {}
        self._holdings = Holdings(self.stream)
        """As of the pass's opening, or of its end once it is over."""
        self._first_generators = len(self._holdings.generators)
        self._is_in_pass = False
        self._repeats_start = False
        self._earlier_first: str | None = None
        self._unread: list[Item | None] = []
        self._mark: dict[str, Any] = {}
        self._after_mark: list[Item | None] | None = None
        self._asks_for_rank, self._rank_holdings = False, ""
        self.watches_rank = False
        """Whether to gather `evidence` while the next pass begins."""

    @property
    def length(self) -> int | None:
        return self._own.length() if self._own else length_of(self._loader)

    @property
    def taken(self) -> int:
        return self._log.taken - len(self._unread) if self._log else 0

    @property
    def drops_last(self) -> bool:
        return bool(self._own and self._own.drop_last)

    def open(self, epoch: int | None, number: int, *, num_workers: int | None = None, state: Any = None) -> None:
        self._forget_loaded_state()
        self.end_pass()
        before, self._holdings = self._holdings, Holdings(self.stream)
        is_changed = before.digest != self._holdings.digest
        self._at_open = self._kept() if self._training else {}
        generators = [plain_state(each) for each in self._holdings.generators]
        times = [self._clock.now()] * 2 if self._clock else []
        earlier, self._log = (
            self._log,
            PassLog(epoch, number, times=times, generators=generators, follows_hooks=is_changed),
        )
        self._earlier_first = earlier.first if earlier else None
        self._is_in_pass, self._repeats_start = True, False
        self._last_glimpse, self._tails, self._unread, self._mark = None, None, [], {}
        self.has_ended, seed = False, derive(self._seed, epoch, number)
        if self.watches_rank:
            self._rank_holdings = holdings_of(self.stream)
        if self._own:
            self._prepare_source(self._own, seed, num_workers, needs_new_workers=is_changed or state is not None)
        self.passes_opened += 1
        if state is not None:
            self._source.load_state_dict(state)
        with seeded(seed), self._watched():
            if self._workers:
                # New workers would lack what the stream has kept in the old ones from earlier passes.
                may_repeat = not self._sign(Sign.CHANGES_IN_WORKERS)
                self._items = StreamWorkers(self._source, self._watch, state, may_repeat=may_repeat)
            else:
                self._items = iter(self._source)

    def take(self) -> Item | None:
        """None at the end of the pass."""
        item = self._unread.pop() if self._unread else self._read()
        if self._after_mark == []:
            self._after_mark = [item]
        return item

    def peek(self) -> Item | None:
        if not self._unread:
            self._unread = [self._read()]
        return self._unread[0]

    def evidence(self) -> Evidence:
        first, self.watches_rank = self.peek(), False
        asks = self._asks_for_rank or self._sign(Sign.ASKS_FOR_RANK)
        return Evidence(digest(first), self._rank_holdings, bool(asks))

    def leave(self) -> None:
        """Read no more of this stream, since another rank does it."""
        self.close()
        self.has_ended, self._unread, self._log, self._history, self._is_in_pass = True, [], None, [], False

    def close(self) -> None:
        if self._own:
            if isinstance(self._items, StreamWorkers):
                self._items.stop()
            self._source, self._items = self._loader, iter(())
            if self._own.rewinds:
                self._own.state.rewind()

    def stop_idle_workers(self) -> bool:
        """For an evaluation that is done with this stream for now. Returns whether there were any."""
        if self._own is None and isinstance(self._loader, DataLoader) and self._loader.num_workers:
            self._items = iter(())  # torch ends the workers with their iterator, unless they persist.
            return True
        if has_idle := bool(self._workers) and not self._source.persistent_workers:
            self.close()
        return has_idle

    def end_pass(self) -> None:
        """Before the hooks at an epoch's end, so that what they change is not taken for the stream's own doing."""
        if self._is_in_pass:
            self._history, self._is_in_pass = self._history_after_pass(), False
            self._holdings = Holdings(self.stream)

    def go_on_from(self, earlier: "StreamReader") -> None:
        earlier._forget_loaded_state()
        if not getattr(earlier._loader, "num_workers", 0):
            self._history, self.has_ended = earlier._history, earlier.has_ended
            self._first_generators = earlier._first_generators

    def begin_epoch(self, epoch: int, saved: Mapping[str, Any] | None) -> bool:
        """False if the stream does not come to the place that `saved` has for it."""
        self.end_pass()
        if self._log is None:
            self._holdings = Holdings(self.stream)
        is_found = True
        if saved and not self._can_load(saved):
            is_found = self._replay_history(saved)
        self._forget_loaded_state()
        if saved and "pass" not in saved:
            self._load_between_passes(saved)
        self._set_epoch(epoch)
        return is_found

    # Saving.

    def mark(self) -> None:
        """Remember this place, since what is read next may be read ahead of training."""
        if not (self._mark.get("has_ended") and self.has_ended):  # A rank that has run out may take many more steps.
            self._mark = self.snapshot()
        self._after_mark = []

    def marked(self) -> dict[str, Any]:
        upcoming = {"upcoming": digest(self._after_mark[0])} if self._after_mark else {}
        return self._mark | upcoming

    def snapshot(self) -> dict[str, Any]:
        """It is taken at every batch of a stream without a length, so `for_saving` does the costly part."""
        has_ended = self.has_ended and not self._unread
        # Until its first batch is read, a stream may still show the state of its last pass.
        is_loadable = self._may_load and self.taken and not (self.has_ended or self._unread) and self._tails is None
        return {
            **(self.between_passes() if has_ended else {**self._at_open, "history": self._history}),
            "has_ended": has_ended,
            "taken": self.taken,
            "source": copy.deepcopy(self._source.state_dict()) if is_loadable and self._has_state() else None,
            "workers": self._workers,
            "log": self._log and replace(self._log, times=list(self._log.times)),
            "glimpse": None if self._unread else self._last_glimpse,
        }

    def between_passes(self) -> dict[str, Any]:
        """A loader's state after its last batch would end the next pass at once, so this is the data set's."""
        history = self._history_after_pass() if self._is_in_pass else self._history
        generators = [plain_state(each) for each in Holdings(self.stream).generators]
        return self._kept() | {"history": history, "generators": generators}

    def for_saving(self, snapshot: Mapping[str, Any]) -> dict[str, Any]:
        saved = dict(snapshot, history=[dict(vars(each)) for each in snapshot["history"]])
        seen = saved.pop("glimpse", None)
        if log := saved.get("log"):
            saved["log"] = vars(log) | {"taken": saved["taken"], "last": None if seen is None else digest(seen)}
        if self._own and self._own.state.has_batched_map and self._sign(Sign.DRAWS_RANDOM_NUMBERS):
            # `datasets` runs the map on its current batch again, which would then draw other numbers.
            saved["source"] = saved.get("source") if self._resume == "state" else None
        return saved | {"iterator_is_stateful": bool(self._sign(Sign.ITERATOR_IS_STATEFUL))}

    # Resuming.

    def find_place(self, epoch: int, saved: Mapping[str, Any]) -> bool:
        """Go on within a pass. False if the stream then gives other batches than it did."""
        log = PassLog(**saved["log"]) if saved.get("log") else PassLog(epoch, saved["pass"], saved["taken"])
        if saved.get("has_ended"):
            self._load_between_passes(saved)
            return True
        if self._can_load(saved):
            attributes = dict(getattr(self.stream, "__dict__", {}))
            if self._load_place(log, saved) or self._resume != "auto":
                return self._is_upcoming(saved)
            self.close()
            self._log, self._history, self._is_in_pass, self._is_state_loaded = None, [], False, False
            if self._own and not saved["workers"]:
                self._own.state.go_back_to(saved.get("kept"), attributes)
            self._replay_history(saved)
            self._set_epoch(epoch)
        self._load_between_passes(saved)
        if log.taken and self._has_state(saved):
            notice(f"{self.name} finds its place by reading {log.taken} batches again.")
        elif log.taken and self._resume == "auto":
            notice(
                f"{self.name} has no state_dict() and load_state_dict(), so it finds its place by reading "
                f"{log.taken} batches again."
            )
        is_same = self._replay(log, saved["workers"])
        return self._is_upcoming(saved) if "upcoming" in saved else is_same

    def _can_load(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved.get("source")) and self._may_load and self._has_state(saved)

    def _load_place(self, log: PassLog, saved: Mapping[str, Any]) -> bool:
        self._set_generators(log.generators)
        with self._clock_at(log, 0):
            self.open(log.epoch, log.number, num_workers=saved["workers"], state=saved["source"])
        self._at_open = {key: saved.get(key) for key in ("kept", "was_cut")}
        self._log = replace(log, times=list(log.times))
        self._history = [PassLog(**each) for each in saved.get("history", [])]
        self._is_state_loaded = True
        return self._is_upcoming(saved)

    def _is_upcoming(self, saved: Mapping[str, Any]) -> bool:
        if "upcoming" not in saved:
            return True
        return bool(digest(self.peek()) == saved["upcoming"])

    def _replay_history(self, saved: Mapping[str, Any]) -> bool:
        history = [PassLog(**each) for each in saved.get("history", [])]
        is_same = True
        if history and not self._is_restored(history):
            for log in history:
                self._set_epoch(log.epoch)
                is_same &= self._replay(log, None)
            self.end_pass()
        self._history = history
        # Attributes may also have been changed by training itself, as a replay buffer is. An iterator has not.
        is_own_doing = self._holdings.has_iterator or self._sign(Sign.CHANGES_IN_WORKERS)
        return is_same or not is_own_doing or any(log.follows_hooks for log in history)

    def _is_restored(self, history: list[PassLog]) -> bool:
        """Whether other code, such as a DataModule's `load_state_dict`, has put back what those passes changed."""
        first, last = history[0].holdings, history[-1].holdings
        return bool(first and last and first[0] != last[1] == Holdings(self.stream).digest)

    def _replay(self, log: PassLog, num_workers: int | None) -> bool:
        self._set_generators(log.generators)
        with self._clock_at(log, 0):
            self.open(log.epoch, log.number, num_workers=num_workers)
        told = time.monotonic()
        for done in range(log.taken):
            with self._clock_at(log, min(done / (log.batches - 1), 1) if log.batches > 1 else 1):
                self._read()
            heartbeat.beat()
            if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                say(f"Finding the place in {self.name}: batch {done + 1:,} of {log.taken:,} in epoch {log.epoch}")
                told = time.monotonic()
        return log.last in (None, digest(self._last_glimpse))

    def _clock_at(self, log: PassLog, fraction: float) -> AbstractContextManager[None]:
        if not (self._clock and log.times):
            return nullcontext()
        (epoch, first), (_, last) = log.times
        return self._clock.set_to(epoch, first + round((last - first) * fraction))

    def _load_between_passes(self, saved: Mapping[str, Any]) -> None:
        self.has_ended = not saved.get("was_cut")
        if self._own:
            self._own.state.resume_between_passes(saved.get("kept"), was_cut=not self.has_ended)
        self._set_generators(saved.get("generators", []))

    def _set_generators(self, states: list[Any]) -> None:
        if states and len(generators := Holdings(self.stream).generators) == len(states):
            for generator, state in zip(generators, states, strict=True):
                set_plain_state(generator, state)

    def _forget_loaded_state(self) -> None:
        if self._is_state_loaded and self._own and not self._workers:
            self._own.state.forget_loaded_state(was_cut=not self.has_ended)
        self._is_state_loaded = False

    # Reading.

    def _prepare_source(self, own: Batches, seed: int, num_workers: int | None, *, needs_new_workers: bool) -> None:
        assert self._policy is not None
        loader = copy.copy(self._loader)
        own.read(loader)
        if num_workers not in (None, loader.num_workers):  # A stream's order depends on their number.
            vars(loader).update(num_workers=num_workers, prefetch_factor=loader.prefetch_factor or 2)
        own.signs[Sign.SEED], own.signs[Sign.WATCHES_RANK] = seed, self.watches_rank
        pool = self._source
        is_kept = pool is not self._loader and pool.persistent_workers and pool.num_workers == loader.num_workers
        # Workers in which the stream keeps something of its own stay, though they miss what has changed here.
        if is_kept and (self._sign(Sign.CHANGES_IN_WORKERS) or not needs_new_workers):
            return
        self.close()
        own.signs[Sign.READERS] = Readers.UNKNOWN
        vars(loader)["worker_init_fn"] = own.start_worker
        seeds = torch.Generator().manual_seed(derive(seed, "workers"))
        self._source = StatefulDataLoader(own, **self._policy.loader_arguments(loader, seeds))

    def _read(self) -> Item | None:
        log = self._log
        if log is None or self.has_ended:
            return None
        log.taken += 1
        try:
            with seeded(derive(self._seed, log.epoch, log.number, log.taken)), self._watched():
                item = self._next_of_own(self._own) if self._own else self._next_of_opaque()
        except WorkersLost:
            log.taken -= 1  # The run may yet save its place.
            raise
        self.has_ended = item is None
        if log.taken == 1:
            self._mention_idle_workers()
        if self._training and item is not None:
            self._last_glimpse, log.batches = glimpse(item.batch), log.taken
            if self._clock:
                log.times[1] = self._clock.now()
            if log.taken == 1:
                log.first = digest(self._last_glimpse)
                self._repeats_start = log.first == self._earlier_first
        return item

    def _next_of_opaque(self) -> Item | None:
        return next((Item(each, None) for each in self._items), None)

    def _next_of_own(self, own: Batches) -> Item | None:
        """The workers' short last batches are joined, so that there are as many batches as the length says."""
        size = own.batch_size or 1
        while len(self._tails or ()) < size:
            if (found := next(self._items, None)) is None:
                break
            if not isinstance(found, Tail):
                return Item(*found)
            self._tails = [*(self._tails or ()), *pickle.loads(found.samples)]
        if not self._tails:
            return None
        samples, self._tails = self._tails[:size], self._tails[size:]
        return Item(own.collate(samples), len(samples))

    def _mention_idle_workers(self) -> None:
        if self._workers > 1 and self._sign(Sign.READERS) == Readers.FIRST:
            notice(
                f"{self.name} does not shard itself among the loader's workers, so one of them reads it all. To use "
                "the others, give each its part by the id and num_workers of torch.utils.data.get_worker_info()."
            )

    def _history_after_pass(self) -> list[PassLog]:
        """Empty unless the next pass begins where this one has left the stream."""
        if self._log is None or not self._training or self._repeats_start:
            return []
        if self._workers:
            goes_on = bool(self._sign(Sign.CHANGES_IN_WORKERS))
        else:
            has_new_generators = len(self._holdings.generators) != self._first_generators
            is_saved = self._own is not None and is_stateful(self.stream)
            goes_on = not is_saved and (has_new_generators or self._holdings.have_changed(with_generators=False))
        if not goes_on:
            return []
        last = None if self._last_glimpse is None else digest(self._last_glimpse)
        generators = [] if self._history else self._log.generators
        holdings = self._holdings.digest, Holdings(self.stream).digest
        log = replace(self._log, last=last, times=list(self._log.times), generators=generators, holdings=holdings)
        return [*self._history, log]

    def _watched(self) -> AbstractContextManager[None]:
        """`Batches` watches for itself, in whichever process reads it."""
        if self._own or not self.watches_rank:
            return nullcontext()
        return watching_for_rank(lambda: setattr(self, "_asks_for_rank", True))

    def _kept(self) -> dict[str, Any]:
        return {"kept": self._own.state.now() if self._own else None, "was_cut": not self.has_ended}

    def _set_epoch(self, epoch: int) -> None:
        if self._own:
            self._own.state.set_epoch(epoch)
        elif hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def _has_state(self, saved: Mapping[str, Any] | None = None) -> bool:
        of_iterator = saved.get("iterator_is_stateful") if saved else self._sign(Sign.ITERATOR_IS_STATEFUL)
        return is_stateful(self.stream) or bool(of_iterator)

    @property
    def _workers(self) -> int:
        return int(self._source.num_workers) if self._own is not None else 0

    def _sign(self, sign: Sign) -> int:
        return int(self._own.signs[sign]) if self._own else 0
