"""Writes the two pages that come from the code: make docs. A test fails when they are out of date."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from trainrig._cli.options import Option, fields_of, options_of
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


PAGES = {"config-reference.md": reference, "components.md": catalogue}

if __name__ == "__main__":
    for name, lines in PAGES.items():
        (Path(__file__).with_name("reference") / name).write_text("\n".join(lines()), encoding="utf-8")
