"""Finds where a run goes on from, and whether its config still allows that. Nothing on disk is changed."""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from importlib_metadata import version

from trainrig._base.errors import ConfigError, listed
from trainrig._base.terminal import notice
from trainrig._build.hardware import Hardware
from trainrig._build.monitors import watched
from trainrig._checkpoints.reading import newest_resumable, previous_in_stage, read_state
from trainrig._checkpoints.state import StageState
from trainrig._checkpoints.store import LAST, CheckpointStore
from trainrig._checkpoints.top_k import best_in
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.record import as_yaml
from trainrig._config.runs import config_file
from trainrig._config.runs.changes import Change, changes, refuse_changes
from trainrig._config.runs.components import differences
from trainrig._config.runs.config_file import repeatable_config
from trainrig._config.runs.source import Source
from trainrig._config.runs.start_files import refuse_missing_starts, replaced_starts, with_moved_starts
from trainrig._folder.history import Mark
from trainrig._folder.locks import locked
from trainrig._folder.record import RunRecord, StageRecord, checksum, error_summary, read_record, record_if_any
from trainrig._folder.seeds import new_seed
from trainrig._stages.inheritance import Inheritance
from trainrig._stages.recovery import rebuilt_record, trust_checkpoint

_LENGTH = re.compile(r"number of stages|(stages\[\d+]\.)?max_(steps|epochs)")
_MODE = re.compile(r"(stages\[\d+]\.)?(checkpoint|(callbacks|schedulers)\[\d+]\.args)\.mode")
_progress = attrgetter("id", "status", "saved_step")


@dataclass(frozen=True)
class ResumePoint:
    """Rank 0 finds it, and every rank gets a copy."""

    record: RunRecord
    folder: Path | None = None
    """None for a new run."""
    checkpoint: Path | None = None
    stage: int = 0
    """The first stage with work left."""
    remarks: tuple[str, ...] = ()
    history: Mark | None = None
    """How far metrics.jsonl had come at the checkpoint."""
    lost_config: str | None = None
    """What config.yaml held, if it is damaged."""
    before_end: Path | None = None
    """Where a finished stage that is made longer goes on from: it has not reached its `on_train_end` after all."""
    inheritance: Inheritance | None = None
    """For a new run that is a branch."""
    account: tuple[str, ...] = ()
    """For a branch, the lines that say what it has changed, kept and reset."""


def find_resume_point(
    plan: Plan, hardware: Hardware, store: CheckpointStore, folder: Path, held: ExitStack
) -> ResumePoint:
    """`held` takes the lock of a run that has work left."""
    was_finished = (first_look := record_if_any(folder)) is not None and first_look.status == "finished"
    if not was_finished:
        held.enter_context(locked(folder))
    elif not (folder / "checkpoints" / LAST).exists():  # The checkpoints were cleared away afterwards.
        record = read_record(folder)
        if not any(is_length(change) for change in _allowed_changes(plan, record, folder, None)):
            return ResumePoint(record, folder, stage=len(plan.stages))
    checkpoint = newest_resumable(store, folder / "checkpoints")
    saved = read_state(store, checkpoint) if checkpoint else None
    record = read_record(folder) if first_look else rebuilt_record(plan, folder, saved)
    if checkpoint and saved:
        trust_checkpoint(record, checkpoint, saved, plan)
    elif record.saved_step:
        raise ConfigError(f"{folder} has lost its checkpoints, so it cannot be resumed. Start a new run.")
    elif plan.keys.seed >= 0:
        record.seed = plan.keys.seed
    lost_config = _lost_config(plan, record, folder)
    changed = [] if lost_config else _allowed_changes(plan, record, folder, saved)

    earlier = None
    if checkpoint and saved:
        earlier, saved = before_end(store, checkpoint, saved, plan.stages[saved.stage]) or (None, saved)

    begun = saved.stages if saved else []
    prepared = {} if changed else {each.name: each.changes for each in record.stages}
    ahead = [StageRecord(name=stage.name, changes=prepared.get(stage.name)) for stage in plan.stages[len(begun) :]]
    if not begun and all(change.key in ("devices", "num_nodes") for change in changed):
        ahead[0].first_processes = record.stages[0].first_processes if record.stages else None
    record.stages, record.best = begun + ahead, best_in(saved.ranking) if saved else None
    record.step = record.saved_step = saved.step if saved else 0
    first = first_unfinished_stage(plan, saved, changed)
    refuse_missing_starts(plan.stages[len(begun) :] if first < len(plan.stages) else ())
    if was_finished and first < len(plan.stages):
        held.enter_context(locked(folder))
        if _progress(read_record(folder)) != _progress(first_look):
            raise ConfigError(f"another process has just changed {folder}. Run the command again.")
    for path in replaced_starts(plan, begun if first == len(plan.stages) else ()):
        notice(f"{path} has changed since the run started from it. To start from it as it is, leave --resume out.")
    history = Mark() if saved is None else Mark(**saved.history) if saved.history else None
    applied = [f"The config has changed, and the change is applied: {change}" for change in changed]
    remarks = (*applied, *_other_version(record), *remarks_on(plan, hardware, folder, changed, saved, first))
    return ResumePoint(record, folder, checkpoint, first, remarks, history, lost_config, earlier)


