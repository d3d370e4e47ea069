"""Writes the pages that come from the code: make docs. A test fails when they are out of date."""

import ast
import inspect
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import typer

from trainrig._cli import main
from trainrig._cli.options import Option, fields_of, options_of
from trainrig._cli.plugin_commands import loaded
from trainrig._config import schema
from trainrig._registry.kinds import KINDS
from trainrig._registry.registry import Registry

NOTE = "Generated from the code by `make docs`."


def table(options: Sequence[Option]) -> Iterator[str]:
    yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
    for each in options:
        default = {"null": "", "required": "required"}.get(each.default, f"`{each.default}`")
        meaning = each.description.replace("*", r"\*")
        yield f"| `{each.name}` | {each.type} | {default} | {meaning} |"
    yield ""


def reference() -> Iterator[str]:
    yield f"# Config reference\n\n{NOTE} [Configs](configs.md) explains slots, merging and paths.\n"
    top, stage = fields_of(schema.ConfigKeys), fields_of(schema.StageKeys)
    shared = [each for each in stage if each in top]
    slot = fields_of(schema.SlotKeys)
    sections = {
        "Keys of the whole run": [each for each in top if each not in shared],
        "Keys of the top level that a stage may override": shared,
        "Keys of a stage alone": [each for each in stage if each not in shared],
        "A slot": slot,
        "`data`": fields_of(schema.DataKeys),
        "`optimizer`, besides a slot's keys": [o for o in fields_of(schema.OptimizerKeys) if o not in slot],
        "Each of `optimizer.groups`": fields_of(schema.GroupKeys),
        "Each of `schedulers`, besides a slot's keys": [o for o in fields_of(schema.SchedulerKeys) if o not in slot],
        "`checkpoint`": fields_of(schema.CheckpointKeys),
        "`start_from` as a mapping": fields_of(schema.WeightsKeys),
    }
    sections |= {f"`{given.record.name}`": fields_of(given.record.options) for given in Registry().sections}
    for title, options in sections.items():
        yield f"## {title}\n"
        yield from table(options)


def catalogue() -> Iterator[str]:
    yield f"# Components\n\n{NOTE} `engine describe NAME` shows the same for what you have installed.\n"
    registry = Registry()
    for kind in filter(registry.entries, KINDS):
        yield f"## {KINDS[kind].plural.title()}\n"
        by_signature = [entry.component for entry in registry.entries(kind) if not entry.component.options]
        for entry in registry.entries(kind):
            component = entry.component
            if component.options:
                facts = [component.summary]
                facts += [f"From the plugin `{entry.plugin.name}`"] if entry.plugin.name != "core" else []
                facts += [f"Default interval: {component.interval}"] if kind == "scheduler" else []
                facts += [f"Order: {component.order}"] if kind == "callback" else []
                yield f"### `{component.name}`\n\n{'. '.join(facts)}.\n"
                if options := options_of(entry):
                    yield from table(options)
        if by_signature:
            names = ", ".join(f"`{each.name}`" for each in by_signature)
            yield f"### Others\n\nThese take the arguments of torch's class of that name: {names}.\n"


def commands() -> Iterator[str]:
    yield f"# Commands\n\n{NOTE} `engine COMMAND --help` says the same. `python -m trainrig` is `engine`.\n"
    found = [(name, command, "core") for name, command in typer.main.get_command(main.app).commands.items()]
    for given in Registry().commands:
        name = given.record.name
        found.append((name, typer.main.get_command(loaded(given, name)), given.plugin.name))
    for name, command, plugin in found:
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = " ".join(["engine", name, *(each.metavar or each.name.upper() for each in arguments)])
        origin = "" if plugin == "core" else f"From the plugin `{plugin}`. "
        yield f"## engine {name}\n\n```\n{usage}\n```\n\n{origin}{one_line(command.help)}\n"
        for each in command.params:
            if each not in arguments:
                value = "" if each.is_flag else f" {each.metavar or each.name.upper()}"
                remark = " Required." if each.required else ""
                remark += " May be repeated." if each.multiple else ""
                yield f"- `{each.opts[0]}{value}`: {one_line(each.help)}{remark}"
            elif each.help:
                yield f"- `{each.metavar or each.name.upper()}`: {each.help}"
        yield ""


# Definitions are read from their source, which alone has the docstrings of fields, and the annotations as written.

Definitions = dict[str, tuple[ast.stmt, str]]


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def syntax_of(module: str) -> ast.Module:
    return ast.parse(Path(find_spec(module).origin).read_text(encoding="utf-8"))


