"""Writes predictions in the format that a file's name asks for."""

import csv
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from trainrig._errors import ConfigError
from trainrig._runs.atomic import replacing
from trainrig._terminal import csv_text, say

_SUFFIXES = (".pt", ".npy", ".csv", ".json", ".jsonl")


def check_output(file: Path) -> None:
    """Before the predictions are computed, which may take long."""
    if file.suffix.lower() not in _SUFFIXES or file.is_dir():
        raise ConfigError(f"--output: {file} should be a file whose name ends in {', '.join(_SUFFIXES)}.")
    folder = next(each for each in file.absolute().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"--output: cannot write in {folder}.")


def write_predictions(predictions: Any, file: Path) -> None:
    import torch

    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(file) as stream:
            _write(predictions, file.suffix.lower(), stream)
    except (TypeError, ValueError) as error:
        kept = file.with_name(f"{file.name}.pt")
        torch.save(predictions, kept)
        raise ConfigError(f"--output: the predictions do not fit {file.suffix}: {error}. They are in {kept}.") from None
    say(f"Wrote the predictions to {file}")


def _write(predictions: Any, suffix: str, stream: BinaryIO) -> None:
    import numpy as np
    import torch

    if suffix == ".pt":
        torch.save(predictions, stream)
    elif suffix == ".npy":
        if not isinstance(predictions, torch.Tensor):
            raise TypeError(f"they are a {type(predictions).__name__}, not one tensor")
        np.save(stream, (predictions.float() if predictions.dtype == torch.bfloat16 else predictions).numpy())
    elif suffix == ".json":
        stream.write(json.dumps(_samples(predictions), ensure_ascii=False).encode())
    elif suffix == ".jsonl":
        stream.writelines(json.dumps(each, ensure_ascii=False).encode() + b"\n" for each in _samples(predictions))
    else:
        rows = [dict(_cells(sample, "")) for sample in _samples(predictions)]
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        stream.write(text.getvalue().encode())


def _samples(predictions: Any) -> list[Any]:
    if isinstance(predictions, Mapping):
        return [dict(zip(predictions, row, strict=True)) for row in _samples(tuple(predictions.values()))]
    if isinstance(predictions, tuple):
        return [list(row) for row in zip(*map(_samples, predictions), strict=True)]
    return list(_plain(predictions))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _cells(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _cells(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _cells(item, f"{name or 'prediction'}_{index}")
    else:
        yield csv_text(name or "prediction"), csv_text(value) if isinstance(value, str) else value
