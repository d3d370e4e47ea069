"""Decides whether a changed config can be applied to a run that is being resumed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from trainrig._config.merge import merge, stage_trees
from trainrig._config.read import read_mapping
from trainrig._config.record import flattened
from trainrig._config.schema import ConfigKeys, StageKeys, sections_in
from trainrig._config.validate import settings_of

# These do not enter the arithmetic, or say where it is done.
_FREE = re.compile(
    r"(work_dir|version|plugins|python_path|loggers|accelerator|devices|num_nodes|strategy|compile"
    r"|data\.(num_workers|test|predict)|checkpoint\.(every_\w+|top_k|background|unsafe)|on_nan|stall_seconds"
    r"|trainer\.(log_every_n_steps|enable_progress_bar|enable_model_summary|num_sanity_val_steps|profiler"
    r"|max_time|limit_test_batches|limit_predict_batches))([.\[].*)?"
)
_WHOLE_RUN = re.compile(r"(seed|model|imports|precision|channels_last|loggers|accelerator|devices|strategy)([.\[].*)?")
_LENGTH = ("max_epochs", "max_steps")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    allowed: bool

    def __str__(self) -> str:
        old, new = ("not set" if value is None else repr(value) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def changes(old: Mapping[str, Any], new: Mapping[str, Any], current_stage: int) -> list[Change]:
    """The differences between two recorded configs. Stages that have not begun may change freely."""
    before, after = _stages(old), _stages(new)
    found: dict[str, Change] = {}
    if len(before) != len(after):
        found["stages"] = Change("number of stages", len(before), len(after), len(after) > current_stage)
    for index, (was, now) in enumerate(zip(before, after, strict=False)):
        for key in sorted(was.keys() | now.keys()):
            if was.get(key) == now.get(key) or _comparable(was.get(key), old) == _comparable(now.get(key), new):
                continue
            whole_run = _WHOLE_RUN.fullmatch(key)
            is_ahead = index > current_stage or (index == current_stage and key in _LENGTH)
            allowed = bool(_FREE.fullmatch(key)) or (is_ahead and not whole_run)
            label = key if whole_run or len(after) == 1 else f"stages[{index}].{key}"
            found[label] = Change(label, was.get(key), now.get(key), allowed)
    return [*found.values(), *_section_changes(old, new)]


def _section_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    was, now = (flattened(sections) if sections else {} for sections in map(sections_in, (old, new)))
    return [
        Change(key, was.get(key), now.get(key), allowed=True)
        for key in sorted(was.keys() | now.keys())
        if _comparable(was.get(key), old) != _comparable(now.get(key), new)
    ]


def _stages(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each stage's settings by dotted key, with defaults filled in so that spelling one out is no change."""
    stages, sections = [], sections_in(config)
    ours = {key: value for key, value in config.items() if key not in sections}
    for index, tree in enumerate(stage_trees(merge(None, read_mapping(ours, is_recorded=True)))):
        written = settings_of(tree)
        own = {key: written.pop(key) for key in ("name", "keep_optimizer") if key in written}
        own = StageKeys.model_validate(
            {"name": f"stage{index + 1}" if config.get("stages") else "main"} | own
        ).model_dump(include={"name", "keep_optimizer"})
        try:
            typed = ConfigKeys.model_validate(written).model_dump(exclude={"name", "stages"})
        except ValidationError:  # The placeholder of a live object has no type.
            typed = written
        if data := tree.get("data"):
            typed["data"] |= {key: value for key, value in data.plain().items() if key.startswith("val_")}
        if typed.get("start_from") == "last":
            typed["start_from"] = None
        stages.append({key: value for key, value in flattened(typed | own).items() if value not in ({}, [])})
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
