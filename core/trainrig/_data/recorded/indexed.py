"""Resumes a plain DataLoader over a data set with indices, and loads none of the batches that are done.

Each pass notes how the generators and the samplers stood when it began. A resume puts them back, draws the indices that
are done, and hands each worker the state that it had after its latest batch.
"""

import inspect
import pickle
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import IOBase
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._data.held import checksum_of_glimpse, hidden_generators, is_live_iterator, shared_generators
from trainrig._data.holders import holders_of_loader
from trainrig._data.recorded.draws import GeneratorLog, packed, unpacked
from trainrig._data.recorded.recorder import ONLY_BETWEEN_EPOCHS, FitContext, Recorder, State, put_back
from trainrig._data.recorded.workers import Worker
from trainrig._state.generators import parts_of
from trainrig._state.saving import changes_by
from trainrig._state.watch import Holder, Watch

_OBSERVED_FETCHES = 2
_DRAWS_KEPT = 16
"""Of a pass, this many of the latest draws are checked in a replay. The read-ahead comes on top."""


def is_indexed(loader: object) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    for name in ("__iter__", "_get_iterator"):
        if inspect.unwrap(getattr(type(loader), name)) is not inspect.unwrap(getattr(DataLoader, name)):
            return False
    if isinstance(loader.dataset, IterableDataset | MapDataPipe):
        return False
    # An iterator that outlives a pass finds its place only if all the passes are made again.
    held = parts_of(loader.sampler, loader.batch_sampler)
    return not any(is_live_iterator(each) and not isinstance(each, IOBase) for each in held)


class IndexedLoader(Recorder):
    """Only the loader's iterators are ours, those that hooks ask for too."""

    def __init__(self, fit: FitContext, loader: DataLoader[Any], name: str, earlier: Recorder | None) -> None:
        """`earlier` stood behind the loader that this one replaces, which may have had the same parts."""
        earlier = earlier if isinstance(earlier, IndexedLoader) else None
        self.fit, self._name = fit, name
        self._loader = weakref.ref(loader)
        """Persistent workers end when their loader is dropped, which a cycle through their iterator would put off."""
        samplers = [each for each in (loader.batch_sampler, loader.sampler) if each is not None]
        inner = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._samplers = samplers + ([] if inner is loader.sampler else [inner]) + fit.loop.wrapped_samplers(inner)
        self.draws_lazily = any(not type(each).__module__.startswith("torch.") for each in self._samplers)
        """Whether it may use the global generators at any draw. torch's own samplers do at the first alone."""
        self.global_generators = hidden_generators(loader.dataset, loader.collate_fn)
        """Those that the data set's code names, as a script's own `rng`."""
        of_users = self._samplers if self.draws_lazily else []
        self._of_samplers = hidden_generators(*of_users, skips=lambda part: part is loader.dataset)
        parts = self.holders("recorded", 0)
        order, copied = [x for x in parts if not x.is_data], [x for x in parts if x.is_data and loader.num_workers]
        self._order: Watch = fit.watching(order, earlier._order if earlier else None, parts)
        self._copied: Watch = fit.watching(copied, earlier._copied if earlier else None, parts)
        """What each worker gets a copy of."""
        self.unobserved_fetches = _OBSERVED_FETCHES
        self._restored_workers: _WorkersIterator | None = None
        self._undo = ExitStack()
        self._undo.enter_context(fit.loop.intercepted(loader, "_get_iterator", lambda stock: self._iterator()))

    @property
    @override
    def loader(self) -> Any:
        return self._loader()

    @override
    def iterate(self) -> Iterator[Any]:
        return iter(self.loader)  # type: ignore[no-any-return]

    @override
    def holders(self, split: str, index: int) -> list[Holder]:
        """A hook may change a sampler after its pass has begun, so the fit saves samplers as well."""
        found = holders_of_loader(self.loader, split, index, self._samplers)
        if (generator := self.loader.generator) is not None:
            found.append(Holder(f"generator {split} {index}", "generator", generator))
        for at, each in enumerate([*self._of_samplers, *self.global_generators]):
            found.append(Holder(f"generator {split} {index} {at}", "generator", each, at >= len(self._of_samplers)))
        # A sampler's `load_state_dict` is meant for skipping ahead in its next pass, which the replay has done already.
        return [each._replace(has_state_dict=False) for each in found]

    def generators(self) -> dict[str, Any]:
        """Those that a sampler may share with other code."""
        return shared_generators() | {str(at): each for at, each in enumerate(self._of_samplers)}

    @override
    def close(self) -> None:
        self._undo.close()
        self._restored_workers = None

    @override
    def state_dict(self, iterator: object) -> State:
        workers = self.loader._iterator if iterator is None else iterator
        return {
            # The fit's own watch meets a training loader only after its first pass has begun, and misses what that did.
            "order": changes_by(self._order, "training") if iterator is None else None,
            "pass": iterator.record.state_dict() if isinstance(iterator, _Iterator | _WorkersIterator) else None,
            "workers": workers.state_dict(is_in_pass=iterator is not None)
            if isinstance(workers, _WorkersIterator)
            else None,
        }

    @override
    def replay(self, saved: State) -> object:
        """The iterator of the pass that was under way, if one was."""
        if not saved["pass"]:
            if saved["workers"] and self._restored_workers is None:
                self._restored_workers = _WorkersIterator(self, saved)
            put_back(self._order, saved["order"])
            return None
        iterator = self._iterator(saved)
        if isinstance(iterator, _WorkersIterator) and self.loader.persistent_workers:
            self._restored_workers = iterator
        if not iterator.record.agrees_with(saved["pass"]):
            raise ConfigError(
                f"the sampler of {self._name} does not draw the indices that it drew before the run was stopped. "
                "If it has been edited, put it back. One that reads what changes within an epoch cannot be resumed "
                f"there: {ONLY_BETWEEN_EPOCHS}."
            )
        return iterator

    @override
    def end_resume(self) -> None:
        """Not sooner, since a hook that reads the loader would move its persistent workers."""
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
            yield {"epoch": self.fit.loop.epoch} | {name: changes_by(x, "training") for name, x in watches.items()}
            return
        for name, watch in watches.items():
            put_back(watch, saved[name])
        with self.fit.loop.in_epoch(saved["epoch"]):
            yield saved


