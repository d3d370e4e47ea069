"""A run's config.yaml and its spare copy.

The file counts as intact if it matches the checksum in run.json, or equals the spare copy. So copying it over the
spare is how a user says that an edit is meant.
"""

from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, listed
from trainrig._base.terminal import notice
from trainrig._config.limits import Budget
from trainrig._config.merge import merge
from trainrig._config.plan.plan import Plan
from trainrig._config.read import read_file
from trainrig._config.tree import Node, Origin
from trainrig._config.yaml_reader import read_yaml
from trainrig._folder.atomic import contents, replacing
from trainrig._folder.record import RunRecord, checksum, record_if_any

FILE, SPARE = "config.yaml", ".config.yaml"


def repeatable_config(plan: Plan, record: RunRecord) -> dict[str, Any]:
    """The config from which training repeats the run, as a new version."""
    return plan.document() | {"version": None, "seed": plan.keys.seed if plan.keys.seed >= 0 else record.seed}


def read_config(folder: Path) -> Node:
    """The config that the run was trained with."""
    if tree := intact_config(folder):
        return tree
    if tree := _intact_spare(folder):
        notice(f"{folder / FILE} is damaged, edited or missing. Its spare copy is used.")
        return tree
    _read(folder)  # Where the file cannot be read, that says more.
    raise _changed(folder, "")


def config_to_use(folder: Path) -> Node:
    """As `read_config`, for an evaluation. An edited file is refused, since using the spare would ignore the edit."""
    if not _is_intact(folder) and (spare := _intact_spare(folder)) and (edited := _read_if_sound(folder)):
        before, now = spare.plain(), edited.plain()
        if keys := [key for key in before | now if before.get(key) != now.get(key)]:
            raise _changed(folder, f", in {listed(keys)}")
    return read_config(folder)


def intact_file(folder: Path) -> Path:
    """The path of config.yaml, for `--from` to read like any config. A damaged or edited file is refused."""
    if not _is_intact(folder):
        _read(folder)
        raise _changed(folder, "")
    return folder / FILE


def intact_config(folder: Path) -> Node | None:
    """None if config.yaml itself is damaged, edited or missing."""
    return _read_if_sound(folder) if _is_intact(folder) else None


def config_if_any(folder: Path) -> Node | None:
    """As `read_config`, but it says nothing of damage."""
    return intact_config(folder) or _intact_spare(folder)


def keep_spare(folder: Path) -> None:
    data = contents(folder / FILE)
    if data and data != contents(folder / SPARE) and _is_intact(folder):
        with replacing(folder / SPARE) as spare:
            spare.write(data)


def damaged_config(folder: Path, *problems: str) -> ConfigError:
    return ConfigError(*problems, f"{folder / FILE} is damaged or missing. {_way_out(folder)}")


def _changed(folder: Path, where: str) -> ConfigError:
    return ConfigError(
        f"{folder / FILE} has been damaged or edited since the run wrote it{where}. {_way_out(folder)}",
        f"If the change is meant: cp {folder / FILE} {folder / SPARE}",
    )


def _way_out(folder: Path) -> str:
    if _intact_spare(folder):
        return f"To restore it: cp {folder / SPARE} {folder / FILE}"
    record = record_if_any(folder)
    command = f"engine config CONFIG seed={record.seed if record else 'SEED'} > {folder / FILE}"
    return f"To write it again from what the run was trained with: {command}"


def _intact_spare(folder: Path) -> Node | None:
    data, record = contents(folder / SPARE), record_if_any(folder)
    if data is None or record is None or checksum(data) != record.config_checksum:
        return None
    origin = Origin(str(folder / SPARE), folder.resolve(), paths_from_cwd=True, is_recorded=True)
    return read_yaml(data.decode(), origin, Budget.for_recorded(len(data)))


def _read_if_sound(folder: Path) -> Node | None:
    try:
        return _read(folder)
    except ConfigError:
        return None


def _read(folder: Path) -> Node:
    if (record := record_if_any(folder)) and record.of_script is not None:
        raise ConfigError(
            f"{folder} was trained by a script, so it has no config. To train on, use: engine run --resume SCRIPT. To "
            "predict or export, name its model and data after the run, as in model=train.py:Net "
            "data.module=train.py:Data, or give a config file that has them. To test it, load "
            f"{folder / 'checkpoints' / 'last.ckpt'} in your own code, as in trainer.test(model, ckpt_path=...)."
        )
    try:
        tree = read_file(folder / FILE)
        merged = merge(None, tree)
    except ConfigError as error:
        raise damaged_config(folder, *error.args) from None
    if not _has_a_configs_shape(merged):
        raise damaged_config(folder)
    return tree


def _has_a_configs_shape(tree: Node) -> bool:
    """Whether it has the few parts that we read before the schema has checked it."""
    listing, model, seed = tree.get("stages"), tree.get("model"), tree.get("seed")
    if model is None or seed is None or not isinstance(seed.value, int):
        return False
    if listing and not isinstance(listing.value, list):
        return False
    stages = [tree, *(listing.value if listing else ())]
    return all(isinstance(each.value, dict) for stage in stages for each in (stage, stage.get("data")) if each)


def _is_intact(folder: Path) -> bool:
    data, record = contents(folder / FILE), record_if_any(folder)
    if data is None:
        return False
    return record is None or record.config_checksum in (None, checksum(data)) or data == contents(folder / SPARE)
