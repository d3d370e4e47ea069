"""A run's config.yaml, which run.json holds a checksum of."""

from pathlib import Path
from typing import Any

from trainrig._config.merge import merge
from trainrig._config.read import read_file
from trainrig._config.tree import Node
from trainrig._errors import ConfigError
from trainrig._plan.plan import Plan
from trainrig._runs.record import RunRecord, checksum, record_if_any
from trainrig._terminal import notice

FILE = "config.yaml"


def repeatable_config(plan: Plan, record: RunRecord) -> dict[str, Any]:
    """The config from which training repeats the run, as a new version."""
    return plan.document() | {"version": None, "seed": plan.keys.seed if plan.keys.seed >= 0 else record.seed}


def read_config(folder: Path) -> Node:
    tree = _read(folder)
    if _has_changed(folder):
        notice(f"{folder / FILE} has been damaged or edited since, and is used as it is. {_way_out(folder)}")
    return tree


def intact_config(folder: Path) -> Node | None:
    """None for one that `read_config` would complain of."""
    try:
        tree = _read(folder)
    except ConfigError:
        return None
    return None if _has_changed(folder) else tree


def damaged_config(folder: Path, *problems: str) -> ConfigError:
    return ConfigError(*problems, f"{folder / FILE} is damaged or missing. {_way_out(folder)}")


def _way_out(folder: Path) -> str:
    record = record_if_any(folder)
    command = f"engine config CONFIG seed={record.seed if record else 'SEED'} > {folder / FILE}"
    return f"To write it again from what the run was trained with: {command}"


def _read(folder: Path) -> Node:
    try:
        tree = read_file(folder / FILE)
        merged = merge(None, tree)
    except ConfigError as error:
        raise damaged_config(folder, *error.args) from None
    if not _has_a_configs_shape(merged):
        raise damaged_config(folder)
    return tree


def _has_a_configs_shape(tree: Node) -> bool:
    """What is relied on before the schema gets to see it."""
    listing, model, seed = tree.get("stages"), tree.get("model"), tree.get("seed")
    if model is None or seed is None or not isinstance(seed.value, int):
        return False
    if listing and not isinstance(listing.value, list):
        return False
    stages = [tree, *(listing.value if listing else ())]
    return all(isinstance(each.value, dict) for stage in stages for each in (stage, stage.get("data")) if each)


def _has_changed(folder: Path) -> bool:
    record = record_if_any(folder)
    if record is None or record.config_checksum is None:
        return False
    return record.config_checksum != checksum((folder / FILE).read_bytes())
