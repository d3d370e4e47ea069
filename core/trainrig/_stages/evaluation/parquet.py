"""Writes predictions as Parquet. Its schema is fixed at the start, so they are read twice."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from trainrig._config.tree import KeyPath
from trainrig._stages.evaluation.collected import Collected
from trainrig._stages.evaluation.formats import by_name, column_names
from trainrig._stages.evaluation.rows import as_builtin, plain

_ROW_GROUP_BYTES = 2**23
_ROWS_AT_ONCE = 256


def write_parquet(loaders: Sequence[Collected], stream: BinaryIO, folder: Path) -> None:
    """Raises TypeError or ValueError for predictions that it cannot hold."""
    try:
        types: dict[KeyPath, Any] = {}
        for part in chain.from_iterable(loader.parts() for loader in loaders):
            for place, column in _columns(part, ()):
                types[place] = _common_type(types.get(place, column.type), column.type)
        schema = pa.schema(zip(column_names(list(types)).values(), types.values(), strict=True))
        with pq.ParquetWriter(stream, schema) as writer:
            for loader in loaders:
                tables = (_table(part, list(types), schema) for part in loader.parts())
                for group in _row_groups(tables if loader.order is None else _in_order(tables, loader, schema, folder)):
                    writer.write_table(group)
                    pa.default_memory_pool().release_unused()
    except (OverflowError, pa.ArrowNotImplementedError) as error:
        raise ValueError(error) from error


def _columns(value: Any, place: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Each field is a column of its own. A sample's vector or list stays whole, in one cell."""
    if isinstance(value, list) and value and all(isinstance(each, Mapping) for each in value):
        value = {key: [each.get(key) for each in value] for key in dict.fromkeys(chain.from_iterable(value))}
    elif isinstance(value, list) and value and all(map(_is_record, value)):
        value = tuple(map(list, zip_longest(*value)))
    if isinstance(value, dict):
        for key, each in by_name(value).items():
            yield from _columns(each, (*place, key))
    elif isinstance(value, tuple):
        for index, each in enumerate(value):
            yield from _columns(each, (*place, index))
    elif isinstance(value, torch.Tensor):
        yield place, _nested(_numbers(value))
    else:
        cells = list(map(_cell, value))
        yield place, pa.array(cells, _wider_type(cells))


def _is_record(row: Any) -> bool:
    """Such as the id ("shop", 7). A list in Parquet has items of one type."""
    return isinstance(row, list | tuple) and len({isinstance(each, str) for each in row if each is not None}) > 1


def _wider_type(cells: list[Any]) -> Any:
    """None where the type that pyarrow infers holds them."""
    if any(getattr(each, "nanosecond", 0) for each in cells):  # pandas' Timestamps, which it cuts to microseconds.
        return pa.timestamp("ns", pa.array(cells).type.tz)
    return pa.uint64() if any(isinstance(each, int) and each >= 2**63 for each in cells) else None


def _numbers(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """pyarrow has no bfloat16, and few readers have float16."""
    tensor = tensor.detach().to_dense()
    return np.asarray(tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor)


def _nested(array: np.ndarray[Any, Any]) -> Any:
    if array.ndim == 1:
        return pa.array(array)
    rows, length, *inner = array.shape
    return pa.ListArray.from_arrays(np.arange(rows + 1) * length, _nested(array.reshape(rows * length, *inner)))


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes | int | float) or hasattr(value, "isoformat"):
        return value
    value = as_builtin(value)
    if isinstance(value, torch.Tensor) and value.dim() < 2:
        return _numbers(value)[()]
    if isinstance(value, Mapping):
        return {str(key): _cell(each) for key, each in value.items()}
    return list(map(_cell, value)) if isinstance(value, list | tuple | torch.Tensor) else plain(value)


def _common_type(one: Any, other: Any) -> Any:
    if {one, other} == {pa.int64(), pa.uint64()}:  # Python's integers, of which some need the 64th bit.
        return pa.uint64()
    schemas = [pa.schema([("a column", each)]) for each in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _table(part: Any, places: list[KeyPath], schema: Any) -> Any:
    columns = dict(_columns(part, ()))
    absent = pa.nulls(max(map(len, columns.values())))
    return pa.table([columns.get(place, absent) for place in places], schema.names).cast(schema)


def _in_order(tables: Iterable[Any], loader: Collected, schema: Any, folder: Path) -> Iterator[Any]:
    rows = loader.in_order((pickle.dumps(row) for table in tables for row in table.to_pylist()), folder)
    while some := list(map(pickle.loads, islice(rows, _ROWS_AT_ONCE))):
        yield pa.Table.from_pylist(some, schema)


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)
