"""`engine config` and `engine describe`."""

import inspect
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from trainrig._cli.listing import known_kind
from trainrig._config.record import as_yaml
from trainrig._config.resolve import read_sources
from trainrig._errors import ConfigError, listed
from trainrig._imports import load
from trainrig._plan.json_schema import json_schema
from trainrig._plan.planner import make_plan
from trainrig._registry.hooks import SUPPLIED
from trainrig._registry.registry import Entry, Registry
from trainrig._terminal import say, show_table

_NAME_KEY = re.compile(r"\.(name|class_path|_target_)$")


class Option(NamedTuple):
    name: str
    type: str
    default: str
    description: str


def show_config(sources: Sequence[str], schema: bool) -> None:
    if schema:
        print(json.dumps(json_schema(make_plan(read_sources(sources)).registry if sources else Registry()), indent=2))
        return
    plan = make_plan(read_sources(sources))
    print(as_yaml(plan.document()), end="")
    unchecked = [_NAME_KEY.sub("", slot.origin.key) for slot in plan.slots() if slot.options is None]
    unchecked += ["trainer"] if any(stage.keys.trainer for stage in plan.stages) else []
    say(
        f"The config is valid so far. Not checked, because that needs imports: the hardware, and the targets and "
        f"arguments of {listed(dict.fromkeys(unchecked), 20)}. 'engine train --check' checks those.",
        stderr=True,
    )


def describe_component(name: str, kind: str | None) -> None:
    kind, registry = kind and known_kind(kind), Registry()
    entries = registry.matching(kind, name)
    if not entries:
        raise ConfigError(registry.explain_absence(kind, name))
    for entry in entries:
        component, options = entry.component, options_of(entry)
        say(f"{component.name}: a {entry.kind} from the plugin {entry.plugin.name}", style="bold")
        say(
            component.summary
            + (f". Its default interval is {component.interval}." if entry.kind == "scheduler" else "")
        )
        say(f"Target: {component.target}\n")
        if options:
            show_table(Option._fields, options)
        arguments = [f"{each.name}: {'...' if each.default == 'required' else each.default}" for each in options]
        required = [text for text in arguments if text.endswith("...")] or arguments[:1]
        slot = registry.unique_name(entry)
        slot = f"{{name: {slot}, args: {{{', '.join(required)}}}}}" if required else slot
        is_list = entry.kind in ("logger", "scheduler", "callback")
        say("\nIn a config:\n" + (f"  {entry.kind}s:\n    - {slot}\n" if is_list else f"  {entry.kind}: {slot}\n"))


def options_of(entry: Entry) -> list[Option]:
    if entry.component.options is not None:
        return fields_of(entry.component.options)
    parameters = inspect.signature(load(entry.component.target)).parameters.values()
    return [
        Option(each.name, "", "required" if each.default is each.empty else _as_written(each.default), "")
        for each in parameters
        if each.name not in SUPPLIED[entry.kind] and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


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
