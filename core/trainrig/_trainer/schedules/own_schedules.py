"""A LightningModule's own schedulers, whose saved state would silently undo a change of the stage's length."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrig._base.errors import ConfigError, listed
from trainrig._base.signatures import signature
from trainrig._base.terminal import notice
from trainrig._lightning.boundaries import Loops
from trainrig._trainer.schedules.plateau_cuts import record_cuts
from trainrig._trainer.schedules.replay import (
    CannotReplay,
    Replayed,
    Snapshot,
    has_function,
    replay,
    steps_taken,
    without_added_groups,
)

_FOLLOW_THE_RATE = ("_last_lr", "base_lrs")
OF_MODULE = "self"
"""How `built_numbers` begins the name of a module's attribute that a scheduler's function reads."""
_LONGEST_SETTING = 256
"""A longer list is a table of the rate at each step, which would swell run.json."""


class OwnSchedules:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._built: list[Any] = []
        self._fresh: list[tuple[list[Any], Snapshot]] = []
        """For each optimizer, its schedulers other than plateaus, and how they were built."""
        self._numbers: list[dict[str, float]] = []

    def note_fresh(self) -> None:
        """Call it once `configure_optimizers` has built them, for the length that the stage has now."""
        self._built, self._fresh = [config.scheduler for config in self._trainer.lr_scheduler_configs], []
        self._numbers = [_numbers_in(function) for each in self._built for function in _functions_of(each)]
        for optimizer in self._trainer.optimizers:
            if schedulers := [each for each in self._of(optimizer) if not isinstance(each, ReduceLROnPlateau)]:
                self._fresh.append((schedulers, Snapshot.of(schedulers)))

    def record_plateau_cuts(self) -> None:
        for config in self._trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau):
                record_cuts(config.scheduler, partial(self._clock, config.interval), self._counts)

    def numbers(self) -> list[dict[str, float]]:
        """Those that the schedulers' functions were built with. A LambdaLR's length is among them, and in no state."""
        return self._numbers

    def keep_numbers(self, saved: list[dict[str, float]]) -> None:
        """For the same steps on other processes, where a length that was computed from `world_size` would be off."""
        functions = [function for each in self._built for function in _functions_of(each)]
        if [each.keys() for each in saved] != [each.keys() for each in self._numbers]:
            return
        for function, now, before in zip(functions, self._numbers, saved, strict=True):
            for name in (name for name in before if before[name] != now[name]):
                _set_number(function, name, before[name])
        self._numbers = saved

    def stretch(self) -> None:
        """Call it after their saved state is loaded. Those that do not depend on the length stay as they are."""
        for schedulers, fresh in self._fresh:
            in_use = self._of(schedulers[0].optimizer)
            if not all(each in in_use for each in schedulers):  # A callback has put its own in their place.
                continue
            saved, with_plateaus = Snapshot.of(schedulers), Snapshot.of(in_use)
            try:
                caveat = self._replay(schedulers, fresh, saved)
            except CannotReplay as obstacle:
                with_plateaus.restore(in_use)
                _take_new_lengths(schedulers, fresh, saved, obstacle)
                continue
            if _depends_on_length(saved, Snapshot.of(schedulers)):
                names = " and ".join(type(each).__name__ for each in schedulers)
                message = f"{names} is stretched: it goes on as if the stage had always had its new length. {caveat}"
                notice(message.strip())
            else:
                with_plateaus.restore(in_use)  # The saved rate also has what callbacks have done to it.

    def _replay(self, schedulers: list[Any], fresh: Snapshot, saved: Snapshot) -> str:
        if None in map(steps_taken, fresh.states + saved.states):
            raise CannotReplay("it does not count its steps in last_epoch")
        optimizer, known = schedulers[0].optimizer, len(fresh.groups)
        if saved.groups[0]["lr"]:  # BaseFinetuning has put its groups back already. They lack torch's `initial_lr`.
            known = sum("initial_lr" in group for group in fresh.groups) or known
        in_use = [each for each in self._of(optimizer) if each in self._built]
        pairs = zip(in_use, Snapshot.of(in_use).states, strict=True)
        replayed = [Replayed(each, state, self._built.index(each)) for each, state in pairs]
        with without_added_groups(optimizer, known) as added:
            Snapshot(fresh.states, fresh.groups[:known]).restore(schedulers)
            caveat = replay(replayed, saved.groups[:known], clock={})  # Each has its own count.
        if added:
            for scheduler, state in zip(schedulers, saved.states, strict=True):
                scheduler.load_state_dict(_with_added_groups(scheduler.state_dict(), state, known))
        # An added group keeps its ratio to the first group. If that has decayed to 0, the initial rates give the ratio.
        key = "lr" if saved.groups[0]["lr"] else "initial_lr"
        for group in added:
            if key not in group or not saved.groups[0].get(key):
                raise CannotReplay("a parameter group that was added later has lost its rate")
            group["lr"] = optimizer.param_groups[0]["lr"] * group[key] / saved.groups[0][key]
        return caveat

    def _of(self, optimizer: Any) -> list[Any]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return [each for each in schedulers if each.optimizer is optimizer]

    def _counts(self) -> list[int | None]:
        return [steps_taken(each.state_dict()) for each in self._built]

    def _clock(self, interval: str) -> dict[str, int]:
        """Lightning steps a plateau after the other schedulers, but before it counts the plateau's step or epoch."""
        trainer = self._trainer
        ends_epoch = interval == "epoch" or trainer.is_last_batch
        return {"step": Loops(trainer).steps + (interval == "step"), "epoch": trainer.current_epoch + ends_epoch}


