"""Keeps run.json up to date while a run trains. Every rank has the record, and rank 0 writes it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from trainrig._base.errors import RunFailed
from trainrig._base.terminal import notice
from trainrig._build.objects import RunObjects
from trainrig._checkpoints.store import Destination
from trainrig._checkpoints.users_files import kept_by_users
from trainrig._config.runs.components import usages
from trainrig._config.runs.config_file import keep_spare
from trainrig._config.runs.source import Source, keep_source
from trainrig._folder.folder import check_is_own
from trainrig._folder.record import Best, RunRecord, Status, error_summary
from trainrig._registry.contracts import RunInfo
from trainrig._stages.length import Counters
from trainrig._stages.run_folder import describe_run
from trainrig._trainer.reporting.metrics_log import MetricsLog

_SECONDS_BETWEEN_WRITES = 2


class RecordKeeper:
    def __init__(self, record: RunRecord, objects: RunObjects, run: RunInfo, *, is_new: bool) -> None:
        self.current = record
        self.metrics_log: MetricsLog | None = None
        self.trainer: Trainer | None = None
        self.has_trained = False
        self._objects, self._folder = objects, run.folder
        self._is_rank_zero, self._is_described = objects.hardware.world.is_rank_zero, is_new
        self._written_at = float("-inf")
        self._source: Source | None = None

    def stage_started(self, index: int, total_steps: int | None) -> None:
        """All checks have passed. Until now, a resume that is refused has left the run's description alone."""
        record, stage = self.current, self.current.stages[index]
        stage.total_steps, stage.ended_by = total_steps, None
        record.status, record.error, record.requested_stop = "running", None, None
        if self._is_rank_zero and not self._is_described:
            with self._writing():
                keep_spare(self._folder)  # It stands in if a kill comes between the new config and its checksum.
                describe_run(self._objects, record, self._folder)
        elif self._is_rank_zero:  # The stage's objects are built by now.
            record.components = usages(self._objects.plan, record, self._objects.slots_in_use())
        if self._is_rank_zero and self._source is None:
            self._source = Source(self._objects.plan, record)
            if self._source.checksums() != record.source_checksums:
                with self._writing():
                    keep_source(self._source, record, self._folder)
        self._is_described = True
        self.write()
        if self._is_rank_zero:
            with self._writing():
                keep_spare(self._folder)

    def stage_reached(self, index: int, counters: Counters, ended_by: str | None = None) -> None:
        record, stage = self.current, self.current.stages[index]
        stage.steps, stage.epochs, stage.ended_by = counters.steps, counters.epochs_begun, ended_by
        stage.optimizer_steps, record.step = counters.optimizer_steps, counters.run_step
        if self._source and self._source.catch_up():  # Training has loaded another file.
            self._written_at = float("-inf")
            with self._writing():
                keep_source(self._source, record, self._folder)
        if self.trainer:
            stage.kept = stage.kept | kept_by_users(self.trainer)

    def saved_end(self, index: int) -> str | None:
        """How the stage ended, if its newest checkpoint has it as ended."""
        return self.current.stages[index].ended_by

    def when_durable(self, destination: Destination, best: Best | None) -> Callable[[], None]:
        """What the writer's thread calls once a checkpoint is on disk. Until then, the record must not promise it."""
        saved_step = destination.step if destination.last else self.current.saved_step
        is_due = self._is_rank_zero and time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES
        frozen = self._up_to_date().model_copy(deep=True) if is_due else None

        def note() -> None:
            self.current.saved_step, self.current.best = saved_step, best
            if frozen:
                frozen.saved_step, frozen.best = saved_step, best
                with self._writing():
                    frozen.write(self._folder)

        return note

    def write(self) -> None:
        record = self._up_to_date()
        if self._is_rank_zero:
            with self._writing():
                record.write(self._folder)

    def check_folder(self) -> None:
        if self._is_rank_zero:
            check_is_own(self._folder, self.current)

    def finish(self, status: Status, error: BaseException | None = None) -> None:
        self.current.status, self.current.error = status, error_summary(error) if error else None
        try:
            self.write()
        except RunFailed as trouble:
            if error is None:
                raise
            notice(f"run.json could not be updated: {trouble}")  # The first error matters more.

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.check_folder()
        try:
            yield
        except OSError as error:
            raise RunFailed(f"cannot write to {self._folder}: {error.strerror}. Mend that, then resume.") from error

    def _up_to_date(self) -> RunRecord:
        self._written_at = time.monotonic()
        if self.metrics_log:
            self.current.metrics = dict(self.metrics_log.latest)
        return self.current
