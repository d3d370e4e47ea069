"""Keeps checkpoints through a Lightning CheckpointIO of the user's."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO

from trainrig._base.errors import ConfigError, RunFailed
from trainrig._base.signatures import signature
from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.store import BEST, LAST, PREVIOUS, Destination
from trainrig._folder.atomic import replace
from trainrig._folder.storage import fetched


@dataclass(frozen=True)
class IoStore:
    """The plugin is called with each real name, since it may upload or index a file under it."""

    io: CheckpointIO
    unsafe: bool

    def writes_on(self, rank: int) -> bool:
        return rank == 0

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return checkpoint

    def write(self, checkpoint: dict[str, Any], folder: Path, to: Destination) -> None:
        if to.ranked:
            self._save(checkpoint, folder / to.ranked)
        if to.best:
            self._save(checkpoint, folder / BEST)
        if to.last:
            if (folder / LAST).exists():  # The plugin may write in place, and be killed half way.
                replace(folder / LAST, folder / PREVIOUS)
            self._save(checkpoint, folder / LAST)
        for name in to.obsolete:
            self.remove(folder / name)

    def read(self, path: Path, *, lazily: bool = True) -> Any:
        fetched(path)
        takes_flag = "weights_only" in signature(self.io.load_checkpoint).parameters
        try:
            if takes_flag:
                return self.io.load_checkpoint(str(path), weights_only=not self.unsafe)
            return self.io.load_checkpoint(str(path))
        except Exception as error:
            if zipfile.is_zipfile(path):  # It was written without the plugin, or holds what is unsafe.
                return FileStore(self.unsafe).read(path, lazily=lazily)
            raise ConfigError(f"{type(self.io).__name__} cannot load {path}: {error!r}.") from error

    def damage(self, path: Path) -> str | None:
        if zipfile.is_zipfile(fetched(path)):
            return FileStore().damage(path)
        try:
            self.read(path)
        except ConfigError as error:
            return f"{type(self.io).__name__} raises {error.__cause__!r}"
        return None

    def copy(self, source: Path, target: Path) -> None:
        self._save(self.read(source, lazily=False), target)

    def remove(self, path: Path) -> None:
        if path.exists():
            self.io.remove_checkpoint(str(path))

    def _save(self, checkpoint: dict[str, Any], path: Path) -> None:
        path.unlink(missing_ok=True)  # It may be a hard link to another checkpoint.
        self.io.save_checkpoint(dict(checkpoint), str(path))  # A plugin may take entries out.
        if not path.is_file():
            raise RunFailed(
                f"{type(self.io).__name__}.save_checkpoint left no file at {path}, so the run could not be resumed. "
                "Have it write one there, besides whatever else it does."
            )
