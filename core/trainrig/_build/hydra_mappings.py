"""Hydra hands a `_target_` its mappings as OmegaConf's, so the code that takes them may read `encoder.width`."""

import re
from typing import Any

from lightning.fabric.utilities import AttributeDict
from omegaconf import DictConfig

from trainrig._build.signature import Expected

_INTERPOLATION = re.compile(r"(\\*)\$\{")


def with_attributes(value: Any, expected: Expected) -> Any:
    """A parameter that asks for a `dict` gets one that also has attributes. Lists outside any mapping stay lists."""
    if dict in expected.kinds and DictConfig not in expected.kinds:
        return _as_dicts(value)
    if type(value) in (list, tuple):
        return type(value)(with_attributes(item, Expected()) for item in value)
    if type(value) is dict:
        return DictConfig(_escaped(value), flags={"allow_objects": True})
    return value


def _as_dicts(value: Any) -> Any:
    if type(value) is dict:
        return AttributeDict({key: _as_dicts(item) for key, item in value.items()})
    return [_as_dicts(item) for item in value] if type(value) is list else value


def _escaped(value: Any) -> Any:
    """The values are final, and a `${` in a text or a password must not be evaluated again."""
    if type(value) is dict:
        return {key: _escaped(item) for key, item in value.items()}
    if type(value) is list:
        return [_escaped(item) for item in value]
    return _INTERPOLATION.sub(r"\1\1\\${", value) if type(value) is str else value
