"""Tells which customers will leave. The tables are made up."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from trainrig import ConfigError

ID, FEATURES, TARGET = "customer", ["months", "fee", "calls"], "left"


def net() -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(len(FEATURES)), nn.Linear(len(FEATURES), 16), nn.ReLU(), nn.Linear(16, 1))


def customers(file: str) -> list[dict]:
    table = read(file)
    if missing := [name for name in (ID, *FEATURES) if name not in table]:
        raise ConfigError(f"{file} has no column {missing[0]!r}. Its first line, split at commas, has: {list(table)}")
    columns = {ID: table[ID], "x": numbers(table, FEATURES, file)}
    if TARGET in table:
        columns["target"] = numbers(table, [TARGET], file)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def read(file: str) -> pd.DataFrame:
    """All as text. pandas would otherwise take the id 007 for a number, and the id NA for a missing one."""
    try:
        table = pd.read_csv(file, dtype=str, keep_default_na=False)
    except ValueError as error:
        raise ConfigError(f"{file} is no UTF-8 table with commas: {error}") from error
    if not isinstance(table.index, pd.RangeIndex):
        raise ConfigError(f"{file} has more fields in its rows than names in its first line: {list(table)}")
    return table


def numbers(table: pd.DataFrame, names: list[str], file: str) -> torch.Tensor:
    values = table[names].apply(pd.to_numeric, errors="coerce").to_numpy(np.float32)
    for row, column in np.argwhere(~np.isfinite(values)):
        name = names[column]
        raise ConfigError(f"{file}, row {row + 1}: {name} is {table[name][row]!r}. Write a number such as 1234.5.")
    return torch.tensor(values)
