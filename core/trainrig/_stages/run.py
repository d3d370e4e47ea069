"""A whole training run, as each rank goes through it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Callback, Checkpoint

from trainrig._base.errors import ConfigError, OutOfTime, StoppedOnRequest, listed
from trainrig._base.terminal import say, show_profile
from trainrig._build.hardware import Hardware
from trainrig._build.objects import RunObjects
from trainrig._build.setup import StageSetup, build_callbacks
from trainrig._build.store import build_store, reading_once
from trainrig._build.targets import check_targets, with_absolute_paths
from trainrig._build.time_limit import TimeLimit
from trainrig._build.trainer import mention_tensor_cores
from trainrig._checkpoints.store import LAST, CheckpointStore
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.runs.request import RunRequest
from trainrig._config.runs.source import Source
from trainrig._config.runs.start_files import start_fingerprint
from trainrig._folder import seeds
from trainrig._folder.history import latest_metrics, rewind_history
from trainrig._folder.locks import lock_held_here, locked
from trainrig._processes.supervision import Supervision, supervised
from trainrig._ranks.folders import share_folder
from trainrig._registry.contracts import StageChanges
from trainrig._registry.loading import edited_since_import
from trainrig._stages.branch_point import find_branch_point
from trainrig._stages.first_builds import FirstBuilds
from trainrig._stages.length import Counters
from trainrig._stages.monitor import known_modes
from trainrig._stages.preflight import preflight
from trainrig._stages.process_state import process_state_kept
from trainrig._stages.reporting.summary import summarise
from trainrig._stages.resume_point import ResumePoint, find_resume_point, new_record
from trainrig._stages.run_folder import open_folder, report_finished, run_info
from trainrig._stages.session import Session, open_session
from trainrig._stages.stage import TrainingStage
from trainrig._stages.stage_start import StageStart
from trainrig._stages.trial import prepare
from trainrig._trainer.reporting.profile import StepProfiler
from trainrig._trainer.reporting.services import UNSENT

Probe = Callable[[Session, StagePlan], Callback]
"""How `verify` adds its tracing callback to each stage. It is called before anything else is done for the stage."""

_BATCHES_VALIDATED_IN_CHECK = 3


def train(plan: Plan, hardware: Hardware, *, request: RunRequest, probe: Probe | None = None) -> Path:
    world, began = hardware.world, time.monotonic()
    if request.end_told and world.is_rank_zero:  # A launcher has started the run again.
        request.end_told.unlink(missing_ok=True)
    with (
        process_state_kept(plan, hardware),
        supervised(plan.keys.stall_seconds, world) as supervision,
        ExitStack() as held,
    ):
        check_targets(plan)
        _refuse_stale_imports(plan)
        plan = with_absolute_paths(plan)
        store, work_dir = build_store(plan), plan.work_dir
        point = world.on_rank_zero(lambda: _starting_point(plan, hardware, store, request, held))
        seeds.publish(point.record.seed)
        if point.folder and point.stage == len(plan.stages):
            _close_finished_run(plan, hardware, store, point, request, supervision, held)
            return point.folder

        objects = RunObjects(plan, hardware, point.record.seed, store, throwaway=request.is_check)
        run, stages = run_info(plan, hardware, point.record, Path(), "train"), plan.stages[point.stage :]
        first = FirstBuilds(objects, point.record)
        preflight(objects, stages, run, first)
        mention_tensor_cores(plan, hardware)

        opened = world.on_rank_zero(lambda: open_folder(objects, point, request, held))
        run, last = run_info(plan, hardware, opened.record, opened.folder, request.purpose), opened.checkpoint
        first.record = opened.record  # The other ranks have been sent a copy.
        share_folder(run.folder, work_dir, world)
        try:
            with (
                open_session(objects, run, opened.record, request, supervision, is_new=point.folder is None) as session,
                session.watchdog.sharing(run.folder),
            ):
                for stage in stages:
                    session.events.stage_started(stage.name)
                    if stage is not stages[0]:
                        share_folder(run.folder, work_dir, world)
                    if hardware.shards and stage is not stages[0]:
                        objects.renew_model()
                    start = StageStart(objects, stage, last, is_model_new=hardware.shards or stage is stages[0])
                    end_reason, signal = _train_stage(session, stage, start, began, probe, first)
                    if end_reason:
                        break
                    if signal and stage is not stages[-1]:
                        raise session.interruption(signal)
                    last = run.folder / "checkpoints" / LAST
        except (OutOfTime, StoppedOnRequest) as stop:
            if world.is_rank_zero:
                say(stop, stderr=True)
        else:
            if world.is_rank_zero:
                summarise(opened.record, None if request.is_check else run.folder, time.monotonic() - began)
        world.barrier()
        return run.folder


def check_imports(plan: Plan, check_hardware: Callable[[Plan], object]) -> None:
    """The checks that build nothing. Afterwards, all that `train` needs has been imported."""
    check_targets(plan)
    check_hardware(plan)


def _refuse_stale_imports(plan: Plan) -> None:
    if edited := edited_since_import(Source(plan).files):
        raise ConfigError(
            f"{listed(edited)} was edited after this process had imported it, so the run would train other code than "
            "it records. Restart Python, or use importlib.reload."
        )


def _starting_point(
    plan: Plan, hardware: Hardware, store: CheckpointStore, request: RunRequest, held: ExitStack
) -> ResumePoint:
    # Only a launcher starts a request twice, and then the run may have been made by the first attempt.
    if folder := request.folder() if hardware.launcher else request.resumed:
        return find_resume_point(plan, hardware, reading_once(store), folder, held)
    if request.branch_of:
        return find_branch_point(plan, hardware, store, request)
    return ResumePoint(new_record(plan, request.new_id))


def _lock_if_unsent(folder: Path, held: ExitStack) -> bool:
    """Whether a logger's service lacks some rows. A finished run has not been locked so far."""
    if (has_unsent := (folder / UNSENT).exists()) and lock_held_here(folder) is None:
        held.enter_context(locked(folder))
    return has_unsent


