"""Steps newly built schedulers to where saved ones stood, so that a new length or rate holds as if it always had."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrig._trainer.schedules.plateau_cuts import CUTS, cut_again, cuts_in

SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "max_momentum", "base_momentum")
"""What a scheduler may set in a parameter group."""

Action = Callable[[], object]


class CannotReplay(Exception):
    """Says why schedulers cannot be stepped from their start again."""


class Replayed(NamedTuple):
    """A newly built scheduler, and what the checkpoint has for it."""

    scheduler: Any
    saved: Mapping[str, Any]
    place: int | None
    """Its index among the schedulers that were saved. None, and `saved` is empty, if a branch has added it."""
    interval: str = "step"
    frequency: int = 1

    def turns(self, count: int | None, clock: Mapping[str, int]) -> int:
        """The steps that bring it to its own `count`, or without one, to that moment of the stage."""
        if count is None:
            return clock[self.interval] // self.frequency
        return count - (steps_taken(self.scheduler.state_dict()) or 0)


class Snapshot(NamedTuple):
    """The state of one optimizer's schedulers, and what they have set in its groups."""

    states: list[dict[str, Any]]
    groups: list[dict[str, Any]]

    @classmethod
    def of(cls, schedulers: Sequence[Any]) -> "Snapshot":
        groups = scheduled_settings(schedulers[0].optimizer.param_groups)
        return cls(_copied([each.state_dict() for each in schedulers]), _copied(groups))

    def restore(self, schedulers: Sequence[Any]) -> None:
        for scheduler, state in zip(schedulers, _copied(self.states), strict=True):
            scheduler.load_state_dict(state)
        for group, settings in zip(schedulers[0].optimizer.param_groups, _copied(self.groups), strict=True):
            group.update(settings)


def play(steps: Sequence[Action], counts: Sequence[int], events: Iterable[tuple[Sequence[int], Action]] = ()) -> None:
    """Call each of `steps` as often as `counts` says. An event's action runs once they have reached its own counts.

    The calls are interleaved evenly, as those of a scheduler by steps and of one by epochs are in training.
    """
    done = [0] * len(steps)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # No optimizer steps in a replay.
        for reached, action in [*events, (counts, lambda: None)]:
            due = [count - before for count, before in zip(reached, done, strict=True)]
            for _, index in sorted((turn / n, index) for index, n in enumerate(due) for turn in range(1, n + 1)):
                steps[index]()
                done[index] += 1
            action()


def replay(schedulers: Sequence[Replayed], saved_groups: Sequence[Mapping[str, Any]], clock: Mapping[str, int]) -> str:
    """Bring one optimizer's schedulers to where the saved ones stood. Plateaus cut the rate when they did before.

    `clock` has the stage's steps and epochs, by interval. Returns a sentence for the user if the result is not exact.
    """
    plateaus = [each for each in schedulers if isinstance(each.scheduler, ReduceLROnPlateau)]
    stepped = [each for each in schedulers if not isinstance(each.scheduler, ReduceLROnPlateau)]
    groups, events = schedulers[0].scheduler.optimizer.param_groups, []
    for plateau, saved, *_ in plateaus:
        cuts = cuts_in(saved)
        plateau.load_state_dict({**plateau.state_dict(), **saved, CUTS: None if cuts is None else []})
        for cut in cuts or ():
            counts = [None if each.place is None else cut["counts"][each.place] for each in stepped]
            turns = [each.turns(count, cut["clock"]) for each, count in zip(stepped, counts, strict=True)]
            events.append((turns, partial(cut_again, plateau, cut)))
    # With no schedule then or now, the saved rate is all that is needed, and the caller carries it over.
    is_scheduled = stepped or any("initial_lr" in group for group in saved_groups)
    unrecorded = [each.scheduler for each in plateaus if is_scheduled and cuts_in(each.saved) is None]
    try:
        factors = _estimated_cuts(stepped, saved_groups, clock) if unrecorded and stepped else []
        _play_to_end(stepped, clock, sorted(events, key=lambda event: event[0]))
    except (ValueError, TypeError) as error:  # One has passed its new end, or its `step` takes arguments.
        raise CannotReplay(f"it cannot be played again: {error}") from error
    for index, (group, factor) in enumerate(zip(groups, factors, strict=False)):
        group["lr"] = max(group["lr"] * factor, min(group["lr"], unrecorded[0].min_lrs[index]))
    for each in plateaus:
        vars(each.scheduler)["_last_lr"] = _copied([group["lr"] for group in groups])
    fate = "is estimated from the saved rate" if factors else "is not kept"
    return f"An earlier release did not record what ReduceLROnPlateau took off, so that {fate}." if unrecorded else ""


