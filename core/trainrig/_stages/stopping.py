"""Has the ranks agree on whether to save and whether to stop."""

import time

from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._build.plain import PlainModule
from trainrig._build.time_limit import TimeLimit
from trainrig._data.pool import WorkerWatch
from trainrig._folder.requests import Inbox
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._processes.signals import OUT_OF_TIME, StopSignals
from trainrig._ranks.world import World

_MICROSECONDS_BETWEEN_SYNCS = 50_000
_MOST_UNSYNCED = 16
_WITHIN_BATCH = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class Stopping:
    def __init__(
        self, trainer: ObservedTrainer, world: World, signals: StopSignals, workers: WorkerWatch, inbox: Inbox
    ) -> None:
        self._inbox, self.has_requests = inbox, False
        self._trainer, self._world, self._signals, self._workers = trainer, world, signals, workers
        self.has_lost_workers = False
        """On any rank."""
        self.signal = 0
        """The signal that some rank has received, or OUT_OF_TIME."""
        self.time_limit: TimeLimit | None = None
        self.wants_checkpoint = False
        self.end_reason: str | None = None
        """Why a plugin ends the whole run, once all ranks know."""
        self._proposed: str | None = None
        self._batches_to_pass = self._batches_since_sync = 0
        self._synced_at = time.monotonic()
        self._last_pace = _MICROSECONDS_BETWEEN_SYNCS
        self._is_asked_to_stop = False

    def propose_end(self, reason: str | None) -> None:
        """A listener's reason to end the run. Only rank 0 has it, until `sync_end_reason`."""
        self._proposed = self._proposed or reason

    def sync_end_reason(self) -> None:
        if self.end_reason is None and self._world.all_reduce_max(self._proposed is not None)[0]:
            self.load_state_dict(self._world.broadcast(self._proposed))

    def state_dict(self) -> str | None:
        return self.end_reason

    def load_state_dict(self, end_reason: str | None) -> None:
        self.end_reason = end_reason
        if end_reason:
            self.stop_all(validates=False)

    def worker_loss(self) -> str:
        """What has happened to the workers of the first rank that has lost some. All ranks must call it."""
        rank, loss = next((rank, loss) for rank, loss in enumerate(self._world.gather(self._workers.loss())) if loss)
        return f"rank {rank}: {loss}" if self._world.size > 1 else loss

    def stop_all(self, *, validates: bool) -> None:
        """All ranks must call it."""
        self._batches_to_pass = 0
        self._trainer.stop_regardless(validates=validates)

    def sync_after_batch(self, is_checkpoint_overdue: bool, *, may_wait: bool) -> None:
        """A collective may take as long as a small model's batch, so such batches share one where that changes nothing.

        A signal or a clock can wait some milliseconds. A hook's `should_stop` cannot: the step would depend on timing.
        """
        self._batches_since_sync += 1
        if may_wait and self._batches_since_sync > self._batches_to_pass:
            self.sync(is_checkpoint_overdue)
        elif self._trainer.should_stop:  # Another thread has asked, on this rank alone for all we know.
            self._is_asked_to_stop, self._trainer.should_stop = True, False

    def sync(self, is_checkpoint_overdue: bool, *, with_end_reason: bool = False) -> None:
        """One collective carries everything that a rank may have seen alone."""
        is_late = self.time_limit is not None and self.time_limit.is_up
        wants_stop = self._trainer.should_stop or self._is_asked_to_stop
        has_lost = self._workers.loss() is not None
        own = (self._signals.received, is_late, is_checkpoint_overdue, wants_stop, has_lost)
        has_heard = with_end_reason and self._proposed is not None and self.end_reason is None
        *flags, is_ended, pace = self._world.all_reduce_max(*own, bool(self._inbox.waiting), has_heard, self._pace())
        received, is_out_of_time, is_overdue, should_stop, has_lost_workers, has_requests = flags
        self.signal = received or (OUT_OF_TIME if is_out_of_time else 0)
        self.has_lost_workers, self.has_requests = bool(has_lost_workers), bool(has_requests)
        self.wants_checkpoint = bool(is_overdue or self.signal or has_lost_workers)
        self._trainer.should_stop, self._is_asked_to_stop = bool(should_stop), False
        self._batches_to_pass = 0 if any(flags) else min(_MICROSECONDS_BETWEEN_SYNCS // pace - 1, _MOST_UNSYNCED)
        self._batches_since_sync, self._synced_at = 0, time.monotonic()
        if is_ended:
            self.load_state_dict(self._world.broadcast(self._proposed))

    def _pace(self) -> int:
        """The microseconds that a batch takes on this rank, or so many that no sync is left out."""
        if self._world.size == 1 or self._may_stop_within_batch():
            return _MICROSECONDS_BETWEEN_SYNCS
        if self._batches_since_sync:
            self._last_pace = int((time.monotonic() - self._synced_at) / self._batches_since_sync * 1e6) + 1
        return self._last_pace

    def _may_stop_within_batch(self) -> bool:
        is_plain, callbacks = isinstance(self._trainer.lightning_module, PlainModule), self._trainer.callbacks
        return not is_plain or any(is_overridden(hook, each) for each in callbacks for hook in _WITHIN_BATCH)

    def ended_by(self) -> str:
        if self.end_reason or self._trainer.should_stop:
            return self.end_reason or "early stop"
        return "max_steps" if self._trainer.epoch_loop.out_of_steps else "max_epochs"
