"""Gives a resume the default components that its run began with."""

from pathlib import Path

from trainrig._base.terminal import notice
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.planner import make_plan
from trainrig._config.read import read_mapping
from trainrig._config.runs.config_file import config_if_any
from trainrig._config.schema import DEFAULTS
from trainrig._config.tree import Node
from trainrig._folder.record import record_if_any


def with_defaults_of(folder: Path | None, plan: Plan) -> Plan:
    """`folder` is the run that is being resumed, if there is one."""
    if folder is None:
        return plan
    now, config = plan.defaults, config_if_any(folder)
    recorded = config.get(DEFAULTS) if config else None
    if recorded is None:  # run.json still says which plugins there were.
        if (record := record_if_any(folder)) is None:
            return plan
        plugins = record.plugins
        known = {kind: [name for name in names if name.rpartition("/")[0] in plugins] for kind, names in now.items()}
        recorded = read_mapping(known)
    if recorded.plain() == now:
        return plan
    kept = make_plan(Node(plan.tree.value | {DEFAULTS: recorded}, plan.tree.origin))
    for kind, names in kept.defaults.items():
        for name in (name for name in now[kind] if name not in names):
            notice(f"The default {kind} {name} is left out, because the run began without it.")
    return kept
