"""Finds the samples that a loader's sampler keeps to, so that a new order leaves the held-out ones alone."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from torch.nn import Module
from torch.utils import data

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._data.held import held_by
from trainrig._data.order import length_of
from trainrig._data.splits import is_list_of_numbers
from trainrig._state import walk
from trainrig._state.randomness import seeded
from trainrig._state.walk import Kind, kind_of, own_dict

_FEWEST_DRAWS = 1_000
"""Fewer may keep to a part by chance."""
_MOST_PASSES, _MOST_DRAWS = 200, 1_000_000
"""How long a sampler is watched for a draw from a list that it seems to leave alone."""
_FEWEST_MISSES = 10
"""Zeros are a mask's only if chance would have drawn their samples this often. Scores and labels have zeros too."""
_MOST_FOLDS = 16
"""A container with more lists has one for each class or group, and with fewer it may have one for each split."""


def picked_by_sampler(loader: data.DataLoader[Any]) -> list[Any] | None:
    """The indices, or None if it may give any."""
    grouping, total = loader.batch_sampler, length_of(loader.dataset) or 0
    sampler: Any = loader.sampler if grouping is None else getattr(grouping, "sampler", grouping)
    if isinstance(sampler, data.WeightedRandomSampler):
        is_whole = sampler.weights.all() and len(sampler.weights) >= total
        return None if is_whole else sampler.weights.nonzero().flatten().tolist()
    if type(sampler) in (data.RandomSampler, data.SequentialSampler):
        return list(range(count)) if (count := len(sampler.data_source)) < total else None
    picked = _plain(sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler)
    if isinstance(picked, list | tuple | range):
        return list(chain.from_iterable(map(_plain, picked)) if sampler is grouping else picked)
    if type(sampler).__module__.startswith("torch.") or hasattr(sampler, "rank") or not total:
        return None
    if part := _part_of(sampler, total):
        notice(f"The new order keeps to the {len(part)} samples that {type(sampler).__name__} draws from.")
    return part


def _part_of(sampler: Any, total: int) -> list[int] | None:
    """What it gives in each pass, or else the smallest list that it holds with all that it gives."""
    first = _pass_of(sampler, 0, total)
    if not first or len(drawn := set(first)) >= total:
        return None
    (held, masks), is_fixed = _lists_held_by(sampler, total), len(first) < total
    draws = len(first)
    with suppress(LookupError):  # Its schedule may have no more passes than the run has epochs.
        for number in range(1, max(2, min(_MOST_PASSES, _MOST_DRAWS // len(first)))):
            draws += len(again := _pass_of(sampler, number, total))
            is_fixed &= set(again) == drawn
            drawn.update(again)
            is_settled = is_fixed or not (any(map(drawn.isdisjoint, held)) or any(map(drawn.issubset, masks)))
            if len(drawn) >= total or (is_settled and number * len(first) >= _FEWEST_DRAWS):
                break
    if is_fixed:
        return sorted(drawn)
    lists = (
        each for each in (*_lists_in(held, drawn), *masks) if each >= drawn and min(each) >= 0 and max(each) < total
    )
    left_out = total - len(part := min(lists, key=len, default=range(total)))
    if any(part is each for each in masks) and draws * left_out < _FEWEST_MISSES * total:
        raise ConfigError(
            f"data.shuffle and sampler replace {type(sampler).__name__}, which holds an array with a 0 for {left_out} "
            f"of the {total} samples. That is too few to tell whether it leaves them out. Remove the setting, or give "
            "the loader no sampler and a Subset of the samples to train on."
        )
    return sorted(part) if left_out else None


def _pass_of(sampler: Any, number: int, total: int) -> list[int]:
    """Empty unless it gives indices, or batches of them. One without a length may never end."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(min(number, 1))  # Its schedule may end with the run's epochs.
    with seeded(number):
        items = list(map(_plain, islice(sampler, length_of(sampler) or total)))
    indices = [_plain(each) for item in items for each in (item if type(item) is list else [item])]
    return indices if all(type(each) is int for each in indices) else []


def _lists_in(held: list[list[int]], drawn: set[int]) -> Iterator[set[int]]:
    """Each list's numbers, and then those of all that are drawn from together. Labels repeat themselves."""
    found = [each for each in held if not drawn.isdisjoint(each)]
    yield from map(set, found)
    yield {number for each in found if len(set(each)) == len(each) for number in each}
    yield {number for each in found for number in each}


def _lists_held_by(sampler: Any, total: int) -> tuple[list[list[int]], list[set[int]]]:
    """Lists of indices, and the samples that a mask or weights leave in. Data and models are not searched."""
    found: dict[int, list[int]] = {}
    masks: dict[int, set[int]] = {}
    namespaces: set[int] = set()

    def is_leaf(part: Any) -> bool:
        is_list, kind = is_list_of_numbers(part), kind_of(type(part))
        is_whole = is_list or type(part) in (set, frozenset) or (walk.length_of(part) or 0) > _MOST_FOLDS
        if is_whole and id(part) not in found and id(part) not in namespaces and (numbers := _numbers_in(part)):
            found[id(part)] = numbers
        if is_list and len(part) == total and max(found.get(id(part), [0])) <= 1:  # Indices and classes have a 0 too.
            masks[id(part)] = {at for at, each in enumerate(_plain(part)) if each}
        if kind is Kind.OBJECT and (attributes := own_dict(part)):
            namespaces.add(id(attributes))
        return id(part) in found or (part is not sampler and isinstance(part, data.Dataset | Module))

    ranges = [each for each in held_by(sampler, skips=is_leaf) if type(each) is range and each]
    lists = [*found.values(), *(list(each) for each in ranges if not each[total:])]
    return lists, [each for each in masks.values() if len(each) < total]


def _numbers_in(value: Any, depth: int = 2) -> list[int]:
    """Those of a list of whole numbers, or of one for each class or group."""
    if is_list_of_numbers(value := list(value) if type(value) in (set, frozenset) else value):
        numbers = list(map(_plain, _plain(value))) if len(value) and type(_plain(value[0])) is int else []
        return numbers if all(type(each) is int for each in numbers) else []
    parts = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    return [number for each in parts for number in _numbers_in(each, depth - 1)] if depth else []


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
