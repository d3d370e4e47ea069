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

from trainrig._base.errors import ConfigError, listed
from trainrig._build.forward_state import ForwardState, generators_reached, held_by_arguments
from trainrig._config.plan.plan import StagePlan
from trainrig._lightning.patches import patched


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
        names = {module: name for name, module in modules.items()}
        for module in dict.fromkeys(_outermost(model, "", stage.keys.recompute)):
            undo.enter_context(patched(module, "forward", _recomputing(module, names[module])))
        # A Hugging Face layer would keep its keys and values in a cache, which costs the memory that we save.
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


def _recomputing(module: nn.Module, name: str) -> MethodType:
    """A method, so that a copy of the module gets one that is bound to the copy."""
    patched_before = vars(module).get("forward")
    generators = generators_reached(module)

    @wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = patched_before or partial(type(self).forward, self)
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        run = _repeatable(self, name, run, generators)
        # torch looks for the device, whose generator it rewinds, among the positional arguments alone.
        hints = [each for each in kwargs.values() if isinstance(each, torch.Tensor)]
        return checkpoint(lambda *given: run(*given[: len(args)], **kwargs), *args, *hints, use_reentrant=False)

    return MethodType(forward, module)


def _repeatable(module: nn.Module, name: str, run: Callable[..., Any], generators: list[Any]) -> Callable[..., Any]:
    """The second pass starts from the state that the first found, and leaves no trace."""
    found: list[ForwardState] = []

    def repeated(*args: Any, **kwargs: Any) -> Any:
        # Asked here, because a submodule that cannot be compiled as one graph runs uncompiled, and twice.
        if torch.compiler.is_compiling():
            return run(*args, **kwargs)
        if found:
            with found[0].put_back():
                return run(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        if any(isinstance(each, Iterator) for each in arguments):
            raise ConfigError(f"recompute: {name} is given an iterator, which cannot be read twice. Give it a list.")
        parts = list(held_by_arguments(arguments))
        found.append(ForwardState(module, [*parts, *generators]))
        versions = [(each, each._version) for each in parts if torch.is_tensor(each) and not each.is_inference()]
        output = run(*args, **kwargs)
        if any(each._version != version for each, version in versions):
            raise ConfigError(
                f"recompute: {name} changes its input in place, as an activation with inplace=True does, so it cannot "
                "run again. Make that operation return a new tensor, or leave the submodule out."
            )
        return output

    return repeated
