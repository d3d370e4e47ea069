"""How a fit is set up, in texts that a resume compares with those that were saved."""

import json
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from trainrig._base.errors import ConfigError
from trainrig._checkpoints.hyperparameters import loggable
from trainrig._config.record import flattened
from trainrig._lightning.attached import validation_interval
from trainrig._script import differences
from trainrig._script.session import Session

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


class Description:
    """Make it before any hook of the fit has run. `saved` has the `settings` and `lengths` of a checkpoint."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer, self.limits = session, trainer, [trainer.max_epochs, trainer.max_steps]
        module, data_module = trainer.lightning_module, vars(trainer).get("datamodule")
        given = session.run.plan.document()
        found = {name: getattr(trainer, name) for name in _OF_TRAINER}
        found |= {"val_check_interval": validation_interval(trainer), "the model": type(module).__name__}
        found |= {f"the setting {key}": given.get(key) for key in ("callbacks", "strategy", "sampler", "schedulers")}
        found |= flattened({"hparams": loggable(module)})
        if hasattr(data_module, "hparams_initial"):
            found |= flattened({"datamodule": {"hparams": loggable(data_module)}})  # type: ignore[arg-type]
        self.settings = {name: _text(value) for name, value in found.items()}

    def add_optimizers(self) -> None:
        """Their defaults. A scheduler has set the groups' first rates by now, which may depend on the fit's length."""
        self.settings["the optimizers"] = _text([type(each).__name__ for each in self._trainer.optimizers])
        for index, optimizer in enumerate(self._trainer.optimizers):
            name = f"optimizer {index}" if index else "optimizer"
            for key, value in getattr(optimizer, "defaults", {}).items():
                if key not in _OF_KERNELS and isinstance(value, int | float | tuple):
                    self.settings[f"the {name}'s {key}"] = _text(value)

    def changed_limits(self, saved: Mapping[str, Any]) -> differences.Lengths:
        pairs = zip(saved.get("lengths", self.limits), self.limits, strict=True)
        return [(old, new) for old, new in pairs if old != new]

    def refuse_changes(self, saved: Mapping[str, Any], fit_name: str, *, is_replayed: bool) -> None:
        """Only the limits of the latest fit may change, and with them the arguments that have their values."""
        session, run, limits = self._session, self._session.run, self.changed_limits(saved)
        if is_replayed and limits:
            raise ConfigError(
                f"{fit_name} of {session.folder} cannot get another length, since a later fit has gone on from its "
                "end. Put max_epochs and max_steps back, or start a new run."
            )
        year, patterns = session.record.created[:4], run.plan.keys.checkpoint.attributes
        found = differences.changed_settings(saved["settings"], self.settings, patterns, year)
        changes = [each for each in found if not differences.is_respelled(each, run.plan.registry)]
        changes += [] if is_replayed else run.changed_arguments
        if changes := [each for each in changes if not each.is_among(limits)]:
            raise differences.refusal(str(session.folder), changes)


def hyperparameters(module: LightningModule) -> dict[str, Any]:
    """As JSON can hold them."""
    found: dict[str, Any] = json.loads(_text(flattened(loggable(module))))
    return found


def _text(value: object) -> str:
    """The same in any process, which the `repr` of an object or a set is not."""
    if isinstance(value, str):
        return str.__str__(value)  # An enum's value.
    return json.dumps(value, default=_plain, ensure_ascii=False, skipkeys=True)


def _plain(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(_text, value))
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
