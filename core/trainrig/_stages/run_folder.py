"""Rank 0's work on the run folder before training: making a new one, or rewinding one to its checkpoint."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice, say
from trainrig._build.hardware import Hardware
from trainrig._build.objects import RunObjects
from trainrig._checkpoints.reading import as_last, intact_copy
from trainrig._checkpoints.store import BEST, LAST, CheckpointStore
from trainrig._checkpoints.top_k import ranked_name
from trainrig._config.plan.plan import Plan
from trainrig._config.record import as_yaml, live_keys
from trainrig._config.runs import config_file
from trainrig._config.runs.components import note_components
from trainrig._config.runs.config_file import repeatable_config
from trainrig._config.runs.parent import last_place
from trainrig._config.runs.provenance import note_provenance
from trainrig._config.runs.request import RunRequest
from trainrig._config.runs.source import Source, keep_source
from trainrig._folder import folder as folders
from trainrig._folder.atomic import clear_partials, write_text
from trainrig._folder.history import latest_metrics, rewind_history
from trainrig._folder.locks import locked
from trainrig._folder.record import Best, RunRecord, checksum, is_record_sound, read_record
from trainrig._folder.scratch import scratch_folder
from trainrig._folder.storage import address_of
from trainrig._registry.contracts import Purpose, RunInfo, stand_in
from trainrig._stages.resume_point import ResumePoint, hardware_facts


@dataclass(frozen=True)
class OpenFolder:
    folder: Path
    record: RunRecord
    checkpoint: Path | None = None


def run_info(plan: Plan, hardware: Hardware, record: RunRecord, folder: Path, purpose: Purpose) -> RunInfo:
    run = RunInfo(
        folder=folder,
        name=plan.keys.name,
        version=folder.name,
        id=record.id,
        seed=record.seed,
        device=hardware.device,
        resumed_step=record.step,
        config=repeatable_config(plan, record),
        monitor=plan.stages[-1].keys.checkpoint.monitor,
    )
    return run if purpose == "train" else stand_in(run, purpose, record.id)


def open_folder(objects: RunObjects, point: ResumePoint, request: RunRequest, held: ExitStack) -> OpenFolder:
    plan, hardware, record = objects.plan, objects.hardware, point.record
    if point.folder is None:
        parent = request.parent
        if request.purpose == "check":
            parent = held.enter_context(scratch_folder()) / "check" / "check"
        folder = _create(objects, point, parent)
        held.enter_context(locked(folder))
        record.inode = folder.stat().st_ino  # A job's folder was there before its draft.
        if record.parent:
            say(f"Training {address_of(folder)} on {hardware}, from step {record.step} of {record.parent.folder}")
            for line in point.account:
                say(f"  {line}")
            for remark in point.remarks:
                notice(remark)
            return OpenFolder(folder, record, folder / "checkpoints" / LAST)
        doing = f"Checking {plan.keys.name}" if request.is_check else f"Training {address_of(folder)}"
        say(f"{doing} on {hardware}")
        return OpenFolder(folder, record)
    say(f"Resuming {address_of(point.folder)} from step {record.step} on {hardware}")
    for remark in point.remarks:
        notice(remark)
    record.hardware = hardware_facts(hardware)
    record.metrics = latest_metrics(rewind_history(point.folder, record.step, point.history))
    try:
        place = last_place(point.folder)
        folders.settle_identity(point.folder, record, request.new_id, place.parent if place else None)
        clear_partials(point.folder)
        clear_partials(point.folder / "checkpoints")
        if record.best:
            _mend_best(objects.store, point.folder / "checkpoints" / BEST, record.best)
        last = point.checkpoint and as_last(objects.store, point.checkpoint)
        return OpenFolder(point.folder, record, point.before_end or last)
    except OSError as error:
        raise ConfigError(f"cannot write to {point.folder}: {error.strerror}. Mend that, then resume.") from error


def report_finished(point: ResumePoint) -> None:
    folder, record = point.folder, point.record
    assert folder is not None
    if not is_record_sound(folder) or read_record(folder).identity() != record.identity():
        record.write(folder)
    if point.lost_config:
        write_text(folder / config_file.FILE, point.lost_config)
    how = "To go on, raise its length." if record.stages[-1].has_reached_length else "It stopped early."
    say(f"{address_of(folder)} has already finished, at step {record.step}. Nothing was changed. {how}")


def describe_run(objects: RunObjects, record: RunRecord, folder: Path) -> None:
    """Write config.yaml and source/, and note in the record what the run is now running on."""
    plan, hardware = objects.plan, objects.hardware
    note_components(plan, record, objects.slots_in_use())
    keep_source(Source(plan, record), record, folder)
    config = as_yaml(repeatable_config(plan, record))
    write_text(folder / config_file.FILE, config)
    record.config_checksum = checksum(config.encode())
    record.live_objects = live_keys(plan.tree)
    record.hardware = hardware_facts(hardware)
    note_provenance(plan, record, folder)


def _create(objects: RunObjects, point: ResumePoint, parent: Path) -> Path:
    plan, record = objects.plan, point.record

    def fill(folder: Path) -> None:
        (folder / "checkpoints").mkdir()
        if point.inheritance:
            try:
                record.metrics = point.inheritance.write(objects.store, folder)
            except OSError as error:
                raise ConfigError(f"cannot copy the parent's state into {parent}: {error.strerror}.") from error
        describe_run(objects, record, folder)
        folders.place_after_others(record, parent)
        record.write(folder)

    return folders.create(parent, plan.keys.version, fill)


def _mend_best(store: CheckpointStore, file: Path, best: Best) -> None:
    sound = intact_copy(store, file, ranked_name(best.stage, best.step))
    if sound is None:
        notice(
            f"{file} is damaged or missing, and no other file has step {best.step}. Only a better score replaces it."
        )
        if file.exists():  # Loggers and `ckpt_path="best"` would take it by its name.
            file.replace(file.with_name(f"{BEST}.damaged"))
    elif sound != file:
        store.copy(sound, file)
