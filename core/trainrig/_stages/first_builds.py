"""Keeps a resume on another number of processes from changing what the user's code works out from `world_size`.

The run records what each stage builds on its first processes: in its rehearsal, or as the first stage starts. On other
processes, the stage is rehearsed again. What differs between the two comes from the number of processes.
"""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from pprint import pformat

from trainrig._base.errors import listed
from trainrig._base.terminal import notice
from trainrig._build.objects import RunObjects
from trainrig._build.optimizer import optimizer_slot
from trainrig._build.setup import StageSetup
from trainrig._checkpoints.state import StageState
from trainrig._config.plan.plan import StagePlan
from trainrig._config.record import recorded
from trainrig._config.tree import Node
from trainrig._folder.record import FirstBuild, RunRecord, checksum
from trainrig._trainer.schedules.own_schedules import OF_MODULE, built_numbers


@dataclass(frozen=True)
class _Rehearsed:
    is_divided: bool
    numbers: dict[str, float]


class FirstBuilds:
    def __init__(self, objects: RunObjects, record: RunRecord) -> None:
        self._objects, self.record = objects, record
        latest = next((each for each in reversed(record.stages) if each.steps), record.stages[0])
        self.processes = latest.first_processes or objects.hardware.sharers.size
        self._is_resized = self.processes != objects.hardware.sharers.size
        self._rehearsed: dict[int, _Rehearsed] = {}
        model = checksum(pformat(recorded(objects.plan.tree).get("model")).encode())
        self._keys = [self._key(stage, model) for stage in objects.plan.stages]

    def needs_rehearsal(self, stage: StagePlan) -> bool:
        """For the stage that comes first now, if its checkpoint does not tell all that it had built."""
        if not self._is_resized or (first := self._first(stage)) is None:
            return False
        return not self.record.stages[stage.index].steps or _reloads(stage) or any(map(_is_attribute, first.numbers))

    def note(self, setup: StageSetup, numbers: dict[str, float], *, is_rehearsal: bool) -> None:
        """Call it once the stage has its first loader."""
        stage, changes = setup.stage, setup.changes
        is_prepared = changes.batch_size or changes.accumulate or changes.lr_scale != 1
        if self._is_resized and is_rehearsal:
            self._rehearsed[stage.index] = _Rehearsed(setup.data.is_divided, numbers)
        elif not (self._is_resized or is_prepared) and (is_rehearsal or stage.index == 0):
            build = FirstBuild(batch_size=setup.data.given_size, numbers=numbers)
            self.record.first_builds[self._keys[stage.index]] = build

    def is_divided(self, stage: StagePlan) -> bool:
        """Whether its loader has a size like `batch_size // world_size`."""
        return stage.index in self._rehearsed and self._rehearsed[stage.index].is_divided

    def batch_size(self, stage: StagePlan, saved: StageState | None) -> int | None:
        """What the stage's loader had on the first processes, where that is known."""
        if saved and saved.branch and saved.branch.restarts_data:
            return None
        if (first := self._first(stage)) and not saved:
            return first.batch_size
        if _reloads(stage) and not (saved and saved.position) and not self.is_divided(stage):
            return None  # The next epoch's loader may have another size on purpose.
        return self._latest_size(stage) or (first.batch_size if first else None)

    def restore_numbers(self, setup: StageSetup, built: dict[str, float], *, is_resumed: bool) -> None:
        """`built` are those that the stage has now. A resumed one gets all but attributes from its checkpoint."""
        first, rehearsed = self._first(setup.stage), self._rehearsed.get(setup.stage.index)
        if not (first and rehearsed):
            return
        differing = {
            name: old
            for name, old in first.numbers.items()
            if built.get(name, old) != old != rehearsed.numbers.get(name, old)
            and (_is_attribute(name) or not is_resumed)
        }
        if unknown := [name for name in differing if built[name] != rehearsed.numbers[name]]:
            setup.data.refuse_if_exact(
                f"configure_optimizers takes {listed(unknown)} from the number of processes and from earlier training"
            )
        if known := {name: old for name, old in differing.items() if name not in unknown}:
            built_numbers(setup.trainer, known)
            notice(
                f"Stage {setup.stage.name} keeps what it would have on {self.processes} process(es): {listed(known)}."
            )

    def _first(self, stage: StagePlan) -> FirstBuild | None:
        return self.record.first_builds.get(self._keys[stage.index])

    def _latest_size(self, stage: StagePlan) -> int | None:
        """As far as the stages with its data have shown it."""
        stages = self._objects.plan.stages[: stage.index + 1]
        for each, record in reversed(list(zip(stages, self.record.stages, strict=False))):
            is_prepared = any((record.changes or {}).get(name) for name in ("batch_size", "accumulate"))
            is_alike = not (is_prepared or each.keys.global_batch_size) and repr(each.keys.data) == repr(
                stage.keys.data
            )
            if is_alike and record.global_batch_size and record.first_processes:
                return record.global_batch_size // (each.keys.accumulate * record.first_processes)
        return None

    def _key(self, stage: StagePlan, model: str) -> str:
        """A stage that has been edited is built as it now says."""
        parts = {key: node for key, node in stage.tree.children().items() if key in ("data", "optimizer")}
        keys, written, code = stage.keys, recorded(Node(parts, stage.tree.origin)), ""
        with suppress(AttributeError, OSError, TypeError):  # A plain module, or one that has no file.
            code = inspect.getsource(inspect.getattr_static(type(self._objects.model), "configure_optimizers"))
        data = {key: value for key, value in (written.get("data") or {}).items() if key != "resume"}
        counts = keys.max_epochs, keys.max_steps, keys.accumulate, keys.global_batch_size
        settings = model, written.get("optimizer"), data, counts
        # pformat sorts the keys, whose order depends on how the config was put together.
        return checksum(pformat([stage.index, self.processes, settings, code]).encode())


def own_numbers(setup: StageSetup) -> dict[str, float]:
    """Those of a LightningModule's own optimizers and schedulers, which have just been built."""
    return {} if optimizer_slot(setup.objects.plan, setup.stage, setup.module) else built_numbers(setup.trainer)


def _is_attribute(name: str) -> bool:
    return name.startswith(f"{OF_MODULE}.")


def _reloads(stage: StagePlan) -> bool:
    return bool(stage.keys.trainer.get("reload_dataloaders_every_n_epochs"))
