"""Hooks that a plugin defines for other plugins to implement."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pluggy

from trainrig._base.errors import suggest
from trainrig._base.signatures import signature

PREFIX = "trainrig_"


@dataclass(frozen=True)
class HookSpec:
    name: str
    arguments: tuple[str, ...]
    summary: str

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.arguments)})"


def specs_in(given: Iterable[Any], taken: Sequence[str]) -> list[HookSpec]:
    """What `trainrig_hookspecs` has returned: functions, or modules and classes that hold them."""
    specs = []
    for each in given:
        is_holder = inspect.ismodule(each) or inspect.isclass(each)
        functions = [x for name, x in vars(each).items() if name.startswith(PREFIX)] if is_holder else [each]
        if not functions or not all(inspect.isfunction(x) and x.__name__.startswith(PREFIX) for x in functions):
            raise TypeError(f"trainrig_hookspecs must return functions whose names start with {PREFIX}, not {each!r}")
        specs += [_spec(function, taken) for function in functions]
    return specs


def _spec(function: Callable[..., Any], taken: Sequence[str]) -> HookSpec:
    name, parameters = function.__name__, signature(function).parameters
    if name in taken:
        raise ValueError(f"trainrig_hookspecs gives {name}, which is a hook of the engine's own. Rename it")
    if any(x.default is not x.empty or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters.values()):
        raise TypeError(f"the hook {name} must name each of its arguments, and give none a default")
    if any(getattr(function, "trainrig_spec", {}).get(option) for option in ("firstresult", "historic")):
        raise ValueError(f"the hook {name} is firstresult or historic, and call_hook gives every answer, once")
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return HookSpec(name, tuple(each for each in parameters if each != "self"), summary)


def misfit(hook: str, impl: pluggy.HookImpl, specs: Sequence[HookSpec], engines: Sequence[str]) -> str | None:
    """Why a plugin's function can never be called as the hook of that name."""
    spec = next((each for each in specs if each.name == hook), None)
    if spec is None and not impl.optionalhook:
        hint = suggest(hook, [*engines, *(each.name for each in specs)])
        advice = "If a plugin defines it that may be absent, write @hookimpl(optionalhook=True)."
        return f"there is no hook called {hook!r}. {hint} {advice}"
    if spec and (unknown := [each for each in impl.argnames if each not in spec.arguments]):
        return f"its {hook} takes {', '.join(unknown)}, and the hook is {spec}"
    return None
