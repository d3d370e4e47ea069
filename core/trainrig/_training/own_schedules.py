"""A LightningModule's own schedulers, whose saved state would silently undo a change of the stage's length."""

import copy
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from trainrig._terminal import notice
from trainrig._training.schedules import replaying

_LENGTHS = ("total_steps", "T_max", "total_iters")


class _Fresh(NamedTuple):
    """A scheduler and its optimizer's settings, as `configure_optimizers` has just built them."""

    scheduler: Any
    state: dict[str, Any]
    groups: list[dict[str, Any]]


class OwnSchedules:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fresh: list[_Fresh] = []

    def note_fresh(self) -> None:
        for scheduler in (config.scheduler for config in self._trainer.lr_scheduler_configs):
            if any(hasattr(scheduler, key) for key in _LENGTHS):
                groups = [{k: v for k, v in each.items() if k != "params"} for each in scheduler.optimizer.param_groups]
                self._fresh.append(_Fresh(scheduler, copy.deepcopy(scheduler.state_dict()), groups))

    def stretch(self) -> None:
        """Call it after their saved state is loaded."""
        for scheduler, fresh, groups in self._fresh:
            key = next(key for key in _LENGTHS if hasattr(scheduler, key))
            old, new, taken = getattr(scheduler, key), fresh.get(key), scheduler.last_epoch
            if new is None or old == new:
                continue
            if new <= taken:
                notice(f"{type(scheduler).__name__} keeps its {key} of {old}: it has passed the new one, {new}.")
                continue
            notice(f"{type(scheduler).__name__} is stretched from a {key} of {old} to {new}.")
            scheduler.load_state_dict(fresh)
            for group, settings in zip(scheduler.optimizer.param_groups, groups, strict=False):
                group.update(settings)
            with replaying():
                for _ in range(taken):
                    scheduler.step()
