"""Has the ranks agree on whether to save and whether to stop."""

from trainrig._hardware.world import World
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._training.signals import StopSignals


class Stopping:
    def __init__(self, trainer: ObservedTrainer, world: World, signals: StopSignals) -> None:
        self._trainer, self._world, self._signals = trainer, world, signals
        self.signal = 0
        """The signal that some rank has received."""
        self.wants_checkpoint = False

    def sync(self, is_checkpoint_overdue: bool) -> None:
        """One collective carries everything that a rank may have seen alone."""
        own = (self._signals.received, is_checkpoint_overdue, self._trainer.should_stop)
        self.signal, is_overdue, should_stop = self._world.all_reduce_max(*own)
        self.wants_checkpoint = bool(is_overdue or self.signal)
        self._trainer.should_stop = bool(should_stop)

    def ended_by(self, max_steps: int | None) -> str:
        if self._trainer.should_stop:
            return "early stop"
        return "max_steps" if self._trainer.steps == max_steps else "max_epochs"
