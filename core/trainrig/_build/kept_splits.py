"""Tells `DrawnSplits` where a stage's data come from, and makes them a second time where it asks."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainrig._base.terminal import notice
from trainrig._build.construct import build
from trainrig._config.plan.plan import StagePlan
from trainrig._config.record import live_keys, recorded
from trainrig._config.tree import Node
from trainrig._data.drawn_splits import DrawnSplits, Parts
from trainrig._state.digest import digest
from trainrig._state.randomness import seeded


def settings_of(node: Node | None, seed: int) -> str:
    """A slot's digest. An evaluation may load the code from the run's copy of it, so its folder does not count."""
    written = recorded(node) if node else None
    written = dict(written) if isinstance(written, dict) else {"name": written}
    if isinstance(written.get("name"), str):
        written["name"] = os.path.basename(written["name"])
    return digest([seed, written])


class KeptSplits:
    def __init__(
        self,
        draws: DrawnSplits,
        stage: StagePlan,
        model_settings: str,
        roots: Sequence[Path],
        seed: int,
        new_holder: Callable[[], Any],
    ) -> None:
        """`new_holder` builds the DataModule again, or else the model, whose `settings_of` is given."""
        self.draws, self._stage, self._roots, self._seed, self._new_holder = draws, stage, roots, seed, new_holder
        module = stage.tree.get("data", "module")
        self._holders_settings = settings_of(module, seed) if stage.data_module else model_settings
        self._holder: Any = None

    def built(self, split: str, found: Any) -> None:
        """A live object is the user's own, and another may go by the same name."""
        if (node := self._stage.tree.get("data", split)) and not live_keys(node):
            self.draws.keep(self._splits_settings(split), {"data": found})

    def set_up(self, holder: Any) -> None:
        if self._holder is None:
            self._holder = holder
            self.draws.keep(self._holders_settings, vars(holder), partial(self._set_up_again, holder))

    def resume(self, holder: Any) -> None:
        self.draws.resume(self._holders_settings, vars(holder), partial(self._set_up_again, holder))

    def see(self, split: str, loaders: Sequence[Any]) -> None:
        names = self._stage.validation_sets if split == "val" else [split] if split in self._stage.splits else []
        for index, loader in enumerate(loaders):
            if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
                continue
            if split == "train":  # Its rows are filed under the settings of whatever is held out from it.
                held_out = [self._splits_settings(name) for name in self._stage.splits if name != "train"]
                self.draws.note_trained(held_out if names else [self._holders_settings], loader.dataset)
            elif split != "predict" and self._stage.keys.data.resume != "inexact":
                name = names[min(index, len(names) - 1)] if names else None
                settings = self._splits_settings(name) if name else self._holders_settings
                again = partial(self._built_again, name) if name else partial(self._set_up_again, self._holder)
                self.draws.check_held_out(settings, split, index, loader.dataset, again)

    def _splits_settings(self, split: str) -> str:
        return settings_of(self._stage.tree.get("data", split), self._seed)

    def _built_again(self, split: str, job: str) -> Parts:
        with seeded(self._seed):
            return {"data": build(self._stage.splits[split], self._roots)}

    def _set_up_again(self, holder: Any, job: str) -> Parts:
        trainer = holder.trainer
        try:
            spare = self._new_holder()
            if spare is holder:  # A live one.
                spare = copy.deepcopy(spare, {id(trainer): trainer})
            spare.trainer = trainer
            with seeded(self._seed):
                spare.setup(job)
        except Exception as error:  # The program itself has not failed.
            notice(f"It cannot be told whether the split has a seed, as a second setup failed: {error!r}")
            return {}
        return dict(vars(spare))
