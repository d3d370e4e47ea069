"""Tells whether a resumed fit has the data that it had, from a few values and without loading a sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from trainrig._data.order import length_of
from trainrig._data.recorded.recorder import State
from trainrig._data.splits import comparable, differing_columns, is_list_of_numbers, summaries, summary_of
from trainrig._state.walk import own_dict


def settings_of(loader: Any) -> State:
    if not isinstance(loader, DataLoader) or "num_workers" not in vars(loader):
        return {"the loader": type(loader).__name__}
    return {
        "the loader": "DataLoader",
        "batch_size": loader.batch_size and int(loader.batch_size),
        "num_workers": int(loader.num_workers),
        "persistent_workers": bool(loader.persistent_workers),
        "the number of Subsets": len(_without_subsets(loader.dataset)[0]),
    }


def _without_subsets(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    """The Subsets of any subclass, from the outermost in, and the data set behind them."""
    subsets = []
    while isinstance(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def changed_settings(before: Sequence[State], now: Sequence[State]) -> list[str]:
    if len(before) != len(now):
        return [f"there were {len(before)} loaders, and are {len(now)}"]
    pairs = zip(before, now, strict=True)
    return [f"{key} was {x}, and is {new[key]}" for old, new in pairs for key, x in old.items() if new.get(key, x) != x]


class Contents:
    """Sums over the arrays and lists that have an item for each sample, as they were when the loader was requested."""

    def __init__(self, loader: Any, earlier: "Contents | None") -> None:
        """`earlier` is of the loader that this one replaces."""
        dataset = vars(loader).get("dataset") if hasattr(loader, "__dict__") else loader
        is_indexed = hasattr(type(dataset), "__getitem__") and not isinstance(dataset, IterableDataset)
        self.name = type(dataset).__name__
        self.length = length_of(dataset) if is_indexed else None
        self._sums = summaries(dataset) if is_indexed else []
        self._has_only_samples = type(_without_subsets(dataset)[1]) is TensorDataset
        self._is_steady: bool = earlier is None or (earlier._is_steady and earlier._sums == self._sums)
        """Data that training changes between requests need not be built the same again."""

    def state_dict(self) -> State:
        return {"sums": self._sums if self._is_steady else []}

    def differ_from(self, saved: State) -> bool:
        """Another split changes every column, where a cache or a name in a temporary folder changes one."""
        self._is_steady = bool(saved["sums"])
        differing = differing_columns(saved["sums"], self._sums)
        return bool(differing) and (any if self._has_only_samples else all)(differing)


class Selections:
    """The lists of numbers by which a loader's Subsets and samplers pick its samples, such as indices or weights."""

    def __init__(self, loader: Any, earlier: "Selections | None", wrapped_samplers: Callable[[Any], list[Any]]) -> None:
        """`earlier` is of the loader that this one replaces."""
        own = own_dict(loader)
        samplers = [own.get("batch_sampler"), own.get("sampler"), own_dict(own.get("batch_sampler")).get("sampler")]
        self._pickers = [*samplers, *(inner for each in samplers for inner in wrapped_samplers(each))]
        subsets, self._dataset = _without_subsets(own.get("dataset"))
        self._pickers += subsets
        self._as_built: dict[str, Any] = self._unchanged(earlier._as_built) if earlier else self._summaries()
        """What training changes is saved with the other attributes, and need not be built the same again."""

    def state_dict(self) -> State:
        return self._unchanged(self._as_built)

    def differing_from(self, saved: State) -> list[str]:
        """The names of the attributes."""
        self._as_built = {key: each for key, each in self._as_built.items() if key in saved}
        return list(dict.fromkeys(key.partition(" ")[2] for key in _differing(saved, self._as_built)))

    def _unchanged(self, before: State) -> dict[str, Any]:
        return {key: each for key, each in self._summaries().items() if before.get(key) == each}

    def _summaries(self) -> dict[str, tuple[int, float, float]]:
        return {
            f"{place} {type(picker).__name__}{name and '.'}{name}": summary_of(value)
            for place, picker in enumerate(self._pickers)
            for name, value in {"": picker, **own_dict(picker)}.items()
            if value is not self._dataset and is_list_of_numbers(value)
        }


class HeldSelections:
    """Those that the model or the DataModule holds before any loader is requested, as a split that `setup` makes.

    A reloaded loader may rightly pick other samples in each epoch, but these must be built the same on a resume.
    """

    def __init__(self, holders: Sequence[object]) -> None:
        self._holders = holders
        self._as_built = self._summaries()

    def state_dict(self, of_loader: State) -> State:
        """Those that the loader picks by, unless training has changed them."""
        now = self._summaries()
        return {key: each for key, each in self._as_built.items() if now.get(key) == each in of_loader.values()}

    def differing_from(self, saved: State) -> list[str]:
        self._as_built = {key: each for key, each in self._as_built.items() if key in saved}
        return _differing(saved, self._as_built)

    def _summaries(self) -> dict[str, tuple[int, float, float]]:
        attributes = {f"{type(each).__name__}.{key}": x for each in self._holders for key, x in own_dict(each).items()}
        lists = {key: x.indices if isinstance(x, Subset | SubsetRandomSampler) else x for key, x in attributes.items()}
        return {key: summary_of(each) for key, each in lists.items() if is_list_of_numbers(each) and len(each)}


def _differing(saved: State, now: State) -> list[str]:
    return [key for key, each in now.items() if differing_columns([saved[key]], [each]) != [False]]


def numbers_in(glimpsed: list[Any]) -> torch.Tensor:
    return torch.tensor(comparable(glimpsed), dtype=torch.float64)


def are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Another processor may round an augmentation differently."""
    if one.shape != other.shape:
        return False
    are_whole = (one == one.round()) & (other == other.round())
    return bool(torch.where(are_whole, one == other, torch.isclose(one, other, rtol=1e-4, atol=1e-6)).all())
