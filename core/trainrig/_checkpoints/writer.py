"""Hands checkpoints to the store, while training goes on."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainrig._base.errors import RunFailed, listed
from trainrig._checkpoints.snapshot import Snapshots
from trainrig._checkpoints.store import CheckpointStore, Destination

_LONGEST_REST = 1.0
_RESTS_PER_WRITE = 50


class SaveRequest(NamedTuple):
    """Where to write a checkpoint, how to check it first, and what to call once it is on disk."""

    to: Destination
    check: Callable[[dict[str, Any]], None]
    """Raises if the weights must not be saved."""
    begin: Callable[[], Callable[[], None]]
    """Runs on the training thread just before the write. What it returns runs once the files are in place."""


class Writer:
    """Writes one checkpoint at a time.

    Where epochs are so short that saving would take a noticeable share of them, an epoch's checkpoint is held in
    memory while the writer rests. The next one then takes its place, and only that is written.
    """

    def __init__(self, store: CheckpointStore, folder: Path, background: bool, *, is_short_of_memory: bool) -> None:
        """With `is_short_of_memory`, the copy is freed once it is written, and the next takes longer to make."""
        self._keeps_buffers = not is_short_of_memory
        self._store, self._folder, self._background = store, folder, background
        self._snapshots = Snapshots(copies=background, unsafe=store.unsafe)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._held: tuple[dict[str, Any], SaveRequest] | None = None
        self._rests_until = 0.0

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    @property
    def is_idle(self) -> bool:
        return self._held is None and (self._thread is None or not self._thread.is_alive())

    def write(self, checkpoint: dict[str, Any], request: SaveRequest, *, may_hold: bool) -> None:
        """A checkpoint that is being held is dropped. To keep it, call `wait` first."""
        self._join()  # The buffers are in use until then.
        if self._held:
            request.check(checkpoint["state_dict"])  # Bad weights must not take the place of good ones.
            dropped, to, self._held = self._held[1].to, request.to, None
            obsolete = [name for name in (*dropped.obsolete, *to.obsolete) if name != dropped.ranked]
            request = request._replace(to=replace(to, obsolete=obsolete))
        self._held = self._snapshots.take(self._store.prepare(checkpoint)), request
        if not self._keeps_buffers:
            self._snapshots.drop_buffers()
        if not (may_hold and self._background):
            self._release()

    def release_if_rested(self) -> None:
        if self._held and time.monotonic() >= self._rests_until:
            self._release()

    def wait(self) -> None:
        """Until the newest checkpoint is on disk."""
        self._release()
        self._join()

    def _release(self) -> None:
        if self._held is None:
            return
        (snapshot, request), self._held = self._held, None
        then = request.begin()

        def work() -> None:
            began = time.monotonic()
            try:
                request.check(snapshot["state_dict"])
                self._store.write(snapshot, self._folder, request.to)
                then()
            except BaseException as error:  # Raised again on the training thread.
                self._failure = error
            ended = time.monotonic()
            self._rests_until = ended + min(_RESTS_PER_WRITE * (ended - began), _LONGEST_REST)

        if self._background:
            self._thread = threading.Thread(target=work, name="checkpoint writer", daemon=True)
            self._thread.start()
        else:
            work()
            self.raise_failure()

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure is None:
            return
        error, self._failure = self._failure, None
        # torch.save hides the system's error behind one of its own.
        cause = next((each for each in (error, error.__context__) if isinstance(each, OSError)), None)
        if cause is None:
            raise error
        raise RunFailed(
            f"cannot write a checkpoint to {self._folder}: {cause.strerror or cause}. The earlier ones are "
            "whole. Free some space or mend the folder, then run the same command with --resume."
        ) from error


def refuse_nan(weights: dict[str, Any], trained: Sequence[str], step: int, if_nan: str) -> None:
    def has_nan(tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return False
        # The sum needs no memory, and is NaN if any entry is, or if infinities of both signs meet.
        return bool(tensor.sum().isnan()) and bool(tensor.isnan().any())

    if bad := [name for name in trained if has_nan(weights.get(name))]:
        raise RunFailed(f"the weights are NaN at step {step}: {listed(bad, 3)}. No checkpoint was replaced. {if_nan}")
