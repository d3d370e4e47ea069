"""The base of a data-parallel strategy of your own, which decides how the ranks' gradients become one."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from trainrig import ConfigError
from trainrig_ddp.strategy import DdpStrategy


class DataParallelStrategy(DdpStrategy):
    """Override `exchange`. All else is as under `ddp`. A `state_dict` is saved and loaded for each rank."""

    def __init__(self, *, timeout: float = 1800, backend: str | None = None, max_restarts: int = 0) -> None:
        """These are the `LaunchOptions`."""
        super().__init__(timeout=timeout, backend=backend, max_restarts=max_restarts)
        self._first_hooks = [(noop_hook, None)]  # DDP's reducer then leaves each rank its own gradients.

    def exchange(self, gradients: dict[str, Tensor]) -> None:
        """Change this rank's gradients in place to those that the optimizer is to get, which are equal on all ranks.

        All ranks call it once for each step, after accumulation and before clipping. They get the same names in the
        same order: those of the parameters that any rank has a gradient for. This version takes the mean.
        """
        for gradient in gradients.values():
            dist.all_reduce(gradient.div_(self.world_size))

    def configure_ddp(self) -> None:
        if not self._module.automatic_optimization:
            raise ConfigError(
                f"{type(self).__name__} exchanges the gradients once for each step, and under manual optimization it "
                "cannot tell when they are complete. Use strategy: ddp."
            )
        super().configure_ddp()

    def finish_gradients(self) -> None:
        assert self._wrapper is not None
        is_complete = self._gradients.is_expected
        super().finish_gradients()
        if not is_complete:
            return
        if sparse := self._wrapper.sparse:
            self._gradients.average(lambda each: each in sparse)
        reduced = set(self._wrapper.reduced) - sparse
        with torch.no_grad():
            self._exchange_unscaled({name: each for name, each in self._shared.in_module.items() if each in reduced})

    def _exchange_unscaled(self, parameters: dict[str, torch.nn.Parameter]) -> None:
        """Under `16-mixed`, the scale changes, and a step that overflows on any rank is skipped on all."""
        scaler: Any = getattr(self.precision_plugin, "scaler", None)
        own = [each.grad for each in parameters.values() if each.grad is not None]
        has_overflowed = bool(scaler and own) and not torch.stack([each.isfinite().all() for each in own]).all()
        flags = [has_overflowed, *(each.grad is not None for each in parameters.values())]
        dist.all_reduce(agreed := torch.tensor(flags, dtype=torch.int32, device=self.root_device), dist.ReduceOp.MAX)
        has_overflowed, *are_used = agreed.tolist()
        gradients = {}
        for (name, parameter), is_used in zip(parameters.items(), are_used, strict=True):
            if is_used:
                gradients[name] = parameter.grad = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                )
        scale = scaler.get_scale() if scaler else 1.0
        if has_overflowed:
            for gradient in gradients.values():
                gradient.fill_(math.inf)
        elif gradients:
            _multiply(gradients, 1 / scale)
            self.exchange(exchanged := dict(gradients))
            for name, gradient in gradients.items():  # It may have put a new tensor under the name.
                if exchanged[name] is not gradient:
                    gradient.copy_(exchanged[name])
            _multiply(gradients, scale)


def _multiply(gradients: dict[str, Tensor], factor: float) -> None:
    for gradient in gradients.values() if factor != 1 else ():
        gradient.mul_(factor)
