"""Puts checkpoints on disk in an order that leaves the folder usable whenever the process dies."""

import os
import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainrig._checkpoints.snapshot import Snapshots
from trainrig._errors import RunFailed, listed
from trainrig._runs.atomic import PARTIAL, staged, sync_folder

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The names that one checkpoint gets. It is serialised once, however many they are."""

    step: int
    last: bool
    ranked: str | None = None
    is_scored: bool = False
    best: bool = False
    obsolete: Sequence[str] = ()


class Writer:
    def __init__(self, folder: Path, background: bool) -> None:
        self._folder, self._background = folder, background
        self._snapshots = Snapshots(copies=background)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def write(
        self, checkpoint: dict[str, Any], to: Destination, trained: Sequence[str], then: Callable[[], None]
    ) -> None:
        """`trained` names the weights that must not be NaN. `then` runs once the files are in place."""
        self.wait()  # The buffers are in use until then.
        snapshot = self._snapshots.take(checkpoint)

        def work() -> None:
            try:
                _refuse_nan(snapshot["state_dict"], trained, to.step)
                self._store(snapshot, to)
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

    def _store(self, snapshot: dict[str, Any], to: Destination) -> None:
        folder, new = self._folder, self._folder / f".new{PARTIAL}"
        new.unlink(missing_ok=True)  # One left by a kill may be linked to a checkpoint.
        try:
            with new.open("wb") as file:
                torch.save(snapshot, file)
                file.flush()
                os.fsync(file.fileno())
            if to.ranked:
                # The best weights get a copy of their own, so that damage to last.ckpt cannot reach them.
                duplicate(new, folder / to.ranked, link=not (to.last and to.is_scored))
            if to.ranked and to.best:
                duplicate(folder / to.ranked, folder / BEST, link=True)
            if to.last:
                if (folder / LAST).exists():
                    duplicate(folder / LAST, folder / PREVIOUS, link=True)
                os.replace(new, folder / LAST)
        finally:
            new.unlink(missing_ok=True)
        sync_folder(folder)
        for name in to.obsolete:
            (folder / name).unlink(missing_ok=True)


def duplicate(source: Path, target: Path, *, link: bool) -> None:
    with staged(target) as partial:
        if link:
            try:
                return os.link(source, partial)
            except OSError:
                pass  # This file system has no hard links. Any other trouble shows in the copy.
        shutil.copyfile(source, partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())


def _refuse_nan(weights: dict[str, Any], trained: Sequence[str], step: int) -> None:
    def has_nan(tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return False
        # The sum needs no memory, and is NaN if any entry is, or if infinities of both signs meet.
        return bool(tensor.sum().isnan()) and bool(tensor.isnan().any())

    if bad := [name for name in trained if has_nan(weights.get(name))]:
        raise RunFailed(
            f"the weights are NaN at step {step}: {listed(bad, 3)}. No checkpoint was replaced. "
            "Lower the learning rate, or look for bad samples."
        )
