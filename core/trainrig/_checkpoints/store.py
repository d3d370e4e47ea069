"""What the engine needs of the place where checkpoints are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from trainrig._base.errors import ConfigError

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"
WRITTEN_BY = "trainrig_store"
"""In a checkpoint that only a strategy's store can read: the name of that strategy."""


class Damaged(ConfigError):
    """A file is no checkpoint that could be read with any settings, so an older one may stand in for it."""


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The names that one checkpoint gets in a run's checkpoints/ folder."""

    step: int
    last: bool
    ranked: str | None = None
    is_scored: bool = False
    best: bool = False
    obsolete: Sequence[str] = ()


class CheckpointStore(Protocol):
    """Each checkpoint is a file under its name, which may point to further ones."""

    @property
    def unsafe(self) -> bool:
        """Whether checkpoints may hold any pickled object."""

    def writes_on(self, rank: int) -> bool:
        """Whether `write` is called on a rank."""

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """On the training thread. `write` gets a copy of the result, which must have only plain tensors."""

    def write(self, checkpoint: dict[str, Any], folder: Path, to: Destination) -> None:
        """In an order that leaves the folder resumable whenever the process dies. It may run on another thread."""

    def read(self, path: Path, *, lazily: bool = True) -> Any:
        """With `lazily`, tensors may stay on disk until they are used. Raises `ConfigError`."""

    def damage(self, path: Path) -> str | None:
        """What is wrong with a checkpoint, or None."""

    def copy(self, source: Path, target: Path) -> None: ...

    def remove(self, path: Path) -> None: ...
