"""Checks, as early as can be, that the metrics which a stage's config watches are logged."""

import difflib
from collections.abc import Collection, Iterator
from typing import Literal

from trainrig._config.tree import Origin
from trainrig._errors import never_logged
from trainrig._plan.plan import StagePlan
from trainrig._terminal import notice


def watched(stage: StagePlan) -> Iterator[tuple[str, Origin]]:
    """The metrics that a stage's config depends on, each with the place that names it."""
    if name := stage.keys.checkpoint.monitor:
        yield name, stage.tree.nearest("checkpoint", "monitor").origin
    for index, keys in enumerate(stage.keys.schedulers):
        if keys.monitor:
            yield keys.monitor, stage.tree.nearest("schedulers", index, "monitor").origin
    for slot in stage.callbacks:
        arguments = dict(slot.options) if slot.options else slot.args.plain()
        if isinstance(arguments.get("monitor"), str) and arguments.get("strict") is not False:
            yield arguments["monitor"], (slot.args.get("monitor") or slot).origin


def stated_mode(stage: StagePlan, name: str) -> Literal["min", "max"] | None:
    """The mode that a stage's config gives for a metric, to whichever of its watchers, unless it gives both."""
    stated = [(stage.keys.checkpoint.monitor, stage.keys.checkpoint.mode)]
    for keys in stage.keys.schedulers:
        stated.append((keys.monitor, keys.args.get("mode")))
    for slot in stage.callbacks:
        arguments = dict(slot.options) if slot.options else slot.args.plain()
        stated.append((arguments.get("monitor"), arguments.get("mode")))
    modes = {mode for monitor, mode in stated if monitor == name and mode in ("min", "max")}
    return modes.pop() if len(modes) == 1 else None


def check_after_sanity(stage: StagePlan, logged: Collection[str]) -> None:
    """Some modules log less in the sanity check, so only a near miss is taken for a mistake already."""
    for name, origin in watched(stage):
        if name.startswith("val") and name not in logged:
            if difflib.get_close_matches(name, logged, cutoff=0.85) or any(x.startswith(name) for x in logged):
                raise origin.error(never_logged(name, logged))
            notice(origin.problem(f"the sanity check did not log {name!r}. If validation does not, the run stops."))
