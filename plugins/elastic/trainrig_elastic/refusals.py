"""What would make the result depend on the number of processes. It is refused before the first weight changes."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainrig import ConfigError


def refusal(cause: str, fix: str) -> ConfigError:
    return ConfigError(f"strategy: elastic cannot give the same bits, as {cause}. {fix}, or use strategy: ddp.")


def check_module(trainer: Trainer) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise refusal("the module has manual optimization", "Return the loss from training_step")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise refusal("training_step reads its own batches", "Let it take a batch")
    averages = any(isinstance(each, StochasticWeightAveraging) for each in vars(trainer)["callbacks"])
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            raise refusal(f"{name} is a SyncBatchNorm, which pools the ranks' batches", "Use BatchNorm")
        if isinstance(layer, _BatchNorm) and averages:
            raise refusal("StochasticWeightAveraging ends with an epoch for BatchNorm", "Use the callback ema")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise refusal(f"{name} has sparse gradients", "Set sparse=False")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise refusal(f"{name} changes its weights as it looks them up", "Remove max_norm")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise refusal(f"{name} is lazy, so each rank would draw its own", "Give the layer its sizes")


def check_optimizers(trainer: Trainer) -> None:
    if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
        raise refusal("LBFGS computes a step's last batch again", "Take another optimizer")


def steering_metrics(trainer: Trainer, config: Mapping[str, Any]) -> set[str]:
    """Those that decide a learning rate, the end of a stage, or the weights that the next one starts from."""
    names = {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
    names |= {each.monitor for each in vars(trainer)["callbacks"] if isinstance(each, EarlyStopping)}
    if "best" in _starts(config):
        names |= {getattr(each, "monitor", None) for each in trainer.checkpoint_callbacks}
    return {name for name in names if name}


def _starts(config: Mapping[str, Any]) -> Iterator[object]:
    return (each.get("start_from") for each in (config, *(config.get("stages") or ())))


def steered_by_training(name: str) -> ConfigError:
    cause = f"{name} steers the run, and is logged in training, where each rank adds up only its own batches"
    return refusal(cause, "Monitor a validation metric")
