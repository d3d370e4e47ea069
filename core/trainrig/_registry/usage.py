"""What a slot of a run has resolved to, and how its options are recognised in a later version of the plugin."""

import datetime
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, ConfigDict
from pydantic.fields import FieldInfo

from trainrig._base.secrets import is_private, secrets_in


class Usage(BaseModel):
    """An entry of `components` in run.json."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    slot: str
    stage: str | None = None
    """None for a slot of the whole run."""
    kind: str
    name: str
    target: str
    plugin: str | None = None
    """None where the slot names its target itself."""
    distribution: str | None = None
    versions: list[str] = []
    """Each version of the plugin that has trained the run, from the first to the latest."""
    options: dict[str, Any] = {}
    """As validated, without secrets or texts from the environment."""
    defaults: dict[str, Any] = {}
    """The options' defaults as the run found them first. Those within an option `NAME` are under `NAME.`."""
    is_default: bool = False
    names_plugin: bool = False
    """Whether the config has written it as `plugin/name`."""
    class_name: str | None = None
    state_key: str | None = None
    """With `class_name`, the key under which the run's checkpoints have the built object's state."""

    @property
    def source(self) -> str:
        return " ".join([str(self.plugin), *self.versions[-1:]])


def option_names(name: str, field: FieldInfo) -> list[str]:
    """An option's aliases, and then its field's name. A config can always use the first."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [*(each for each in choices if isinstance(each, str)), name]


def under_todays_names(values: Mapping[str, Any], model: type[BaseModel] | None) -> dict[str, Any]:
    """The values, with each key that is an alias of an option renamed to that option's field."""
    fields = model.model_fields.items() if model else ()
    names = {old + dot: name + dot for name, field in fields for old in option_names(name, field) for dot in ("", ".")}
    return {names.get(key, key): value for key, value in values.items()}


def as_data(value: Any, key: object = None) -> Any:
    """The value as JSON holds it. Raises `ValueError` for a live object or a secret, which a run does not record."""
    if isinstance(value, BaseModel | Mapping):
        return {str(name): as_data(item, name) for name, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [as_data(item, key) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(as_data(list(value), key), key=repr)
    if isinstance(value, Enum):
        return as_data(value.value, key)
    if isinstance(value, PurePath | datetime.date | datetime.time | datetime.timedelta):
        value = str(value)
    if value is not None and type(value) not in (bool, int, float, str):
        raise ValueError(f"<{type(value).__name__}>")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(str(value))
    if value is not None and (secrets_in(key, value) or is_private(str(value))):
        raise ValueError("<hidden>")
    return value


def defaults_of(model: type[BaseModel], above: tuple[type, ...] = ()) -> dict[str, Any]:
    """The defaults that a run records. Not a text from a `default_factory`, which mostly comes from the machine."""
    found: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if not field.is_required() and not getattr(field, "default_factory_takes_validated_data", False):
            with suppress(Exception):  # It cannot be recorded, or its factory fails here and the config does without.
                default = as_data(field.get_default(call_default_factory=True), name)
                if not (field.default_factory and _has_text(default)):
                    found[name] = default
        inner = set(models_in(field.annotation))
        if len(inner) == 1 and inner.isdisjoint((*above, model)):
            found[f"{name}."] = defaults_of(inner.pop(), (*above, model))
    return found


def with_defaults(given: Any, annotation: Any, kept: Mapping[str, Any]) -> Any:
    """What a config gives, with the `kept` defaults spelt out wherever the plugin has others now."""

    def spelt_out(options: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
        result, now, before = dict(options), defaults_of(model), under_todays_names(kept, model)
        for name, field in model.model_fields.items():
            names = option_names(name, field)
            if key := next((each for each in names if each in options), None):
                result[key] = with_defaults(options[key], field.annotation, before.get(f"{name}.", {}))
            elif name in before and (name not in now or now[name] != before[name]):
                result[names[0]] = before[name]
        return result

    return map_models(given, annotation, spelt_out) if kept else given


def map_models(value: Any, annotation: Any, change: Callable[[dict[str, Any], type[BaseModel]], Any]) -> Any:
    """Apply `change` to each outermost mapping in `value` that the annotation types as a pydantic model."""
    if isinstance(value, dict) and models_in(annotation) == [annotation]:
        return change(value, annotation)
    for inner in get_args(annotation):
        if get_origin(annotation) in (Union, UnionType, Annotated):
            value = map_models(value, inner, change)
        elif isinstance(value, dict):
            value = {key: map_models(item, inner, change) for key, item in value.items()}
        elif isinstance(value, list):
            value = [map_models(item, inner, change) for item in value]
    return value


def models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in models_in(argument)]


def _has_text(data: Any) -> bool:
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return isinstance(data, str) or any(map(_has_text, items))
