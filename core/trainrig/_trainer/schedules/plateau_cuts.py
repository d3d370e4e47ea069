"""Records when a module's own ReduceLROnPlateau cuts the rate, so that a replay can cut it at the same moments.

The product of the cuts would not do. `min_lr` limits each cut by the rate of its moment, LambdaLR overwrites a cut at
its next step, and a cosine that has reached 0 keeps no trace of any. The record is an entry of the scheduler's own
state, so Lightning saves and restores it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

CUTS = "trainrig_cuts"
"""The entry. It is None where an earlier release may have cut the rate without a record."""


class Cut(TypedDict):
    """A plateau's patience has run out. That counts as a cut even if `min_lr` left the rate as it was."""

    clock: dict[str, int]
    """How often a scheduler with the interval `step`, and one with `epoch`, had been due in the stage."""
    counts: list[int | None]
    """The own count of each of the module's schedulers."""
    factors: list[float]
    """What the cut did to each group's rate."""


def record_cuts(plateau: Any, clock: Callable[[], dict[str, int]], counts: Callable[[], list[int | None]]) -> None:
    """Gives the scheduler a subclass of its class, since a method set on the instance would end up in its state."""
    # A module may give the same scheduler to several stages, and then it has our subclass already.
    kind: Any = getattr(plateau, "own_class", type(plateau))

    def reduce_lr(self: Any, epoch: int, at: dict[str, int] | None = None) -> None:
        groups = self.optimizer.param_groups
        before = [float(group["lr"]) for group in groups]
        kind._reduce_lr(self, epoch)
        factors = [float(group["lr"]) / rate if rate else 1.0 for group, rate in zip(groups, before, strict=True)]
        if (cuts := vars(self)[CUTS]) is not None:
            vars(self)[CUTS] = [*cuts, Cut(clock=at or clock(), counts=counts(), factors=factors)]

    def load_state_dict(self: Any, state: Mapping[str, Any]) -> None:
        kind.load_state_dict(self, state)
        vars(self)[CUTS] = cuts_in(state)

    def copy_as_plain(self: Any, protocol: int) -> Any:
        return object.__new__, (kind,), vars(self)

    methods = {"_reduce_lr": reduce_lr, "load_state_dict": load_state_dict, "__reduce_ex__": copy_as_plain}
    plateau.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, "own_class": kind, **methods})
    vars(plateau)[CUTS] = []


def cuts_in(state: Mapping[str, Any]) -> list[Cut] | None:
    """An earlier release's state has no record, but one that has seen too few values cannot have cut."""
    cuts: list[Cut] | None = state.get(CUTS, None if state.get("last_epoch", 0) > state.get("patience", 0) else [])
    return cuts


def cut_again(plateau: Any, cut: Cut) -> None:
    """Cuts the rate as it is now, by the scheduler's settings as they are now, and records that in turn."""
    floors = plateau.min_lrs
    plateau.min_lrs = floors[: len(plateau.optimizer.param_groups)]  # A replay hides groups that were added later.
    try:
        plateau._reduce_lr(plateau.last_epoch, cut["clock"])
    finally:
        plateau.min_lrs = floors


def forget_best(plateau: Any) -> None:
    """For a branch whose scores do not compare with the parent's. The cuts so far stay."""
    plateau.best, plateau.num_bad_epochs = math.inf if plateau.mode == "min" else -math.inf, 0
