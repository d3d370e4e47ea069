"""Which parameters the ranks share. Training may add to them, replace them, thaw and freeze them."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from trainrig import RunFailed

IGNORED = "_ddp_params_and_buffers_to_ignore"
_OUTSIDE = "an optimizer's parameter outside the module"


def optimized_by(optimizers: Sequence[Optimizer]) -> Iterator[nn.Parameter]:
    return (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])


class SharedParameters:
    """Those of the module and those of its optimizers, but for the ones that DDP is told to ignore."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._looks: list[object] = []
        self.in_module: dict[str, nn.Parameter] = {}
        self.all: list[nn.Parameter] = []
        self.changes = 0
        """How often `update` has found any."""
        self._ignored: set[nn.Parameter] = set()
        self._shapes = {each: each.shape for each in module.parameters()}
        """Of those that are equal on all ranks. DDP's constructor sees to the first ones."""

    def update(self, optimizers: Sequence[Optimizer]) -> None:
        """Look again. All ranks must call it, because a new parameter starts from rank 0's values."""
        named, optimized = list(self._module.named_parameters()), list(optimized_by(optimizers))
        looks: list[object] = [(name, id(each), each.requires_grad, each.shape) for name, each in named]
        looks += map(id, optimized)
        if looks == self._looks:
            return
        self._looks, self.changes = looks, self.changes + 1

        # torch spells the name of one of the module's own parameters both with and without a leading dot.
        ignored = {name.removeprefix(".") for name in getattr(self._module, IGNORED, ())}
        self.in_module = {name: each for name, each in named if name not in ignored}
        self._ignored = {each for name, each in named if name in ignored}
        inside = {each for _, each in named}
        outside = [each for each in optimized if each not in inside and not self.ignores(each)]
        names = {each: name for name, each in self.in_module.items()} | dict.fromkeys(outside, _OUTSIDE)
        self.all = list(names)
        if new := [each for each in self.all if self._shapes.get(each) != each.shape]:
            require_alike(
                [f"{names[each]} {tuple(each.shape)}" for each in new],
                "add or replace",
                "Make the same change on every rank.",
            )
            for each in new:
                dist.broadcast(values := each.detach().to(self._device).contiguous(), src=0)
                each.data.copy_(values)
        self._shapes = {each: each.shape for each in self.all}

    def ignores(self, parameter: nn.Parameter) -> bool:
        return parameter in self._ignored or getattr(parameter, "_ddp_ignored", False)


def require_alike(names: list[str], verb: str, fix: str) -> None:
    """All ranks must call it."""
    of_ranks: list[list[str]] = [[]] * dist.get_world_size()
    dist.all_gather_object(of_ranks, names)
    for rank, others in enumerate(of_ranks):
        if others != of_ranks[0]:
            odd = sorted(set(others) ^ set(of_ranks[0])) or others
            raise RunFailed(f"ranks 0 and {rank} do not {verb} the same parameters: {', '.join(odd[:3])}. {fix}")
