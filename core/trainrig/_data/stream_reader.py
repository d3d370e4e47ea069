"""One process's reading of a stream, and how it finds its place again."""

import copy
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from trainrig._base.terminal import notice, say
from trainrig._data.held import glimpse
from trainrig._data.pool import WorkersLost
from trainrig._data.stream_batches import Shared
from trainrig._data.stream_sharding import ShardingEvidence, attributes_digest
from trainrig._data.stream_source import Item, Source
from trainrig._data.stream_state import AttributeSnapshot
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


class StreamReader:
    """Reads a `Source` pass by pass, and keeps the log by which a resume finds the same place.

    A resume loads the stream's state where there is one, and otherwise reads the pass again. A stream that goes on
    from pass to pass has the earlier passes read again too. Either way the batch at which it arrives is checked.
    """

    def __init__(self, source: Source, clock: Clock | None, *, training: bool, seed: int, resume: Resume) -> None:
        self._source, self._stream, self._clock = source, source.stream, clock if training else None
        self._training, self._seed, self._resume = training, seed, resume
        self._has_ended, self._is_state_loaded = True, False
        self._log: PassLog | None = None
        self._history: list[PassLog] = []
        """The earlier passes that have brought the stream to where this one began."""
        self._last_glimpse: list[Any] | None = None
        self._at_open: dict[str, Any] = {}
        self._attributes = self._attributes_now()
        """As of the pass's opening, or of its end once it is over."""
        self._first_generators = len(self._attributes.generators)
        self._is_in_pass = False
        self._repeats_start = False
        """Whether this pass began with the same batch as the last, and so does not go on from it."""
        self._earlier_first: str | None = None
        self._unread: list[Item | None] = []
        """What `peek` has read, and `take` has yet to give."""
        self._mark: dict[str, Any] = {}
        self._after_mark: list[Item | None] | None = None
        """The first item that was taken after `mark`. A resume checks that it gets the same one."""
        self._attributes_digest = ""

    @property
    def taken(self) -> int:
        return self._log.taken - len(self._unread) if self._log else 0

    @property
    def _reads(self) -> tuple[int, int] | None:
        """The pass, and how many of its batches have been read, whether or not training has come to them."""
        return (self._log.number, self._log.taken) if self._log else None

    def open(self, epoch: int | None, number: int, *, num_workers: int | None = None, state: Any = None) -> None:
        self._forget_loaded_state()
        self.end_pass()
        before, self._attributes = self._attributes, self._attributes_now()
        is_changed = before.digest != self._attributes.digest
        self._at_open = self._dataset_state() if self._training else {}
        generators = [plain_state(each) for each in self._attributes.generators]
        times = [self._clock.now()] * 2 if self._clock else []
        self._earlier_first = self._log.first if self._log else None
        self._log = PassLog(epoch, number, times=times, generators=generators, follows_hooks=is_changed)
        self._is_in_pass, self._repeats_start = True, False
        self._last_glimpse, self._unread, self._mark, self._has_ended = None, [], {}, False
        if self._source.watches_rank:
            self._attributes_digest = attributes_digest(self._stream)
        self._source.open(derive(self._seed, epoch, number), state, num_workers, has_changed=is_changed)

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

    def evidence(self) -> ShardingEvidence:
        first, self._source.watches_rank = self.peek(), False
        return ShardingEvidence(digest(first), self._attributes_digest, self._source.asks_for_rank)

    def leave(self) -> None:
        """Read no more of this stream, since another rank does it."""
        self._source.close()
        self._has_ended, self._unread, self._log, self._history, self._is_in_pass = True, [], None, [], False

    def end_pass(self) -> None:
        """Before the hooks at an epoch's end, so that what they change is not taken for the stream's own doing."""
        if self._is_in_pass:
            self._history, self._is_in_pass = self._history_after_pass(), False
            self._attributes = self._attributes_now()

    def go_on_from(self, earlier: "StreamReader") -> None:
        earlier._forget_loaded_state()
        if not getattr(earlier._source.user_loader, "num_workers", 0):
            self._history, self._has_ended = earlier._history, earlier._has_ended
            self._first_generators = earlier._first_generators

    def begin_epoch(self, epoch: int, saved: Mapping[str, Any] | None) -> bool:
        """False if the stream does not come to the place that `saved` has for it."""
        self.end_pass()
        if self._log is None:
            self._attributes = self._attributes_now()
        is_found = True
        if saved and not self._can_load(saved):
            is_found = self._replay_history(saved)
        self._forget_loaded_state()
        if saved and "pass" not in saved:
            self._load_between_passes(saved)
        self._source.set_epoch(epoch)
        return is_found

    # Saving.

    def mark(self) -> None:
        """Remember this place, since what is read next may be read ahead of training."""
        if not (self._mark.get("has_ended") and self._has_ended):  # A rank that has run out may take many more steps.
            self._mark = self.snapshot()
        self._after_mark = []

    def marked(self) -> dict[str, Any]:
        upcoming = {"upcoming": digest(self._after_mark[0])} if self._after_mark else {}
        return self._mark | upcoming

    def snapshot(self) -> dict[str, Any]:
        """It is taken at every batch of a stream without a length, so `for_saving` does the costly part."""
        has_ended = self._has_ended and not self._unread
        # Until its first batch is read, a stream may still show the state of its last pass.
        source = self._source
        is_loadable = source.may_load and self.taken and not (self._has_ended or self._unread or source.holds_samples)
        return {
            **(self.between_passes() if has_ended else {**self._at_open, "history": self._history}),
            "has_ended": has_ended,
            "taken": self.taken,
            "source": copy.deepcopy(source.loader.state_dict()) if is_loadable and self._has_state() else None,
            "workers": source.workers,
            "log": self._log and replace(self._log, times=list(self._log.times)),
            "glimpse": None if self._unread else self._last_glimpse,
        }

    def between_passes(self) -> dict[str, Any]:
        """A loader's state after its last batch would end the next pass at once, so this is the data set's."""
        history = self._history_after_pass() if self._is_in_pass else self._history
        return self._dataset_state() | {"history": history, "generators": self._generator_states()}

    def for_saving(self, snapshot: Mapping[str, Any]) -> dict[str, Any]:
        saved = dict(snapshot, history=[dict(vars(each)) for each in snapshot["history"]])
        seen, source = saved.pop("glimpse", None), self._source
        if log := saved.get("log"):
            saved["log"] = vars(log) | {"taken": saved["taken"], "last": None if seen is None else digest(seen)}
        if source.state and source.state.has_batched_map and source.shared(Shared.DRAWS_RANDOM_NUMBERS):
            # `datasets` runs the map on its current batch again, which would then draw other numbers.
            saved["source"] = saved.get("source") if self._resume == "state" else None
        saved |= {"generators_now": self._generator_states(), "has_peeked": bool(self._unread), "reads": self._reads}
        return saved | {"iterator_is_stateful": bool(source.shared(Shared.ITERATOR_IS_STATEFUL))}

    # Resuming.

    def find_place(self, epoch: int, saved: Mapping[str, Any]) -> bool:
        """Go on within a pass. False if the stream then gives other batches than it did."""
        log = PassLog(**saved["log"]) if saved.get("log") else PassLog(epoch, saved["pass"], saved["taken"])
        if saved.get("has_ended"):
            self._load_between_passes(saved)
            self._set_generators(saved.get("generators_now", []))
            return True
        is_found = self._enter_pass(log, saved, epoch)
        self._catch_up_generators(log.generators, saved)
        return is_found

    def _catch_up_generators(self, at_start: list[Any], saved: Mapping[str, Any]) -> None:
        """The model may have drawn from one of them since the pass began."""
        at_save = saved.get("generators_now", at_start)
        if at_save == at_start or len(at_save) != len(at_start):
            return
        was_ahead = "upcoming" in saved or saved["has_peeked"]
        if self._is_state_loaded and not was_ahead:
            own = self._attributes.of_stream  # Its state does not cover the collate function.
            self._set_generators([*self._generator_states()[:own], *at_save[own:]])
            self.peek()  # The stream may draw its order only now.
        is_at_place = not self._is_state_loaded and (not was_ahead or saved.get("reads") == self._reads)
        if len(states := self._generator_states()) == len(at_save):
            moments = zip(at_start, states, at_save, strict=True)
            self._set_generators([later if is_at_place or now == first else now for first, now, later in moments])

    def _enter_pass(self, log: PassLog, saved: Mapping[str, Any], epoch: int) -> bool:
        if self._can_load(saved):
            attributes = dict(getattr(self._stream, "__dict__", {}))
            if self._load_place(log, saved) or self._resume != "auto":
                return self._is_upcoming(saved)
            self._source.close()
            self._log, self._history, self._is_in_pass, self._is_state_loaded = None, [], False, False
            if self._source.state and not saved["workers"]:
                self._source.state.go_back_to(saved.get("kept"), attributes)
            self._replay_history(saved)
            self._source.set_epoch(epoch)
        self._load_between_passes(saved)
        if log.taken and self._has_state(saved):
            notice(f"{self._source.name} finds its place by reading {log.taken} batches again.")
        elif log.taken and self._resume == "auto":
            notice(
                f"{self._source.name} has no state_dict() and load_state_dict(), so it finds its place by reading "
                f"{log.taken} batches again."
            )
        is_same = self._replay(log, saved["workers"])
        return self._is_upcoming(saved) if "upcoming" in saved else is_same

    def _can_load(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved.get("source")) and self._source.may_load and self._has_state(saved)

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
                self._source.set_epoch(log.epoch)
                is_same &= self._replay(log, None)
            self.end_pass()
        self._history = history
        # Attributes may also have been changed by training itself, as a replay buffer is. An iterator has not.
        is_own_doing = self._attributes.has_iterator or self._source.shared(Shared.CHANGES_IN_WORKERS)
        return is_same or not is_own_doing or any(log.follows_hooks for log in history)

    def _is_restored(self, history: list[PassLog]) -> bool:
        """Whether other code, such as a DataModule's `load_state_dict`, has put back what those passes changed."""
        first, last = history[0].holdings, history[-1].holdings
        return bool(first and last and first[0] != last[1] == self._attributes_now().digest)

    def _replay(self, log: PassLog, num_workers: int | None) -> bool:
        self._set_generators(log.generators)
        with self._clock_at(log, 0):
            self.open(log.epoch, log.number, num_workers=num_workers)
        name, told = self._source.name, time.monotonic()
        for done in range(log.taken):
            with self._clock_at(log, min(done / (log.batches - 1), 1) if log.batches > 1 else 1):
                self._read()
            heartbeat.beat()
            if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                say(f"Finding the place in {name}: batch {done + 1:,} of {log.taken:,} in epoch {log.epoch}")
                told = time.monotonic()
        return log.last in (None, digest(self._last_glimpse))

    def _clock_at(self, log: PassLog, fraction: float) -> AbstractContextManager[None]:
        if not (self._clock and log.times):
            return nullcontext()
        (epoch, first), (_, last) = log.times
        return self._clock.set_to(epoch, first + round((last - first) * fraction))

    def _load_between_passes(self, saved: Mapping[str, Any]) -> None:
        self._has_ended = not saved.get("was_cut")
        if self._source.state:
            self._source.state.resume_between_passes(saved.get("kept"), was_cut=not self._has_ended)
        self._set_generators(saved.get("generators", []))

    def _attributes_now(self) -> AttributeSnapshot:
        return AttributeSnapshot(self._stream, getattr(self._source.user_loader, "collate_fn", None))

    def _generator_states(self) -> list[Any]:
        return [plain_state(each) for each in self._attributes_now().generators]

    def _set_generators(self, states: list[Any]) -> None:
        if states and len(generators := self._attributes_now().generators) == len(states):
            for generator, state in zip(generators, states, strict=True):
                set_plain_state(generator, state)

    def _forget_loaded_state(self) -> None:
        if self._is_state_loaded and self._source.state and not self._source.workers:
            self._source.state.forget_loaded_state(was_cut=not self._has_ended)
        self._is_state_loaded = False

    # Reading.

    def _read(self) -> Item | None:
        log = self._log
        if log is None or self._has_ended:
            return None
        log.taken += 1
        try:
            with seeded(derive(self._seed, log.epoch, log.number, log.taken)):
                item = self._source.read()
        except WorkersLost:
            log.taken -= 1  # The run may yet save its place.
            raise
        self._has_ended = item is None
        if log.taken == 1:
            self._source.mention_idle_workers()
        if self._training and item is not None:
            self._last_glimpse, log.batches = glimpse(item.batch), log.taken
            if self._clock:
                log.times[1] = self._clock.now()
            if log.taken == 1:
                log.first = digest(self._last_glimpse)
                self._repeats_start = log.first == self._earlier_first
        return item

    def _history_after_pass(self) -> list[PassLog]:
        """Empty unless the next pass begins where this one has left the stream."""
        if self._log is None or not self._training or self._repeats_start:
            return []
        if self._source.workers:
            goes_on = bool(self._source.shared(Shared.CHANGES_IN_WORKERS))
        else:
            has_new_generators = len(self._attributes.generators) != self._first_generators
            is_saved = self._source.state is not None and is_stateful(self._stream)
            goes_on = not is_saved and (has_new_generators or self._attributes.have_changed(with_generators=False))
        if not goes_on:
            return []
        last = None if self._last_glimpse is None else digest(self._last_glimpse)
        generators = [] if self._history else self._log.generators
        holdings = self._attributes.digest, self._attributes_now().digest
        log = replace(self._log, last=last, times=list(self._log.times), generators=generators, holdings=holdings)
        return [*self._history, log]

    def _dataset_state(self) -> dict[str, Any]:
        return {"kept": self._source.state.now() if self._source.state else None, "was_cut": not self._has_ended}

    def _has_state(self, saved: Mapping[str, Any] | None = None) -> bool:
        of_iterator = saved.get("iterator_is_stateful") if saved else self._source.shared(Shared.ITERATOR_IS_STATEFUL)
        return is_stateful(self._stream) or bool(of_iterator)
