"""What Lightning's checkpoint lacks for an exact resume."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from trainrig._assembly.parameters import named_parameters
from trainrig._assembly.ranks import metric_state, set_metric_state
from trainrig._assembly.schedules import replaying
from trainrig._terminal import notice

_LENGTHS = ("total_steps", "T_max", "total_iters")


def module_state(module: LightningModule) -> dict[str, Any]:
    """One rank's state that a state dict leaves out."""
    modules, parameters = dict(module.named_modules()), dict(module.named_parameters())
    # With manual optimization, gradients may be on their way to a later step.
    pending = {} if module.automatic_optimization else {k: p.grad for k, p in parameters.items() if p.grad is not None}
    return {
        "in_eval_mode": [name for name, each in modules.items() if not each.training],
        "frozen": [name for name, each in parameters.items() if not each.requires_grad],
        "metrics": {name: metric_state(m) for name, m in modules.items() if isinstance(m, Metric) and m.update_called},
        "gradients": move_data_to_device(pending, "cpu") if pending else {},
    }


def restore_module_state(module: LightningModule, state: Mapping[str, Any], *, own: bool) -> None:
    """`own` is false for a rank that borrows another's state, after the number of ranks has changed."""
    in_eval_mode, frozen = set(state["in_eval_mode"]), set(state["frozen"])
    for name, each in module.named_modules():
        each.training = name not in in_eval_mode
        if own and isinstance(each, Metric) and name in state["metrics"]:
            set_metric_state(each, state["metrics"][name])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
        if name in state["gradients"]:
            parameter.grad = state["gradients"][name].to(parameter.device, copy=True)


def optimized_names(trainer: Trainer) -> list[list[str | None]]:
    """For each optimizer, the name of the parameter at each index of its state."""
    names = {parameter: name for name, parameter in named_parameters(trainer.lightning_module).items()}
    return [[names.get(p) for group in each.param_groups for p in group["params"]] for each in trainer.optimizers]


def carry_optimizer_state(trainer: Trainer, states: list[Any], names: list[list[str | None]]) -> None:
    """Give each parameter the state that it had in the stage before. The settings are this stage's."""
    parameters = named_parameters(trainer.lightning_module)
    for optimizer, now, saved, before in zip(trainer.optimizers, optimized_names(trainer), states, names, strict=False):
        by_name = {before[index]: state for index, state in saved["state"].items()}
        kept = {
            index: copy.deepcopy(by_name[name])
            for index, name in enumerate(now)
            if name is not None and name in by_name and _fits(by_name[name], parameters[name])
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": kept})


def _fits(state: Mapping[str, Any], parameter: torch.Tensor) -> bool:
    tensors = [value for value in state.values() if isinstance(value, torch.Tensor)]
    return all(each.shape == parameter.shape for each in tensors if each.numel() >= parameter.numel() > 1)


class OwnSchedules:
    """A LightningModule's own schedulers, whose saved state would silently undo a change of the stage's length."""

    def __init__(self, trainer: Trainer) -> None:
        self._fresh: list[tuple[Any, dict[str, Any], list[dict[str, Any]]]] = [
            (
                config.scheduler,
                copy.deepcopy(config.scheduler.state_dict()),
                [
                    {k: v for k, v in group.items() if k != "params"}
                    for group in config.scheduler.optimizer.param_groups
                ],
            )
            for config in trainer.lr_scheduler_configs
            if any(hasattr(config.scheduler, key) for key in _LENGTHS)
        ]

    def stretch(self) -> None:
        """Call it after their saved state is loaded."""
        for scheduler, fresh, groups in self._fresh:
            key = next(key for key in _LENGTHS if hasattr(scheduler, key))
            old, new, taken = getattr(scheduler, key), fresh.get(key), scheduler.last_epoch
            if new is None or old == new:
                continue
            if new <= taken:
                notice(f"{type(scheduler).__name__} keeps its {key} of {old}: it has passed the new one, {new}.")
                continue
            notice(f"{type(scheduler).__name__} is stretched from a {key} of {old} to {new}.")
            scheduler.load_state_dict(fresh)
            for group, settings in zip(scheduler.optimizer.param_groups, groups, strict=False):
                group.update(settings)
            with replaying():
                for _ in range(taken):
                    scheduler.step()