def definitions_in(scope: ast.Module | ast.ClassDef) -> Definitions:
    """Each with its docstring. That of a field or a constant follows it."""
    found = {}
    for node, following in zip(scope.body, [*scope.body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            found[name] = node, inspect.cleandoc(following.value.value) if is_text else ""
    return found


def names_of(package: str) -> Definitions:
    """What the module defines, and the public names that it imports from its own package."""
    syntax = syntax_of(package)
    found = definitions_in(syntax)
    for node in ast.walk(syntax):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{package}._"):
            found |= {each.asname or each.name: definition(node.module, each.name) for each in node.names}
    return {name: each for name, each in found.items() if not name.startswith("_")}


def definition(module: str, name: str) -> tuple[ast.stmt, str]:
    """A class gets the members of its private bases."""
    syntax = syntax_of(module)
    defined = definitions_in(syntax)
    if name not in defined:
        imports = (node for node in ast.walk(syntax) if isinstance(node, ast.ImportFrom))
        return definition(next(node.module for node in imports if name in [x.name for x in node.names]), name)
    node, text = defined[name]
    for base in map(ast.unparse, getattr(node, "bases", ())):
        if base.startswith("_") and base in defined:
            node.body += defined[base][0].body
    return node, text


def head(name: str, node: ast.stmt) -> str:
    """A function's signature, or a field with its type and default."""
    if isinstance(node, ast.AnnAssign):
        return re.sub(r"Field\(([^,]*).*", r"\1", re.sub(r" = field\(.*", " = ...", ast.unparse(node)))
    decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
    if not isinstance(node, ast.FunctionDef) or "fixture" in decorators:
        return name
    returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
    if "property" in decorators:
        return f"{name}: {returns}"
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    return f"{name}({arguments})" + ("" if returns == "None" else f" -> {returns}")


def item(name: str, node: ast.stmt, text: str) -> str:
    return f"- `{head(name, node)}`" + (f": {one_line(text)}" if text else "")


def members(owner: str, node: ast.ClassDef, *, fields_only: bool) -> Iterator[str]:
    for name, (member, text) in definitions_in(node).items():
        if name == "model_config" or (fields_only and isinstance(member, ast.FunctionDef)):
            continue
        decorators = set(map(ast.unparse, getattr(member, "decorator_list", ())))
        if name == "__init__" and not text.startswith("Use "):  # Then another way to make one is named.
            yield item(owner, member, text)
        elif not name.startswith("_"):
            yield item(f"{owner}.{name}" if decorators & {"classmethod", "staticmethod"} else name, member, text)


def described(names: Definitions, *, fields_only: bool = False) -> Iterator[str]:
    """A list of the functions and constants, and then a heading for each class."""
    classes = {name: each for name, each in names.items() if isinstance(each[0], ast.ClassDef)}
    if plain := [item(name, *each) for name, each in names.items() if name not in classes]:
        yield from [*plain, ""]
    for name, (node, text) in classes.items():
        yield f"### {name}\n\n{text}\n"
        if lines := list(members(name, node, fields_only=fields_only)):
            yield from [*lines, ""]


TOPICS = {
    "Training and loading runs": "Engine Run attach enable",
    "Exceptions": "ConfigError RunBusy RunFailed Interrupted",
    "Declaring a plugin": "hookimpl call_hook Component Options Command Section RunInfo",
    "For callbacks and loggers": "log_image Step Monitor ServiceLogger ServiceRow",
    "For strategies and finders": "average_gradients blank_gradient store_of_attempt rng_state set_rng_state "
    "Device Job Stage StageChanges "
    "Trial CheckpointStore Destination FinishesGradients FinishesEvaluation KeepsParametersEqual TakesTurns",
    "Runs at a URL": "as_url local_path address_of fetched refuse_url mirror_of report_progress Storage Mirror Hold",
    "Child processes": "STOP_SIGNALS handle_stop_signals connect_to_parent end_with_parent kill_process_group "
    "forks_can_use_devices ChildProcess",
}
"""The names in `trainrig`, by heading. Any other is listed among the helpers."""


def api() -> Iterator[str]:
    yield f"# Python API and hooks\n\n{NOTE} Names are in `trainrig`, unless their section names another module.\n"
    names = names_of("trainrig")
    for title, words in TOPICS.items():
        yield f"## {title}\n"
        yield from described({name: names.pop(name) for name in words.split()})
    yield "## Other helpers\n"
    yield from described(names)

    hooks = {x: each for x, each in names_of("trainrig._registry.hooks").items() if x.startswith("trainrig_")}
    yield "## Hooks\n"
    for kind in KINDS.values():
        supplied = f" Supplied: {', '.join(f'`{each}`' for each in kind.supplied)}." if kind.supplied else ""
        yield item(kind.hook, *hooks.pop(kind.hook)) + supplied
    yield "\n## Events and other hooks\n"
    yield from described(hooks)

    yield "## Testing a plugin\n\nIn `trainrig.testing`, which needs pytest.\n"
    yield from described(names_of("trainrig.testing"))
    for title, module, words in (
        ("Sweeps", "trainrig_sweep", "sweep trainrig_trial_ended SweepResult TrialResult SweepPlan"),
        ("The ddp plugin's launcher", "trainrig_ddp", "LAUNCHER LaunchOptions"),
        ("The base of a distributed strategy", "trainrig_ddp.base", "DataParallelStrategy"),
    ):
        yield f"## {title}\n\nIn `{module}`.\n"
        yield from described({name: definition(module, name) for name in words.split()})


def formats() -> Iterator[str]:
    yield f"# File formats\n\n{NOTE} [The run folder](run-folder.md) says where these are.\n"
    for title, records in {
        "run.json": ["_folder.record:RunRecord", "_folder.record:StageRecord", "_registry.usage:Usage"],
        "attempts.json": ["_folder.attempts:Attempt"],
        "Checkpoints": ["_checkpoints.state:StageState", "_checkpoints.state:RankState"],
    }.items():
        yield f"## {title}\n"
        places = (each.split(":") for each in records)
        yield from described({x: definition(f"trainrig.{module}", x) for module, x in places}, fields_only=True)


PAGES = {
    "config-reference.md": reference,
    "components.md": catalogue,
    "commands.md": commands,
    "api.md": api,
    "formats.md": formats,
}

if __name__ == "__main__":
    for name, lines in PAGES.items():
        (Path(__file__).with_name("reference") / name).write_text("\n".join(lines()), encoding="utf-8")
