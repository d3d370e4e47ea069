"""Decides whether a changed config can be applied to a run that is being resumed."""

import copy
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainrig._base.errors import ConfigError, dotted
from trainrig._base.secrets import VARIABLE, is_secret, is_secret_variable
from trainrig._config.environment import has_recorded_value
from trainrig._config.merge import merge, stage_trees
from trainrig._config.plan.plan import Plan
from trainrig._config.read import read_mapping
from trainrig._config.record import LIVE, SETTINGS, flattened
from trainrig._config.runs.config_file import FILE
from trainrig._config.runs.same_slots import is_same_slot
from trainrig._config.schema import DEFAULTS, DIGESTS, RECORDS, ConfigKeys, StageKeys, sections_in
from trainrig._config.secrets import key_of, placeholders, secrets_at
from trainrig._config.tree import KeyPath, Node, slot_kind
from trainrig._config.validate import schema_data
from trainrig._folder.record import RunRecord
from trainrig._folder.storage import address_of
from trainrig._registry.component import KEEP_VARIABLES
from trainrig._registry.registry import Registry

# These do not enter the arithmetic, or say where and with which kernels it is done.
_FREE = re.compile(
    r"(work_dir|version|plugins|python_path|loggers|accelerator|devices|num_nodes|strategy|compile|matmul_precision"
    r"|required_plugins|recompute|on_nan|stall_seconds|max_steps_counts"
    r"|data\.(num_workers|resume|test|predict)|checkpoint\.(every_\w+|top_k|background|unsafe|attributes|trained_only)"
    r"|trainer\.(log_every_n_steps|enable_progress_bar|enable_model_summary|num_sanity_val_steps|profiler"
    r"|deterministic|benchmark|detect_anomaly|enable_autolog_hparams|inference_mode"
    r"|max_time|limit_test_batches|limit_predict_batches))([.\[].*)?"
)
_WHOLE_RUN = re.compile(
    r"(seed|model|imports|precision|channels_last|matmul_precision|loggers|accelerator|devices|strategy)([.\[].*)?"
)
_LENGTH = ("max_epochs", "max_steps")
_EARLIER = " with its earlier value"
_PATH_START = re.compile(r"[/~]|\.\.?/|\w+://")


