"""The hooks that the user's code has registered on modules and their parameters."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

_OF_MODULES = {
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_forward_hooks": "register_forward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
}
_OF_TENSORS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}
_OPTIONS = ("with_kwargs", "always_called")


class Hook(NamedTuple):
    id: int
    """That of its handle."""
    target: Any
    table: str
    function: Any

    @property
    def options(self) -> dict[str, bool]:
        found = [name for name in _OPTIONS if self.id in getattr(self.target, f"{self.table}_{name}", ())]
        return {name.removesuffix("ed"): True for name in found}


def users_hooks(modules: Iterable[torch.nn.Module]) -> Iterator[Hook]:
    """Not torch's own, as for pruning, nor ours."""
    for module in modules:
        tables: list[tuple[Any, str]] = [(module, name) for name in _OF_MODULES]
        tables += [(each, name) for each in module._parameters.values() for name in _OF_TENSORS]
        for target, table in tables:
            for key, function in (getattr(target, table, None) or {}).items():
                origin = str(getattr(getattr(function, "func", function), "__module__", ""))
                if not origin.startswith(("torch.", "trainrig")):
                    yield Hook(key, target, table, function)


def register(target: Any, table: str, function: Any, options: dict[str, bool]) -> RemovableHandle:
    if isinstance(target, torch.nn.Module):
        return getattr(target, _OF_MODULES[table])(function, **options)  # type: ignore[no-any-return]
    was_frozen = not target.requires_grad  # torch refuses a hook then, and what is frozen is restored later.
    handle: RemovableHandle = getattr(target.requires_grad_(True), _OF_TENSORS[table])(function)
    target.requires_grad_(not was_frozen)
    return handle


def is_alike(one: Any, other: Any) -> bool:
    """Whether two hooks run the same code."""
    codes = [getattr(getattr(each, "func", each), "__code__", type(each)) for each in (one, other)]
    return codes[0] is codes[1]
