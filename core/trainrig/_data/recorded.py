"""A script's data, in the order that its own loaders give. That order is only recorded, so that it can be replayed.

Each pass over a loader notes how the generators and the samplers stood when it began. A resume puts them back, draws
the indices that are done without loading them, and hands each worker the state that it had after its latest batch.
The replay runs as soon as the loaders have been requested. It only moves forward in time, and the fit's own resume
then lays the saved attributes and generators over whatever it has moved.
"""

import inspect
import os
import pickle
import signal
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe, Subset, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from trainrig._base.errors import ConfigError
from trainrig._data.held import glimpse
from trainrig._data.holders import holders_of_loader
from trainrig._data.order import length_of
from trainrig._processes.signals import STOP_SIGNALS
from trainrig._ranks.devices import Cpu
from trainrig._state.generators import own_generators, plain_state, set_plain_state
from trainrig._state.randomness import rng_state, seeded, set_rng_state
from trainrig._state.restoring import Rules, restore
from trainrig._state.saving import changes_by
from trainrig._state.watch import Holder, Watch

State = Mapping[str, Any]

_HOST = Cpu()
_OBSERVED_FETCHES = 2
_DRAWS_KEPT = 16
"""Of a pass, this many of the latest draws are checked in a replay. The read-ahead comes on top."""


class Loop(Protocol):
    """What is needed of the loop that reads the loaders."""

    @property
    def epoch(self) -> int: ...

    @property
    def reloads(self) -> bool:
        """Whether it asks for new loaders in later epochs."""

    def in_epoch(self, epoch: int) -> AbstractContextManager[object]: ...

    def intercepted(self, thing: object, name: str, around: Callable[..., Any]) -> AbstractContextManager[object]:
        """Steps into one object's method, and stores nothing on the object."""

    def training_iterators(self) -> Sequence[object]:
        """One for each training loader. Hooks may have made others, which are theirs."""


def why_not_recordable(loader: object) -> str | None:
    kind = type(loader)
    if not isinstance(loader, DataLoader):
        return f"is a {kind.__name__}, and no DataLoader"
    for name in ("__iter__", "_get_iterator"):
        if inspect.unwrap(getattr(kind, name)) is not inspect.unwrap(getattr(DataLoader, name)):
            return f"is a {kind.__name__}, which iterates in a way of its own"
    if isinstance(loader.dataset, IterableDataset | MapDataPipe):
        return f"reads a stream ({type(loader.dataset).__name__})"
    if length_of(loader) is None:
        return "has a sampler with no length"
    if loader.num_workers and not loader.in_order:
        return "has in_order=False"
    return None


