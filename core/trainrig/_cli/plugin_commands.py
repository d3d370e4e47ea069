"""The subcommands that plugins add to `engine`."""

import inspect
from collections.abc import Collection
from typing import Any

import typer
from typer.core import TyperCommand
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import printable
from trainrig._registry.component import Command
from trainrig._registry.discovery import CORE
from trainrig._registry.imports import load
from trainrig._registry.isolation import PluginFailed, isolated
from trainrig._registry.registry import Given, Registry, spellings
from trainrig._script.program import names_script


class PluginCommands:
    def __init__(self, registry: Registry, own_names: Collection[str]) -> None:
        """`own_names` are the engine's own commands, which keep their names."""
        self._registry, self._own_names = registry, own_names

    def matching(self, word: str) -> list[Given[Command]]:
        """The commands that `word` names, as `name` or as `plugin/name`."""
        owner, _, name = word.rpartition("/")
        return [x for x in self._registry.commands if x.record.name == name and (not owner or owner in x.plugin.names)]

    def unique_name(self, given: Given[Command]) -> str:
        """The shortest word that picks this command."""
        if given.plugin.name == CORE:
            return given.record.name
        names = spellings(given.record.name, given.plugin)
        free = (name for name in names if name not in self._own_names and len(self.matching(name)) == 1)
        return next(free, names[1])

    def trouble(self, given: Given[Command]) -> str | None:
        """Why the command cannot be called by its bare name, or None if it can."""
        name, way_out = given.record.name, f"write engine {self.unique_name(given)}"
        if given.plugin.name == CORE:
            return None
        if name in self._own_names:
            return f"the command {name!r} is the engine's own: {way_out}"
        if others := [each.plugin.name for each in self.matching(name) if each is not given]:
            return f"the command {name!r} is also given by {' and '.join(others)}: {way_out}"
        return None

    def add_to(self, app: typer.Typer, word: str) -> None:
        """Add the command that `word` names. If there is none, add placeholders for all, for help and suggestions."""
        if wanted := self._wanted(word):
            app.add_typer(loaded(wanted, word))
            return
        stand_ins = typer.Typer()
        for given in self._registry.commands:
            stand_ins.command(self.unique_name(given), short_help=printable(given.record.summary))(lambda: None)
        app.add_typer(stand_ins)

    def _wanted(self, word: str) -> Given[Command] | None:
        found = self.matching(word)
        if len(found) > 1:
            owners = " and ".join(each.plugin.name for each in found)
            choices = " or ".join(f"engine {self.unique_name(each)}" for each in found)
            raise ConfigError(f"the plugins {owners} each give a command called {word!r}. Write {choices}.")
        if not found and word and (cause := self._registry.missing_plugin("command", word)):
            raise ConfigError(f"no command is called {word!r}.\n{cause}")
        return found[0] if found else None


class _CommandWithScript(TyperCommand):
    """Stops reading options at a script's name, since what follows belongs to the script."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = next((at for at, word in enumerate(args) if word == "--" or names_script([word])), None)
        return super().parse_args(ctx, args if at is None or args[at] == "--" else [*args[:at], "--", *args[at:]])


def loaded(given: Given[Command], name: str) -> typer.Typer:
    """An app that holds the command alone, once its target has been imported and typer has read it."""
    command = given.record
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    try:
        with isolated(has_stdout=True):
            function = load(command.target)
        if not inspect.isfunction(function):
            raise TypeError(f"it is a {type(function).__name__}, where a function is needed")
        parser = _CommandWithScript if command.takes_script else None
        app.command(name, cls=parser, help=inspect.getdoc(function) or printable(command.summary))(function)
        typer.main.get_command(app)
    except Exception as error:
        cause = str(error) if isinstance(error, PluginFailed) else f"{type(error).__name__}: {error}"
        cause = cause.removeprefix("ConfigError: ")
        raise ConfigError(
            f"the command {command.name!r} of the plugin {given.plugin.name} is broken: {command.target}: {cause}"
        ) from error
    return app
