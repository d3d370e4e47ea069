"""Builds the loggers that a rank's Trainer shows."""

import os

from lightning.pytorch.loggers import Logger, MLFlowLogger

from trainrig._base.secrets import remember, secrets_within
from trainrig._build.construct import build, is_supplied
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.slots import Slot
from trainrig._registry.contracts import RunInfo
from trainrig._registry.isolation import state_kept
from trainrig._trainer.reporting.silent import SilentLogger


def build_loggers(plan: Plan, run: RunInfo, *, is_rank_zero: bool) -> list[Logger]:
    if not plan.loggers:
        return silent_loggers(plan, run)
    with state_kept():
        built = [
            build(slot, plan.roots, run=lambda: run) if is_rank_zero or _is_for_every_rank(slot) else SilentLogger(run)
            for slot in plan.loggers
        ]
    if any(isinstance(each, MLFlowLogger) for each in built):  # Its errors quote an address that no config has.
        remember(secrets_within(os.environ.get("MLFLOW_TRACKING_URI", "")))
    return built


def silent_loggers(plan: Plan, run: RunInfo) -> list[Logger]:
    """One for each of the config's. As in Lightning, there is none only where that was asked for."""
    has_none = plan.tree.get("loggers") is not None
    return [SilentLogger(run) for _ in range(len(plan.loggers) or int(not has_none))]


def _is_for_every_rank(slot: Slot) -> bool:
    """A logger that was written for Lightning expects to be built on every rank, and to write on the first."""
    return slot.component.every_rank if slot.component else not is_supplied(slot, "run")
