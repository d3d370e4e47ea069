"""The metrics that a stage's config watches: the modes that it gives them, and whether they are logged."""

import difflib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import cast

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from trainrig._base.errors import never_logged
from trainrig._base.terminal import notice
from trainrig._build.signature import Signature
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.tree import Live, Origin
from trainrig._folder.metric_names import Mode
from trainrig._folder.record import record_if_any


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


def stated_mode(plan: Plan, stage: StagePlan, name: str) -> Mode | None:
    """The mode that a stage's config gives for a metric, to whichever of its watchers, unless it gives both."""
    stated = [(stage.keys.checkpoint.monitor, None if inherits_mode(plan, stage) else stage.keys.checkpoint.mode)]
    for keys in stage.keys.schedulers:
        stated.append((keys.monitor, keys.args.get("mode")))
    for slot in stage.callbacks:
        arguments = dict(slot.options) if slot.options else slot.args.plain()
        stated.append((arguments.get("monitor"), arguments.get("mode")))
        built = slot.target.value if isinstance(slot.target, Live) else None
        if isinstance(built, EarlyStopping | ModelCheckpoint) and built.mode == "max":  # Their default is min.
            stated.append((built.monitor, "max"))
    modes = {mode for monitor, mode in stated if monitor == name and mode in ("min", "max")}
    return modes.pop() if len(modes) == 1 else None


def inherits_mode(plan: Plan, stage: StagePlan) -> bool:
    """Whether the stage names a monitor of its own, and has its mode from the top level, which watches another."""
    has_other_monitor = plan.keys.checkpoint.monitor not in (None, stage.keys.checkpoint.monitor)
    return has_other_monitor and plan.tree.get("stages", stage.index, "checkpoint", "mode") is None


def mode_in_run(plan: Plan, folder: Path, name: str) -> Mode | None:
    """The mode that any stage gives for a metric, or else the one with which the run has watched it so far."""
    if len(modes := {mode for stage in plan.stages if (mode := stated_mode(plan, stage, name))}) == 1:
        return modes.pop()
    best = record.best if (record := record_if_any(folder)) else None
    return cast(Mode, best.mode) if best and best.monitor == name else None


def without_mode(stage: StagePlan) -> Iterator[tuple[str, Origin]]:
    """The metrics whose direction the checkpoints or a registered component have yet to find."""
    if (name := stage.keys.checkpoint.monitor) and stage.keys.checkpoint.mode is None:
        yield name, stage.tree.nearest("checkpoint", "monitor").origin
    for keys, slot in zip(stage.keys.schedulers, stage.schedulers, strict=True):
        if keys.monitor and slot.args.get("mode") is None and "mode" in Signature.of(slot.load()).named:
            yield keys.monitor, slot.origin
    for slot in stage.callbacks:
        options = dict(slot.options or {})
        if isinstance(options.get("monitor"), str) and options.get("mode", "") is None:
            yield options["monitor"], slot.origin


def check_after_sanity(stage: StagePlan, logged: Collection[str]) -> None:
    """Some modules log less in the sanity check, so only a near miss is taken for a mistake already."""
    for name, origin in watched(stage):
        if name.startswith("val") and name not in logged:
            if difflib.get_close_matches(name, logged, cutoff=0.85) or any(x.startswith(name) for x in logged):
                raise origin.error(never_logged(name, logged))
            notice(origin.problem(f"the sanity check did not log {name!r}. If validation does not, the run stops."))
