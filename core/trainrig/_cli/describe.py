"""`engine describe`."""

from collections.abc import Collection
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import say, show_table
from trainrig._cli.listing import known_kind
from trainrig._cli.options import Option, fields_of, options_of, parameters_of
from trainrig._cli.plugin_commands import PluginCommands, loaded
from trainrig._config.plan.class_names import library_path
from trainrig._config.plan.sections import section_trouble
from trainrig._config.presets import SCHEME, preset_file
from trainrig._registry import hooks
from trainrig._registry.component import Command, Section
from trainrig._registry.discovery import Plugin
from trainrig._registry.imports import file_of, import_root, load, project
from trainrig._registry.kinds import KINDS
from trainrig._registry.own_hooks import PREFIX, HookSpec
from trainrig._registry.registry import Entry, Given, Registry, spellings


def describe(name: str, kind: str | None, own_commands: Collection[str]) -> None:
    kind = kind and known_kind(kind)
    registry = Registry()
    names = PluginCommands(registry, own_commands)
    entries = registry.matching(kind, name)
    commands = names.matching(name) if kind in (None, "command") else []
    sections = [each for each in registry.sections if name in spellings(each.record.name, each.plugin)]
    sections = sections if kind in (None, "section") else []
    listeners = [
        x for x in registry.plugins if x.name == name and _hooks_heard(x, registry) and kind in (None, "listener")
    ]
    specs = [(x, spec) for x in registry.plugins for spec in x.hookspecs if spec.name in (name, PREFIX + name)]
    if name.startswith(SCHEME):
        return _show_preset(name)
    if not (entries or commands or sections or listeners or specs):
        if "." in name or ":" in name:
            return _show_import_path(name, kind)
        if path := library_path(name):
            return _show_import_path(path, kind)
        if name in own_commands and kind in (None, "command"):
            raise ConfigError(f"{name} is a command of the engine's own. See: engine {name} --help")
        raise ConfigError(registry.explain_absence(kind, name))
    for entry in entries:
        _show_component(entry, registry)
    for command in commands:
        _show_command(command, names)
    for section in sections:
        _show_section(section, registry)
    for plugin in listeners:
        _show_listener(plugin, registry)
    for plugin, spec in specs:
        _show_hook(plugin, spec, registry)


def _show_component(entry: Entry, registry: Registry) -> None:
    component, options = entry.component, options_of(entry)
    say(f"{component.name}: {_with_article(entry.kind)} from the plugin {entry.plugin.name}", style="bold")
    say(component.summary + (f". Its default interval is {component.interval}." if entry.kind == "scheduler" else ""))
    if component.aliases:
        say(f"Earlier names: {', '.join(component.aliases)}")
    if component.callbacks:
        say(f"Callbacks that it brings: {', '.join(component.callbacks)}")
    say(f"Target: {component.target}\n")
    _options_and_snippet(
        options, KINDS[entry.kind].snippet(_slot(registry.unique_name(entry), options), component.name)
    )


def _show_import_path(path: str, kind: str | None) -> None:
    if kind and kind not in KINDS:
        raise ConfigError(f"--kind: {_with_article(kind)} comes from a plugin, and has no import path. Give its name.")
    file, attribute = file_of(path), path.rpartition(":")[2]
    file = file and file.expanduser().resolve()
    with project([import_root(file) if file else Path.cwd()]):
        target = load(f"{file}:{attribute}" if file else path)
    if not callable(target):
        raise ConfigError(f"{path} is a {type(target).__name__}, which takes no arguments. Name a class or a function.")
    from trainrig._build.construct import kind_of

    kind = kind or kind_of(target)
    options = parameters_of(target, kind)
    say(path + (f" ({'DataModule' if kind == 'module' else kind})" if kind else ""), style="bold")
    say((target.__doc__ or "").strip().partition("\n")[0] + "\n")
    slot = _slot(path, options)
    if kind == "module":
        slot = f"data:\n  module: {slot}"
    elif kind:
        slot = KINDS[kind].snippet(slot, attribute.rpartition(".")[2].lower())
    _options_and_snippet(options, slot)


def _show_command(given: Given[Command], names: PluginCommands) -> None:
    command, word = given.record, names.unique_name(given)
    say(f"{command.name}: a command from the plugin {given.plugin.name}", style="bold")
    say(f"{command.summary}\nTarget: {command.target}\n")
    loaded(given, word)(["--help"], prog_name=f"engine {word}", standalone_mode=False)
    say("")


def _show_section(given: Given[Section], registry: Registry) -> None:
    section, options = given.record, fields_of(given.record.options)
    say(f"{section.name}: a section from the plugin {given.plugin.name}", style="bold")
    say(f"{section.summary}\n")
    if trouble := section_trouble(given, registry):
        say(f"! {trouble}\n")
    required = [each for each in options if each.default == "required"]
    _options_and_snippet(options, f"{section.name}: {_mapping(required or options[:1])}")


def _show_preset(address: str) -> None:
    file = preset_file(address)
    say(f"{address}: a preset, in {file}\n", style="bold")
    say(file.read_text(encoding="utf-8", errors="replace"))
    _options_and_snippet([], f"extends: {address}")


def _show_hook(plugin: Plugin, spec: HookSpec, registry: Registry) -> None:
    say(f"{spec}: a hook that the plugin {plugin.name} defines", style="bold")
    users = ", ".join(each.name for each in registry.plugins if spec.name in each.hooks)
    say(f"{spec.summary}\nImplemented by: {users or 'no installed plugin'}\n")
    say(f"In a plugin:\n  @hookimpl(optionalhook=True)\n  def {spec}: ...\n")


def _hooks_heard(plugin: Plugin, registry: Registry) -> list[tuple[str, str]]:
    """The events and other plugins' hooks that a plugin implements, each with when it is called."""
    own = [(hook, getattr(hooks, hook).__doc__) for hook in (hooks.CHECK_CONFIG, *hooks.EVENTS) if hook in plugin.hooks]
    if not plugin.others_hooks:
        return own
    summaries = {spec.name: spec.summary for each in registry.plugins for spec in each.hookspecs}
    return own + [(hook, summaries.get(hook, "Never: no plugin here defines it.")) for hook in plugin.others_hooks]


def _show_listener(plugin: Plugin, registry: Registry) -> None:
    say(f"{plugin.name}: a plugin that listens to every run\n", style="bold")
    show_table(("event", "when"), _hooks_heard(plugin, registry))
    say("")


def _options_and_snippet(options: list[Option], snippet: str) -> None:
    if options:
        show_table(Option._fields, options)
    say("\nIn a config:\n" + "".join(f"  {line}\n" for line in snippet.splitlines()))


def _slot(name: str, options: list[Option]) -> str:
    shown = [each for each in options if each.default == "required"] or options[:1]
    return f"{{name: {name}, args: {_mapping(shown)}}}" if shown else name


def _mapping(options: list[Option]) -> str:
    pairs = (f"{each.name}: {'...' if each.default == 'required' else each.default}" for each in options)
    return f"{{{', '.join(pairs)}}}"


def _with_article(kind: str) -> str:
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"
