"""A JSON Schema for editors, with the installed components and sections in it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from trainrig._base.terminal import notice
from trainrig._config.plan.sections import sections_by_name
from trainrig._config.plan.slots import COUNTS
from trainrig._config.presets import presets_of
from trainrig._config.schema import LIGHTNING_CLI_KEYS, ConfigKeys
from trainrig._config.tree import SLOT_LISTS, slot_kind
from trainrig._registry.component import Options
from trainrig._registry.hooks import CHECK_CONFIG
from trainrig._registry.isolation import PluginFailed, isolated
from trainrig._registry.kinds import KINDS, kind_for_slot
from trainrig._registry.registry import Registry
from trainrig._registry.usage import option_names

_IMPORT_PATH = {"type": "string", "pattern": "[.:]|^[A-Z]"}  # Or a bare class name.
_WITH_TARGET = {"type": "object", "properties": {"_target_": _IMPORT_PATH}, "required": ["_target_"]}
_SLOT_MODELS = ("#/$defs/SlotKeys", "#/$defs/SchedulerKeys", "#/$defs/OptimizerKeys")


def json_schema(registry: Registry) -> dict[str, Any]:
    schema = ConfigKeys.model_json_schema()
    models = schema["$defs"]
    for holder, path in ((schema, ()), (models["StageKeys"], ()), (models["DataKeys"], ("data",))):
        for key, described in holder["properties"].items():
            kind = kind_for_slot(slot_kind((*path, key)) or slot_kind((*path, key, 0)))
            holder["properties"][key] = _with_slots(described, kind.name if kind else "object")
        if "weight_by" in holder["properties"]:
            holder["properties"]["weight_by"]["anyOf"].append({"enum": list(COUNTS)})
    for name, (given, *others) in sections_by_name(registry).items():
        options = {} if others else _options(given.record.options, f"section.{name}.", models)
        schema["properties"][name] = options | {"description": given.record.summary}
    sound = [plugin for plugin in registry.plugins if plugin.status == "ok"]
    schema["properties"]["extends"]["examples"] = [address for plugin in sound for address in presets_of(plugin)]
    schema["properties"]["required_plugins"]["items"]["examples"] = [
        f"{x.name}>={x.version}" for x in sound if x.version
    ]
    if policies := ", ".join(plugin.name for plugin in sound if CHECK_CONFIG in plugin.hooks):
        schema["description"] = f"These plugins check a config further, and may refuse it: {policies}"
    for slot in (*KINDS, "object"):
        models[f"{slot} slot"] = _slot(slot, models, registry)
    for model in (schema, *models.values()):
        _allow_nulls(model)
    models["DataKeys"]["patternProperties"] = {
        "^val_": {"$ref": "#/$defs/dataset%20slot"},
        "^(class_path|init_args|dict_kwargs)$": {},
    }
    schema["properties"]["data"]["anyOf"].append(_WITH_TARGET)
    for key in SLOT_LISTS:
        named_entries = {"type": "object", "additionalProperties": {"anyOf": [_WITH_TARGET, {"type": "null"}]}}
        schema["properties"][key]["anyOf"].append(named_entries)
    del schema["required"]  # A file may be one of several that merge.
    return schema | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "trainrig config",
        "patternProperties": {r"^(x-|\$schema$)": {}, f"^({'|'.join(LIGHTNING_CLI_KEYS)}|fit)$": {}},
    }


def _allow_nulls(model: dict[str, Any]) -> None:
    for key, described in model.get("properties", {}).items():
        about = {"description": described["description"]} if "description" in described else {}
        model["properties"][key] = {"anyOf": [described, {"type": "null"}], **about}


def _with_slots(described: Any, kind: str) -> Any:
    if isinstance(described, list):
        return [_with_slots(item, kind) for item in described]
    if not isinstance(described, dict):
        return described
    if described.get("$ref") in _SLOT_MODELS:
        return described | {"$ref": f"#/$defs/{kind}%20slot"}
    return {key: _with_slots(item, kind) for key, item in described.items()}


def _slot(kind: str, models: dict[str, Any], registry: Registry) -> dict[str, Any]:
    entries = {registry.unique_name(entry): entry for entry in registry.entries(kind)}
    spelt = {
        label: [label, *(owner + name for name in e.component.names for owner in ("", f"{e.plugin.name}/"))]
        for label, e in entries.items()
    }
    spelt = {
        label: [x for x in names if registry.matching(kind, x) == [entries[label]]] for label, names in spelt.items()
    }
    names = [*entries, *(name for each in spelt.values() for name in each)]
    names += ["auto"] if kind == "strategy" else []
    name = {"anyOf": [{"enum": list(dict.fromkeys(names))}, _IMPORT_PATH]} if names else _IMPORT_PATH
    base = models.get(f"{kind.title()}Keys", models["SlotKeys"])
    cli = {"class_path": _IMPORT_PATH, "init_args": {"type": "object"}, "dict_kwargs": {"type": "object"}}
    cli["_partial_"] = {"type": "boolean"}
    long_form = base | {"properties": base["properties"] | cli | {"name": name}}
    for label, entry in entries.items():
        if entry.component.options is not None:
            options = _options(entry.component.options, f"{kind}.{label.replace('/', '.')}.", models)
            brought = ", ".join(entry.component.callbacks)
            long_form.setdefault("allOf", []).append(
                {
                    "if": {"properties": {"name": {"enum": list(dict.fromkeys(spelt[label]))}}, "required": ["name"]},
                    "then": {"properties": {"args": options}}
                    | ({"description": f"Brings the callbacks {brought}"} if brought else {}),
                }
            )
    return {"anyOf": [name, long_form, _WITH_TARGET]}


class _OpenWhereUnknown(GenerateJsonSchema):
    """An option of a type that JSON lacks, such as a function, may have any value."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}


def _options(model: type[Options], prefix: str, models: dict[str, Any]) -> dict[str, Any]:
    """The models within it are added to `models`, under names that start with the prefix."""
    try:
        with isolated():
            made = model.model_json_schema(
                ref_template=f"#/$defs/{prefix}{{model}}", schema_generator=_OpenWhereUnknown
            )
            options: dict[str, Any] = json.loads(json.dumps(made), parse_constant=lambda _: None)  # JSON has no inf.
    except PluginFailed as failure:
        notice(f"The schema leaves the options of {prefix.removesuffix('.')} open: {failure}")
        return {}
    models.update({prefix + key: value for key, value in options.pop("$defs", {}).items()})
    for name, field in model.model_fields.items():  # An option's earlier names are valid too.
        first, *others = option_names(name, field)[: -1 if field.validation_alias else None] or [name]
        options["properties"] |= {
            each: options["properties"][first] for each in others if first in options["properties"]
        }
    options.pop("required", None)  # A stage may inherit them, and another file may have them.
    _allow_nulls(options)
    return options
