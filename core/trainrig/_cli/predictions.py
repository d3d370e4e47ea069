"""Writes predictions in the format that a file's name asks for."""

import csv
import dataclasses
import datetime
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from trainrig._components.csv_text import csv_text
from trainrig._config.tree import KeyPath, dotted
from trainrig._errors import ConfigError
from trainrig._runs.atomic import replacing
from trainrig._terminal import notice, say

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
    if suffix != ".csv":
        samples = _with_nulls(samples)
    if suffix == ".json":
        stream.write(json.dumps(samples, ensure_ascii=False).encode())
    elif suffix == ".jsonl":
        stream.writelines(json.dumps(each, ensure_ascii=False).encode() + b"\n" for each in samples)
    else:
        cells = [dict(_cells(sample, ())) for sample in samples]
        columns = _column_names(list(dict.fromkeys(place for row in cells for place in row)))
        rows = [{columns[place]: value for place, value in row.items()} for row in cells]
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, list(columns.values()))
        writer.writeheader()
        writer.writerows(rows)
        stream.write(text.getvalue().encode())


def _as_array(predictions: Any) -> Any:
    import numpy as np
    import torch

    if isinstance(predictions, torch.Tensor):
        predictions = predictions.to_dense()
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
        return (value.to_dense() if hasattr(value, "to_dense") else value).tolist()
    if isinstance(value, os.PathLike | datetime.date | datetime.time):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a {type(value).__name__} is neither a number nor text")


def _with_nulls(samples: list[Any]) -> list[Any]:
    """JSON has no NaN and no infinity."""
    replaced = 0

    def finite(value: Any) -> Any:
        nonlocal replaced
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list):
            return [finite(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            replaced += 1
            return None
        return value

    samples = [finite(each) for each in samples]
    if replaced:
        notice(f"{replaced} of the predictions' numbers are NaN or infinite, and are written as null. .csv keeps them.")
    return samples


def _cells(value: Any, place: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """A place has text for a mapping's key, and a number for a list's index."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _cells(item, (*place, str(key)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _cells(item, (*(place or ["prediction"]), index))
    else:
        yield place or ("prediction",), csv_text(value) if isinstance(value, str) else value


def _column_names(places: list[KeyPath]) -> dict[KeyPath, str]:
    """`p_0`, or `p[0]` for all of `p` where another output would get one of its names."""
    names = {place: "_".join(map(str, place)) for place in places}
    uses = Counter(names.values())
    colliding = {place[0] for place, name in names.items() if uses[name] > 1}
    names = {place: csv_text(dotted(place) if place[0] in colliding else name) for place, name in names.items()}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise ValueError(f"two outputs would share the column {repeated[0]!r}, so rename one")
    return names
