"""An exponential moving average of the weights."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from trainrig import Step


class Ema(Callback):
    """Validation uses the average, and checkpoints hold it as their `state_dict`.

    So `test`, `predict`, `load_model` and the next stage all get the weights that were validated. The weights
    that training goes on from are in this callback's state. Buffers and frozen weights are the model's own.
    """

    swaps_weights = True

    def __init__(self, decay: float, warmup: bool) -> None:
        self._decay, self._warmup = decay, warmup
        self._updates = 0
        self._parameters: dict[str, torch.nn.Parameter] = {}
        """Not their `.data`, which cuDNN's `flatten_parameters` replaces."""
        self._averages: dict[str, torch.Tensor] = {}
        """In 32 bits or more. With 16, a small share of a difference would be rounded away."""
        self._set_aside: dict[str, torch.Tensor] = {}
        """The weights that train, while the model is validated with the average."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        named = _by_bare_name(dict(pl_module.named_parameters()))
        self._parameters = {name: each for name, each in named.items() if each.is_floating_point()}
        self._averages = {}
        self._add(name for name, each in self._parameters.items() if each.requires_grad)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if len(self._averages) < len(self._parameters):  # A callback may have thawed some.
            self._add(name for name, each in self._parameters.items() if each.requires_grad)

    def _add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._averages:
                weight = self._parameters[name].detach()
                self._averages[name] = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not Step(trainer).is_closing:
            return
        self._updates += 1
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates)) if self._warmup else self._decay
        # As in torch's AveragedModel, the average starts at the weights after the first step.
        share = 1.0 if self._updates == 1 else 1 - decay
        averages, weights = [], []
        for name, average in self._averages.items():
            weight = self._parameters[name].data
            if weight.dtype == average.dtype:
                averages.append(average)
                weights.append(weight)
            else:  # One at a time, so that there is never a second model in 32 bits.
                average.lerp_(weight.to(average.dtype), share)
        if averages:
            torch._foreach_lerp_(averages, weights, share)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._updates:
            for name, average in self._averages.items():
                self._set_aside[name] = self._parameters[name].data.clone()
                self._parameters[name].data.copy_(average)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, weight in self._set_aside.items():
            self._parameters[name].data.copy_(weight)
        self._set_aside = {}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._updates:
            averages = {_address(self._parameters[name]): average for name, average in self._averages.items()}
            state = checkpoint["state_dict"]
            for key, value in state.items():  # By address, which covers tied weights under each of their names.
                if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel():
                    state[key] = averages.get(_address(value), value)

    def state_dict(self) -> dict[str, Any]:
        if not self._updates:
            return {"updates": 0, "weights": {}}
        weights = self._set_aside or {name: self._parameters[name].data for name in self._averages}
        wider = {name: each for name, each in self._averages.items() if each.dtype != weights[name].dtype}
        return {"updates": self._updates, "weights": weights, "averages": wider}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model has just been given the checkpoint's `state_dict`: the average, in the model's own precision."""
        self._updates = state_dict["updates"]
        if not self._updates:
            return
        weights, averages = (_by_bare_name(state_dict.get(key, {})) for key in ("weights", "averages"))
        saved = [name for name in self._parameters if name in weights]
        self._averages = {name: self._averages[name] for name in saved if name in self._averages}
        self._add(saved)
        for name in saved:
            weight = self._parameters[name].data
            self._averages[name].copy_(averages.get(name, weight))
            weight.copy_(weights[name])


def _by_bare_name(by_name: dict[str, Any]) -> dict[str, Any]:
    """By name without the marks of torch.compile and pruning, which may differ between a save and a load."""
    return {name.replace("_orig_mod.", "").removesuffix("_orig"): each for name, each in by_name.items()}


def _address(tensor: torch.Tensor) -> tuple[object, int]:
    """Identifies a tensor's memory. Unlike `data_ptr`, it also tells apart empty shards."""
    tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]
    return tensor.untyped_storage(), int(tensor.storage_offset())
