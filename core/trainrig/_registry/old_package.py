"""Serves `pytorch_lightning` from `lightning.pytorch`, or the other way round if the former was imported first.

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

_NEW_NAMES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}

IMPORTED_FIRST = (
    "It comes from pytorch_lightning, which was imported before trainrig, beside another copy of Lightning. "
    "Restart Python, and put this line above your other imports: import trainrig"
)


def serve_one_lightning() -> None:
    """Install the finder. A package that is imported already is left alone, since mixing the two copies breaks both."""
    served = {old: new for old, new in _NEW_NAMES.items() if old not in sys.modules}
    if (old := sys.modules.get("pytorch_lightning")) and "lightning" not in sys.modules:
        from importlib_metadata import version

        if getattr(old, "__version__", None) == version("lightning"):
            served = {new: old for old, new in _NEW_NAMES.items()}
    sys.meta_path.insert(0, _Finder(served))


def is_from_old_package(kind: type) -> bool:
    """Whether it belongs to a second copy, which the engine's Trainer would refuse."""
    is_one_copy = sys.modules.get("pytorch_lightning") is sys.modules.get("lightning.pytorch")
    return not is_one_copy and any(base.__module__.partition(".")[0] in _NEW_NAMES for base in kind.__mro__)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, served: dict[str, str]) -> None:
        """`served` has the real package for each name that stands for it."""
        self._served = served

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (real_name := self._real_name(name)) is None:
            return None
        if name in self._served:  # Libraries probe for the package, and that must not import Lightning.
            parent = PathFinder.find_spec("lightning") if name in _NEW_NAMES else None
            path = [str(Path(parent.origin).parent)] if parent and parent.origin else None
        real = PathFinder.find_spec(real_name.rpartition(".")[2], path)
        if real is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._real_name(module.__name__) or "")

    def _real_name(self, name: str) -> str | None:
        served = self._served.items()
        return next((real + name[len(alias) :] for alias, real in served if f"{name}.".startswith(f"{alias}.")), None)
