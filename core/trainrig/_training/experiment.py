"""A training run on one process: check, open the folder, then for each stage prepare, assemble and fit."""

import functools
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lightning.pytorch.loggers import Logger

from trainrig._assembly.construct import build
from trainrig._assembly.paths import with_absolute_paths
from trainrig._assembly.workshop import Workshop
from trainrig._checkpoints.writer import LAST
from trainrig._errors import ConfigError, Interrupted
from trainrig._hardware.resolve import Hardware
from trainrig._plan.plan import Plan
from trainrig._registry.catalogue import install_command
from trainrig._registry.contracts import RunInfo, StageChanges
from trainrig._reporting.journal import Journal
from trainrig._reporting.summary import summarise
from trainrig._runs import folder as folders
from trainrig._runs.atomic import write_text
from trainrig._runs.history import metrics_of, rewind_history
from trainrig._runs.record import Status, error_summary
from trainrig._terminal import notice, say
from trainrig._training import opening
from trainrig._training.containment import contained
from trainrig._training.preflight import check_targets, preflight
from trainrig._training.session import Session
from trainrig._training.signals import StopSignals
from trainrig._training.stage_run import StageRun
from trainrig._training.trial import prepare


def train(plan: Plan, hardware: Hardware, *, memo: Path, resume: bool, check: bool, profile: bool) -> Path:
    """`memo` gets the run's folder, so that a launcher's restart finds the same run."""
    world, began = hardware.world, time.monotonic()
    with contained(plan, hardware), ExitStack() as held:
        check_targets(plan)
        plan = with_absolute_paths(plan)
        parent = Path(plan.keys.work_dir) / plan.keys.name
        start = world.lead(
            lambda: opening.find_start(plan, hardware, _existing(plan, parent, memo, resume, check), held)
        )
        if start.folder and start.stage == len(plan.stages):
            world.lead(lambda: _report_finished(start))
            return start.folder

        shop = Workshop(plan, hardware, start.record.seed, throwaway=check)
        run = RunInfo(
            folder=parent,
            name=plan.keys.name,
            version="",
            id=start.record.id,
            seed=start.record.seed,
            device=hardware.device,
            resumed_step=start.record.step,
            config=opening.document(plan, start.record),
            monitor=plan.stages[-1].keys.checkpoint.monitor,
        )
        preflight(shop, plan.stages[start.stage :], run)
        if check and world.leads:
            parent = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="trainrig-"))) / "check" / "check"
        is_new = start.folder is None
        start = world.lead(lambda: _open_folder(plan, hardware, start, parent, None if check else memo, held))
        assert start.folder is not None
        run = replace(run, folder=start.folder, version=start.folder.name)

        with _session(shop, run, start, is_new, check, profile) as session:
            _train_stages(session, start)
        if world.leads:
            summarise(start.record, None if check else start.folder, time.monotonic() - began)
        world.barrier()
        return start.folder


def _train_stages(session: Session, start: opening.Start) -> None:
    shop, last = session.shop, start.checkpoint
    for stage in shop.plan.stages[start.stage :]:
        shop.release_data(keep=stage)
        record = session.record.stages[stage.index]
        if stage.prepares and record.changes is None:
            record.changes = prepare(shop, stage, session.run)
        stage_run = StageRun(session, stage, StageChanges(**record.changes or {}), last)
        stage_run.train()
        if stage_run.signal and stage is not shop.plan.stages[-1]:
            stage_run.stop()
        last = session.run.folder / "checkpoints" / LAST


def _existing(plan: Plan, parent: Path, memo: Path, resume: bool, check: bool) -> Path | None:
    if memo.is_file():
        return Path(memo.read_text())
    if check:
        return None
    if plan.keys.version is None:
        return folders.newest(parent) if resume else None
    folder = parent / plan.keys.version
    if resume and (folder / "run.json").is_file():
        return folder
    folders.refuse_existing(folder)
    return None


