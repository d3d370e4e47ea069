"""What a run is to do, once its config has passed the checks that need no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError
from trainrig._config.environment import digests
from trainrig._config.plan.defaults import defaults_in_use
from trainrig._config.plan.slots import Slot
from trainrig._config.record import recorded
from trainrig._config.schema import DEFAULTS, DIGESTS, RECORDS, ConfigKeys, StageKeys, WeightsKeys, sections_in
from trainrig._config.tree import Node
from trainrig._folder.storage import as_url, local_path, open_urls_with
from trainrig._registry.registry import Registry

DEFAULT_EPOCHS = 1000


@dataclass(frozen=True)
class StagePlan:
    name: str
    index: int
    keys: StageKeys
    tree: Node
    """The stage laid over the top level."""
    loss: Slot | None
    weight_by: Slot | str | None
    """A function, or the name of one of the engine's own counts."""
    metrics: Mapping[str, Slot]
    splits: Mapping[str, Slot]
    data_module: Slot | None
    collate: Slot | None
    train_collate: Slot | None
    sampler: Slot | None
    optimizer: Slot | None
    schedulers: tuple[Slot, ...]
    callbacks: tuple[Slot, ...]
    """In the order in which they run."""

    @property
    def weights(self) -> WeightsKeys | None:
        """The file that the stage starts from, if it names one."""
        start = self.keys.start_from
        if isinstance(start, str):
            return None if start in ("last", "best") else WeightsKeys(path=start)
        return start

    @property
    def max_epochs(self) -> int | None:
        """None where the epochs have no limit."""
        if self.keys.max_epochs == -1:
            return None
        is_bounded = self.keys.max_steps or self.keys.trainer.get("max_time")
        return self.keys.max_epochs or (None if is_bounded else DEFAULT_EPOCHS)

    @property
    def validation_sets(self) -> list[str]:
        return sorted((name for name in self.splits if name.startswith("val")), key=lambda name: name != "val")

    def turns_off(self, trainer_flag: str) -> bool:
        return str(self.keys.trainer.get(trainer_flag)).lower() in ("false", "no", "off")

    def error(self, message: str, *path: Any) -> ConfigError:
        """An error placed at a key of this stage."""
        return self.tree.nearest(*path).origin.error(message)

    def slots(self) -> Iterator[Slot]:
        return (slot for _, slot in self.keyed_slots())

    def keyed_slots(self) -> list[tuple[str, Slot]]:
        data = {"module": self.data_module, "collate": self.collate, "train_collate": self.train_collate}
        found = [("loss", self.loss), *((f"data.{key}", slot) for key, slot in data.items())]
        others = [*found, ("sampler", self.sampler), ("optimizer", self.optimizer), ("weight_by", self.weight_by)]
        return [
            *((key, slot) for key, slot in others if isinstance(slot, Slot)),
            *((f"metrics.{key}", slot) for key, slot in self.metrics.items()),
            *((f"data.{key}", slot) for key, slot in self.splits.items()),
            *((f"{slot.kind}s", slot) for slot in (*self.schedulers, *self.callbacks)),
        ]


@dataclass(frozen=True)
class Plan:
    keys: ConfigKeys
    tree: Node
    registry: Registry
    roots: tuple[Path, ...]
    """The users' folders, to import from."""
    model: Slot
    strategy: Slot | None
    loggers: tuple[Slot, ...]
    stages: tuple[StagePlan, ...]
    unless_resumed: ConfigError | None = None
    """To raise if the plan is used for a new run: for example, two plugins now give a name that the old run knows."""
    objections: tuple[str, ...] = ()
    """Refusals from the plugins' `trainrig_check_config`. A run whose own config gets them too may still resume."""

    def error(self, message: str, *path: Any) -> ConfigError:
        return self.tree.nearest(*path).origin.error(message)

    @property
    def work_dir(self) -> Path:
        """For a URL, where its files lie on this machine."""
        if as_url(self.keys.work_dir):
            open_urls_with(self.registry, sections_in(self.tree.plain()))
        return local_path(self.keys.work_dir)

    def slots(self) -> Iterator[Slot]:
        return (slot for *_, slot in self.placed_slots())

    def placed_slots(self) -> list[tuple[str | None, str, Slot]]:
        """`(stage, key, slot)` for every slot. The stage is None for the model, the strategy and the loggers."""
        whole = [("model", self.model), ("strategy", self.strategy), *(("loggers", each) for each in self.loggers)]
        of_stages = [(stage.name, key, slot) for stage in self.stages for key, slot in stage.keyed_slots()]
        return [*((None, key, slot) for key, slot in whole if slot), *of_stages]

    @property
    def saves_trained_only(self) -> bool:
        return any(stage.keys.checkpoint.trained_only for stage in self.stages)

    @property
    def defaults(self) -> dict[str, list[str]]:
        return defaults_in_use([stage.tree for stage in self.stages], self.registry)

    def document(self) -> dict[str, Any]:
        """The resolved config, as `engine config` prints it and the run folder keeps it."""
        keys = self.keys
        first = {"name": keys.name, "work_dir": keys.work_dir, "version": keys.version, "seed": keys.seed}
        defaults = {key: getattr(keys, key) for key in ("accumulate", "accelerator", "devices", "precision")}
        written = {key: value for key, value in recorded(self.tree).items() if key not in (*first, *RECORDS)}
        unwritten = {key: value for key, value in defaults.items() if written.get(key) is None}
        withheld = digests(self.tree)
        return first | written | unwritten | {DEFAULTS: self.defaults} | ({DIGESTS: withheld} if withheld else {})
