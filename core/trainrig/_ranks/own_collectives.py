"""Whether a user's code exchanges tensors between the ranks by itself. It may then need them to be of one shape.

An evaluation cannot be tried out first, so its code is read: from the hooks, through whatever they name. That finds
too much rather than too little.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from trainrig._base.errors import RunFailed
from trainrig._ranks.world import World

_COLLECTIVE = re.compile(r"all_?gather|all_?reduce|all_to_all|reduce_scatter|gather_(all|object)|broadcast_object")
_OF_TENSORS_TOO = {"gather", "scatter", "reduce", "broadcast", "send", "recv"}
"""These count only beside a name that leads to the ranks."""
_WAYS_TO_RANKS = {"strategy", "distributed", "dist"}
_KNOWN = {"torch", "torchmetrics", "lightning", "lightning_fabric", "pytorch_lightning", "numpy", "trainrig"}
_KNOWN |= sys.stdlib_module_names


def own_collective(holders: Iterable[object], hooks: Iterable[str]) -> str | None:
    """Where the hooks of these objects may come to one, such as "Net.test_step uses all_gather"."""
    things = [each for holder in holders for each in (holder, *getattr(holder, "__dict__", {}).values())]
    things += [module for each in things if isinstance(each, nn.Module) for module in each.modules()]
    methods: dict[str, list[object]] = {}
    for kind in {kind for each in things for kind in type(each).__mro__ if _is_users(kind)}:
        for name, member in vars(kind).items():
            methods.setdefault(name, []).append(member)
    names = [*hooks, "forward", "__call__", "update", "compute"]
    waiting = [member for name in names for member in methods.pop(name, ())]
    waiting += [each for each in things if isinstance(each, FunctionType)]  # As a LambdaCallback holds its hooks.
    seen: set[int] = set()
    while waiting:
        if id(thing := waiting.pop()) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, staticmethod | classmethod | property):
            waiting.append(thing.fget if isinstance(thing, property) else thing.__func__)
        elif isinstance(thing, type) and _is_users(thing):
            waiting += [*vars(thing).values(), *thing.__bases__]
        elif isinstance(thing, FunctionType):
            waiting.append(inspect.unwrap(thing))
            if _is_users(thing):
                used = _names_in(thing.__code__)
                named = list(_named_by(thing, used))
                if found := _collectives_among(used, named):
                    return f"{thing.__qualname__} uses {min(found)}"
                waiting += [*named, *(member for name in used for member in methods.pop(name, ()))]
    return None


def _is_users(thing: type | FunctionType) -> bool:
    return str(thing.__module__).partition(".")[0] not in _KNOWN


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _named_by(function: FunctionType, names: set[str]) -> Iterator[object]:
    """Its globals, and what it may take from those that are modules."""
    scopes, entered = [function.__globals__], set()
    while scopes:
        scope = scopes.pop()
        for each in [scope[name] for name in names if name in scope]:
            yield each
            if type(each) is ModuleType and each not in entered:
                entered.add(each)
                scopes.append(vars(each))


def _collectives_among(names: set[str], named: list[object]) -> set[str]:
    of_torch = [x.__name__ for x in named if type(x) is FunctionType and "torch.distributed" in str(x.__module__)]
    found = {name for name in (*names, *of_torch) if _COLLECTIVE.search(name)}
    return found | (_OF_TENSORS_TOO & (names if names & _WAYS_TO_RANKS else set(of_torch)))


@contextmanager
def refusing_unequal_gathers(world: World) -> Iterator[None]:
    """For one that the reading has missed: torch would abort or hang."""
    stock: Any = dist.all_gather

    def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Any = None, *more: Any, **named: Any) -> Any:
        is_alike = all(each.shape == tensor.shape for each in tensor_list)
        if is_alike and group in (None, dist.group.WORLD) and len(set(world.gather(tuple(tensor.shape)))) > 1:
            raise RunFailed(
                "the ranks gather tensors of different shapes, since this evaluation leaves out the samples that "
                "Lightning repeats to even them out. To keep those, give the loader a DistributedSampler yourself."
            )
        return stock(tensor_list, tensor, group, *more, **named)

    dist.all_gather = all_gather
    try:
        yield
    finally:
        dist.all_gather = stock
