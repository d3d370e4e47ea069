"""Gives the caller's own model and loss the weights that copies of them, or an earlier process, have trained."""

from pathlib import Path

import torch

from trainrig._base.errors import ConfigError
from trainrig._build.hardware import one_cpu
from trainrig._build.objects import RunObjects
from trainrig._build.plain import PlainModule
from trainrig._build.state_dicts import load_state, under
from trainrig._build.store import build_store
from trainrig._checkpoints.store import LAST
from trainrig._config.plan.plan import Plan
from trainrig._folder.checkpoint_choice import choose_checkpoint
from trainrig._folder.record import read_record
from trainrig._stages.evaluation.weights import Weights
from trainrig._stages.process_state import process_state_kept


def load_last_weights(plan: Plan, *, folder: Path) -> None:
    hardware, record, file = one_cpu(plan), read_record(folder), folder / "checkpoints" / LAST
    if not record.saved_step:
        return
    if not file.is_file():
        raise ConfigError(
            f"{file} is gone, so the live model cannot be given the run's weights. Start a new run, or read this "
            "one's results with Run.open(folder)."
        )
    with process_state_kept(plan, hardware):
        store = build_store(plan)
        weights = Weights.read(plan, store, folder, choose_checkpoint(folder, "last"))
        assert weights.checkpoint is not None
        state = weights.checkpoint["state_dict"]
        objects = RunObjects(plan, hardware, record.seed, store)
        module = objects.module(weights.stage)
        weights.load_outside_trainer(objects, module, "fit")
        if isinstance(module, PlainModule) and isinstance(module.loss, torch.nn.Module):
            load_state(module.loss, under("loss.", state))  # An evaluation takes a live loss for another one.
