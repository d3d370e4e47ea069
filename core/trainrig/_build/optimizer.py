"""Builds the config's optimizer, with its parameter groups."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from trainrig._build.construct import build
from trainrig._build.parameters import Patterns, named_parameters
from trainrig._build.rates import scale_rates
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.slots import Slot, default_optimizer
from trainrig._ranks.shards import local
from trainrig._registry.contracts import RunInfo

_NOT_WITH_FUSED = ("fused", "foreach", "differentiable", "capturable")


def optimizer_slot(plan: Plan, stage: StagePlan, model: nn.Module) -> Slot | None:
    """None where the LightningModule's own `configure_optimizers` is used."""
    has_own = isinstance(model, LightningModule) and is_overridden("configure_optimizers", model)
    if has_own and stage.optimizer and stage.optimizer.is_default:
        raise stage.optimizer.origin.error(
            f"{type(model).__name__} configures its own optimizer, which these settings do not reach. Set them "
            f"among the model's arguments (model.args.KEY=VALUE), or replace it: optimizer={stage.optimizer.name}"
        )
    if has_own or stage.optimizer:
        return stage.optimizer
    return default_optimizer(plan.registry, stage.tree.origin.child("optimizer"))


def build_optimizer(
    slot: Slot,
    stage: StagePlan,
    trainer: Trainer,
    run: RunInfo,
    roots: Sequence[Path],
    may_fuse: bool,
) -> torch.optim.Optimizer:
    patterns = Patterns(stage, trainer.lightning_module)
    rules = stage.keys.optimizer.groups if stage.keys.optimizer else []
    matches = [patterns.matching(rule.match, "optimizer", "groups", index, "match") for index, rule in enumerate(rules)]
    frozen = patterns.frozen()
    parameters = [each for each in named_parameters(trainer.lightning_module).values() if each not in frozen]
    # Such a callback adds what it has frozen as a group of its own, when it thaws it.
    has_finetuning = any(isinstance(each, BaseFinetuning) for each in vars(trainer)["callbacks"])
    members: dict[tuple[int, ...], list[nn.Parameter]] = {(): []}
    for parameter in parameters:
        if parameter.requires_grad or not has_finetuning:
            members.setdefault(tuple(i for i, found in enumerate(matches) if parameter in found), []).append(parameter)
    members = {key: group for key, group in members.items() if group}
    if not members:
        raise stage.error("this model has no parameters to train.", "model")

    params: list[Any] = [{"params": group} for group in members.values()] if rules else members[()]
    supplied = {"params": lambda: params, "run": lambda: run}
    if may_fuse and _can_fuse(slot, parameters):
        supplied["fused"] = lambda: True
    optimizer: torch.optim.Optimizer = build(slot, roots, **supplied)
    for key, group in zip(members if rules else (), optimizer.param_groups, strict=False):
        group["name"] = "+".join(rules[index].match for index in key) or "default"
        for index in key:
            if rules[index].lr_mult != 1 and group.get("lr") is None:
                raise stage.error(f"{slot.name} has no learning rate. Give it one.", "optimizer", "groups", index)
            scale_rates(group, rules[index].lr_mult)
            if rules[index].weight_decay_mult != 1 and "weight_decay" not in group:
                raise stage.error(f"{slot.name} has no weight decay.", "optimizer", "groups", index)
            if "weight_decay" in group:
                group["weight_decay"] *= rules[index].weight_decay_mult
    _let_groups_take_over(optimizer, {each for each in parameters if not each.requires_grad})
    return optimizer


def _let_groups_take_over(optimizer: torch.optim.Optimizer, frozen: set[nn.Parameter]) -> None:
    """Whoever has frozen parameters may thaw them in place, or add them as a group, which torch would refuse."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        param_group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
        moved = frozen.intersection(each[1] if isinstance(each, tuple) else each for each in param_group["params"])
        frozen.difference_update(moved)
        for group in optimizer.param_groups:
            group["params"] = [each for each in group["params"] if each not in moved]
        add(param_group)

    if frozen:
        vars(optimizer)["add_param_group"] = add_param_group


def _can_fuse(slot: Slot, parameters: list[nn.Parameter]) -> bool:
    return (
        slot.load() in (torch.optim.Adam, torch.optim.AdamW)
        and not any(slot.args.get(name) for name in _NOT_WITH_FUSED)
        and all(
            (type(each) is nn.Parameter or type(local(each)) is torch.Tensor)
            and each.dtype == torch.float32
            and each.device.type in ("cpu", "cuda")
            and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
            for each in parameters
        )
    )
