"""Looks components, commands and sections up by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainrig._base.errors import ConfigError, suggest
from trainrig._base.terminal import notice
from trainrig._registry.component import Command, Component, Section, Storage
from trainrig._registry.contracts import Device
from trainrig._registry.discovery import CORE, Plugin, discover, missing_modules
from trainrig._registry.hooks import COMMANDS, SECTIONS, STORAGES
from trainrig._registry.imports import load
from trainrig._registry.isolation import PluginFailed, isolated
from trainrig._registry.kinds import KINDS
from trainrig._registry.manager import Manager
from trainrig._registry.usage import Usage, under_todays_names

Record = TypeVar("Record", Command, Section, Storage)


@dataclass(frozen=True)
class Entry:
    kind: str
    component: Component
    plugin: Plugin
    earlier: tuple[Usage, ...] | None = field(default=None, compare=False)
    """How the run that is being resumed or evaluated has used it. None if it has not."""

    @property
    def kept_defaults(self) -> dict[str, Any]:
        """The defaults that its options had when the run began."""
        return under_todays_names(self.earlier[0].defaults, self.component.options) if self.earlier else {}

    @property
    def owners(self) -> set[str | None]:
        """What may stand before the slash in its name."""
        return {*self.plugin.names, *(each.plugin for each in self.earlier or ())}

    @property
    def full_name(self) -> str:
        return f"{self.plugin.name}/{self.component.name}"


@dataclass(frozen=True)
class Given(Generic[Record]):
    """A command, a section or a storage, with the plugin that gives it."""

    record: Record
    plugin: Plugin


def spellings(name: str, plugin: Plugin) -> tuple[str, str, str]:
    """The names that a plugin's component or command answers to, from short to long."""
    return name, f"{plugin.name}/{name}", f"{plugin.distribution}/{name}"


class Registry:
    def __init__(self, local_files: Sequence[Path] = (), like: "Registry | None" = None) -> None:
        """Finding the installed plugins is slow, so those of an earlier registry, `like`, are used again."""
        self._has_local = bool(local_files)
        is_same = like is not None and not (like._has_local or local_files)
        self.plugins: list[Plugin] = like.plugins if like and is_same else discover(local_files)
        self.manager = Manager(self.plugins)
        records = self.manager.records
        self._entries = [Entry(kind.name, *given) for kind in KINDS.values() for given in records(kind.hook)]
        self.commands: list[Given[Command]] = [Given(*given) for given in records(COMMANDS)]
        self.sections: list[Given[Section]] = [Given(*given) for given in records(SECTIONS)]
        self.storages: list[Given[Storage]] = [Given(*given) for given in records(STORAGES)]
        self.lost: dict[tuple[str, str], str] = {}
        """By kind and name, why a component of the run that is being resumed or evaluated is not there."""

    def entries(self, kind: str | None = None) -> list[Entry]:
        return [entry for entry in self._entries if kind in (None, entry.kind)]

    def usable(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries(kind) if not missing_modules(entry.component)]

    def devices(self) -> list[tuple[Device, Entry]]:
        """The hardware that strategies bring, but for any that does not load."""
        found = []
        for entry in self.usable("strategy"):
            if entry.component.device:
                try:
                    with isolated():
                        found.append((load(entry.component.device)(), entry))
                except PluginFailed as failure:  # The command may not need that hardware at all.
                    notice(f"The hardware of the plugin {entry.plugin.name} is left out: {failure}")
        return found

    def set_defaults(self, kind: str, full_names: Sequence[str]) -> None:
        """Make these the kind's defaults, whatever the plugins say."""
        for index, entry in enumerate(self._entries):
            if entry.kind == kind:
                component = replace(entry.component, default=entry.full_name in full_names)
                self._entries[index] = replace(entry, component=component)

    def best_defaults(self, kind: str, wanted: Callable[[Component], object] = bool) -> list[Entry]:
        """The defaults of a kind: the run's own, or else the plugins', or else the core's. More than one is a clash."""
        found = [each for each in self.usable(kind) if each.component.default and wanted(each.component)]
        found = [each for each in found if each.earlier is not None] or found
        return [each for each in found if each.plugin.name != CORE] or found

    def keep(self, entry: Entry) -> None:
        """Replace the entry that has the same kind, plugin and name, or add this one."""
        places = [(each.kind, each.full_name, each.plugin.distribution) for each in (*self._entries, entry)]
        index = places.index(places[-1])
        self._entries[index : index + 1] = [entry]

    def forget(self, kind: str, name: str) -> None:
        self._entries = [each for each in self._entries if each.kind != kind or name not in each.component.names]

    def matching(self, kind: str | None, name: str) -> list[Entry]:
        """The components that answer to `name` or to `plugin/name`. The run's own win, and names win over aliases."""
        owner, _, bare = name.rpartition("/")
        found = [
            entry
            for entry in self.entries(kind)
            if bare in entry.component.names and (not owner or owner in entry.owners)
        ]
        own = [x for x in found if x.earlier == () or any(not usage.names_plugin for usage in x.earlier or ())]
        found = own or found
        return [entry for entry in found if entry.component.name == bare] or found

    def unique_name(self, entry: Entry) -> str:
        """The shortest name that picks this component."""
        names = spellings(entry.component.name, entry.plugin)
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

    def storage(self, scheme: str) -> Storage:
        found = [each for each in self.storages if each.record.name == scheme]
        if len(found) > 1:
            raise ConfigError(
                f"the plugins {' and '.join(x.plugin.name for x in found)} each take {scheme}://. Keep one."
            )
        if not found:
            known = "".join(f", {each.record.name}://" for each in self.storages)
            advice = self.missing_plugin("storage", scheme) or f"Give a local or mounted folder{known}."
            raise ConfigError(f"this is a URL ({scheme}://), which no installed plugin takes. {advice}")
        return found[0].record

    def explain_absence(self, kind: str | None, name: str) -> str:
        opening = f"no {kind or 'component'} is called {name!r}."
        if cause := self.missing_plugin(kind, name):
            return f"{opening}\n{cause}"
        if others := self.matching(None, name):
            return f"{opening}\nThere is a {others[0].kind} of that name: move it to its own section."
        hint = suggest(name.rpartition("/")[2], self.names(kind))
        see = f"{hint} See: engine list-plugins" + (f" --kind {kind}" if kind else "")
        return "\n".join([opening, see, *self.suspects()])

    def missing_plugin(self, kind: str | None, name: str) -> str | None:
        """What is the matter with the plugin that would give this name, if we know which that is."""
        from trainrig._registry.catalogue import PROVIDERS, install_command

        owner, _, bare = name.rpartition("/")
        provider = next((by for (of, what), by in PROVIDERS.items() if what == bare and kind in (None, of)), None)
        for plugin in self._unloaded():
            if plugin.name in (owner, bare, provider):
                return f"The plugin {plugin.name} is {plugin.status}: {plugin.detail}"
        if provider and all(plugin.name != provider for plugin in self.plugins):
            return f"It comes with the plugin trainrig-{provider}: {install_command(provider)}"
        return None

    def suspects(self) -> list[str]:
        """For an unknown name: a sentence for each plugin that failed to load, and so might have given it."""
        return [f"The plugin {each.name} may give it, but is {each.status}: {each.detail}" for each in self._unloaded()]

    def names(self, kind: str | None) -> list[str]:
        names = [entry.component.name for entry in self.entries(kind)]
        names += [each.record.name for each in self.commands if kind in (None, "command")]
        names += [each.record.name for each in self.sections if kind in (None, "section")]
        return names

    def _unloaded(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.status != "ok" and not plugin.components]
