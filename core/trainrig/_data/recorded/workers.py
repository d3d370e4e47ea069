"""What runs in a loader's workers."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from trainrig._base.errors import ConfigError
from trainrig._data.held import hidden_generators, shared_generators
from trainrig._data.recorded.draws import Mark, mark_of, set_state_of, state_of
from trainrig._processes.signals import STOP_SIGNALS
from trainrig._state.generators import own_generators, parts_of
from trainrig._state.walk import Kind, kind_of, own_dict

_MOST_OBJECTS_FOLLOWED = 16


def start_worker(trainer_pid: int, users: Callable[[int], None] | None, worker: int) -> None:
    _outlive_stop_signals(trainer_pid)
    if users is not None:
        users(worker)


class Worker:
    """Wraps the loader's own `worker_init_fn` and `collate_fn`, and sends what has changed in it with each batch."""

    _counters: "_Counters"

    def __init__(self, loader: DataLoader[Any], states: Mapping[int, Any], generators: Sequence[Any]) -> None:
        """`generators` are those that the data set's code names."""
        self._collate, self._start, self._is_batched = loader.collate_fn, loader.worker_init_fn, loader._auto_collation
        self._states, self._trainer_pid = states, os.getpid()
        self._named, self._is_fork = generators, True
        self._own: list[Any] = []
        self._marks: dict[str, Mark] = {}
        self._batches = 0

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is no fork imports the data set's code again, which then names other generators."""
        return vars(self) | {"_named": (), "_is_fork": False}

    def start(self, worker: int) -> None:
        start_worker(self._trainer_pid, self._start, worker)
        info: Any = get_worker_info()
        if not self._is_fork:
            self._named = hidden_generators(info.dataset, self._collate)
        if (state := self._states.get(worker)) is None:
            return
        # A data set may make its generators when it is first read, or keep a file open, so one batch is loaded again.
        _MapDatasetFetcher(info.dataset, self._is_batched, self._collate, False).fetch(state["index"])
        self._own = own_generators(info.dataset, self._collate)
        if len(self._own) < state["own"]:
            raise ConfigError(
                f"{type(info.dataset).__name__} had {state['own']} random generators of its own when the run was "
                f"saved, and has {len(self._own)}. Make them in its constructor or worker_init_fn, and start a new run."
            )
        for name, generator in self._generators().items():
            if name in state:
                set_state_of(generator, state[name])
        self._counters, self._batches = _Counters(info.dataset, self._collate), 1
        self._counters.restore(state.get("counters", {}))

    def _generators(self) -> dict[str, Any]:
        named = {f"named {at}": each for at, each in enumerate(self._named)}
        return shared_generators() | named | {f"own {at}": each for at, each in enumerate(self._own)}

    def collate(self, samples: Any) -> tuple[Any, int, bytes | None]:
        batch = self._collate(samples)
        info: Any = get_worker_info()
        changes: dict[str, Any] = {}
        self._batches += 1
        if self._own or self._batches.bit_count() == 1:  # Most data sets have none, and never will.
            self._own = own_generators(info.dataset, self._collate)
            changes["own"] = len(self._own)
        for name, generator in self._generators().items():
            if (mark := mark_of(generator)) != self._marks.get(name):
                self._marks[name], changes[name] = mark, state_of(generator, mark)
        if self._batches == 1:
            self._counters = _Counters(info.dataset, self._collate)
        elif (counters := self._counters.changes()) is not None:
            changes["counters"] = counters
        return batch, info.id, pickle.dumps(changes) if changes else None


class _Counters:
    """The numbers in a worker's copy of the data set that have changed since its first batch.

    Those of an object in which anything else has changed are left out, since they may describe a cache or an open file.
    """

    def __init__(self, *holders: object) -> None:
        objects = (each for each in parts_of(*holders) if kind_of(type(each)) is Kind.OBJECT)
        self._attributes = dict(enumerate(map(own_dict, islice(objects, _MOST_OBJECTS_FOLLOWED))))
        self._seen = {at: _outline(each) for at, each in self._attributes.items()}
        self._changed: dict[int, dict[str, Any]] = {}

    def changes(self) -> dict[int, dict[str, Any]] | None:
        """All of them, if any has changed since the last call."""
        has_changed = False
        for at, before in list(self._seen.items()):
            if (now := _outline(self._attributes[at])) != before:
                has_changed, self._seen[at] = True, now
                changed = {key: each for key, each in now.items() if before.get(key) != each}
                self._changed[at] = self._changed.get(at, {}) | changed
                if tuple in map(type, changed.values()):
                    del self._changed[at], self._seen[at]
        return self._changed if has_changed else None

    def restore(self, changed: dict[int, dict[str, Any]]) -> None:
        for at in changed.keys() & self._attributes.keys():
            self._attributes[at].update(changed[at])
            self._seen[at], self._changed[at] = _outline(self._attributes[at]), changed[at]


def _outline(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: each if type(each) in (int, float) else (id(each), isinstance(each, list | dict | set) and len(each))
        for key, each in attributes.items()
    }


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
