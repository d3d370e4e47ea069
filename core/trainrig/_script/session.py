"""A script's run folder while it trains: its lock, its record, its history, and the plugins that listen."""

import os
import sys
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, Interrupted, listed
from trainrig._base.libraries import is_library_file
from trainrig._base.terminal import notice, say
from trainrig._build.loggers import build_loggers
from trainrig._checkpoints.reading import as_last, newest_resumable, read_state
from trainrig._checkpoints.store import LAST
from trainrig._config.record import flattened
from trainrig._config.runs import source
from trainrig._config.runs.components import differences, note_components
from trainrig._config.runs.provenance import note_provenance
from trainrig._folder import folder as folders
from trainrig._folder.atomic import clear_partials
from trainrig._folder.attempts import AttemptLog
from trainrig._folder.history import Mark, latest_metrics, rewind_history
from trainrig._folder.locks import locked
from trainrig._folder.record import RunRecord, Status, error_summary, read_record
from trainrig._folder.seeds import users_seed
from trainrig._folder.storage import address_of, upload
from trainrig._processes.signals import handle_stop_signals
from trainrig._ranks.folders import share_folder
from trainrig._ranks.world import World
from trainrig._registry.contracts import Device, RunInfo, stand_in
from trainrig._registry.frozen import frozen, live
from trainrig._registry.imports import is_users_file, project
from trainrig._registry.loading import loaded
from trainrig._script.rehearsal import Rehearsal
from trainrig._script.run import ScriptRun, status_after
from trainrig._script.settings import shown_settings
from trainrig._script.store import ObjectStore
from trainrig._trainer.reporting.events import Events
from trainrig._trainer.reporting.loggers import Loggers
from trainrig._trainer.reporting.metrics_log import MetricsLog


