"""Turns a slot's name into a target, and checks its arguments against the component's options."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainrig._base.errors import ConfigError, suggest
from trainrig._base.secrets import hide_secrets
from trainrig._config.calls import read_arguments
from trainrig._config.merge import ALWAYS_PARTIAL
from trainrig._config.plan.class_names import defining_module, load_target, no_import_path
from trainrig._config.plan.unfilled import unfilled
from trainrig._config.record import recorded
from trainrig._config.secrets import placeholders
from trainrig._config.tree import KeyPath, Live, Node, Origin
from trainrig._config.validate import validate, without_null_options
from trainrig._registry.component import Component, Options
from trainrig._registry.discovery import CORE
from trainrig._registry.isolation import state_kept
from trainrig._registry.kinds import kind_for_slot
from trainrig._registry.registry import Entry, Registry
from trainrig._registry.usage import Usage, as_data, defaults_of, under_todays_names, with_defaults

FUNCTION_KINDS = ("loss", "metric", "collate", "weight_by")
COUNTS = ("samples", "tokens", "next_tokens")
"""What `weight_by` may name in place of a function."""


@dataclass(frozen=True)
class Slot:
    """One thing that the config asks for, such as the model or a callback: its target and its checked arguments."""

    kind: str
    name: str
    target: Any
    """An import path, a bare name to find in the config's `imports`, or a `Live` object."""
    args: Node
    origin: Origin
    is_ref: bool = False
    """The target is used as it is, uncalled."""
    entry: Entry | None = None
    options: Options | None = None
    is_default: bool = False
    """The config gives its arguments, and leaves its name to the engine."""
    not_registered: str | None = None
    """For a bare name that might have been a plugin's: why it is not, in case the imports lack it too."""
    unset: Mapping[str, Node] = field(default_factory=dict)
    """The arguments that are null, and so left to the target's defaults. Their names are still checked."""
    names_plugin: bool = False
    """It is written as `plugin/name`."""
    brought_by: str | None = None
    """For a callback that the config does not name: the component that needs it."""
    built: dict[str, Any] = field(default_factory=dict, compare=False)
    """Once its object is built, the `class_name` and `state_key` under which checkpoints have its state."""

    @property
    def component(self) -> Component | None:
        return self.entry.component if self.entry else None

    def recorded_options(self) -> dict[str, Any]:
        """The validated options, or the arguments where there are none, without secrets and live objects."""
        model, start = type(self.options) if self.options else None, (f"{self.kind}s", 0, "args")
        withheld = {path[len(start)] for path in placeholders(self.args, start)}
        shown = under_todays_names({key: recorded(self.args.value[key], (*start, key)) for key in withheld}, model)
        found: dict[str, Any] = {}
        # A default that is not recorded, such as a text from the environment, is not recorded as a value either.
        known = {*self.options.model_fields_set, *defaults_of(type(self.options))} if self.options else self.args.value
        for name, value in dict(self.options or self.args.plain()).items():
            try:
                found[name] = (shown.get(name) or as_data(value, name)) if name in known else "<default>"
            except ValueError as stand_in:
                found[name] = str(stand_in)
        return found

    def same_usage(self) -> Usage | None:
        """The earlier run's record of this component with these same options, if it has one."""
        if not (self.entry and self.entry.earlier):
            return None
        now = self.entry.kept_defaults | self.recorded_options()
        for usage in (each for each in self.entry.earlier if each.class_name):
            before = under_todays_names(usage.options, self.entry.component.options)
            if all(now.get(name, value) == value for name, value in before.items()):
                return usage
        return None

    def load(self) -> Any:
        if isinstance(self.target, Live):
            return self.target.value
        try:
            with state_kept() if self.component else nullcontext():  # A plugin's module may be imported now.
                return load_target(self.target, self.origin)
        except ConfigError as error:
            if self.not_registered is None:
                raise
            raise ConfigError(f"{error}\nAmong the plugins, {self.not_registered}") from error.__cause__


def read_slot(kind: str, node: Node, registry: Registry) -> Slot:
    name, ref = node.get("name"), node.get("ref")
    args = node.get("args") or Node({}, node.origin.child("args"))
    if not isinstance(node.value, dict) or not isinstance(args.value, dict):
        raise ConfigError()  # The check of types has reported it.
    if ref and (name or args.value):
        raise ref.origin.error("ref passes an object as it is, so it cannot stand beside name or args.")
    if read_arguments(args).is_partial and kind not in (*FUNCTION_KINDS, *ALWAYS_PARTIAL):
        raise args.value["_partial_"].origin.error(f"the engine needs the {kind} itself, not a partial. Remove this.")
    if kind == "optimizer" and not (name or ref):
        return replace(default_optimizer(registry, node.origin, args), is_default=True)
    if (target := name or ref) is None:
        raise node.origin.error(f"this {kind} has no name. Write {{name: NAME, args: {{...}}}}.")
    if isinstance(target.value, Live):
        return Slot(kind, target.value.label, target.value, args, target.origin)
    if not isinstance(target.value, str):
        raise target.origin.error(
            f"should be a name or an import path. It is {hide_secrets(repr(target.plain())):.80}."
        )
    if re.search(r"[.:]", target.value):
        return Slot(kind, target.value, target.value, args, target.origin, is_ref=ref is not None)
    if ref:
        forms = f"package.module:{target.value} or file.py:{target.value}"
        raise target.origin.error(f"{target.value!r} is no import path. Write {forms}.")
    if kind == "weight_by" and (target.value in COUNTS or not target.origin.imports):
        return _count_slot(target, args)
    return _named_slot(kind, target.value, args, target.origin, registry)


