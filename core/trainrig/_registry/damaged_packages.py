"""Keeps one package's damaged entry_points.txt from stopping pydantic, torch and Lightning, which read them all."""

import sys
from functools import partial
from typing import Any

from trainrig._base.import_hooks import when_imported

_named: set[str] = set()


def skip_damaged_entry_points() -> None:
    for name in ("importlib.metadata", "importlib_metadata"):
        when_imported(name, partial(_patch, name))


def _patch(name: str) -> None:
    module = sys.modules[name]
    read = module.Distribution.entry_points.fget

    def entry_points(package: Any) -> Any:
        try:
            return read(package)
        except (TypeError, ValueError, OSError) as error:
            from trainrig._base.terminal import notice

            if (folder := str(getattr(package, "_path", package))) not in _named:
                _named.add(folder)
                notice(
                    f"The entry_points.txt in {folder} is left out, as it cannot be read ({type(error).__name__}). "
                    "Install that package again."
                )
            return module.EntryPoints(())

    module.Distribution.entry_points = property(entry_points)
