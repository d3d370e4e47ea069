"""The one pluggy manager that holds every sound plugin, so that wrappers and `tryfirst` work across them.

It holds a guarded copy of each plugin's hooks. Each call is `isolated`: one that raises is reported once, and the
others still run.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pluggy

from trainrig._base.terminal import notice
from trainrig._registry import hooks
from trainrig._registry.discovery import Plugin
from trainrig._registry.isolation import PluginFailed, isolated


class _Holder:
    def __init__(self, hook: str, function: Callable[..., Any]) -> None:
        setattr(self, hook, function)

    def __dir__(self) -> list[str]:
        """pluggy inspects each name, and those of `object` would take most of its time."""
        return list(vars(self))


class Manager:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.plugins, self._pluggy = plugins, pluggy.PluginManager("trainrig")
        self._pluggy.add_hookspecs(hooks)
        self._givers: dict[int, tuple[Any, Plugin]] = {}
        self._reported: set[tuple[int, str]] = set()
        # A function that several plugins have imported is called for the first.
        owners = {
            (hook, x.function): each for each in reversed(plugins) for hook in each.hooks for x in each.hooks[hook]
        }
        for plugin in reversed(plugins):  # pluggy calls the last one first.
            for hook, impls in plugin.hooks.items():
                wrappers = [each for each in impls if each.wrapper or each.hookwrapper]
                plain = [each for each in impls if each not in wrappers]
                # The records of all its functions for one hook were gathered together.
                for impl in (*(plain[:1] if hook in hooks.RECORD_TYPES else plain), *wrappers):
                    if owners[hook, impl.function] is plugin or (hook in plugin.records and impl in plain):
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
        lists_records, is_event = hook in hooks.RECORD_TYPES, hook in hooks.EVENTS

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if lists_records:  # It was called when the plugin was checked.
                return self._credited(plugin, list(plugin.records[hook]))
            try:
                with isolated(has_stdout=is_event):
                    answer = function(*arguments, **keywords)
                    if inspect.iscoroutine(answer):
                        answer.close()
                        raise TypeError("it returned a coroutine, and nothing awaits a hook. Call asyncio.run on it")
                    if hook == hooks.CHECK_CONFIG:
                        return _objection(plugin, answer)
                    return hooks.checked_answer(hook, answer)
            except PluginFailed as failure:
                return self._report(plugin, hook, failure)

        @functools.wraps(function)
        def wrap(*arguments: Any, **keywords: Any) -> Generator[None, Any, Any]:
            try:
                with isolated(has_stdout=is_event):
                    next(wrapper := function(*arguments, **keywords))
            except PluginFailed as failure:
                self._report(plugin, hook, failure)
                return (yield)
            inner = yield
            result = inner.get_result() if impl.hookwrapper else inner
            intact = [list(each) for each in result] if lists_records else copy.copy(result)
            try:
                with isolated(has_stdout=is_event):
                    result = _finish(wrapper, inner)
                    result = inner.get_result() if impl.hookwrapper else result
                    if lists_records:
                        result = [hooks.flattened([each]) for each in result]
                        self._credited(plugin, hooks.checked_records(hook, hooks.flattened(result)))
                    elif isinstance(result, list):
                        result = [hooks.checked_answer(hook, each) for each in result]
            except PluginFailed as failure:
                self._report(plugin, hook, failure)
                result = intact
            if impl.hookwrapper:
                inner.force_result(result)
            return result

        return wrap if impl.wrapper or impl.hookwrapper else call

    def _credited(self, plugin: Plugin, records: list[Any]) -> list[Any]:
        for record in records:
            self._givers.setdefault(id(record), (record, plugin))
        return records

    def _report(self, plugin: Plugin, hook: str, failure: PluginFailed) -> None:
        if (id(plugin), hook) not in self._reported:
            self._reported.add((id(plugin), hook))
            notice(
                f"The plugin {plugin.name} failed in {hook}: {failure}. The engine goes on "
                "without that call, and does not report its later failures."
            )


def _objection(plugin: Plugin, answer: object) -> str | None:
    if not isinstance(answer, str | None):  # Nobody can tell whether True accepts or refuses.
        return f"The plugin {plugin.name} must answer {hooks.CHECK_CONFIG} with a text or None, not with {answer!r}."
    return f"The plugin {plugin.name} refuses this config: {answer}" if answer else None


def _finish(wrapper: Generator[None, Any, Any], inner: Any) -> Any:
    try:
        wrapper.send(inner)
    except StopIteration as end:
        return end.value
    raise RuntimeError("a wrapper yields once, and this one yields again")
