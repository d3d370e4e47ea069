"""A parent that the stock Trainer has trained. Its checkpoint gets our section, and is then a branch's like any other.

The file tells neither how the optimizers were built nor what was frozen, so the rest of this module infers that.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrig._base.errors import ConfigError
from trainrig._build.parameters import named_parameters
from trainrig._checkpoints.state import BranchNote, RankState, StageState
from trainrig._config.plan.plan import StagePlan
from trainrig._folder.record import StageRecord
from trainrig._lightning.stock_counters import move_to_boundary
from trainrig._stages.initial_settings import InitialOptimizerSettings, settings_of
from trainrig._stages.optimizer_state import optimized_names, state_by_name
from trainrig._stages.resume_point import is_below_limits
from trainrig._state.walk import parts

# Later releases of torch have added these to its optimizers' groups, so their absence does not tell another class.
_ADDED_BY_TORCH = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}
_SEEN_BY_PLATEAU = ("best", "mode", "num_bad_epochs", "cooldown_counter", "last_epoch")


def translated(checkpoint: dict[str, Any], file: Path, stage: StagePlan, ranks: int) -> StageState:
    """The state of a first stage that has come as far as the checkpoint, whose own counters are changed to match."""
    if "optimizer_states" not in checkpoint:
        raise ConfigError(
            f"{file} was saved with weights_only, so it has no optimizer to go on with. Give a whole checkpoint, or to "
            f"start from its weights alone, write start_from={file}."
        )
    place = move_to_boundary(checkpoint, file, stage.keys.accumulate)
    record = StageRecord(name=stage.name, steps=place.steps, optimizer_steps=checkpoint["global_step"])
    record.epochs = place.epoch + bool(place.position)
    if not is_below_limits(stage, record, place.epoch):
        message = f"{file} has trained {place.epoch} epochs and {place.steps} steps, and lengths count from its start."
        key = "max_epochs" if stage.max_epochs and place.epoch >= stage.max_epochs else "max_steps"
        raise stage.error(f"{message} Raise this, or write start_from={file} to count from 0.", key)

    note = BranchNote(changed=["schedulers"] if stage.schedulers else [], is_stock=True)
    note.kept = ["the weights", "the step", "the epoch"]
    note.reset = ["the generators and the order of the data", "the history and the best so far"]
    if place.position:
        note.kept.append(f"the place in the epoch, after batch {place.position}")
    if place.skips_epoch_end:
        note.reset.append(f"the end of epoch {place.epoch}, whose hooks had yet to run")
    module: dict[str, Any] = {"in_eval_mode": [], "frozen": [], "metrics": {}, "gradients": {}}
    return StageState(
        stage=0,
        step=place.steps,
        epoch=place.epoch,
        position=place.position,
        resumable=True,
        should_stop=False,
        stages=[record],
        hardware={},
        ranking={"kept": [], "best": None},
        schedules=None,
        optimized=[],
        metrics={},
        ranks=[RankState(rng={}, epoch_rng=None, feeds=[], module=module, sums={})] * ranks,
        strict_loading=not stage.weights,  # What a hook has left out of the file comes from `start_from`.
        branch=note,
    )


def inferred_names(trainer: Trainer, states: list[dict[str, Any]]) -> list[list[str | None]]:
    """The parameter at each index of each saved optimizer. Lightning goes by position, and saves no names."""
    names_now, parameters = optimized_names(trainer), named_parameters(trainer.lightning_module)
    if len(states) != len(names_now):
        raise _misfit(f"it has {len(states)} optimizer(s), and this config builds {len(names_now)}")
    found = []
    for optimizer, names, saved in zip(trainer.optimizers, names_now, states, strict=True):
        sizes = [[len(group["params"]) for group in each] for each in (saved["param_groups"], optimizer.param_groups)]
        # One group is taken to be `parameters()`, or those of them that train, however the config groups them now.
        orders = [[name for name in parameters if name in names], list(parameters)]
        orders = [each for each in orders if [len(each)] == sizes[0] and len(states) == 1]
        order: Any = names if sizes[0] == sizes[1] else next(iter(orders), None)
        if order is None:
            raise _misfit(f"its optimizer has groups of {sizes[0]} parameters, and this config builds {sizes[1]}")
        fitting = state_by_name(trainer, order, saved, order)
        if misshapen := [order[index] for index in saved["state"] if order[index] and index not in fitting]:
            raise _misfit(f"its optimizer's state for {misshapen[0]} has another shape")
        found.append(order)
    return found


def _misfit(reason: str) -> ConfigError:
    return ConfigError(
        f"the checkpoint does not fit the optimizer: {reason}. Build the optimizer as the script did, or start from "
        "the weights alone, with start_from."
    )


def inferred_settings(
    trainer: Trainer, checkpoint: Mapping[str, Any], now: InitialOptimizerSettings
) -> InitialOptimizerSettings:
    """How the parent built its optimizers: as they are saved, but for what training has done to them since."""
    kinds, groups = [], []
    for kind, optimizer, built, saved in zip(
        now.optimizers, trainer.optimizers, now.groups, checkpoint["optimizer_states"], strict=True
    ):
        old = list(map(settings_of, saved["param_groups"]))
        kinds.append(kind if optimizer.defaults.keys() - _ADDED_BY_TORCH <= old[0].keys() else "")
        if len(old) == len(built):
            old = [_as_built(*pair, checkpoint) for pair in zip(old, built, strict=True)]
        groups.append(old)
    # Whether a scheduler's own settings have changed shows when it is played again, as for any longer run.
    states = [each for each in checkpoint["lr_schedulers"] if "anneal_epochs" not in each]  # SWA restores its own.
    schedulers = [
        each if _is_same_kind(each.keys() - {""}, state.keys()) else {"": ""}
        for each, state in zip(now.schedulers, states, strict=False)
    ]
    schedulers += [{"": ""}] * (len(states) - len(schedulers))
    return replace(now, optimizers=kinds, groups=groups, schedulers=schedulers)


def _is_same_kind(built: Any, saved: Any) -> bool:
    """By the entries of their states. A scheduler may gain some as it steps, and torch's differ between releases."""
    return {key for key in built if not key.startswith("_")} - {"default_min_lr", "verbose"} <= set(saved)


