"""Writes last.ckpt for one fit of a script. `ScriptFit` decides when."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trainrig._base.errors import RunFailed
from trainrig._base.terminal import notice
from trainrig._checkpoints.store import LAST, Destination
from trainrig._checkpoints.writer import SaveRequest, Writer, refuse_nan
from trainrig._folder.folder import check_is_own
from trainrig._folder.storage import wait_if_behind
from trainrig._lightning import attached
from trainrig._script.ddp import Ddp
from trainrig._script.kept_files import KeptFiles
from trainrig._script.stage import Stage
from trainrig._script.store import Unpicklable
from trainrig._state.randomness import undisturbed
from trainrig._trainer.control import Refused
from trainrig._trainer.fit import ResumableFit
from trainrig._trainer.save import unkept_state

_SECONDS_BETWEEN_RECORDS = 2


class Saver:
    def __init__(self, stage: Stage, fit: ResumableFit, ddp: Ddp, files: KeptFiles) -> None:
        self._stage, self._session, self._fit, self._ddp, self._files = stage, stage.session, fit, ddp, files
        self._keys, self._signals = stage.run.plan.keys.checkpoint, stage.supervision.signals
        session = stage.session
        self._writer = Writer(session.store, session.checkpoints, self._keys.background, is_short_of_memory=False)
        self.is_saved = False
        """Whether the newest checkpoint is of the present boundary."""
        self.due_at = math.inf
        """When `checkpoint.every_seconds` asks for the next one, by `time.monotonic`."""
        self._recorded_at = -math.inf
        self._durable_steps: list[int] = []
        """The steps whose checkpoints have reached the disk, until the listeners have heard of them."""

    def restart_clock(self) -> None:
        self.due_at = time.monotonic() + (self._keys.every_seconds or math.inf)

    def save(self, *, may_hold: bool = False, may_refuse: bool = False) -> str | None:
        """All ranks must call it. Returns the reason if it turns out that this fit cannot be resumed.

        With `may_hold`, a later checkpoint may take this one's place before it is written, if epochs are very short.
        With `may_refuse`, state that cannot be saved raises `Refused`, which fails only the request to save.
        """
        if attached.is_past_averaging(self._stage.trainer) or not self._ddp.can_be_saved:
            return None
        with self._session.attempt.stopwatch.during("checkpoint"):
            return self._save(may_hold=may_hold, may_refuse=may_refuse)

    def wait(self) -> None:
        """Until the newest checkpoint is on disk."""
        with self._session.attempt.stopwatch.during("checkpoint"), self._signals.saving():
            self._writer.wait()
        self._announce()

    def poll(self) -> None:
        """At each boundary: takes up what the writer's thread has done meanwhile."""
        self._writer.raise_failure()
        self._writer.release_if_rested()
        self._announce()

    def _save(self, *, may_hold: bool, may_refuse: bool) -> str | None:
        stage, session, is_over = self._stage, self._session, self._stage.loops.is_over
        keeping_generators = partial(undisturbed, stage.device, self._fit.objects.device_index)
        stage.note_progress()
        with keeping_generators(), attached.unprofiled(stage.trainer):  # The user's `on_save_checkpoint` may draw.
            checkpoint = self._fit.save.lightnings_checkpoint()
        if self._has_nan(checkpoint["state_dict"]):
            notice("The weights are NaN. Training goes on as under the stock Trainer, and they replace no checkpoint.")
            self.restart_clock()
            return None
        with self._signals.saving(), keeping_generators():
            session.metrics_log.save_loggers()
            gather = partial(self._ddp.agreement.gather, trainer=stage.trainer, step=stage.step, is_thorough=is_over)
            unkept = unkept_state(self._fit.save.complete(checkpoint, gather))
            reason = str(unkept).partition(". ")[0]
            if unkept and may_refuse:
                raise Refused(f"{reason}, so a resume would give another result.")
            session.before_saving(stage.index)
            obstacle: str | None = stage.world.broadcast(self._write(checkpoint, may_hold=may_hold))
        self.is_saved = True
        self.restart_clock()
        if obstacle or is_over or not unkept:
            return obstacle
        self.wait()
        if stage.run.is_asked_to_resume:
            raise unkept
        return reason

    def _has_nan(self, weights: dict[str, Any]) -> bool:
        """On any rank."""
        trained = [name for name, each in self._stage.module.named_parameters() if each.requires_grad]
        try:
            refuse_nan(weights, trained, self._stage.loops.steps, "")
            has_nan = False
        except RunFailed:
            has_nan = True
        return bool(self._stage.world.all_reduce_max(has_nan)[0])

    def _write(self, checkpoint: dict[str, Any], *, may_hold: bool) -> str | None:
        """Returns the reason if it cannot be pickled."""
        step = self._stage.step
        if not self._stage.world.is_rank_zero:
            self._session.record.saved_step = step
            return None
        self._files.before_saving()
        request = SaveRequest(Destination(step=step, last=True), lambda weights: None, partial(self._begin_write, step))
        try:
            self._writer.write(checkpoint, request, may_hold=may_hold)
        except Unpicklable as error:
            return str(error)
        return None

    def _begin_write(self, step: int) -> Callable[[], None]:
        """What it returns runs on the writer's thread. Until the file is on disk, run.json must not promise it."""
        session, record = self._session, None
        wait_if_behind(session.folder)
        check_is_own(session.folder, session.record)
        if time.monotonic() - self._recorded_at >= _SECONDS_BETWEEN_RECORDS:
            record = session.up_to_date().model_copy(update={"saved_step": step}, deep=True)
            self._recorded_at = time.monotonic()

        def note_saved() -> None:
            session.record.saved_step = step
            self._durable_steps.append(step)
            if record:
                record.write(session.folder)

        return note_saved

    def _announce(self) -> None:
        while self._durable_steps:
            step = self._durable_steps.pop(0)
            self._session.loggers.services.checkpoint_saved(step)
            self._session.events.checkpoint_saved(self._session.checkpoints / LAST, step)