def _other_version(record: RunRecord) -> list[str]:
    now = version("trainrig")
    if (before := record.versions.get("trainrig", now)) == now:
        return []
    return [f"The run was trained with trainrig {before}, and goes on with {now}. Its changelog says what differs."]


def hardware_facts(hardware: Hardware) -> dict[str, Any]:
    facts = {"accelerator": hardware.device.name, "processes": hardware.world.size, "torch": str(torch.__version__)}
    facts |= {"takes_turns": True} if hardware.takes_turns else {}
    return facts | ({"threads": torch.get_num_threads()} if hardware.device.name == "cpu" else {})


def is_length(change: Change) -> bool:
    return bool(_LENGTH.fullmatch(change.key))


def new_record(plan: Plan, run_id: str) -> RunRecord:
    return RunRecord(
        name=plan.keys.name,
        id=run_id,
        created=datetime.now(UTC).isoformat(timespec="microseconds"),
        seed=plan.keys.seed if plan.keys.seed >= 0 else new_seed(),
        stages=[StageRecord(name=stage.name) for stage in plan.stages],
    )


def _lost_config(plan: Plan, record: RunRecord, folder: Path) -> str | None:
    if config_file.intact_config(folder):
        return None
    text = as_yaml(repeatable_config(plan, record))
    if checksum(text.encode()) != record.config_checksum:
        return None
    notice(f"{folder / config_file.FILE} is damaged or missing. It held this very config, and is written again.")
    return text


def _allowed_changes(plan: Plan, record: RunRecord, folder: Path, saved: StageState | None) -> list[Change]:
    before = config_file.read_config(folder).plain()
    try:
        changed = changes(before, repeatable_config(plan, record), saved.stage if saved else -1, plan)
    except (ValueError, TypeError, AttributeError) as error:  # Unlike the plan, it has not been through the schema.
        raise config_file.damaged_config(folder, error_summary(error)) from error
    if saved:
        changed = with_moved_starts(changed, plan, saved.stages)
        if not any(name in saved.metrics for name, _ in watched(plan.stages[min(saved.stage, len(plan.stages) - 1)])):
            # No watcher has had a value yet, so the mode that one has asked for can still be given.
            changed = [replace(each, allowed=True) if _gives_mode(each) else each for each in changed]
        changed = [replace(each, allowed=True) if _spells_batch_out(each, saved) else each for each in changed]
        refuse_changes(folder, record, changed)
    return changed


def _spells_batch_out(change: Change, saved: StageState) -> bool:
    """Whether it sets `global_batch_size` to what the stage has had."""
    if not (found := re.fullmatch(r"(?:stages\[(\d+)]\.)?global_batch_size", change.key)):
        return False
    had = [each.global_batch_size for each in saved.stages]
    return change.new is not None and [change.new] == had[int(found[1] or 0) :][:1]


def _gives_mode(change: Change) -> bool:
    return change.old is None and bool(_MODE.fullmatch(change.key))


