"""The setting `schedulers`, which takes the place of those that a script's `configure_optimizers` gives."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from trainrig._lightning import slots
from trainrig._lightning.boundaries import Loops
from trainrig._lightning.interception import intercepted
from trainrig._script.stage import Stage
from trainrig._stages.length import Basis, length_by
from trainrig._stages.schedules import Schedules

_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
"""What torch's schedulers add to a parameter group."""


class ScriptSchedules:
    def __init__(self, stage: Stage, saved: Mapping[str, Any] | None) -> None:
        plan, self._trainer, self._saved = stage.run.plan, stage.trainer, saved
        self._schedules = Schedules(stage.trainer, plan.stages[0], stage.session.info, plan.roots)
        self._limits = [
            each if each and each > 0 else None for each in (self._trainer.max_steps, self._trainer.max_epochs)
        ]
        self._batches: int | None = None
        self._undo = ExitStack()

    @contextmanager
    def running(self, loops: Loops) -> Iterator[None]:
        with self._undo, slots.scheduling(self._trainer, self, loops):
            yield

    def optimizers_ready(self) -> None:
        """The rates become those from before the script's schedulers were built. Of a cycle, only its peak is known."""
        configs = self._trainer.lr_scheduler_configs
        for scheduler in (each.scheduler for each in configs):
            self._undo.enter_context(intercepted(scheduler, "step", lambda *_, **__: None))  # The module may hold it.
            optimizer, peaks = scheduler.optimizer, getattr(scheduler, "max_lrs", None)
            for index, group in enumerate(optimizer.param_groups):
                group["lr"] = peaks[index] if peaks else group.get("max_lr", group.get("initial_lr", group["lr"]))
                if "max_momentum" in group:
                    group.update({key: optimizer.defaults[key] for key in ("momentum", "betas") if key in group})
                for key in _OF_SCHEDULERS:
                    group.pop(key, None)
        configs.clear()
        self._schedules.note_base_rates(self._saved and self._saved["schedules"])

    def before_training(self) -> None:
        trainer, batches = self._trainer, self._trainer.num_training_batches
        self._batches = self._saved["batches"] if self._saved else None if math.isinf(batches) else int(batches)
        steps, epochs = self._limits
        self._schedules.attach(length_by(trainer, steps, epochs, Basis(self._batches), trainer.accumulate_grad_batches))
        if not self._saved:  # The Trainer's counters may go on from `ckpt_path`, or from an earlier fit.
            self._schedules.catch_up(trainer.current_epoch, Loops(trainer).steps)

    def training_started(self) -> None:
        self._schedules.start()

    def step_done(self) -> None:
        self._schedules.step()

    def validation_done(self) -> None:
        self._schedules.end_validation()

    def epoch_done(self) -> None:
        self._schedules.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches, "schedules": self._schedules.state_dict()}

    def restore(self) -> None:
        assert self._saved is not None
        self._schedules.load_state_dict(self._saved["schedules"])
