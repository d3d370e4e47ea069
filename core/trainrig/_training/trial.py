"""Lets a component's `prepare` try a stage out, and change it, before the stage is assembled."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainrig._assembly.assembly import Assembly
from trainrig._assembly.workshop import Workshop
from trainrig._config.tree import Node
from trainrig._hardware.resolve import alone, resolve_hardware
from trainrig._hardware.world import World
from trainrig._imports import load
from trainrig._plan.plan import StagePlan
from trainrig._plan.planner import make_plan
from trainrig._registry.contracts import Device, RunInfo, Stage, StageChanges, Trial
from trainrig._training.containment import contained

T = TypeVar("T")
OnStart = Callable[[int | None, int | None], None]


def prepare(shop: Workshop, stage: StagePlan, run: RunInfo) -> dict[str, Any]:
    """The changes that the stage's components ask for, as run.json keeps them."""
    hardware, changes = shop.hardware, StageChanges()
    pending: Stage = _PendingStage(
        stage.name,
        stage.keys.accumulate,
        hardware.device,
        hardware.index,
        hardware.world,
        shop.plan.tree,
        stage.index,
        run,
    )
    for slot in stage.slots():
        if slot.component and slot.component.prepare:
            asked = load(slot.component.prepare)(pending, slot.options) or StageChanges()
            if not isinstance(asked, StageChanges):
                raise TypeError(f"{slot.component.prepare} must return StageChanges or None, not {asked!r}")
            changes = StageChanges(
                batch_size=asked.batch_size or changes.batch_size,
                accumulate=asked.accumulate or changes.accumulate,
                lr_scale=asked.lr_scale * changes.lr_scale,
            )
    return hardware.world.share(asdict(changes))


@dataclass(frozen=True)
class _PendingStage:
    name: str
    accumulate: int
    device: Device
    device_index: int
    _world: World
    _tree: Node
    _index: int
    _run: RunInfo

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def local_processes(self) -> int:
        return self._world.local_size

    def gather(self, value: T) -> list[T]:
        return self._world.gather(value)

    def trial(self, batch_size: int | None, steps: int, on_start: OnStart | None = None) -> Trial:
        plan = make_plan(self._tree)
        hardware = alone(plan, resolve_hardware(plan))
        with contained(plan, hardware), tempfile.TemporaryDirectory(prefix="trainrig-") as folder:
            if self.world_size > 1 and not dist.is_initialized():  # The user's code may count on a group.
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stage = plan.stages[self._index]
            stage = replace(stage, schedulers=(), callbacks=())
            shop = Workshop(plan, hardware, self._run.seed, throwaway=True)
            run = replace(self._run, folder=Path(folder))
            return _Trial(shop, stage, run, batch_size, steps, self.world_size, on_start).measure()


class _Trial(Assembly):
    def __init__(
        self,
        shop: Workshop,
        stage: StagePlan,
        run: RunInfo,
        batch_size: int | None,
        steps: int,
        ranks: int,
        on_start: OnStart | None,
    ) -> None:
        forced = {
            "max_steps": steps,
            "max_epochs": -1,
            "num_sanity_val_steps": 0,
            "limit_val_batches": 0 if stage.keys.trainer.get("limit_val_batches") == 0 else steps,
            "limit_train_batches": None,
            "val_check_interval": None,
            "check_val_every_n_epoch": 2**31,  # Only at the end.
            "profiler": None,
        }
        changes = StageChanges(batch_size=batch_size, accumulate=min(stage.keys.accumulate, 2))
        super().__init__(shop, stage, run, changes, forced=forced)
        self._ranks, self._on_start = ranks, on_start
        self._marks: list[tuple[float, int]] = []
        """The time after each batch, and its number of samples."""

    def measure(self) -> Trial:
        vars(self.module)["configure_callbacks"] = list
        self.fit()
        # The first batch pays for warming up, so it is timed only if it is the only one.
        marks = self._marks[1:] if len(self._marks) > 2 else self._marks
        trained = [each for each in self.module.parameters() if each.requires_grad]
        states = [state for optimizer in self.trainer.optimizers for state in optimizer.state.values()]
        saved = [*self.module.state_dict().values(), *(value for state in states for value in state.values())]
        saved = saved if self.stage.keys.checkpoint.background else []
        return Trial(
            checkpoint_bytes=sum(each.nbytes for each in saved if isinstance(each, torch.Tensor)),
            batch_size=self.data.batch_size,
            samples_per_second=sum(samples for _, samples in marks[1:]) / (marks[-1][0] - marks[0][0]),
            gradient_bytes=sum(each.numel() * each.element_size() for each in trained),
        )

    def training_started(self) -> None:
        if self._on_start:
            samples = self.data.samples_per_rank  # This process has them all.
            self._on_start(self.data.batch_size, samples and samples // self._ranks)
        self._marks.append((time.perf_counter(), 0))

    def batch_trained(self, loss: torch.Tensor | None) -> None:
        if self.hardware.device.name != "cpu":
            torch.accelerator.synchronize()
        size, samples = self.data.batch_size or 0, self.data.samples_per_rank
        left = size if samples is None else samples - (self.trainer.position - 1) * size
        self._marks.append((time.perf_counter(), max(min(size, left), 0)))
