"""The run that another starts from: with its whole state for `--from`, or with its weights for `start_from`."""

import os
from dataclasses import dataclass
from pathlib import Path

from trainrig._config.merge import merge, stage_trees
from trainrig._config.tree import Node
from trainrig._errors import ConfigError
from trainrig._plan.plan import Plan
from trainrig._plan.planner import make_plan
from trainrig._runs import folder as folders
from trainrig._runs.config_file import config_if_any, intact_file
from trainrig._runs.record import is_run, record_if_any


@dataclass(frozen=True)
class BranchSource:
    folder: Path | None
    """None for a checkpoint that has been copied out of its run."""
    checkpoint: Path | None = None
    """None for the run's newest."""


def branch_source(given: str | os.PathLike[str]) -> BranchSource:
    path = Path(given).expanduser().resolve()
    if path.is_file():
        return BranchSource(next(filter(is_run, path.parents[:3]), None), path)
    if not path.is_dir():
        raise ConfigError(f"--from: there is no run or checkpoint {path}. See: engine runs")
    return BranchSource(folders.run_at(path))


def is_branch_of(folder: Path, given: str | os.PathLike[str]) -> bool:
    """By what was asked for, since the newest run of a name is another one once a branch has joined it."""
    record, path = record_if_any(folder), Path(given).expanduser().resolve()
    if record is None or record.parent is None:
        return False
    parent = Path(record.parent.folder)
    is_same_run = is_run(path) and folders.id_of(path) == record.parent.id
    return is_same_run or path in (parent, parent.parent, Path(record.parent.checkpoint))


def config_of(given: str | os.PathLike[str], *, resume: bool) -> Path:
    """The config for a branch that names none."""
    folder = branch_source(given).folder
    if folder is None:
        raise ConfigError(f"{given} lies in no run folder, so its config is not known. Give one: engine train CONFIG")
    record = record_if_any(folder)
    if resume and record and record.parent and is_branch_of(folder, given):
        folder = Path(record.parent.folder)
    return intact_file(folder)


def with_start_versions(plan: Plan, resumed: Path | None) -> Plan:
    """A `start_from` that stands for the newest version of a name gets that version, and keeps it on resume."""
    if not any(stage.weights and _is_of_a_name(stage.weights.path) for stage in plan.stages):
        return plan
    recorded = config_if_any(resumed) if resumed else None
    before = [Path(node.value) for node in _start_paths(merge(None, recorded))] if recorded else []
    tree = plan.tree.copy()
    for node in _start_paths(tree):
        if _is_of_a_name(node.value):
            versions = [each for each in before if each.parent == Path(node.value)]
            node.value = str(versions[0] if versions else folders.run_at(Path(node.value)))
    return make_plan(tree)


def _is_of_a_name(path: str) -> bool:
    return os.path.isdir(path) and not is_run(Path(path)) and bool(folders.runs_in(Path(path)))


def _start_paths(tree: Node) -> list[Node]:
    found = [stage.get("start_from", "path") or stage.get("start_from") for stage in (tree, *stage_trees(tree))]
    return [node for node in found if node and isinstance(node.value, str) and os.path.isabs(node.value)]
