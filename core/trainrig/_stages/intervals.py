"""Tells whether a scheduler counts steps or epochs, where the config does not say."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

from torch.optim import lr_scheduler

from trainrig._build.construct import is_supplied
from trainrig._build.signature import Signature
from trainrig._config.plan.slots import Slot
from trainrig._config.schema import SchedulerKeys

Interval = Literal["step", "epoch"]

# torch's `step_size`, `total_iters` and `last_epoch` count whatever the scheduler is stepped by.
_STEPS = re.compile(r"(?!total_iters$)(.*_)?(steps|iters|iterations|updates|batches|(warmup|max)_(step|iter))(_.*)?")
_EPOCHS = re.compile(r"(.*_)?(epochs|(warmup|max|total)_epoch)(_.*)?")
_PER_EPOCH = re.compile(r".*(steps|iters|iterations|updates|batches)_per_epoch")


def interval_of(slot: Slot, keys: SchedulerKeys) -> Interval:
    if keys.interval:
        return keys.interval
    if slot.component:
        return slot.component.interval
    return "step" if _is_cycle(slot) or _units(slot, keys) == {"step"} else "epoch"


def is_by_arguments(slot: Slot, keys: SchedulerKeys) -> bool:
    """Whether it is stepped with the optimizer only because of what its arguments are called."""
    return not (keys.interval or slot.component or _is_cycle(slot)) and interval_of(slot, keys) == "step"


def doubt_about(
    slot: Slot, keys: SchedulerKeys, first_rates: Sequence[float], epochs: int | None, steps_per_epoch: int | None
) -> str | None:
    """Why the default interval cannot be trusted for a scheduler that has just been built."""
    if keys.interval or steps_per_epoch == 1:
        return None
    if interval_of(slot, keys) == "step":
        length = dict(slot.options or {}).get("T_max")
        if length and epochs and length <= epochs and steps_per_epoch:
            return f"its T_max of {length} may count epochs. In steps, the rate would be at its lowest after {length}."
        return None
    units = _units(slot, keys)
    if len(units) > 1:
        return f"{slot.name} has arguments in both steps and epochs."
    if not units and first_rates and not any(first_rates):
        return f"{slot.name} starts at a rate of 0. Stepped once an epoch, it would keep that for a whole epoch."
    return None


def _is_cycle(slot: Slot) -> bool:
    target = slot.load()
    target = target.func if isinstance(target, partial) else target
    return isinstance(target, type) and issubclass(target, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)


def _units(slot: Slot, keys: SchedulerKeys) -> set[Interval]:
    """What its arguments count. Those that the config gives go before those that it only takes."""
    if keys.monitor:
        return set()
    # A list holds milestones, and those are called steps in either unit.
    given = {str(path[-1]): node.value for path, node in slot.args.walk() if path and node.value is not None}
    taken = [name for name in Signature.of(slot.load()).named if name not in given]
    if any(map(_PER_EPOCH.fullmatch, given)) or is_supplied(slot, "steps_per_epoch"):
        return {"step"}  # It needs that number only to turn its epochs into steps.
    if units := _units_of(name for name, value in given.items() if not isinstance(value, list)):
        return units
    units = _units_of(name for name in taken if name != "total_steps")
    # Our `total_steps` is in the scheduler's interval, so numbers that the config gives in epochs stay right.
    has_window = keys.frequency != 1 or any(isinstance(each, int) and each for each in (keys.begin, keys.end))
    return units or ({"step"} if "total_steps" in taken and not has_window else set())


def _units_of(names: Iterable[str]) -> set[Interval]:
    patterns: dict[Interval, re.Pattern[str]] = {"step": _STEPS, "epoch": _EPOCHS}
    return {unit for name in names for unit, pattern in patterns.items() if pattern.fullmatch(name)}
