"""A run folder, opened for use."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrig._config.merge import merge
from trainrig._config.read import read_file, read_mapping, read_override
from trainrig._config.record import LIVE
from trainrig._config.schema import StageKeys
from trainrig._config.tree import Node
from trainrig._errors import ConfigError
from trainrig._hardware.world import World, existing_world
from trainrig._launch import launch
from trainrig._plan.plan import Plan
from trainrig._plan.planner import make_plan
from trainrig._runs.folder import current_record, locked, newest
from trainrig._runs.history import read_history
from trainrig._runs.record import read_record
from trainrig._runs.source import point_at_copy
from trainrig._terminal import notice

if TYPE_CHECKING:
    import torch

Override = str | Mapping[str, Any]
CheckpointName = str | os.PathLike[str] | None

_OF_A_STAGE = StageKeys.model_fields.keys() - {"name"}
# Evaluation has no use for these, so their files, plugins and secrets need not be there any more.
_TRAINING_ONLY = (
    "loggers",
    "start_from",
    "keep_optimizer",
    "sampler",
    "optimizer",
    "schedulers",
    "num_nodes",
)


class Run:
    def __init__(self, folder: Path, tree: Node | None = None) -> None:
        """Use `Run.open`."""
        self.folder = folder
        self._tree = tree

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """Open `work_dir/name/version`, or the newest version in `work_dir/name`."""
        path = Path(folder).resolve()
        if not (path / "run.json").exists():
            path = newest(path) or path
        read_record(path)
        return cls(path)

    def __repr__(self) -> str:
        return f"Run.open({str(self.folder)!r})"

    @property
    def status(self) -> str:
        """running, finished, interrupted or failed."""
        return current_record(self.folder).status

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric."""
        return read_record(self.folder).metrics

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return read_history(self.folder)

    def load_model(self, *overrides: Override, checkpoint: CheckpointName = None) -> torch.nn.Module:
        """The user's own model with a checkpoint's weights, on the CPU and in eval mode.

        `checkpoint` is `best`, `last` or a path. By default it is the best, or the last where there is no best.
        """
        from trainrig._training.evaluation import load_model

        plan = self._plan(overrides, unused=("data", "loss", "metrics", "callbacks", "strategy"))
        return load_model(plan, self.folder, self._checkpoint(checkpoint))

    def test(self, *overrides: Override, checkpoint: CheckpointName = None) -> dict[str, float]:
        """The metrics on the test set. Those of the run as it is, with no overrides, go into run.json too."""
        metrics: dict[str, float] = self._evaluate("test", self._plan(overrides), checkpoint)
        if not overrides and checkpoint is None and (existing_world() or World()).leads:
            try:
                with locked(self.folder):
                    record = read_record(self.folder)
                    record.metrics |= metrics
                    record.write(self.folder)
            except (ConfigError, OSError) as error:
                notice(f"The test metrics are not recorded in run.json: {error}")
        return metrics

    def predict(self, *overrides: Override, checkpoint: CheckpointName = None) -> Any:
        """One prediction for each sample, in the data set's order: a tensor, or whatever the model gives."""
        return self._evaluate("predict", self._plan(overrides), checkpoint)

    def _evaluate(self, work: str, plan: Plan, checkpoint: CheckpointName) -> Any:
        file = self._checkpoint(checkpoint)
        with tempfile.TemporaryDirectory(prefix="trainrig-") as scratch:
            work = f"trainrig._training.evaluation:{work}"
            return launch(plan, work, Path(scratch), folder=self.folder, file=file)

    def _checkpoint(self, name: CheckpointName) -> Path:
        has_best = read_record(self.folder).best is not None
        if name == "best" and not has_best:
            raise ConfigError(f"{self.folder} has no best checkpoint: that needs checkpoint.monitor. Use last.")
        name = name or ("best" if has_best else "last")
        inside = self.folder / "checkpoints" / (f"{name}.ckpt" if name in ("best", "last") else name)
        for file in (inside,) if name in ("best", "last") else (Path(name), inside):
            if file.is_file():
                return file.resolve()
        raise ConfigError(f"there is no checkpoint {inside if name in ('best', 'last') else name}.")

    def _plan(self, overrides: tuple[Override, ...], unused: tuple[str, ...] = ()) -> Plan:
        tree = merge(None, read_file(self.folder / "config.yaml"))
        for path, node in list(tree.walk()):
            # The process that trained still has the live objects and secrets that config.yaml only names.
            is_named_only = LIVE in node.children() or (isinstance(node.value, str) and "${env:" in node.value)
            if is_named_only and self._tree and (original := self._tree.get(*path)):
                node.value = original.value
        given = [read_override(each) if isinstance(each, str) else read_mapping(each) for each in overrides]
        for layer in given:
            for key in layer.children().keys() & set(_TRAINING_ONLY) - {"num_nodes"}:
                raise layer.value[key].origin.error("this has no effect outside training. Remove it.")
        stages = tree.get("stages")
        for stage in (tree, *(stages.value if stages else ())):
            for key in (*_TRAINING_ONLY, *unused):
                stage.value.pop(key, None)
            if data := stage.get("data"):
                data.value = {key: node for key, node in data.value.items() if not key.startswith(("train", "val"))}
        if root := read_record(self.folder).source_root:
            point_at_copy(tree, Path(root), self.folder / "source")
        for layer in given:
            if stages:  # The stage that wrote the checkpoint must not keep its own value.
                own = {key: layer.value.pop(key) for key in list(layer.value) if key in _OF_A_STAGE}
                for index, stage in enumerate(stages.value):
                    stages.value[index] = merge(stage, Node(own, layer.origin).copy())
            tree = merge(tree, layer)
            stages = tree.get("stages")
        return make_plan(tree)