def the_default(
    kind: str, registry: Registry, origin: Origin, wanted: Callable[[Component], object] = bool
) -> Entry | None:
    """The default of a kind that a run has only one of, such as the sampler. Two defaults are an error."""
    found = registry.best_defaults(kind, wanted)
    if len(found) > 1:
        choices = " or ".join(f"{kind}={registry.unique_name(each)}" for each in found)
        owners = " and ".join(each.full_name for each in found)
        raise origin.error(f"{owners} are each the default {kind}, and a run takes one. Choose it: {choices}")
    return next(iter(found), None)


def default_optimizer(registry: Registry, origin: Origin, args: Node | None = None) -> Slot:
    entry = the_default("optimizer", registry, origin) or registry.find("optimizer", f"{CORE}/adamw")
    return component_slot(entry, origin, args)


def brought_callbacks(slots: Sequence[Slot], registry: Registry) -> list[Slot]:
    """The callbacks that the slots' components declare in `Component.callbacks`, and that the slots lack."""
    present = list(slots)
    for slot in present:  # It grows, since a callback may bring others.
        for name in slot.entry.component.callbacks if slot.entry else ():
            assert slot.entry is not None
            origin, own = slot.origin.child(f"its callback {name}"), f"{slot.entry.plugin.name}/{name}"
            node = Node({"name": Node(own if registry.matching("callback", own) else name, origin)}, origin)
            new = replace(read_slot("callback", node, registry), brought_by=slot.entry.full_name)
            if not any(each.kind == "callback" and _is_same_component(each, new) for each in present):
                present.append(new)
    return present[len(slots) :]


def _is_same_component(one: Slot, other: Slot) -> bool:
    return one.entry is other.entry if one.entry and other.entry else one.target == other.target


def _count_slot(name: Node, args: Node) -> Slot:
    if name.value not in COUNTS:
        hint = suggest(name.value, COUNTS)
        raise name.origin.error(f"there is no count {name.value!r}. {hint} For a function, write file.py:NAME.")
    if args.value:
        raise args.origin.error(f"{name.value} takes no arguments. To count otherwise, name a function of the batch.")
    return Slot("count", name.value, name.value, args, name.origin)


def _named_slot(slot_kind: str, name: str, args: Node, origin: Origin, registry: Registry) -> Slot:
    """A registered name, or else a bare name from the config's `imports`."""
    kind, is_class = kind_for_slot(slot_kind), name[:1].isupper()
    if kind and (cause := registry.lost.get((kind.name, name))):
        raise origin.error(cause)
    if kind is None or not registry.matching(kind.name, name):
        # A lower-case name is a misspelt registered one, except where users name functions of their own.
        may_be_imported = kind is None or is_class or kind.is_users
        absence = registry.explain_absence(kind.name, name) if kind else None
        if may_be_imported and origin.imports and name.isidentifier():
            return Slot(slot_kind, name, name, args, origin, not_registered=None if is_class else absence)
        is_meant_as_class = origin.key.endswith(("class_path", "_target_")) or defining_module(name, origin)
        if kind is None or (may_be_imported and is_meant_as_class):
            raise origin.error(no_import_path(name, origin))
        if kind.is_users and name.isidentifier():
            lines = [no_import_path(name, origin)]
            if registry.entries(kind.name) or not is_class:
                lines.append(f"Among the plugins, {absence}")
            raise origin.error("\n".join(lines))
    try:
        entry = registry.find(kind.name, name)
    except ConfigError as error:
        raise origin.error(str(error)) from None
    return replace(component_slot(entry, origin, args), kind=slot_kind, names_plugin="/" in name)


def component_slot(entry: Entry, origin: Origin, args: Node | None = None) -> Slot:
    component, args = entry.component, args or Node({}, origin)
    slot = Slot(entry.kind, component.name, component.target, args, origin, entry=entry)
    if component.options is not None:
        return replace(slot, options=read_options(component.options, args, entry.kept_defaults))
    given = {key: node for key, node in args.value.items() if node.value is not None}
    unset = {key: node for key, node in args.value.items() if key not in given and not node.origin.is_recorded}
    return replace(slot, args=Node(given, args.origin), unset=unset)


def read_options(model: type[Options], node: Node, kept: Mapping[str, Any] | None = None) -> Options:
    """Check a mapping against typed options, with a run's `kept` defaults. Paths become absolute, in the tree too."""

    def validated() -> Options:
        return validate(model, node, with_defaults(without_null_options(node.plain(), model), model, kept or {}))

    options, given = validated(), Node(under_todays_names(node.children(), model), node.origin)
    paths = [child for path in _paths_in(options) if (child := given.get(*path))]
    for child in paths:
        if problem := unfilled(child):
            raise ConfigError(problem)
        child.anchor_path()
    return validated() if paths else options


def _paths_in(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(value, Path):
        yield path
    elif isinstance(value, BaseModel | dict):
        for key, item in dict(value).items():
            yield from _paths_in(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _paths_in(item, (*path, index))
