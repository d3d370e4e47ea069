"""One pass of a stream through a loader's workers."""

import time
from collections.abc import Iterator
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from trainrig._data.held import glimpse
from trainrig._data.pool import Pool, WorkersLost, WorkerWatch
from trainrig._folder import heartbeat
from trainrig._state.digest import digest

_SECONDS_TO_CATCH_UP = 60


class StreamWorkers:
    """If the workers are lost, new ones read the pass again up to here, so that the run gets to its next boundary."""

    def __init__(self, loader: StatefulDataLoader, watch: WorkerWatch, state: Any, *, may_repeat: bool) -> None:
        """`state` is what the loader has loaded for this pass, if anything."""
        self._loader, self._watch, self._state, self._may_repeat = loader, watch, state, may_repeat
        self._seeds = loader.generator.get_state()
        self._given, self._last = 0, glimpse(None)
        self._pool = Pool(loader, watch)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._pool)
        except WorkersLost as loss:
            if not self._watch.wants_replacement(loss) or not self._may_repeat:
                raise
            item = self._from_new_workers(loss)
        self._given, self._last = self._given + 1, glimpse(item)
        return item

    def stop(self) -> None:
        self._pool.stop()

    def _from_new_workers(self, loss: WorkersLost) -> Any:
        loader, lost, self._may_repeat = self._loader, self._loader._iterator, False
        deadline, item = time.monotonic() + _SECONDS_TO_CATCH_UP, None
        loader._iterator = None
        loader.generator.set_state(self._seeds)
        try:
            if self._state is not None:
                loader.load_state_dict(self._state)
            self._pool = Pool(loader, self._watch)
            for _ in range(self._given):
                if (item := next(self._pool, None)) is None or time.monotonic() > deadline:
                    raise loss
                heartbeat.beat()
            if digest(glimpse(item)) != digest(self._last):
                raise loss
            return next(self._pool)
        except WorkersLost:
            self._pool.stop()
            loader._iterator = lost  # It has the state after the last batch that was given.
            raise
