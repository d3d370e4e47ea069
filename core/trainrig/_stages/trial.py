"""Lets a component's `prepare` try a stage out, and change it, before the stage is assembled."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from typing_extensions import override

from trainrig._build.hardware import alone, resolve_hardware
from trainrig._build.loggers import silent_loggers
from trainrig._build.objects import RunObjects
from trainrig._build.optimizer import optimizer_slot
from trainrig._build.setup import StageSetup
from trainrig._checkpoints.file_store import FileStore
from trainrig._config.plan.plan import StagePlan
from trainrig._config.plan.planner import make_plan
from trainrig._config.plan.slots import Slot
from trainrig._config.tree import Node
from trainrig._folder.scratch import scratch_folder
from trainrig._lightning.observer import Observer
from trainrig._lightning.patches import without_callbacks
from trainrig._ranks.world import World
from trainrig._registry.contracts import Device, RunInfo, Stage, StageChanges, Trial, stand_in
from trainrig._registry.imports import load
from trainrig._stages.process_state import process_state_kept

T = TypeVar("T")
OnStart = Callable[[int | None, int | None], None]


def preparing_slots(objects: RunObjects, stage: StagePlan) -> list[Slot]:
    """The components of any kind, in use in a stage, that have a `prepare`."""
    plan = objects.plan
    slots = [plan.model, objects.hardware.strategy, *plan.loggers, *stage.slots()]
    if stage.optimizer is None and (default := optimizer_slot(plan, stage, objects.model)):
        slots.append(default)
    return [slot for slot in slots if slot.component and slot.component.prepare]


def prepare(objects: RunObjects, stage: StagePlan, run: RunInfo) -> dict[str, Any] | None:
    """The changes that the stage's components ask for, as run.json keeps them. None if none was asked."""
    if not (slots := preparing_slots(objects, stage)):
        return None
    hardware, changes = objects.hardware, StageChanges()
    pending: Stage = _PendingStage(
        stage.name,
        stage.keys.accumulate,
        hardware.device,
        hardware.index,
        hardware.world,
        objects.plan.tree,
        stage.index,
        run,
    )
    for slot in slots:
        assert slot.component is not None and slot.component.prepare is not None
        asked = load(slot.component.prepare)(pending, slot.options) or StageChanges()
        if not isinstance(asked, StageChanges):
            raise TypeError(f"{slot.component.prepare} must return StageChanges or None, not {asked!r}")
        changes = StageChanges(
            batch_size=asked.batch_size or changes.batch_size,
            accumulate=asked.accumulate or changes.accumulate,
            lr_scale=asked.lr_scale * changes.lr_scale,
        )
        if asked.batch_size and hardware.takes_turns:
            raise slot.origin.error(
                f"{slot.name} chooses the batch size by the machine, and under {hardware.strategy.name} that would "
                f"change the result. Remove it, and set data.batch_size: {asked.batch_size} or less."
            )
        if asked.batch_size and asked.lr_scale != 1 and stage.keys.global_batch_size:
            raise slot.origin.error("this scales the learning rate, but global_batch_size holds the step. Remove one.")
    return hardware.world.broadcast(asdict(changes))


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
        if plan.strategy and resolve_hardware(plan).shards:
            message = f"{plan.strategy.name} shards the model, and a trial needs it whole on one device."
            raise plan.error(f"{message} Remove batchsize_finder, or whatever else tries the stage out.", "strategy")
        hardware = alone(plan, resolve_hardware(plan))
        with process_state_kept(plan, hardware), scratch_folder() as folder:
            if self.world_size > 1 and not dist.is_initialized():  # The user's code may count on a group.
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stage, run = plan.stages[self._index], replace(stand_in(self._run, "trial"), folder=folder)
            stage = replace(stage, keys=stage.keys.model_copy(update={"global_batch_size": None}))
            setup = StageSetup(
                RunObjects(plan, hardware, run.seed, FileStore(), throwaway=True),
                stage,
                run,
                StageChanges(batch_size=batch_size, accumulate=min(stage.keys.accumulate, 2)),
                loggers=silent_loggers(plan, run),
                forced=_trial_arguments(stage, steps),
            )
            timing = _Timing(setup, self.world_size, on_start)
            with without_callbacks(setup.module):
                setup.fit(timing)
            return _measured(setup, timing)


def _trial_arguments(stage: StagePlan, steps: int) -> dict[str, Any]:
    return {
        "max_steps": steps,
        "max_epochs": -1,
        "num_sanity_val_steps": 0,
        "limit_val_batches": 0 if stage.keys.trainer.get("limit_val_batches") == 0 else steps,
        "limit_train_batches": None,
        "val_check_interval": None,
        "check_val_every_n_epoch": 2**31,  # Only at the end.
        "profiler": None,
    }


class _Mark(NamedTuple):
    time: float
    samples: int
    """Those of the batch that ended then."""


class _Timing(Observer):
    def __init__(self, setup: StageSetup, ranks: int, on_start: OnStart | None) -> None:
        self._setup, self._ranks, self._on_start = setup, ranks, on_start
        self._marks: list[_Mark] = []

    @property
    def samples_per_second(self) -> float:
        # The first batch pays for warming up, so it is timed only if it is the only one.
        marks = self._marks[1:] if len(self._marks) > 2 else self._marks
        return sum(each.samples for each in marks[1:]) / (marks[-1].time - marks[0].time)

    @override
    def start_hooks_done(self) -> None:
        if self._on_start:
            samples = self._setup.data.samples_per_rank  # This process has them all.
            self._on_start(self._setup.data.batch_size, samples and samples // self._ranks)
        self._marks.append(_Mark(time.perf_counter(), 0))

    @override
    def batch_trained(self, loss: torch.Tensor | None) -> None:
        setup = self._setup
        if setup.hardware.device.name != "cpu":
            torch.accelerator.synchronize()
        size, samples = setup.data.batch_size or 0, setup.data.samples_per_rank
        left = size if samples is None else samples - (setup.trainer.position - 1) * size
        self._marks.append(_Mark(time.perf_counter(), max(min(size, left), 0)))


def _measured(setup: StageSetup, timing: _Timing) -> Trial:
    trained = [each for each in setup.module.parameters() if each.requires_grad]
    states = [state for optimizer in setup.trainer.optimizers for state in optimizer.state.values()]
    saved = [*setup.module.state_dict().values(), *(value for state in states for value in state.values())]
    held = saved if setup.stage.keys.checkpoint.background else []
    return Trial(
        checkpoint_bytes=sum(each.nbytes for each in held if isinstance(each, torch.Tensor)),
        batch_size=setup.data.batch_size,
        samples_per_second=timing.samples_per_second,
        gradient_bytes=sum(each.numel() * each.element_size() for each in trained),
    )
