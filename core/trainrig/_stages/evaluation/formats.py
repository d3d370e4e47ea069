"""The formats in which predictions are written a row at a time."""

import csv
import io
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, BinaryIO, Protocol

import numpy as np
import torch

from trainrig._base.csv_text import csv_text
from trainrig._base.errors import dotted
from trainrig._base.terminal import notice
from trainrig._config.tree import KeyPath
from trainrig._stages.evaluation.collected import Collected
from trainrig._stages.evaluation.rows import plain, samples_in, taken

_MIXED = "some are text and some are numbers"


class Format(Protocol):
    """It raises TypeError or ValueError for predictions that it cannot hold."""

    def opening(self) -> bytes: ...

    def rows(self, part: Any, loader: int) -> Iterable[bytes]: ...

    def close(self, stream: BinaryIO) -> None: ...


class _Npy:
    def __init__(self, loaders: Sequence[Collected]) -> None:
        if len(loaders) != 1:
            raise TypeError("they are those of several loaders, not one tensor")
        (loader,) = loaders
        kinds = {(each.dtype, each.shape[1:]) for each in map(_as_array, loader.parts())} or {(np.dtype(float), ())}
        (row_shape, *other_shapes) = {shape for _, shape in kinds}
        if other_shapes:
            raise TypeError("their rows differ in shape")
        self._dtype = np.result_type(*(dtype for dtype, _ in kinds))
        if self._dtype.hasobject:  # Its bytes are addresses in this process.
            raise TypeError("they have integers of more than 64 bits")
        if len({dtype.kind == "U" for dtype, _ in kinds}) > 1:
            raise TypeError(_MIXED)
        self._shape = (loader.rows, *row_shape)

    def opening(self) -> bytes:
        header = io.BytesIO()
        descriptor = np.lib.format.dtype_to_descr(self._dtype)
        np.lib.format.write_array_header_1_0(
            header, {"descr": descriptor, "fortran_order": False, "shape": self._shape}
        )
        return header.getvalue()

    def rows(self, part: Any, loader: int) -> Iterable[bytes]:
        values = _as_array(part).astype(self._dtype, copy=False)
        data, size = values.tobytes(), values[:1].nbytes
        return (data[row * size : (row + 1) * size] for row in range(len(values)))

    def close(self, stream: BinaryIO) -> None:
        """Nothing follows the rows."""


