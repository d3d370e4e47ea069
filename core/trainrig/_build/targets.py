"""Imports every target of a plan and checks its arguments, without building anything."""

from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer

from trainrig._base.errors import Problems
from trainrig._build import construct
from trainrig._build.trainer import check_strategy
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.slots import Slot


def check_targets(plan: Plan, slots: Iterable[Slot] | None = None) -> None:
    """All of the plan's, unless `slots` names those that will be used."""
    problems = Problems()
    for slot in plan.slots() if slots is None else slots:
        with problems.gathering():
            if slot.kind == "strategy":
                check_strategy(slot)
            construct.check(slot)
    sections = [(Trainer, "the Trainer", stage.tree.get("trainer")) for stage in plan.stages]
    for target, label, node in (*sections, (torch.compile, "torch.compile", plan.tree.get("compile"))):
        if node:
            with problems.gathering():
                construct.check_keywords(target, label, node)
    problems.raise_any()
