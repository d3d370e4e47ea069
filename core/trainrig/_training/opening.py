"""Rank 0's work on the run folder before training: finding the run to resume, or making a new one."""

import platform
import shutil
import subprocess
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from importlib_metadata import version

from trainrig._checkpoints.reading import SECTION, newest_sound, read_own
from trainrig._checkpoints.writer import LAST, duplicate
from trainrig._config.read import read_file
from trainrig._config.record import as_yaml, live_keys
from trainrig._errors import ConfigError, listed
from trainrig._hardware.resolve import Hardware
from trainrig._plan.plan import Plan, StagePlan
from trainrig._runs import folder as folders
from trainrig._runs.atomic import write_text
from trainrig._runs.changes import Change, changes
from trainrig._runs.record import Best, RunRecord, StageRecord, read_record
from trainrig._runs.source import Source


@dataclass
class Start:
    """Where training begins. Every rank gets a copy."""

    record: RunRecord
    folder: Path | None = None
    checkpoint: Path | None = None
    stage: int = 0
    """The first stage with work left."""
    remarks: list[str] = field(default_factory=list)


def find_start(plan: Plan, hardware: Hardware, folder: Path | None, held: ExitStack) -> Start:
    """Changes nothing on disk. `held` takes the lock of a run that has work left."""
    if folder is None:
        seed = plan.keys.seed if plan.keys.seed >= 0 else uuid.uuid4().int % 2**31
        created = datetime.now(UTC).isoformat(timespec="microseconds")
        record = RunRecord(name=plan.keys.name, id=uuid.uuid4().hex[:12], created=created, seed=seed)
        record.stages = [StageRecord(name=stage.name) for stage in plan.stages]
        return Start(record)

    was_finished = read_record(folder).status == "finished"
    if not was_finished:
        held.enter_context(folders.locked(folder))
    record, checkpoint = read_record(folder), newest_sound(folder / "checkpoints")
    if checkpoint is None and was_finished:  # They were cleared away afterwards.
        return Start(record, folder, stage=len(plan.stages))
    if checkpoint is None and record.saved_step:
        raise ConfigError(f"{folder} has lost its checkpoints, so it cannot be resumed. Start a new run.")
    saved: dict[str, Any] = (
        read_own(checkpoint, verify=False)[SECTION] if checkpoint else {"stage": -1, "step": 0, "stages": []}
    )
    if plan.keys.seed >= 0 and checkpoint is None:
        record.seed = plan.keys.seed
    found = changes(read_file(folder / "config.yaml").plain(), document(plan, record), saved["stage"])
    if checkpoint and (refused := [change for change in found if not change.allowed]):
        raise ConfigError(
            f"{folder} cannot be resumed with these changes:",
            *(f"  {change}" for change in refused),
            "Undo them, or start a new run from its weights: without --resume, and with start_from.",
        )

    begun = [StageRecord(**each) for each in saved["stages"]]
    prepared = {} if found else {each.name: each.changes for each in record.stages}
    ahead = [StageRecord(name=stage.name, changes=prepared.get(stage.name)) for stage in plan.stages[len(begun) :]]
    record.stages, record.step, record.saved_step = begun + ahead, saved["step"], saved["step"]
    record.best = _best_in(checkpoint)
    first = saved["stage"] + (not begun or not _has_work_left(plan.stages[saved["stage"]], begun[-1], saved))
    if was_finished and first < len(plan.stages):
        held.enter_context(folders.locked(folder))
    return Start(record, folder, checkpoint, first, _remarks(plan, hardware, folder, found, saved))


def create_folder(plan: Plan, hardware: Hardware, record: RunRecord, parent: Path) -> Path:
    def fill(folder: Path) -> None:
        (folder / "checkpoints").mkdir()
        describe_run(plan, hardware, record, folder)
        record.write(folder)

    return folders.create(parent, plan.keys.version, fill)


