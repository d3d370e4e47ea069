"""`engine list-plugins`."""

import sys
from contextlib import redirect_stdout
from typing import Any

from trainrig._errors import ConfigError, suggest
from trainrig._imports import load
from trainrig._registry.discovery import Plugin, missing_modules
from trainrig._registry.hooks import HOOKS
from trainrig._registry.registry import Registry
from trainrig._terminal import say


def known_kind(kind: str) -> str:
    singular = {hook.removeprefix("trainrig_"): name for name, hook in HOOKS.items()}.get(kind, kind)
    if singular not in HOOKS:
        raise ConfigError(f"--kind: there is no kind called {kind!r}. {suggest(kind, HOOKS)}")
    return singular


def plugin_rows(kind: str | None, check: bool) -> list[dict[str, Any]]:
    kind, registry, rows = kind and known_kind(kind), Registry(), []
    for plugin in registry.plugins:
        if check:
            _import_targets(plugin)
        entries = [entry for entry in registry.entries(kind) if entry.plugin is plugin]
        clashes = [
            f"the {entry.kind} {entry.component.name!r} is also given by {other.plugin.name}: "
            f"write {registry.unique_name(entry)}"
            for entry in entries
            for other in registry.matching(entry.kind, entry.component.name)
            if other.plugin is not plugin
        ]
        if entries or kind is None or not plugin.components:
            rows.append(
                {
                    "name": plugin.name,
                    "distribution": plugin.distribution,
                    "version": plugin.version,
                    "status": plugin.status,
                    "detail": "; ".join(filter(None, (plugin.detail, *clashes))),
                    "components": [
                        {"kind": each.kind, "name": each.component.name, "summary": each.component.summary}
                        for each in entries
                    ],
                }
            )
    return rows


def show_plugins(rows: list[dict[str, Any]]) -> None:
    width = max((len(each["name"]) for row in rows for each in row["components"]), default=0)
    for row in rows:
        heading = f"{row['name']} ({row['distribution']} {row['version']}): {row['status']}"
        say(heading, style="bold" if row["status"] == "ok" else "bold yellow")
        lines = [f"! {row['detail']}"] if row["detail"] else []
        lines += [f"{each['kind']:<10} {each['name']:<{width}}  {each['summary']}" for each in row["components"]]
        say("".join(f"  {line}\n" for line in lines))


def _import_targets(plugin: Plugin) -> None:
    for _, component in plugin.components:
        paths = (component.target, component.prepare, component.device, component.launcher)
        for path in filter(None, () if missing_modules(component) else paths):
            try:
                with redirect_stdout(sys.stderr):
                    load(path)
            except (Exception, SystemExit) as error:
                plugin.status, plugin.detail = "broken", f"{path}: {type(error).__name__}: {error}"
