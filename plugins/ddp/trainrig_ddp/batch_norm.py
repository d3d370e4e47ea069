"""BatchNorm with the statistics of all ranks' samples, on any device."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


class BatchNormPool:
    """A layer keeps its class and runs its own `forward`. Only its call of `batch_norm` is answered here.

    So subclasses work, as do `momentum=None` and the like, and a state dict has the keys that it had.
    """

    def __init__(self, trainer: Trainer | None = None) -> None:
        self._trainer = trainer
        self._replaced: dict[nn.Module, Callable[..., Any] | None] = {}

    def __deepcopy__(self, memo: object) -> "BatchNormPool":
        return self  # A copy of the model, such as a teacher, is pooled like the original.

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchNormPool, ()

    def add(self, module: nn.Module, *, every_layer: bool) -> None:
        """Without `every_layer`, only the layers that are torch's SyncBatchNorm."""
        for layer in module.modules():
            is_torchs = isinstance(layer, nn.SyncBatchNorm)
            if is_torchs and layer.process_group is not None:
                continue
            own = vars(layer).get("forward")
            is_pooled = isinstance(own, partial) and own.func is _forward and own.args[0] is self
            if (is_torchs or (every_layer and isinstance(layer, _BatchNorm))) and not is_pooled:
                is_stock = type(layer).forward is nn.SyncBatchNorm.forward
                self._replaced[layer] = own
                forward = MethodType(_BatchNorm.forward, layer) if is_stock else layer.forward
                vars(layer)["forward"] = partial(_forward, self, layer, forward)

    def close(self) -> None:
        for layer, own in self._replaced.items():
            if own is None:
                vars(layer).pop("forward", None)
            else:
                vars(layer)["forward"] = own
        self._trainer, self._replaced = None, {}

    @property
    def is_open(self) -> bool:
        """Only within a training step are all ranks known to call the model alike."""
        if self._trainer is None or not self._trainer.training:
            return False
        batches: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
        return bool(batches.started > batches.processed)

    @property
    def is_filler(self) -> bool:
        """Whether this rank has no samples for the step, and runs a batch only to take part in the collectives."""
        return getattr(self._trainer, "is_filler_step", False)


def _forward(pool: BatchNormPool, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _pooled_forward(pool, forward, args, kwargs) if layer.training else forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pooled_forward(pool: BatchNormPool, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not pool.is_open:
        return forward(*args, **kwargs)
    with _Pooling(pool.is_filler):
        return forward(*args, **kwargs)


class _Pooling(TorchFunctionMode):
    def __init__(self, is_filler: bool) -> None:
        self._is_filler = is_filler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})  # `batch_norm` passes its first three arguments by position, and the rest by name.
        if function is not functional.batch_norm or not kwargs["training"]:
            return function(*args, **kwargs)
        del kwargs["training"]
        normalise = _with_cuda_kernels if args[0].is_cuda else _on_any_device
        return normalise(self._is_filler, *args, **kwargs)


def _on_any_device(
    is_filler: bool,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    dims, by_channel = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    own_count = 0 if is_filler else x.numel() // x.shape[1]
    if own_count:
        own_variance, own_mean = torch.var_mean(wide, dims, correction=0)
    else:  # Zeros that depend on the input, so that this rank joins the collective of the backward pass too.
        own_variance = own_mean = wide[:0].sum(dims)
    counts, means, variances = _Gathered.apply(  # type: ignore[no-untyped-call]
        torch.stack([torch.full_like(own_mean, own_count), own_mean, own_variance])
    ).unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        # Through `data`, as torch's kernel does it: a pass in eval mode may have kept them for its backward pass.
        for running, value in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            running.data.copy_(torch.where(count > 1, running.to(value).lerp(value.detach(), momentum), running))
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    y: Tensor = (wide - mean.view(by_channel)) * scale.view(by_channel)
    return (y if bias is None else y + bias.view(by_channel)).to(x.dtype)


def _with_cuda_kernels(
    is_filler: bool, x: Tensor, *running: Tensor | None, weight: Any, bias: Any, momentum: float, eps: float
) -> Tensor:
    """What torch's SyncBatchNorm runs. It is faster, and takes an empty batch."""
    y: Tensor = SyncBatchNorm.apply(
        x[:0] if is_filler else x, weight, bias, *running, eps, momentum, dist.group.WORLD, dist.get_world_size()
    )
    return (functional.layer_norm(x, x.shape[1:]) + y.sum()).to(x.dtype) if is_filler else y


class _Gathered(torch.autograd.Function):
    """All ranks' tensors, stacked."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        slots = own.new_zeros(dist.get_world_size(), *own.shape)
        slots[dist.get_rank()] = own
        dist.all_reduce(slots)
        return slots

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _Scattered.apply(gradient)  # type: ignore[no-untyped-call]


class _Scattered(torch.autograd.Function):
    """This rank's row of the sum over all ranks. Each of the two is the other's gradient, as a penalty needs."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        dist.all_reduce(total := rows.clone(memory_format=torch.contiguous_format))
        return total[dist.get_rank()].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _Gathered.apply(gradient)  # type: ignore[no-untyped-call]
