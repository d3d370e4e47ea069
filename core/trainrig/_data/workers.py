"""Loader workers that outlive a signal to the whole process group, and not the run."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.queues import Queue
from typing import Any, ClassVar

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

from trainrig._base.errors import SHORTAGES, trouble_in
from trainrig._base.terminal import forgive_output_errors, say
from trainrig._folder.seeds import published
from trainrig._processes import loader_workers
from trainrig._processes.children import end_with_parent
from trainrig._processes.signals import STOP_SIGNALS

SHORTAGE_STATUS = 100
"""A worker that cannot hand a batch over exits with this plus the system's error number."""

_PRELOADED = "trainrig._data.forkserver"


@dataclass(frozen=True)
class WorkerPolicy:
    """What the engine adds to a loader's own settings."""

    keeps_workers: bool
    """Workers persist from epoch to epoch, whatever the loader says."""
    can_pin: bool
    is_among_first: bool = True
    """Of an evaluation's many sets, only the first few keep idle workers between their passes."""

    def pins(self, loader: DataLoader[Any]) -> bool:
        return loader.pin_memory and self.can_pin

    def loader_arguments(self, loader: DataLoader[Any], seeds: torch.Generator) -> dict[str, Any]:
        """For a loader that works as the given one does, over a data set that returns whole batches."""
        arguments = {
            "batch_size": None,
            "collate_fn": _unchanged,
            "generator": seeds,
        }
        if not loader.num_workers:
            return arguments
        return arguments | {
            "num_workers": loader.num_workers,
            "pin_memory": self.pins(loader),
            "persistent_workers": loader.persistent_workers or self.keeps_workers,
            "worker_init_fn": _WorkerStart(loader.worker_init_fn),
            "prefetch_factor": loader.prefetch_factor,
            "timeout": loader.timeout,
            "multiprocessing_context": loader.multiprocessing_context,
        }


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Start iterating. New workers inherit blocked signals, which covers the time until they ignore them."""
    if not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    _preload_in_fork_server()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        iterator = iter(loader)
        loader_workers.started.update(getattr(iterator, "_workers", ()))
        return iterator
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _preload_in_fork_server() -> None:
    from multiprocessing import forkserver

    wanted: list[str] = vars(forkserver._forkserver)["_preload_modules"]
    if _PRELOADED not in wanted:
        forkserver.set_forkserver_preload([_PRELOADED, *wanted])


def unblock_signals_unless_worker() -> None:
    """A fork server that a loader has started keeps them blocked. The user's own processes come from it too."""
    if not _WorkerStart.has_arrived:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def descriptors_are_short() -> bool:
    """Whether this process has used half of those that it may have."""
    if sys.platform == "win32":
        return False
    import resource

    return 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * psutil.Process().num_fds()


@dataclass(frozen=True)
class _WorkerStart:
    users_own: Callable[[int], None] | None
    seed_variables: dict[str, str] = field(default_factory=published)
    """A fork server still has the environment of the run that started it."""
    has_arrived: ClassVar[bool] = False
    """Whether one has been sent to this process, which makes it a loader's worker."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _WorkerStart.has_arrived = True

    def __call__(self, worker: int) -> None:
        os.environ.update(self.seed_variables)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            loader_workers.answer_stack_requests()
        end_with_parent()  # torch looks only between batches, and a worker may be stuck in one.
        forgive_output_errors()  # A worker that was spawned has streams of its own.
        # Two threads of multiprocessing's hand a batch over. They only print an error, and the run would wait for ever.
        sys.excepthook = lambda kind, error, trace: _exit_if_fatal(error, has_lost_batch=False)
        Queue._on_queue_feeder_error = staticmethod(  # type: ignore[attr-defined]
            lambda error, item: _exit_if_fatal(error, has_lost_batch=type(item) is tuple and len(item) == 2)
        )
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's code expects its own there.
        if self.users_own is not None:
            self.users_own(worker)


def _exit_if_fatal(error: BaseException, *, has_lost_batch: bool) -> None:
    if (trouble := trouble_in(error)) and trouble.errno in SHORTAGES:
        os._exit(SHORTAGE_STATUS + trouble.errno)
    say("".join(traceback.format_exception(error)).rstrip(), stderr=True)
    if has_lost_batch:
        os._exit(1)


def _unchanged(batch: Any) -> Any:
    return batch
