"""Acts once a module has been imported, so that a script can be the one that imports it."""

import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], object]]] = {}


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Call `action` right after the module's first import, or now if it has been imported already."""
    if sys.modules.get(name) is not None:
        action()
        return
    if sys.meta_path[0] is not _FINDER:
        sys.meta_path[:] = [_FINDER, *(each for each in sys.meta_path if each is not _FINDER)]
    _waiting.setdefault(name, []).append(action)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Turn the garbage collector off for an import. It would find nothing, and add seconds to Lightning's."""
    is_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if is_collecting:
            gc.enable()


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._is_asking: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._is_asking:
            return None
        self._is_asking.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec, spec.loader)
        return spec


class _Loader(Loader):
    """Stands in until the module runs. A library may also have asked for the spec only to see that it exists."""

    def __init__(self, spec: ModuleSpec, real: Loader) -> None:
        self._spec, self._real = spec, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        with collection_paused():
            self._real.exec_module(module)
        for action in _waiting.pop(self._spec.name, ()):
            action()


_FINDER = _Finder()
