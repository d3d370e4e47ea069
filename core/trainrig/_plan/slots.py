"""Turns a slot's name into a target, and checks its arguments against the component's options."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainrig._config.tree import KeyPath, Live, Node, Origin
from trainrig._config.validate import validate, without_null_options
from trainrig._errors import ConfigError, suggest
from trainrig._registry.component import Component, Options
from trainrig._registry.hooks import HOOKS
from trainrig._registry.registry import Entry, Registry


@dataclass(frozen=True)
class Slot:
    kind: str
    name: str
    target: Any
    """An import path, or a `Live` object."""
    args: Node
    origin: Origin
    is_ref: bool = False
    """The target is used as it is, uncalled."""
    component: Component | None = None
    options: Options | None = None


def read_slot(kind: str, node: Node, registry: Registry) -> Slot:
    name, ref = node.get("name"), node.get("ref")
    args = node.get("args") or Node({}, node.origin.child("args"))
    if not isinstance(node.value, dict) or not isinstance(args.value, dict):
        raise ConfigError()  # The check of types has reported it.
    if ref and (name or args.value):
        raise ref.origin.error("ref passes an object as it is, so it cannot stand beside name or args.")
    if (target := name or ref) is None:
        raise node.origin.error(f"this {kind} has no name. Write {{name: NAME, args: {{...}}}}.")
    if isinstance(target.value, Live):
        return Slot(kind, target.value.label, target.value, args, target.origin)
    if not isinstance(target.value, str):
        raise target.origin.error(f"should be a name or an import path. It is {target.plain()!r:.80}.")
    if re.search(r"[.:]", target.value):
        return Slot(kind, target.value, target.value, args, target.origin, is_ref=ref is not None)
    if kind not in HOOKS or ref:
        forms = f"package.module:{target.value} or file.py:{target.value}"
        raise target.origin.error(f"{target.value!r} is no import path. Write {forms}.")
    try:
        entry = registry.find(kind, target.value)
    except ConfigError as error:
        raise target.origin.error(str(error)) from None
    return component_slot(entry, target.origin, args)


def component_slot(entry: Entry, origin: Origin, args: Node | None = None) -> Slot:
    component, args = entry.component, args or Node({}, origin)
    options = None
    if component.options is None:
        args = Node({key: node for key, node in args.value.items() if node.value is not None}, args.origin)
    else:
        options = _options(component.options, args)
        if paths := [node for path in _paths_in(options) if (node := args.get(*path))]:
            for node in paths:
                node.anchor_path()
            options = _options(component.options, args)
    return Slot(entry.kind, component.name, component.target, args, origin, component=component, options=options)


def check_nested(node: Node) -> None:
    """Check the shape of a `{class_path, init_args}` among the arguments."""
    keys = ("class_path", "init_args", "dict_kwargs")
    for key, child in node.children().items():
        if key not in keys:
            raise child.origin.error(f"unknown key beside class_path. {suggest(key, keys)}")
        if not isinstance(child.value, str if key == "class_path" else dict | None):
            raise child.origin.error(f"should be {'an import path' if key == 'class_path' else 'a mapping'}.")


def _options(model: type[Options], args: Node) -> Options:
    return validate(model, args, without_null_options(args.plain(), model))


def _paths_in(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(value, Path):
        yield path
    elif isinstance(value, BaseModel | dict):
        for key, item in dict(value).items():
            yield from _paths_in(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _paths_in(item, (*path, index))
