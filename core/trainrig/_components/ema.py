"""An exponential moving average of the weights."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from trainrig import Step


class Ema(Callback):
    """Validation uses the average, and checkpoints hold it as their `state_dict`.

    So `test`, `predict`, `load_model` and the next stage all get the weights that were validated. The weights
    that training goes on from are in this callback's state. Buffers are the model's own, not averaged.
    """

    def __init__(self, decay: float, warmup: bool) -> None:
        self._decay, self._warmup = decay, warmup
        self._updates = 0
        self._weights: dict[str, torch.Tensor] = {}
        self._other: dict[str, torch.Tensor] = {}
        """The average, except during validation, when it has changed places with the weights."""
        self._is_swapped = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights = {name: each.data for name, each in pl_module.named_parameters() if each.is_floating_point()}
        self._other = {name: each.clone() for name, each in self._weights.items()}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if Step(trainer).is_closing:
            self._updates += 1
            decay = min(self._decay, (1 + self._updates) / (10 + self._updates)) if self._warmup else self._decay
            # As in torch's AveragedModel, the average starts at the weights after the first step.
            share = 1.0 if self._updates == 1 else 1 - decay
            torch._foreach_lerp_(list(self._other.values()), list(self._weights.values()), share)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._updates:
            self._swap()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_swapped:
            self._swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._updates:
            averages = {self._weights[name].data_ptr(): average for name, average in self._other.items()}
            state = checkpoint["state_dict"]
            for key, value in state.items():  # By address, which covers tied weights under each of their names.
                if isinstance(value, torch.Tensor) and value.numel():
                    state[key] = averages.get(value.data_ptr(), value)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "weights": self._weights if self._updates else {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model has just been given the checkpoint's `state_dict`, which is the average."""
        self._updates = state_dict["updates"]
        if not self._updates:
            return
        for name, weights in self._weights.items():
            self._other[name].copy_(weights)
            weights.copy_(state_dict["weights"][name])

    def _swap(self) -> None:
        for name, weights in self._weights.items():
            held = weights.clone()
            weights.copy_(self._other[name])
            self._other[name].copy_(held)
        self._is_swapped = not self._is_swapped
