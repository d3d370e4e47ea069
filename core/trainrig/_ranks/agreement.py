"""Stops a run whose ranks no longer have the same weights, before rank 0's are saved as if they were everyone's."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from trainrig._base.errors import RunFailed, listed
from trainrig._ranks.world import World
from trainrig._registry.contracts import FinishesGradients, KeepsParametersEqual

_BYTES_AT_A_SAVE = 2**26
_LARGE = 2**16
"""Entries. Smaller parameters are compared whole at every save."""
_ROUNDING = 1e-3
"""Relative to a parameter's largest entry: how far ranks on unlike hardware may be apart."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Agreement:
    """Compares a checksum of the bits. Of a large model each save takes the next rows, to keep its pause short."""

    def __init__(self, world: World, likely_cause: str | None = None) -> None:
        self._world, self._cause, self._turn = world, likely_cause, 0

    def gather(self, state: object, trainer: Trainer, step: int, *, is_thorough: bool) -> list[object]:
        """Each rank's `state`. The checksums travel with those, so that a save needs no further collective."""
        if self._world.size == 1 or not (parameters := kept_equal(trainer)):
            return self._world.gather(state)
        parts = 1 if is_thorough else 1 + sum(each.nbytes for each in parameters.values()) // _BYTES_AT_A_SAVE
        self._turn += 1
        chosen = [
            each.tensor_split(parts)[self._turn % parts] if each.numel() > _LARGE else each
            for each in parameters.values()
        ]
        states, checksums = zip(*self._world.gather((state, hash(tuple(_checksums(chosen))))), strict=True)
        if len(set(checksums)) > 1 and (parted := self._parted(parameters)):
            raise RunFailed(
                f"the ranks' weights differ at step {step}: {listed(parted, 3)}. No checkpoint was replaced. "
                f"{self._cause or _likely_cause(trainer.strategy)} If a parameter should differ, name it in the "
                "model's _ddp_params_and_buffers_to_ignore."
            )
        return list(states)

    def _parted(self, parameters: Mapping[str, Tensor]) -> list[str]:
        of_ranks = self._world.gather(dict(zip(parameters, _checksums(list(parameters.values())), strict=True)))
        names = dict.fromkeys(name for each in of_ranks for name in each)
        parted = [name for name in names if len({each.get(name) for each in of_ranks}) > 1]
        if len(set(self._world.gather(_arithmetic(parameters.values())))) == 1:
            return parted
        return [name for name in parted if not self._is_close(parameters.get(name))]

    def _is_close(self, own: Tensor | None) -> bool:
        """Other processors, or other numbers of threads, round an optimizer's step differently."""
        own = None if own is None else own.cpu()
        first = self._world.broadcast(own)
        is_close = own is not None and first is not None and own.shape == first.shape
        if own is not None and first is not None and is_close and own.numel():
            tolerance = max(_ROUNDING, 4 * torch.finfo(own.dtype).eps) if own.is_floating_point() else 0
            is_close = bool((own - first).abs().max() <= tolerance * first.abs().max())
        return not self._world.all_reduce_max(not is_close)[0]


def kept_equal(trainer: Trainer) -> dict[str, Tensor]:
    """The parameters that the strategy means to keep equal on all ranks, by name.

    DDP does, but for local SGD. Any strategy can say so itself, with the attribute `keeps_parameters_equal`.
    """
    strategy, module = trainer.strategy, trainer.lightning_module
    is_meant = strategy.keeps_parameters_equal if isinstance(strategy, KeepsParametersEqual) else None
    if is_meant is None:
        is_meant = isinstance(strategy.model, DistributedDataParallel) and not is_local_sgd(trainer)
    if not is_meant:
        return {}
    named: dict[str, Tensor] = dict(module.named_parameters())
    inside = set(map(id, named.values()))
    for number, optimizer in enumerate(trainer.optimizers):
        for index, each in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            if id(each) not in inside:
                named[f"parameter {index} of optimizer {number} (outside the module)"] = each
    # torch spells the name of one of the module's own parameters both with and without a leading dot.
    ignored = {name.removeprefix(".") for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ())}
    return {
        name: each.data
        for name, each in named.items()
        if name not in ignored and not getattr(each, "_ddp_ignored", False) and _is_ordinary(each)
    }


def is_local_sgd(trainer: Trainer) -> bool:
    """By torch's classes for it. They are told by name, so that a save need not import them."""
    strategy = trainer.strategy
    holders = (strategy, trainer.lightning_module, *vars(trainer)["callbacks"])
    things = [each for holder in holders for each in vars(holder).values()]
    things += [*trainer.optimizers, *(state for _, state in getattr(strategy.model, "_comm_hooks", ()))]
    names = {kind.__name__ for own_kind in set(map(type, things)) for kind in own_kind.__mro__}
    return not names.isdisjoint({"PostLocalSGDState", "PostLocalSGDOptimizer", "ModelAverager"})


def _is_ordinary(parameter: Tensor) -> bool:
    """Not a shard, nor a tensor whose values lie elsewhere."""
    if is_lazy(parameter) or type(parameter.data) is not Tensor:
        return False
    return parameter.layout == torch.strided and not (parameter.is_meta or parameter.is_quantized)


def _checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The host waits for the device once."""
    sums = []
    for tensor in tensors:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        integers = _INTEGERS[real.element_size()]
        total = real.view(integers).sum(dtype=integers)  # It wraps around. A wider sum would copy the tensor.
        sums.append(total.to(tensors[0].device))
    return torch.stack(sums).tolist()


def _arithmetic(parameters: Iterable[Tensor]) -> tuple[object, ...]:
    """What decides how this rank rounds."""
    if gpu := next((each.device for each in parameters if each.is_cuda), None):
        return (torch.cuda.get_device_name(gpu),)
    return torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


def _likely_cause(strategy: Strategy) -> str:
    by_hand = (
        "code that changes a weight or a gradient by a rank's own data or random numbers, or on one rank alone. "
        "Make the same change on every rank, or keep such a value in a buffer."
    )
    if not isinstance(strategy, DDPStrategy) or isinstance(strategy, FinishesGradients):
        return f"The likely cause is {by_hand}"
    return (
        f"{type(strategy).__name__} does not average the gradient of a parameter that was thawed or added during "
        "training, that lies outside the module, or that got it from loss.backward() or torch.autograd.grad under "
        f"manual optimization. Use strategy: ddp, which does. Another cause is {by_hand}"
    )
