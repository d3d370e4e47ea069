"""Tells what belongs to one process, and must not come back in another: clock readings, secrets, hooks, iterators."""

import dis
import gc
import itertools
import operator
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from trainrig._state.walk import ATOMS, Kind, assigned_by, functions_of, kind_of, per_class

CLOCKS: dict[str, Callable[[], float]] = {
    "time": time.time,
    "time_ns": time.time_ns,
    "monotonic": time.monotonic,
    "monotonic_ns": time.monotonic_ns,
    "perf_counter": time.perf_counter,
    "perf_counter_ns": time.perf_counter_ns,
}
_AT_IMPORT = {name: read() for name, read in CLOCKS.items()}
_LONGEST_IMPORT, _LONGEST_DEADLINE = 600, 60 * 86_400
_SHORTEST_SECRET, _SURELY_UNIQUE = 8, 16
_TOKEN = re.compile(r"(?=[\w=+-]*\d)(?=[\w=+-]*[A-Za-z])[\w=+-]{20}", re.ASCII)


def clock_of(number: float, owner: type) -> str | None:
    """The clock that gave this reading during this process's life, if one did.

    On a machine that has just started, any number could pass for the monotonic clock's. So the owner's code must read
    that clock, and the number must be a whole count of nanoseconds, and no round one.
    """
    if type(number) is float and _AT_IMPORT["time"] - _LONGEST_IMPORT <= number <= time.time() and number % 1:
        return "time"
    for name in _clocks_read_by(owner):
        if _AT_IMPORT[name] <= number <= CLOCKS[name]():
            if name.endswith("_ns") or name == "time":
                return name
            if round(number, 9) == number != round(number, 4) and number * 4096 % 1:
                return name
    return None


def is_deadline(number: object) -> bool:
    return type(number) is float and abs(number - time.time()) < _LONGEST_DEADLINE


@per_class
def _clocks_read_by(cls: type) -> tuple[str, ...]:
    own = [each for each in cls.__mro__ if not each.__module__.startswith(("torch.", "lightning."))]
    names = {name for code in functions_of(own) for name in code.co_names}
    return tuple(name for name in CLOCKS if name in names or (name == "perf_counter" and "default_timer" in names))


class Placeholders:
    """Stands names in for the parts of a text that are another process's business: variables' values, and folders.

    So no secret from the environment is saved, and a path into the run's folder follows a move or a branch.
    """

    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = folders

    @cached_property
    def _names(self) -> dict[str, str]:
        variables = {
            value: f"${name}"
            for name, value in os.environ.items()
            if len(value) >= _SHORTEST_SECRET and not os.path.isabs(value)
        }
        return variables | {folder: name for name, folder in self._folders.items()}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        inner = [re.escape(each) for each in self._names if len(each) >= _SURELY_UNIQUE and not os.path.isabs(each)]
        folders = [rf"{re.escape(each)}(?![^/\\])" for each in self._folders.values()]
        return re.compile(f"({'|'.join(sorted([*inner, *folders], key=len, reverse=True)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Literal parts, with a name between each two."""
        if len(text) < _SHORTEST_SECRET:
            return [text]
        pieces = ["", text, ""] if text in self._names else self._pattern.split(text)
        return [self._names[piece] if index % 2 else piece for index, piece in enumerate(pieces)]

    def join(self, pieces: list[str]) -> str | None:
        """None if this process lacks one of the variables."""
        values = [os.environ.get(name[1:]) if name[0] == "$" else self._folders.get(name) for name in pieces[1::2]]
        if None in values:
            return None
        return "".join(literal + (value or "") for literal, value in zip(pieces[::2], [*values, ""], strict=True))


def looks_like_token(text: str) -> bool:
    return bool(_TOKEN.search(text[:10_000])) and not os.path.isabs(text)


def may_guard(owner: type, flag: str, value: bool, path: str | None, *, is_same_holder: bool) -> bool:
    """Whether a flag may say that the attribute at `path` has been made. None stands for a hook.

    The two have changed at the same time. If the owner's own code sets the flag, it must do the other thing there too.
    """
    methods = [each for each in functions_of(owner.__mro__) if each.co_name != "__init__"]
    if not (steps := [x for code in methods if flag in assigned_by(code) for x in _steps_beside(code, flag, value)]):
        return is_same_holder
    names = {each.argval for each in steps if each.opcode in dis.hasname}
    assigned = {each.argval for each in steps if each.opname == "STORE_ATTR"}
    module = vars(sys.modules.get(owner.__module__, sys))
    functions = methods + [each.__code__ for each in module.values() if type(each) is FunctionType]
    for _ in range(2):
        called = [each for each in functions if each.co_name in names]
        names, assigned = names.union(*(x.co_names for x in called)), assigned.union(*map(assigned_by, called))
    if path is None:
        return any(re.fullmatch(r"register_\w*hook", each) for each in names)
    first, *deeper = re.findall(r"\w+", path) or [""]
    is_assigned_anywhere = not deeper and any(first in assigned_by(each) for each in methods)
    return first in assigned or (first in names and (not is_assigned_anywhere or "append" in names))


def _steps_beside(code: CodeType, flag: str, value: bool) -> list[dis.Instruction]:
    """Those of the innermost branch that gives the flag this value. Of a whole function, those in no other branch."""
    steps, found = list(dis.get_instructions(code)), []
    branches = [(each.offset, each.argval) for each in steps if "POP_JUMP" in each.opname and each.argval > each.offset]
    for given, _, store in zip(steps, steps[1:], steps[2:], strict=False):
        if (store.opname, store.argval) != ("STORE_ATTR", flag) or given.argval is (not value):
            continue
        if around := [(start, end) for start, end in branches if start < store.offset < end]:
            found += [each for each in steps if around[-1][0] <= each.offset < around[-1][1]]
        else:
            found += [each for each in steps if not any(start < each.offset < end for start, end in branches)]
    return found


def progress(iterator: Any, depth: int = 3) -> Any:
    """Something that changes as the iterator is advanced."""
    cls = type(iterator)
    if cls in ATOMS:
        return iterator
    if cls is list:  # `cycle` keeps what it has seen.
        return len(iterator)
    if kind_of(cls) is not Kind.ITERATOR:
        return id(iterator) if depth == 2 else None
    if hasattr(iterator, "_num_yielded"):
        return iterator._num_yielded
    if cls is GeneratorType:
        place: Any = iterator.gi_suspended and iterator.gi_frame.f_lasti
    else:
        place = repr(iterator) if cls is itertools.count else operator.length_hint(iterator)
    inner = [progress(each, depth - 1) for each in gc.get_referents(iterator)] if depth else []
    return place, [each for each in inner if each is not None]
