"""Loads each plugin apart from the others, so that a bad one harms only itself."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import pluggy
from importlib_metadata import entry_points, version

from trainrig._base.errors import suggest
from trainrig._base.terminal import notice
from trainrig._registry import hooks
from trainrig._registry.component import PATH_FIELDS, Component
from trainrig._registry.imports import file_of, load_file
from trainrig._registry.kinds import KINDS

DISABLE = "TRAINRIG_DISABLE_PLUGINS"
CORE = "core"
"""The name of the plugin that ships with the core."""

_ALL_HOOKS = (*hooks.RECORD_TYPES, *hooks.CALLED_ON_DEMAND)

Status = Literal["ok", "disabled", "unavailable", "incompatible", "broken"]


@dataclass
class Plugin:
    name: str
    distribution: str | None
    version: str | None
    status: Status = "ok"
    detail: str = ""
    hooks: dict[str, list[pluggy.HookImpl]] = field(default_factory=dict)
    """Empty unless the plugin is sound."""
    records: dict[str, list[Any]] = field(default_factory=dict)
    """What each of its hooks that list things gave, when it was called alone."""

    @property
    def components(self) -> list[tuple[str, Component]]:
        return [(kind.name, each) for kind in KINDS.values() for each in self.records.get(kind.hook, ())]

    @property
    def events(self) -> list[str]:
        """Those that it listens to."""
        return [event for event in hooks.EVENTS if event in self.hooks]


class _Incompatible(Exception):
    pass


def discover(local_files: Sequence[Path] = ()) -> list[Plugin]:
    """The core, then the installed plugins by name, then the config's own."""
    disabled = {name.strip() for name in os.environ.get(DISABLE, "").split(",")} - {""}
    plugins = []
    for plugin, load in _candidates(local_files):
        plugins.append(plugin)
        if disabled & {plugin.name, plugin.distribution}:
            plugin.status, plugin.detail = "disabled", f"named in {DISABLE}"
        else:
            _load(plugin, load)
    for plugin, file in zip(plugins[len(plugins) - len(local_files) :], local_files, strict=True):
        _localise(plugin, file)
    known = {name for plugin in plugins for name in (plugin.name, plugin.distribution) if name}
    for name in sorted(disabled - known):
        notice(f"{DISABLE} names {name!r}, which is not installed. {suggest(name, known)}")
    return plugins


def missing_modules(component: Component) -> list[str]:
    # Only the top-level name is looked up: finding a submodule would import its parent.
    tops = [name.partition(".")[0] for name in component.requires]
    return [top for top in tops if sys.modules.get(top) is None and find_spec(top) is None]


def _candidates(local_files: Sequence[Path]) -> Iterator[tuple[Plugin, Callable[[], object]]]:
    yield Plugin(CORE, "trainrig", version("trainrig")), partial(import_module, "trainrig._builtin")
    found = [(point, point.dist) for point in entry_points(group="trainrig")]
    for point, dist in sorted(found, key=lambda pair: (pair[0].name, pair[1].name if pair[1] else "")):
        yield Plugin(point.name, dist.name if dist else None, dist.version if dist else None), point.load
    for file in local_files:
        yield Plugin(file.stem, None, None), partial(load_file, file)


def _localise(plugin: Plugin, file: Path) -> None:
    if hooks.COMMANDS in plugin.hooks:
        plugin.status = "incompatible"
        plugin.detail = (
            f"it has {hooks.COMMANDS}, which cannot work in a config's plugin: the command is chosen before any "
            "config is read. Move it to an installed plugin: engine new-plugin NAME --kind command"
        )
    for kind in KINDS.values():
        if kind.hook in plugin.records:
            plugin.records[kind.hook] = [_beside(file, each) for each in plugin.records[kind.hook]]


def _beside(file: Path, component: Component) -> Component:
    """A local plugin's `file.py:Thing` starts from the plugin's own folder."""
    paths = {name: getattr(component, name) for name in PATH_FIELDS}
    anchored: dict[str, Any] = {name: str(file.parent / path) for name, path in paths.items() if file_of(path)}
    return replace(component, **anchored)


def _load(plugin: Plugin, load: Callable[[], object]) -> None:
    try:
        with redirect_stdout(sys.stderr):  # A plugin that prints must not spoil JSON output.
            module = load()
            if reason := getattr(module, "UNAVAILABLE", None):
                plugin.status, plugin.detail = "unavailable", str(reason)
                return
            plugin.hooks, plugin.records = _checked_alone(module)
        missing = sorted({name for _, each in plugin.components for name in missing_modules(each)})
    except _Incompatible as error:
        plugin.status, plugin.detail = "incompatible", str(error)
    except SystemExit as error:
        plugin.status, plugin.detail = "broken", f"it called sys.exit({error.code!r}) while loading"
    except Exception as error:
        plugin.status, plugin.detail = "broken", f"{type(error).__name__}: {error}"
    else:
        if missing:
            plugin.status, plugin.detail = "unavailable", f"needs {', '.join(missing)}: install it with pip"


def _checked_alone(module: object) -> tuple[dict[str, list[pluggy.HookImpl]], dict[str, list[Any]]]:
    wanted = getattr(module, "API_VERSION", hooks.API_VERSION)
    if wanted != hooks.API_VERSION:
        raise _Incompatible(f"it has API_VERSION {wanted!r}, and this trainrig has {hooks.API_VERSION}")
    manager = pluggy.PluginManager("trainrig")
    manager.add_hookspecs(hooks)
    try:
        manager.register(module)
    except pluggy.PluginValidationError as error:
        advice = "hooks take no arguments, and events only their own. "
        raise _Incompatible(advice + " ".join(str(error).split())) from error
    for caller in manager.get_hookcallers(module) or []:
        if not caller.has_spec() and not all(each.optionalhook for each in caller.get_hookimpls()):
            hint = suggest(caller.name, _ALL_HOOKS)
            raise _Incompatible(f"there is no hook called {caller.name!r}. {hint}")

    impls, records = {}, {}
    for hook in _ALL_HOOKS:
        caller = getattr(manager.hook, hook)
        if caller.get_hookimpls():
            impls[hook] = caller.get_hookimpls()
        elif hasattr(module, hook):
            raise TypeError(f"{hook} lacks the @hookimpl decorator")
        if hook in impls and hook in hooks.RECORD_TYPES:
            records[hook] = _once_each(hook, hooks.checked_records(hook, hooks.flattened(caller())))
    if not manager.get_hookcallers(module):
        raise TypeError(f"it has no function marked @hookimpl. The hooks: {', '.join(_ALL_HOOKS)}")
    return impls, records


def _once_each(hook: str, records: list[Any]) -> list[Any]:
    by_name: dict[str, Any] = {}
    for record in records:
        if by_name.setdefault(record.name, record) is not record:
            raise ValueError(f"{hook} gives {record.name!r} twice")
    return list(by_name.values())
