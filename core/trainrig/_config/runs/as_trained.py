"""Gives a resume or a branch the components that its run began with."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, Problems
from trainrig._base.secrets import hide_secrets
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
from trainrig._folder.storage import local_path, refreshed
from trainrig._registry.calling import using
from trainrig._registry.hooks import CHECK_CONFIG
from trainrig._registry.imports import project
from trainrig._registry.registry import Registry


def plan_to_train(
    layers: Layers, like: Registry | None = None, shown: Callable[[Plan], dict[str, Any]] = Plan.document
) -> Plan:
    """A plan for either a new run or a resume. Pass it through `as_trained` once it is known which.

    A config that a new run may not have can still resume an old one. `shown` gives the config as plugins see it.
    """

    def make(tree: Node, like: Registry | None) -> Plan:
        if tree.origin.is_recorded:  # A run's own config repeats that run.
            return make_plan(of_run(tree, record_if_any(tree.origin.folder)), like)
        try:
            return make_plan(tree, like)
        except ConfigError as refusal:
            if (folder := _folder_to_resume(tree)) is None:
                raise
            try:
                return replace(make_plan(of_run(tree, record_if_any(folder)), like), unless_resumed=refusal)
            except ConfigError as other:
                own = (f"To resume {folder}: {each}" for each in other.problems if each not in refusal.problems)
                raise ConfigError(*own, *refusal.problems) from None

    plan = plan_of(layers, like, make)
    if objections := _objections(plan, lambda: shown(plan)):
        plan = replace(plan, objections=objections)
        _refuse_objections(plan, _folder_to_resume(plan.tree))
    return plan


def of_run(tree: Node, record: RunRecord | None) -> Node:
    """The tree with a run's record on its root, which makes `make_plan` keep that run's components."""
    return Node(tree.value, replace(tree.origin, run=record))


def as_trained(plan: Plan, resumed: Path | None, parent: Path | None = None) -> Plan:
    """The plan with the components and defaults of the `resumed` run or a branch's `parent`. With neither, as it is."""
    _refuse_objections(plan, resumed)
    for objection in plan.objections:
        notice(f"A new run would be refused, and this one goes on as it began. {objection}")
    if (folder := resumed or parent) is None:
        if plan.unless_resumed:
            raise plan.unless_resumed
        return plan
    record = record_if_any(folder)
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


def _objections(plan: Plan, config: Callable[[], dict[str, Any]]) -> tuple[str, ...]:
    if not plan.registry.manager.has_listeners(CHECK_CONFIG):
        return ()
    with project(plan.roots), using(plan.registry):
        return tuple(map(str, filter(None, plan.registry.manager.fire(CHECK_CONFIG, config=config()))))


def _refuse_objections(plan: Plan, resumed: Path | None) -> None:
    """A rule that has come since a run began does not hold for it, or nothing could finish that run."""
    before: dict[str, Any] | None = None
    if plan.objections and resumed and (record := record_if_any(resumed)):
        config = config_if_any(resumed)
        before = config.plain() if config else (record.of_script or {}).get("config")
    waived = _objections(plan, lambda: before) if before else ()
    if standing := [each for each in plan.objections if each not in waived]:
        raise ConfigError(*map(hide_secrets, standing))


def _folder_to_resume(tree: Node) -> Path | None:
    place = Node({key: node.copy() for key in ("work_dir", "name", "version") if (node := tree.get(key))}, tree.origin)
    resolve(place, Problems())
    work_dir, name, version = (place.plain().get(key) for key in ("work_dir", "name", "version"))
    try:
        parent = refreshed(local_path(work_dir) / name)
        folder = parent / version if version else folders.newest(parent)
        return folder if folder and record_if_any(folder) else None
    except (ConfigError, OSError, TypeError, ValueError):  # The config's own problems are the ones to report.
        return None
