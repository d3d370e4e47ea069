"""Resumes any loader, by reading the batches that are done once more and dropping them.

The record has what reached the loader from outside: its attributes at the start of a pass and whenever a hook has set
one, and the generators wherever other code has drawn from them. It goes back to the start of the latest pass. If the
loader keeps a place that cannot be seen, as in an iterator that outlives a pass, it goes back to the first.
"""

import gc
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._data.held import glimpse, held_by, is_live_iterator, own_generators_among, shared_generators
from trainrig._data.recorded.draws import CALLS_KEPT, GeneratorLog
from trainrig._data.recorded.recorder import ONLY_BETWEEN_EPOCHS, FitContext, Recorder, State, put_back
from trainrig._data.recorded.samples import are_alike, numbers_in
from trainrig._data.recorded.workers import start_worker
from trainrig._state import walk
from trainrig._state.baseline import ABSENT, Node
from trainrig._state.saving import changes_by
from trainrig._state.walk import ATOMS, Kind
from trainrig._state.watch import Holder, Watch, changed_slots

_FIRST_CALLS = 3
"""Of a loader. The start hooks run between these, and a cache shows itself in them."""
_MOST_OBJECTS_FOLLOWED, _MOST_SETTINGS = 16, 10_000
_NESTED_ITERATORS, _MOST_PARTS_SEARCHED = 3, 200
_LOADED_STATES = {"next_iter_state", "_starting_state_dict"}
"""Where torchdata and `datasets` keep a state that a DataModule's load hook has given them, for their next pass."""


@dataclass
class _Pass:
    epoch: int
    calls: int = 0
    """The `iter`, and each `next`."""
    moments: dict[int, State] = field(default_factory=dict)
    """By the call's number, all that had changed in the loader before it."""
    settings: dict[int, dict[tuple[str, str], Any]] = field(default_factory=dict)
    """Likewise, the plain attributes that other code had set since the call before."""
    first_with_new_loader: int | None = None
    """The first call to find an inner loader that was not there at first. Only a hook can make that again."""


class _Record:
    def __init__(self, draws: GeneratorLog) -> None:
        self.draws = draws
        self.passes: list[_Pass] = []
        self.latest: deque[list[Any]] = deque(maxlen=CALLS_KEPT)
        """A glimpse of each of the latest batches."""
        self.problem: ConfigError | None = None
        """What a replay has found, if it bears only on a further pass."""

    def state_dict(self) -> State:
        passes = [vars(each) | {"moments": dict(each.moments), "settings": dict(each.settings)} for each in self.passes]
        return {"passes": passes, "draws": self.draws.state_dict(), "latest": list(map(numbers_in, self.latest))}


