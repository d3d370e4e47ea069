"""The generators that a fit's code draws from through a global, a class or a closure, where no watch looks."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, Sampler

from trainrig._data.held import has_no_generator_to_keep, held_by, named_by, own_generators_among
from trainrig._state.generators import plain_state, set_plain_state, type_of_generator
from trainrig._state.watch import Watch

_CODE = (type, FunctionType, MethodType, partial)


class HiddenGenerators:
    def __init__(self, trainer: Trainer, watch: Watch, recorded: Callable[[], Collection[int]]) -> None:
        """`recorded` gives the ids of those that are the data's to restore."""
        self._trainer, self._watch, self._recorded = trainer, watch, recorded
        self._found: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}
        """Saved states whose generators have not been found yet, as those of a later stage's optimizer."""

    def find(self) -> None:
        """Each is known by the name that leads to it, which holds in another stage and after an edit too."""
        watch, trainer = self._watch, self._trainer
        holders = watch.holders()
        watched = [node.value for each in holders if not each.is_data for node in watch.baseline(each).nodes.values()]
        things = [*watched, vars(trainer).get("datamodule"), *trainer.optimizers]
        code = {id(x): x for x in (each if issubclass(type(each), _CODE) else type(each) for each in things)}
        in_sight = set(map(id, own_generators_among(watched))) | {id(each.value) for each in holders}

        def skips(part: object) -> bool:
            is_data = issubclass(type(part), Dataset | DataLoader | Sampler)
            return is_data or id(part) in in_sight or has_no_generator_to_keep(part)

        def generators_in(value: object) -> list[Any]:
            return own_generators_among(held_by(value, skips=lambda x: issubclass(type(x), _CODE) or skips(x)))

        parts, by_name = held_by(*code.values(), skips=skips), dict[str, list[Any]]()
        reached = own_generators_among(parts)
        named = {(name, id(value)): value for part in (parts if reached else ()) for name, value in named_by(part)}
        for (name, _), value in named.items():
            by_name.setdefault(name, []).extend(generators_in(value))
        with_name = {id(each) for found in by_name.values() for each in found}
        by_name[""] = [each for each in reached if id(each) not in with_name]
        self._found = {
            f"{name} {at} {type_of_generator(each)}": each
            for name, found in by_name.items()
            for at, each in enumerate(found)
        }
        self.load_state_dict(self._unclaimed)

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {name: plain_state(each) for name, each in self._kept().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state:
            return
        self._unclaimed = {name: each for name, each in state.items() if name not in self._found}
        for name, generator in self._kept().items():
            if name in state:
                set_plain_state(generator, state[name])

    def _kept(self) -> dict[str, Any]:
        recorded = self._recorded() if self._found else ()
        return {name: each for name, each in self._found.items() if id(each) not in recorded}
