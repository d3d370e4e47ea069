"""What a run records of its components and their plugins, and what differs from that here."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, listed
from trainrig._base.libraries import is_library_file
from trainrig._base.signatures import signature
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.slots import Slot
from trainrig._config.runs.source import named_by
from trainrig._config.tree import Live
from trainrig._folder.record import RunRecord, checksum
from trainrig._registry.component import PATH_FIELDS
from trainrig._registry.discovery import CORE, Plugin
from trainrig._registry.kinds import kind_for_slot
from trainrig._registry.registry import Entry, Registry
from trainrig._registry.usage import Usage, as_data, defaults_of, under_todays_names

Placed = tuple[str | None, str, Slot]
"""A slot with its stage and its key."""


def note_components(plan: Plan, record: RunRecord, slots: Sequence[Placed]) -> None:
    record.components = usages(plan, record, slots)
    plugins = {slot.entry.plugin.name: slot.entry.plugin for *_, slot in slots if slot.entry}
    record.plugin_checksums = {name: found for name, each in plugins.items() if (found := _checksums(each))}


def usages(plan: Plan, record: RunRecord, slots: Sequence[Placed]) -> list[Usage]:
    """An entry for run.json for each slot. It imports the targets that have no `Options`, to read their defaults."""
    run = plan.tree.origin.run
    has_trained = run is not None and (run.id in record.ids or (record.parent and record.parent.id == run.id))
    return [_usage(*each, run if has_trained else None) for each in slots]


def differences(record: RunRecord, registry: Registry, slots: Sequence[Placed] | None = None) -> list[str]:
    """A line for each way in which the run's plugins, or those of `slots`, differ now. Call `keep_components` first."""
    entries = registry.entries() if slots is None else [slot.entry for *_, slot in slots if slot.entry]
    entries += [each for each in registry.best_defaults("optimizer") if each.earlier]  # No slot has to name it.
    lines, upgraded = [], set()
    for plugin in (each.plugin for each in entries if each.earlier is not None and each.plugin.name != CORE):
        before = record.plugins.get(plugin.name, plugin.version)
        if before != plugin.version:
            upgraded.add(plugin.name)
            lines.append(f"The run was trained with the plugin {plugin.name} {before}, and this is {plugin.version}.")
        elif sums := record.plugin_checksums.get(plugin.name):
            now = _checksums(plugin)
            if edited := [name for name in sums if now.get(name) != sums[name]]:
                lines.append(
                    f"These files of the plugin {plugin.name} differ from those that trained the run, and are used as "
                    f"they are now: {listed(edited)}"
                )
    lines += [line for entry in entries if entry.earlier for line in _of_component(entry, entry.earlier[0])]
    for *_, slot in slots or ():
        if slot.entry and slot.entry.earlier and slot.entry.plugin.name in upgraded:
            lines += _other_values(slot, slot.entry, slot.entry.earlier)
        if slot.brought_by and slot.entry and slot.entry.earlier is None and record.components:
            lines.append(f"{slot.brought_by} brings the callback {slot.name}, which the run has not had so far.")
    return list(dict.fromkeys(lines))


def _of_component(entry: Entry, usage: Usage) -> Iterator[str]:
    component, what = entry.component, f"The {usage.kind} {usage.plugin}/{usage.name}"
    if (entry.plugin.name, component.name) != (usage.plugin, usage.name):
        yield f"{what} is now called {entry.full_name}."
    if component.target != usage.target and usage.distribution:  # A file's path moves with its project.
        yield f"{what} was {usage.target}, and is now {component.target}."
    if component.options is None:
        return
    now, before = defaults_of(component.options), under_todays_names(usage.options, component.options)
    for name, value in entry.kept_defaults.items():
        if now.get(name, value) != value and before.get(name) == value:
            yield f"{what} keeps {name}={value!r}, as the run has had it. Its default is now {now[name]!r}."
    if gone := [name for name in before if name not in component.options.model_fields]:
        yield f"{what} no longer has the option {listed(gone)}."
    if new := [f"{name}={now[name]!r}" for name in component.options.model_fields if name in now.keys() - before]:
        yield f"{what} has the new option {listed(new)}."


def _other_values(slot: Slot, entry: Entry, earlier: Sequence[Usage]) -> list[str]:
    """Name the options that now have other values from the same config, as a changed validator can give."""
    now = slot.recorded_options()
    befores = [under_todays_names(usage.options, entry.component.options) for usage in earlier]
    changes = [[f"{k}: {x!r} -> {now[k]!r}" for k, x in before.items() if now.get(k, x) != x] for before in befores]
    fewest = min(changes, key=len)
    return [f"The {slot.kind} {entry.full_name} gets other options than it had: {listed(fewest)}."] if fewest else []


def _usage(stage: str | None, key: str, slot: Slot, trained: RunRecord | None) -> Usage:
    target = slot.target.label if isinstance(slot.target, Live) else slot.target
    usage = Usage(slot=key, stage=stage, kind=slot.kind, name=slot.name, target=target, names_plugin=slot.names_plugin)
    if (entry := slot.entry) is None:
        return usage
    plugin, model, versions = entry.plugin, entry.component.options, []
    if trained and entry.earlier is not None:
        versions = entry.earlier[0].versions if entry.earlier else [trained.plugins.get(plugin.name) or ""]
    usage.plugin, usage.distribution, usage.is_default = plugin.name, plugin.distribution, entry.component.default
    usage.versions = list(filter(None, versions if versions[-1:] == [plugin.version] else [*versions, plugin.version]))
    usage.defaults = (defaults_of(model) if model else _defaults_in_signature(slot)) | entry.kept_defaults
    usage.options = slot.recorded_options() if model else usage.defaults | slot.recorded_options()
    known_as: Mapping[str, Any] = slot.built or (same.model_dump() if (same := slot.same_usage()) else {})
    usage.class_name, usage.state_key = known_as.get("class_name"), known_as.get("state_key")
    return usage


def _defaults_in_signature(slot: Slot) -> dict[str, Any]:
    found: dict[str, Any] = {}
    kind = kind_for_slot(slot.kind)
    try:
        parameters = signature(slot.load()).parameters
    except (ConfigError, TypeError, ValueError):  # It is written in C, or whoever builds it says what is wrong.
        return found
    for name, each in parameters.items():
        if each.default is not inspect.Parameter.empty and name not in (kind.supplied if kind else ()):
            with suppress(ValueError):
                found[name] = as_data(each.default, name)
    return found


def _checksums(plugin: Plugin) -> dict[str, str]:
    """Of an installed plugin's Python files and its targets' modules. A config's own plugin is in source/ instead."""
    file = getattr(sys.modules.get(plugin.module), "__file__", None)
    if file is None or plugin.distribution is None or plugin.name == CORE:
        return {}
    root = Path(file).parents[plugin.module.count(".") + (Path(file).stem == "__init__")]
    paths = [path for _, each in plugin.components for field in PATH_FIELDS if (path := getattr(each, field))]
    places = [root.joinpath(*path.partition(":")[0].split(".")) for path in paths]
    files = {Path(file), *(root / plugin.module.partition(".")[0]).rglob("*.py")}
    files |= {each for place in places for each in (Path(f"{place}.py"), place / "__init__.py")}
    found: dict[Path, bytes] = {}
    while files:
        if (each := files.pop()) not in found and each.is_file():
            found[each] = each.read_bytes()
            if each.parent == root and not is_library_file(each):  # A checkout of loose modules.
                files |= {other for other in named_by(each, found[each], [root]) if other.parent == root}
    return {each.relative_to(root).as_posix(): checksum(code) for each, code in sorted(found.items())}
