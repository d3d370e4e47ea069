"""Keeps a split that is drawn without a seed the same on every rank and after a resume, or notices that it is not."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import eq
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler

from trainrig._base.errors import ConfigError
from trainrig._data.held import glimpse, held_by
from trainrig._data.order import length_of
from trainrig._ranks.world import World
from trainrig._state.digest import digest
from trainrig._state.generators import parts_of

_MOST_ROWS_COMPARED = 5_000


def selections_in(*holders: object) -> list[Any]:
    """The objects whose `indices` pick a split's samples."""
    return [part for part in parts_of(*holders) if isinstance(part, Subset | SubsetRandomSampler)]


class Split:
    """Which samples a loader had when the run first saw it."""

    def __init__(self, dataset: Any, sampler: Any) -> None:
        self._dataset = dataset
        self.selections = [each for each in selections_in(dataset, sampler) if indices_of(each) is not None]
        self._note_first()

    def has_selections_of(self, other: "Split") -> bool:
        return list(map(id, self.selections)) == list(map(id, other.selections))

    def align(self, world: World) -> bool:
        """Take rank 0's indices, and say whether any rank had others. All ranks must call it."""
        if len(set(world.gather(digest(self._first)))) == 1:
            return False
        self._put_back(world.broadcast(self._first))
        return True

    def state_dict(self) -> dict[str, Any]:
        """Whatever the user's code has changed since is for that code to restore, and is left out."""
        is_kept = list(map(eq, self._glimpses(), self._first_glimpses))
        return {
            "indices": [first if kept else None for first, kept in zip(self._first, is_kept, strict=True)],
            "columns": self._columns if self._has_first_columns() else [],
        }

    def _has_first_columns(self) -> bool:
        """The values themselves are quicker to compare than to summarise, but a NaN never equals itself."""
        values = list(map(glimpse, _columns(self._dataset)))
        return values == self._first_values or summaries(self._dataset) == self._columns

    def load_state_dict(self, saved: Mapping[str, Any]) -> bool:
        """False where the data set itself holds other samples, which cannot be put back."""
        if len(saved["indices"]) == len(self.selections):
            self._put_back(saved["indices"])
        # Another split changes every column, where a cache or a new feature changes one.
        return not all(differing_columns(saved["columns"], self._columns) or [False])

    def _put_back(self, saved: list[torch.Tensor | None]) -> None:
        for selection, first, indices in zip(self.selections, self._first, saved, strict=False):
            if indices is not None and first is not None and len(indices) == len(first) and not indices.equal(first):
                set_indices(selection, indices)
                self._note_first()

    def _note_first(self) -> None:
        self._first = [indices_of(each) for each in self.selections]
        self._first_glimpses, self._columns = self._glimpses(), summaries(self._dataset)
        self._first_values = list(map(glimpse, _columns(self._dataset)))

    def _glimpses(self) -> list[tuple[int, list[Any]]]:
        """Comparing all the indices would make each save's pause grow with the data set."""
        return [(len(each.indices), glimpse(each.indices)) for each in self.selections]


