"""Decides when a stage is saved and under which names, and hands the checkpoints to the writer."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.parameter import is_lazy

from trainrig._base.errors import RunFailed
from trainrig._base.terminal import notice
from trainrig._build.base_weights import leave_out
from trainrig._build.setup import StageSetup
from trainrig._build.store import writes_own_files
from trainrig._checkpoints.store import LAST, Destination
from trainrig._checkpoints.top_k import Score, TopK
from trainrig._checkpoints.view import RunCheckpoints
from trainrig._checkpoints.writer import SaveRequest, Writer, refuse_nan
from trainrig._folder.record import Best
from trainrig._folder.storage import wait_if_behind
from trainrig._ranks.agreement import Agreement
from trainrig._stages.monitor import Monitor
from trainrig._stages.session import Session


class Checkpointer:
    def __init__(self, session: Session, setup: StageSetup, best: Best | None) -> None:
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
            place = stage.tree.nearest("checkpoint", "monitor").origin.problem("").removesuffix(": ")
            self._monitor = Monitor(self._keys.monitor, self._keys.mode, owner=place)
        self.top_k = TopK(stage.name, self._keys.top_k, self._keys.monitor, best)
        self.view = RunCheckpoints(
            self._folder, self._keys.monitor, self._keys.mode, self._keys.top_k, self._writer.wait
        )
        if best:
            self.view.show(self.top_k)
        self._score: Score | None = None
        """The monitored value, from its validation or epoch end up to the next boundary."""
        self._has_seen_nan = False
        self._agreement = Agreement(setup.world)
        self._save_by = math.inf
        self._unannounced: Destination | None = None

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        return time.monotonic() >= self._save_by

    @property
    def has_top_score(self) -> bool:
        return self.top_k.wants(self._score)

    @property
    def has_only_nan_scores(self) -> bool:
        """A check sees too few batches to tell."""
        return self._has_seen_nan and not self.top_k.kept and not self._session.is_check

    def start(self) -> None:
        if not any(each.tree.get("checkpoint", "trained_only") for each in self._setup.objects.plan.stages):
            _mention_frozen(self._setup.module)
        if self._monitor:
            self._monitor.start(self._trainer)
        self._restart_clock()

    def after_validation(self) -> None:
        self._score = None
        if self._monitor:
            self._note(self._monitor.after_validation(self._trainer))

    def after_epoch(self) -> None:
        if self._monitor:
            self._note(self._monitor.after_epoch(self._trainer))

    def is_due(self, step: int, *, ends_epoch: bool) -> bool:
        steps, epochs = self._keys.every_steps, self._keys.every_epochs
        by_epoch = ends_epoch and (self._trainer.is_over or (epochs > 0 and self._trainer.current_epoch % epochs == 0))
        return by_epoch or (steps > 0 and step % steps == 0) or self.has_top_score

    def pass_boundary(self) -> None:
        self._score = None
        self._writer.raise_failure()
        self._writer.release_if_rested()
        if self._unannounced and self._writer.is_idle:
            self.wait()

    def is_routine(self, step: int) -> bool:
        """Whether a save at an epoch's end is due for that reason alone."""
        steps = self._keys.every_steps
        return self._may_hold and not (self._trainer.is_over or self.has_top_score or (steps > 0 and step % steps == 0))

    def rank(self, step: int, *, resumable: bool, is_routine: bool) -> Destination:
        if not (is_routine and self._writer.is_holding):
            self.wait()
        destination = self.top_k.place(step, self._score, last=resumable)
        self.view.show(self.top_k, self._score)
        self._score = None
        return destination

    def unranked(self, step: int) -> Destination:
        self.wait()
        return Destination(step=step, last=True)

    def gather_if_ranks_agree(self, state: Any, step: int) -> list[Any]:
        return self._agreement.gather(state, self._trainer, step, is_thorough=self._trainer.is_over)

    def write(self, checkpoint: dict[str, Any], destination: Destination, if_nan: str, *, is_routine: bool) -> None:
        """`if_nan` explains it, should the weights be NaN."""
        begin = partial(self._begin_write, destination, self.top_k.best)
        if self._store.writes_on(self._setup.world.rank):
            if self._setup.objects.plan.saves_trained_only:
                leave_out(checkpoint, self._setup.objects.base)
            trained = [name for name, each in self._setup.module.named_parameters() if each.requires_grad]
            watched = [] if self._setup.stage.keys.on_nan == "ignore" else trained
            check = partial(refuse_nan, trained=watched, step=destination.step, if_nan=if_nan)
            self._writer.write(checkpoint, SaveRequest(destination, check, begin), may_hold=is_routine)
            self._unannounced = destination
        else:
            note_saved = begin()
            note_saved()
        if destination.last:
            self._restart_clock()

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
        if self.has_only_nan_scores:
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

    def _note(self, value: float | None) -> None:
        if self._monitor and value is not None:
            self._score = Score(value, self._monitor.mode)
            self._has_seen_nan |= math.isnan(value)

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