def _report_finished(start: opening.Start) -> None:
    assert start.folder is not None
    if start.record.status != "finished":  # It was killed just after its last checkpoint.
        start.record.status, start.record.error = "finished", None
        for row in rewind_history(start.folder, start.record.step):
            start.record.metrics.update(metrics_of(row))
        start.record.write(start.folder)
    how = "It stopped early." if start.record.stages[-1].ended_by == "early stop" else "To go on, raise its length."
    say(f"{start.folder} has already finished, at step {start.record.step}. Nothing was changed. {how}")


def _open_folder(
    plan: Plan, hardware: Hardware, start: opening.Start, parent: Path, memo: Path | None, held: ExitStack
) -> opening.Start:
    if start.folder is None:
        start.folder = opening.create_folder(plan, hardware, start.record, parent)
        held.enter_context(folders.locked(start.folder))
        say(f"Training {start.folder} on {hardware}" if memo else f"Checking {plan.keys.name} on {hardware}")
    else:
        say(f"Resuming {start.folder} from step {start.record.step} on {hardware}")
        for remark in start.remarks:
            notice(remark)
        start.checkpoint = start.checkpoint and opening.mend_last(start.checkpoint)
        start.record.hardware = opening.hardware_facts(hardware)
        rows = rewind_history(start.folder, start.record.step)
        start.record.metrics = {name: value for row in rows for name, value in metrics_of(row).items()}
    if memo:
        write_text(memo, str(start.folder))
    return start


@contextmanager
def _session(
    shop: Workshop, run: RunInfo, start: opening.Start, is_new: bool, check: bool, profile: bool
) -> Iterator[Session]:
    """Holds the loggers and the signal handlers, and records how the run ends."""
    plan, world, record = shop.plan, shop.hardware.world, start.record
    signals, session = StopSignals(alone=world.size == 1), None

    @functools.cache
    def commit() -> None:
        record.status, record.error = "running", None
        if world.leads and not is_new:
            opening.describe_run(plan, shop.hardware, record, run.folder)

    def stop_now(number: int) -> None:
        raise Interrupted(number, str(run.folder), record.saved_step)

    def finish(status: Status, error: BaseException | None = None) -> None:
        if world.leads:
            summary = error_summary(error) if error else None
            metrics = session.journal.latest if session else record.metrics
            record.status, record.error, record.metrics = status, summary, metrics
            try:
                record.write(run.folder)
            except OSError as trouble:
                if error is None:
                    raise
                notice(f"run.json could not be updated: {trouble.strerror}.")  # The first error matters more.

    with signals.installed(stop_now):
        try:
            loggers = _loggers(plan, run) if world.leads else []
            journal = Journal(run, [] if check else loggers, writes=world.leads)
            journal.latest.update(record.metrics)
            session = Session(shop, run, record, journal, signals, commit, check, profile)
            with journal.open():
                yield session
                signals.deferred = True  # There is nothing left to stop.
        except (Interrupted, KeyboardInterrupt):
            finish("interrupted")
            if session and session.stopped_together:
                world.barrier()  # Once any rank exits, its launcher ends the others.
            raise
        except BaseException as error:
            if not isinstance(error, ConfigError) or (session and session.has_trained):
                finish("failed", error)
            elif is_new and world.leads:
                folders.discard(run.folder)
            raise
        finish("finished")


def _loggers(plan: Plan, run: RunInfo) -> list[Logger]:
    if plan.tree.get("loggers") is None and not plan.loggers:
        known = next((plugin for plugin in plan.registry.plugins if plugin.name == "tensorboard"), None)
        fix = f"its plugin is {known.status}: {known.detail}" if known else install_command("tensorboard")
        notice(f"Metrics go to metrics.jsonl only. For TensorBoard: {fix}")
    return [build(slot, plan.roots, run=lambda: run) for slot in plan.loggers]
