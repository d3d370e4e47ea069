"""The workers of one map-style loader, from pass to pass."""

from collections.abc import Iterator
from itertools import tee
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainrig._data.fetch import Fetch, Task
from trainrig._data.held import Checksum, checksum
from trainrig._data.pool import Pool, WorkersLost, WorkerWatch
from trainrig._data.workers import WorkerPolicy, descriptors_are_short


class IndexedWorkers:
    def __init__(self, policy: WorkerPolicy, watch: WorkerWatch, seed: int, *, training: bool) -> None:
        self._policy, self._watch, self._training = policy, watch, training
        self._seeds = torch.Generator().manual_seed(seed)
        self._seeds_at_start = self._seeds.get_state()
        self._tasks = _Tasks()
        self._loader: DataLoader[Any] | None = None
        self._pool: Pool | None = None
        self._contents: Checksum | None = None

    def are_current(self, user_loader: DataLoader[Any], fetch: Fetch) -> bool:
        """Whether the last pass's workers, which hold a copy of the data, still stand for the user's loader."""
        loader = self._loader
        is_kept = loader is not None and loader.persistent_workers and loader.num_workers == user_loader.num_workers
        if (
            user_loader.num_workers
            and (self._policy.keeps_workers or user_loader.persistent_workers)
            and not fetch.tensors
        ):
            # Where a change might go unseen, they stay only if the user has asked.
            before, self._contents = self._contents, checksum(user_loader.dataset, user_loader.collate_fn)
            is_kept &= before == self._contents and (self._contents.is_complete or user_loader.persistent_workers)
        return is_kept

    def close(self) -> None:
        self._stop()
        self._loader = None

    def load(self, user_loader: DataLoader[Any], fetch: Fetch, tasks: Iterator[Task]) -> Iterator[Any]:
        has_all_tasks = False

        def to_the_end() -> Iterator[Task]:
            nonlocal has_all_tasks
            yield from tasks
            has_all_tasks = True

        self._tasks.waiting, unanswered = tee(to_the_end())
        pool = None
        try:
            try:
                for batch in (pool := self._start(user_loader, fetch)):
                    next(unanswered)
                    yield batch
            except WorkersLost as loss:
                self.close()
                if not self._watch.wants_replacement(loss):
                    raise
                yield from (pool := self._start_replacement(user_loader, fetch, unanswered))
                if not has_all_tasks:  # torch raised its error in the middle of the sampler, which ended that.
                    raise
        finally:  # Lightning drops this generator when it goes on to the next set.
            if pool is self._pool and not self._training and not self._may_idle(user_loader):
                self._stop()

    def _start(self, user_loader: DataLoader[Any], fetch: Fetch) -> Pool:
        if self._loader is None:
            self._seeds_at_start = self._seeds.get_state()
        elif self._pool is None:  # These workers stand for earlier ones, and get the same seeds.
            self._seeds.set_state(self._seeds_at_start)
        if self._pool is None:
            self._loader = DataLoader(
                fetch, sampler=self._tasks, **self._policy.loader_arguments(user_loader, self._seeds)
            )
        assert self._loader is not None
        self._pool = Pool(self._loader, self._watch)
        return self._pool

    def _start_replacement(self, user_loader: DataLoader[Any], fetch: Fetch, tasks: Iterator[Task]) -> Pool:
        """One worker that reads one batch ahead, since the machine is short of something."""
        seeds = torch.Generator().set_state(self._seeds_at_start)
        arguments = self._policy.loader_arguments(user_loader, seeds)
        arguments.update(num_workers=1, prefetch_factor=1)
        self._tasks.waiting = tasks
        self._pool = Pool(DataLoader(fetch, sampler=self._tasks, **arguments), self._watch)
        return self._pool

    def _may_idle(self, user_loader: DataLoader[Any]) -> bool:
        """Evaluation reads one set at a time, so the workers of many sets would only wait."""
        if self._loader is None or not self._loader.persistent_workers:
            return False
        return self._policy.is_among_first or (user_loader.persistent_workers and not descriptors_are_short())

    def _stop(self) -> None:
        if self._pool is not None:
            self._pool.stop()
        if self._loader is not None:
            self._loader._iterator = None
        self._pool = None


class _Tasks:
    def __init__(self) -> None:
        self.waiting: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.waiting