class RecordedData:
    def __init__(self, loop: Loop, watch: Watch, saved: Sequence[State] = ()) -> None:
        """`saved` is what `state_dict` gave, if the fit is resumed."""
        self.loop, self.watch = loop, watch
        self.around_fetches: Callable[..., AbstractContextManager[object]] = lambda *parts: nullcontext()
        self._recorders: dict[str, list[_Recorder]] = {}
        self._saved = {split: [each for each in saved if each["split"] == split] for split in ("train", "val")}
        self._is_within_epoch = any(each["pass"] for each in saved)
        self._is_resuming = bool(saved)
        self._replayed: list[tuple[_Recorder, Any]] = []
        """Each training loader's iterator, until the loop has taken it."""

    def awaits(self, split: str) -> bool:
        """Whether the saved fit had loaders that this one has yet to request."""
        return bool(self._saved[split])

    def record(self, split: str, loaders: Sequence[DataLoader[Any]]) -> None:
        """Before the loop first iterates them."""
        before = self._all()
        known = {id(each.loader): each for each in before}
        earlier = self._recorders.get(split, [])
        self._recorders[split] = recorders = []
        for index, loader in enumerate(loaders):
            if id(loader) not in known:
                known[id(loader)] = _Recorder(self, loader, split, index, next(iter(earlier[index:]), None))
            recorders.append(known[id(loader)])
        for each in set(before) - set(self._all()):
            each.close()
        saved, self._saved[split] = self._saved[split], []
        if saved:
            with seeded(None):
                self._replay(split, saved)

    def _replay(self, split: str, saved: Sequence[State]) -> None:
        recorders = self._recorders[split]
        changes = _changes([each["loader"] for each in saved], [each.description() for each in recorders])
        if changes and (not self.loop.reloads or saved[0]["pass"]):
            raise ConfigError(
                f"the {split} data are not those that the run was saved with: {'; '.join(changes)}. Put that back, and "
                "seed whatever splits the data. Or start a new run, without resume=True."
            )
        for at, recorder in enumerate(recorders):
            iterator = None if changes else recorder.replay(saved[at])
            if split == "train":
                self._replayed.append((recorder, iter(()) if iterator is None else iterator))

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Within it, the training loaders of a resumed fit give their replayed iterators, and start no pass."""
        with ExitStack() as undo:
            for recorder in {recorder for recorder, _ in self._replayed}:
                own = iter([iterator for each, iterator in self._replayed if each is recorder])
                undo.enter_context(self.loop.intercepted(recorder.loader, "__iter__", partial(_next_of, own)))
            yield

    def close(self) -> None:
        for each in self._all():
            each.close()
        self._recorders, self._replayed = {}, []

    def _all(self) -> list["_Recorder"]:
        return list(dict.fromkeys(each for split in ("train", "val") for each in self._recorders.get(split, ())))

    def _end_resume(self) -> None:
        """Not before the hooks have run again, since one that reads a loader would move its persistent workers."""
        for each in self._all():
            each.install_workers()
        self._is_resuming, self._replayed = False, []

    # `Data`.

    def holders(self) -> list[Holder]:
        places = ((x, at, each) for x in ("train", "val") for at, each in enumerate(self._recorders.get(x, ())))
        return [holder for split, at, recorder in places for holder in recorder.holders(split, at)]

    def replayed(self) -> Collection[int]:
        return ()  # A hook may change a sampler after its pass has begun, so samplers are saved as well.

    def observe_fetches(self, around: Callable[..., AbstractContextManager[object]]) -> None:
        self.around_fetches = around

    def state_dict(self, position: int) -> list[State]:
        iterators = self.loop.training_iterators() if position else ()
        return [
            {"split": split, **recorder.state_dict(iterators[at] if iterators and split == "train" else None)}
            for split, recorders in self._recorders.items()
            for at, recorder in enumerate(recorders)
        ]

    def load_state_dict(self, states: Sequence[State], restored: Collection[str]) -> None:
        if not self._is_within_epoch:
            self._end_resume()

    def reentering_epoch(self) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def starting_batches(self) -> Iterator[None]:
        with self.handing_over():
            yield
        if self._is_resuming:
            self._end_resume()


def _next_of(iterators: Iterator[object], stock: object) -> object:
    return next(iterators)


def _changes(before: Sequence[State], now: Sequence[State]) -> list[str]:
    if len(before) != len(now):
        return [f"there were {len(before)} loaders, and are {len(now)}"]
    pairs = zip(before, now, strict=True)
    return [f"{key} was {old[key]}, and is {new[key]}" for old, new in pairs for key in old if old[key] != new[key]]


class _Recorder:
    """Stands behind one DataLoader. That stays the user's object, and only its iterators are ours."""

    def __init__(
        self, data: RecordedData, loader: DataLoader[Any], split: str, index: int, earlier: "_Recorder | None"
    ) -> None:
        """`earlier` stood behind the loader that this one replaces, which may have had the same parts."""
        self._data, self._name = data, f"{split} loader {index}"
        self._loader = weakref.ref(loader)
        """Persistent workers end when their loader is dropped, which a cycle through their iterator would put off."""
        samplers = [each for each in (loader.batch_sampler, loader.sampler) if each is not None]
        inner = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._samplers = samplers + ([] if inner is loader.sampler else [inner])
        self.draws_lazily = any(not type(each).__module__.startswith("torch.") for each in self._samplers)
        """Whether it may use the global generators at any draw. torch's own samplers do at the first alone."""
        self._parts = self.holders("recorded", 0)
        self._order: Watch = self._watch([x for x in self._parts if not x.is_data], earlier._order if earlier else None)
        copied = [each for each in self._parts if each.is_data and loader.num_workers]
        self._copied: Watch = self._watch(copied, earlier._copied if earlier else None)
        """What each worker gets a copy of."""
        self._fetches = 0
        self._restored_workers: _WorkersIterator | None = None
        self._undo = ExitStack()
        self._undo.enter_context(data.loop.intercepted(loader, "_get_iterator", lambda stock: self._iterator()))

    @property
    def loader(self) -> Any:
        return self._loader()

    def holders(self, split: str, index: int) -> list[Holder]:
        found = holders_of_loader(self.loader, split, index, self._samplers)
        if (generator := self.loader.generator) is not None:
            found.append(Holder(f"generator {split} {index}", "generator", generator))
        # A sampler's `load_state_dict` is meant for skipping ahead in its next pass, which the replay has done already.
        return [each._replace(has_state_dict=False) for each in found]

    def _watch(self, own: list[Holder], earlier: Watch | None) -> Watch:
        fits, ids = self._data.watch, {id(each.value) for each in own}

        def others() -> dict[str, object]:
            holders = (each for each in (*fits.holders(), *self._parts) if id(each.value) not in ids)
            return {**fits.landmarks(), **{each.key: each.value for each in holders}}

        watch = earlier or Watch(fits.device)
        watch.holders, watch.landmarks, watch.patterns = own.copy, others, fits.patterns
        watch.look("training")
        return watch

    def close(self) -> None:
        self._undo.close()
        self._restored_workers = None

    def description(self) -> State:
        loader, subsets, dataset = self.loader, [], self.loader.dataset
        while isinstance(dataset, Subset):
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        return {
            "the number of samples": length_of(loader.dataset),
            "batch_size": loader.batch_size and int(loader.batch_size),
            "num_workers": int(loader.num_workers),
            "persistent_workers": bool(loader.persistent_workers),
            "the split's checksum": _checksum(subsets),
        }

    def state_dict(self, iterator: object) -> State:
        """`iterator` is the one whose pass a resume enters, if any."""
        workers = self.loader._iterator if iterator is None else iterator
        return {
            "loader": self.description(),
            # The fit's own watch meets a training loader only after its first pass has begun, and misses what that did.
            "order": changes_by(self._order, "training") if iterator is None else None,
            "pass": iterator.record.state_dict() if isinstance(iterator, _Iterator | _WorkersIterator) else None,
            "workers": workers.state_dict(is_in_pass=iterator is not None)
            if isinstance(workers, _WorkersIterator)
            else None,
        }

    def replay(self, saved: State) -> object:
        """The iterator of the pass that was under way, if one was."""
        if not saved["pass"]:
            if saved["workers"] and self._restored_workers is None:
                self._restored_workers = _WorkersIterator(self, saved)
            _put_back(self._order, saved["order"])
            return None
        iterator = self._iterator(saved)
        if isinstance(iterator, _WorkersIterator) and self.loader.persistent_workers:
            self._restored_workers = iterator
        if not iterator.record.agrees_with(saved["pass"]):
            raise ConfigError(
                f"the sampler of {self._name} does not draw the indices that it drew before the run was stopped. "
                "If it has been edited, put it back. One that reads what changes within an epoch can be resumed only "
                "between epochs: start a new run with checkpoint={'every_seconds': 0} and no every_steps."
            )
        return iterator

    def install_workers(self) -> None:
        if self._restored_workers is not None:
            self.loader._iterator, self._restored_workers = self._restored_workers, None

    def _iterator(self, saved: State | None = None) -> "_Iterator | _WorkersIterator":
        if not self.loader.num_workers:
            return _Iterator(self, saved and saved["pass"])
        self.loader.check_worker_number_rationality()
        return _WorkersIterator(self, saved)

    @contextmanager
    def moment(self, saved: State | None, *, with_data: bool = False) -> Iterator[State]:
        """Gives how things stand now. With `saved`, they are first put back as they stood at that moment."""
        watches = {"order": self._order} | ({"data": self._copied} if with_data else {})
        if saved is None:
            changed = {name: changes_by(watch, "training") for name, watch in watches.items()}
            yield {"epoch": self._data.loop.epoch, "rng": rng_state(_HOST, 0), **changed}
            return
        for name, watch in watches.items():
            _put_back(watch, saved[name])
        set_rng_state(saved["rng"], _HOST, 0)
        with self._data.loop.in_epoch(saved["epoch"]):
            yield saved

    def fetching(self) -> AbstractContextManager[object]:
        self._fetches += 1
        if self._fetches > _OBSERVED_FETCHES:
            return nullcontext()
        return self._data.around_fetches(self.loader.dataset, self.loader.collate_fn)


