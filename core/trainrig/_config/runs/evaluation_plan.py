"""The plan for evaluating a run: its recorded config, without what only training needs, under the overrides."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from trainrig._base.errors import ConfigError, dotted
from trainrig._base.terminal import notice
from trainrig._config.appends import settle_appends
from trainrig._config.key_references import fill_references, mark_references
from trainrig._config.merge import merge
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.planner import make_plan
from trainrig._config.read import Patch, read_mapping, read_override
from trainrig._config.record import LIVE, recorded
from trainrig._config.runs.as_trained import of_run
from trainrig._config.runs.components import differences
from trainrig._config.runs.config_file import config_to_use, read_config
from trainrig._config.runs.source import point_at_copy
from trainrig._config.schema import DEFAULTS, RECORDS, StageKeys, sections_in
from trainrig._config.secrets import mark_secrets
from trainrig._config.sources import X_KEY_OF_RUN, read_sources
from trainrig._config.tree import Node, start_path
from trainrig._folder.record import read_record
from trainrig._folder.storage import as_url

Override = str | Mapping[str, Any]
Job = Literal["validate", "test", "predict", "load_model", "example_call"]

_OF_A_STAGE = StageKeys.model_fields.keys() - {"name"}
_TRAINING_ONLY = ("start_from", "keep_optimizer", "sampler", "optimizer", "schedulers", "on_nan", "recompute")
# What is dropped need not be there any more: its files, plugins and secrets, or the nodes that trained.
_DROPPED = ("keep_optimizer", "sampler", "optimizer", "schedulers", "num_nodes", "required_plugins")
_NOT_FOR_A_BATCH = ("weight_by", "metrics", "callbacks", "loggers", "strategy")
_ALSO_DROPPED = {"example_call": _NOT_FOR_A_BATCH, "load_model": (*_NOT_FOR_A_BATCH, "data", "loss")}
_MEASURED = re.compile(
    r"(model|loss|metrics|weight_by|precision|trainer\.limit_test_batches"
    r"|data(?!\.(num_workers|(eval_)?batch_size)$))([.\[].*)?"
)


def evaluation_plan(folder: Path, trained: Node | None, overrides: Sequence[Override], job: Job) -> Plan:
    """`trained` is the config of the process that trained, which still has live objects and secrets."""
    if odd := [each for each in overrides if not isinstance(each, str | Mapping)]:
        raise ConfigError(f"{odd[0]!r} is no override. Give KEY=VALUE or a mapping, and a file as checkpoint=.")
    # A script's run has no config, so the overrides are one. It gets no score: they may split the data otherwise.
    if job not in ("validate", "test") and read_record(folder).of_script is not None:
        tree = read_sources([*overrides, {"loggers": []}])
        if tree.get("model"):
            _trim(tree, job)
            return make_plan(tree)
    tree = _recorded(folder, trained, job)
    layers = [read_override(each) if isinstance(each, str) else read_mapping(each) for each in overrides]
    needs_base = any(node.value is True for path, node in tree.walk() if path[-2:] == ("checkpoint", "trained_only"))
    gone = _find_start_files(tree, folder)
    unused = set(_TRAINING_ONLY) - ({"start_from"} if needs_base or gone else set())
    for layer in layers:
        if extends := layer.child("extends"):
            raise extends.origin.error("a run is evaluated with its own config. Give the settings as overrides.")
        if x_key := next((key for key in layer.value if str(key).startswith("x-") and key not in RECORDS), None):
            raise layer.value[x_key].origin.error(X_KEY_OF_RUN)
        stages = layer.get("stages")
        patched = stages.value.values() if stages and isinstance(stages.value, Patch) else ()
        for section in (layer, *patched):
            for key in section.children().keys() & unused:
                raise section.value[key].origin.error("this has no effect outside training. Remove it.")
    if gone and needs_base and not any(path[-1:] == ("start_from",) for layer in layers for path, _ in layer.walk()):
        notice(
            f"The run started from {gone[0]}, which is gone. If it has moved, add start_from=PATH, or "
            "start_from={path: PATH, into: NAME} if the run had such options."
        )
    for name in sections_in(tree.value):
        if not any(name in layer.value for layer in layers):  # It is not checked again, so its plugin may be gone.
            del tree.value[name]
    try:
        plan = make_plan(_overridden(tree.copy(), layers))
    except ConfigError as error:
        if not tree.get("loggers"):
            raise
        del tree.value["loggers"]
        plan = make_plan(_overridden(merge(tree, read_mapping({"loggers": []})), layers))
        notice(f"The run's loggers do not get these results: {error}")
    for line in differences(read_record(folder), plan.registry, plan.placed_slots()):
        notice(line)
    return plan


def refuse_overrides_of_other_stages(plan: Plan, used: StagePlan) -> None:
    """Refuse `stages.N.KEY=...` for another stage than the checkpoint's, unless that stage gets the key too."""
    stages = plan.tree.get("stages")
    if stages is None or is_override(stages):  # The whole list is the caller's.
        return
    overridden = {path for path, node in used.tree.walk() if is_override(node)}
    for stage in stages.value:
        for path, node in stage.walk():
            if (
                is_override(node)
                and not node.children()
                and path not in overridden
                and node.origin.key.startswith("stages")
            ):
                raise node.origin.error(
                    f"the checkpoint is from the stage {used.name}, so this has no effect. Write {dotted(path)}=... "
                    "to set it for that stage, or give a --checkpoint of this one."
                )