class _Pass:
    """One pass over a loader's sampler."""

    def __init__(self, recorder: IndexedLoader, start: State, saved: State | None) -> None:
        loader = recorder.loader
        self._recorder, self._start, self.saved = recorder, start, saved
        self._first_draw: State | None = None
        self.skipped: int = saved["batches"] if saved else 0
        self.batches = self.skipped
        """Those that have been handed out, here or before a resume."""
        self._has_ended = False
        kept = _DRAWS_KEPT + loader.num_workers * (loader.prefetch_factor or 0)
        self._latest: deque[Any] = deque(maxlen=kept)
        self.draws = GeneratorLog(recorder.generators(), saved["draws"] if saved else None, kept)

    def draw(self, indices: Iterator[Any]) -> Any:
        is_lazy = self._recorder.draws_lazily
        try:
            if self._first_draw is None:  # In the first epoch, the start hooks have run since the pass began.
                with self._recorder.moment(self.saved and self.saved["first_draw"]) as self._first_draw:
                    index = self.draws.during(partial(next, indices))
            else:
                index = self.draws.during(partial(next, indices)) if is_lazy else next(indices)
        except StopIteration:
            self._has_ended = True
            raise
        # The user's sampler may fill the same list again.
        self._latest.append(index.copy() if is_lazy and type(index) is list else index)
        return index

    def skip(self, indices: Iterator[Any], *, to_the_end: bool = False) -> None:
        """The batches that were handed out before a resume. Beside a longer loader, this one may have ended."""
        with suppress(StopIteration):  # If the sampler has changed, `agrees_with` tells.
            for _ in range(self.skipped + bool(to_the_end and self.saved and self.saved["has_ended"])):
                self.draw(indices)

    def agrees_with(self, saved: State) -> bool:
        return bool(checksum_of_glimpse(*self._latest) == saved["latest"])

    def state_dict(self) -> State:
        moments = {"start": self._start, "first_draw": self._first_draw, "draws": self.draws.state_dict()}
        latest = checksum_of_glimpse(*self._latest)
        return moments | {"batches": self.batches, "has_ended": self._has_ended, "latest": latest}


def _next_batch(iterator: Any) -> Any:
    """torch names each fetch for its profiler, which takes as long as loading a small batch."""
    if torch._C._autograd._profiler_enabled():
        return _SingleProcessDataLoaderIter.__next__(iterator)
    batch = iterator._next_data()
    iterator._num_yielded += 1
    return batch


