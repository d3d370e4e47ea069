"""Chooses the submodules whose weights are gathered together. What lies outside them is gathered for a whole step."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from trainrig import ConfigError, notice

_LARGE = 10**6
"""Parameters. A block of that size is a unit, however small a part of the model it is."""


def choose_units(model: nn.Module, patterns: list[str] | None) -> dict[str, nn.Module]:
    """By name, each before any that holds it."""
    found = dict(_blocks(model, "", size_of(model))) if patterns is None else _matching(model, patterns)
    uses = _uses(model)
    tied = [name for name, unit in found.items() if any(uses[each] > count for each, count in _uses(unit).items())]
    if tied and patterns is not None:
        notice(f"These are no units, since they share weights with the rest of the model: {', '.join(tied)}")
    return {name: found[name] for name in sorted(found, key=lambda name: -name.count(".")) if name not in tied}


def size_of(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _blocks(module: nn.Module, prefix: str, total: int) -> Iterator[tuple[str, nn.Module]]:
    """The items of the outermost lists. Their owner calls them, where other layers may be used by their weights."""
    for name, child in module.named_children():
        size, inner = size_of(child), list(_blocks(child, f"{prefix}{name}.", total))
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and _can_be_called(child)
        if not is_item or (inner and size > total / 2):
            yield from inner
        elif size and size >= min(total / 100, _LARGE):
            yield prefix + name, child


def _matching(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    modules = {name: each for name, each in model.named_modules() if name and size_of(each)}
    found: dict[str, nn.Module] = {}
    for pattern in patterns:
        if not (matches := dict(_outermost(model, "", pattern))):
            names = ", ".join(sorted(modules, key=lambda name: name.count("."))[:12])
            raise ConfigError(f"strategy.args.units: no submodule with weights matches {pattern!r}. Some are: {names}.")
        found |= matches
    return found


def _outermost(module: nn.Module, prefix: str, pattern: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if not fnmatchcase(prefix + name, pattern):
            yield from _outermost(child, f"{prefix}{name}.", pattern)
        elif not _can_be_called(child):  # A list stands for its items.
            yield from _outermost(child, f"{prefix}{name}.", "*")
        elif size_of(child):
            yield prefix + name, child


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    """A layer that the model holds under two names counts twice."""
    return Counter(each for _, each in module.named_parameters(remove_duplicate=False))
