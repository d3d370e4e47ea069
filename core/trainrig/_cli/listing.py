"""`engine list-plugins`."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from trainrig._base.errors import ConfigError, suggest
from trainrig._base.stdout import output_to_stderr
from trainrig._base.terminal import console, in_lines, printable
from trainrig._cli.plugin_commands import PluginCommands, loaded
from trainrig._config.plan.sections import is_reserved, section_trouble
from trainrig._config.presets import presets_of
from trainrig._registry.component import PATH_FIELDS
from trainrig._registry.discovery import Plugin, missing_modules
from trainrig._registry.hooks import CHECK_CONFIG
from trainrig._registry.imports import load
from trainrig._registry.isolation import PluginFailed, isolated
from trainrig._registry.kinds import ALL_KINDS, KINDS
from trainrig._registry.own_hooks import PREFIX
from trainrig._registry.registry import Entry, Registry

_NOTES = {"aliases": "formerly", "callbacks": "brings"}


def known_kind(kind: str) -> str:
    plurals = {KINDS[name].plural if name in KINDS else f"{name}s": name for name in ALL_KINDS}
    singular = plurals.get(kind, kind)
    if singular not in ALL_KINDS:
        raise ConfigError(f"--kind: there is no kind called {kind!r}. {suggest(kind, ALL_KINDS)}")
    return singular


def plugin_rows(kind: str | None, check: bool, own_commands: Collection[str]) -> list[dict[str, Any]]:
    kind, registry, rows = kind and known_kind(kind), Registry(), []
    for plugin in registry.plugins:
        if check and (faults := _faults(plugin, registry)):
            plugin.status, plugin.detail = "broken", faults[-1]
        row = _row(plugin, kind, registry, PluginCommands(registry, own_commands))
        is_unknown = plugin.status != "ok" and not plugin.components  # It may have one of that kind.
        if kind is None or is_unknown or _items(row):
            rows.append(row)
    return rows


def show_plugins(rows: list[dict[str, Any]]) -> None:
    """Print the rows in one call, since a print for each line would take longer than loading the plugins."""
    from rich.segment import Segment, Segments
    from rich.style import Style

    width = max((len(name) for row in rows for _, name, _ in _items(row)), default=0)
    columns, parts = console().width, []
    for row in rows:
        heading = f"{row['name']} ({row['distribution']} {row['version']}): {row['status']}"
        parts.append(Segment(printable(heading), Style.parse("bold" if row["status"] == "ok" else "bold yellow")))
        lines = [f"  ! {row['detail']}"] if row["detail"] else []
        lines += [
            in_lines(f"  {kind:<10} {name:<{width}}  ", about.split(), columns) for kind, name, about in _items(row)
        ]
        parts.append(Segment(printable("\n".join(["", *lines, "", ""]))))
    console().print(Segments(parts), soft_wrap=True)


def _row(plugin: Plugin, kind: str | None, registry: Registry, names: PluginCommands) -> dict[str, Any]:
    entries = [entry for entry in registry.entries(kind) if entry.plugin is plugin]
    commands = [each for each in registry.commands if each.plugin is plugin and kind in (None, "command")]
    sections = [each for each in registry.sections if each.plugin is plugin and kind in (None, "section")]
    storages = [each for each in registry.storages if each.plugin is plugin and kind is None]
    details = [
        plugin.detail,
        *(clash for entry in entries for clash in _clashes(entry, registry)),
        *map(names.trouble, commands),
        *(section_trouble(each, registry) for each in sections),
    ]
    others = {
        "commands": [{"name": each.record.name, "summary": each.record.summary} for each in commands],
        "sections": [{"name": each.record.name, "summary": each.record.summary} for each in sections],
        "storages": [{"name": each.record.name, "summary": each.record.summary} for each in storages],
        "events": plugin.events if kind in (None, "listener") else [],
    }
    if kind is None:
        others |= _presets_and_hooks(plugin, registry)
    return {
        "name": plugin.name,
        "distribution": plugin.distribution,
        "version": plugin.version,
        "status": plugin.status,
        "detail": "; ".join(dict.fromkeys(filter(None, details))),
        "components": list(map(_component, entries)),
        **{key: found for key, found in others.items() if found},
    }


def _component(entry: Entry) -> dict[str, Any]:
    component = entry.component
    more = {key: list(names) for key in ("aliases", "callbacks") if (names := getattr(component, key))}
    return {"kind": entry.kind, "name": component.name, "summary": component.summary} | more


def _presets_and_hooks(plugin: Plugin, registry: Registry) -> dict[str, Any]:
    others = registry.plugins if plugin.others_hooks else []
    definers = {spec.name: each.name for each in others for spec in each.hookspecs}
    return {
        "presets": presets_of(plugin),
        "checks_config": CHECK_CONFIG in plugin.hooks,
        "hookspecs": [asdict(spec) for spec in plugin.hookspecs],
        "implements": [{"name": hook, "defined_by": definers.get(hook)} for hook in plugin.others_hooks],
    }


def _items(row: dict[str, Any]) -> list[tuple[str, str, str]]:
    """The kind, name and summary of everything in a plugin's row."""
    items = []
    for each in row["components"]:
        notes = [f"({word} {', '.join(each[key])})" for key, word in _NOTES.items() if key in each]
        items.append((each["kind"], each["name"], " ".join([each["summary"], *notes])))
    for kind in ("command", "section", "storage"):
        items += [(kind, each["name"], each["summary"]) for each in row.get(f"{kind}s", ())]
    if events := row.get("events"):
        items.append(("listener", row["name"], ", ".join(each.removeprefix("trainrig_") for each in events)))
    if row.get("checks_config"):
        items.append(("policy", row["name"], "Checks each config before it trains"))
    items += [("preset", each.rpartition("/")[2], each) for each in row.get("presets", ())]
    items += [("hook", each["name"].removeprefix(PREFIX), each["summary"]) for each in row.get("hookspecs", ())]
    for each in row.get("implements", ()):
        whose = f"A hook of {each['defined_by']}" if each["defined_by"] else "Never called: no plugin here defines it"
        items.append(("hears", each["name"].removeprefix(PREFIX), whose))
    return items


def _clashes(entry: Entry, registry: Registry) -> Iterator[str]:
    name = entry.component.name
    for other in registry.matching(entry.kind, name):
        if other.plugin is not entry.plugin:
            yield f"the {entry.kind} {name!r} is also given by {other.plugin.name}: write {registry.unique_name(entry)}"


def _faults(plugin: Plugin, registry: Registry) -> list[str]:
    """The problems that only `--check` finds: targets that do not import, missing callbacks, reserved names."""
    available = [component for _, component in plugin.components if not missing_modules(component)]
    paths = [path for component in available for field in PATH_FIELDS if (path := getattr(component, field))]
    faults = []
    for path in paths:
        try:
            with isolated():
                load(path)
        except PluginFailed as failure:
            faults.append(f"{path}: {failure}")
    for command in (each for each in registry.commands if each.plugin is plugin):
        try:
            with output_to_stderr():
                loaded(command, command.record.name)
        except ConfigError as error:
            faults.append(str(error))
    for _, component in plugin.components:
        for name in (each for each in component.callbacks if ":" not in each and "." not in each):
            if not registry.matching("callback", name):
                faults.append(f"{component.name} brings the callback {name!r}, which no plugin gives")
    for section in registry.sections:
        if section.plugin is plugin and is_reserved(section.record.name):
            faults.append(str(section_trouble(section, registry)))
    return faults