def _close_finished_run(
    plan: Plan,
    hardware: Hardware,
    store: CheckpointStore,
    point: ResumePoint,
    request: RunRequest,
    supervision: Supervision,
    held: ExitStack,
) -> None:
    """A resume has found no work left. A kill or a logger's outage may still have come after the last checkpoint."""
    world, folder, record = hardware.world, point.folder, point.record
    assert folder is not None
    has_unsent = world.on_rank_zero(partial(_lock_if_unsent, folder, held))
    if world.is_rank_zero and record.status != "finished":
        record.metrics |= latest_metrics(rewind_history(folder, record.step, point.history))
    if has_unsent or record.status != "finished":
        objects = RunObjects(plan, hardware, record.seed, store)
        run = run_info(plan, hardware, record, folder, request.purpose)
        with open_session(objects, run, record, request, supervision, is_new=False):
            pass  # On closing, it records the run as finished and tells the loggers and listeners.
    world.on_rank_zero(lambda: report_finished(point))
    if has_unsent and world.is_rank_zero and not (folder / UNSENT).exists():
        say("Its loggers have now been sent the rest.")


def _train_stage(
    session: Session, plan: StagePlan, start: StageStart, began: float, probe: Probe | None, first: FirstBuilds
) -> tuple[str | None, int]:
    """Returns a plugin's reason to end the run, and the signal that has come."""
    probes = [probe(session, plan)] if probe else []
    objects, records = session.objects, session.record.current.stages
    objects.release_data(keep=plan)
    record, earlier = records[plan.index], records[: plan.index]
    if record.changes is None:
        with session.watchdog.lenient():
            record.changes = prepare(objects, plan, session.run)
    if plan.weights and not start.resumed:
        record.start_from = objects.hardware.world.on_rank_zero(partial(start_fingerprint, plan.weights.path))
    counters = Counters(sum(each.steps for each in earlier), sum(each.epochs for each in earlier))
    if start.resumed:
        counters.steps, counters.epochs_begun = record.steps, record.epochs
    profiler = (
        StepProfiler(objects.hardware.device.name != "cpu", session.loggers) if session.request.profiles else None
    )
    callbacks = build_callbacks(objects.plan, plan, session.run) + probes
    start.keep_splits()
    objects.observe_model(plan, session.run.folder)
    setup = StageSetup(
        objects,
        plan,
        session.run,
        StageChanges(**record.changes or {}),
        load_weights=start.load_weights,
        callbacks=[each for each in callbacks if not (session.is_check and isinstance(each, Checkpoint))],
        loggers=session.loggers.shown,
        spare_logger=session.loggers.spare,
        forced=_forced_arguments(session, plan, profiler),
        steps_before=counters.steps_before,
        epochs_before=counters.epochs_before,
        first_processes=first.processes,
        first_size=first.batch_size(plan, start.resumed),
        is_divided=first.is_divided(plan),
    )
    start.take_over(setup.module, setup.trainer)
    session.record.trainer = setup.trainer
    stage, steps_at_start = TrainingStage(session, setup, start, counters, first), counters.steps
    if not session.is_check:
        stage.stopping.time_limit = _time_limit(setup, began)
    try:
        stage.train()
    finally:
        session.record.trainer = None
        if session.record.has_trained and setup.trainer.lightning_module is not None:
            session.record.current.modes |= known_modes(setup.trainer, objects.plan, plan, session.metrics_log.latest)
        if profiler and objects.hardware.world.is_rank_zero and counters.steps > steps_at_start:
            show_profile(f"stage {plan.name}", counters.steps - steps_at_start, profiler.seconds())
    return stage.stopping.end_reason, stage.stopping.signal


def _time_limit(setup: StageSetup, began: float) -> TimeLimit | None:
    """The top level's `max_time` spans the stages. A stage's own counts from the start of its training."""
    limit = next((each for each in setup.trainer.callbacks if isinstance(each, TimeLimit)), None)
    if limit and setup.stage.keys.trainer.get("max_time") == setup.objects.plan.keys.trainer.get("max_time"):
        limit.since = began
    return limit


def _forced_arguments(session: Session, plan: StagePlan, profiler: StepProfiler | None) -> dict[str, Any]:
    forced: dict[str, Any] = {}
    if session.is_check and plan.keys.trainer.get("limit_val_batches") != 0:
        forced["limit_val_batches"] = _BATCHES_VALIDATED_IN_CHECK
    if profiler and plan.keys.trainer.get("profiler"):
        raise plan.error("--profile takes the place of this profiler. Use one.", "trainer", "profiler")
    return forced | ({"profiler": profiler} if profiler else {})
