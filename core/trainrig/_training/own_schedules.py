"""A LightningModule's own schedulers, whose saved state would silently undo a change of the stage's length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrig._errors import ConfigError, listed
from trainrig._signatures import signature
from trainrig._terminal import notice
from trainrig._training.schedules import replaying, scheduled_settings

_FOLLOW_THE_RATE = ("_last_lr", "base_lrs")


class _Moment(NamedTuple):
    """The state of one optimizer's schedulers, and what they have set in its groups."""

    states: list[dict[str, Any]]
    groups: list[dict[str, Any]]


class _NoReplay(Exception):
    """Says why schedulers cannot be stepped from their start again."""


class OwnSchedules:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fresh: list[tuple[list[Any], _Moment]] = []

    def note_fresh(self) -> None:
        """As `configure_optimizers` has just built them, for the length that the stage has now."""
        for optimizer in self._trainer.optimizers:
            schedulers = [each for each in self._of(optimizer) if not isinstance(each, ReduceLROnPlateau)]
            if schedulers:
                self._fresh.append((schedulers, _moment(schedulers)))

    def stretch(self) -> None:
        """Call it after their saved state is loaded. Those that do not depend on the length stay as they are."""
        for schedulers, fresh in self._fresh:
            in_use = self._of(schedulers[0].optimizer)
            if not all(each in in_use for each in schedulers):  # A callback has put its own in their place.
                continue
            saved, names = _moment(schedulers), " and ".join(type(each).__name__ for each in schedulers)
            try:
                _replay(schedulers, fresh, saved)
            except _NoReplay as obstacle:
                _restore(schedulers, saved)
                _take_new_lengths(schedulers, fresh, saved, obstacle)
                continue
            if not _depends_on_length(saved, _moment(schedulers)):
                _restore(schedulers, saved)  # With whatever callbacks have done to the rate.
            else:
                has_plateau = any(isinstance(each, ReduceLROnPlateau) for each in in_use)
                but = " What ReduceLROnPlateau has taken off the rate is not kept." if has_plateau else ""
                notice(f"{names} is stretched: it goes on as if the stage had always had its new length.{but}")

    def _of(self, optimizer: Any) -> list[Any]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return [each for each in schedulers if each.optimizer is optimizer]


def _replay(schedulers: list[Any], fresh: _Moment, saved: _Moment) -> None:
    """Step the fresh schedulers as often as the saved ones were stepped."""
    turns: list[tuple[float, int]] = []
    for index, (first, last) in enumerate(
        zip(map(steps_taken, fresh.states), map(steps_taken, saved.states), strict=True)
    ):
        if first is None or last is None:
            raise _NoReplay("it does not count its steps in last_epoch")
        turns += [(turn / (last - first), index) for turn in range(1, last - first + 1)]
    groups, known = schedulers[0].optimizer.param_groups, len(fresh.groups)
    added = groups[known:]  # A callback has added these since the schedulers were built.
    del groups[known:]
    try:
        _restore(schedulers, fresh)
        with replaying():
            for _, index in sorted(turns):
                schedulers[index].step()
    except (ValueError, TypeError) as error:  # It has passed its new end, or its `step` takes arguments.
        raise _NoReplay(f"it cannot be played again: {error}") from error
    finally:
        groups.extend(added)
    if added:
        for scheduler, state in zip(schedulers, saved.states, strict=True):
            scheduler.load_state_dict(_with_added_groups(scheduler.state_dict(), state, known))
        # They keep their ratio to the first group. Where that has decayed to 0, their first rates tell it.
        key = "lr" if saved.groups[0]["lr"] else "initial_lr"
        for group in added:
            if key not in group or not saved.groups[0].get(key):
                raise _NoReplay("a parameter group that was added later has lost its rate")
            group["lr"] = groups[0]["lr"] * group[key] / saved.groups[0][key]


def _with_added_groups(state: Any, saved: Any, known: int) -> Any:
    """Each list with an item for each of the `known` groups gets the items that the saved one has beyond those."""
    if isinstance(state, dict) and isinstance(saved, dict):
        return {key: _with_added_groups(item, saved.get(key), known) for key, item in state.items()}
    if isinstance(state, list) and isinstance(saved, list) and len(state) <= len(saved):
        own = [_with_added_groups(item, other, known) for item, other in zip(state, saved, strict=False)]
        return own + (saved[known:] if len(state) == known else [])
    return state


def _take_new_lengths(schedulers: list[Any], fresh: _Moment, saved: _Moment, obstacle: _NoReplay) -> None:
    """For schedulers that cannot be played again. A new one's counters are at most 1, so larger numbers are lengths."""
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
        scheduler.load_state_dict(_copied(old | lengths))
        notice(f"{name} is stretched from its next step on: {found}.")


def _is_length(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_length, value))
    return isinstance(value, int | float) and value > 1 and float(value).is_integer()


def steps_taken(state: Mapping[str, Any]) -> int | None:
    if "last_epoch" not in state and state.get("_schedulers"):  # A ChainedScheduler.
        return steps_taken(state["_schedulers"][0])
    count = state.get("last_epoch")
    return count if isinstance(count, int) else None


def _depends_on_length(saved: _Moment, replayed: _Moment) -> bool:
    if _settings(saved.states) != _settings(replayed.states):
        return True
    # A function's length is in no state, and shows only in the rate.
    return any(map(has_function, saved.states)) and _settings(saved.groups) != _settings(replayed.groups)


def has_function(state: Mapping[str, Any]) -> bool:
    return "lr_lambdas" in state or any(map(has_function, state.get("_schedulers", ())))


def _settings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _settings(item) for key, item in value.items() if key not in _FOLLOW_THE_RATE}
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, int | float | str) else None


def _moment(schedulers: list[Any]) -> _Moment:
    groups = scheduled_settings(schedulers[0].optimizer.param_groups)
    return _Moment(_copied([each.state_dict() for each in schedulers]), _copied(groups))


def _restore(schedulers: list[Any], moment: _Moment) -> None:
    for scheduler, state in zip(schedulers, _copied(moment.states), strict=True):
        scheduler.load_state_dict(state)
    for group, settings in zip(schedulers[0].optimizer.param_groups, _copied(moment.groups), strict=True):
        group.update(settings)


def _copied(value: Any) -> Any:
    """Not a deep copy, since a scheduler of the user's may refer to the model."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value
