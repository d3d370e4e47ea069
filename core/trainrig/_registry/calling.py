"""`call_hook`: a plugin calls a hook that it has defined, in whichever plugins are in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainrig._base.errors import suggest
from trainrig._registry.registry import Registry

_in_use: list[Registry] = []


def call_hook(name: str, /, **arguments: Any) -> list[Any]:
    """Call a hook from a plugin's `trainrig_hookspecs`. Returns the answers that are not None.

    The installed plugins hear it, and while a run trains, the config's own too. One that raises is reported once.
    """
    registry = _in_use[-1] if _in_use else Registry()
    specs = {spec.name: spec for plugin in registry.plugins for spec in plugin.hookspecs}
    if name not in specs:
        raise ValueError(f"No plugin defines the hook {name!r} in its trainrig_hookspecs. {suggest(name, specs)}")
    if arguments.keys() != set(specs[name].arguments):
        raise TypeError(f"The hook is {specs[name]}, and was called with ({', '.join(arguments)}).")
    is_heard = any(name in plugin.hooks for plugin in registry.plugins)
    return registry.manager.fire(name, **arguments) if is_heard else []


@contextmanager
def using(registry: Registry) -> Iterator[None]:
    _in_use.append(registry)
    try:
        yield
    finally:
        _in_use.remove(registry)
