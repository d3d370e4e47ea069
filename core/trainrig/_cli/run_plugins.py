"""`engine list-plugins --run`."""

import json
from pathlib import Path

from trainrig._base.terminal import say, show_table
from trainrig._cli.listing import known_kind
from trainrig._config.plan.earlier import absence, keep_components, successor
from trainrig._config.runs.components import differences
from trainrig._folder.folder import run_at
from trainrig._folder.record import RunRecord, read_record
from trainrig._folder.storage import refreshed
from trainrig._registry.registry import Registry


def show_run(given: Path, kind: str | None, as_json: bool) -> None:
    record = read_record(run_at(refreshed(given).resolve()))
    kind = kind and known_kind(kind)
    used = [each for each in record.components if kind in (None, each.kind)]
    missing, different = _compared(record)
    if as_json:
        components = [each.model_dump() for each in used]
        print(json.dumps({"components": components, "missing": missing, "different": different}, indent=2))
        return
    has_stages = len({each.stage for each in used} - {None}) > 1
    rows = [
        (
            f"{each.stage}: {each.slot}" if has_stages and each.stage else each.slot,
            each.name,
            f"{each.plugin} {', '.join(each.versions)}" if each.plugin else "",
            ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in each.options.items()),
        )
        for each in used
    ]
    if record.components:
        show_table(("slot", "name", "plugin", "options"), rows)
    else:
        say("This run has recorded no components. Only the plugins that were installed can be compared.")
    for line in (*missing, *different):
        say(f"! {line}", style="yellow")
    if not (missing or different):
        say("Its plugins are installed here as they were.")


def _compared(record: RunRecord) -> tuple[list[str], list[str]]:
    """What is missing here, and what differs. A config's plugin files are not loaded: that would run its code."""
    registry = Registry()
    lost = [each for each in record.components if each.distribution and successor(each, registry) is None]
    missing = [f"Missing: {absence(each, registry)}" for each in lost]
    if not record.components:  # An older run has recorded only its plugins.
        working = {plugin.name for plugin in registry.plugins if plugin.status == "ok"}
        gone = {name: version for name, version in record.plugins.items() if version and name not in working}
        missing += [f"Missing: the plugin {name} {version}." for name, version in gone.items()]
    keep_components(registry, record)
    return list(dict.fromkeys(missing)), differences(record, registry)
