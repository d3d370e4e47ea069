"""How a fit is set up, in texts that a resume compares with those that were saved."""

import json
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from trainrig._checkpoints.hyperparameters import loggable
from trainrig._config.record import flattened
from trainrig._lightning.attached import validation_interval

_OF_TRAINER = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "precision",
    "reload_dataloaders_every_n_epochs",
    "world_size",
)
_OF_KERNELS = ("foreach", "fused", "capturable")
"""An optimizer's options that follow from the machine."""


def of_objects(trainer: Trainer, settings: Mapping[str, Any]) -> dict[str, str]:
    """Before any hook of the fit has run."""
    module, data_module = trainer.lightning_module, vars(trainer).get("datamodule")
    found = {name: getattr(trainer, name) for name in _OF_TRAINER}
    found |= {"val_check_interval": validation_interval(trainer), "the model": type(module).__name__}
    found |= {f"the setting {key}": settings.get(key) for key in ("callbacks", "strategy", "sampler", "schedulers")}
    found |= flattened({"hparams": loggable(module)})
    if hasattr(data_module, "hparams_initial"):
        found |= flattened({"datamodule": {"hparams": loggable(data_module)}})  # type: ignore[arg-type]
    return {name: _text(value) for name, value in found.items()}


def of_optimizers(trainer: Trainer) -> dict[str, str]:
    """As they were built. A scheduler has set its first rate by now, which may depend on the fit's length."""
    found: dict[str, Any] = {"the optimizers": [type(each).__name__ for each in trainer.optimizers]}
    for index, optimizer in enumerate(trainer.optimizers):
        name = f"optimizer {index}" if index else "optimizer"
        for key, value in getattr(optimizer, "defaults", {}).items():
            if key not in _OF_KERNELS and isinstance(value, int | float | tuple):
                found[f"the {name}'s {key}"] = value
    return {name: _text(value) for name, value in found.items()}


def hyperparameters(module: LightningModule) -> dict[str, Any]:
    """As JSON can hold them."""
    found: dict[str, Any] = json.loads(_text(flattened(loggable(module))))
    return found


def lengths(trainer: Trainer) -> list[int | None]:
    return [trainer.max_epochs, trainer.max_steps]


def _text(value: object) -> str:
    """The same in any process, which the `repr` of an object or a set is not."""
    if isinstance(value, str):
        return str.__str__(value)  # An enum's value.
    return json.dumps(value, default=_plain, ensure_ascii=False, skipkeys=True)


def _plain(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(_text, value))
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