class RereadLoader(Recorder):
    def __init__(self, fit: FitContext, loader: Any, name: str, earlier: Recorder | None) -> None:
        """`earlier` stood behind the loader that this one replaces, which may have had the same parts."""
        earlier = earlier if isinstance(earlier, RereadLoader) else None
        self._fit, self._loader, self._name = fit, loader, name
        self._label = type(vars(loader).get("dataset", loader) if isinstance(loader, DataLoader) else loader).__name__
        self._is_list = type(loader) in (list, tuple)
        parts = [] if self._is_list else _parts_of(loader)
        self._iterators = list(filter(_hides_its_place, parts))
        self._passes = self._calls = self._searched_after = 0
        self._holders = _holders_among(loader, parts, name)
        self._watch: Watch = fit.watching(self._holders, earlier._watch if earlier else None)
        seen = {id(each.value) for each in self._nodes().values()}
        hidden = [each for each in own_generators_among(parts) if id(each) not in seen]
        self._holders += [Holder(f"{name} generator {at}", "generator", x, is_data=True) for at, x in enumerate(hidden)]
        self._watch.exempt = lambda: set(map(id, self._iterators))
        fit.watching(self._holders, self._watch)
        nodes = self._nodes()
        self._generators = shared_generators() | {at: x.value for at, x in nodes.items() if x.kind is Kind.GENERATOR}
        self._followed = dict([(at, x) for at, x in nodes.items() if x.has_keys][:_MOST_OBJECTS_FOLLOWED])
        self._left: dict[tuple[str, str], Any] = {}
        self._is_read_here = not (type(loader) is DataLoader and loader.num_workers) and not self._is_list
        """Otherwise nothing in this process bears on a batch once the pass has begun."""
        self._record = _Record(GeneratorLog(self._generators))
        if earlier and not set(map(id, self._iterators)).isdisjoint(map(id, earlier._iterators)):
            self._record = earlier._record
            self._record.draws.generators = self._generators
        self._replay: Iterator[object] = iter(())
        self._awaits_new_loader = False
        """After a resume between epochs, until the first batch."""
        self._after_replay: tuple[State, list[tuple[str, Node, dict[str, Any]]]] | None = None

    @property
    @override
    def loader(self) -> Any:
        return self._loader

    @override
    def holders(self, split: str, index: int) -> list[Holder]:
        return self._holders

    @override
    def replayed(self) -> Collection[int]:
        # The fit has met the parts after their first batch, so it may know objects that our own watch takes for new.
        nodes = [
            *self._nodes().values(),
            *(x for each in self._holders for x in self._fit.watch.baseline(each).watched),
        ]
        return {id(each.value) for each in nodes} | set(map(id, self._iterators))

    def _nodes(self) -> dict[str, Node]:
        return {each.key + path: x for each in self._holders for path, x in self._watch.baseline(each).nodes.items()}

    @override
    def close(self) -> None:
        self._loader, self._holders, self._followed, self._after_replay = None, [], {}, None
        self._watch, self._iterators = Watch(self._watch.device), []
        self._replay = iter(())

    # Recording.

    @override
    def iterate(self) -> Iterator[Any]:
        if not self._goes_on_from_last_pass():
            self._record = _Record(GeneratorLog(self._generators))
        if self._record.problem:
            raise self._record.problem
        return self._begin(self._fit.loop.epoch)

    def _goes_on_from_last_pass(self) -> bool:
        if self._passes >= 2 * self._searched_after and self._passes and not self._is_list:  # The search is slow.
            self._searched_after = self._passes
            self._iterators = list(filter(_hides_its_place, _parts_of(self._loader)))
        return bool(self._iterators)

    def _begin(self, epoch: int) -> "_Reading":
        self._passes += 1
        self._record.passes.append(current := _Pass(epoch))
        return _Reading(self, current, self.call(current, partial(iter, self._loader)))

    def call(self, current: _Pass, function: Callable[[], Any]) -> Any:
        number, record = current.calls, self._record
        current.calls += 1
        self._calls += 1
        if number == 0 or self._calls <= _FIRST_CALLS:
            current.moments[number] = changes_by(self._watch, "training")
            if current.first_with_new_loader is None and self._has_new_loader():
                current.first_with_new_loader = number
        elif self._is_read_here and (now := self._plain_attributes()) != self._left:
            current.settings[number] = {at: x for at, x in now.items() if self._left.get(at, ABSENT) != x}
            if len(current.settings) > _MOST_SETTINGS:
                del current.settings[next(iter(current.settings))]
        try:
            if number < 2:  # An `__iter__` that is a generator function starts its workers at the first `next`.
                with self._starting():
                    result = record.draws.during(function)
            else:
                result = record.draws.during(function) if self._is_read_here else function()
        finally:
            if self._is_read_here:
                self._left = self._plain_attributes()
        if number:
            record.latest.append(glimpse(result))
            if self._awaits_new_loader:
                self._require_new_loader()
        return result

    def _require_new_loader(self) -> None:
        self._awaits_new_loader = False
        self._watch.look("training")
        if not self._has_new_loader() and not self._fit.watch.is_left_out(self._label):
            raise ConfigError(
                f"{self._name} ({self._label}) had been given another inner loader before the run was stopped, and "
                "that cannot be saved. Make it in on_train_epoch_start, in every epoch. To go on with the first one, "
                f"set checkpoint.attributes to ['!{self._label}']."
            )

    def _has_new_loader(self) -> bool:
        changed = (node.get(key) for each in self._holders for node, key in changed_slots(self._watch.baseline(each)))
        parts = (part for value in changed for part in islice(walk.parts(value), _MOST_PARTS_SEARCHED))
        loaders = {id(each) for each in parts if isinstance(each, DataLoader | IterableDataset)}
        return bool(loaders and loaders - {id(each.value) for each in self._nodes().values()})

    def _plain_attributes(self) -> dict[tuple[str, str], Any]:
        return {
            (at, key): value
            for at, node in self._followed.items()
            for key, value in (node.value if node.kind is Kind.DICT else node.entries()).items()
            if type(value) in ATOMS
        }

    @contextmanager
    def _starting(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._calls <= _FIRST_CALLS:
                undo.callback(self._note_caches)
            if isinstance(loader := self._loader, DataLoader) and vars(loader).get("num_workers"):
                undo.callback(setattr, loader, "worker_init_fn", loader.worker_init_fn)
                loader.worker_init_fn = partial(start_worker, os.getpid(), loader.worker_init_fn)
            yield

    def _note_caches(self) -> None:
        """What loading fills in a data set with indices may be a cache. In a stream, it is a buffer."""
        watch = self._watch
        for holder in watch.look("fetch", at_values=True):
            for slot in changed_slots(watch.baseline(holder)):
                if (change := watch.changes[slot]).cause == "fetch":
                    is_cache = isinstance(holder.value, Dataset) and not isinstance(holder.value, IterableDataset)
                    watch.changes[slot] = replace(change, cause="training", is_by_fetch=is_cache)

    # Saving and resuming.

    @override
    def state_dict(self, iterator: object) -> State:
        is_in_pass = iterator is not None
        has_record = (is_in_pass or self._goes_on_from_last_pass()) and self._record.passes
        return {
            "pass": is_in_pass,
            "record": self._record.state_dict() if has_record else None,
            "parts": changes_by(self._watch, "training"),
            "has_new_loader": self._awaits_new_loader or self._has_new_loader(),
        }

    @override
    def replay(self, saved: State) -> object:
        self._replay = self._replaying(saved)
        return next(self._replay)

    @override
    def after_epoch_hooks(self, iterator: object) -> object:
        return next(self._replay, iterator)

    def _replaying(self, saved: State) -> Iterator[object]:
        """Gives the iterator of the pass that was under way. If it has to wait for the epoch's hooks, first None."""
        reading = None
        for node in self._followed.values():
            for key in node.entries().keys() & _LOADED_STATES:
                node.set(key, None)
        if record := saved["record"]:
            self._record = _Record(GeneratorLog(self._generators, record["draws"]))
            for each in record["passes"]:
                may_wait = saved["pass"] and each is record["passes"][-1]
                reading = yield from self._read_again(_Pass(**each), may_wait=may_wait)
            latest = list(map(numbers_in, self._record.latest))
            is_same = len(latest) == len(record["latest"]) and all(map(are_alike, latest, record["latest"]))
            if not is_same and not self._fit.watch.is_left_out(self._label):
                self._record.problem = self._refusal(is_in_pass=len(record["passes"]) == 1 and saved["pass"])
                if saved["pass"] or not self._fit.loop.reloads:  # Otherwise it may be about to be replaced.
                    raise self._record.problem
            self._searched_after = 0
            self._goes_on_from_last_pass()
        put_back(self._watch, saved["parts"])
        self._after_replay = saved["parts"], self._attributes()
        self._awaits_new_loader = saved["has_new_loader"] and not saved["pass"]
        yield reading if saved["pass"] else None

    def _read_again(self, saved: _Pass, *, may_wait: bool) -> Generator[None, None, "_Reading"]:
        for number in range(saved.calls):
            if may_wait and number == saved.first_with_new_loader:
                put_back(self._watch, saved.moments[number])
                yield
            with self._fit.loop.in_epoch(saved.epoch):
                if number in saved.moments:
                    put_back(self._watch, saved.moments[number])
                for (at, key), value in saved.settings.get(number, {}).items():
                    if at in self._followed:
                        self._followed[at].set(key, value)
                if number == 0:
                    reading = self._begin(saved.epoch)
                    continue
                with suppress(StopIteration):
                    next(reading)
        self._record.passes[-1].moments |= saved.moments
        self._record.passes[-1].first_with_new_loader = saved.first_with_new_loader
        return reading

    def _refusal(self, *, is_in_pass: bool) -> ConfigError:
        way_out = f"If it reads what changes within an epoch, {ONLY_BETWEEN_EPOCHS}. " if is_in_pass else ""
        return ConfigError(
            f"{self._name} ({self._label}) does not give the batches that it gave before the run was stopped. If its "
            f"data or code have changed, put them back. If it draws from a generator with no seed, seed that. {way_out}"
            f"To go on with other batches, set checkpoint.attributes to ['!{self._label}']."
        )

    def _attributes(self) -> list[tuple[str, Node, dict[str, Any]]]:
        nodes = ((each.key, node) for each in self._holders for node in self._watch.baseline(each).watched)
        return [(holder, node, dict(node.entries())) for holder, node in nodes if node.has_keys]

    @override
    def end_resume(self) -> None:
        """Also undoes a DataModule's `load_state_dict` on the loader, which would skip the same batches once more."""
        if self._after_replay is None:
            return
        (parts, attributes), self._after_replay = self._after_replay, None
        changed = {each["place"] for each in parts["entries"]}
        for holder, node, before in attributes:
            for key, value in before.items():
                if isinstance(value, _BaseDataLoaderIter) or (holder, node.path, key) not in changed:
                    node.set(key, value)
        put_back(self._watch, parts)


class _Reading:
    """One pass."""

    def __init__(self, recorder: RereadLoader, current: _Pass, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._next = partial(recorder.call, current, partial(next, iterator))

    def __iter__(self) -> "_Reading":
        return self

    def __next__(self) -> Any:
        return self._next()

    def __reduce__(self) -> Any:
        """A copy of the Trainer gets what it would get otherwise."""
        return next, (iter([None if isinstance(self._iterator, _BaseDataLoaderIter) else self._iterator]),)


def _parts_of(loader: object) -> list[object]:
    """Also those that only a generator function's variables hold."""
    parts: list[object] = []
    roots, seen = [loader], set[int]()

    def skips(part: object) -> bool:
        if isinstance(part, DataLoader):  # It may keep its latest iterator, which says nothing of the next pass.
            seen.add(id(vars(part).get("_iterator")))
        return id(part) in seen

    for _ in range(_NESTED_ITERATORS):
        parts += (found := held_by(*roots, skips=skips))
        seen.update(map(id, found))
        roots = [each for part in found if is_live_iterator(part) for each in gc.get_referents(part)]
    return parts


def _hides_its_place(part: object) -> bool:
    if isinstance(part, DataLoader):
        return bool(vars(part).get("persistent_workers"))
    return is_live_iterator(part)


def _holders_among(loader: object, parts: list[object], name: str) -> list[Holder]:
    """A watch enters no loader or stream by itself, so it is given their attributes."""
    holders, counts = [Holder(name, type(loader).__name__, loader, is_data=True)], Counter[str]()
    for part in parts:
        is_closed = isinstance(part, DataLoader | IterableDataset)
        if is_closed or (isinstance(part, Dataset) and part is not loader):
            counts[kind := type(part).__name__] += 1
            holders.append(Holder(f"{name} {kind} {counts[kind]}", kind, vars(part) if is_closed else part, True))
    return holders
