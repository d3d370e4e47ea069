"""Has the ranks agree on whether to save and whether to stop."""

from trainrig._build.time_limit import TimeLimit
from trainrig._hardware.world import World
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._training.signals import OUT_OF_TIME, StopSignals


class Stopping:
    def __init__(self, trainer: ObservedTrainer, world: World, signals: StopSignals) -> None:
        self._trainer, self._world, self._signals = trainer, world, signals
        self.signal = 0
        """The signal that some rank has received, or OUT_OF_TIME."""
        self.time_limit: TimeLimit | None = None
        self.wants_checkpoint = False
        self.end_reason: str | None = None
        """Why a plugin ends the whole run, once all ranks know."""
        self._heard: str | None = None

    def hear(self, reason: str | None) -> None:
        """On rank 0."""
        self._heard = self._heard or reason

    def sync_end_reason(self) -> None:
        if self.end_reason is None:
            self.load_state_dict(self._world.broadcast(self._heard))

    def state_dict(self) -> str | None:
        return self.end_reason

    def load_state_dict(self, end_reason: str | None) -> None:
        self.end_reason = end_reason
        if end_reason:
            self._trainer.stop_regardless(validates=False)

    def sync(self, is_checkpoint_overdue: bool) -> None:
        """One collective carries everything that a rank may have seen alone."""
        is_late = self.time_limit is not None and self.time_limit.is_up
        own = (self._signals.received, is_late, is_checkpoint_overdue, self._trainer.should_stop)
        received, is_out_of_time, is_overdue, should_stop = self._world.all_reduce_max(*own)
        self.signal = received or (OUT_OF_TIME if is_out_of_time else 0)
        self.wants_checkpoint = bool(is_overdue or self.signal)
        self._trainer.should_stop = bool(should_stop)

    def ended_by(self, max_steps: int | None) -> str:
        if self.end_reason or self._trainer.should_stop:
            return self.end_reason or "early stop"
        return "max_steps" if self._trainer.steps == max_steps else "max_epochs"