class _Null(Enum):
    """A class that is named by import path gets None for this, and its own default for an argument that is not set."""

    ARGUMENT = auto()

    def __repr__(self) -> str:
        return "null"


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    allowed: bool
    place: str = ""
    """The file and line of the new value, if a file has it."""

    def __str__(self) -> str:
        if str(self.old).endswith(_EARLIER):
            return f"{self.key}: {self.new} has another value than before"
        old, new = ("not set" if value is None else repr(value) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def changes(old: Mapping[str, Any], new: Mapping[str, Any], current_stage: int, plan: Plan) -> list[Change]:
    """The differences between two recorded configs. Stages that have not begun may change freely.

    `plan` is what `new` was recorded from. It knows which values are secret or came from the environment, and what
    the components' names and options mean.
    """
    old, moved = _reconciled(old, new, plan.tree)
    old = _with_unobserved_settings(old, new)
    with_defaults = {f"{kind}s" for each in (old, new) for kind, names in (each.get(DEFAULTS) or {}).items() if names}
    before, after = _stages(old, with_defaults), _stages(new, with_defaults)
    found: dict[str, Change] = {}
    if len(before) != len(after):
        found["stages"] = Change("number of stages", len(before), len(after), len(after) > current_stage)
    for index, (was, now) in enumerate(zip(before, after, strict=False)):
        same = tuple(_respelled(old, new, index, plan.registry)) if was != now else ()
        origins = {dotted(path): node.origin for path, node in plan.stages[index].tree.walk()} if was != now else {}
        for key in sorted(was.keys() | now.keys()):
            if f"{key}.".startswith(same):
                continue
            if was.get(key) == now.get(key) or _comparable(was.get(key), old) == _comparable(now.get(key), new):
                continue
            whole_run = _WHOLE_RUN.fullmatch(key)
            is_ahead = index > current_stage or (index == current_stage and key in _LENGTH)
            allowed = bool(_FREE.fullmatch(key)) or (is_ahead and not whole_run)
            label = key if whole_run or len(after) == 1 else f"stages[{index}].{key}"
            place = f"{origin.source}:{origin.line}" if (origin := origins.get(key)) and origin.line else ""
            found[label] = Change(label, was.get(key), now.get(key), allowed, place)
    return [*found.values(), *moved, *_section_changes(old, new)]


def refuse_changes(folder: Path, record: RunRecord, changed: list[Change]) -> None:
    if refused := [change for change in changed if not change.allowed]:
        sibling = " For another branch of its parent, use --from without --resume." if record.parent else ""
        renewal = "  If that is a credential which was renewed, give it through a variable with SECRET in its name."
        # The change may lie in a file that is not the user's to undo, such as an upgraded plugin's preset.
        place = [f"work_dir={address_of(folder.parents[1])}", f"name={folder.parent.name}", f"version={folder.name}"]
        command = shlex.join(["engine", "train", str(folder / FILE), *place, "--resume"])
        raise ConfigError(
            f"{folder} cannot be resumed with these changes:",
            *(f"  {change} ({change.place})" if change.place else f"  {change}" for change in refused),
            *([renewal] if any(_EARLIER in str(change.old) for change in refused) else []),
            "Undo them. Or, in place of --resume, take its state into a new run with "
            f"--from {shlex.quote(str(folder))}, or its weights alone with start_from.{sibling}",
            *([] if record.live_objects else [f"To go on with the settings that the run has had: {command}"]),
        )


def callback_ordinals(
    old: Mapping[str, Any], new: Mapping[str, Any], stage: int, name: str, args: Any, registry: Registry
) -> list[int]:
    """Where a stage of `old` has one of `new`'s callbacks: for each match, how many of that name come before it."""

    def settings(slot_name: Any, slot_args: Any, config: Mapping[str, Any]) -> dict[str, Any]:
        slot = _with_unobserved_settings({"name": slot_name, "args": slot_args or None}, wanted)
        return {key: _comparable(value, config) for key, value in flattened(slot).items() if value is not None}

    slots = [each.plain() for each in _stage_tree(old, stage).items_at("callbacks")]
    wanted, names = {"name": name, "args": args}, [each.get("name") or each.get("ref") for each in slots]
    return [
        namesakes_before(names, index)
        for index, each in enumerate(slots)
        if is_same_slot("callback", each, wanted, registry)
        or settings(names[index], each.get("args"), old) == settings(name, args, new)
    ]


def namesakes_before(names: list[Any], index: int) -> int:
    """A live object's name holds its settings too, and those do not count."""
    bare = [each.get(LIVE) if isinstance(each, Mapping) else each for each in names]
    return bare[:index].count(bare[index])


def _stage_tree(config: Mapping[str, Any], index: int) -> Node:
    return stage_trees(merge(None, read_mapping(config, is_recorded=True)))[index]


def _respelled(old: Mapping[str, Any], new: Mapping[str, Any], stage: int, registry: Registry) -> Iterator[str]:
    """The key prefixes of the slots that both configs mean alike, as after a rename or with a default spelt out."""
    before = _stage_tree(old, stage)
    for path, node in _stage_tree(new, stage).walk():
        kind, was = slot_kind(path), before.get(*path)
        if kind and was and is_same_slot(kind, was.plain(), node.plain(), registry):
            yield from (dotted(path) + part for part in (".name.", ".args."))


def _reconciled(old: Mapping[str, Any], new: Mapping[str, Any], tree: Node) -> tuple[Mapping[str, Any], list[Change]]:
    """A copy of `old` in which renewed secrets and moved paths have `new`'s values, and a change for each move."""
    result, moved, hidden = copy.deepcopy(old), [], placeholders(tree)
    digests = old[DIGESTS] if isinstance(old.get(DIGESTS), Mapping) else {}
    for path, node in tree.walk():
        was, now = _at(old, path), _at(new, path)
        if not isinstance(was, str | int | float) or not isinstance(now, str | int | float):
            continue
        if isinstance(was, str) and digests.keys() & VARIABLE.findall(was):
            is_same = bool(secrets_at(path, node)) or has_recorded_value(node, was, digests)
            was = was + _EARLIER if was == now else was
        else:
            is_same = was == now or _is_same_secret(was, node, key_of(path), is_hidden=path in hidden)
        has_moved = not is_same and _has_moved(_at(old, path), node) and _comparable(was, old) != _comparable(now, new)
        _at(result, path[:-1])[path[-1]] = now if is_same or has_moved else was
        if has_moved:
            moved.append(Change(dotted(path), was, now, allowed=True))
    return result, moved


def _with_unobserved_settings(old: Any, new: Any) -> Any:
    """A copy of `old` in which live objects differ from `new`'s only in settings that both sides have observed."""
    if isinstance(old, list) and isinstance(new, list):
        return [*map(_with_unobserved_settings, old, new), *old[len(new) :]]
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return old
    if LIVE in old and LIVE in new:
        was = old.get(SETTINGS) or {}
        return {LIVE: old[LIVE], SETTINGS: {key: was.get(key, now) for key, now in (new.get(SETTINGS) or {}).items()}}
    return {key: _with_unobserved_settings(value, new.get(key)) for key, value in old.items()}


def _at(config: Any, path: KeyPath) -> Any:
    for key in path:
        if isinstance(config, Mapping):
            config = config.get(key)
        elif isinstance(config, list) and isinstance(key, int) and key < len(config):
            config = config[key]
        else:
            return None
    return config


def _is_same_secret(was: str | float, node: Node, key: str, *, is_hidden: bool) -> bool:
    """A secret may be renewed, or be named by another variable. And only one of the two configs may have hidden it."""
    if isinstance(was, str) and VARIABLE.search(was):
        return is_hidden or was == node.text or key.lower().endswith("token") or node.value == ""
    is_renewed = is_secret(key, was) or any(map(is_secret_variable, node.supplied.variables))
    return is_hidden and (str(was) == str(node.value) or is_renewed)


def _has_moved(was: str | float, node: Node) -> bool:
    """Whether the value is a path from the environment, and what the config adds to the variable is as it was."""
    if not (isinstance(was, str) and isinstance(node.value, str) and node.supplied.variables):
        return False
    ending = VARIABLE.split(node.text or "")[-1]
    if node.value.endswith(ending) and not was.endswith(ending):
        return False
    return bool(_PATH_START.match(node.value)) or os.path.exists(node.value)


def _section_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    was, now = (flattened(sections) if sections else {} for sections in map(sections_in, (old, new)))
    return [
        Change(key, was.get(key), now.get(key), allowed=True)
        for key in sorted(was.keys() | now.keys())
        if _comparable(was.get(key), old) != _comparable(now.get(key), new)
    ]


def _stages(config: Mapping[str, Any], with_defaults: Set[str]) -> list[dict[str, Any]]:
    """Each stage's settings by dotted key, with defaults filled in so that spelling one out is no change.

    `with_defaults` has the keys, such as `callbacks`, whose absence stands for some plugin's default and not for `[]`.
    """
    stages, sections = [], sections_in(config)
    ours = {key: value for key, value in config.items() if key not in sections and key not in RECORDS}
    for index, tree in enumerate(stage_trees(merge(None, read_mapping(ours, is_recorded=True)))):
        written = schema_data(tree)
        own = {key: written.pop(key) for key in ("name", "keep_optimizer") if key in written}
        own = StageKeys.model_validate(
            {"name": f"stage{index + 1}" if config.get("stages") else "main"} | own
        ).model_dump(include={"name", "keep_optimizer"})
        try:
            typed = ConfigKeys.model_validate(written, context=KEEP_VARIABLES).model_dump(exclude={"name", "stages"})
        except ValidationError:  # The placeholder of a live object has no type.
            typed = written
        if data := tree.get("data"):
            typed["data"] |= {key: value for key, value in data.plain().items() if key.startswith("val_")}
        if typed.get("start_from") == "last":
            typed["start_from"] = None
        settings = {
            key: _Null.ARGUMENT if value is None and ".args." in key else value
            for key, value in flattened(typed | own).items()
            if value != {} and (value != [] or ".args." in key or (key in with_defaults and key in written))
        }
        # Hydra's _convert_ chooses a container's type, and none of its values.
        stages.append({key: value for key, value in settings.items() if not key.endswith("._convert_")})
    return stages


def _comparable(value: Any, config: Mapping[str, Any]) -> Any:
    """A value without the project's location, so that moving the project is no change."""
    if isinstance(value, list):
        return [_comparable(item, config) for item in value]
    if not isinstance(value, str):
        return value
    for root in sorted(config.get("python_path") or [], key=len, reverse=True):
        value = value.replace(f"{root}/", "").replace(root, "")
    return value
