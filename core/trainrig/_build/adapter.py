"""Loads a peft adapter. Only peft knows how its files name the keys."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from trainrig._build.misfit import Misfit, misshapen_in
from trainrig._checkpoints.pretrained import ADAPTER_CONFIG, read_json
from trainrig._errors import ConfigError

_WRAPPER = "base_model.model."
_UNSEEN_IN_SHAPES = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


def load_adapter(model: torch.nn.Module, file: Path, state: Mapping[str, Any]) -> Misfit:
    holder: Any = next((each for each in model.modules() if getattr(each, "peft_config", None)), None)
    if holder is None:
        raise ConfigError(
            f"{file} is a peft adapter, and the model has none. Wrap the model with peft.get_peft_model, and the "
            f"settings in {ADAPTER_CONFIG}."
        )
    peft, name = import_module("peft"), next(iter(holder.peft_config))
    saved = read_json(file.with_name(ADAPTER_CONFIG))
    for key in _UNSEEN_IN_SHAPES:
        if key in saved and (own := getattr(holder.peft_config[name], key, saved[key])) != saved[key]:
            raise ConfigError(f"{file} was trained with {key}={saved[key]}, and the model has {own}. Set the same.")
    if not isinstance(holder, peft.PeftModel):  # transformers' own `add_adapter`.
        state = {key.removeprefix(_WRAPPER): value for key, value in state.items()}
    wanted = peft.get_peft_model_state_dict(holder, adapter_name=name, save_embedding_layers=False)
    misshapen = misshapen_in(state, wanted)
    fitting = {key: value for key, value in state.items() if key not in misshapen}
    # peft expects a key for each of its `modules_to_save`.
    result = peft.set_peft_model_state_dict(holder, wanted | fitting, adapter_name=name)
    return Misfit([key for key in wanted if key not in state], list(result.unexpected_keys), list(misshapen.values()))
