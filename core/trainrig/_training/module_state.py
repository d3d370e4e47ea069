"""What a module's `state_dict` lacks for an exact resume."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from trainrig._distributed.metrics import metric_state, set_metric_state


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
