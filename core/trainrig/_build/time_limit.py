"""`trainer.max_time` for a stage that has a length of its own."""

import time
from typing import Any

from lightning.pytorch.callbacks import Timer
from lightning.pytorch.trainer.states import RunningStage
from typing_extensions import override


class TimeLimit(Timer):
    """A Timer for users' code to find and read, as under stock. It stops nothing: the engine interrupts the run."""

    is_only_timer = True
    """Then it answers to the state that Lightning's own has left in a checkpoint."""
    since: float | None = None
    """When the time began to count, if that was before this stage's training."""

    @property
    @override
    def state_key(self) -> str:
        return "Timer" if self.is_only_timer else "TimeLimit"

    @property
    def is_up(self) -> bool:
        return (self.time_remaining() or 0) <= 0

    @override
    def time_elapsed(self, stage: str = RunningStage.TRAINING) -> float:
        if self.since is None or stage != RunningStage.TRAINING:
            return super().time_elapsed(stage)
        return time.monotonic() - self.since

    @override
    def on_fit_start(self, *args: Any, **kwargs: Any) -> None:
        pass

    @override
    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        pass

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The time counts anew in each process."""