def before_end(
    store: CheckpointStore, last: Path, saved: StageState, stage: StagePlan
) -> tuple[Path, StageState] | None:
    """For a finished stage that is made longer: its state before `on_train_end`, or before the epoch that SWA adds."""
    if saved.end_reason or saved.length is None or not saved.stages[-1].has_reached_length:
        return None
    epoch = min(saved.epoch, saved.length["limits"][1] or saved.epoch)
    if not is_below_limits(stage, saved.stages[-1], epoch):
        return None
    if (found := previous_in_stage(store, last, saved.stage)) is None:
        return None
    place = attrgetter("step", "epoch", "position")
    return found if epoch < saved.epoch or place(found[1]) == place(saved) else None


def first_unfinished_stage(plan: Plan, saved: StageState | None, changed: list[Change]) -> int:
    if saved is None:
        return 0
    if saved.end_reason and saved.stages[-1].ended_by:
        return len(plan.stages)
    stage = plan.stages[saved.stage]
    keys = {change.key.removeprefix(f"stages[{stage.index}].") for change in changed}
    if keys & {"max_steps", "max_epochs"}:  # Otherwise a callback has taken it past its limit, as SWA does.
        _refuse_shortening(stage, saved)
    return stage.index if _has_work_left(stage, saved) else stage.index + 1


def _refuse_shortening(stage: StagePlan, saved: StageState) -> None:
    record = saved.stages[-1]
    limits = {
        "max_steps": (stage.keys.max_steps, _steps_counted(stage, record)),
        "max_epochs": (stage.max_epochs, record.epochs),
    }
    for key, (limit, taken) in limits.items():
        if limit and taken > limit:
            raise stage.error(
                f"the stage has taken {taken} {key[4:]} already, so it cannot be shortened to {limit}.", key
            )


def _has_work_left(stage: StagePlan, saved: StageState) -> bool:
    record = saved.stages[-1]
    if not record.has_reached_length:
        return record.ended_by is None
    return is_below_limits(stage, record, saved.epoch)


def _steps_counted(stage: StagePlan, record: StageRecord) -> int:
    """Towards `max_steps`. The records of trainrig 0.2 have no count of the optimizers' steps."""
    return (record.optimizer_steps if stage.keys.max_steps_counts == "optimizer_steps" else 0) or record.steps


def is_below_limits(stage: StagePlan, record: StageRecord, epochs: int) -> bool:
    has_steps_left = _steps_counted(stage, record) < (stage.keys.max_steps or math.inf)
    return has_steps_left and epochs < (stage.max_epochs or math.inf)


def remarks_on(
    plan: Plan, hardware: Hardware, folder: Path, changed: list[Change], saved: StageState | None, first: int
) -> tuple[str, ...]:
    remarks = []
    if edited := Source(plan, record_if_any(folder)).differences(folder / "source"):
        remarks.append(
            f"These files differ from the run's copy in source/, and are used as they are now: {listed(edited)}"
        )
    if run := plan.tree.origin.run:
        slots = [*plan.placed_slots(), (None, "strategy", hardware.strategy)]
        remarks += differences(run, plan.registry, slots)
    is_longer = saved and first == saved.stage and any(is_length(change) for change in changed)
    if saved and saved.closed_with and is_longer:
        remarks.append(
            f"Stage {saved.stages[-1].name} had ended with {saved.closed_with}, which a longer one would not have had "
            f"at step {saved.step}. That still counts for the best checkpoint."
        )
    now, before = hardware_facts(hardware), saved.hardware if saved else {}
    if is_in_turns := bool(saved and saved.took_turns and hardware.takes_turns):
        del now["processes"]
    if reasons := [f"{key} was {was}, and is {now[key]}" for key, was in before.items() if now.get(key, was) != was]:
        remarks.append(f"This resume is not bit-exact: {'; '.join(reasons)}.")
    elif saved and hardware.device.name != "cpu" and not is_in_turns and not plan.keys.trainer.get("deterministic"):
        remarks.append("This resume is bit-exact only if the device's kernels are: set trainer.deterministic.")
    return tuple(remarks)
