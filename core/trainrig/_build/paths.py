"""Settles the relative paths among a plan's arguments."""

from trainrig._build.construct import paths_in
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.planner import make_plan


def with_absolute_paths(plan: Plan) -> Plan:
    """The plan that a run records, so that its config means the same from any folder.

    Only a target's signature tells which text is a path, so this has to wait until the targets are checked.
    """
    found = [pair for slot in plan.slots() for pair in paths_in(slot)]
    absolute = {id(node): str(path) for node, path in found if node.value != str(path)}
    if not absolute:
        return plan
    tree = plan.tree.copy()
    for (_, node), (_, copy) in zip(plan.tree.walk(), tree.walk(), strict=True):
        if id(node) in absolute:
            copy.value = absolute[id(node)]
    return make_plan(tree)
