"""Gives a resumed DistributedDataParallel the buckets that it had.

DDP regroups its buckets after its first backward pass, in the order in which the gradients came. With three or more
ranks the order of additions depends on a gradient's place in its bucket, so the first step after a resume would round
differently from the same step of an unbroken run.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel


@contextmanager
def fixed_buckets(order: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """A DistributedDataParallel that is built in this block regroups at once, as if its gradients came in this order.

    Its sums then round alike from the first step on. Parameters that are not given come last, and with none it stays
    as it is. The list that the block gets is filled with the parameters whose gradients it averages.
    """
    places, built = {id(each): at for at, each in enumerate(order)}, []
    reduced: list[nn.Parameter] = []
    cls: Any = DistributedDataParallel
    stock = cls._build_params_for_reducer

    def in_order(wrapper: DistributedDataParallel) -> tuple[list[nn.Parameter], list[bool]]:
        pairs = list(zip(*stock(wrapper), strict=True))
        if _regroups(wrapper) and any(id(each) in places for each, _ in pairs):
            built.append(wrapper)
            pairs.sort(key=lambda pair: places.get(id(pair[0]), len(places)))
        reduced.extend(each for each, _ in pairs)
        return [each for each, _ in pairs], [is_sparse for _, is_sparse in pairs]

    cls._build_params_for_reducer = in_order
    try:
        yield reduced
    finally:
        cls._build_params_for_reducer = stock
    for wrapper in built:
        wrapper.reducer._push_all_rebuilt_params()
        wrapper.reducer._rebuild_buckets()


def _regroups(wrapper: DistributedDataParallel) -> bool:
    """And whether that matters. When it searches for unused parameters, it never does."""
    searches = wrapper.find_unused_parameters and not wrapper.static_graph
    return dist.get_world_size(wrapper.process_group) > 2 and not searches


class GradientOrder:
    """Learns the order by which a wrapper regroups. It only looks on."""

    def __init__(self, wrapper: DistributedDataParallel, names: Sequence[str] | None) -> None:
        """`names` is the order that `fixed_buckets` has given it."""
        self._wrapper, self.names = wrapper, names
        self._passes = 0

    @property
    def is_halfway(self) -> bool:
        """A static graph takes its order from the second pass. No new wrapper can be made to go on from the first."""
        return self.names is None and self._passes > 0

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around each pass whose gradients are averaged."""
        if self.names is not None or not _regroups(self._wrapper):
            yield
            return
        came: list[str] = []
        with ExitStack() as hooks:
            for name, each in self._wrapper.module.named_parameters():
                if each.requires_grad:
                    node = get_gradient_edge(each).node
                    hooks.enter_context(node.register_hook(partial(lambda name, *_: came.append(name), name)))
            yield
        self._passes += 1
        if self._passes > self._wrapper.static_graph:
            self.names = list(dict.fromkeys(reversed(came)))[::-1]  # The last time counts.
