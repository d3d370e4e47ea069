"""Many runs of one config: `engine sweep`, and `trainrig_sweep.sweep` for Python."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainrig import Command, RunInfo, Section, hookimpl, notice
from trainrig_sweep._options import PRUNED_RUN, SweepOptions

if TYPE_CHECKING:
    from trainrig import Run
    from trainrig_sweep._planning import SweepPlan
    from trainrig_sweep._results import SweepResult, TrialResult
    from trainrig_sweep._sweep import sweep

__all__ = ["SweepPlan", "SweepResult", "TrialResult", "sweep"]

API_VERSION = 1
UNAVAILABLE = "Windows lacks the signals and process groups that it needs. Use WSL" if sys.platform == "win32" else None


@hookimpl
def trainrig_commands() -> list[Command]:
    return [Command("sweep", "trainrig_sweep._command:sweep", "Train a grid of settings, or search for the best.")]


@hookimpl
def trainrig_sections() -> list[Section]:
    return [Section("sweep", SweepOptions, "What engine sweep tries")]


def trainrig_trial_ended(run: "Run", settings: dict[str, Any]) -> None:
    """In the sweep's own process, once a run of a trial has finished, been pruned or failed."""


@hookimpl
def trainrig_hookspecs() -> list[Any]:
    return [trainrig_trial_ended]


@hookimpl
def trainrig_run_started(run: RunInfo) -> None:
    if run.config.get("sweep") and "trial" not in run.config["sweep"]:
        notice("This is one run, with the config's own values. The sweep section is for: engine sweep")


@hookimpl
def trainrig_metrics_logged(run: RunInfo, row: dict[str, Any]) -> str | None:
    if os.environ.get(PRUNED_RUN) != f"{run.name}/{run.version}":
        return None
    from trainrig_sweep._pruning import judge

    return judge(run, row)


_ON_FIRST_USE = {"SweepPlan": "_planning", "SweepResult": "_results", "TrialResult": "_results", "sweep": "_sweep"}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'trainrig_sweep' has no attribute {name!r}")
        return getattr(import_module(f"trainrig_sweep.{_ON_FIRST_USE[name]}"), name)
