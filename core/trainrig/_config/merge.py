"""Mappings merge, lists replace, and a slot that changes its name drops the old arguments."""

import re
from collections.abc import Set
from dataclasses import replace

from trainrig._base.errors import listed
from trainrig._config.read import Append, Patch, Reference
from trainrig._config.tree import SLOT_LISTS, KeyPath, Live, Node, slot_kind, without_stage

MISSING = "???"
"""OmegaConf's mark for a value that a later layer has to give."""

SLOT_KEYS = frozenset({"name", "args", "ref"})
CLASS_KEYS = frozenset({"class_path", "init_args", "dict_kwargs", "_target_", "_partial_"})
"""How LightningCLI and Hydra write a slot."""

_LIGHTNING_CLI = {"class_path": "name", "init_args": "args", "dict_kwargs": "args"}
# The engine completes these with the parameters, the optimizer or the data set, so they are partials anyway.
ALWAYS_PARTIAL = ("optimizer", "scheduler", "sampler")


def merge(base: Node | None, over: Node, path: KeyPath = ()) -> Node:
    """Lay `over` on `base`. Every slot in the result has the long form, `{name, args}`."""
    if isinstance(over.value, Reference):
        return over
    if over.value == MISSING and base is not None:
        return base
    if base is not None and isinstance(base.value, Reference) and isinstance(over.value, dict | Append):
        return replace(base, value=base.value.under(over))
    if isinstance(over.value, Append):
        return over if base is None or base.value is None else appended(base, over, path)
    if is_data_section(path) and CLASS_KEYS & over.children().keys():
        over = _with_data_module(over)
    if (kind := slot_kind(path)) and over.value is not None:
        over = _long_form(over, kind)
        if base is not None and _target(over) is not None and not _same_target(base, over):
            base = None
    elif base is not None and base.get("class_path"):
        over = with_arguments(over, own_keys=set()) if "class_path" not in over.children() else over
    if isinstance(over.value, Patch) and base is not None and isinstance(base.value, list):
        return _patch_list(base, over, path)
    if isinstance(over.value, list):
        return replace(over, value=[merge(None, item, (*path, i)) for i, item in enumerate(over.value)])
    if not isinstance(over.value, dict):
        return over
    if base is None or not isinstance(base.value, dict):
        # In a stage, a `Patch` over nothing may yet be meant for a list that the stage inherits.
        base = Node(Patch() if isinstance(over.value, Patch) else {}, over.origin)
    merged = type(base.value)(base.value) if isinstance(over.value, Patch) else dict(base.value)
    has_number_keys = any(type(key) is int for key in merged)
    for key, child in over.value.items():
        if has_number_keys and key not in merged and re.fullmatch(r"-?\d+", str(key)):
            key = int(key)  # The keys of an override, of JSON and of TOML are always text.
        merged[key] = merge(merged.get(key), child, (*path, key))
    return Node(merged, base.origin)


def appended(base: Node, over: Node, path: KeyPath) -> Node:
    """Apply `KEY+=ITEM`. An ITEM that is a list adds its items one by one, unless `base` is a list of lists."""
    if isinstance(base.value, dict) and path[-1] in SLOT_LISTS:  # Hydra's named entries.
        base = replace(base, value=[entry for entry in base.value.values() if entry.value is not None])
    if not isinstance(base.value, list):
        raise over.origin.error(f"+= adds to a list, and this is none. Write {over.origin.key}=...")
    items = type(base.value)(base.value)
    holds_lists = not isinstance(items, Append) and any(isinstance(item.value, list) for item in items)
    for given in over.value:
        for item in given.value if isinstance(given.value, list) and not holds_lists else [given]:
            items.append(merge(None, item, (*path, len(items))))
    return replace(base, value=items)


