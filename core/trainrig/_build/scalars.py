"""Gives a config's text or number the type that its parameter has."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, Literal
from uuid import UUID

import torch
from pydantic import Base64Bytes, TypeAdapter, ValidationError

from trainrig._base.errors import suggest
from trainrig._build.signature import Expected
from trainrig._config.plan.class_names import library_path, load_target
from trainrig._config.tree import Node

_TAKES_TEXT = (str, Any, object, Literal, Sequence, Iterable)
_FLAG_WORDS = ("yes", "no", "on", "off", "true", "false")
# What pydantic reads from text, in the order in which a union's members are tried. LightningCLI prints bytes as base64.
_PARSED: dict[type, Any] = {
    kind: kind for kind in (int, float, complex, Decimal, timedelta, date, datetime, time, UUID)
}
_PARSED[bytes] = Base64Bytes
_IMPORT_PATH = re.compile(r"\w+([.:]\w+)+")


def takes_text(expected: Expected) -> bool:
    return any(kind in _TAKES_TEXT for kind in expected.kinds)


def as_expected(node: Node, expected: Expected) -> Any:
    """A value that fits none of the types is passed as it is, unless it is surely a mistake."""
    value, kinds = node.plain(), expected.kinds
    if isinstance(node.value, str):
        return _from_text(node, expected)
    if kinds == [str] and type(value) in (int, float):
        return str(node.text or value)  # 1.10 is not 1.1.
    if expected.is_guess or not kinds:
        return value
    if isinstance(value, bool) and all(kind in (int, float) for kind in kinds) and not expected.is_item:
        raise node.origin.error(f"should be a number. It is {str(value).lower()}.")
    if type(value) in (int, float) and len(kinds) == 1 and (kinds[0] in (int, timedelta) or _is_enum(kinds[0])):
        parsed = _parsed(kinds[0], value)
        return value if parsed is None else parsed
    return value


def _from_text(node: Node, expected: Expected) -> Any:
    text, kinds = node.value, expected.kinds
    if bool in kinds and str not in kinds and text.lower() in _FLAG_WORDS:
        return _parsed(bool, text)  # Above all, the word `no` must not reach a flag as true.
    if takes_text(expected):
        return text
    for kind, parsed_as in _PARSED.items():
        if kind in kinds and (parsed := _parsed(parsed_as, text)) is not None:
            return parsed
    if Path in kinds:
        return _absolute_path(node)
    if range in kinds and re.fullmatch(r"range\(-?\d+(, *-?\d+){0,2}\)", text):
        return range(*map(int, re.findall(r"-?\d+", text)))
    if enums := [kind for kind in kinds if _is_enum(kind)]:
        return _member(node, enums)
    if any(kind in (type, Callable, torch.dtype) for kind in kinds):
        if _IMPORT_PATH.fullmatch(text):
            return load_target(text, node.origin)
        if type in kinds and text.isidentifier() and (library_path(text) or node.origin.imports):
            return load_target(library_path(text) or text, node.origin)
    looks_numeric = bool(re.fullmatch(r"\W*\d[\d\W]*", text))
    is_mistake = looks_numeric if expected.is_guess else not expected.is_item
    if is_mistake and any(kind in (bool, int, float) for kind in kinds):
        wanted = "true or false" if kinds == [bool] else "a number"
        raise node.origin.error(f"should be {wanted}. It is {text!r}.")
    if kinds == [timedelta]:
        raise node.origin.error(f"should be a duration, such as 0:30:00. It is {text!r}.")
    return text


def _absolute_path(node: Node) -> Path:
    written = Path(node.value).expanduser()
    beside_config = (node.origin.folder / written).resolve()
    if node.origin.paths_from_cwd and (written.exists() or not beside_config.exists()):
        return written.resolve()
    return beside_config


def _member(node: Node, enums: list[type[Enum]]) -> Enum:
    """LightningCLI takes a member's name, and pydantic its value."""
    members = {str(each.value): each for kind in enums for each in kind}
    members |= {name: each for kind in enums for name, each in kind.__members__.items()}
    if node.value not in members:
        raise node.origin.error(f"{node.value!r} is no {enums[0].__name__}. {suggest(node.value, members)}")
    return members[node.value]


def _is_enum(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Enum)


def _parsed(kind: Any, value: Any) -> Any:
    """None where the value is not of that kind."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError:
        return None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
