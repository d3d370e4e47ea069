"""The one pluggy manager that holds every sound plugin, so that wrappers and `tryfirst` work across them.

It holds a guarded copy of each plugin's hooks. So a hook that raises is reported once, and the others still run.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pluggy

from trainrig._base.terminal import notice
from trainrig._registry import hooks
from trainrig._registry.discovery import Plugin


class _Holder:
    def __init__(self, hook: str, function: Callable[..., Any]) -> None:
        setattr(self, hook, function)

    def __dir__(self) -> list[str]:
        """pluggy inspects each name, and those of `object` would take most of its time."""
        return list(vars(self))


class Manager:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._pluggy = pluggy.PluginManager("trainrig")
        self._pluggy.add_hookspecs(hooks)
        self._givers: dict[int, tuple[Any, Plugin]] = {}
        self._reported: set[tuple[int, str]] = set()
        for plugin in reversed(plugins):  # pluggy calls the last one first.
            for hook, impls in plugin.hooks.items():
                wrappers = [each for each in impls if each.wrapper or each.hookwrapper]
                plain = [each for each in impls if each not in wrappers]
                # The records of all its functions for one hook were gathered together.
                for impl in (*(plain if hook in hooks.CALLED_ON_DEMAND else plain[:1]), *wrappers):
                    self._pluggy.register(_Holder(hook, self._guarded(plugin, hook, impl)))

    def records(self, hook: str) -> list[tuple[Any, Plugin]]:
        """What a hook that lists things gives, each with the plugin that it comes from."""
        found = hooks.flattened(getattr(self._pluggy.hook, hook)())
        return list({id(record): self._givers[id(record)] for record in found}.values())

    def has_listeners(self, event: str) -> bool:
        return bool(getattr(self._pluggy.hook, event).get_hookimpls())

    def fire(self, event: str, **arguments: Any) -> list[Any]:
        """The listeners' answers, but for None."""
        answers = getattr(self._pluggy.hook, event)(**arguments)
        return answers if isinstance(answers, list) else []

    def _guarded(self, plugin: Plugin, hook: str, impl: pluggy.HookImpl) -> Callable[..., Any]:
        function: Callable[..., Any] = impl.function

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if hook not in hooks.CALLED_ON_DEMAND:  # It was called when the plugin was checked.
                return self._credited(plugin, list(plugin.records[hook]))
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                return self._report(plugin, hook, error)

        @functools.wraps(function)
        def wrap(*arguments: Any) -> Generator[None, Any, Any]:
            try:
                wrapper = function(*arguments)
                next(wrapper)
            except (Exception, SystemExit) as error:
                self._report(plugin, hook, error)
                return (yield)
            inner = yield
            try:
                result = _finish(wrapper, inner)
                if hook not in hooks.CALLED_ON_DEMAND:
                    given = hooks.flattened(inner.get_result() if impl.hookwrapper else result)
                    self._credited(plugin, hooks.checked_records(hook, given))
                return result
            except (Exception, SystemExit) as error:
                self._report(plugin, hook, error)
                return inner

        return wrap if impl.wrapper or impl.hookwrapper else call

    def _credited(self, plugin: Plugin, records: list[Any]) -> list[Any]:
        for record in records:
            self._givers.setdefault(id(record), (record, plugin))
        return records

    def _report(self, plugin: Plugin, hook: str, error: BaseException) -> None:
        if (id(plugin), hook) not in self._reported:
            self._reported.add((id(plugin), hook))
            notice(
                f"The plugin {plugin.name} failed in {hook}: {type(error).__name__}: {error}. The engine goes on "
                "without that call, and does not report its later failures."
            )


def _finish(wrapper: Generator[None, Any, Any], inner: Any) -> Any:
    try:
        wrapper.send(inner)
    except StopIteration as end:
        return end.value
    raise RuntimeError("a wrapper yields once, and this one yields again")
