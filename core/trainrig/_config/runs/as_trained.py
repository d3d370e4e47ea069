"""Gives a resume or a branch the components that its run began with."""

from dataclasses import replace
from pathlib import Path

from trainrig._base.errors import ConfigError, Problems
from trainrig._base.terminal import notice
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.planner import make_plan, plan_of
from trainrig._config.read import read_mapping
from trainrig._config.resolve import resolve
from trainrig._config.runs.config_file import config_if_any
from trainrig._config.schema import DEFAULTS
from trainrig._config.sources import Layers
from trainrig._config.tree import Node
from trainrig._folder import folder as folders
from trainrig._folder.record import RunRecord, record_if_any
from trainrig._registry.registry import Registry


def plan_to_train(layers: Layers, like: Registry | None = None) -> Plan:
    """A config that is refused for a new run may still resume an old one, and it is not yet known which is meant."""

    def make(tree: Node, like: Registry | None) -> Plan:
        if tree.origin.is_recorded:  # A run's own config repeats that run.
            return make_plan(of_run(tree, record_if_any(tree.origin.folder)), like)
        try:
            return make_plan(tree, like)
        except ConfigError as refusal:
            if (record := _record_to_resume(tree)) is None:
                raise
            return replace(make_plan(of_run(tree, record), like), unless_resumed=refusal)

    return plan_of(layers, like, make)


def of_run(tree: Node, record: RunRecord | None) -> Node:
    return Node(tree.value, replace(tree.origin, run=record))


def as_trained(plan: Plan, folder: Path | None) -> Plan:
    """`folder` is the run that is being resumed or branched from, if there is one."""
    record = record_if_any(folder) if folder else None
    if folder is None and plan.unless_resumed:
        raise plan.unless_resumed
    if folder is None:
        return plan
    tree, now = of_run(plan.tree, record), plan.defaults
    if record and record.of_script is not None:
        return make_plan(tree, plan.registry)
    config = config_if_any(folder)
    recorded = config.get(DEFAULTS) if config else None
    if recorded is None and record:  # run.json still says which plugins there were.
        known = {kind: [x for x in names if x.rpartition("/")[0] in record.plugins] for kind, names in now.items()}
        recorded = read_mapping(known)
    kept = make_plan(Node(tree.value | ({DEFAULTS: recorded} if recorded else {}), tree.origin), plan.registry)
    for kind, names in kept.defaults.items():
        for name in (name for name in now[kind] if name not in names):
            notice(f"The default {kind} {name} is left out, because the run began without it.")
    return kept


def _record_to_resume(tree: Node) -> RunRecord | None:
    place = Node({key: node.copy() for key in ("work_dir", "name", "version") if (node := tree.get(key))}, tree.origin)
    resolve(place, Problems())
    work_dir, name, version = (place.plain().get(key) for key in ("work_dir", "name", "version"))
    try:
        folder = Path(work_dir, name, version) if version else folders.newest(Path(work_dir, name))
        return record_if_any(folder) if folder else None
    except (ConfigError, OSError, TypeError, ValueError):  # The config's own problems are the ones to report.
        return None
