"""Names by which another process finds the same class or function in its own copy of the code."""

import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trainrig._base.errors import ConfigError
from trainrig._registry.imports import ALIAS, load_module
from trainrig._state.walk import code_in, functions_of

Reference = tuple[str | None, str]
"""A module's name, and a dotted name in it. The module is None if that does not lead to the thing."""


class Missing(Exception):
    """A saved value needs something that this process does not have."""


def reference_to(thing: Any) -> Reference:
    if isinstance(thing, ModuleType):
        return thing.__name__, ""
    found: Any = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return thing.__module__ if found is thing else None, thing.__qualname__


def looked_up(reference: Reference) -> Any:
    module, name = reference
    if module is None:
        raise Missing
    if module.startswith(ALIAS) and module not in sys.modules:  # It is named for its file's path, which has changed.
        aliases = [key for key in sys.modules if key.startswith(ALIAS) and name.split(".")[0] in vars(sys.modules[key])]
        module = aliases[-1] if aliases else module
    found: Any = sys.modules.get(module) or load_module(module)
    for part in filter(None, name.split(".")):
        if (found := getattr(found, part, None)) is None:
            raise ConfigError(f"the checkpoint holds a {module}.{name}, which the code no longer has. Put it back.")
    return found


def place_of_code(function: FunctionType) -> tuple[Reference, str, int] | None:
    """For a lambda or a nested function: what it is written in, its own name, and its number among those so named."""
    module, code = function.__globals__.get("__name__"), function.__code__
    outer = getattr(sys.modules.get(module or ""), top := code.co_qualname.partition(".")[0], None)
    numbers = [index for index, each in enumerate(_code_called(outer, code.co_qualname)) if each is code]
    return ((module, top), code.co_qualname, numbers[0]) if numbers else None


def code_at(outer: Reference, name: str, number: int) -> tuple[CodeType, dict[str, Any]]:
    """With the globals that it runs in."""
    holder = looked_up(outer)
    if number >= len(found := _code_called(holder, name)):
        raise Missing
    return found[number], vars(sys.modules[holder.__module__])


def _code_called(outer: Any, name: str) -> list[CodeType]:
    found = functions_of([outer]) if isinstance(outer, type) else code_in([outer])
    return [each for each in found if each.co_qualname == name]
