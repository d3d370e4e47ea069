"""What cannot work on a sharded model, found before training."""

from collections.abc import Iterator, Sequence

import torch
from lightning.pytorch import Callback, LightningModule, callbacks
from torch import nn
from torch.distributed.tensor import DTensor

from trainrig import ConfigError
from trainrig_ddp.parameters import optimized_by

_CALLBACKS: dict[type, str] = {
    callbacks.StochasticWeightAveraging: "copies the whole model. Use the callback ema",
    callbacks.WeightAveraging: "copies the whole model. Use the callback ema",
    callbacks.ModelPruning: "replaces the weights of whole layers. Remove it",
    callbacks.BaseFinetuning: "thaws weights within a stage. Use stages, with freeze",
    callbacks.LearningRateFinder: "saves and restores the whole state. Use engine sweep",
    callbacks.BatchSizeFinder: "would run out of memory on one rank and leave the others waiting. Set data.batch_size",
}
_OPTIMIZERS = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.SparseAdam)


def check_model(module: LightningModule, model: nn.Module, in_use: Sequence[Callback], *, trains: bool) -> None:
    """`model` is the user's own, whose names they know."""
    problems = list(_of_parameters(module, "" if model is module else "model."))
    if trains:
        problems += _of_training(module, model, in_use)
    if problems:
        raise ConfigError(*(f"strategy: under fsdp, {each}, or strategy: ddp." for each in problems))


def check_optimizers(optimizers: Sequence[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, _OPTIMIZERS):
            raise ConfigError(f"strategy: fsdp gives an optimizer parts of weights, and {name} needs them whole.")
        if not all(isinstance(each, DTensor) for each in optimized_by([optimizer])):
            raise ConfigError(
                f"strategy: fsdp has replaced the model's parameters, and {name} has others, which would never train. "
                "In configure_optimizers, take them from the model, not from a list that was made earlier."
            )


def _of_parameters(module: nn.Module, prefix: str) -> Iterator[str]:
    found: dict[str, list[str]] = {}
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            problem = "{} must have a shape before the first batch. Use layers that are not lazy"
        elif parameter.dim() == 0:
            problem = "a scalar cannot be sharded, as {} is. Use the shape (1,)"
        elif parameter.is_meta:
            problem = (
                "{} would have no values. Use an ordinary constructor, which fsdp runs in parts, and no meta device"
            )
        elif type(parameter) is nn.Parameter and not parameter.is_contiguous():
            problem = "weights must be contiguous, unlike {}. Use no channels_last"
        else:
            continue
        found.setdefault(problem, []).append(name.removeprefix(prefix))
    for problem, names in found.items():
        yield problem.format(names[0] + (f" (and {len(names) - 1} more)" if names[1:] else ""))


def _of_training(module: LightningModule, model: nn.Module, in_use: Sequence[Callback]) -> Iterator[str]:
    if not module.automatic_optimization:
        yield "the weights are gathered for all of training_step, so it cannot take steps. Use automatic optimization"
    for name, each in model.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and (each.sparse or each.max_norm is not None):
            yield f"{name} can have neither sparse gradients nor a max_norm. Use a plain embedding"
    for callback in in_use:
        for kind, reason in _CALLBACKS.items():
            if isinstance(callback, kind):
                yield f"{type(callback).__name__} cannot work, as it {reason}"
