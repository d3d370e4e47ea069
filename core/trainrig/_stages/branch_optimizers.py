"""The optimizers of a branch: the parent's state, under the settings that the branch has built them with.

Loading the state as it is would put the parent's learning rate back, in silence.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._build.parameters import named_parameters
from trainrig._checkpoints.state import BranchNote, StageState
from trainrig._stages.initial_settings import InitialOptimizerSettings, settings_of
from trainrig._stages.optimizer_state import OPTIONAL_BUFFERS, optimized_names, state_by_name
from trainrig._state.stripped import bare_name
from trainrig._trainer.schedules.plateau_cuts import CUTS, cuts_in
from trainrig._trainer.schedules.replay import SCHEDULED, CannotReplay, Replayed, has_function, replay


@dataclass(frozen=True)
class Refit:
    optimizer_states: list[dict[str, Any]]
    lr_schedulers: list[dict[str, Any]]
    is_replayed: bool


def refit_optimizers(
    trainer: Trainer,
    checkpoint: Mapping[str, Any],
    saved: StageState,
    note: BranchNote,
    before: InitialOptimizerSettings | None,
    now: InitialOptimizerSettings,
) -> Refit:
    """`before` is None where an earlier release wrote the checkpoint."""
    states, schedules = checkpoint["optimizer_states"], checkpoint["lr_schedulers"]
    names = optimized_names(trainer)
    has_same_groups = _has_same_groups(trainer, states) and (_bare(names) == _bare(saved.optimized) or not note.changed)
    if before is None and not note.has("model|optimizer"):
        before = now
    has_new_schedule = note.has("schedulers") or (note.has("model") and any(map(has_function, schedules)))
    if has_same_groups and not has_new_schedule and before and _is_unchanged(before, now):
        note.kept.append("the optimizer")
        return Refit(states, schedules, is_replayed=False)

    before = before or _inferred(trainer, checkpoint, now)
    schedulers = [_paired(trainer, index, schedules, before, now) for index in range(len(now.schedulers))]
    refitted = []
    for index, optimizer in enumerate(trainer.optimizers):
        own = [each for each in schedulers if each.scheduler.optimizer is optimizer]
        if own:
            _replay(own, states[index]["param_groups"] if has_same_groups else [], saved)
        fresh, label = optimizer.state_dict(), "the optimizer" if len(names) == 1 else f"optimizer {index}"
        if not _state_fits(index, before, now):
            note.reset.append(f"{label}, as the parent's state does not fit it")
            refitted.append(fresh)
            continue
        note.kept.append(f"{label}'s state, under the new settings")
        kept = state_by_name(trainer, names[index], states[index], saved.optimized[index])
        groups = fresh["param_groups"]
        if has_same_groups:
            kept = states[index]["state"] if _bare(names) == _bare(saved.optimized) else kept
            is_scheduled = saved.schedules or any(not isinstance(each.scheduler, ReduceLROnPlateau) for each in own)
            cuts = None if is_scheduled else [cut["factors"] for each in own for cut in cuts_in(each.saved) or ()]
            groups = _groups(groups, states[index]["param_groups"], before.groups[index], now.groups[index], cuts)
        refitted.append(fresh | {"state": fresh["state"] | kept, "param_groups": groups})
    return Refit(refitted, [dict(each.scheduler.state_dict()) for each in schedulers], is_replayed=True)


def has_regrouped_ties(trainer: Trainer, checkpoint: Mapping[str, Any], saved: StageState) -> bool:
    """Whether the optimizers differ from the saved ones in tied weights alone, which a pattern once missed."""
    module = trainer.lightning_module
    first_names = {each: name for name, each in named_parameters(module).items()}
    tied = {first_names[p] for name, p in named_parameters(module, every_name=True).items() if first_names[p] != name}
    if not tied:
        return False

    def groups(of_each: list[list[dict[str, Any]]], names: list[list[str | None]], without: set[str]) -> set[Any]:
        pairs = zip(of_each, map(iter, _bare(names)), strict=False)
        found = (frozenset(islice(own, len(group["params"]))) - without for each, own in pairs for group in each)
        return set(filter(None, found))

    before = [each["param_groups"] for each in checkpoint["optimizer_states"]], saved.optimized
    now = [each.param_groups for each in trainer.optimizers], optimized_names(trainer)
    return groups(*before, set()) != groups(*now, set()) and groups(*before, tied) == groups(*now, tied)


def _bare(names: list[list[str | None]]) -> list[list[str]]:
    return [[bare_name(name or "") for name in each] for each in names]


def _has_same_groups(trainer: Trainer, states: list[dict[str, Any]]) -> bool:
    sizes = [[len(group["params"]) for group in each.param_groups] for each in trainer.optimizers]
    return sizes == [[len(group["params"]) for group in each["param_groups"]] for each in states]


def _is_unchanged(before: InitialOptimizerSettings, now: InitialOptimizerSettings) -> bool:
    """A callback may have added groups since, and a resume has them at once."""
    groups = [each[: len(first)] for first, each in zip(before.groups, now.groups, strict=False)]
    return (before.optimizers, before.groups, before.schedulers) == (now.optimizers, groups, now.schedulers)


def _inferred(
    trainer: Trainer, checkpoint: Mapping[str, Any], now: InitialOptimizerSettings
) -> InitialOptimizerSettings:
    """Older checkpoints name no classes. We take a class to be the same if its saved state has the same keys."""
    groups = [list(map(settings_of, each["param_groups"])) for each in checkpoint["optimizer_states"]]
    kinds = [
        kind if optimizer.defaults.keys() <= each[0].keys() else ""
        for kind, optimizer, each in zip(now.optimizers, trainer.optimizers, groups, strict=False)
    ]
    schedulers = [
        {"": each[""] if each.keys() - {""} == state.keys() else ""}
        for each, state in zip(now.schedulers, checkpoint["lr_schedulers"], strict=False)
    ]
    return InitialOptimizerSettings(kinds, groups, schedulers, now.frozen)


def _state_fits(index: int, before: InitialOptimizerSettings, now: InitialOptimizerSettings) -> bool:
    if before.optimizers[index : index + 1] != [now.optimizers[index]]:
        return False
    first, current = before.groups[index][0], now.groups[index][0]
    return not any(current.get(key) and key in first and not first[key] for key in OPTIONAL_BUFFERS)


def _groups(
    fresh: list[dict[str, Any]],
    saved: list[dict[str, Any]],
    built_before: list[dict[str, Any]],
    built_now: list[dict[str, Any]],
    cuts: list[list[float]] | None,
) -> list[dict[str, Any]]:
    """The fresh groups, with the saved entries that the branch has not changed, since a group may hold state too.

    `cuts` is None if a schedule sets the rate. Otherwise it has the factors of the parent's plateau cuts, which have
    been replayed already. Whatever else has moved the parent's rate, such as a callback, moves the new one alike.
    """
    groups: list[dict[str, Any]] = []
    for index, (new, old) in enumerate(zip(fresh, saved, strict=True)):
        if index >= len(built_before):  # A callback has added it, and it moves as the first does.
            first = float(saved[0]["lr"])
            groups.append(old | {"lr": old["lr"] * (groups[0]["lr"] / first)} if first else old)
            continue
        was, now = built_before[index], built_now[index]
        kept = {key: value for key, value in old.items() if was.get(key) == now.get(key) and key not in SCHEDULED}
        group = new | kept
        if cuts is not None and "initial_lr" not in old and was.get("lr"):
            explained = was["lr"] * math.prod(each[index] for each in cuts)
            if explained and not math.isclose(float(old["lr"]), explained):
                group["lr"] = new["lr"] * (float(old["lr"]) / explained)
        groups.append(group)
    return groups


def _paired(
    trainer: Trainer,
    index: int,
    states: list[dict[str, Any]],
    before: InitialOptimizerSettings,
    now: InitialOptimizerSettings,
) -> Replayed:
    """A scheduler with the state of the parent's of its class. It may have moved, if the branch has added others."""
    config, built = trainer.lr_scheduler_configs[index], now.schedulers[index]
    old, new = ([i for i, each in enumerate(run.schedulers) if each[""] == built[""]] for run in (before, now))
    place = old[new.index(index)] if len(old) == len(new) else index if index in old else None
    state = {} if place is None else states[place]
    if place is not None and isinstance(config.scheduler, ReduceLROnPlateau):  # Its state holds its settings too.
        kept = {key: value for key, value in state.items() if before.schedulers[place].get(key) == built.get(key)}
        state = kept | {CUTS: cuts_in(state)}
    return Replayed(config.scheduler, state, place, config.interval, config.frequency)


def _replay(schedulers: list[Replayed], saved_groups: list[dict[str, Any]], saved: StageState) -> None:
    try:
        if caveat := replay(schedulers, saved_groups, {"step": saved.stages[-1].steps, "epoch": saved.epoch}):
            notice(caveat)
    except CannotReplay as error:
        names = " and ".join(type(each.scheduler).__name__ for each in schedulers)
        raise ConfigError(
            f"{names} cannot be played again with the new settings: {error.__cause__}. Leave the optimizer's "
            "settings as they were, or start from the weights alone, with start_from."
        ) from error