def describe_run(plan: Plan, hardware: Hardware, record: RunRecord, folder: Path) -> None:
    """Write config.yaml and source/, and note in the record what the run is now running on."""
    source, copy = Source(plan), folder / "source"
    if copy.is_dir() and source.differences(copy):
        earlier = folder / f"source-until-step{record.step}"
        shutil.rmtree(copy) if earlier.exists() else copy.rename(earlier)
    source.copy_to(copy)
    write_text(folder / "config.yaml", as_yaml(document(plan, record)))
    record.source_root = str(source.root) if source.root else None
    record.live_objects = live_keys(plan.tree)
    record.hardware = hardware_facts(hardware)
    record.versions = {name: version(name) for name in ("trainrig", "torch", "lightning", "torchmetrics", "numpy")}
    record.versions["python"] = platform.python_version()
    record.plugins = {plugin.name: plugin.version for plugin in plan.registry.plugins if plugin.status == "ok"}
    record.git_commit = _git_commit(plan.roots[0] if plan.roots else Path.cwd())


def mend_last(checkpoint: Path) -> Path:
    """After a fallback, put the damaged last.ckpt aside, so that it never becomes previous.ckpt."""
    last = checkpoint.with_name(LAST)
    if checkpoint != last:
        if last.exists():
            last.replace(last.with_name(f"{LAST}.damaged"))
        duplicate(checkpoint, last, link=False)
    return last


def document(plan: Plan, record: RunRecord) -> dict[str, Any]:
    """The config from which training repeats the run, as a new version."""
    return plan.document() | {"version": None, "seed": plan.keys.seed if plan.keys.seed >= 0 else record.seed}


def hardware_facts(hardware: Hardware) -> dict[str, Any]:
    facts = {
        "accelerator": hardware.device.name,
        "processes": hardware.world.size,
        "torch": str(torch.__version__),
    }
    return facts | ({"threads": torch.get_num_threads()} if hardware.device.name == "cpu" else {})


def _has_work_left(stage: StagePlan, record: StageRecord, saved: Mapping[str, Any]) -> bool:
    limits = {
        "max_steps": (stage.keys.max_steps, record.steps),
        "max_epochs": (stage.max_epochs, record.epochs),
    }
    for key, (limit, taken) in limits.items():
        if limit and taken > limit:
            raise stage.error(f"the stage has taken {taken} already, so it cannot be shortened to {limit}.", key)
    if record.ended_by not in limits:
        return record.ended_by is None
    return stage.keys.max_steps != record.steps and stage.max_epochs != saved["epoch"]


def _remarks(plan: Plan, hardware: Hardware, folder: Path, found: list[Change], saved: Mapping[str, Any]) -> list[str]:
    remarks = [f"The config has changed, and the change is applied: {change}" for change in found]
    if edited := Source(plan).differences(folder / "source"):
        remarks.append(
            f"These files differ from the run's copy in source/, and are used as they are now: {listed(edited)}"
        )
    facts = hardware_facts(hardware)
    reasons = [
        f"{key} was {was}, and is {facts[key]}"
        for key, was in saved.get("hardware", {}).items()
        if facts.get(key, was) != was
    ]
    if reasons:
        remarks.append(f"This resume is not bit-exact: {'; '.join(reasons)}.")
    elif saved["step"] and hardware.device.name != "cpu" and not plan.keys.trainer.get("deterministic"):
        remarks.append("This resume is bit-exact only if the device's kernels are: set trainer.deterministic.")
    return remarks


def _git_commit(folder: Path) -> str | None:
    if shutil.which("git") is None:
        return None
    answer = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=False)
    return answer.stdout.strip() if answer.returncode == 0 else None


def _best_in(checkpoint: Path | None) -> Best | None:
    best = read_own(checkpoint, verify=False)[SECTION]["ranking"]["best"] if checkpoint else None
    return Best(**best) if best else None
