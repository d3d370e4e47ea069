"""The parts of a loader whose state is observed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainrig._data.held import held_by, is_live_iterator, own_generators_among
from trainrig._state.baseline import Baseline
from trainrig._state.walk import is_stateful
from trainrig._state.watch import Holder


def sampler_key(split: str, index: int) -> str:
    return f"sampler {split} {index} "


def holders_of_loader(loader: DataLoader[Any], split: str, index: int, samplers: Sequence[object]) -> list[Holder]:
    found = [
        Holder(f"{sampler_key(split, index)}{place}", type(each).__name__, each, has_state_dict=is_stateful(each))
        for place, each in enumerate(samplers)
    ]
    parts = {"data": loader.dataset, "collate": loader.collate_fn}
    return found + [Holder(f"{name} {split} {index}", type(x).__name__, x, is_data=True) for name, x in parts.items()]


def parts_of_sampler(sampler: object) -> list[object]:
    return held_by(sampler, skips=is_another_holder)


def is_in_plain_sight(sampler: object) -> bool:
    """Whether all its state is in attributes that can be saved, and none in an iterator, a closure or a global."""
    if type(sampler).__module__.startswith("torch."):
        return True
    baseline, held = Baseline(sampler, is_another_holder, is_data=False), parts_of_sampler(sampler)
    seen = {id(node.value) for node in baseline.nodes.values()}
    is_hidden = any(map(is_live_iterator, held)) or any(id(each) not in seen for each in own_generators_among(held))
    return baseline.is_complete and not is_hidden


def is_another_holder(part: object) -> bool:
    return issubclass(type(part), Dataset | torch.nn.Module)
