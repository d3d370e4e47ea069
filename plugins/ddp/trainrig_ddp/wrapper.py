"""torch's DistributedDataParallel, for a set of parameters that may change and a run that may be resumed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Wrapper(DistributedDataParallel):
    reduced: list[nn.Parameter]
    """The parameters whose gradients the reducer averages."""
    sparse: set[nn.Parameter]

    def __init__(self, module: nn.Module, **options: Any) -> None:
        # DDP regroups its buckets after its first backward pass, and with three or more ranks the order of additions
        # depends on a gradient's place in its bucket. The first step after a resume would then round differently.
        # So we have it regroup at once. When it searches for unused parameters, it never regroups.
        searches = options["find_unused_parameters"] and not options["static_graph"]
        self._regroups_at_once = dist.get_world_size() > 2 and not searches
        super().__init__(module, **options)
        if self._regroups_at_once:
            self.reducer._push_all_rebuilt_params()
            self.reducer._rebuild_buckets()

    def _build_params_for_reducer(self) -> tuple[list[nn.Parameter], list[bool]]:
        parameters, are_sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        self.reduced = list(parameters)
        self.sparse = {each for each, is_sparse in zip(parameters, are_sparse, strict=True) if is_sparse}
        step = -1 if self._regroups_at_once else 1  # The last layers get their gradients first.
        return parameters[::step], are_sparse[::step]

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """torch refuses SyncBatchNorm on a CPU, where batch_norm.py makes it work."""

    def retire(self) -> list[tuple[Any, Any]]:
        """Let go of the parameters. Gives each communication hook with its state, for the next wrapper."""
        self.reducer._remove_autograd_hooks()
        del self.reducer, self.logger  # They hold the nodes that accumulate gradients, which remember a shape.
        return list(self._comm_hooks)


@contextmanager
def thawed(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    frozen = [each for each in parameters if not each.requires_grad]
    for each in frozen:
        each.requires_grad_(True)
    try:
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)
