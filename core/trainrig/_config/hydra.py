"""Hydra's habits that depend on the layers below: overrides beside a `_target_`, and lists with named entries."""

from dataclasses import replace

from trainrig._config.calls import read_call
from trainrig._config.merge import SLOT_KEYS, is_data_section, with_arguments
from trainrig._config.read import Patch
from trainrig._config.schema import DataKeys, OptimizerKeys, SchedulerKeys
from trainrig._config.tree import SLOT_LISTS, KeyPath, Node, slot_kind

_OWN_KEYS = {"optimizer": {*OptimizerKeys.model_fields}, "scheduler": {*SchedulerKeys.model_fields}}


def with_siblings_as_arguments(over: Node, base: Node | None, path: KeyPath = ()) -> Node:
    """Where a slot was written with `_target_`, a later layer's `model.lr` means its argument too."""
    if base is None or not isinstance(over.value, dict):
        return over
    if is_data_section(path):
        module = base.get("module")
        if module and _has_target(module):
            return _beside_target(over, module, {*DataKeys.model_fields})
    if kind := slot_kind(path):
        return _beside_target(over, base, _OWN_KEYS.get(kind, set())) if _has_target(base) else over
    children = type(over.value)()
    for key, child in over.value.items():
        is_index = isinstance(base.value, list) and str(key).isdecimal()
        children[key] = with_siblings_as_arguments(child, base.get(int(key) if is_index else key), (*path, key))
    return replace(over, value=children)


def list_named_entries(tree: Node) -> None:
    """Hydra's projects give callbacks as a mapping, so that layers can merge them. Once merged they are a list."""
    for holder in (tree, *tree.items_at("stages")):
        for key in SLOT_LISTS:
            section = holder.get(key)
            if section and isinstance(section.value, dict) and section.value:
                left = [entry for entry in section.value.values() if entry.value is not None]
                if any(map(_has_target, left)) or not (left or section.value.keys() & SLOT_KEYS):
                    section.value = left
                    for entry in left:
                        if isinstance(entry.value, dict) and not entry.value.keys() & SLOT_KEYS:
                            raise entry.origin.error("this entry has no _target_. Add that, or remove the entry.")


def note_conversions(tree: Node) -> None:
    """In place: write Hydra's default `_convert_` where it matters, since a recorded slot has no `_target_` to tell."""
    for path, slot in list(tree.walk()):
        if slot_kind(path) and _has_target(slot) and (arguments := slot.get("args")):
            is_registered = str(slot.value["name"].value).replace("-", "_").isidentifier()
            if not is_registered and isinstance(arguments.value, dict) and _holds_mapping(arguments):
                arguments.value.setdefault("_convert_", Node("none", slot.origin))


def _holds_mapping(node: Node) -> bool:
    """Whether a mapping among its children reaches the target, and is not built into an object first."""
    if node.nearest("_recursive_").value is False:
        return any(isinstance(each.value, dict) for path, each in node.walk() if path)
    return any(
        read_call(child) is None if isinstance(child.value, dict) else _holds_mapping(child)
        for child in node.children().values()
    )


def _has_target(slot: Node) -> bool:
    name = slot.get("name")
    return name is not None and name.origin.key.endswith("_target_")


def _beside_target(over: Node, slot: Node, own_keys: set[str]) -> Node:
    arguments = slot.get("args") or Node({}, slot.origin)
    if "_target_" in over.value and isinstance(over.value, Patch):  # In Hydra, the siblings of a new target stay.
        return replace(over, value=arguments.children() | over.value)
    return with_arguments(over, own_keys=(own_keys | SLOT_KEYS) - arguments.children().keys())
