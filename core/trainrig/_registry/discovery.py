"""Loads each plugin apart from the others, so that a bad one harms only itself."""

import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

import pluggy
from importlib_metadata import EntryPoint

from trainrig._base.errors import suggest
from trainrig._base.import_hooks import collection_paused
from trainrig._base.signals import handlers_frozen
from trainrig._base.terminal import notice
from trainrig._registry import hooks
from trainrig._registry.component import PATH_FIELDS, Component
from trainrig._registry.imports import file_of, load_file
from trainrig._registry.installed import Point, entry_points, own_version
from trainrig._registry.isolation import PluginFailed, isolated
from trainrig._registry.kinds import KINDS
from trainrig._registry.own_hooks import HookSpec, misfit, specs_in

DISABLE = "TRAINRIG_DISABLE_PLUGINS"
CORE = "core"
"""The name of the plugin that ships with the core."""

SLOW_SECONDS = 2.0
"""A plugin that takes longer to load is named."""

_GROUP = "trainrig"
_ALL_HOOKS = (*hooks.RECORD_TYPES, *hooks.CALLED_ON_DEMAND, hooks.HOOKSPECS)

Status = Literal["ok", "disabled", "unavailable", "incompatible", "broken"]


@dataclass
class Plugin:
    name: str
    distribution: str | None
    version: str | None
    status: Status = "ok"
    detail: str = ""
    hooks: dict[str, list[pluggy.HookImpl]] = field(default_factory=dict)
    """Its implementations, by the hook's name. Empty if it failed to load."""
    records: dict[str, list[Any]] = field(default_factory=dict)
    """What its listing hooks, such as `trainrig_callbacks`, returned when they were called without other plugins."""
    other_names: list[str | None] = field(default_factory=list)
    """The names and distributions of further entry points that lead to it."""

    @property
    def names(self) -> set[str]:
        """Each name by which a user may refer to it."""
        return {name for name in (self.name, self.distribution, *self.other_names) if name}

    @property
    def components(self) -> list[tuple[str, Component]]:
        return [(kind.name, each) for kind in KINDS.values() for each in self.records.get(kind.hook, ())]

    @property
    def module(self) -> str:
        """The name of the module that has its hooks."""
        return next((each.function.__module__ for impls in self.hooks.values() for each in impls), "")

    @property
    def hookspecs(self) -> list[HookSpec]:
        return self.records.get(hooks.HOOKSPECS, [])

    @property
    def others_hooks(self) -> list[str]:
        """The hooks that it implements which are not the engine's, and so must come from `trainrig_hookspecs`."""
        return [hook for hook in self.hooks if hook not in _ALL_HOOKS]

    @property
    def events(self) -> list[str]:
        """The events of a run that it listens to."""
        return [event for event in hooks.EVENTS if event in self.hooks]


class _Incompatible(Exception):
    pass


