"""Fits config values to a target's signature."""

import collections.abc
import dataclasses
import enum
import inspect
import re
import types
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from trainrig._config.tree import Node
from trainrig._errors import ConfigError, suggest
from trainrig._imports import load

Parameter = inspect.Parameter

_FLAGS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_TAKES_TEXT = {str, Any, object, Literal, collections.abc.Sequence, collections.abc.Iterable}
_NAMED = {kind.__name__: kind for kind in (bool, int, float, str, tuple, list, Path)} | {
    "None": type(None),
    "Callable": collections.abc.Callable,
}


@dataclasses.dataclass(frozen=True)
class Signature:
    named: dict[str, Parameter]
    takes_any: bool

    @classmethod
    def of(cls, target: Any) -> "Signature":
        try:
            found = inspect.signature(target)
        except (TypeError, ValueError):  # Written in C.
            return cls({}, takes_any=True)
        # Annotations that exist only for type checkers are read as text.
        with suppress(NameError, AttributeError, TypeError, SyntaxError):
            found = inspect.signature(target, eval_str=True)
        kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        named = {name: each for name, each in found.parameters.items() if each.kind in kinds}
        return cls(named, any(each.kind is Parameter.VAR_KEYWORD for each in found.parameters.values()))

    def required(self) -> list[str]:
        return [name for name, each in self.named.items() if each.default is Parameter.empty]

    def unknown(self, arguments: dict[str, Node], label: str) -> list[str]:
        return [
            node.origin.problem(f"{label} takes no argument {name!r}. {suggest(name, self.named)}")
            for name, node in arguments.items()
            if name not in self.named and not self.takes_any
        ]


def wants_factory(parameter: Parameter | None, target: Any) -> bool:
    """Whether a `class_path` stands for a partial, as in LightningCLI, and not for an instance."""
    callables = [each for each in _members(parameter) if _base(each) is collections.abc.Callable]
    if not callables:
        return False
    if not isinstance(target, type):
        return True
    returned = [_base(each) for member in callables if get_args(member) for each in _split(get_args(member)[-1])]
    is_product = any(isinstance(each, type) and each is not Any and each in target.__mro__ for each in returned)
    return is_product or not any("__call__" in vars(base) for base in target.__mro__)


def fitted(value: Any, node: Node, parameter: Parameter | None) -> Any:
    """The value as the parameter's type has it. Above all, the word `no` must not reach a flag as true."""
    kinds = {_base(each) for each in _members(parameter)} - {type(None)}
    is_guess = not kinds
    if is_guess and parameter is not None and type(parameter.default) in (bool, int, float, tuple):
        kinds = {type(parameter.default)}
    if isinstance(value, str) and not kinds & _TAKES_TEXT:
        return _from_text(value, node, kinds, is_guess)
    if isinstance(value, str) and bool in kinds and str not in kinds:
        return _FLAGS.get(value.lower(), value)
    if kinds == {str} and type(value) in (int, float):
        return node.text or str(value)
    if kinds == {int} and not is_guess and isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list) and tuple in kinds and list not in kinds:
        return tuple(value)
    kind = next(iter(kinds)) if len(kinds) == 1 else None
    if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
        signature = Signature.of(kind)
        if problems := signature.unknown(node.children(), kind.__name__):
            raise ConfigError(*problems)
        return kind(**{k: fitted(v, node.nearest(k), signature.named.get(k)) for k, v in value.items()})
    if kinds and kinds <= {int, float} and not is_guess and isinstance(value, bool):
        raise node.origin.error(f"should be a number. It is {str(value).lower()}.")
    return value


def _from_text(text: str, node: Node, kinds: set[Any], is_guess: bool) -> Any:
    if bool in kinds and text.lower() in _FLAGS:
        return _FLAGS[text.lower()]
    for number in (int, float):
        if kinds & {number, float} and re.fullmatch(r"[-+]?[\d_]+" if number is int else r"[-+.\deE_]+", text):
            try:
                return number(text)
            except ValueError:
                break
    if Path in kinds:
        node.text = None
        return node.anchor_path() if node.value == text else Path(text)
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, enum.Enum):
            members = {str(each.value): each for each in kind} | dict(kind.__members__)
            if text not in members:
                raise node.origin.error(f"{text!r} is no {kind.__name__}. {suggest(text, members)}")
            return members[text]
    if kinds & {type, collections.abc.Callable} and re.fullmatch(r"\w+([.:]\w+)+", text):
        return load(text)
    looks_numeric = bool(re.fullmatch(r"\W*\d[\d\W]*", text))
    if kinds & {bool, int, float} and (not is_guess or looks_numeric):
        wanted = "true or false" if kinds == {bool} else "a number"
        raise node.origin.error(f"should be {wanted}. It is {text!r}.")
    return text


def _members(parameter: Parameter | None) -> list[Any]:
    return [] if parameter is None or parameter.annotation is Parameter.empty else _split(parameter.annotation)


def _split(annotation: Any) -> list[Any]:
    if isinstance(annotation, str):
        inner = re.sub(r"^(Optional|Union)\[(.*)\]$", r"\2", annotation)
        while re.search(r"\[[^][]*\]", inner):
            inner = re.sub(r"\[[^][]*\]", "", inner)
        words = [word.strip().rpartition(".")[2] for word in re.split(r"[|,]", inner)]
        return [_NAMED.get("Callable" if word.endswith("Callable") else word, Any) for word in words]
    if get_origin(annotation) in (Union, types.UnionType):
        return [member for each in get_args(annotation) for member in _split(each)]
    return [annotation]


def _base(annotation: Any) -> Any:
    return get_origin(annotation) or annotation
