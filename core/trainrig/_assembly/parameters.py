"""Picks parameters by name: to freeze them, and to give them their own learning rate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from trainrig._assembly.construct import build, target_of
from trainrig._assembly.plain import PlainModule
from trainrig._errors import listed
from trainrig._plan.plan import StagePlan
from trainrig._plan.slots import Slot
from trainrig._registry.contracts import RunInfo

_NOT_WITH_FUSED = ("fused", "foreach", "differentiable", "capturable")


def named_parameters(module: LightningModule) -> dict[str, nn.Parameter]:
    """Under the names that the user knows: a plain model's own, and `loss.` before those of its loss."""
    prefix = "model." if isinstance(module, PlainModule) else ""
    return {name.removeprefix(prefix): parameter for name, parameter in module.named_parameters()}


def frozen_by(stage: StagePlan, module: LightningModule) -> list[nn.Parameter]:
    parameters = named_parameters(module)
    names = {
        name
        for index, pattern in enumerate(stage.keys.freeze)
        for name in _matching(pattern, parameters, stage, "freeze", index)
    }
    if names and all(name in names or not each.requires_grad for name, each in parameters.items()):
        raise stage.error("this freezes every parameter, which leaves nothing to train.", "freeze")
    return [parameters[name] for name in names]


@contextmanager
def training_modes(stage: StagePlan, module: LightningModule) -> Iterator[None]:
    """Freeze for one stage. Fully frozen submodules go into eval mode, so that their statistics hold too."""
    newly_frozen = [parameter for parameter in frozen_by(stage, module) if parameter.requires_grad]
    for parameter in newly_frozen:
        parameter.requires_grad_(False)
    is_plain = isinstance(module, PlainModule)
    if is_plain:
        module.train()
    modes = [(each, each.training) for each in module.modules()]
    ours = set(newly_frozen)
    for submodule, _ in modes:
        own = list(submodule.parameters())
        if own and not any(each.requires_grad for each in own) and (is_plain or ours.intersection(own)):
            submodule.eval()
    changed = [(each, mode) for each, mode in modes if each.training != mode]
    try:
        yield
    finally:
        for parameter in newly_frozen:
            parameter.requires_grad_(True)
        for submodule, mode in changed:
            submodule.training = mode


def build_optimizer(
    slot: Slot, stage: StagePlan, module: LightningModule, run: RunInfo, roots: Sequence[Path], may_fuse: bool
) -> torch.optim.Optimizer:
    parameters = named_parameters(module)
    rules = stage.keys.optimizer.groups if stage.keys.optimizer else []
    matches = [
        _matching(rule.match, parameters, stage, "optimizer", "groups", index, "match")
        for index, rule in enumerate(rules)
    ]
    frozen = set(frozen_by(stage, module))
    members: dict[tuple[int, ...], list[nn.Parameter]] = {(): []}
    for name, parameter in parameters.items():
        if parameter not in frozen:
            members.setdefault(tuple(i for i, names in enumerate(matches) if name in names), []).append(parameter)
    members = {key: group for key, group in members.items() if group}
    if not members:
        raise stage.error("this model has no parameters to train.", "model")

    params: list[Any] = [{"params": group} for group in members.values()] if rules else members[()]
    supplied = {"params": lambda: params, "run": lambda: run}
    if may_fuse and _can_fuse(slot, [each for group in members.values() for each in group]):
        supplied["fused"] = lambda: True
    optimizer: torch.optim.Optimizer = build(slot, roots, **supplied)
    for key, group in zip(members if rules else (), optimizer.param_groups, strict=False):
        group["name"] = "+".join(rules[index].match for index in key) or "default"
        for index in key:
            scale_rates(group, rules[index].lr_mult)
            if rules[index].weight_decay_mult != 1 and "weight_decay" not in group:
                raise stage.error(f"{slot.name} has no weight decay.", "optimizer", "groups", index)
            if "weight_decay" in group:
                group["weight_decay"] *= rules[index].weight_decay_mult
    return optimizer


def scale_rates(group: dict[str, Any], factor: float) -> None:
    """Scale a group's learning rate. `lr_mult` lets schedulers with absolute rates do the same."""
    group["lr_mult"] = group.get("lr_mult", 1.0) * factor
    for key in ("lr", "initial_lr", "max_lr", "min_lr"):
        if key in group:
            group[key] = group[key] * factor


def _can_fuse(slot: Slot, parameters: list[nn.Parameter]) -> bool:
    return (
        target_of(slot) in (torch.optim.Adam, torch.optim.AdamW)
        and not any(slot.args.get(name) for name in _NOT_WITH_FUSED)
        and all(
            type(each) is nn.Parameter
            and each.dtype == torch.float32
            and each.device.type in ("cpu", "cuda")
            and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
            for each in parameters
        )
    )


def _matching(pattern: str, parameters: dict[str, nn.Parameter], stage: StagePlan, *key: Any) -> set[str]:
    """A pattern that names a submodule covers everything in it."""
    found = {name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
    if not found:
        raise stage.error(f"no parameter matches {pattern!r}. The parameters: {listed(parameters, 12)}.", *key)
    return found
