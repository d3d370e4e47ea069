"""Logs the size of the gradient."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from trainrig import Step


class GradNorm(Callback):
    """The 2-norm over all that an optimizer is about to use: after unscaling, and before clipping."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not Step(trainer).is_logged:
            return
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if not gradients:  # The step was dropped, and Lightning would repeat the value before.
            gradients = [torch.tensor(torch.nan)]
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        norm = torch.stack([torch.linalg.vector_norm(each).float() for each in values]).norm()
        if hasattr(norm, "full_tensor"):  # Each rank has a shard.
            norm = norm.full_tensor()
        # A fused optimizer unscales by itself, later.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            norm = norm / scaler.get_scale()
        several = len(trainer.optimizers) > 1
        suffix = f"/optimizer{trainer.optimizers.index(optimizer)}" if several else ""
        pl_module.log(f"train/grad_norm{suffix}", norm, on_step=True, on_epoch=False)
