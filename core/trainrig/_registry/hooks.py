"""The hook specifications: one for each kind of component."""

import pluggy

from trainrig._registry.component import Component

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
