"""Turns a config file and the installed plugins into a checked, resumable Lightning run.

Importing this package imports neither torch nor Lightning. From then on, `pytorch_lightning` is `lightning.pytorch`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from trainrig._base.csv_text import csv_text
from trainrig._base.errors import ConfigError, Interrupted, RunFailed
from trainrig._base.secrets import hide_secrets
from trainrig._checkpoints.store import CheckpointStore, Destination
from trainrig._registry.component import Command, Component, Options, Section
from trainrig._registry.contracts import (
    Device,
    FinishesEvaluation,
    FinishesGradients,
    Job,
    KeepsParametersEqual,
    RunInfo,
    Stage,
    StageChanges,
    Trial,
)
from trainrig._registry.frozen import import_from_copies as _import_from_copies
from trainrig._registry.hooks import hookimpl
from trainrig._registry.old_package import serve_from_lightning as _serve_from_lightning

if TYPE_CHECKING:
    from trainrig._cli.engine import Engine
    from trainrig._cli.run import Run
    from trainrig._folder.locks import Lock
    from trainrig._folder.scratch import scratch_folder
    from trainrig._lightning.step import Step
    from trainrig._processes.children import (
        ChildProcess,
        connect_to_parent,
        end_with_parent,
        forks_can_use_devices,
        kill_process_group,
    )
    from trainrig._processes.signals import STOP_SIGNALS, handle_stop_signals
    from trainrig._script.attaching import attach as attach
    from trainrig._stages.monitor import Monitor
    from trainrig._trainer.reporting.images import log_image
    from trainrig._trainer.reporting.services import ServiceLogger as ServiceLogger
    from trainrig._trainer.reporting.services import ServiceRow as ServiceRow

# `import *` stays light, so it leaves out `attach` and the loggers' base, which need Lightning.
__all__ = [
    "STOP_SIGNALS",
    "CheckpointStore",
    "ChildProcess",
    "Command",
    "Component",
    "ConfigError",
    "Destination",
    "Device",
    "Engine",
    "FinishesEvaluation",
    "FinishesGradients",
    "Interrupted",
    "Job",
    "KeepsParametersEqual",
    "Lock",
    "Monitor",
    "Options",
    "Run",
    "RunFailed",
    "RunInfo",
    "Section",
    "Stage",
    "StageChanges",
    "Step",
    "Trial",
    "connect_to_parent",
    "csv_text",
    "end_with_parent",
    "forks_can_use_devices",
    "handle_stop_signals",
    "hide_secrets",
    "hookimpl",
    "kill_process_group",
    "log_image",
    "scratch_folder",
]

_serve_from_lightning()
_import_from_copies()

_ON_FIRST_USE = {
    "ChildProcess": "_processes.children",
    "Engine": "_cli.engine",
    "Lock": "_folder.locks",
    "Monitor": "_stages.monitor",
    "Run": "_cli.run",
    "STOP_SIGNALS": "_processes.signals",
    "ServiceLogger": "_trainer.reporting.services",
    "ServiceRow": "_trainer.reporting.services",
    "Step": "_lightning.step",
    "attach": "_script.attaching",
    "connect_to_parent": "_processes.children",
    "end_with_parent": "_processes.children",
    "forks_can_use_devices": "_processes.children",
    "handle_stop_signals": "_processes.signals",
    "kill_process_group": "_processes.children",
    "log_image": "_trainer.reporting.images",
    "scratch_folder": "_folder.scratch",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'trainrig' has no attribute {name!r}")
        return getattr(import_module(f"trainrig.{_ON_FIRST_USE[name]}"), name)
