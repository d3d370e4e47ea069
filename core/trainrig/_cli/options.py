"""What a component, a section or any target takes, as rows for `engine describe` and the manual."""

import inspect
import json
import re
from typing import Any, NamedTuple

from pydantic import BaseModel

from trainrig._base.errors import ConfigError
from trainrig._base.signatures import is_routine, signature
from trainrig._config.plan.slots import FUNCTION_KINDS
from trainrig._registry.imports import load
from trainrig._registry.kinds import KINDS
from trainrig._registry.registry import Entry


class Option(NamedTuple):
    name: str
    type: str
    default: str
    description: str


def options_of(entry: Entry) -> list[Option]:
    if entry.component.options is not None:
        return fields_of(entry.component.options)
    return parameters_of(load(entry.component.target), entry.kind)


def parameters_of(target: Any, kind: str | None) -> list[Option]:
    """A target's parameters, without those that the engine supplies."""
    try:
        parameters = list(signature(target).parameters.values())
    except ValueError:
        raise ConfigError(f"{target.__name__} is built in, and does not tell its arguments. See its manual.") from None
    required = [each for each in parameters if each.default is each.empty]
    if kind in FUNCTION_KINDS and is_routine(target) and len(required) >= 2:
        parameters = parameters[2:]  # The output and the target.
    supplied = KINDS[kind].supplied if kind in KINDS else ()
    return [
        Option(each.name, _annotation(each), _default(each), "")
        for each in parameters
        if each.name not in supplied and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _default(parameter: inspect.Parameter) -> str:
    return "required" if parameter.default is parameter.empty else _as_written(parameter.default)


def _annotation(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return ""
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def fields_of(model: type[BaseModel]) -> list[Option]:
    properties = model.model_json_schema()["properties"]
    return [
        Option(
            field.alias or name,
            _type_of(properties[field.alias or name]),
            "required" if field.is_required() else _as_written(field.get_default(call_default_factory=True)),
            field.description or "",
        )
        for name, field in model.model_fields.items()
    ]


def _type_of(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(filter(None, map(_type_of, schema["anyOf"])))
    if "enum" in schema or "const" in schema:
        return " or ".join(map(_as_written, schema.get("enum") or [schema["const"]]))
    if "$ref" in schema:
        return "slot" if re.search("(Slot|Scheduler|Optimizer)Keys", schema["$ref"]) else "mapping"
    if schema.get("items"):
        return f"list of {_type_of(schema['items'])}"
    words = {"null": "", "object": "mapping", "array": "list", "string": "text", "boolean": "flag"}
    return str(words.get(schema.get("type", ""), schema.get("type", "any")))


def _as_written(value: Any) -> str:
    if isinstance(value, BaseModel):
        return "{}"
    return value if isinstance(value, str) and value else json.dumps(value, default=str)
