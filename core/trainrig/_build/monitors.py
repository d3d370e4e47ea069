"""Checks, as early as can be, that the metrics which a stage's config watches are logged."""

import difflib
from collections.abc import Collection, Iterator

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


def check_after_sanity(stage: StagePlan, logged: Collection[str]) -> None:
    """Some modules log less in the sanity check, so only a near miss is taken for a mistake already."""
    for name, origin in watched(stage):
        if name.startswith("val") and name not in logged:
            if difflib.get_close_matches(name, logged, cutoff=0.85) or any(x.startswith(name) for x in logged):
                raise origin.error(never_logged(name, logged))
            notice(origin.problem(f"the sanity check did not log {name!r}. If validation does not, the run stops."))
