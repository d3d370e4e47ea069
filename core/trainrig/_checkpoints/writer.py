"""Hands checkpoints to the store, while training goes on."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from trainrig._checkpoints.snapshot import Snapshots
from trainrig._checkpoints.store import CheckpointStore, Destination
from trainrig._errors import RunFailed, listed


class Writer:
    def __init__(self, store: CheckpointStore, folder: Path, background: bool, *, is_short_of_memory: bool) -> None:
        """With `is_short_of_memory`, the copy is freed once it is written, and the next takes longer to make."""
        self._keeps_buffers = not is_short_of_memory
        self._store, self._folder, self._background = store, folder, background
        self._snapshots = Snapshots(copies=background, unsafe=store.unsafe)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    @property
    def is_idle(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def write(
        self, checkpoint: dict[str, Any], to: Destination, trained: Sequence[str], if_nan: str, then: Callable[[], None]
    ) -> None:
        """`trained` names the weights that must not be NaN. `then` runs once the files are in place."""
        self.wait()  # The buffers are in use until then.
        snapshot = self._snapshots.take(self._store.prepare(checkpoint))
        if not self._keeps_buffers:
            self._snapshots.drop_buffers()

        def work() -> None:
            try:
                _refuse_nan(snapshot["state_dict"], trained, to.step, if_nan)
                self._store.write(snapshot, self._folder, to)
                then()
            except BaseException as error:  # Raised again on the training thread.
                self._failure = error

        if self._background:
            self._thread = threading.Thread(target=work, name="checkpoint writer", daemon=True)
            self._thread.start()
        else:
            work()
            self.raise_failure()

    def wait(self) -> None:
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


def _refuse_nan(weights: dict[str, Any], trained: Sequence[str], step: int, if_nan: str) -> None:
    def has_nan(tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return False
        # The sum needs no memory, and is NaN if any entry is, or if infinities of both signs meet.
        return bool(tensor.sum().isnan()) and bool(tensor.isnan().any())

    if bad := [name for name in trained if has_nan(weights.get(name))]:
        raise RunFailed(f"the weights are NaN at step {step}: {listed(bad, 3)}. No checkpoint was replaced. {if_nan}")
