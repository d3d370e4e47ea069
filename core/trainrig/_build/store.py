"""The store in which a plan's checkpoints are kept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from trainrig._base.errors import ConfigError
from trainrig._build.construct import blamed_on, keywords
from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.io_store import IoStore
from trainrig._checkpoints.store import WRITTEN_BY, CheckpointStore, Destination
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.tree import Node
from trainrig._registry.imports import load
from trainrig._registry.registry import Registry


def build_store(plan: Plan, *, unsafe: bool = False) -> CheckpointStore:
    unsafe = unsafe or any(stage.keys.checkpoint.unsafe for stage in plan.stages)
    plugins = [_checkpoint_io(plan, stage) for stage in plan.stages]
    strategy = plan.strategy.component if plan.strategy else None
    for stage, plugin in zip(plan.stages, plugins, strict=True):
        if type(plugin) is not type(plugins[0]):
            message = "each stage reads the checkpoints of the one before, so all need the same CheckpointIO."
            raise stage.error(message, "trainer", "plugins")
        if plugin and strategy and strategy.store:
            message = f"{strategy.name} writes its shards itself, and a CheckpointIO would not get them. Remove it."
            raise stage.error(message, "trainer", "plugins")
    files = FileStore(unsafe) if plugins[0] is None else IoStore(plugins[0], unsafe)
    own = load(strategy.store)(files) if strategy and strategy.store else files
    return _Stores(own, files, plan.registry)


def writes_own_files(store: CheckpointStore) -> bool:
    """Whether rank 0 alone writes, and no code of the user's or of a plugin's takes part."""
    return isinstance(store, _Stores) and isinstance(store.own, FileStore)


def reading_once(store: CheckpointStore) -> CheckpointStore:
    """For code that checks a file, chooses it and then uses it: lazy reads of one file in a row share their result.

    Unpickling takes long where there are many tensors. Only the last of those readers may change what it gets.
    """
    if isinstance(store, _Stores) and isinstance(store.files, FileStore):  # A CheckpointIO's would stay in memory.
        return replace(store, shared_read=lru_cache(1)(store.files.read))
    return store


@dataclass(frozen=True)
class _Stores:
    """Writes with the store of the plan's strategy, and reads each checkpoint with the one that wrote it."""

    own: CheckpointStore
    files: CheckpointStore
    registry: Registry
    shared_read: Callable[[Path], Any] | None = None

    @property
    def unsafe(self) -> bool:
        return self.own.unsafe

    def writes_on(self, rank: int) -> bool:
        return self.own.writes_on(rank)

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return self.own.prepare(checkpoint)

    def write(self, checkpoint: dict[str, Any], folder: Path, to: Destination) -> None:
        self.own.write(checkpoint, folder, to)

    def read(self, path: Path, *, lazily: bool = True) -> Any:
        found = self._read_file(path, lazily=lazily)
        writer = self._writer_of(found, path)
        return found if writer is None else writer.read(path, lazily=lazily)

    def damage(self, path: Path) -> str | None:
        if (damage := self.files.damage(path)) or not isinstance(self.files, FileStore):
            return damage
        try:
            found = self._read_file(path, lazily=True)
        except ConfigError:  # Whoever goes on to read it gets this error, with its fix.
            return None
        writer = self._writer_of(found, path)
        return None if writer is None else writer.damage(path)

    def copy(self, source: Path, target: Path) -> None:
        self.own.copy(source, target)

    def remove(self, path: Path) -> None:
        self.own.remove(path)

    def _read_file(self, path: Path, *, lazily: bool) -> Any:
        return self.shared_read(path) if self.shared_read and lazily else self.files.read(path, lazily=lazily)

    def _writer_of(self, checkpoint: object, path: Path) -> CheckpointStore | None:
        if not isinstance(checkpoint, dict) or WRITTEN_BY not in checkpoint:
            return None
        try:
            factory = self.registry.find("strategy", str(checkpoint[WRITTEN_BY])).component.store
        except ConfigError as error:
            raise ConfigError(f"{path} is sharded, and needs the plugin that wrote it: {error}") from None
        return load(factory)(self.files) if factory else None


def _checkpoint_io(plan: Plan, stage: StagePlan) -> CheckpointIO | None:
    """None also for Lightning's own, whose work the engine does already."""
    for node in filter(
        None, (stage.tree.get("trainer", "plugins"), plan.tree.get("strategy", "args", "checkpoint_io"))
    ):
        with blamed_on(node.origin, plan.roots, "the Trainer"):
            built = keywords(Trainer, Node({"plugins": node}, node.origin))["plugins"]
        for plugin in built if isinstance(built, list) else [built]:
            if type(plugin) is AsyncCheckpointIO:
                plugin = plugin.checkpoint_io
            if isinstance(plugin, CheckpointIO) and type(plugin) is not TorchCheckpointIO:
                return plugin
    return None
