"""Where training stands, for callbacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # This module stays light, because plugins may import all of trainrig's public names.
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Step:
    """The step that a hook belongs to: that of its batch, or the one before its validation or epoch end.

    Make one from the `trainer` that the hook was given. It works under the stock Trainer too.
    """

    trainer: Trainer

    @property
    def stage(self) -> str | None:
        """The stage's name. None under the stock Trainer."""
        return getattr(self.trainer, "stage_name", None)

    @property
    def number(self) -> int:
        """Counted from 1 over the whole run, as loggers and metrics.jsonl have it."""
        steps_before: int = getattr(self.trainer, "steps_before", 0)
        return steps_before + self.number_in_stage

    @property
    def number_in_stage(self) -> int:
        loop = self.trainer.fit_loop
        epochs: Any = loop.epoch_progress.current
        is_within_epoch = epochs.processed < epochs.ready and self.trainer.state.fn == "fit"
        return loop.epoch_loop._batches_that_stepped + int(is_within_epoch)

    @property
    def is_closing(self) -> bool:
        """Whether the batch in progress is the last of its accumulation window."""
        return not self.trainer.fit_loop._should_accumulate()

    @property
    def is_logged(self) -> bool:
        """Whether the batch in progress closes a step that gets a row."""
        return self.is_closing and self.trainer._logger_connector.should_update_logs
