"""Hands a split that is drawn without a seed on to later stages, branches and evaluations.

`splits.py` does that for the loaders that a resume finds. Here it is done for the attributes that loaders are made of.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from trainrig._base.errors import ConfigError
from trainrig._data.order import length_of
from trainrig._data.splits import indices_of, row_marks, selections_in, set_indices
from trainrig._ranks.world import World

Parts = Mapping[str, Any]
"""A DataModule's or LightningModule's attributes, or the one object that a split of the config builds."""
Rebuild = Callable[[str], Parts]
"""Makes the parts anew, on an object that nothing else uses. It takes the argument for `setup`."""

_ROWS_KEPT, _ROWS_SEARCHED = 256, 2_000


class DrawnSplits:
    """The indices that each data setting has given in this run, and a sample of the rows that were trained on."""

    def __init__(self, saved: Mapping[str, Any], world: World, stage: int, job: str, *, is_resumed: bool) -> None:
        """`job` is the argument for `setup`. A resume gets its indices from `Splits`, with its place in the data."""
        self._world, self._stage, self._job, self._is_resumed = world, stage, job, is_resumed
        self._drawn: dict[str, Any] = dict(saved.get("drawn", {}))
        self._trained_before: Mapping[str, Any] = saved.get("trained", {})
        self._trained = dict(self._trained_before)
        self._checked: set[tuple[str, int]] = set()
        self._restored: list[Any] = []
        self._may_be_redrawn = False
        """Indices have changed, and the parts could not be made again to see whether that was by chance."""

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "trained": self._trained}

    def keep(self, settings: str, parts: Parts, rebuild: Rebuild | None = None) -> None:
        """Put back what these settings gave. With `rebuild`, for code that may differ on purpose, all ranks call it."""
        if self._resumes(settings):
            return
        saved = self._drawn.get(settings, {"stage": None, "picks": {}})
        picks = self._put_back(saved["picks"], parts, rebuild, is_same_stage=saved["stage"] == self._stage)
        self._drawn[settings] = {"stage": self._stage, "picks": picks}

    def resume(self, settings: str, parts: Parts, rebuild: Rebuild) -> None:
        """For a fit that will make further loaders of these parts, before their saved state is loaded."""
        if self._resumes(settings):
            self._put_back(self._drawn[settings]["picks"], parts, rebuild, is_same_stage=False)

    def _resumes(self, settings: str) -> bool:
        return self._is_resumed and self._drawn.get(settings, {}).get("stage") == self._stage

    def _put_back(
        self, before: Mapping[str, Any], parts: Parts, rebuild: Rebuild | None, *, is_same_stage: bool
    ) -> dict[str, Any]:
        """Gives the parts the indices of `before`, where they differ by chance. Returns those that they then have."""
        selections = _selections(parts)
        now = _picks(selections)
        names = _differing(before, now)
        # Data that have grown are rightly split anew, and half of a split would not fit the other half.
        if any((len(before[name][0]), before[name][1]) != (len(now[name][0]), now[name][1]) for name in names):
            names = set()
        if rebuild and any(self._world.gather(bool(names))):
            # Two draws that differ show chance. Within a stage, so does a draw that the process makes only once.
            remade = [rebuild("fit") for _ in range(2)]
            self._may_be_redrawn |= bool(names) and not all(remade)
            first, second = (_picks(_selections(each)) for each in remade)
            once = first.keys() - _differing(first, now) if is_same_stage else set()
            names &= _differing(first, second) | once
        for name in names:
            set_indices(selections[name], before[name][0])
            self._restored.append(selections[name])
        return now | {name: before[name] for name in names}

    def note_trained(self, settings: Sequence[str], dataset: Any) -> None:
        if new := [each for each in settings if each not in self._trained]:
            self._trained |= dict.fromkeys(new, (sorted(row_marks(dataset, _ROWS_KEPT)), length_of(dataset)))

    def check_held_out(self, settings: str, split: str, index: int, dataset: Any, rebuild: Rebuild) -> None:
        """Stop if chance has put rows here that were trained on under these settings. All ranks must call it."""
        if self._is_resumed or (split, index) in self._checked:
            return
        self._checked.add((split, index))
        own = selections_in(dataset)
        is_restored = any(isinstance(one, _Attribute) or any(one is each for each in own) for one in self._restored)
        trained, length = self._trained_before.get(settings, ([], 0))
        rows = row_marks(dataset, _ROWS_SEARCHED) if trained and not is_restored else set()
        # Samples that are made up at random may meet by chance, but not a tenth of them.
        has_trained = len(rows.intersection(trained)) * length > 0.1 * len(rows) * len(trained)
        if not any(self._world.gather(has_trained)):
            return
        first, second = (_contents(rebuild(self._job)) for _ in range(2))
        is_by_chance = first != second and not (rows in first and rows in second)
        if any(self._world.gather(is_by_chance or self._may_be_redrawn)):
            raise ConfigError(
                f"data: the split is drawn anew each time, and the {split} set now holds samples that the run has "
                "trained on. Give the split a seed and train again, or make every part a torch Subset in "
                "setup('fit'), whose indices are saved. To go on regardless, set data.resume: inexact."
            )


class _Attribute:
    """Indices that an attribute holds bare, for a `*_dataloader` hook to pick by."""

    def __init__(self, parts: Any, name: str) -> None:
        self._parts, self._name = parts, name

    @property
    def indices(self) -> Any:
        return self._parts[self._name]

    @indices.setter
    def indices(self, value: Any) -> None:
        self._parts[self._name] = value


def _selections(parts: Parts) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, part in parts.items():
        if _may_be_indices(part):
            indices = indices_of(_Attribute(parts, name))
            if indices is not None and len(indices.unique()) == len(indices):  # Labels repeat themselves.
                found[name] = _Attribute(parts, name)
        elif name not in ("trainer", "_trainer"):
            found |= {f"{name} {place}": each for place, each in enumerate(selections_in(*_held_by(part)))}
    return found


def _held_by(part: Any) -> list[Any]:
    return [part.dataset, part.sampler, part.batch_sampler] if isinstance(part, DataLoader) else [part]


def _may_be_indices(part: Any) -> bool:
    """By its first items alone, since an array of tokens may be huge."""
    if type(part) is torch.Tensor and part.layout == torch.strided and not (part.is_meta or part.is_nested):
        first = part[:_ROWS_KEPT].tolist() if part.ndim == 1 else []
    elif type(part) is np.ndarray and part.ndim == 1:
        first = part[:_ROWS_KEPT].tolist()
    else:
        first = part[:_ROWS_KEPT] if type(part) is list else []
    return all(type(each) is int for each in first) and len(set(first)) == len(first) > 0


def _picks(selections: Mapping[str, Any]) -> dict[str, Any]:
    """Each one's indices, and the length of what it picks from."""
    picks = {name: (indices_of(each), length_of(getattr(each, "dataset", None))) for name, each in selections.items()}
    return {name: pick for name, pick in picks.items() if pick[0] is not None}


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    return {name for name in one.keys() & other.keys() if not one[name][0].equal(other[name][0])}


def _contents(parts: Parts) -> list[set[int]]:
    """Which samples the parts have, in any order."""
    datasets = [each.dataset if isinstance(each, DataLoader) else each for each in parts.values()]
    rows = [row_marks(each, _ROWS_SEARCHED) for each in datasets if isinstance(each, Dataset)]
    return rows + [set(indices.tolist()) for indices, _ in _picks(_selections(parts)).values()]
