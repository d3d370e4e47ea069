"""Loads what fits of a state dict, however its keys are prefixed."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainrig._base.errors import ConfigError, listed
from trainrig._build.base_weights import Digest, differing
from trainrig._build.transformers_layout import from_file_layout, transformers_models
from trainrig._state.compiled import key_speller, uncompiled, uncompiled_name
from trainrig._state.misfit import Misfit, has_shape, misshapen_in
from trainrig._state.stripped import pruned_like

_WRAPPERS = ("model.", "module.", "net.")


def load_state(model: torch.nn.Module, state: Mapping[str, Any]) -> Misfit:
    """Load what fits. Only loading can tell, because a module may resize or rename as it loads."""
    state = pruned_like(model, _with_base(model, _with_own_prefix(model, state)))
    misshapen: dict[str, str] = {}
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError:
        misshapen = misshapen_in(state, model.state_dict())
        if not misshapen:
            raise
        result = model.load_state_dict({k: v for k, v in state.items() if k not in misshapen}, strict=False)
    missing, unexpected = result or ([], [])  # An override may return nothing.
    # safetensors stores tied weights once.
    own = {key: value for key, value in model.state_dict().items() if has_shape(value) and value.numel()}
    loaded = {value.data_ptr() for key, value in own.items() if key in state}
    missing = [key for key in missing if key not in state and not (key in own and own[key].data_ptr() in loaded)]
    return Misfit(missing, list(unexpected), list(misshapen.values()))


def _with_base(model: torch.nn.Module, state: Any) -> Mapping[str, Any]:
    """A digest stands for a tensor that another run has left out of its checkpoint. The model must have that one."""
    own = model.state_dict()
    digests = {key: each for key, each in state.items() if isinstance(each, Digest) and key in own}
    if different := differing(model, digests):
        raise ConfigError(
            f"that checkpoint has only what was trained, and this model has other base weights: {listed(different, 3)}"
            ". Build the model as that run did, or start from its whole weights, which engine export writes."
        )
    state.update({key: own[key] for key in digests})
    return state  # type: ignore[no-any-return]


def in_layout_of(model: torch.nn.Module, state: Mapping[str, Any], *, is_transformers_file: bool) -> Mapping[str, Any]:
    """Converts weights for the model, if that is or wraps one of transformers' and they have the layout of its files.

    A file that transformers wrote has that layout even where its keys fit, as a tensor may be transposed.
    """
    with uncompiled(model) as plain:
        parts = list(transformers_models(plain).values())
        if len(parts) != 1 or any(isinstance(each, Digest) for each in state.values()):
            return state
        own = plain.state_dict().keys()
        keys = _with_own_prefix(plain, state).keys()
        if not is_transformers_file and (keys <= own or own <= keys):
            return state
        other = from_file_layout(parts[0], state if is_transformers_file else _with_own_prefix(parts[0], state))
        return (
            other
            if is_transformers_file or len(_with_own_prefix(plain, other).keys() & own) > len(keys & own)
            else state
        )


def _with_own_prefix(model: torch.nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add or remove the prefix of a wrapper, if more keys fit that way. A Hugging Face model names its own."""
    own, base = set(map(uncompiled_name, model.state_dict())), getattr(model, "base_model_prefix", None)
    wrappers = [*_WRAPPERS, *([f"{base}."] if base else [])]
    prefixes = [*wrappers, *(outer + inner for outer in wrappers for inner in wrappers)]
    spellings: list[Callable[[str], str]] = [
        str,
        *(lambda key, prefix=prefix: key.removeprefix(prefix) for prefix in prefixes),
        *(prefix.__add__ for prefix in prefixes),
    ]
    keys = [uncompiled_name(str(key)) for key in state]
    prefixed, compiled = max(spellings, key=lambda spell: sum(spell(key) in own for key in keys)), key_speller(model)
    return _renamed(state, lambda key: compiled(prefixed(uncompiled_name(key))))


def _renamed(state: Mapping[str, Any], spell: Callable[[str], str]) -> Mapping[str, Any]:
    renamed: Any = OrderedDict((spell(str(key)), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):  # Modules read the version in which they were saved.
        renamed._metadata = {spell(f"{name}." if name else "").removesuffix("."): v for name, v in versions.items()}
    return renamed  # type: ignore[no-any-return]


def under(prefix: str, state: Mapping[str, Any]) -> Mapping[str, Any]:
    part: Any = OrderedDict((key, value) for key, value in state.items() if key.startswith(prefix))
    part._metadata = {k: v for k, v in getattr(state, "_metadata", {}).items() if f"{k}.".startswith(prefix)}
    return _renamed(part, lambda key: key.removeprefix(prefix))
