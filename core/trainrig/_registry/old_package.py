"""Serves `pytorch_lightning` from `lightning.pytorch`.

The two are copies of the same code, so their classes are unrelated and a Trainer of one refuses a module of the
other. With this finder in place there is one copy under both names.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_SERVED_FROM = {"pytorch_lightning": "pytorch", "lightning_fabric": "fabric"}

IMPORTED_FIRST = (
    "It comes from pytorch_lightning, which was imported before trainrig. "
    "Restart Python, and put this line above your other imports: import trainrig"
)


def serve_from_lightning() -> None:
    """A package that is already imported is left whole, because half of each copy would work for nobody."""
    packages = {old: new for old, new in _SERVED_FROM.items() if old not in sys.modules}
    sys.meta_path.insert(0, _Finder(packages))


def is_from_old_package(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] in _SERVED_FROM for base in kind.__mro__)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, packages: dict[str, str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._packages:
            return None
        if path is None:  # Libraries probe for the package, and that must not import Lightning.
            lightning = PathFinder.find_spec("lightning")
            path = [str(Path(lightning.origin).parent)] if lightning and lightning.origin else []
        real = PathFinder.find_spec(self._real_name(name).rpartition(".")[2], path)
        if real is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._real_name(module.__name__))

    def _real_name(self, name: str) -> str:
        package, dot, rest = name.partition(".")
        return f"lightning.{self._packages[package]}{dot}{rest}"
