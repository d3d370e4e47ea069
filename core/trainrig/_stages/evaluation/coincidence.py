"""Finds outputs whose length may only happen to be the batch's. A batch of another size then tells."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trainrig._stages.evaluation.rows import RESULT, as_builtin


class Doubt(NamedTuple):
    reason: str
    is_faint: bool = False
    """Any output of a data set's only batch looks like this."""
    is_about_reading: bool = False
    """The output could be read in two ways. Otherwise it could fail to be one for each sample."""


def doubts_about(outputs: Sequence[Any], sizes: Sequence[int]) -> list[Doubt]:
    """A batch of one proves nothing, since `squeeze()` changes its shape."""
    telling = set(sizes) - {1}
    if len(telling) != 1:
        return []
    (size,) = telling
    return _doubts([each for each, own in zip(outputs, sizes, strict=True) if own == size], size, RESULT)


def other_rows(size: int) -> list[int]:
    """Rows of a batch that make one of another size, and not of one."""
    return [0, 1, 0] if size == 2 else [0, 1]


def part_of(batch: Any, rows: list[int]) -> Any:
    """Some samples of a batch that torch's `default_collate` has made."""
    if isinstance(batch, torch.Tensor):
        return batch[rows]
    if isinstance(batch, Mapping):
        return {key: part_of(each, rows) for key, each in batch.items()}
    if not isinstance(batch, list | tuple) or not batch:
        return batch
    if isinstance(batch[0], str | bytes):
        return [batch[row] for row in rows]
    fields = [part_of(each, rows) for each in batch]
    return type(batch)(*fields) if hasattr(batch, "_fields") else fields


def _doubts(outputs: list[Any], size: int, where: str) -> list[Doubt]:
    outputs = [as_builtin(each) for each in outputs if each is not None]
    if not outputs:
        return []
    first = outputs[0]
    if all(isinstance(each, Mapping) for each in outputs):
        fields = {f"{where}[{key!r}]": [each.get(key) for each in outputs] for key in first}
    elif all(isinstance(each, torch.Tensor) for each in outputs):
        if all(size in each.shape[1:] for each in outputs):
            return [Doubt(f"{where} has the shape {tuple(first.shape)}, in which the batch could be another dimension")]
        return _if_constant(outputs, where) if first.dim() and not first.is_sparse else []
    elif not all(isinstance(each, list | tuple) and len(each) == len(first) for each in outputs):
        return []
    elif len(first) == size:  # Its items are the samples.
        return _if_constant(outputs, where) if all(isinstance(item, str | int | float) for item in first) else []
    else:
        fields = {f"{where}[{index}]": list(values) for index, values in enumerate(zip(*outputs, strict=True))}
    return [doubt for name, values in fields.items() for doubt in _doubts(values, size, name)]


def _if_constant(outputs: list[Any], where: str) -> list[Doubt]:
    """One whose entries are all alike, such as the labels of one class, gives the same rows either way."""
    first, is_only_batch = outputs[0], len(outputs) == 1
    if is_only_batch and where == RESULT:
        return []
    if not all(_same(first, each) for each in outputs[1:]) or all(_same(first[0], entry) for entry in first[1:]):
        return []
    return [Doubt(f"{where} is the same in every batch, so it could be a constant", is_faint=is_only_batch)]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) or isinstance(other, torch.Tensor):
        return type(one) is type(other) and torch.equal(one, other)
    return bool(one == other)
