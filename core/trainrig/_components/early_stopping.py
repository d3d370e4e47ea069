"""Lightning's early stopping, with a warm-up, and with one check for each new value of the metric."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer, callbacks

from trainrig._assembly.monitor import Monitor, mode_for
from trainrig._lightning.steps import step_in_progress


class EarlyStopping(callbacks.EarlyStopping):
    def __init__(
        self,
        monitor: str,
        mode: Literal["min", "max"] | None,
        warmup_epochs: int,
        warmup_steps: int,
        **rule: Any,
    ) -> None:
        super().__init__(monitor, mode=mode_for(monitor, mode), check_on_train_epoch_end=False, **rule)
        self._watch = Monitor(monitor, "early_stopping: ")
        self._warmup_epochs, self._warmup_steps = warmup_epochs, warmup_steps

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._check(trainer, pl_module, self._watch.after_validation(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, pl_module, self._watch.after_epoch(trainer))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"per_epoch": self._watch.per_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._watch.per_epoch = state_dict["per_epoch"]

    def _check(self, trainer: Trainer, module: LightningModule, value: float | None) -> None:
        is_warm = trainer.current_epoch >= self._warmup_epochs and step_in_progress(trainer) > self._warmup_steps
        if value is not None and is_warm:
            super().on_validation_end(trainer, module)
