"""Decides which of `save_hyperparameters`' values a checkpoint holds, for `load_from_checkpoint` to build from."""

import inspect
import os
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch import LightningDataModule, LightningModule
from omegaconf import DictConfig, ListConfig

from trainrig._base.errors import listed
from trainrig._base.secrets import is_private, is_secret, remember, secrets_in
from trainrig._base.signatures import signature
from trainrig._base.terminal import notice
from trainrig._checkpoints.snapshot import ATOMS, loads_safely

_LEFT_OUT = "pass it to load_from_checkpoint, or use Run.load_model()"
_DEEPEST_OBJECT = 4

Holder = LightningModule | LightningDataModule


def keep_hyperparameters(checkpoint: dict[str, Any], holder: Holder, *, unsafe: bool, says: bool = True) -> None:
    """Secrets are always left out, and so are objects unless the checkpoint may be unsafe."""
    values = checkpoint.get(holder.CHECKPOINT_HYPER_PARAMS_KEY)
    if not isinstance(values, Mapping):
        return
    if not unsafe:
        values = {key: _as_plain(value, _with_attributes) for key, value in values.items()}
        checkpoint.pop(holder.CHECKPOINT_HYPER_PARAMS_TYPE, None)
    secrets = _secret_names(values)
    objects = [key for key, value in values.items() if not unsafe and key not in secrets and not _is_safe(value)]
    if unsafe and not secrets:
        return
    kept = {key: value for key, value in values.items() if key not in secrets and key not in objects}
    is_one_argument = _parameter(holder, checkpoint.get(holder.CHECKPOINT_HYPER_PARAMS_NAME)) is not None
    for key in (*objects, *secrets):
        if is_one_argument or _would_be_replaced(holder, key, values[key]):
            kept[key] = _placeholder()
    checkpoint[holder.CHECKPOINT_HYPER_PARAMS_KEY] = kept
    if says and (secrets or objects):
        fix = " For load_from_checkpoint to find the objects too, set checkpoint.unsafe: true." if objects else ""
        notice(
            f"Checkpoints leave out the hyperparameters {listed([*objects, *secrets])}, which are secret, from the "
            "environment or not safe to load. Run.load_model() rebuilds them from the config, and load_from_checkpoint "
            f"needs them as arguments.{fix}"
        )


def loggable(holder: Holder) -> dict[str, Any]:
    """The hyperparameters that Lightning would give the loggers, but for secrets and objects."""
    values = {str(key): _as_plain(value) for key, value in holder.hparams_initial.items()}
    data: dict[str, Any] = without_secrets({key: value for key, value in values.items() if _is_data(value)})
    return data


def without_secrets(hyperparameters: Any) -> Any:
    """What a logger's `log_hyperparams` is given: the same object, unless it holds a secret."""
    values = vars(hyperparameters) if isinstance(hyperparameters, Namespace) else hyperparameters
    if not isinstance(values, Mapping) or not (secrets := _secret_names(values)):
        return hyperparameters
    return {key: value for key, value in values.items() if key not in secrets}


def _secret_names(values: Mapping[Any, Any]) -> list[Any]:
    """Those that hold a secret at any depth: by its name there, or as a value that is hidden elsewhere."""
    leaves = {name: list(_leaves(name, value, 0, set())) for name, value in values.items()}
    named = {name: [each for key, leaf in pairs for each in secrets_in(key, leaf)] for name, pairs in leaves.items()}
    remember(secret for secrets in named.values() for secret in secrets)
    return [name for name, pairs in leaves.items() if named[name] or any(is_private(str(leaf)) for _, leaf in pairs)]


def _leaves(key: object, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[object, str | int]]:
    """Each text and whole number, with the nearest key. `depth` counts the objects on the way."""
    if isinstance(value, str | int):
        yield key, value
    elif isinstance(value, bytes | PurePath):
        yield key, os.fsdecode(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Mapping):
            for name, item in value.items():
                yield from _leaves(name, item, depth, seen)
        elif isinstance(value, Sequence | Set) and not isinstance(value, range):
            for item in value:
                yield from _leaves(key, item, depth, seen)
        elif depth < _DEEPEST_OBJECT and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
            yield from _leaves(key, vars(value), depth + 1, seen)


def _placeholder() -> Mapping[str, str]:
    """A value that loads safely anywhere, and with which no model can be built.

    A constructor may take text or None for a choice of its own, and go on. But it also calls `save_hyperparameters`,
    which copies each argument, and this cannot be copied. An argument given to `load_from_checkpoint` replaces it.
    """
    placeholder = OrderedDict(left_out=_LEFT_OUT)
    vars(placeholder)["__deepcopy__"] = _LEFT_OUT
    return placeholder


def _would_be_replaced(holder: Holder, name: str, value: Any) -> bool:
    """Whether `load_from_checkpoint` would build the model with another value, if it found none under this name."""
    own = signature(type(holder).__init__).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in own.values())
    if name not in own and not takes_any:
        return False
    parameter = _parameter(holder, name)
    if parameter is None:
        return True
    # A credential opens the way to something, and chooses nothing. Libraries take an absent one from the environment.
    if isinstance(value, str) and is_secret(name, value) and parameter.default is None:
        return False
    is_default = parameter.default is value
    return not is_default and (name not in own or parameter.default is not parameter.empty)


def _parameter(holder: Holder, name: Any) -> inspect.Parameter | None:
    """That of the nearest class that takes the argument, since a subclass may pass `**kwargs` on."""
    for kind in type(holder).__mro__:
        found = signature(vars(kind)["__init__"]).parameters.get(name) if "__init__" in vars(kind) else None
        if found and found.kind not in (found.VAR_POSITIONAL, found.VAR_KEYWORD):
            return found
    return None


def _with_attributes(items: dict[Any, Any]) -> Mapping[Any, Any]:
    """A mapping that loads safely anywhere, and gives `load_from_checkpoint`'s model its keys as attributes."""
    mapping = OrderedDict(items)
    vars(mapping).update({key: item for key, item in items.items() if not hasattr(mapping, str(key))})
    return mapping


def _as_plain(value: Any, mapping: Callable[[dict[Any, Any]], Any] = dict) -> Any:
    """Paths become text and NumPy's scalars Python's, as in a config. `mapping` replaces those that have attributes."""
    if isinstance(value, ListConfig | DictConfig) and "${oc.env:" in str(value):
        return value  # The script's own. Reading it would fill in a variable that the engine knows nothing of.
    if isinstance(value, ListConfig):
        return [_as_plain(item, mapping) for item in value]
    if type(value) in (DictConfig, AttributeDict):
        return mapping({key: _as_plain(item, mapping) for key, item in value.items()})
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple) and not _is_data(value):
        return type(value)(_as_plain(item, mapping) for item in value)
    if type(value) is dict and not _is_data(value):
        return {_as_plain(key): _as_plain(item, mapping) for key, item in value.items()}
    return value


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, [*value, *value.values()] if type(value) is dict else value))
    return type(value) in ATOMS


def _is_safe(value: Any) -> bool:
    if type(value) in ATOMS or type(value) is torch.Tensor:
        return True
    if type(value) in (list, tuple, dict):
        return all(map(_is_safe, [*value, *value.values()] if type(value) is dict else value))
    return not isinstance(value, torch.nn.Module) and loads_safely(value)