def _play_to_end(
    stepped: Sequence[Replayed], clock: Mapping[str, int], events: Iterable[tuple[Sequence[int], Action]] = ()
) -> None:
    turns = [each.turns(steps_taken(each.saved), clock) for each in stepped]
    play([each.scheduler.step for each in stepped], turns, events)


def _estimated_cuts(
    stepped: Sequence[Replayed], saved_groups: Sequence[Mapping[str, Any]], clock: Mapping[str, int]
) -> list[float]:
    """For each group, the saved rate over what the saved schedules give with no plateau. Empty if that is unknown."""
    schedulers = [each.scheduler for each in stepped]
    fresh = Snapshot.of(schedulers)
    are_torchs = all("_last_lr" in each.saved for each in stepped)
    old_and_new = [*saved_groups, *fresh.groups]
    if not are_torchs or len(saved_groups) != len(fresh.groups) or any("initial_lr" not in g for g in old_and_new):
        return []
    if any(has_function(each.saved) for each in stepped):  # The old function is gone, but its last result is saved.
        uncut = stepped[-1].saved["_last_lr"]
    else:
        states = [_rewound(each.saved, new) for each, new in zip(stepped, fresh.states, strict=True)]
        groups = [  # A branch may have another base rate than the saved schedules had.
            {**old, "lr": new["lr"] * old["initial_lr"] / (new["initial_lr"] or 1)}
            for new, old in zip(fresh.groups, scheduled_settings(saved_groups), strict=True)
        ]
        Snapshot(states, groups).restore(schedulers)
        _play_to_end(stepped, clock)
        uncut = [group["lr"] for group in Snapshot.of(schedulers).groups]
        fresh.restore(schedulers)
    return [float(old["lr"] / rate) for old, rate in zip(saved_groups, uncut, strict=True)] if all(uncut) else []


def _rewound(saved: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings of one of torch's schedulers, with the counters of a new one."""
    state = {**saved, **{key: fresh[key] for key in fresh.keys() & {"last_epoch", "_step_count", "T_cur", "T_i"}}}
    if "_schedulers" in saved:
        state["_schedulers"] = list(map(_rewound, saved["_schedulers"], fresh["_schedulers"]))
    return state


@contextmanager
def without_added_groups(optimizer: Optimizer, known: int) -> Iterator[list[dict[str, Any]]]:
    """Hides the groups after the first `known`, and yields them. A scheduler fails on those that came after it."""
    groups, added = optimizer.param_groups, optimizer.param_groups[known:]
    del groups[known:]
    try:
        yield added
    finally:
        groups.extend(added)


def scheduled_settings(groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{key: each[key] for key in SCHEDULED if key in each} for each in groups]


def steps_taken(state: Mapping[str, Any]) -> int | None:
    if "last_epoch" not in state and state.get("_schedulers"):  # A ChainedScheduler.
        return steps_taken(state["_schedulers"][0])
    count = state.get("last_epoch")
    return count if isinstance(count, int) else None


def has_function(state: Mapping[str, Any]) -> bool:
    """Whether the scheduler follows a function, as LambdaLR does. What that function reads is in no state."""
    return "lr_lambdas" in state or any(map(has_function, state.get("_schedulers", ())))


def _copied(value: Any) -> Any:
    """Not a deep copy, since a scheduler of the user's may refer to the model."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value