class Splits:
    """Those of a stage's loaders, each under a name."""

    def __init__(self, world: World, *, is_exact: bool) -> None:
        """Without `is_exact`, a resume goes on with whatever samples there are."""
        self._world, self._is_exact = world, is_exact
        self.holder: Any = None
        """The DataModule or LightningModule whose `setup` may have split the data."""
        self._made_in_setup: list[Any] | None = None
        self._epoch, self._is_unseeded = 0, False
        self._splits: dict[str, tuple[Split, int | None]] = {}
        """With the epoch for which the loader was made, or None where the split is older than its loader."""
        self._saved: dict[str, Mapping[str, Any]] = {}

    def before_request(self, epoch: int) -> None:
        """The user's hook is about to make the loaders for that epoch."""
        self._epoch = epoch
        if self._made_in_setup is None:
            attributes = vars(self.holder).values() if self.holder is not None else ()
            self._made_in_setup = selections_in(*(each for each in attributes if not isinstance(each, Trainer)))

    def see(self, name: str, dataset: Any, sampler: Any) -> Split:
        split = Split(dataset, sampler)
        is_older = all(any(each is one for one in self._made_in_setup or ()) for each in split.selections)
        epoch = None if split.selections and is_older else self._epoch
        if name in self._splits and epoch is None and self._splits[name][0].has_selections_of(split):
            return self._splits[name][0]
        self._splits[name] = split, epoch
        self._restore(name)
        if self._is_unseeded:  # Small parts may then be disjoint by chance, and would look like shards.
            self.align(split)
        return split

    def align(self, split: Split) -> None:
        """For a loader that the engine shards. All ranks must call it."""
        self._is_unseeded |= split.align(self._world)

    def state_dict(self) -> dict[str, Any]:
        own = {name: split.state_dict() | {"epoch": epoch} for name, (split, epoch) in self._splits.items()}
        return {"ranks": self._world.size, "is_shared": self._is_unseeded, "loaders": self._saved | own}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """With another number of ranks, a rank's own part of the data is rightly another."""
        if state and (state["ranks"] == self._world.size or state["is_shared"] or self._is_unseeded):
            self._saved = dict(state["loaders"])
            for name in self._splits:
                self._restore(name)

    def _restore(self, name: str) -> None:
        (split, epoch), saved = self._splits[name], self._saved.pop(name, None)
        if saved and saved["epoch"] == epoch and not split.load_state_dict(saved) and self._is_exact:
            raise ConfigError(
                f"data.resume: the data have changed: the {name.split()[0]} set holds other samples than before the "
                "run stopped. If it is split or made at random, give that a seed, or split with torch's Subset, whose "
                "indices are saved. To go on regardless, set data.resume: inexact."
            )


def has_own_samples(dataset: Any, world: World) -> bool:
    """Whether the ranks' data sets, though of one length, hold different samples. All ranks must ask."""
    columns = _columns(dataset)
    if len(set(world.gather(digest([comparable(glimpse(each)) for each in columns])))) == 1:
        return False
    # In few digits, since machines may round a computed feature differently.
    rows = [[_rounded(glimpse(row)) for row in each[:_MOST_ROWS_COMPARED]] for each in columns]
    # Only a column whose rows nearly all differ tells samples apart.
    telling = [ranks for ranks in zip(*world.gather(rows), strict=False) if len(set(ranks[0])) > 0.9 * len(ranks[0])]
    is_alike = [all(sum(map(eq, each, ranks[0])) > 0.9 * len(each) for each in ranks) for ranks in telling]
    if not telling or any(is_alike):
        return False
    if any(len(set(first) & set().union(*others)) <= len(first) / 2 for first, *others in telling):
        return True
    raise ConfigError(
        f"data: the ranks' {type(dataset).__name__} objects share most of their samples, but not all or not in one "
        "order, so some would be lost and others repeated. Give the split or the shuffle a seed. If each rank's are "
        "meant as its own, set trainer.use_distributed_sampler: false."
    )


def indices_of(selection: Any) -> torch.Tensor | None:
    """None for a range, which no draw has made, and for what is no list of numbers."""
    if isinstance(selection.indices, range):
        return None
    indices = selection.indices
    found = np.asarray(indices.tolist() if isinstance(indices, torch.Tensor) else indices)
    if found.ndim != 1 or found.dtype.kind not in "iu":
        return None
    return torch.from_numpy(found.astype(np.int32 if found.max(initial=0) < 2**31 else np.int64))


def set_indices(selection: Any, indices: torch.Tensor) -> None:
    if isinstance(selection.indices, torch.Tensor):
        selection.indices = indices.to(selection.indices, copy=True)
    else:
        is_array = isinstance(selection.indices, np.ndarray)
        selection.indices = np.array(indices.tolist()) if is_array else indices.tolist()


