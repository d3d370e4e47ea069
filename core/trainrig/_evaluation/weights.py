"""The weights that an evaluation is about, with the stage whose loss, metrics and data belong to them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from trainrig._build.loss_state import FIRST_LOSS_STATE
from trainrig._build.objects import RunObjects
from trainrig._build.weights import load_checkpoint, load_left_out, start_from_file
from trainrig._checkpoints.reading import read_weights
from trainrig._checkpoints.state import StageState, state_in
from trainrig._checkpoints.store import CheckpointStore
from trainrig._errors import ConfigError
from trainrig._plan.plan import Plan, StagePlan
from trainrig._registry.contracts import StageChanges


@dataclass(frozen=True)
class Weights:
    stage: StagePlan
    checkpoint: dict[str, Any] | None = None
    """None for the weights that the stage would start training from."""
    state: StageState | None = None

    @classmethod
    def read(cls, plan: Plan, store: CheckpointStore, file: Path | None) -> "Weights":
        if file is None:
            return cls(plan.stages[0])
        if file.suffix == ".ckpt" and (damage := store.damage(file)):
            raise ConfigError(f"{file} is damaged: {damage}.")
        checkpoint = read_weights(store, file)
        state = state_in(checkpoint, file)
        return cls(plan.stages[min(state.stage, len(plan.stages) - 1) if state else -1], checkpoint, state)

    @property
    def changes(self) -> StageChanges:
        """The batch size that was found for training holds for evaluation, unless the user has just given one."""
        if self.state is None or self._is_overridden("data", "batch_size"):
            return StageChanges()
        return StageChanges(**self.state.stages[-1].changes or {})

    def load(self, objects: RunObjects, module: LightningModule) -> None:
        if self.checkpoint is None:
            if self.stage.weights:
                start_from_file(objects, self.stage, module)
            return
        strict = self.state is None or self.state.strict_loading
        if not (strict and module.strict_loading):
            load_left_out(objects, self.stage, module, self.checkpoint["state_dict"])
        # Where the checkpoint says how its loss began, that decides entry by entry.
        is_same = self.state is not None and FIRST_LOSS_STATE not in self.checkpoint and not self._is_overridden("loss")
        load_checkpoint(
            objects, self.stage, module, self.checkpoint, strict=strict, loss="same" if is_same else "changed"
        )

    def _is_overridden(self, *path: str) -> bool:
        node = self.stage.tree.get(*path)
        return node is not None and any(each.origin.source in ("override", "mapping") for _, each in node.walk())
