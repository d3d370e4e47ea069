"""torch's schedulers, with their lengths and rates filled in from the run."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from typing_extensions import override

from trainrig import ConfigError


class HalfCosine(lr_scheduler.CosineAnnealingLR):
    """It stays at `eta_min` after `T_max`, where torch's rises again."""

    @override
    def get_lr(self) -> Any:
        return [self.eta_min] * len(self.optimizer.param_groups) if self.last_epoch > self.T_max else super().get_lr()


def cosine_annealing(
    optimizer: Optimizer, total_steps: int | None, T_max: int | None, eta_min: float
) -> lr_scheduler.LRScheduler:
    length = _length(T_max, total_steps)
    return (lr_scheduler.CosineAnnealingLR if length == total_steps else HalfCosine)(optimizer, length, eta_min)


def polynomial(
    optimizer: Optimizer, total_steps: int | None, total_iters: int | None, power: float
) -> lr_scheduler.LRScheduler:
    return lr_scheduler.PolynomialLR(optimizer, _length(total_iters, total_steps), power)


def constant(
    optimizer: Optimizer, total_steps: int | None, factor: float, total_iters: int | None
) -> lr_scheduler.LRScheduler:
    return lr_scheduler.ConstantLR(optimizer, factor, total_iters or total_steps or 2**62)


def linear_warmup(
    optimizer: Optimizer, total_steps: int | None, steps: int | None, start_factor: float | None
) -> lr_scheduler.LRScheduler:
    length = _length(steps, total_steps)

    def factor(count: int) -> float:
        if count >= length:
            return 1.0
        return (count + 1) / length if start_factor is None else start_factor + (1 - start_factor) * count / length

    return lr_scheduler.LambdaLR(optimizer, factor)


def one_cycle(
    optimizer: Optimizer,
    total_steps: int | None,
    max_lr: float | None,
    cycle_momentum: bool | None,
    **shape: Any,
) -> lr_scheduler.LRScheduler:
    return lr_scheduler.OneCycleLR(
        optimizer,
        _rates(optimizer, max_lr),
        _length(None, total_steps),
        cycle_momentum=_cycles(optimizer, cycle_momentum),
        **shape,
    )


def cyclic(
    optimizer: Optimizer,
    base_lr: float | None,
    max_lr: float | None,
    cycle_momentum: bool | None,
    **shape: Any,
) -> lr_scheduler.LRScheduler:
    high = _rates(optimizer, max_lr)
    low = [rate / 10 for rate in high] if base_lr is None else _rates(optimizer, base_lr)
    if any(one > other for one, other in zip(low, high, strict=True)):
        raise ConfigError("base_lr is above max_lr, which by default is the optimizer's rate.")
    return lr_scheduler.CyclicLR(optimizer, low, high, cycle_momentum=_cycles(optimizer, cycle_momentum), **shape)


def by_function(optimizer: Optimizer, lr_lambda: Any) -> lr_scheduler.LRScheduler:
    return lr_scheduler.LambdaLR(optimizer, _function(lr_lambda))


def multiplicative(optimizer: Optimizer, lr_lambda: Any) -> lr_scheduler.LRScheduler:
    return lr_scheduler.MultiplicativeLR(optimizer, _function(lr_lambda))


def on_plateau(optimizer: Optimizer, mode: Any, **settings: Any) -> lr_scheduler.LRScheduler:
    return lr_scheduler.ReduceLROnPlateau(optimizer, mode or "min", **settings)


def _length(given: int | None, total_steps: int | None) -> int:
    if (length := given or total_steps) is None:
        raise ConfigError("it needs the stage's length, and the data have none. Set max_steps, or its end.")
    return length


def _rates(optimizer: Optimizer, rate: float | None) -> list[float]:
    return [group["lr"] if rate is None else rate for group in optimizer.param_groups]


def _cycles(optimizer: Optimizer, given: bool | None) -> bool:
    return bool({"momentum", "betas"} & optimizer.defaults.keys()) if given is None else given


def _function(value: Any) -> Callable[[int], float] | list[Callable[[int], float]]:
    functions = value if isinstance(value, list) else [value]
    if not all(map(callable, functions)):
        raise ConfigError("lr_lambda should be a function, written as {ref: file.py:function}.")
    return functions if isinstance(value, list) else functions[0]