def row_marks(dataset: Any, most: int) -> set[int]:
    """Numbers by which the first samples are known again. No sample is loaded."""
    places: Any = range(min(length_of(dataset) or 0, most))
    while isinstance(dataset, Subset):
        indices = dataset.indices if isinstance(dataset.indices, range) else indices_of(dataset)
        if indices is None or not all(0 <= place < len(indices) for place in places):
            return set()
        places, dataset = [int(indices[place]) for place in places], dataset.dataset
    length = length_of(dataset) or 0
    if isinstance(dataset, ConcatDataset) or not all(0 <= place < length for place in places):
        return set()
    is_bare = type(dataset) in (np.ndarray, torch.Tensor, list)
    columns = [dataset] if is_bare else _columns(dataset)
    rows = (comparable([value for each in columns for value in glimpse(each[place])]) for place in places)
    marks = {zlib.crc32(repr(row).encode()) for row in rows}
    return marks if len(marks) > max(0.9 * len(places), 1) else set()  # Otherwise they do not tell samples apart.


def _bases(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _bases(inner)
    else:
        yield dataset


def _columns(dataset: Any) -> list[Any]:
    """The arrays and lists that have an item for each sample. No sample is loaded."""
    found: list[Any] = []
    for base in _bases(dataset):
        if (length := length_of(base) or 0) < 2:
            continue
        held_by(base, skips=partial(_is_column, length=length, found=found))
    return found


def _is_column(part: Any, length: int, found: list[Any]) -> bool:
    """Adds it to `found` if it is one. A class is passed over too, since its globals are no part of the data."""
    if isinstance(part, np.ndarray) and part.ndim == 2 and len(part) != length:
        part = part.T  # pandas keeps its columns as rows.
    is_array = type(part) in (np.ndarray, torch.Tensor) and not getattr(part, "is_nested", False)
    if (is_array and part.shape[:1] == (length,)) or (type(part) is list and len(part) == length):
        found.append(part)
        return True
    return isinstance(part, type)


def comparable(values: list[Any]) -> list[float]:
    """Texts count by their last path component, since the data may be moved."""
    texts = (str, os.PathLike)
    numbers = [zlib.crc32(os.fsencode(os.path.basename(v))) % 2**24 if isinstance(v, texts) else v for v in values]
    return [
        float(each)
        for each in numbers
        if isinstance(each, int | float | np.integer | np.floating) and math.isfinite(each)
    ]


def _rounded(values: list[Any]) -> int:
    texts = [str(each) if each.is_integer() else f"{each:.4g}" for each in comparable(values)]
    return zlib.crc32(" ".join(texts).encode())


def summaries(dataset: Any) -> list[tuple[int, float, float]]:
    """For each column that varies."""
    glimpsed = [(len(each), comparable(glimpse(each))) for each in _columns(dataset)]
    return [_summary(length, values) for length, values in glimpsed if len(set(values)) > 1]


def is_list_of_numbers(value: Any) -> bool:
    if type(value) in (np.ndarray, torch.Tensor):
        return bool(value.ndim == 1)
    return type(value) in (list, tuple, range) and bool(value) and isinstance(value[0], int | float | np.number)


def summary_of(column: Any) -> tuple[int, float, float]:
    return _summary(len(column), comparable(glimpse([column[0], column[-1]] if type(column) is range else column)))


def _summary(length: int, values: list[float]) -> tuple[int, float, float]:
    """The length, a weighted sum of the values, and the scale of that sum's rounding."""
    terms = np.array(values) * np.cos(np.arange(len(values)))
    return length, float(terms.sum()), float(np.abs(terms).sum())


def differing_columns(before: Sequence[Sequence[float]], now: Sequence[Sequence[float]]) -> list[bool]:
    """For each column of two summaries, whether it has other values. Empty if they are not the same columns."""
    if [each[0] for each in before] != [each[0] for each in now]:
        return []
    return [abs(old[1] - new[1]) > 1e-4 * old[2] for old, new in zip(before, now, strict=True)]