def lost_start_files(plan: Plan, folder: Path, used: StagePlan) -> list[str]:
    """What the stages up to `used` started from, if it is gone and no override says where it is now."""
    if any("start_from" in path and is_override(node) for path, node in plan.tree.walk()):
        return []
    if read_record(folder).of_script is not None:
        return []
    tree = merge(None, read_config(folder))
    if stages := tree.get("stages"):
        stages.value = stages.value[: used.index + 1]
    return _find_start_files(tree, folder)


def is_override(node: Node) -> bool:
    return node.origin.is_override or node.origin.source == "mapping"


def label_of_overrides(stage: StagePlan) -> str | None:
    """A short digest of the overrides that change what a test measures. None if there are none."""
    given = sorted(
        f"{dotted(path)}={recorded(node, path)}"
        for path, node in stage.tree.walk()
        if is_override(node) and not node.children() and _MEASURED.fullmatch(dotted(path))
    )
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:6] if given else None


def evaluation_config(plan: Plan, folder: Path | None) -> dict[str, Any]:
    """What components see as `run.config`. The sections that no override names are as the run recorded them."""
    document = plan.document()
    recorded = sections_in(read_config(folder).plain()) if folder and read_record(folder).of_script is None else {}
    return document | {name: section for name, section in recorded.items() if name not in document}


def _recorded(folder: Path, trained: Node | None, job: Job) -> Node:
    tree = merge(None, config_to_use(folder))
    for path, node in list(tree.walk()):
        is_named_only = LIVE in node.children() or (isinstance(node.value, str) and "${env:" in node.value)
        if is_named_only and trained and (original := trained.get(*path)):
            node.value, node.text = original.value, original.text
    for stage in (tree, *tree.items_at("stages")):
        _trim(stage, job)
    if defaults := tree.get(DEFAULTS):
        used = () if job in _ALSO_DROPPED else ("logger", "callback")
        defaults.value = {kind: names for kind, names in defaults.children().items() if kind in used}
        defaults.value["sampler"] = Node([], defaults.origin)
    record = read_record(folder)
    if record.source_root:
        point_at_copy(tree, Path(record.source_root), folder / "source", record.source_checksums)
    return of_run(tree, record)


def _trim(stage: Node, job: Job) -> None:
    for key in (*_DROPPED, *_ALSO_DROPPED.get(job, ())):
        if key != "strategy" or not stage.get("strategy", "args", "checkpoint_io"):
            stage.value.pop(key, None)
    if job != "example_call" and (data := stage.get("data")):
        others = ("train", "test", "predict") if job == "validate" else ("train", "val")
        data.value = {key: node for key, node in data.value.items() if not key.startswith(others)}


def _find_start_files(tree: Node, folder: Path) -> list[str]:
    """Point each `start_from` at its file, in place. One whose file is gone is dropped, and its path returned."""
    gone: list[str] = []
    work_dir = tree.get("work_dir")
    for stage in (tree, *tree.items_at("stages")):
        if (start := start_path(stage)) is None or as_url(str(start.value)):  # A URL is fetched only when needed.
            continue
        places = [Path(start.value)] if isinstance(start.value, str) and os.path.isabs(start.value) else []
        if places and work_dir and os.path.isabs(work_dir.value):  # The project may have moved as a whole.
            with suppress(ValueError):  # On Windows, they are on two drives.
                places.append((folder.parents[1] / os.path.relpath(start.value, work_dir.value)).resolve())
        if found := next(filter(Path.exists, places), None):
            start.value = str(found)
        else:
            gone += map(str, places[:1])
            del stage.value["start_from"]
    return gone


def _overridden(tree: Node, layers: Sequence[Node]) -> Node:
    # A new list of stages goes first, or it would take the other overrides away with the old stages.
    for layer in sorted(
        (mark_references(each.copy()) for each in layers), key=lambda layer: not _replaces_stages(layer)
    ):
        stages = tree.get("stages")
        if stages and stages.value and not _replaces_stages(layer):
            # The stage that wrote the checkpoint must not keep its own value.
            own = {key: layer.value.pop(key) for key in list(layer.value) if key in _OF_A_STAGE}
            stages.value = [merge(stage, Node(own, layer.origin).copy()) for stage in stages.value]
        tree = merge(tree, layer)
    fill_references(tree)
    settle_appends(tree)
    mark_secrets(tree, Node({}, tree.origin), layers)
    return tree


def _replaces_stages(layer: Node) -> bool:
    stages = layer.child("stages")
    return stages is not None and not isinstance(stages.value, dict)
