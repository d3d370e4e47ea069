"""What a target takes: its parameters, and their types."""

import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin

from trainrig._base.errors import suggest
from trainrig._base.signatures import signature
from trainrig._config.tree import Node

Parameter = inspect.Parameter


@dataclass(frozen=True)
class Expected:
    """The types that a value may have: the members of its annotation, but for None."""

    types: tuple[Any, ...] = ()
    is_guess: bool = False
    """It comes from the type of a default, so a value of another type is no mistake."""
    is_item: bool = False
    """The value is an item of a container."""

    @classmethod
    def items_of(cls, annotation: Any) -> "Expected":
        return cls(_members(annotation), is_item=True)

    @property
    def kinds(self) -> list[Any]:
        """The types without their parameters: `list` for `list[int]`."""
        return [get_origin(each) or each for each in self.types]


@dataclass(frozen=True)
class Signature:
    target: Any
    named: dict[str, Parameter]
    positional: list[Parameter]
    takes_any: bool

    @classmethod
    def of(cls, target: Any) -> "Signature":
        try:
            parameters = list(signature(target).parameters.values())
        except (TypeError, ValueError):  # Written in C.
            return cls(target, {}, [], takes_any=True)
        by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        return cls(
            target,
            named={each.name: each for each in parameters if each.kind in by_name},
            positional=[each for each in parameters if each.kind < Parameter.KEYWORD_ONLY],
            takes_any=any(each.kind is Parameter.VAR_KEYWORD for each in parameters),
        )

    def required(self) -> list[str]:
        return [name for name, each in self.named.items() if each.default is Parameter.empty]

    def unknown(self, arguments: dict[str, Node], label: str) -> list[str]:
        return [
            node.origin.problem(f"{label} takes no argument {name!r}. {suggest(name, self.named)}")
            for name, node in arguments.items()
            if name not in self.named and not self.takes_any
        ]

    def expected(self, name: str) -> Expected:
        """An argument that goes through `**kwargs` has the type that the nearest base class gives it."""
        if name in self.named:
            return _expected(self.named[name], self.target)
        bases = self.target.__mro__ if isinstance(self.target, type) else ()
        for constructor in (vars(base)["__init__"] for base in bases if "__init__" in vars(base)):
            inherited = Signature.of(constructor)
            if name in inherited.named:
                return _expected(inherited.named[name], constructor)
            if not inherited.takes_any:
                break
        return Expected()

    def expected_at(self, position: int) -> Expected:
        if position < len(self.positional) or any(each.kind is each.VAR_POSITIONAL for each in self.positional):
            return _expected(self.positional[min(position, len(self.positional) - 1)], self.target)
        return Expected()


def _expected(parameter: Parameter, target: Any) -> Expected:
    types = () if parameter.annotation is Parameter.empty else _members(_evaluated(parameter.annotation, target))
    if not types and type(parameter.default) in (bool, int, float, tuple):
        return Expected((type(parameter.default),), is_guess=True)
    return Expected(types)


def _members(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) in (Union, UnionType):
        return tuple(member for each in get_args(annotation) for member in _members(each))
    if isinstance(annotation, typing.NewType):
        return _members(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":  # typing's and typing_extensions' are two classes.
        return _members(annotation.__value__)
    if isinstance(annotation, _Unknown):
        return (Any,)
    return () if annotation in (None, type(None)) else (annotation,)


def _evaluated(annotation: Any, target: Any) -> Any:
    """An annotation may be text, and may use names that are imported only for type checkers."""
    holder, stand_ins = SimpleNamespace(__annotations__={"value": annotation}), dict[str, Any]()
    while True:
        try:
            return typing.get_type_hints(holder, _globals_of(target), stand_ins)["value"]
        except NameError as error:
            if not error.name or error.name in stand_ins:
                return Any
            stand_ins[error.name] = _stand_in(error.name)
        except (AttributeError, TypeError, SyntaxError):
            return Any


def _globals_of(target: Any) -> dict[str, Any]:
    if isinstance(target, partial):
        return _globals_of(target.func)
    function = inspect.unwrap(inspect.getattr_static(target, "__init__") if isinstance(target, type) else target)
    module = sys.modules.get(getattr(target, "__module__", ""))
    return getattr(function, "__globals__", vars(module) if module else {})


def _stand_in(name: str) -> Any:
    if name == "Path":
        return Path
    if name.endswith("Callable"):  # Such as LightningCLI's OptimizerCallable.
        return Callable
    return getattr(typing, name) if name in typing.__all__ else _Unknown(name, (), {})


class _Unknown(type):
    """Stands for a type or module that cannot be had at run time."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _stand_in(name)

    def __getitem__(cls, parameters: Any) -> "_Unknown":
        return cls
