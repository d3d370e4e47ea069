"""Validates a tree against a pydantic model, and words each error for the person who wrote the config."""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from trainrig._base.errors import ConfigError, suggest
from trainrig._base.secrets import hide_secrets, is_secret
from trainrig._config.schema import LIGHTNING_CLI_KEYS, ConfigKeys, DataKeys, SlotKeys, StageKeys
from trainrig._config.tree import KeyPath, Node, is_split
from trainrig._config.yaml_reader import scalar
from trainrig._registry.usage import map_models, models_in

Model = TypeVar("Model", bound=BaseModel)

# What other tools call our keys.
_SYNONYMS = {
    "seed_everything": "seed",
    "lr_scheduler": "schedulers",
    "epochs": "max_epochs",
    "criterion": "loss",
    "learning_rate": "lr",
    "accumulate_grad_batches": "accumulate",
    "ckpt_path": "start_from",
    "validation": "val",
    "defaults": "extends",
}
_FOR_SCRIPTS = ("train", "test", "paths", "tags", "extras")
"""Hydra's templates have these, and they only look like keys of ours."""


def validate(model: type[Model], node: Node, value: Any, sections: Collection[str] = ()) -> Model:
    """Validate `value`, which was taken from `node`. Text such as `"64"` or `yes` gets its type there too.

    `sections` names the top-level keys that plugins add, for the wording of errors.
    """
    try:
        typed = model.model_validate(value)
    except ValidationError as error:
        raise ConfigError(*_problems(model, node, error, sections)) from None
    return validate(model, node, _with_texts(value, node), sections) if _retype(node, typed) else typed


def _retype(node: Node, typed: Any) -> bool:
    """Give the tree the model's types. Returns whether a number such as `1.10` has become text as it was written."""
    if isinstance(node.value, str) and type(typed) in (bool, int, float):
        node.value = typed
    elif type(typed) is str and type(node.value) in (int, float) and not node.origin.is_recorded:
        if node.text and typed != node.text and scalar(typed) == node.value == scalar(node.text):
            node.value = str(node.text)
            return True
    elif isinstance(typed, BaseModel | dict | list | tuple):
        items = enumerate(typed) if isinstance(typed, list | tuple) else dict(typed).items()
        return sum(_retype(child, item) for key, item in items if (child := node.get(key))) > 0
    return False


def _with_texts(value: Any, node: Node | None) -> Any:
    """`value` with the texts that `_retype` has put in the place of numbers."""
    if node and node.children() and isinstance(value, dict):
        return {key: _with_texts(item, node.child(key)) for key, item in value.items()}
    if node and node.children() and isinstance(value, list):
        return [_with_texts(item, node.child(index)) for index, item in enumerate(value)]
    return node.value if node and isinstance(node.value, str) and type(value) in (int, float) else value


def schema_data(node: Node, path: KeyPath = ()) -> Any:
    """Plain data for the models in `schema.py`: without nulls, which mean the default, and without `data.val_*`."""
    if isinstance(node.value, list):
        return [schema_data(child, (*path, index)) for index, child in enumerate(node.value)]
    if not isinstance(node.value, dict) or path[-1:] in (("args",), ("trainer",)):
        return node.plain()
    return {
        key: schema_data(child, (*path, key))
        for key, child in node.value.items()
        if child.value is not None and not (path[-1:] == ("data",) and key != "val" and _is_val(key))
    }


def unknown_nulls(model: type[BaseModel], node: Node, sections: Collection[str] = ()) -> Iterator[str]:
    """A problem for each unknown key that is null, which `schema_data` hides from the model. A run's own may pass."""
    for key, child in node.children().items():
        field = model.model_fields.get("val" if model is DataKeys and _is_val(key) else key)
        if field is None:
            is_known = model is ConfigKeys and key in (*sections, *LIGHTNING_CLI_KEYS)
            if child.value is None and not (is_known or child.origin.is_recorded):
                yield child.origin.problem(_unknown_key(str(key), model, sections))
        elif inner := next(iter(models_in(field.annotation)), None):
            for each in child.children().values() if get_origin(field.annotation) in (list, dict) else [child]:
                if isinstance(each.value, dict):
                    yield from unknown_nulls(inner, each, sections)