class _Checker(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """Skip what is no function at once. pluggy would take as long over a module's names as its import does."""
        if inspect.ismodule(plugin) and not inspect.isroutine(vars(plugin).get(name)):
            return None
        return super().parse_hookimpl_opts(plugin, name)


def discover(local_files: Sequence[Path] = ()) -> list[Plugin]:
    """The core, then the installed plugins by name, then the config's own."""
    disabled = {name.strip() for name in os.environ.get(DISABLE, "").split(",")} - {""}
    plugins: list[Plugin] = []
    by_functions: dict[frozenset[object], Plugin] = {}
    checker = _Checker("trainrig")
    checker.add_hookspecs(hooks)
    with collection_paused(), _LoadTimer() as timer:
        for plugin, load, file in _candidates(local_files):
            if disabled & plugin.names:
                plugin.status, plugin.detail = "disabled", f"named in {DISABLE}"
            elif plugin.status == "ok":
                timer.time(plugin, partial(_load, plugin, load, checker))
            # A config may name an installed plugin's file, and a package's old name may import all from its new one.
            functions = frozenset(impl.function for impls in plugin.hooks.values() for impl in impls)
            if functions and (first := by_functions.setdefault(functions, plugin)) is not plugin:
                first.other_names += plugin.names
                continue
            if file:
                _localise(plugin, file)
            plugins.append(plugin)
    _match_own_hooks(plugins)
    known = {name for plugin in plugins for name in plugin.names}
    for name in sorted(disabled - known):
        notice(f"{DISABLE} names {name!r}, which is not installed. {suggest(name, known)}")
    return plugins


def _match_own_hooks(plugins: Sequence[Plugin]) -> None:
    specs = [spec for plugin in plugins for spec in plugin.hookspecs]
    firsts = {spec.name: spec for spec in reversed(specs)}
    for plugin in plugins:
        problems = [misfit(hook, x, specs, _ALL_HOOKS) for hook in plugin.others_hooks for x in plugin.hooks[hook]]
        for spec in (each for each in plugin.hookspecs if each.arguments != firsts[each.name].arguments):
            problems.append(f"it defines {spec}, and another plugin defines {firsts[spec.name]}")
        if problem := next(filter(None, problems), None):
            plugin.status, plugin.detail, plugin.hooks, plugin.records = "incompatible", problem, {}, {}


def missing_modules(component: Component) -> list[str]:
    # Only the top-level name is looked up: finding a submodule would import its parent.
    tops = [name.partition(".")[0] for name in component.requires]
    return [top for top in tops if sys.modules.get(top) is None and find_spec(top) is None]


def _candidates(local_files: Sequence[Path]) -> Iterator[tuple[Plugin, Callable[[], object], Path | None]]:
    yield Plugin(CORE, "trainrig", own_version()), partial(import_module, "trainrig._builtin"), None
    by_target: dict[object, list[Point]] = {}
    for point in entry_points(group=_GROUP):
        by_target.setdefault(point if point.damage else point.target, []).append(point)
    # Of several names for one module, that which is part of the module's own is shown.
    groups = [sorted(same, key=lambda point: point.name not in point.target) for same in by_target.values()]
    for point, *others in sorted(groups, key=lambda same: same[0].name):
        plugin = Plugin(point.name, point.distribution, point.version)
        plugin.other_names = [name for each in others for name in (each.name, each.distribution)]
        if point.damage:
            plugin.status, plugin.detail = "broken", point.damage
        yield plugin, partial(_import, point), None
    for file in local_files:
        yield Plugin(file.stem, None, None), partial(load_file, file), file


def _import(point: Point) -> object:
    return EntryPoint(point.name, point.target, _GROUP).load()


class _LoadTimer:
    """Names a slow plugin while it is still loading, since it may never finish."""

    def __init__(self) -> None:
        self._loading: list[tuple[Plugin, float]] = []
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="plugins", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()

    def time(self, plugin: Plugin, load: Callable[[], None]) -> None:
        self._loading = [(plugin, start := time.monotonic())]
        load()
        self._name_if_slow()  # C code may have kept the other thread from running.
        self._loading = []
        if (seconds := time.monotonic() - start) > SLOW_SECONDS:
            plugin.detail = "; ".join(filter(None, [plugin.detail, f"it took {seconds:.1f} s to load"]))

    def _watch(self) -> None:
        while not self._is_over.wait(SLOW_SECONDS / 10):
            self._name_if_slow()

    def _name_if_slow(self) -> None:
        for plugin, start in self._loading:
            if time.monotonic() - start > SLOW_SECONDS and plugin.name != CORE:
                self._loading = []
                notice(
                    f"The plugin {plugin.name} takes over {SLOW_SECONDS:g} s to load. Its entry module should import "
                    f"nothing heavy. To leave it out, set {DISABLE}={plugin.name}"
                )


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


def _load(plugin: Plugin, load: Callable[[], object], checker: pluggy.PluginManager) -> None:
    try:
        with isolated(), handlers_frozen():
            module = load()
            if reason := getattr(module, "UNAVAILABLE", None):
                plugin.status, plugin.detail = "unavailable", str(reason)
                return
            plugin.hooks, plugin.records = _checked_alone(module, checker)
            missing = sorted({name for _, each in plugin.components for name in missing_modules(each)})
    except PluginFailed as failure:
        plugin.hooks, plugin.records = {}, {}
        is_misfit = isinstance(failure.__cause__, _Incompatible)
        plugin.status = "incompatible" if is_misfit else "broken"
        plugin.detail = str(failure.__cause__ if is_misfit else failure)
    else:
        if missing:
            plugin.status, plugin.detail = "unavailable", f"needs {', '.join(missing)}: install it with pip"
    finally:
        for name, _ in checker.list_name_plugin():
            checker.unregister(name=name)


def _checked_alone(
    module: object, manager: pluggy.PluginManager
) -> tuple[dict[str, list[pluggy.HookImpl]], dict[str, list[Any]]]:
    """Check a plugin's hooks, and call those that list things. `manager` has the specs, and no other plugin."""
    wanted = getattr(module, "API_VERSION", hooks.API_VERSION)
    if wanted != hooks.API_VERSION:
        raise _Incompatible(f"it has API_VERSION {wanted!r}, and this trainrig has {hooks.API_VERSION}")
    try:
        manager.register(module)
    except pluggy.PluginValidationError as error:
        advice = "hooks take no arguments, and events only their own. "
        raise _Incompatible(advice + " ".join(str(error).split())) from error
    callers = manager.get_hookcallers(module) or []
    for caller in callers:
        for impl in caller.get_hookimpls():
            _refuse_if_never_heard(module, caller, impl)

    impls = {caller.name: caller.get_hookimpls() for caller in callers if not caller.has_spec()}
    records: dict[str, list[Any]] = {}
    for hook in _ALL_HOOKS:
        caller = getattr(manager.hook, hook)
        if caller.get_hookimpls():
            impls[hook] = caller.get_hookimpls()
        elif hasattr(module, hook):
            raise TypeError(f"{hook} lacks the @hookimpl decorator")
        if hook in impls and hook in hooks.RECORD_TYPES:
            records[hook] = _once_each(hook, hooks.checked_records(hook, hooks.flattened(caller())))
    if hooks.HOOKSPECS in impls:
        records[hooks.HOOKSPECS] = specs_in(hooks.flattened(manager.hook.trainrig_hookspecs()), _ALL_HOOKS)
    if not callers:
        raise TypeError(f"it has no function marked @hookimpl. The hooks: {', '.join(_ALL_HOOKS)}")
    return impls, records


def _refuse_if_never_heard(module: object, caller: pluggy.HookCaller, impl: pluggy.HookImpl) -> None:
    """Refuse what pluggy would register and then fail to run, such as an async function or a generator."""
    hook, function, code = caller.name, impl.function, inspect.unwrap(impl.function).__code__
    if inspect.isclass(module) and inspect.isfunction(function) and code.co_varnames[:1] == ("self",):
        raise _Incompatible(
            f"its entry point is a class, and {hook} needs an instance. Add plugin = {module.__name__}() to the "
            f"module, and write {module.__module__}:plugin as the entry point."
        )
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise _Incompatible(f"{hook} is async, and nothing awaits a hook. Use a plain def that calls asyncio.run.")
    if (
        inspect.isgeneratorfunction(function)
        and hook not in (*hooks.RECORD_TYPES, hooks.HOOKSPECS)
        and not (impl.wrapper or impl.hookwrapper)
    ):
        raise _Incompatible(f"{hook} yields, so a call does not run it. Use return, or @hookimpl(wrapper=True).")
    given, defaults = caller.spec.argnames if caller.spec else (), inspect.unwrap(function).__kwdefaults__ or {}
    for name in code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]:
        if name in given or (name not in defaults and not hasattr(function, "__wrapped__")):
            raise _Incompatible(f"{hook} takes {name} after a *, where a hook is given no argument. Remove the *.")


def _once_each(hook: str, records: list[Any]) -> list[Any]:
    by_name: dict[str, Any] = {}
    for record in records:
        for name in getattr(record, "names", [record.name]):
            if by_name.setdefault(name, record) is not record:
                raise ValueError(f"{hook} gives {name!r} twice")
    return list({id(record): record for record in records}.values())
