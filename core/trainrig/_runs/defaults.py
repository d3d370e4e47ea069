"""Gives a resume the default components that its run began with."""

from pathlib import Path

from trainrig._config.read import read_file, read_mapping
from trainrig._config.schema import DEFAULTS
from trainrig._config.tree import Node
from trainrig._plan.plan import Plan
from trainrig._plan.planner import make_plan
from trainrig._runs.record import read_record
from trainrig._terminal import notice


def with_defaults_of(folder: Path | None, plan: Plan) -> Plan:
    """`folder` is the run that is being resumed, if there is one."""
    if folder is None:
        return plan
    now, recorded = plan.defaults, read_file(folder / "config.yaml").get(DEFAULTS)
    if recorded is None:  # run.json still says which plugins there were.
        plugins = read_record(folder).plugins
        known = {kind: [name for name in names if name.rpartition("/")[0] in plugins] for kind, names in now.items()}
        recorded = read_mapping(known)
    if recorded.plain() == now:
        return plan
    kept = make_plan(Node(plan.tree.value | {DEFAULTS: recorded}, plan.tree.origin))
    for kind, names in kept.defaults.items():
        for name in (name for name in now[kind] if name not in names):
            notice(f"The default {kind} {name} is left out, because the run began without it.")
    return kept