def stage_trees(tree: Node) -> list[Node]:
    """Each stage laid over the top level. A config without stages has one."""
    top = Node({key: node for key, node in tree.value.items() if key not in ("stages", "name")}, tree.origin)
    stages = [stage for stage in tree.items_at("stages") if isinstance(stage.value, dict)]
    merged = []
    for index, stage in enumerate(stages):
        not_inherited = {"start_from"} if index else set()
        if stage.get("max_epochs") or stage.get("max_steps"):
            not_inherited |= {"max_epochs", "max_steps"}
        inherited = {key: node for key, node in top.value.items() if key not in not_inherited}
        merged.append(merge(Node(inherited, stage.origin), stage))
    return merged or [top]


def is_data_section(path: KeyPath) -> bool:
    return without_stage(path) == ("data",)


def with_arguments(section: Node, own_keys: Set[str]) -> Node:
    """Move the keys that are not the section's own under `init_args`: other tools write `model.lr` for an argument."""
    if not isinstance(section.value, dict) or section.value.keys() & {"init_args", "_target_"}:
        return section
    arguments = {key: node for key, node in section.value.items() if key not in own_keys and key not in CLASS_KEYS}
    if not arguments:
        return section
    rest = {key: node for key, node in section.value.items() if key not in arguments}
    return Node(rest | {"init_args": Node(arguments, section.origin)}, section.origin)


def _long_form(slot: Node, kind: str) -> Node:
    if isinstance(slot.value, str | Live):
        return Node({"name": slot}, slot.origin)
    if not isinstance(slot.value, dict):
        return slot
    written = dict(slot.value)
    partial = written.pop("_partial_", None)
    if target := written.pop("_target_", None):
        written = {"name": target, "args": Node(written, slot.origin)} if written else {"name": target}
    keys: dict[str, Node] = {}
    for written_key, child in written.items():
        key = _LIGHTNING_CLI.get(written_key) or written_key
        if key in keys and (key == "name" or keys[key].children().keys() & child.children().keys()):
            raise child.origin.error(f"this repeats {keys[key].origin.key}. Keep one.")
        keys[key] = merge(keys.get(key), child, ("args",)) if key == "args" else child
    if partial and kind not in ALWAYS_PARTIAL:
        keys["args"] = merge(keys.get("args"), Node({"_partial_": partial}, slot.origin), ("args",))
    return Node(keys, slot.origin)


def _with_data_module(data: Node) -> Node:
    """In LightningCLI and Hydra, the `data` section is itself the DataModule's slot."""
    if "_target_" in data.value:
        return Node({"module": data}, data.origin)
    module = Node({key: node for key, node in data.value.items() if key in CLASS_KEYS}, data.origin)
    rest = {key: node for key, node in data.value.items() if key not in CLASS_KEYS}
    if "module" in rest:
        if "class_path" in module.value:
            raise data.origin.error("this names a DataModule twice: by class_path and by module. Keep one.")
        module = merge(merge(None, module, ("data", "module")), rest["module"], ("data", "module"))
    return Node(rest | {"module": module}, data.origin)


def _target(slot: Node) -> Node | None:
    return slot.get("name") or slot.get("ref")


def _same_target(base: Node, over: Node) -> bool:
    old, new = _target(base), _target(over)
    if old is None or new is None:
        return True
    if not isinstance(old.value, str) or not isinstance(new.value, str):
        return old.plain() is new.plain()
    for bare, path in ((old.value, new.value), (new.value, old.value)):
        if bare.isidentifier() and bare[0].isupper():
            return bool(bare == re.split(r"[.:]", path)[-1])
    if ".py:" in old.value:
        return (old.origin.folder / old.value).resolve() == (new.origin.folder / new.value).resolve()
    return bool(old.value.replace(":", ".") == new.value.replace(":", "."))


def _patch_list(base: Node, patch: Node, path: KeyPath) -> Node:
    items = type(base.value)(base.value)
    names = [name.value if (name := item.get("name")) else None for item in items]
    for key, child in patch.value.items():
        index = int(key) if key.isdecimal() else names.index(key) if names.count(key) == 1 else len(items)
        if index >= len(items):
            choices = listed([*range(len(items)), *filter(None, names)]) or "none"
            raise child.origin.error(f"{base.origin.key} has no item {key!r}. Its items: {choices}.")
        items[index] = merge(items[index], child, (*path, index))
    return replace(base, value=items)