def without_null_options(value: Any, annotation: Any) -> Any:
    """Null means the default for the fields of a model, at any depth. In a free mapping it is a value."""

    def without_nulls(options: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
        types = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
        given = {key: item for key, item in options.items() if item is not None or key not in types}
        return {key: without_null_options(item, types.get(key)) for key, item in given.items()}

    return map_models(value, annotation, without_nulls)


def _is_val(key: object) -> bool:
    return isinstance(key, str) and key.startswith("val") and is_split(key)


def _problems(model: type[BaseModel], root: Node, error: ValidationError, sections: Collection[str]) -> Iterator[str]:
    details = error.errors()
    trails = [_trail(root, detail["loc"]) for detail in details]
    nodes = [trail[-1] for trail in trails]
    above_an_error = {id(node) for trail in trails for node in trail[:-1]}
    wrong_types: dict[int, tuple[Node, list[str]]] = {}
    for detail, node in zip(details, nodes, strict=True):
        key = detail["loc"][-1] if detail["loc"] else ""
        if detail["type"] == "extra_forbidden":
            yield node.origin.problem(_unknown_key(str(key), _model_at(model, detail["loc"][:-1]), sections))
        elif detail["type"] == "missing":
            yield node.origin.problem(f"{key!r} is required. Add it.")
        elif id(node) not in above_an_error:
            # A union reports once for each branch; the branch that got furthest is the one meant.
            message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if detail["type"] in ("model_type", "dict_type"):
                message = "should be a mapping, or a name" if _is_slot(model, detail) else "should be a mapping"
            wrong_types.setdefault(id(node), (node, []))[1].append(message.partition(", unable to")[0])
    for node, messages in wrong_types.values():
        value = node.plain()
        shown = (
            "" if is_secret(node.origin.key.rpartition(".")[2], value) else f" It is {hide_secrets(repr(value)):.80}."
        )
        shown = f" It comes from {node.text}." if node.supplied.variables else shown
        yield node.origin.problem(", or ".join(dict.fromkeys(messages)).rstrip(".") + "." + shown)


def _is_slot(model: type[BaseModel], detail: Any) -> bool:
    return issubclass(_model_at(model, detail["loc"]), SlotKeys) and detail["loc"][-1:] != ("args",)


def _trail(root: Node, location: KeyPath) -> list[Node]:
    """The nodes from the root down to an error."""
    trail = [root]
    for key in location:  # Names of union branches stand between the keys.
        if child := trail[-1].child(key):
            trail.append(child)
    return trail


def _unknown_key(key: str, model: type[BaseModel], sections: Collection[str]) -> str:
    known = [field.alias or name for name, field in model.model_fields.items()]
    if model is ConfigKeys:
        known += sections
    if model is StageKeys and key in (*ConfigKeys.model_fields, *sections):
        return "this holds for the whole run. Move it to the top level."
    if _SYNONYMS.get(key) in known:
        return f"unknown key. Did you mean {_SYNONYMS[key]!r}?"
    hint = suggest(key, known)
    if issubclass(model, SlotKeys):
        hint = f"Arguments go under 'args'. {hint}"
    elif model is ConfigKeys and (key in _FOR_SCRIPTS or not hint.startswith("Did")):
        hint += f" If only your own script reads it, remove it, or rename it to x-{key}."
    return f"unknown key. {hint}"


def _model_at(model: type[BaseModel], location: KeyPath) -> type[BaseModel]:
    for key in location:
        if key in model.model_fields:
            model = next(iter(models_in(model.model_fields[key].annotation)), model)
    return model