def _with_added_groups(state: Any, saved: Any, known: int) -> Any:
    """Extend the replayed state's lists by group, such as `base_lrs`, with the saved items of the added groups."""
    if isinstance(state, dict) and isinstance(saved, dict):
        return {key: _with_added_groups(item, saved.get(key), known) for key, item in state.items()}
    if isinstance(state, list) and isinstance(saved, list) and len(state) <= len(saved):
        own = [_with_added_groups(item, other, known) for item, other in zip(state, saved, strict=False)]
        return own + (saved[known:] if len(state) == known else [])
    return state


def _functions_of(scheduler: Any) -> list[Any]:
    inner = [function for each in getattr(scheduler, "_schedulers", ()) for function in _functions_of(each)]
    return [*getattr(scheduler, "lr_lambdas", ()), *inner]


def _cells_of(function: Any) -> dict[str, CellType]:
    if not isinstance(function, FunctionType):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _numbers_in(function: Any) -> dict[str, float]:
    values = dict(function.keywords) if isinstance(function, partial) else {}
    for name, cell in _cells_of(function).items():
        with suppress(ValueError):  # The variable was never assigned.
            values[name] = cell.cell_contents
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def _set_number(function: Any, name: str, value: float) -> None:
    if isinstance(function, partial):
        function.keywords[name] = value
    else:
        _cells_of(function)[name].cell_contents = value


def built_numbers(trainer: Trainer, others: Mapping[str, float] | None = None) -> dict[str, float]:
    """The numbers of newly built optimizers and schedulers, by a name for each. `others` are put in their place."""
    found: dict[str, float] = {}

    def visited(name: str, value: Any) -> Any:
        if type(value) is dict:
            return {key: item if key == "params" else visited(f"{name}.{key}", item) for key, item in value.items()}
        if type(value) in (list, tuple) and len(value) <= _LONGEST_SETTING:
            return type(value)(visited(f"{name}.{index}", item) for index, item in enumerate(value))
        if type(value) in (int, float) and math.isfinite(value):
            found[name] = value
            return type(value)((others or {}).get(name, value))
        return value

    for index, optimizer in enumerate(trainer.optimizers):
        for number, group in enumerate(optimizer.param_groups):
            settings = visited(f"{type(optimizer).__name__}[{index}].{number}", group)
            group.update(settings if others else {})
    for index, scheduler in enumerate(config.scheduler for config in trainer.lr_scheduler_configs):
        state = visited(name := f"{type(scheduler).__name__}[{index}]", scheduler.state_dict())
        if others:
            scheduler.load_state_dict(state)
        for number, function in enumerate(_functions_of(scheduler)):
            numbers = visited(f"{name}.{number}", _numbers_in(function))
            for key, value in numbers.items() if others else ():
                _set_number(function, key, value)
            code = getattr(getattr(function, "func", function), "__code__", None)
            for place in (vars(trainer.lightning_module), trainer.lightning_module.hparams):
                for key in (key for key in (code.co_names if code else ()) if type(place.get(key)) in (int, float)):
                    if (value := visited(f"{OF_MODULE}.{key}", place[key])) != place[key] and others:
                        place[key] = value
    return found


def _take_new_lengths(schedulers: list[Any], fresh: Snapshot, saved: Snapshot, obstacle: CannotReplay) -> None:
    """Give the new length to schedulers that cannot be played again, or stop the resume.

    A newly built scheduler's counters are at most 1, so we take any larger whole number in its state for a length.
    """
    for scheduler, new, old in zip(schedulers, fresh.states, saved.states, strict=True):
        lengths = {key: value for key, value in new.items() if _is_length(value) and value != old.get(key, value)}
        if not lengths:
            continue
        name, found = type(scheduler).__name__, listed(f"{key}: {old[key]} -> {new[key]}" for key in lengths)
        parameters = signature(scheduler.step).parameters.values()
        if not any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters):
            raise ConfigError(
                f"{name} would go on with the stage's old length ({found}), because {obstacle}. Keep the length, and "
                "add a stage to train on; or have the scheduler count its steps in last_epoch, as torch's do."
            )
        # Its `step` is told where training stands, as timm's is, so the length is all that it needs.
        scheduler.load_state_dict(old | lengths)
        notice(f"{name} is stretched from its next step on: {found}.")


def _is_length(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_length, value))
    return isinstance(value, int | float) and value > 1 and float(value).is_integer()


def _depends_on_length(saved: Snapshot, replayed: Snapshot) -> bool:
    if _settings(saved.states) != _settings(replayed.states):
        return True
    # A function's length is in no state, and shows only in the rate.
    return any(map(has_function, saved.states)) and _settings(saved.groups) != _settings(replayed.groups)


def _settings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _settings(item) for key, item in value.items() if key not in _FOLLOW_THE_RATE}
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, int | float | str) else None