def _as_built(saved: dict[str, Any], built: dict[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group's settings, with this config's in place of those that differ only because it has trained."""
    group = {key: saved.get(key, value) for key, value in built.items()}
    if "max_momentum" in saved:  # A scheduler cycles them.
        group |= {key: built[key] for key in ("momentum", "betas") if key in built}
    if isinstance(built.get("lr"), float) and _has_begun_at(built, saved, checkpoint):
        group["lr"] = built["lr"]
    return group


def _has_begun_at(built: dict[str, Any], saved: dict[str, Any], checkpoint: Mapping[str, Any]) -> bool:
    """Whether the parent began at the rate that this config builds."""
    rate, reached = built["lr"], saved.get("lr")
    if "initial_lr" in saved:
        # SWA puts its own `initial_lr` there.
        return bool(saved["initial_lr"] == built.get("initial_lr", rate) or "swa_lr" in saved)
    if any(_is_cut_from(rate, reached, each) for each in checkpoint["lr_schedulers"]):
        return True
    given = [each for each in parts(checkpoint.get("hyper_parameters", {})) if isinstance(each, float)]
    return rate in given and reached not in given  # A hook has moved it.


def _is_cut_from(rate: float, reached: float | None, state: Mapping[str, Any]) -> bool:
    """Whether the state is that of a ReduceLROnPlateau which can have taken the one rate to the other."""
    if not (reached and rate > reached and {"factor", "patience", "min_lrs"} <= state.keys()):
        return False
    cuts, most = math.log(reached / rate, state["factor"]), state["last_epoch"] // (state["patience"] + 1)
    return bool(cuts <= most + 1e-6 and (math.isclose(cuts, round(cuts)) or reached in state["min_lrs"]))


def carry_plateau(trainer: Trainer, states: list[dict[str, Any]], rates: list[float]) -> None:
    """For a ReduceLROnPlateau that has moved from the script into the config, whose own replay has seen no score."""
    plateaus = [
        each.scheduler for each in trainer.lr_scheduler_configs if isinstance(each.scheduler, ReduceLROnPlateau)
    ]
    for plateau, state in zip(plateaus, [each for each in states if "num_bad_epochs" in each], strict=False):
        vars(plateau).update({key: state[key] for key in _SEEN_BY_PLATEAU})
        for group in plateau.optimizer.param_groups:
            group["lr"] = next((each for each in rates if _is_cut_from(group["lr"], each, state)), group["lr"])


def thaw_finetuned(trainer: Trainer) -> None:
    """BaseFinetuning gives the optimizer its groups back, but leaves frozen what it had thawed for them."""
    if not any(isinstance(each, BaseFinetuning) for each in vars(trainer)["callbacks"]):
        return
    added = {
        each for optimizer in trainer.optimizers for group in optimizer.param_groups[1:] for each in group["params"]
    }
    for layer in trainer.lightning_module.modules():
        if thawed := [each for each in layer.parameters(recurse=False) if each in added and not each.requires_grad]:
            for parameter in thawed:
                parameter.requires_grad = True
            if hasattr(layer, "track_running_stats"):
                vars(layer)["track_running_stats"] = True
