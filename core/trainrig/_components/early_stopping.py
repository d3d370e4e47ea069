"""Lightning's early stopping, with a warm-up, and with one check for each new value of the metric."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer, callbacks
from typing_extensions import override

from trainrig import Monitor, Step


class EarlyStopping(callbacks.EarlyStopping):
    def __init__(
        self,
        monitor: str,
        mode: Literal["min", "max"] | None,
        warmup_epochs: int,
        warmup_steps: int,
        **rule: Any,
    ) -> None:
        self._watch = Monitor(monitor, mode, owner="early_stopping")
        super().__init__(monitor, mode=self._watch.mode, check_on_train_epoch_end=False, **rule)
        self._warmup_epochs, self._warmup_steps, self._is_mode_given = warmup_epochs, warmup_steps, mode is not None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.start(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._check(trainer, pl_module, self._watch.after_validation(trainer))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, pl_module, self._watch.after_epoch(trainer))

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._watch.state_dict()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """The state's key has the mode in it, which may have been found only while training."""
        if not self._is_mode_given and self.state_key not in checkpoint["callbacks"]:
            self._turn_around()
            if self.state_key not in checkpoint["callbacks"]:
                self._turn_around()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._watch.load_state_dict({"mode": self.mode if self.best_score.isfinite() else None, **state_dict})

    def _check(self, trainer: Trainer, module: LightningModule, value: float | None) -> None:
        if value is None:
            return
        if self.mode != self._watch.mode:
            self._turn_around()
        if trainer.current_epoch >= self._warmup_epochs and Step(trainer).number_in_stage > self._warmup_steps:
            super().on_validation_end(trainer, module)

    def _turn_around(self) -> None:
        self.mode = "min" if self.mode == "max" else "max"
        self.min_delta, self.best_score = -self.min_delta, -self.best_score
