"""Tells the listeners of a failure that no training process has told them of, as one before the first batch."""

from pathlib import Path

from trainrig._base.errors import without_secrets
from trainrig._config.plan.plan import Plan
from trainrig._folder.record import record_if_any
from trainrig._ranks.devices import Cpu
from trainrig._registry.calling import using
from trainrig._registry.contracts import RunInfo
from trainrig._registry.imports import project

RUN_ENDED = "trainrig_run_ended"


def tell_listeners(plan: Plan, folder: Path | None, error: BaseException) -> None:
    """A run that has no folder yet has no version and no id either, and gets the folder of its name."""
    record = record_if_any(folder) if folder else None
    run = RunInfo(
        folder=folder or plan.work_dir / plan.keys.name,
        name=plan.keys.name,
        version=folder.name if folder else "",
        id=record.id if record else "",
        seed=record.seed if record else -1,
        device=Cpu(),
        resumed_step=record.saved_step if record else 0,
        config=plan.document(),
    )
    with project(plan.roots), using(plan.registry):
        plan.registry.manager.fire(RUN_ENDED, run=run, status="failed", error=without_secrets(error))
