"""Writes predictions in the format that a file's name asks for."""

import csv
import dataclasses
import datetime
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from trainrig._components.csv_text import csv_text
from trainrig._errors import ConfigError
from trainrig._runs.atomic import replacing
from trainrig._terminal import say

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

    from trainrig._evaluation.rows import PerLoader

    is_per_loader = isinstance(predictions, PerLoader)
    predictions = _loadable(predictions)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(file) as stream:
            _write(predictions, file.suffix.lower(), stream, is_per_loader)
    except (TypeError, ValueError) as error:
        kept = file.with_name(f"{file.name}.pt")
        torch.save(predictions, kept)
        raise ConfigError(f"--output: the predictions do not fit {file.suffix}: {error}. They are in {kept}.") from None
    say(f"Wrote the predictions to {file}")


def _write(predictions: Any, suffix: str, stream: BinaryIO, is_per_loader: bool) -> None:
    import numpy as np
    import torch

    if suffix == ".pt":
        torch.save(predictions, stream)
        return
    if suffix == ".npy":
        np.save(stream, _as_array(predictions), allow_pickle=False)
        return
    if is_per_loader:
        samples = [{"loader": i, "prediction": each} for i, part in enumerate(predictions) for each in _samples(part)]
    else:
        samples = _samples(predictions)
    if suffix == ".json":
        stream.write(json.dumps(samples, ensure_ascii=False).encode())
    elif suffix == ".jsonl":
        stream.writelines(json.dumps(each, ensure_ascii=False).encode() + b"\n" for each in samples)
    else:
        rows = [dict(_cells(sample, "")) for sample in samples]
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        stream.write(text.getvalue().encode())


def _as_array(predictions: Any) -> Any:
    import numpy as np
    import torch

    if isinstance(predictions, torch.Tensor):
        return (predictions.float() if predictions.dtype == torch.bfloat16 else predictions).numpy()
    if isinstance(predictions, list) and all(isinstance(each, str | int | float) for each in predictions):
        return np.array(predictions)
    raise TypeError(f"they are a {type(predictions).__name__}, not one tensor")


def _samples(predictions: Any) -> list[Any]:
    from trainrig._evaluation.rows import samples_in

    return samples_in(predictions, _plain)


def _loadable(predictions: Any) -> Any:
    """Without our own kinds of tuple and list, so that `torch.load` reads the file as it is."""
    if isinstance(predictions, dict):
        return {key: _loadable(each) for key, each in predictions.items()}
    if isinstance(predictions, tuple):
        return tuple(map(_loadable, predictions))
    return list(map(_loadable, predictions)) if isinstance(predictions, list) else predictions


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike | datetime.date | datetime.time):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a {type(value).__name__} is neither a number nor text")


def _cells(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _cells(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _cells(item, f"{name or 'prediction'}_{index}")
    else:
        yield csv_text(name or "prediction"), csv_text(value) if isinstance(value, str) else value
