"""The hook specifications: one for each kind of component, and the events of a run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pluggy

from trainrig._registry.component import Component
from trainrig._registry.contracts import RunInfo

API_VERSION = 1

hookspec = pluggy.HookspecMarker("trainrig")
hookimpl = pluggy.HookimplMarker("trainrig")

HOOKS = {
    "strategy": "trainrig_strategies",
    "logger": "trainrig_loggers",
    "sampler": "trainrig_samplers",
    "scheduler": "trainrig_schedulers",
    "callback": "trainrig_callbacks",
    "optimizer": "trainrig_optimizers",
}

EVENTS = (
    "trainrig_run_started",
    "trainrig_stage_started",
    "trainrig_metrics_logged",
    "trainrig_checkpoint_saved",
    "trainrig_run_ended",
)

# What the engine passes to a target that has a parameter of that name. Part of the public interface.
SUPPLIED = {
    "strategy": ("run", "device"),
    "logger": ("run",),
    "sampler": ("run", "dataset", "data_source", "labels", "label2category", "batch_size", "generator"),
    "scheduler": ("run", "optimizer", "total_steps", "steps_per_epoch"),
    "callback": ("run",),
    "optimizer": ("run", "params"),
}


@hookspec
def trainrig_strategies() -> list[Component]:
    """Components whose targets return a Lightning `Strategy`."""
    return []


@hookspec
def trainrig_loggers() -> list[Component]:
    """Components whose targets return a Lightning `Logger`."""
    return []


@hookspec
def trainrig_samplers() -> list[Component]:
    """Components whose targets return a torch sampler or batch sampler."""
    return []


@hookspec
def trainrig_schedulers() -> list[Component]:
    """Components whose targets return a torch `LRScheduler`."""
    return []


@hookspec
def trainrig_callbacks() -> list[Component]:
    """Components whose targets return a Lightning `Callback`."""
    return []


@hookspec
def trainrig_optimizers() -> list[Component]:
    """Components whose targets return a torch `Optimizer`."""
    return []


@hookspec
def trainrig_run_started(run: RunInfo) -> None:
    """Once in each process that starts or resumes the run, after its loggers are open."""


@hookspec
def trainrig_stage_started(run: RunInfo, stage: str) -> None:
    """Before a stage is built, also when it is resumed."""


@hookspec
def trainrig_metrics_logged(run: RunInfo, row: dict[str, Any]) -> str | None:
    """With each row of metrics.jsonl. A reason that is returned ends the whole run, saved and finished."""


@hookspec
def trainrig_checkpoint_saved(run: RunInfo, path: Path, step: int) -> None:
    """Once a checkpoint is durable, and before the next one replaces it."""


@hookspec
def trainrig_run_ended(run: RunInfo, status: str, error: BaseException | None) -> None:
    """After run.json has the status: finished, interrupted or failed."""


def flattened(results: Iterable[Any]) -> list[Any]:
    """A hook that lists things may return one, or any iterable of them."""
    return [record for result in results for record in (result if isinstance(result, Iterable) else [result])]


def checked_records(hook: str, records: list[Any]) -> list[Any]:
    for record in records:
        if not isinstance(record, Component):
            raise TypeError(f"{hook} must return Components, not {record!r}")
    return records
