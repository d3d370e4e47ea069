"""Multiplies learning rates, for a group's `lr_mult` and a stage's `lr_scale`.

A scheduler's absolute rates, such as `eta_min`, must follow. So it is built and stepped on the rates as they would be
with no multiplier, and what it sets is multiplied afterwards. That works whatever its own rates are called.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from trainrig._config.plan.slots import Slot

RATES = ("lr", "initial_lr", "max_lr", "min_lr")
"""The rates that a parameter group may hold."""
_ABSOLUTE_ARGUMENTS = ("eta_min", "min_lr", "max_lr", "base_lr")
"""Those of torch's schedulers, and of ours."""


def scale_rates(group: dict[str, Any], factor: float) -> None:
    """Scale a group's learning rate. `lr_mult` lets schedulers with absolute rates do the same."""
    group["lr_mult"] = group.get("lr_mult", 1.0) * factor
    group.update({key: group[key] * factor for key in RATES if group.get(key) is not None})


def multipliers_for(slot: Slot, optimizer: Optimizer, lr_scale: float) -> list[float]:
    """One for each group. Empty where there is nothing to do, so that the rates stay torch's to the last bit."""
    target = slot.load()
    arguments = (target.keywords if isinstance(target, partial) else {}) | slot.args.plain()
    rates = [arguments[name] for name in _ABSOLUTE_ARGUMENTS if arguments.get(name)]
    place = str(getattr(target.func if isinstance(target, partial) else target, "__module__", ""))
    if place.startswith(("torch.", "trainrig.")) and not rates:
        return []
    is_by_group = any(isinstance(each, list | tuple) for each in rates)  # Then each group has the rate that is meant.
    found = [lr_scale if is_by_group else group.get("lr_mult", 1.0) for group in optimizer.param_groups]
    return found if any(each != 1 for each in found) else []


@contextmanager
def unscaled(optimizer: Optimizer, multipliers: Sequence[float]) -> Iterator[None]:
    """Within the block, the groups have the rates that they would have without their multipliers."""
    groups = list(zip(optimizer.param_groups, multipliers, strict=False))
    before = [{key: group[key] for key in (*RATES, "lr_mult") if key in group} for group, _ in groups]
    for (group, multiplier), values in zip(groups, before, strict=True):
        group.update({key: value / (multiplier or 1) for key, value in values.items()})
    try:
        yield
    finally:
        for (group, multiplier), values in zip(groups, before, strict=True):
            for key in group.keys() & {*RATES, "lr_mult"}:
                is_untouched = key in values and group[key] == values[key] / (multiplier or 1)
                group[key] = values[key] if is_untouched else group[key] * multiplier


def keep_in_proportion(scheduler: Any, multipliers: Sequence[float]) -> None:
    """For a scheduler that was built within `unscaled`. The module may step it too, so its own `step` is wrapped."""
    kind = type(scheduler)

    def show_rates(self: Any) -> None:
        vars(self)["_last_lr"] = [group["lr"] for group in self.optimizer.param_groups]

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        with unscaled(self.optimizer, multipliers):
            kind.step(self, *args, **kwargs)
        show_rates(self)

    # An attribute of the instance would end up in its `state_dict`.
    scheduler.__class__ = type(kind.__name__, (kind,), {"step": step, "__module__": kind.__module__})
    show_rates(scheduler)


def scale_scheduler(scheduler: Any, factor: float) -> None:
    """For a scheduler of torch's that a LightningModule has built, when all of its optimizer's rates are scaled."""
    state = vars(scheduler)
    for name in state.keys() & {"base_lrs", "max_lrs", "min_lrs", "_last_lr"}:
        state[name] = [rate * factor for rate in state[name]]
    for name in state.keys() & {"eta_min", "default_min_lr"}:
        state[name] = state[name] and state[name] * factor
    for part in state.get("_schedulers", ()):
        scale_scheduler(part, factor)
