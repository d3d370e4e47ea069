"""Lightning's early stopping, with a warm-up, and with one check for each new value of the metric."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from typing_extensions import override

from trainrig import Monitor, Step


class EarlyStopping(callbacks.EarlyStopping):
    """Sets `trainer.should_stop` only once `min_epochs` and `min_steps` are reached.

    Until then the metric may yet improve, and the flag could not be cleared, since others may have set it too.
    """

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

    @property
    @override
    def state_key(self) -> str:
        """It differs from that of Lightning's EarlyStopping, which a module may also have for the same metric."""
        return f"{super().state_key} of early_stopping"

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.start(trainer)
        if trainer.min_steps:  # A hook on every batch makes the ranks agree after each, so only then is there one.
            vars(self)["on_train_batch_end"] = self._after_batch

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._check(trainer, pl_module, self._watch.after_validation(trainer))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, pl_module, self._watch.after_epoch(trainer))
        self._stop_if_due(trainer, trainer.current_epoch + 1)

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._watch.state_dict()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Find our state, whose key includes the mode. A mode that was not given may be either, so both are tried."""
        states = checkpoint["callbacks"]
        for _ in range(1 if self._is_mode_given else 2):
            shared = super().state_key  # In the checkpoints of trainrig 0.2.
            if shared in states and shared not in (each.state_key for each in vars(trainer)["callbacks"]):
                states.setdefault(self.state_key, states.pop(shared))
            if self.state_key in states or self._is_mode_given:
                return
            self._flip_mode()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._watch.load_state_dict({"mode": self.mode if self.best_score.isfinite() else None, **state_dict})

    def _check(self, trainer: Trainer, module: LightningModule, value: float | None) -> None:
        if value is None:
            return
        if self.mode != self._watch.mode:
            self._flip_mode()
        if trainer.current_epoch >= self._warmup_epochs and Step(trainer).number_in_stage > self._warmup_steps:
            self._judge(trainer, module)

    def _judge(self, trainer: Trainer, module: LightningModule) -> None:
        was_asked = trainer.should_stop
        if self.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED:  # The new value decides again.
            self.stopping_reason, self.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
        super().on_validation_end(trainer, module)
        may_lapse = self.stopping_reason in (EarlyStoppingReason.NOT_STOPPED, EarlyStoppingReason.PATIENCE_EXHAUSTED)
        if may_lapse and not _has_min_length(trainer, trainer.current_epoch):
            trainer.should_stop = was_asked

    def _after_batch(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int) -> None:
        """Stop as soon as `min_steps` allows it, unless a validation follows this batch and decides anew."""
        epochs, interval = trainer.check_val_every_n_epoch, trainer.val_check_batch
        batches = 1 + (index if epochs else trainer.fit_loop.total_batch_idx)
        validates = trainer.enable_validation and (trainer.current_epoch + 1) % (epochs or 1) == 0
        if not (validates and interval and batches % interval == 0):
            self._stop_if_due(trainer, trainer.current_epoch)

    def _stop_if_due(self, trainer: Trainer, epochs: int) -> None:
        is_waiting = self.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED
        if is_waiting and (trainer.min_epochs or trainer.min_steps) and _has_min_length(trainer, epochs):
            trainer.should_stop = True

    def _flip_mode(self) -> None:
        self.mode = "min" if self.mode == "max" else "max"
        self.min_delta, self.best_score = -self.min_delta, -self.best_score


def _has_min_length(trainer: Trainer, epochs: int) -> bool:
    return epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