class _JsonLines:
    _AFTER_ROW = b"\n"

    def __init__(self, loaders: Sequence[Collected]) -> None:
        self._names_loader = _needs_loader(loaders)
        self._encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
        self._not_finite = 0

    def opening(self) -> bytes:
        return b""

    def rows(self, part: Any, loader: int) -> Iterable[bytes]:
        for sample in _samples(part, loader if self._names_loader else None):
            try:
                text = self._encode(sample)
            except ValueError:  # JSON has no NaN and no infinity.
                text = self._encode(self._with_nulls(sample))
            yield text.encode() + self._AFTER_ROW

    def close(self, stream: BinaryIO) -> None:
        if count := self._not_finite:
            notice(
                f"{count} of the predictions' numbers are NaN or infinite, and are written as null. .csv keeps them."
            )

    def _with_nulls(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_nulls(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_nulls(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            self._not_finite += 1
            return None
        return value


class _Json(_JsonLines):
    _AFTER_ROW = b", "

    def opening(self) -> bytes:
        return b"["

    def close(self, stream: BinaryIO) -> None:
        if stream.tell() > len(self.opening()):
            stream.seek(-len(self._AFTER_ROW), os.SEEK_CUR)
        stream.write(b"]")
        stream.truncate()
        super().close(stream)


class _Csv:
    def __init__(self, loaders: Sequence[Collected]) -> None:
        self._names_loader = _needs_loader(loaders)
        self._places: dict[KeyPath, None] = {}
        for number, loader in enumerate(loaders):
            for part in loader.parts():
                telling = taken(part, range(1)) if _even_fields(part) else part
                self._places |= {place: None for row in self._cells(telling, number) for place in row}
        self._line = csv.writer(_Returning()).writerow
        self._marked = 0

    def opening(self) -> bytes:
        return self._bytes(map(self._safe, column_names(list(self._places)).values()))

    def rows(self, part: Any, loader: int) -> Iterable[bytes]:
        fields = _even_fields(part)
        if fields and list(next(self._cells(taken(part, range(1)), loader))) == list(self._places):
            lead = [loader] if self._names_loader else []
            return (self._bytes(chain(lead, *row)) for row in zip(*map(self._rows_of, fields), strict=True))
        return (self._bytes(map(self._safe, map(row.get, self._places))) for row in self._cells(part, loader))

    def close(self, stream: BinaryIO) -> None:
        if count := self._marked:
            notice(
                f"{count} of the cells have text that a spreadsheet could run as a formula, and are written with a ' "
                "before it. .jsonl and .parquet change no text."
            )

    def _rows_of(self, field: torch.Tensor | list[Any]) -> list[list[Any]]:
        if isinstance(field, list):
            return [[self._safe(each)] for each in field]
        return field.reshape(len(field), field[0].numel()).tolist()

    def _safe(self, cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        text = csv_text(cell)
        self._marked += text != cell
        return text

    def _cells(self, part: Any, loader: int) -> Iterator[dict[KeyPath, Any]]:
        return (dict(_cells(each, ())) for each in _samples(part, loader if self._names_loader else None))

    def _bytes(self, cells: Iterable[Any]) -> bytes:
        line: str = self._line(cells)
        return line.encode()


class _Returning:
    """A file for `csv.writer`, whose `writerow` then returns the line."""

    def write(self, text: str) -> str:
        return text


FORMATS: dict[str, Callable[[Sequence[Collected]], Format]] = {
    ".npy": _Npy,
    ".csv": _Csv,
    ".json": _Json,
    ".jsonl": _JsonLines,
}


def _as_array(predictions: Any) -> np.ndarray[Any, Any]:
    if isinstance(predictions, torch.Tensor):
        predictions = predictions.detach().to_dense()
        return np.asarray(predictions.float() if predictions.dtype == torch.bfloat16 else predictions)
    if isinstance(predictions, list) and all(isinstance(each, str | int | float) for each in predictions):
        if len({isinstance(each, str) for each in predictions}) > 1:  # NumPy would turn the numbers into text.
            raise TypeError(_MIXED)
        return np.array(predictions)
    if isinstance(predictions, list) and all(isinstance(each, list | torch.Tensor) for each in predictions):
        rows = list(map(_as_array, predictions))
        if len({each.shape for each in rows}) > 1:
            raise TypeError("their rows differ in shape")
        return np.stack(rows)
    raise TypeError(f"they are a {type(predictions).__name__}, not one tensor")


def _even_fields(part: Any) -> list[torch.Tensor | list[Any]]:
    """All of a part's fields, if each is a dense tensor or a list of single values. Its rows have the same columns."""
    if isinstance(part, torch.Tensor):
        return [] if part.is_sparse else [part]
    if isinstance(part, list):
        return [part] if set(map(type, part)) <= {str, int, float} else []
    fields = [_even_fields(each) for each in (part.values() if isinstance(part, dict) else part)]
    return list(chain.from_iterable(fields)) if all(fields) else []


def _needs_loader(loaders: Sequence[Collected]) -> bool:
    """Named columns have that one among them already."""
    return len(loaders) > 1 and not loaders[0].columns.are_named


def _samples(part: Any, loader: int | None) -> list[Any]:
    samples = samples_in(part, plain)
    return samples if loader is None else [{"loader": loader, "prediction": each} for each in samples]


def _cells(value: Any, place: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """A place has text for a mapping's key, and a number for a list's index."""
    if isinstance(value, Mapping):
        for key, item in by_name(value).items():
            yield from _cells(item, (*place, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _cells(item, (*(place or ["prediction"]), index))
    else:
        yield place or ("prediction",), value


def by_name(fields: Mapping[Any, Any]) -> dict[str, Any]:
    named = {str(key): each for key, each in fields.items()}
    if len(named) < len(fields):
        raise ValueError(f"two of the keys {list(fields)} would share a column, so rename one")
    return named


def column_names(places: list[KeyPath]) -> dict[KeyPath, str]:
    """`p_0`, or `p[0]` for all of `p` where another output would get one of its names."""
    names = {place: "_".join(map(str, place)) for place in places}
    uses = Counter(names.values())
    colliding = {place[0] for place, name in names.items() if uses[name] > 1}
    names = {place: dotted(place) if place[0] in colliding else name for place, name in names.items()}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise ValueError(f"two outputs would share the column {repeated[0]!r}, so rename one")
    return names
