"""Looks components up by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainrig._errors import ConfigError, suggest
from trainrig._registry.component import Component
from trainrig._registry.discovery import Plugin, discover, missing_modules
from trainrig._registry.hooks import HOOKS
from trainrig._registry.manager import Manager


@dataclass(frozen=True)
class Entry:
    kind: str
    component: Component
    plugin: Plugin


class Registry:
    def __init__(self, local_files: Sequence[Path] = ()) -> None:
        self.plugins = discover(local_files)
        self.manager = Manager(self.plugins)
        self._entries = [Entry(kind, *given) for kind, hook in HOOKS.items() for given in self.manager.records(hook)]

    def entries(self, kind: str | None = None) -> list[Entry]:
        return [entry for entry in self._entries if kind in (None, entry.kind)]

    def usable(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries(kind) if not missing_modules(entry.component)]

    def matching(self, kind: str | None, name: str) -> list[Entry]:
        """The components that answer to `name` or to `plugin/name`."""
        owner, _, bare = name.rpartition("/")
        return [
            entry
            for entry in self.entries(kind)
            if entry.component.name == bare and owner in ("", entry.plugin.name, entry.plugin.distribution)
        ]

    def unique_name(self, entry: Entry) -> str:
        """The shortest name that picks this component."""
        bare = entry.component.name
        names = (bare, f"{entry.plugin.name}/{bare}", f"{entry.plugin.distribution}/{bare}")
        return next((name for name in names if len(self.matching(entry.kind, name)) == 1), names[1])

    def find(self, kind: str, name: str) -> Entry:
        found = self.matching(kind, name)
        if not found:
            raise ConfigError(self.explain_absence(kind, name))
        if len(found) > 1:
            owners = " and ".join(entry.plugin.name for entry in found)
            choices = " or ".join(self.unique_name(entry) for entry in found)
            raise ConfigError(f"the plugins {owners} each give a {kind} called {name!r}. Write {choices}.")
        if missing := missing_modules(found[0].component):
            raise ConfigError(f"the {kind} {name!r} is unavailable: install {', '.join(missing)} with pip.")
        return found[0]

    def explain_absence(self, kind: str | None, name: str) -> str:
        from trainrig._registry.catalogue import PROVIDERS, install_command

        owner, _, bare = name.rpartition("/")
        provider = next((by for (of, what), by in PROVIDERS.items() if what == bare and kind in (None, of)), None)
        opening = f"no {kind or 'component'} is called {name!r}."
        unloaded = [plugin for plugin in self.plugins if plugin.status != "ok" and not plugin.components]
        for plugin in unloaded:
            if plugin.name in (owner, bare, provider):
                return f"{opening}\nThe plugin {plugin.name} is {plugin.status}: {plugin.detail}"
        if provider and all(plugin.name != provider for plugin in self.plugins):
            return f"{opening}\nIt comes with the plugin trainrig-{provider}: {install_command(provider)}"
        if others := self.matching(None, name):
            return f"{opening}\nThere is a {others[0].kind} of that name: move it to its own section."
        hint = suggest(bare, (entry.component.name for entry in self.entries(kind)))
        lines = [opening, f"{hint} See: engine list-plugins" + (f" --kind {kind}" if kind else "")]
        lines += [f"The plugin {each.name} may give it, but is {each.status}: {each.detail}" for each in unloaded]
        return "\n".join(lines)
