"""The store in which a plan's checkpoints are kept."""

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from trainrig._build.construct import blamed_on, keywords
from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.io_store import IoStore
from trainrig._checkpoints.store import CheckpointStore
from trainrig._config.tree import Node
from trainrig._plan.plan import Plan, StagePlan


def build_store(plan: Plan) -> CheckpointStore:
    unsafe = any(stage.keys.checkpoint.unsafe for stage in plan.stages)
    plugins = [_checkpoint_io(plan, stage) for stage in plan.stages]
    for stage, plugin in zip(plan.stages, plugins, strict=True):
        if type(plugin) is not type(plugins[0]):
            message = "each stage reads the checkpoints of the one before, so all need the same CheckpointIO."
            raise stage.error(message, "trainer", "plugins")
    return FileStore(unsafe) if plugins[0] is None else IoStore(plugins[0], unsafe)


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