class Session:
    """Every rank has the record, and rank 0 writes. Until a fit trains, a resume leaves the record as it was."""

    folder: Path
    record: RunRecord
    info: RunInfo
    events: Events
    loggers: Loggers
    """Those that the settings add. The script's own are its Trainer's business."""
    metrics_log: MetricsLog
    attempt: AttemptLog

    def __init__(self, run: ScriptRun) -> None:
        self.run, self.world, self.store = run, World(), ObjectStore(run.plan.keys.checkpoint.unsafe)
        self.saved_stage = -1
        """The fit that last.ckpt belongs to."""
        self._lock, self._reporting = ExitStack(), ExitStack()
        self._is_open = self._was_opened = self._has_written = self._has_trained = False
        self._existed: Path | None = None
        """For a folder that this process has made, the nearest one above it that was there before."""

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def has_folder(self) -> bool:
        """Whether it has opened one, and that has not been deleted or replaced since."""
        return self._was_opened and (not self.world.is_rank_zero or folders.id_of(self.folder) == self.record.id)

    def open(self, world: World, device: Device, index: int, hyperparameters: Mapping[str, Any]) -> None:
        """All ranks call it for each fit. They take rank 0's count of fits, since that may have run some alone."""
        self.world, run = world, self.run
        plan, is_rank_zero = run.plan, world.is_rank_zero
        with ExitStack() as lock:
            found = world.on_rank_zero(lambda: (self._take_folder(lock), run.fits, run.notes))
            (self.folder, self.record, self.saved_stage), run.fits, run.notes = found
            share_folder(self.folder, plan.work_dir, world)
            if self._is_open:
                return
            self._lock, self._is_open, self._was_opened, self._has_written = lock.pop_all(), True, True, False
        self.attempt = AttemptLog(self.folder, self.record.step, run.asked_at, is_rank_zero=is_rank_zero)
        record, settings = self.record, shown_settings(plan)
        self.info = RunInfo(
            folder=self.folder,
            name=plan.keys.name,
            version=self.folder.name,
            id=record.id,
            seed=record.seed,
            device=device,
            resumed_step=record.step,
            config=settings,
        )
        if Rehearsal.of_this_process():
            self.info = stand_in(self.info, "verify", record.id)
        self.events = Events(plan.registry.manager, self.info, device_index=index, is_rank_zero=is_rank_zero)
        with project(plan.roots):
            added = build_loggers(plan, self.info, is_rank_zero=is_rank_zero)
        self.loggers = Loggers(self.info, added, is_rank_zero=is_rank_zero)
        self.metrics_log = MetricsLog(self.folder, self.loggers, record.metrics, is_rank_zero=is_rank_zero)
        self._reporting.enter_context(self.metrics_log.open())
        self._reporting.enter_context(self.loggers.open(flattened(hyperparameters)))
        self.events.run_started()

    def state_dict(self) -> dict[str, Any] | None:
        """The attributes with which a Session in another process reopens the folder. This one must be closed."""
        names = ("folder", "record", "saved_stage", "_was_opened", "_has_written", "_existed")
        return {name: getattr(self, name) for name in names} if self._was_opened else None

    def _take_folder(self, lock: ExitStack) -> tuple[Path, RunRecord, int]:
        if self._is_open:
            pass
        elif self._was_opened:
            lock.enter_context(locked(self.folder))
            self._refuse_if_trained_meanwhile()
        elif self.run.resumed:
            lock.enter_context(locked(self.run.resumed))
            self.folder, self.record = self.run.resumed, read_record(self.run.resumed)
            self._rewind()
        else:
            self._create()
            lock.enter_context(locked(self.folder))
        return self.folder, self.record, self.saved_stage

    def _refuse_if_trained_meanwhile(self) -> None:
        folders.check_is_own(self.folder, self.record)
        if self._has_written and read_record(self.folder).step != self.record.step:
            raise ConfigError(f"another process has trained {self.folder} since this one's last fit. Start again.")

    def _create(self) -> None:
        run = self.run
        self.record = record = RunRecord(
            name=run.parent.name,
            id=_new_id(),
            created=datetime.now(UTC).isoformat(timespec="microseconds"),
            seed=next(x for x in (users_seed(), *(x.generators for x in run.seeds.values()), -1) if x is not None),
            script=run.notes.model_dump(mode="json"),
        )

        def fill(draft: Path) -> None:
            (draft / "checkpoints").mkdir()
            record.inode = draft.stat().st_ino
            record.write(draft)

        self._existed = next(each for each in (run.parent, *run.parent.parents) if each.exists())
        folders.place_after_others(record, run.parent)
        self.folder = folders.create(run.parent, run.plan.keys.version, fill)
        say(f"Training {address_of(self.folder)}", stderr=True)

    def _rewind(self) -> None:
        folder, record, mark = self.folder, self.record, Mark()
        if file := newest_resumable(self.store, self.checkpoints):
            state = read_state(self.store, file)
            if state.script is None or not state.run or not record.is_same_run(state.run):
                raise ConfigError(f"{file} was written by another run than the one in run.json. Move it away.")
            self.saved_stage, record.stages, mark = state.stage, list(state.stages), Mark(**state.history or {})
            record.step = record.saved_step = state.step
        elif record.saved_step:
            raise ConfigError(f"{folder} has lost its checkpoints, so it cannot be resumed. Start a new run.")
        else:
            record.step, record.stages = 0, []
        try:
            record.metrics = latest_metrics(rewind_history(folder, record.step, mark))
            folders.settle_identity(folder, record, _new_id(), None)
            clear_partials(folder)
            clear_partials(self.checkpoints)
            if file:
                as_last(self.store, file)
        except OSError as error:
            raise ConfigError(f"cannot write to {folder}: {error.strerror}. Mend that, then resume.") from error
        say(f"Resuming {address_of(folder)} from step {record.step}", stderr=True)

    # The stages.

    def checkpoint_of(self, index: int) -> Path | None:
        """The file from which that fit goes on. A fit that failed, in a script that went on, may have none."""
        if index > self.saved_stage:
            return None
        if index == self.saved_stage:
            return self.checkpoints / LAST
        file = self.checkpoints / f"{stage_name(index)}.ckpt"
        if not file.exists() and self.record.stages[index].ended_by is None:
            return None
        if problem := self.store.damage(file) if file.exists() else "it is missing":
            raise ConfigError(f"{file} has the end of an earlier fit, and {problem}. Restore it, or start a new run.")
        return file

    def before_saving(self, index: int) -> None:
        """An earlier fit's last checkpoint is kept under that fit's name."""
        if 0 <= self.saved_stage < index and self.world.is_rank_zero:
            self.store.link(self.checkpoints / LAST, self.checkpoints / f"{stage_name(self.saved_stage)}.ckpt")
        self.saved_stage = index

    def note_training(self) -> None:
        """A fit has passed the resume's checks and begins to train, so the record now follows this attempt."""
        run, record = self.run, self.record
        record.status, record.error, record.requested_stop = "running", None, None
        run.notes.arguments = run.arguments or run.notes.arguments
        run.notes.config = shown_settings(run.plan)
        if self.world.is_rank_zero:
            plan = replace(run.plan, roots=(*_scripts_folder(), *run.plan.roots))
            slots = [(None, key, slot) for _, key, slot in plan.placed_slots() if key != "model"]
            if not self._has_trained:
                for line in differences(record, plan.registry, slots) if run.resumed else ():
                    notice(line)
                note_provenance(plan, record, self.folder)
            with project(run.plan.roots):
                note_components(plan, record, slots)
            _note_loaded_files(plan.roots)
            files = source.Source(plan, record)
            if edited := files.differences(self.folder / source.FOLDER):
                notice(f"{listed(edited)} has been edited since the run was saved, so this resume may not be exact.")
            if files.checksums() != record.source_checksums:
                source.keep_source(files, record, self.folder)
        self._has_trained = True
        self.write()

    def write(self) -> None:
        self._has_written = True
        if self.world.is_rank_zero:
            folders.check_is_own(self.folder, self.record)
            self.up_to_date().write(self.folder)

    def up_to_date(self) -> RunRecord:
        setattr(self.record, "script", self.run.notes.model_dump(mode="json"))  # noqa: B010, as it is no declared field.
        return self.record

    # The end.

    def close(self, error: BaseException | None) -> None:
        if not self._is_open:
            return
        self._is_open = False
        error = None if status_after(error) == "finished" else error
        # SLURM follows a requeue with SIGTERM, and so does torchrun the exit of another rank.
        expects_signal = error and (self.world.size > 1 or isinstance(error, Interrupted))
        with self._lock, handle_stop_signals(lambda *_: None) if expects_signal else nullcontext():
            try:
                self._reporting.__exit__(*((type(error), error, error.__traceback__) if error else (None, None, None)))
            finally:
                self.record_end(error)

    def record_end(self, error: BaseException | None) -> None:
        is_caught_stop = error is None and self.run.failure == "interrupted"
        status: Status = "interrupted" if is_caught_stop else status_after(error)
        cause = error if status == "failed" else None
        try:
            if self._has_written:
                self.attempt.end(status, error)
                self.record.status, self.record.error = status, error_summary(cause) if cause else None
                self.write()
                upload(self.folder, is_patient=status == "finished")
            else:
                self.attempt.withdraw()
                status = "interrupted" if self.record.status == "running" else self.record.status
        except Exception as trouble:
            if error is None:
                raise
            error.add_note(f"run.json could not be updated: {trouble}")  # The first error matters more.
        finally:
            if hasattr(self, "events"):
                self.events.run_ended(status, cause)
                self.run.has_told_failure |= self.events.has_told_end and cause is not None
        if isinstance(error, ConfigError) and self._existed and not self.record.step:
            folders.discard(self.folder, self.record.id, self._existed)


def stage_name(index: int) -> str:
    return f"fit{index + 1}"


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _scripts_folder() -> list[Path]:
    main = sys.modules["__main__"]
    if (file := getattr(main, "__file__", None)) is None or is_library_file(file):
        return []
    depth = spec.name.count(".") if (spec := getattr(main, "__spec__", None)) else 0
    return [folder] if (folder := frozen(Path(file).absolute().parents[depth])).is_dir() else []


def _note_loaded_files(roots: tuple[Path, ...]) -> None:
    """A script's modules are imported as Python does it, where the engine's loader does not see them."""
    starts = tuple(str(live(root)) for root in roots)
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(file, str) and file.endswith(".py") and os.path.abspath(file).startswith(starts)):
            continue
        if (path := frozen(Path(file).absolute())) not in loaded and is_users_file(str(path), roots):
            with suppress(OSError):  # It has been deleted since.
                loaded[path] = path.read_bytes()
