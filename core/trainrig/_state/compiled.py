"""`torch.compile(module)` returns a wrapper, which adds `_orig_mod` to every name within it.

A model is often compiled for training alone. So the names in a checkpoint and those in
the model that loads it may have that part in different places, and are matched without it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

_INNER = "_orig_mod"


def uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _INNER) if _INNER in name else name


def speller(model: nn.Module) -> Callable[[str], str]:
    """Gives the name of a submodule or a tensor as this model spells it."""
    # A wrapper comes before the module in it, so the path that stays is the module's.
    paths = {uncompiled_name(path): path for path, _ in model.named_modules(remove_duplicate=False)}

    def spell(name: str) -> str:
        owner = name = uncompiled_name(name)
        while owner not in paths:
            owner = owner.rpartition(".")[0]
        return ".".join(filter(None, [paths[owner], name.removeprefix(owner).removeprefix(".")]))

    return spell


def key_speller(model: nn.Module) -> Callable[[str], str]:
    """The same for the keys of a state dict, which the model's own hooks may have renamed."""
    own, spell = {uncompiled_name(key): key for key in model.state_dict()}, speller(model)
    return lambda key: own.get(uncompiled_name(key)) or spell(key)


def keyed_like(model: nn.Module, by_name: Mapping[str, Any]) -> dict[str, Any]:
    spell = speller(model)
    return {spell(name): value for name, value in by_name.items()}


@contextmanager
def keys_matched(model: nn.Module) -> Iterator[None]:
    """Meanwhile, the model's `load_state_dict` takes keys with and without the wrappers' names."""

    def respell(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        spell = key_speller(module)
        for key in [key for key in state if key.startswith(prefix)]:
            state[prefix + spell(key.removeprefix(prefix))] = state.pop(key)

    with model.register_load_state_dict_pre_hook(respell):
        yield


@contextmanager
def wrappers_off(model: nn.Module, stays: Callable[[nn.Module], bool] = lambda wrapper: False) -> Iterator[None]:
    """For hooks that compile a child each time they run: torch cannot compile a module twice.

    At the end, a wrapper is put back unless something else has taken its place.
    """
    wrapped = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and _INNER in child._modules and not stays(child)
    ]
    for children, name, wrapper in wrapped:
        children[name] = _innermost(wrapper)
    try:
        yield
    finally:
        for children, name, wrapper in wrapped:
            if children.get(name) is _innermost(wrapper):
                children[name] = wrapper


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[nn.Module]:
    """The model without any wrapper, for libraries that go by its classes and names."""
    with wrappers_off(model):
        yield _innermost(model)


def _innermost(module: nn.Module) -> nn.Module:
    inner = module._modules.get(_INNER)
    return module if inner is None else _innermost(inner)
