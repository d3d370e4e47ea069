"""Imports every target of a plan, checks its arguments and settles their paths, without building anything."""

from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer

from trainrig._base.errors import Problems
from trainrig._build import construct
from trainrig._build.trainer import check_strategy
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.planner import make_plan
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


def with_absolute_paths(plan: Plan) -> Plan:
    """The plan that a run records, so that its config means the same from any folder.

    Only a target's signature tells which text is a path, so this has to wait until the targets are checked.
    """
    found = [pair for slot in plan.slots() for pair in construct.paths_in(slot)]
    absolute = {id(node): str(path) for node, path in found if node.value != str(path)}
    if not absolute:
        return plan
    tree = plan.tree.copy()
    for (_, node), (_, copy) in zip(plan.tree.walk(), tree.walk(), strict=True):
        if id(node) in absolute:
            copy.value = absolute[id(node)]
    return make_plan(tree)
