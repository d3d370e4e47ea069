"""Steps into a method of one object, and changes neither the object nor its class's name or bases.

Libraries subclass, copy and pickle their Trainers and loops, so nothing may be stored on those. The method is replaced
on the object's own class instead, for as long as it is needed, and passes every other object through.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

Handler = tuple[object, str, Callable[..., Any]]
"""The arguments of `intercepted`."""

_tables: dict[tuple[type, str], tuple[dict[int, Callable[..., Any]], Any, Any]] = {}
"""For each replaced method: what runs for each object, the method itself, and the class's own entry if it had one."""


@contextmanager
def intercepted(thing: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """`around` gets the method that it replaces, and then the call's arguments. A property counts as its getter."""
    cls = type(thing)
    if (cls, name) not in _tables:
        _replace(cls, name)
    table, method, own = _tables[cls, name]
    before = table.get(id(thing))
    table[id(thing)] = partial(around, before or partial(method, thing))
    try:
        yield
    finally:
        if before:
            table[id(thing)] = before
        else:
            del table[id(thing)]
        if not table:
            del _tables[cls, name]
            setattr(cls, name, own) if own else delattr(cls, name)


def _replace(cls: type, name: str) -> None:
    member = inspect.getattr_static(cls, name)
    method: Any = member.fget if isinstance(member, property) else member
    table: dict[int, Callable[..., Any]] = {}

    @wraps(method)
    def dispatch(self: object, *arguments: Any, **keywords: Any) -> Any:
        if (ours := table.get(id(self))) is None:
            return method(self, *arguments, **keywords)
        return ours(*arguments, **keywords)

    _tables[cls, name] = table, method, vars(cls).get(name)
    setattr(cls, name, member.getter(dispatch) if isinstance(member, property) else dispatch)


def wrap(holder: object, name: str, around: Callable[..., Any]) -> None:
    """Steps into a class's method or a module's function for good. `around` gets that, and then the arguments."""
    stock = getattr(holder, name)

    @wraps(stock)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return around(stock, *arguments, **keywords)

    setattr(holder, name, function)
