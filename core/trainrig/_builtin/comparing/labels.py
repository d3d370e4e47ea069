"""Short names for runs and their settings."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from trainrig import CONFIG_KEYS
from trainrig._builtin.comparing.entries import Entry


def name_of(entry: Entry, base: Path) -> str:
    """A mean is called by what its runs' versions begin with, or else after the first of them."""
    folder = entry.first.folder
    name = folder.name if folder == base else str(folder.relative_to(base))
    if len(entry.runs) == 1:
        return name
    versions = [run.folder.name.split("-") for run in entry.runs]
    words = takewhile(lambda column: len(set(column)) == 1, zip(*versions, strict=False))
    if shared := "-".join(column[0] for column in words):
        return name.removesuffix(folder.name) + shared
    return f"{name}+{len(versions) - 1}"


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """The shortest unique ending of each key: `lr` for `optimizer.args.lr`, and `model` for `model.name`."""
    parts = {key: [each for each in key.removesuffix(".name").split(".") if each != "args"] or [key] for key in keys}
    endings = {key: [".".join(each[-n:]) for n in range(1, len(each) + 1)] for key, each in parts.items()}
    uses = Counter(ending for each in endings.values() for ending in each)
    # A data set's seed is not the run's.
    uses.update(CONFIG_KEYS - set(keys) - {key.removesuffix(".name") for key in keys})
    return {key: next((ending for ending in each if uses[ending] == 1), key) for key, each in endings.items()}


def short_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value.rpartition("/")[2] if isinstance(value, str) and ".py:" in value else str(value)