def _put_back(watch: Watch, changes: State) -> None:
    watch.look("training", at_values=True)  # Or `restore` would take what has changed for the work of a start hook.
    restore(watch, changes, Rules())


class _Pass:
    """One pass over a loader's sampler."""

    def __init__(self, recorder: _Recorder, start: State, saved: State | None) -> None:
        loader = recorder.loader
        self._recorder, self._start, self.saved = recorder, start, saved
        self._first_draw: State | None = None
        self.skipped: int = saved["batches"] if saved else 0
        self.batches = self.skipped
        """Those that have been handed out, here or before a resume."""
        self._draws = 0
        kept = _DRAWS_KEPT + loader.num_workers * (loader.prefetch_factor or 0)
        self._latest: deque[int] = deque(maxlen=kept)
        self._rngs: dict[int, State] = {}
        """The global generators before each later draw that used them. Of many, the first and the latest are kept."""
        self._most_rngs = 2 * kept

    def draw(self, indices: Iterator[Any]) -> Any:
        number, saved = self._draws, self.saved
        self._draws += 1
        if number == 0:  # In the first epoch, the start hooks have run since the pass began.
            with self._recorder.moment(saved and saved["first_draw"]) as self._first_draw:
                index = next(indices)
        elif self._recorder.draws_lazily:
            if saved and number in saved["rngs"]:
                set_rng_state(saved["rngs"][number], _HOST, 0)
            before, index = rng_state(_HOST, 0), next(indices)
            if before != rng_state(_HOST, 0):
                self._rngs[number] = before
            if len(self._rngs) > self._most_rngs:
                del self._rngs[list(self._rngs)[self._most_rngs // 2]]
        else:
            index = next(indices)
        self._latest.append(_checksum(index))
        return index

    def skip(self, indices: Iterator[Any]) -> None:
        """The batches that were handed out before a resume."""
        with suppress(StopIteration):  # The sampler has changed, which `agrees_with` tells.
            for _ in range(self.skipped):
                self.draw(indices)

    def agrees_with(self, saved: State) -> bool:
        return bool(list(self._latest) == saved["latest"])

    def state_dict(self) -> State:
        moments = {"start": self._start, "first_draw": self._first_draw, "rngs": dict(self._rngs)}
        return moments | {"batches": self.batches, "latest": list(self._latest)}


def _checksum(indices: object) -> int:
    return zlib.crc32(repr(glimpse([indices], depth=8)).encode())


class _Iterator(_SingleProcessDataLoaderIter):
    def __init__(self, recorder: _Recorder, saved: State | None) -> None:
        self._recorder = recorder
        with recorder.moment(saved and saved["start"]) as start:
            super().__init__(recorder.loader)
            self.record = _Pass(recorder, start, saved)
            self.record.skip(self._sampler_iter)
        self.record.saved = None

    def _next_index(self) -> Any:
        return self.record.draw(self._sampler_iter)

    def _next_data(self) -> Any:
        with self._recorder.fetching():
            batch = super()._next_data()  # type: ignore[no-untyped-call]
        self.record.batches += 1
        return batch


class _WorkersIterator(_MultiProcessingDataLoaderIter):
    """With persistent workers, it serves one pass after another."""

    record: _Pass

    def __init__(self, recorder: _Recorder, saved: State | None) -> None:
        loader, workers = recorder.loader, saved["workers"] if saved else {}
        self._recorder, self._saved = recorder, saved
        self._handed_out: dict[int, bytes] = {at: pickle.dumps(x) for at, x in workers.get("states", {}).items()}
        """Each worker's state after the latest of its batches that the loop has had."""
        self._arrived = dict(self._handed_out)
        """The same for those that were read ahead. Dropping such a batch does not undo its draws."""
        self._indices: dict[int, Any] = dict(workers.get("indices", {}))
        """Those of a batch that each worker has loaded."""
        worker = _Worker(loader, dict(self._arrived), dict(self._indices))
        with recorder.moment(workers.get("start"), with_data=True) as self._start:
            view = _LoaderView(loader, collate_fn=worker.collate, worker_init_fn=worker.start)
            super().__init__(view)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        saved, self._saved = self._saved, None
        self._is_idle = saved is not None and not saved["pass"]
        saved = saved and saved["pass"]
        with self._recorder.moment(saved and saved["start"]) as start:
            self.record = _Pass(self._recorder, start, saved)
            self._has_skipped = False
            super()._reset(loader, first_iter)
        self.record.saved, self._handed_out = None, dict(self._arrived)

    def _next_index(self) -> Any:
        if self._is_idle:  # Persistent workers that a resume has started, and whose next pass is yet to come.
            raise StopIteration
        if not self._has_skipped:
            self._has_skipped = True
            self.record.skip(self._sampler_iter)
            for _ in range(self.record.skipped % self._num_workers):
                next(self._worker_queue_idx_cycle)
        index = self.record.draw(self._sampler_iter)
        worker = (self.record.skipped + self._send_idx) % self._num_workers
        if worker not in self._indices:
            self._indices[worker] = _plain(index)
        return index

    def _get_data(self) -> Any:
        number, data = super()._get_data()  # type: ignore[no-untyped-call]
        if type(data) in (tuple, list):  # Pinning makes a list of it. Anything else is an error or a signal of torch's.
            _, worker, self._arrived[worker] = data
        return number, data

    def _process_data(self, data: Any, *more: Any) -> Any:
        batch, worker, self._handed_out[worker] = super()._process_data(data, *more)  # type: ignore[no-untyped-call]
        self.record.batches += 1
        return batch

    def state_dict(self, *, is_in_pass: bool) -> State:
        while not is_in_pass and self._tasks_outstanding:  # As `_next_data` keeps a batch that comes before its turn.
            number, data = self._get_data()
            self._tasks_outstanding -= 1
            self._task_info[number] += (data,)
        states = self._handed_out if is_in_pass else self._arrived
        indices = {worker: self._indices[worker] for worker in states}
        return {"start": self._start, "states": {at: pickle.loads(x) for at, x in states.items()}, "indices": indices}


class _LoaderView:
    """A loader with some attributes replaced, for torch's iterator to read its settings from."""

    def __init__(self, loader: object, **replaced: object) -> None:
        vars(self).update(replaced, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _plain(index: Any) -> Any:
    """In types that load with `weights_only=True`. None if there is no such form."""
    if type(index) in (list, tuple):
        items = [_plain(each) for each in index]
        return None if None in items else type(index)(items)
    if hasattr(index, "tolist") and not isinstance(index, np.flexible):
        return index.tolist()
    return index if type(index) in (int, float, str) else None


class _Worker:
    """Runs in each worker, around the loader's own `worker_init_fn` and `collate_fn`."""

    def __init__(self, loader: DataLoader[Any], states: Mapping[int, bytes], indices: Mapping[int, Any]) -> None:
        self._collate, self._start, self._is_batched = loader.collate_fn, loader.worker_init_fn, loader._auto_collation
        self._states, self._indices, self._trainer_pid = states, indices, os.getpid()
        self._generators: list[Any] = []
        self._batches = 0

    def start(self, worker: int) -> None:
        _outlive_stop_signals(self._trainer_pid)
        if self._start is not None:
            self._start(worker)
        if worker not in self._states:
            return
        info: Any = get_worker_info()
        if (index := self._indices[worker]) is not None:
            # A data set may make or seed its generators when it is first read, so one batch is loaded and dropped.
            _MapDatasetFetcher(info.dataset, self._is_batched, self._collate, False).fetch(index)
        shared, own = pickle.loads(self._states[worker])
        generators = own_generators(info.dataset, self._collate)
        if len(generators) != len(own):
            raise ConfigError(
                f"{type(info.dataset).__name__} had {len(own)} random generators of its own when the run was saved, "
                f"and has {len(generators)}. Make them in its constructor or worker_init_fn, and start a new run."
            )
        set_rng_state(shared, _HOST, 0)
        for generator, state in zip(generators, own, strict=True):
            set_plain_state(generator, state)

    def collate(self, samples: Any) -> tuple[Any, int, bytes]:
        batch = self._collate(samples)
        info: Any = get_worker_info()
        self._batches += 1
        if self._generators or self._batches.bit_count() == 1:  # Most data sets have none, and never will.
            self._generators = own_generators(info.dataset, self._collate)
        return batch, info.id, pickle.dumps((rng_state(_HOST, 0), list(map(plain_state, self._generators))))


def _outlive_stop_signals(trainer_pid: int) -> None:
    """A signal to the whole process group must leave time for a save. SIGTERM is also how torch ends a worker."""

    def end_when_the_trainer_asks() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer_pid:
            pass
        os._exit(0)

    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=end_when_the_trainer_asks, daemon=True).start()
