"""`recompute`: submodules that keep only their inputs, and run again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainrig._errors import listed
from trainrig._lightning.patches import patched
from trainrig._plan.plan import StagePlan


@contextmanager
def recomputed(model: nn.Module, stage: StagePlan) -> Iterator[None]:
    """Only `forward` is replaced, so the keys of a checkpoint stay, and the module's hooks run once."""
    modules = {name: each for name, each in model.named_modules() if name}
    for index, pattern in enumerate(stage.keys.recompute):
        if not any(fnmatchcase(name, pattern) for name in modules):
            shallow = sorted(modules, key=lambda name: name.count("."))
            message = f"no submodule matches {pattern!r}. The submodules: {listed(shallow, 12)}."
            raise stage.error(message, "recompute", index)
    with ExitStack() as undo:
        for module in dict.fromkeys(_outermost(model, "", stage.keys.recompute)):
            undo.enter_context(patched(module, "forward", _recomputing(module)))
        # A Hugging Face layer would add its keys and values to the cache a second time.
        for config in (vars(each).get("config") for each in model.modules()):
            if getattr(config, "use_cache", None) is True:
                undo.enter_context(patched(config, "use_cache", False))
        yield


def _outermost(module: nn.Module, prefix: str, patterns: list[str]) -> Iterator[nn.Module]:
    """A list has no `forward`, and stands for its items."""
    for name, child in module.named_children():
        if not any(fnmatchcase(prefix + name, pattern) for pattern in patterns):
            yield from _outermost(child, f"{prefix}{name}.", patterns)
        elif type(child).forward is nn.Module.forward:
            yield from _outermost(child, "", ["*"])
        else:
            yield child


def _recomputing(module: nn.Module) -> MethodType:
    """A method, so that a copy of the module gets one that is bound to the copy."""
    patched_before = vars(module).get("forward")

    @wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = patched_before or partial(type(self).forward, self)
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        if not torch.compiler.is_compiling() and next(self.buffers(), None) is not None:
            run = _with_buffers_as_found(self, run)
        # torch looks for the device, whose generator it rewinds, among the positional arguments alone.
        hints = [each for each in kwargs.values() if isinstance(each, torch.Tensor)]
        return checkpoint(lambda *given: run(*given[: len(args)], **kwargs), *args, *hints, use_reentrant=False)

    return MethodType(forward, module)


def _with_buffers_as_found(module: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """The second pass works on copies, so that BatchNorm does not count a batch twice."""
    found = [
        (owner, name, each.clone()) for owner in module.modules() for name, each in owner.named_buffers(recurse=False)
    ]
    has_run = False

    def once_for_real(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        with ExitStack() as undo:
            if has_run:
                for owner, name, copy in found:
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, copy.clone())
            has_run = True
            return run(*args, **kwargs)

    return once_for_real