class _Iterator(_SingleProcessDataLoaderIter):
    __next__ = _next_batch

    def __init__(self, recorder: IndexedLoader, saved: State | None) -> None:
        self._recorder = recorder
        with recorder.moment(saved and saved["start"]) as start:
            self.record = _Pass(recorder, start, saved)
            self.record.draws.during(partial(super().__init__, recorder.loader))
            self.record.skip(self._sampler_iter, to_the_end=True)
        self.record.saved = None

    def _next_index(self) -> Any:
        return self.record.draw(self._sampler_iter)

    def _next_data(self) -> Any:
        recorder, fetch = self._recorder, super()._next_data
        if recorder.unobserved_fetches:
            recorder.unobserved_fetches -= 1
            with recorder.fit.around_fetches(self._dataset, self._collate_fn):
                batch = fetch()  # type: ignore[no-untyped-call]
        else:
            batch = fetch()  # type: ignore[no-untyped-call]
        self.record.batches += 1
        return batch


class _WorkersIterator(_MultiProcessingDataLoaderIter):
    """With persistent workers, it serves one pass after another."""

    __next__ = _next_batch
    record: _Pass

    def __init__(self, recorder: IndexedLoader, saved: State | None) -> None:
        loader, workers = recorder.loader, saved["workers"] if saved else {}
        self._recorder, self._saved = recorder, saved
        self._handed_out: dict[int, dict[str, Any]] = pickle.loads(unpacked(workers["states"])) if workers else {}
        """Each worker's state after the latest of its batches that the loop has had."""
        self._arrived = dict(self._handed_out)
        """The same for those that were read ahead. Dropping such a batch does not undo its draws."""
        self._sent: dict[int, Any] = {}
        worker = Worker(loader, dict(self._arrived), recorder.global_generators)
        self._seeding = GeneratorLog(recorder.generators(), workers.get("seeding"))
        with recorder.moment(workers.get("start"), with_data=True) as self._start:
            view = _LoaderView(loader, collate_fn=worker.collate, worker_init_fn=worker.start)
            self._seeding.during(partial(super().__init__, view))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        saved, self._saved = self._saved, None
        self._is_idle = saved is not None and not saved["pass"]
        saved = saved and saved["pass"]
        with self._recorder.moment(saved and saved["start"]) as start:
            self.record = _Pass(self._recorder, start, saved)
            self._has_skipped = False
            self.record.draws.during(partial(super()._reset, loader, first_iter))
        self.record.saved, self._handed_out = None, dict(self._arrived)

    def _next_index(self) -> Any:
        if self._is_idle:  # Persistent workers that a resume has started, and whose next pass is yet to come.
            raise StopIteration
        if not self._has_skipped:
            self._has_skipped = True
            self.record.skip(self._sampler_iter)
            for _ in range(self.record.skipped % self._num_workers):
                next(self._worker_queue_idx_cycle)
        self._sent[self._send_idx] = index = self.record.draw(self._sampler_iter)
        return index

    def _get_data(self) -> Any:
        number, data = super()._get_data()  # type: ignore[no-untyped-call]
        if type(data) not in (tuple, list):  # Pinning makes a list of it. Anything else is an error or torch's signal.
            return number, data
        batch, worker, changes = data
        state = self._arrived.get(worker, {}) | (pickle.loads(changes) if changes else {})
        state["index"], self._arrived[worker] = self._sent.pop(number, None), state
        return number, (batch, worker, state)

    def _process_data(self, data: Any, *more: Any) -> Any:
        batch, worker, self._handed_out[worker] = super()._process_data(data, *more)  # type: ignore[no-untyped-call]
        self.record.batches += 1
        return batch

    def state_dict(self, *, is_in_pass: bool) -> State:
        while not is_in_pass and self._tasks_outstanding:  # As `_next_data` keeps a batch that comes before its turn.
            number, data = self._get_data()
            self._tasks_outstanding -= 1
            self._task_info[number] += (data,)
        states = packed(pickle.dumps(self._handed_out if is_in_pass else self._arrived))
        return {"start": self._start, "seeding": self._seeding.state_dict(), "states": states}


class _LoaderView:
    """A loader with some attributes replaced, for torch's iterator to read its settings from."""

    def __init__(self, loader: object, **replaced: object) -> None:
        vars(self).update(replaced, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
