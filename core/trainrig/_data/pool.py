"""A loader's running workers, and what happens when the machine takes them away."""

import errno
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any
from weakref import WeakSet

from torch._C import _remove_worker_pids, _set_worker_pids
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainrig._base.errors import MORE_SHARED_MEMORY, SHORTAGES, RunFailed, Trouble, trouble_in
from trainrig._base.terminal import notice
from trainrig._data import workers

_SECONDS_TO_DIE = 0.5
"""A worker's connections break a moment before its exit status can be read."""


class WorkersLost(RunFailed):
    """A worker has died, or has run out of something that the machine provides."""


class WorkerWatch:
    """Tells a stage that it has lost workers, so that it can save and stop at its next boundary."""

    def __init__(self) -> None:
        self.pools: WeakSet[Pool] = WeakSet()
        self.has_unsaved_steps: Callable[[], bool] = lambda: False
        self.save_if_at_boundary: Callable[[], None] = lambda: None
        """For a training batch that cannot be had at all."""
        self._loss: str | None = None

    def loss(self) -> str | None:
        if self._loss is None and self.pools:
            self._loss = next(filter(None, (pool.death() for pool in self.pools)), None)
        return self._loss

    def wants_replacement(self, loss: WorkersLost) -> bool:
        """Whether new workers should give the batches that are missing up to that boundary."""
        self._loss = self._loss or str(loss)
        if is_wanted := self.has_unsaved_steps():
            notice("A loader has lost its workers. New ones read on until the run can save.")
        return is_wanted


class Pool:
    """Iterates a loader that has workers, and raises `WorkersLost` only while it is asked for a batch.

    torch raises from a signal handler, in the middle of whatever runs when a worker dies. That would ruin a step.
    So its handler knows of these workers only while we wait for them.
    """

    def __init__(self, loader: DataLoader[Any], watch: WorkerWatch) -> None:
        self._owner = os.getpid()
        self._iterator: Any = loader._iterator if loader.persistent_workers else None
        with self._losses_raised():
            try:
                self._iterator = workers.start(loader)
            except Exception as error:
                self._iterator = self._iterator or _half_built(error)
                raise
        watch.pools.add(self)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._losses_raised():
            if self._processes and not self._iterator._shutdown:
                _set_worker_pids(id(self._iterator), tuple(each.pid for each in self._processes))
                self._iterator._worker_pids_set = True
            if death := self.death():
                raise WorkersLost(death)
            return next(self._iterator)

    def death(self) -> str | None:
        if not self._processes or self._iterator._shutdown:
            return None
        return next((_explained_exit(status) for each in self._processes if (status := each.exitcode)), None)

    def stop(self) -> None:
        """torch falls back on SIGTERM for a busy worker, which ours ignore."""
        if self._iterator is None or os.getpid() != self._owner:  # A fork may collect our garbage.
            return
        if not self.death():
            self._iterator._shutdown_workers()
        self._abandon()

    @property
    def _processes(self) -> list[Any]:
        return getattr(self._iterator, "_workers", [])

    def _abandon(self) -> None:
        """torch's own way out would wait on queues whose locks a dead worker may hold."""
        iterator, processes, self._iterator = self._iterator, self._processes, None
        if iterator is None:
            return
        iterator._shutdown = True
        if pinning_done := getattr(iterator, "_pin_memory_thread_done_event", None):
            pinning_done.set()
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        for queue in getattr(iterator, "_index_queues", ()):
            queue.close()
        # An error's traceback may keep the iterator, and these hold its descriptors.
        vars(iterator).update(_workers=[], _index_queues=[])

    @contextmanager
    def _losses_raised(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                self._hide_from_handler()
        except StopIteration:
            raise
        except Exception as error:
            self._hide_from_handler()  # The handler may have raised within the first call.
            if (loss := self._loss_behind(error)) is None:
                raise
            self._abandon()
            raise WorkersLost(loss) from error

    def _hide_from_handler(self) -> None:
        if getattr(self._iterator, "_worker_pids_set", False):
            self._iterator._worker_pids_set = False
            _remove_worker_pids(id(self._iterator))

    def _loss_behind(self, error: Exception) -> str | None:
        text, trouble = str(error), trouble_in(error)
        is_from_worker = text.lstrip("'\"").startswith("Caught ")  # torch's heading for what a worker has raised.
        if not is_from_worker and not trouble and self._processes and not self.death():
            with suppress(OSError):
                living = {each.sentinel: each for each in self._processes if each.is_alive()}
                for sentinel in wait(list(living), _SECONDS_TO_DIE):
                    living[sentinel].join()
        if not is_from_worker and (death := self.death()):
            return death
        if trouble and trouble.errno == errno.ENOSPC and (not trouble.place or "</torch_" in text):
            return _explained_exit(workers.SHORTAGE_STATUS + errno.ENOSPC)
        if trouble and trouble.errno in SHORTAGES:
            return f"the loader's workers cannot go on: {trouble}"
        if "DataLoader worker (pid" in text:
            return "a loader worker has exited in the middle of its work. To see why, set data.num_workers: 0."
        return None


def _half_built(error: Exception) -> Any:
    """The iterator whose constructor has raised. Some of its workers may be running."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((each for each in owners if isinstance(each, _BaseDataLoaderIter)), None)


def _explained_exit(status: int) -> str:
    if (number := status - workers.SHORTAGE_STATUS) == errno.ENOSPC:
        return f"the loader's workers have filled /dev/shm, the shared memory for batches. {MORE_SHARED_MEMORY}"
    if number in SHORTAGES:
        return f"the loader's workers cannot go on: {Trouble(number, os.strerror(number), None)}"
    how = f"exited with status {status}" if status > 0 else f"was killed by {signal.Signals(-status).name}"
    if how.endswith("SIGKILL"):
        return f"a loader worker {how}, most likely for lack of memory. {SHORTAGES[errno.ENOMEM]}"
    if how.endswith("SIGBUS"):
        return f"a loader worker {how}, most likely because /dev/shm, the shared memory, is full. {MORE_SHARED_MEMORY}"
    return f"a loader worker {how}. To see where, set data.num_workers: 0 and the variable PYTHONFAULTHANDLER=1."
