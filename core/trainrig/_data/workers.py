"""Loader workers that outlive a signal to the whole process group, and not the run."""

import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from trainrig._data.randomness import derive

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass(frozen=True)
class WorkerSettings:
    count: int
    persistent: bool
    pin_memory: bool

    def loader_arguments(self, original: DataLoader[Any], seed: int) -> dict[str, Any]:
        """For a loader whose data set returns whole batches."""
        arguments = {
            "batch_size": None,
            "collate_fn": _unchanged,
            "pin_memory": self.pin_memory,
            "generator": torch.Generator().manual_seed(derive(seed, "workers")),
        }
        if not self.count:
            return arguments
        return arguments | {
            "num_workers": self.count,
            "persistent_workers": self.persistent,
            "worker_init_fn": _WorkerStart(original.worker_init_fn),
            "prefetch_factor": original.prefetch_factor,
            "timeout": original.timeout,
            "multiprocessing_context": original.multiprocessing_context,
        }


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Start iterating. New workers inherit blocked signals, which covers the time until they ignore them."""
    if not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def stop(iterator: Any) -> None:
    """End an iterator's workers. torch falls back on SIGTERM for a busy one, which ours ignore."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()
            worker.join()


@dataclass(frozen=True)
class _WorkerStart:
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's code expects its own there.
        if self.users_own is not None:
            self.users_own(worker)


def _unchanged(batch: Any) -> Any:
    return batch
