"""The keys of a state dict that do not fit a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule

from trainrig._base.errors import ConfigError, listed
from trainrig._state.compiled import key_speller, keys_matched


@dataclass(frozen=True)
class Misfit:
    """The keys that a load left out."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    def __str__(self) -> str:
        parts = {"Missing": self.missing, "Unexpected": self.unexpected, "Of another shape": self.misshapen}
        return " ".join(f"{label}: {listed(keys)}." for label, keys in parts.items() if keys)


@contextmanager
def misfit_explained(module: LightningModule, state: Mapping[str, Any]) -> Iterator[None]:
    """Around Lightning's load of the checkpoint that a run resumes from, which may have been compiled otherwise."""
    try:
        with keys_matched(module):
            yield
    except RuntimeError as error:
        own, spell = module.state_dict(), key_speller(module)
        state = {spell(key): value for key, value in state.items()}
        missing, unexpected = [key for key in own if key not in state], [key for key in state if key not in own]
        misfit = Misfit(missing, unexpected, list(misshapen_in(state, own).values()))
        if not (misfit.misshapen or (misfit and module.strict_loading)):
            raise
        raise ConfigError(
            f"the checkpoint does not fit the model. {misfit} If your code adds layers while it trains, add them in "
            "on_load_checkpoint too. If you have changed the model, start a new run, with start_from."
        ) from error


def misshapen_in(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} {tuple(value.shape)} for {tuple(own[key].shape)}"
        for key, value in state.items()
        if has_shape(value) and has_shape(own.get(key)) and value.shape != own[key].shape
    }


def has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
