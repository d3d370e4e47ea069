"""Turns what `predict_step` gave for each batch into one prediction for each sample.

The result keeps the structure of a batch's output. Mappings and dataclasses become dicts, and sequences of
fields become tuples. What lies inside those is a tensor or a list, with one entry for each sample.
"""

import dataclasses
import datetime
import decimal
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

RESULT = "its result"
"""What messages call the whole of an output."""
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class NotPerSample(Exception):
    """The outputs do not hold one entry for each sample."""


class Ambiguous(Exception):
    """A sequence is as long as each batch, and so is each of its items. A batch of another size would tell."""


class PerLoader(list[Any]):
    """The predictions for each of several loaders."""


class NamedFields(tuple[Any, ...]):
    """A named tuple's fields. Unlike the user's class, it can always be sent between processes."""

    names: Sequence[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(name)
        return self[self.names.index(name)]


def joined(outputs: Sequence[Any], sizes: Sequence[int], where: str = RESULT) -> Any:
    outputs = [as_builtin(each) for each in outputs]
    first = outputs[0]
    if all(isinstance(each, Mapping) for each in outputs):
        if any(each.keys() != first.keys() for each in outputs):
            raise NotPerSample(f"{where} has other keys in some batches than in others")
        fields = {f"{where}[{key!r}]": [each[key] for each in outputs] for key in first}
        return dict(zip(first, _joined_fields(fields, sizes, where), strict=True))
    if all(isinstance(each, torch.Tensor) for each in outputs):
        return _joined_tensors(outputs, sizes, where)
    if all(isinstance(each, list | tuple) for each in outputs):
        return _joined_sequences(outputs, sizes, where)
    if set(sizes) == {1}:
        return outputs
    kinds = " or ".join(dict.fromkeys(type(each).__name__ for each in outputs))
    raise NotPerSample(f"{where} is one {kinds} for a batch of {max(sizes)} samples")


def taken(predictions: Any, rows: Sequence[int]) -> Any:
    """The given rows of what `joined` returned."""
    if isinstance(predictions, dict):
        return {key: taken(each, rows) for key, each in predictions.items()}
    if isinstance(predictions, tuple):
        return _like(predictions, [taken(each, rows) for each in predictions])
    if not isinstance(predictions, torch.Tensor):
        return [predictions[row] for row in rows]
    if isinstance(rows, range) and not predictions.is_sparse:
        return predictions[rows.start : rows.stop]
    return predictions.index_select(0, torch.tensor(rows)) if predictions.is_sparse else predictions[list(rows)]


def samples_in(predictions: Any, rows_of: Callable[[Any], list[Any]] = list) -> list[Any]:
    """What `joined` returned, a sample at a time. `rows_of` splits one tensor or list."""
    if isinstance(predictions, Mapping):
        return [dict(zip(predictions, row, strict=True)) for row in samples_in(tuple(predictions.values()), rows_of)]
    if isinstance(predictions, tuple):
        return [list(row) for row in zip(*(samples_in(each, rows_of) for each in predictions), strict=True)]
    return rows_of(predictions)


def plain(value: Any) -> Any:
    """As JSON could hold it."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":  # `tolist` would count nanoseconds.
        return as_builtin(value)
    if hasattr(value, "tolist"):
        return (value.to_dense() if hasattr(value, "to_dense") else value).tolist()
    if isinstance(value, os.PathLike | datetime.date | datetime.time | uuid.UUID | decimal.Decimal):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a {type(value).__name__} is neither a number nor text")


def rows_in(value: Any) -> int | None:
    """The length of the first array in a batch or an output, for a loader that does not tell its batches' sizes."""
    value = as_builtin(value)
    if isinstance(value, torch.Tensor):
        return len(value) if value.dim() else None
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next((found for part in parts if (found := rows_in(part)) is not None), None)


def _like(model: Any, fields: list[Any]) -> tuple[Any, ...]:
    names = model.names if isinstance(model, NamedFields) else getattr(model, "_fields", None)
    if names is None:
        return tuple(fields)
    named = NamedFields(fields)
    named.names = names
    return named


def as_builtin(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout in _COMPRESSED:
        return value.to_sparse_coo()  # The only sparse layout that torch can join.
    if isinstance(value, torch.Tensor | Mapping | list | tuple | str | bytes):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A pandas or Polars table.
        return {name: list(value[name]) for name in value.columns}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuf":
            return torch.as_tensor(np.array(value))  # A copy, since torch refuses negative strides.
        return (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    return list(value) if isinstance(value, Sequence) or hasattr(value, "to_list") else value


def _joined_fields(fields: Mapping[str, list[Any]], sizes: Sequence[int], where: str) -> list[Any]:
    """A field with one value for the whole batch, such as a loss or None, is repeated for each sample."""
    shared = {name for name, values in fields.items() if set(sizes) != {1} and all(map(_is_single, values))}
    if len(shared) == len(fields):
        raise NotPerSample(f"{where} has only values for the whole batch")
    return [
        [value for value, size in zip(values, sizes, strict=True) for _ in range(size)]
        if name in shared
        else _joined_optional(values, sizes, name)
        for name, values in fields.items()
    ]


def _joined_optional(values: list[Any], sizes: Sequence[int], where: str) -> Any:
    """A field may be None in some batches, and have a value for each sample in others."""
    present = [(value, size) for value, size in zip(values, sizes, strict=True) if value is not None]
    if len(present) in (0, len(values)):
        return joined(values, sizes, where)
    rows = iter(samples_in(joined([value for value, _ in present], [size for _, size in present], where)))
    return [
        None if value is None else next(rows) for value, size in zip(values, sizes, strict=True) for _ in range(size)
    ]


def _is_single(value: Any) -> bool:
    value = as_builtin(value)
    return value.dim() == 0 if isinstance(value, torch.Tensor) else not isinstance(value, Mapping | list | tuple)


def _joined_tensors(tensors: list[torch.Tensor], sizes: Sequence[int], where: str) -> Any:
    dimensions = max(each.dim() for each in tensors)
    # `squeeze()` takes the batch's own dimension from a batch of one.
    are_all_single = set(sizes) == {1}
    lost = [
        size == 1 and (each.dim() < dimensions or (are_all_single and each.shape[:1] != (1,)))
        for each, size in zip(tensors, sizes, strict=True)
    ]
    tensors = [each.unsqueeze(0) if is_lost else each for each, is_lost in zip(tensors, lost, strict=True)]
    for each, size in zip(tensors, sizes, strict=True):
        if each.shape[:1] != (size,):
            raise NotPerSample(f"{where} has the shape {tuple(each.shape)} for a batch of {size} samples")
    return concatenated(tensors)


def concatenated(batches: Sequence[Any]) -> Any:
    """Each is a tensor or a list, with an entry for each sample."""
    if all(isinstance(each, torch.Tensor) and each.shape[1:] == batches[0].shape[1:] for each in batches):
        return torch.cat(list(batches))
    return [row for each in batches for row in each]


def _joined_sequences(outputs: list[Any], sizes: Sequence[int], where: str) -> Any:
    """Its items are either the samples, as with names or ragged outputs, or fields that each hold all samples."""
    are_samples = all(len(each) == size for each, size in zip(outputs, sizes, strict=True))
    if are_samples and set(sizes) == {1} and isinstance(outputs[0], list):
        return [each[0] for each in outputs]
    try:
        if len(set(map(len, outputs))) > 1:
            raise NotPerSample(f"{where} has {len(outputs[0])} items for {sizes[0]} samples, and not in every batch")
        fields = {f"{where}[{index}]": list(values) for index, values in enumerate(zip(*outputs, strict=True))}
        as_fields = _like(outputs[0], _joined_fields(fields, sizes, where))
    except NotPerSample:
        if are_samples:
            return [item for each in outputs for item in each]
        if set(sizes) == {1}:
            return outputs
        raise
    if are_samples and set(sizes) != {1} and not isinstance(as_fields, NamedFields):
        raise Ambiguous(where)
    return as_fields
