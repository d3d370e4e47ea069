"""Turns a script, or a config file and the installed plugins, into a checked, resumable Lightning run.

Importing this package imports neither torch nor Lightning, nor even pydantic: `engine run` starts Python twice.
From then on, `pytorch_lightning` is `lightning.pytorch`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from trainrig._base.csv_text import csv_text
from trainrig._base.errors import ConfigError, Interrupted, RunBusy, RunFailed
from trainrig._base.secrets import hide_secrets
from trainrig._checkpoints.store import CheckpointStore, Destination
from trainrig._registry.contracts import (
    Device,
    FinishesEvaluation,
    FinishesGradients,
    Job,
    KeepsParametersEqual,
    RunInfo,
    Stage,
    StageChanges,
    TakesTurns,
    Trial,
)
from trainrig._registry.damaged_packages import skip_damaged_entry_points as _skip_damaged_entry_points
from trainrig._registry.frozen import import_from_copies as _import_from_copies
from trainrig._registry.old_package import serve_one_lightning as _serve_one_lightning

if TYPE_CHECKING:
    from trainrig._base.errors import listed as listed
    from trainrig._base.errors import suggest as suggest
    from trainrig._base.stopwatch import TIME_CAUSES as TIME_CAUSES
    from trainrig._base.terminal import console as console
    from trainrig._base.terminal import notice as notice
    from trainrig._base.terminal import notices_once as notices_once
    from trainrig._base.terminal import printable as printable
    from trainrig._base.terminal import say as say
    from trainrig._base.terminal import show_profile as show_profile
    from trainrig._cli.engine import Engine
    from trainrig._cli.listed_runs import ListedRun as ListedRun
    from trainrig._cli.listed_runs import listed_runs as listed_runs
    from trainrig._cli.run import Run
    from trainrig._config.read import override_value as override_value
    from trainrig._config.schema import CONFIG_KEYS as CONFIG_KEYS
    from trainrig._folder.atomic import replacing as replacing
    from trainrig._folder.atomic import sync_folder as sync_folder
    from trainrig._folder.heartbeat import report_progress as report_progress
    from trainrig._folder.locks import Lock
    from trainrig._folder.metric_names import mode_by_name as mode_by_name
    from trainrig._folder.outputs import refuse_own_file as refuse_own_file
    from trainrig._folder.outputs import writing_output as writing_output
    from trainrig._folder.scratch import scratch_folder
    from trainrig._folder.storage import address_of as address_of
    from trainrig._folder.storage import as_url as as_url
    from trainrig._folder.storage import fetched as fetched
    from trainrig._folder.storage import local_path as local_path
    from trainrig._folder.storage import mirror_of as mirror_of
    from trainrig._folder.storage import refuse_url as refuse_url
    from trainrig._lightning.step import Step
    from trainrig._processes.children import (
        ChildProcess,
        connect_to_parent,
        end_with_parent,
        forks_can_use_devices,
        import_training_libraries,
        kill_process_group,
    )
    from trainrig._processes.signals import STOP_SIGNALS, handle_stop_signals
    from trainrig._ranks.gradients import average_gradients as average_gradients
    from trainrig._ranks.gradients import blank_gradient as blank_gradient
    from trainrig._ranks.rendezvous import store_of_attempt as store_of_attempt
    from trainrig._registry.calling import call_hook
    from trainrig._registry.component import Command, Component, Options, Section, Storage
    from trainrig._registry.hooks import hookimpl
    from trainrig._registry.mirrors import Hold, Mirror
    from trainrig._script.attaching import attach, enable
    from trainrig._script.submitted import Script
    from trainrig._stages.monitor import Monitor
    from trainrig._state.randomness import rng_state as rng_state
    from trainrig._state.randomness import set_rng_state as set_rng_state
    from trainrig._trainer.reporting.images import log_image
    from trainrig._trainer.reporting.services import ServiceLogger as ServiceLogger
    from trainrig._trainer.reporting.services import ServiceRow as ServiceRow

# `import *` leaves out the loggers' base, which needs Lightning, and the helpers for commands.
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
    "Hold",
    "Interrupted",
    "Job",
    "KeepsParametersEqual",
    "Lock",
    "Mirror",
    "Monitor",
    "Options",
    "Run",
    "RunBusy",
    "RunFailed",
    "RunInfo",
    "Script",
    "Section",
    "Stage",
    "StageChanges",
    "Step",
    "Storage",
    "TakesTurns",
    "Trial",
    "attach",
    "call_hook",
    "connect_to_parent",
    "csv_text",
    "enable",
    "end_with_parent",
    "forks_can_use_devices",
    "handle_stop_signals",
    "hide_secrets",
    "hookimpl",
    "import_training_libraries",
    "kill_process_group",
    "log_image",
    "scratch_folder",
]

_serve_one_lightning()
_import_from_copies()
_skip_damaged_entry_points()

_ON_FIRST_USE = {
    "CONFIG_KEYS": "_config.schema",
    "ChildProcess": "_processes.children",
    "Command": "_registry.component",
    "Component": "_registry.component",
    "Engine": "_cli.engine",
    "Hold": "_registry.mirrors",
    "ListedRun": "_cli.listed_runs",
    "Lock": "_folder.locks",
    "Mirror": "_registry.mirrors",
    "Monitor": "_stages.monitor",
    "Options": "_registry.component",
    "Run": "_cli.run",
    "STOP_SIGNALS": "_processes.signals",
    "Script": "_script.submitted",
    "Section": "_registry.component",
    "ServiceLogger": "_trainer.reporting.services",
    "ServiceRow": "_trainer.reporting.services",
    "Step": "_lightning.step",
    "Storage": "_registry.component",
    "TIME_CAUSES": "_base.stopwatch",
    "address_of": "_folder.storage",
    "as_url": "_folder.storage",
    "attach": "_script.attaching",
    "average_gradients": "_ranks.gradients",
    "blank_gradient": "_ranks.gradients",
    "call_hook": "_registry.calling",
    "connect_to_parent": "_processes.children",
    "console": "_base.terminal",
    "enable": "_script.attaching",
    "end_with_parent": "_processes.children",
    "fetched": "_folder.storage",
    "forks_can_use_devices": "_processes.children",
    "handle_stop_signals": "_processes.signals",
    "hookimpl": "_registry.hooks",
    "import_training_libraries": "_processes.children",
    "kill_process_group": "_processes.children",
    "listed": "_base.errors",
    "listed_runs": "_cli.listed_runs",
    "local_path": "_folder.storage",
    "log_image": "_trainer.reporting.images",
    "mirror_of": "_folder.storage",
    "mode_by_name": "_folder.metric_names",
    "notice": "_base.terminal",
    "notices_once": "_base.terminal",
    "override_value": "_config.read",
    "printable": "_base.terminal",
    "refuse_own_file": "_folder.outputs",
    "refuse_url": "_folder.storage",
    "replacing": "_folder.atomic",
    "report_progress": "_folder.heartbeat",
    "rng_state": "_state.randomness",
    "say": "_base.terminal",
    "scratch_folder": "_folder.scratch",
    "set_rng_state": "_state.randomness",
    "show_profile": "_base.terminal",
    "store_of_attempt": "_ranks.rendezvous",
    "suggest": "_base.errors",
    "sync_folder": "_folder.atomic",
    "writing_output": "_folder.outputs",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'trainrig' has no attribute {name!r}")
        return getattr(import_module(f"trainrig.{_ON_FIRST_USE[name]}"), name)
