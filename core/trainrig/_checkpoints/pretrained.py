"""Finds the weights in what Hugging Face's `save_pretrained` writes: one file, shards with an index, or an adapter."""

import json
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError

INDEX = ".index.json"
ADAPTER_CONFIG = "adapter_config.json"
_NAMES = (
    *(f"{stem}{ending}" for stem in ("model.safetensors", "pytorch_model.bin") for ending in ("", INDEX)),
    "adapter_model.safetensors",
    "adapter_model.bin",
)


def weights_in(folder: Path) -> Path | None:
    found = [folder / name for name in _NAMES if (folder / name).is_file()] or sorted(folder.glob(f"*{INDEX}"))
    return found[0] if found else None


def is_adapter(file: Path) -> bool:
    return file.stem == "adapter_model" and file.with_name(ADAPTER_CONFIG).is_file()


def is_transformers_file(file: Path) -> bool:
    config = file.with_name("config.json")
    return file.name in _NAMES and config.is_file() and "transformers_version" in read_json(config)


def shards_of(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict):
        raise ConfigError(f"{index} has no weight_map, so it is no index of sharded weights.")
    files = [index.parent / str(name) for name in dict.fromkeys(names.values())]
    if missing := [file for file in files if not file.is_file()]:
        raise ConfigError(f"{index} names {missing[0].name}, which is missing. Copy or download the folder again.")
    return files


def read_json(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except (ValueError, OSError) as error:
        raise ConfigError(f"{file} is damaged: {error}.") from None
    if not isinstance(found, dict):
        raise ConfigError(f"{file} is damaged: it holds no mapping.")
    return found
