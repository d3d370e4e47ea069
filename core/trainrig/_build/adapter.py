"""Loads a peft adapter. Only peft knows how its files name the keys."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainrig._base.errors import ConfigError, listed
from trainrig._build.transformers_layout import outermost
from trainrig._checkpoints.pretrained import ADAPTER_CONFIG, is_adapter, read_json, weights_in
from trainrig._state.compiled import uncompiled
from trainrig._state.misfit import Misfit, misshapen_in

_WRAPPER = "base_model.model."

# Every setting is compared but for these patterns, so one that a later peft adds is compared too.
_NOT_COMPARED = (
    # Where the adapter came from, and how it is run.
    "auto_mapping base_model_name_or_path revision peft_version inference_mode runtime_* progressbar fan_in_fan_out",
    # What shows in the keys, whose misfits have a message of their own, and which `strict: false` may allow.
    "task_type target_modules target_parameters exclude_modules layers_to_transform layers_pattern modules_to_save",
    "bias feedforward_modules",
    # What acts only in training.
    "*dropout* tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step target_r",
    # First values, which the file replaces.
    "prompt_tuning_init* tokenizer_* eva_config d_initial init_ia3_weights init_*_bound init_logits_std",
)
_RANKS = ("r", "rank_pattern")
_INITS = ("init_lora_weights", "init_weights")
_PLAIN_INITS = (
    *(True, False, None, "zero", "gaussian", "orthogonal", "kaiming_uniform", "xavier_uniform", "lycoris"),
    *("eva", "mica", "nora"),
)
"""These only give the adapter its first values. Others, such as PiSSA's, also change the base weights."""


def adapter_files(model: nn.Module, folder: Path) -> list[Path]:
    """peft writes the adapter that is called "default" into the folder, and each other one into a folder in it."""
    names = dict.fromkeys(name for holder in _peft_models(model).values() for name in holder.peft_config)
    files = [weights_in(each) for each in (folder, *(folder / name for name in names))]
    return [file for file in files if file and is_adapter(file)]


def load_adapter(model: nn.Module, file: Path, state: Mapping[str, Any]) -> Misfit:
    with uncompiled(model) as plain:
        holders = _peft_models(plain)
        if not holders:
            raise ConfigError(
                f"{file} is a peft adapter, and the model has none. Wrap the model with peft.get_peft_model, and the "
                f"settings in {ADAPTER_CONFIG}."
            )
        fitting = {path: len(_saved_by(each, _name_for(each, file)).keys() & state) for path, each in holders.items()}
        best = [path for path, count in fitting.items() if count == max(fitting.values())]
        if len(best) > 1:
            raise ConfigError(
                f"{file} may be the adapter of any of {listed(best)}. Say which, as in start_from: "
                f"{{path: ..., into: {best[0]}}}."
            )
        return _load(holders[best[0]], file, state)


def refuse_base_weights(model: nn.Module, misfit: Misfit) -> None:
    """Adapters such as DoRA's and PiSSA's are computed from the base weights, which cannot be replaced afterwards."""
    wrapped = [key.replace(".base_layer.", ".") for key in misfit.missing if ".base_layer." in key]
    ends = {tuple(key.split(".")[-3:]) for key in wrapped}  # These are the same under any prefix.
    if _peft_models(model) and any(tuple(key.split(".")[-3:]) in ends for key in misfit.unexpected):
        raise ConfigError(
            "these are weights for a model without an adapter, and peft has wrapped this one's layers. Load them in "
            "the function that builds the model, as with from_pretrained, before it adds the adapter."
        )


def _peft_models(module: nn.Module) -> dict[str, Any]:
    return outermost(module, lambda each: getattr(each, "peft_config", None))


def _name_for(holder: Any, file: Path) -> str:
    """Which of a model's adapters the file is for. peft does not write that name into it."""
    names = [file.parent.name, "default", *holder.peft_config]
    return next(name for name in names if name in holder.peft_config)


def _saved_by(holder: Any, name: str) -> dict[str, torch.Tensor]:
    """What the adapter's file would hold now."""
    peft = import_module("peft")
    state = peft.get_peft_model_state_dict(holder, adapter_name=name, save_embedding_layers=False)
    prefix = "" if isinstance(holder, peft.PeftModel) else _WRAPPER  # transformers' own `add_adapter`.
    return {prefix + key: value for key, value in state.items()}


def _load(holder: Any, file: Path, state: Mapping[str, Any]) -> Misfit:
    peft, name = import_module("peft"), _name_for(holder, file)
    prefix = "" if isinstance(holder, peft.PeftModel) else _WRAPPER
    state = {prefix + key.removeprefix(prefix): value for key, value in state.items()}
    config, wanted = holder.peft_config[name], _saved_by(holder, name)
    misshapen = misshapen_in(state, wanted | {prefix + key: each for key, each in holder.state_dict().items()})
    _compare_settings(file, config, with_ranks=not misshapen)
    if config.is_prompt_learning and len(list(holder.prompt_encoder[name].children())) > 1:
        raise ConfigError(
            f"{file} holds only the output of the prompt encoder, and this model computes its prompts with layers that "
            "peft does not save. Start from the run's folder or a .safetensors export. To use the prompts as they are, "
            "build the model with peft.PeftModel.from_pretrained."
        )
    absent = {key: value.clone() for key, value in wanted.items() if key not in state}
    # peft expects a key for each of its `modules_to_save`. LoRA's it may find under the names of an older transformers.
    given = {key: value for key, value in wanted.items() if ".lora_" not in key}
    given |= {key: value for key, value in state.items() if key not in misshapen}
    result = peft.set_peft_model_state_dict(
        holder, {key.removeprefix(prefix): value for key, value in given.items()}, adapter_name=name
    )
    loaded = _saved_by(holder, name)
    missing = [key for key, before in absent.items() if torch.equal(loaded[key], before)]
    # peft loads prompts by itself, after torch has called them unexpected.
    return Misfit(missing, [key for key in result.unexpected_keys if key not in wanted], list(misshapen.values()))


def _compare_settings(file: Path, config: Any, *, with_ranks: bool) -> None:
    """peft reads the file, so that a setting which is newer than the file has its default."""
    own, settings = _as_json(config), file.with_name(ADAPTER_CONFIG)
    kind = read_json(settings).get("peft_type", own["peft_type"])
    if kind != own["peft_type"]:
        raise ConfigError(f"{file} was trained with peft_type={kind}, and the model has {own['peft_type']}.")
    try:
        saved = _as_json(type(config).from_pretrained(str(file.parent)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"peft cannot read {settings}: {error}") from error
    ignored = [*" ".join(_NOT_COMPARED).split(), *(() if with_ranks else _RANKS)]
    differing = [
        key
        for key, value in saved.items()
        if value != own.get(key)
        and not any(fnmatchcase(key, pattern) for pattern in ignored)
        and not (key in _INITS and value in _PLAIN_INITS and own[key] in _PLAIN_INITS)
    ]
    if differing:
        raise ConfigError(
            f"{file} was trained with {', '.join(f'{key}={saved[key]}' for key in differing)}, and the model has "
            f"{', '.join(str(own.get(key)) for key in differing)}. Set the same."
        )


def _as_json(config: Any) -> dict[str, Any]:
    text = json.dumps(config.to_dict(), default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    return dict(json.loads(text))
