"""What all stages of a run report to in one process, from opening its loggers to recording how it ended."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule

from trainrig._base.errors import ConfigError, Interrupted, OutOfTime, RunFailed
from trainrig._base.terminal import notice
from trainrig._build.loggers import build_loggers, silent_loggers
from trainrig._build.objects import RunObjects
from trainrig._checkpoints.hyperparameters import loggable
from trainrig._config.plan.plan import Plan
from trainrig._config.record import flattened
from trainrig._config.runs.request import RunRequest
from trainrig._config.schema import RECORDS
from trainrig._folder.attempts import AttemptLog
from trainrig._folder.record import RunRecord, Status
from trainrig._folder.requests import Inbox
from trainrig._folder.storage import address_of, upload
from trainrig._lightning.results import wants_hyperparameters_logged
from trainrig._processes.signals import OUT_OF_TIME, StopSignals
from trainrig._processes.stalls import Watchdog
from trainrig._processes.supervision import Supervision
from trainrig._registry.catalogue import install_command
from trainrig._registry.contracts import RunInfo
from trainrig._stages import first_failure
from trainrig._stages.record_keeper import RecordKeeper
from trainrig._trainer.reporting.events import Events
from trainrig._trainer.reporting.loggers import Loggers
from trainrig._trainer.reporting.metrics_log import MetricsLog

_NOT_HYPERPARAMETERS = ("work_dir", "version", "python_path", "plugins", "required_plugins", "loggers", *RECORDS)


@dataclass(frozen=True)
class Session:
    objects: RunObjects
    run: RunInfo
    record: RecordKeeper
    loggers: Loggers
    metrics_log: MetricsLog
    signals: StopSignals
    watchdog: Watchdog
    events: Events
    request: RunRequest
    inbox: Inbox
    attempt: AttemptLog

    @property
    def is_check(self) -> bool:
        return self.request.is_check

    def interruption(self, signal: int) -> Interrupted:
        self.signals.leaving()
        kind = OutOfTime if signal == OUT_OF_TIME else Interrupted
        return kind(signal, address_of(self.run.folder), self.record.current.saved_step)


@contextmanager
def open_session(
    objects: RunObjects, run: RunInfo, record: RunRecord, request: RunRequest, supervision: Supervision, *, is_new: bool
) -> Iterator[Session]:
    world, status_before = objects.hardware.world, record.status
    keeper, signals, abort = RecordKeeper(record, objects, run, is_new=is_new), supervision.signals, supervision.abort
    manager = objects.plan.registry.manager
    events = Events(manager, run, device_index=objects.hardware.index, is_rank_zero=world.is_rank_zero)
    attempt = AttemptLog(run.folder, record.step, request.asked_at, is_rank_zero=world.is_rank_zero)

    def tell_end(status: Status, error: BaseException | None) -> None:
        events.run_ended(status, error)
        if request.end_told and events.has_told_end and world.is_rank_zero:
            with suppress(OSError):  # On a full disk, they hear it twice.
                request.end_told.touch()

    def finish(status: Status, cause: BaseException | None = None) -> None:
        attempt.end(status, cause)
        error = cause if status == "failed" else None
        keeper.finish(status, error)
        try:
            upload(run.folder, is_patient=status == "finished")  # Before any rank exits, or anybody is told.
        except RunFailed as trouble:
            if status != "failed":
                status, error = "failed", trouble
                raise
        finally:
            tell_end(status, error)

    def stop_now(number: int) -> None:
        raise Interrupted(number, address_of(run.folder), record.saved_step)

    def record_abort(error: BaseException) -> None:
        if record.status == "finished":  # What hangs comes after the run's end, or before a longer one has begun.
            return
        finish("interrupted" if isinstance(error, Interrupted) else "failed", error)

    if world.is_rank_zero:
        first_failure.forget(run.folder)
    abort.record = record_abort
    abort.place = lambda: (address_of(run.folder), record.saved_step)
    with signals.installed(stop_now):
        try:
            loggers = _loggers(objects, run, request.is_check)
            log = keeper.metrics_log = MetricsLog(run.folder, loggers, record.metrics, is_rank_zero=world.is_rank_zero)
            inbox = Inbox()
            listening = inbox.listening(run.folder) if world.is_rank_zero else nullcontext()
            with abort.raised(), log.open(), loggers.open(_hyperparameters(objects, run)), listening:
                events.run_started()
                yield Session(
                    objects,
                    run,
                    keeper,
                    loggers,
                    log,
                    signals,
                    supervision.watchdog,
                    events,
                    request,
                    inbox,
                    attempt,
                )
                signals.defer()  # There is nothing left to stop.
                signals.leaving()
        except (Interrupted, KeyboardInterrupt) as stop:
            finish("interrupted", stop)
            if isinstance(stop, Interrupted) and stop is not abort.error:
                world.barrier()  # Once any rank exits, its launcher ends the others.
            raise
        except BaseException as error:
            is_refusal = isinstance(error, ConfigError) and not keeper.has_trained
            if is_refusal and not is_new:  # The run stays as it was.
                attempt.withdraw()
                tell_end("interrupted" if status_before == "running" else status_before, error)
                raise
            if cause := first_failure.exchange(run.folder, world, error):
                finish("failed", cause)
                raise cause from error
            finish("failed", error)
            if is_refusal and world.is_rank_zero:
                request.discard(run.folder)
            raise
        finish("finished")


def _loggers(objects: RunObjects, run: RunInfo, is_check: bool) -> Loggers:
    plan, is_rank_zero = objects.plan, objects.hardware.world.is_rank_zero
    _mention_if_no_default(plan)
    built = build_loggers(plan, run, is_rank_zero=is_rank_zero)
    return Loggers(run, silent_loggers(plan, run) if is_check else built, is_rank_zero=is_rank_zero)


def _mention_if_no_default(plan: Plan) -> None:
    if plan.tree.get("loggers") is None and not plan.loggers:
        known = next((plugin for plugin in plan.registry.plugins if plugin.name == "tensorboard"), None)
        fix = f"its plugin is {known.status}: {known.detail}" if known else install_command("tensorboard")
        if known and known.status == "ok":  # The run began without it.
            fix = "loggers=[tensorboard]"
        notice(f"Metrics go to metrics.jsonl only. For TensorBoard: {fix}")


def _hyperparameters(objects: RunObjects, run: RunInfo) -> dict[str, Any]:
    """The config by dotted key, and what the module has given to `save_hyperparameters`."""
    settings = flattened({key: value for key, value in run.config.items() if key not in _NOT_HYPERPARAMETERS})
    model = objects.model
    if not isinstance(model, LightningModule) or objects.plan.stages[0].turns_off("enable_autolog_hparams"):
        return settings
    return loggable(model) | settings if wants_hyperparameters_logged(model) else settings
