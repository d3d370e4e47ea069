"""The files that `start_from` names. A stage knows them by their fingerprint, and needs them until it has begun."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._config.merge import merge, stage_trees
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.planner import make_plan
from trainrig._config.runs.changes import Change
from trainrig._config.runs.config_file import config_if_any
from trainrig._config.tree import Node, start_path
from trainrig._folder import folder as folders
from trainrig._folder.checkpoint_choice import choose_checkpoint
from trainrig._folder.fingerprint import fingerprint
from trainrig._folder.record import StageRecord, is_run
from trainrig._folder.storage import address_of, as_url, local_path, refreshed

_PATH_KEY = re.compile(r"(?:stages\[(\d+)]\.)?start_from(\.path)?")


def refuse_missing_starts(stages: Sequence[StagePlan]) -> None:
    starts = [(each, each.weights.path) for each in stages if each.weights]
    if missing := [(each, path) for each, path in starts if not os.path.exists(refreshed(path, has_weights=True))]:
        errors = [stage.error(f"there is no file or run {path}.", "start_from") for stage, path in missing]
        raise ConfigError(*(problem for error in errors for problem in error.args))


def start_fingerprint(path: str | os.PathLike[str]) -> str | None:
    """The fingerprint of the weights at a path. None if there are none: loading them reports why."""
    try:
        place = refreshed(path, has_weights=True)
        if is_run(place) or _holds_versions(place):
            place = choose_checkpoint(folders.run_at(place), None).file
        return fingerprint(place)
    except (ConfigError, OSError):
        return None


def with_moved_starts(changed: list[Change], plan: Plan, begun: Sequence[StageRecord]) -> list[Change]:
    """A new path for the same weights is no change. Under `trained_only`, the checkpoint's digests have the say."""

    def has_only_moved(change: Change) -> bool:
        match = _PATH_KEY.fullmatch(change.key)
        if match is None or (index := int(match[1] or 0)) >= min(len(begun), len(plan.stages)):
            return False
        if (weights := plan.stages[index].weights) is None or change.old in (None, "best"):
            return False
        was = begun[index].start_from
        return plan.saves_trained_only or (was is not None and was == start_fingerprint(weights.path))

    return [replace(each, allowed=True) if not each.allowed and has_only_moved(each) else each for each in changed]


def replaced_starts(plan: Plan, begun: Sequence[StageRecord]) -> list[str]:
    """The paths that hold other weights than when a stage started from them."""
    paths = [
        (stage.weights.path, each.start_from) for stage, each in zip(plan.stages, begun, strict=False) if stage.weights
    ]
    return [path for path, was in paths if was and start_fingerprint(path) not in (None, was)]


def with_start_versions(plan: Plan, resumed: Path | None) -> Plan:
    """A `start_from` that stands for the newest version of a name gets that version, and keeps it on resume."""
    if not any(stage.weights for stage in plan.stages):
        return plan
    recorded = config_if_any(resumed) if resumed else None
    before = [local_path(node.value) for node in _absolute_starts(merge(None, recorded))] if recorded else []
    tree, is_changed = plan.tree.copy(), False
    for node in _absolute_starts(tree):
        path = refreshed(node.value)
        versions = [each for each in before if each.parent == path and not os.path.isfile(each)]
        if _holds_versions(path) or (versions and not os.path.exists(path)):
            node.value, is_changed = address_of(versions[0] if versions else folders.run_at(path)), True
    return make_plan(tree) if is_changed else plan


def pinned(path: str) -> Path:
    """The path itself, or for a folder `work_dir/name`, the version that is its newest now."""
    place = refreshed(path)
    return folders.run_at(place) if _holds_versions(place) else place


def _absolute_starts(tree: Node) -> list[Node]:
    found = [start_path(stage) for stage in (tree, *stage_trees(tree))]
    texts = [node for node in found if node and isinstance(node.value, str)]
    return [node for node in texts if os.path.isabs(node.value) or as_url(node.value)]


def _holds_versions(path: Path) -> bool:
    return os.path.isdir(path) and not is_run(path) and bool(folders.runs_in(path))
