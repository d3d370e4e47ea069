"""Saves a stage: decides when and under which names, takes the checkpoint, and hands it to the writer."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from trainrig._base.errors import RunFailed
from trainrig._base.terminal import notice
from trainrig._build.base_weights import leave_out
from trainrig._build.setup import StageSetup
from trainrig._build.store import writes_own_files
from trainrig._checkpoints.state import StageState
from trainrig._checkpoints.store import LAST, Destination
from trainrig._checkpoints.top_k import Score, TopK
from trainrig._checkpoints.view import RunCheckpoints
from trainrig._checkpoints.writer import SaveRequest, Writer, refuse_nan
from trainrig._folder.record import Best
from trainrig._folder.storage import wait_if_behind
from trainrig._ranks.agreement import Agreement
from trainrig._stages.length import Counters, is_in_batch_norm_epoch
from trainrig._stages.losses import Losses
from trainrig._stages.monitor import Monitor
from trainrig._stages.scored_weights import ScoredWeights, may_change_at_epoch_end
from trainrig._stages.session import Session
from trainrig._stages.stopping import Stopping
from trainrig._state.module_state import frozen_names
from trainrig._trainer.control import Refused
from trainrig._trainer.save import Save, unkept_state


class Checkpointer:
    """All ranks call its methods at the same boundaries."""

    def __init__(
        self,
        session: Session,
        setup: StageSetup,
        state: Save,
        counters: Counters,
        stopping: Stopping,
        losses: Losses,
        best: Best | None,
    ) -> None:
        self._state, self._counters, self._stopping, self._losses = state, counters, stopping, losses
        stage, self._keys = setup.stage, setup.stage.keys.checkpoint
        self._session, self._setup, self._trainer = session, setup, setup.trainer
        self._store, self._folder = setup.objects.store, session.run.folder / "checkpoints"
        self._writer = Writer(
            self._store, self._folder, self._keys.background, is_short_of_memory=setup.hardware.shards
        )
        keeps_only_newest = self._keys.monitor is not None or self._keys.top_k == 1
        self._may_hold = writes_own_files(self._store) and keeps_only_newest
        """Whether an epoch's checkpoint leaves no trace once the next one has replaced it."""
        self._monitor = None
        if self._keys.monitor:
            place = stage.tree.nearest("checkpoint", "monitor").origin.place
            self._monitor = Monitor(self._keys.monitor, self._keys.mode, owner=place)
        self.top_k = TopK(stage.name, self._keys.top_k, self._keys.monitor, best)
        self.view = RunCheckpoints(
            self._folder, self._keys.monitor, self._keys.mode, self._keys.top_k, self._writer.wait
        )
        if best:
            self.view.show(self.top_k)
        self._score: Score | None = None
        """The monitored value, from its validation or epoch end up to the next boundary."""
        self._scored: ScoredWeights | None = None
        self._has_seen_nan = False
        self._agreement = Agreement(setup.world)
        self._save_by = math.inf
        self._unannounced: Destination | None = None
        """The checkpoint under way, of which loggers and listeners hear once it is on disk."""
        self._last_boundary: tuple[int, ...] | None = None

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        return time.monotonic() >= self._save_by

    def start(self) -> None:
        if not any(each.tree.get("checkpoint", "trained_only") for each in self._setup.objects.plan.stages):
            _mention_frozen(self._setup.module)
        if self._monitor:
            self._monitor.start(self._trainer)
        self._restart_clock()

    def after_validation(self, *, stepped: bool, is_epoch_ending: bool) -> None:
        self._score = None
        if self._monitor:
            self._note_score(self._monitor.after_validation(self._trainer))
        if not stepped and self._has_top_score:  # By the next boundary, the weights will differ.
            self.save(resumable=False)
        elif is_epoch_ending:
            self.keep_scored_weights()

    def keep_scored_weights(self) -> None:
        """Before the hooks that end an epoch."""
        module = self._setup.module
        if self._has_top_score and may_change_at_epoch_end((module, *self._trainer.callbacks)):
            self._state.note_score()
            with self._session.attempt.stopwatch.during("checkpoint"), self._setup.saving():
                self._scored = ScoredWeights(self._state.lightnings_checkpoint(), set(frozen_names(module)))

    def after_epoch(self) -> None:
        if self._monitor:
            self._note_score(self._monitor.after_epoch(self._trainer))

    def save_if_due(self, *, ends_epoch: bool) -> None:
        trainer, steps, epochs = self._trainer, self._keys.every_steps, self._keys.every_epochs
        by_step = steps > 0 and self._counters.run_step % steps == 0
        is_needed = by_step or self._stopping.wants_checkpoint or self._has_top_score
        if is_needed or (ends_epoch and (trainer.is_over or (epochs > 0 and trainer.current_epoch % epochs == 0))):
            is_over, resumable = trainer.is_over, self._is_resumable
            # An `on_train_end` may change the weights, as weight averaging does; then the stage is saved again.
            holders = (self._setup.module, *trainer.callbacks)
            is_done = is_over and not any(is_overridden("on_train_end", each) for each in holders)
            is_routine = self._may_hold and resumable and not (is_needed or is_over)
            self.save(resumable=resumable, done=is_done, is_routine=is_routine)

    def pass_boundary(self, *, ends_epoch: bool) -> None:
        self._score = None
        self._writer.raise_failure()
        self._writer.release_if_rested()
        if self._unannounced and self._writer.is_idle:
            self.wait()
        if ends_epoch:
            self._scored = None
        else:
            self._last_boundary = self._loop_counters()

    def save(self, *, resumable: bool = True, done: bool = False, is_routine: bool = False) -> None:
        """`done` records the stage as ended. A routine save is due only because an epoch has ended, and may be held."""
        with self._saving() as checkpoint:
            scored, self._scored = self._scored, None
            if scored and self._setup.world.all_reduce_max(scored.differ_from(checkpoint))[0]:
                self._rank_and_write(checkpoint | scored.entries, resumable=False, done=False, is_routine=False)
            self._rank_and_write(checkpoint, resumable=resumable, done=done, is_routine=is_routine)

    def save_on_request(self, goes_on: bool) -> None:
        """For `engine control`. It writes last.ckpt alone, so the run keeps the same top k as without the request."""
        record, step = self._session.record, self._counters.run_step
        self.wait()
        if self._setup.world.broadcast(record.current.saved_step) != step and self._is_resumable:
            with self._saving() as checkpoint:
                if (error := unkept_state(self._complete(checkpoint, resumable=True, done=False))) and goes_on:
                    raise Refused(f"{str(error).partition('. ')[0]}, so a resume would give another result.")
                self._write(checkpoint, Destination(step=step, last=True), is_routine=False)
            self.wait()
        record.write()

    def has_unsaved_steps(self) -> bool:
        return self._counters.run_step > self._session.record.current.saved_step and not self._trainer.is_in_nested_run

    def save_if_at_boundary(self) -> None:
        """A loader's workers have died. If nothing has happened since the last step, a lone process can still save."""
        self.wait()
        if self._loop_counters() == self._last_boundary and self._setup.world.size == 1 and self.has_unsaved_steps():
            self._session.loggers.step = self._counters.run_step
            self.save(resumable=self._is_resumable)

    def wait(self) -> None:
        """Until the checkpoint under way is durable. Whoever wants to know is told on this thread."""
        destination, self._unannounced = self._unannounced, None
        with self._session.attempt.stopwatch.during("checkpoint"), self._session.signals.saving():
            self._writer.wait()
        if destination is None:
            return
        if self._trainer.checkpoint_callback is self.view:
            self._session.loggers.after_save_checkpoint(self.view)
        name = LAST if destination.last or destination.ranked is None else destination.ranked
        if name == LAST:  # A run does not resume from the others.
            self._session.loggers.services.checkpoint_saved(destination.step)
        self._session.events.checkpoint_saved(self._folder / name, destination.step)

    def remove_strays(self) -> None:
        """At the stage's end, once its last checkpoint is on disk. It fails if there is no best one to keep."""
        if self._has_only_nan_scores:
            self._setup.world.barrier()  # A rank that failed sooner would cut rank 0's writing short.
            raise RunFailed(
                f"stage {self._setup.stage.name} has no best checkpoint, because {self._keys.monitor} was NaN every "
                "time. Its weights are in last.ckpt. Mend that metric, or name another in checkpoint.monitor."
            )
        if self._setup.world.is_rank_zero:
            for file in self.top_k.strays(self._folder):
                self._store.remove(file)

    def state_dict(self) -> dict[str, Any]:
        of_monitor = self._monitor.state_dict() if self._monitor else {"per_epoch": False}
        return self.top_k.state_dict() | of_monitor | {"has_seen_nan": self._has_seen_nan}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.top_k.load_state_dict(state)
        self._has_seen_nan = state.get("has_seen_nan", False)
        self.view.show(self.top_k)
        if self._monitor:
            best = self.top_k.best
            self._monitor.load_state_dict({"mode": best.mode if best and self.top_k.kept else None, **state})

    @property
    def _has_top_score(self) -> bool:
        return self.top_k.wants(self._score)

    @property
    def _has_only_nan_scores(self) -> bool:
        """A check sees too few batches to tell."""
        return self._has_seen_nan and not self.top_k.kept and not self._session.is_check

    @property
    def _is_resumable(self) -> bool:
        return not is_in_batch_norm_epoch(self._setup, self._counters)

    def _loop_counters(self) -> tuple[int, ...]:
        return self._trainer.current_epoch, self._trainer.position, self._trainer.epoch_loop.batch_idx

    def _note_score(self, value: float | None) -> None:
        if self._monitor and value is not None:
            self._score = Score(value, self._monitor.mode)
            self._has_seen_nan |= math.isnan(value)

    @contextmanager
    def _saving(self) -> Iterator[dict[str, Any]]:
        """Yields Lightning's checkpoint."""
        with (
            self._session.attempt.stopwatch.during("checkpoint"),
            self._trainer.profiler.profile("checkpoints"),
            self._session.signals.saving(),
            self._setup.saving() as more,
        ):
            self._losses.settle()
            yield self._state.lightnings_checkpoint() | more

    def _rank_and_write(self, checkpoint: dict[str, Any], *, resumable: bool, done: bool, is_routine: bool) -> None:
        if not (is_routine and self._writer.is_holding):
            self.wait()
        destination = self.top_k.place(self._counters.run_step, self._score, last=resumable)
        self.view.show(self.top_k, self._score)
        self._score = None
        state = self._complete(checkpoint, resumable=resumable, done=done)
        self._write(checkpoint, destination, is_routine=is_routine)
        if resumable and not self._trainer.is_over and (error := unkept_state(state)):
            self.wait()
            self._setup.world.barrier()  # A rank that failed sooner would cut rank 0's writing short.
            raise error

    def _complete(self, checkpoint: dict[str, Any], *, resumable: bool, done: bool) -> StageState:
        """Add every part's state to Lightning's checkpoint, and check that the ranks' weights agree."""
        trainer, counters = self._trainer, self._counters
        is_ended = done and not self._has_only_nan_scores  # A resume must fail again.
        ended_by = self._stopping.ended_by() if is_ended else None
        counters.optimizer_steps = trainer.global_step
        self._session.record.stage_reached(self._setup.stage.index, counters, ended_by)

        def gather(state: Any) -> list[Any]:
            return self._agreement.gather(state, trainer, counters.run_step, is_thorough=trainer.is_over)

        return self._state.complete(checkpoint, gather, resumable=resumable)

    def _write(self, checkpoint: dict[str, Any], destination: Destination, *, is_routine: bool) -> None:
        setup, begin = self._setup, partial(self._begin_write, destination, self.top_k.best)
        if self._store.writes_on(setup.world.rank):
            if setup.objects.plan.saves_trained_only:
                leave_out(checkpoint, setup.objects.base)
            trained = [name for name, each in setup.module.named_parameters() if each.requires_grad]
            watched = [] if setup.stage.keys.on_nan == "ignore" else trained
            if_nan = self._losses.report.explain_weights()
            check = partial(refuse_nan, trained=watched, step=destination.step, if_nan=if_nan)
            self._writer.write(checkpoint, SaveRequest(destination, check, begin), may_hold=is_routine)
            self._unannounced = destination
        else:
            note_saved = begin()
            note_saved()
        if destination.last:
            self._restart_clock()

    def _begin_write(self, destination: Destination, best: Best | None) -> Callable[[], None]:
        wait_if_behind(self._session.run.folder)
        self._session.record.check_folder()
        with self._trainer.profiler.profile("logging"):
            self._session.metrics_log.save_loggers()
        return self._session.record.when_durable(destination, best)

    def _restart_clock(self) -> None:
        self._save_by = time.monotonic() + (self._keys.every_seconds or math.inf)


def _mention_frozen(module: LightningModule) -> None:
    sizes = [
        (each.numel() * each.element_size(), each.requires_grad) for each in module.parameters() if not is_lazy(each)
    ]
    frozen, trained = (sum(size for size, trains in sizes if trains is wanted) for wanted in (False, True))
    if frozen > max(3 * trained, 10**6):  # Adam keeps two more copies of what is trained.
        notice(
            f"Most of each checkpoint is frozen weights ({frozen / 10**6:,.0f} MB). To leave them out, set "
            "checkpoint.trained_only: true. To keep them without this notice, set it to false."
        )
