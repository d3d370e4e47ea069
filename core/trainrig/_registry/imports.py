"""Turns `package.module:Thing` and `file.py:Thing` into objects."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainrig._base.errors import ConfigError, suggest
from trainrig._base.libraries import is_library_file
from trainrig._registry.frozen import CopyLoader, frozen, live
from trainrig._registry.loading import loaded, loading_from

ALIAS = "_trainrig_file_"
"""Begins the name of a user's module whose natural name is taken."""
# The users' modules that `project` brought in.
_borrowed: dict[str, Path] = {}
_open_projects = 0


def file_of(reference: object) -> Path | None:
    """The file that a `file.py:Thing` reference names, or None for anything else."""
    if not isinstance(reference, str):
        return None
    place = reference.rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def import_root(file: Path) -> Path:
    """The folder from which Python imports a file under its natural name."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder.parent != folder:
        folder = folder.parent
    return folder


@contextmanager
def project(roots: Sequence[Path]) -> Iterator[None]:
    """Make the users' folders importable for a while.

    Their modules stay in `sys.modules` afterwards, so that their objects can still be pickled. They give
    way when they were edited, or when another project, which may have its own `model.py`, is entered.
    """
    global _open_projects
    is_other_project = any(not _belongs(name, file, roots) for name, file in _borrowed.items())
    # Within one command, the code stays as it was first imported.
    if is_other_project or (not _open_projects and any(map(_is_edited, list(loaded)))):
        forget_projects()
    known = set(sys.modules)
    added = tuple(map(str, roots))
    sys.path[:0] = added
    importlib.invalidate_caches()

    def locate(file: Path) -> Path | None:
        return next((each for each in (frozen(file), file) if is_users_file(str(each), roots)), None)

    _open_projects += 1
    try:
        with loading_from(locate):
            yield
    finally:
        _open_projects -= 1
        for name in set(sys.modules) - known:
            file = _location(sys.modules[name])
            if file and _belongs(name, file, roots):
                _borrowed[name] = file
        for entry in added:
            if entry in sys.path:
                sys.path.remove(entry)


def forget_projects() -> None:
    """Have the users' modules imported anew when they are next needed."""
    for name in _borrowed:
        sys.modules.pop(name, None)
    _borrowed.clear()
    still_imported = {_location(module) for module in list(sys.modules.values())}
    for file in loaded.keys() - still_imported:
        del loaded[file]


def load(reference: str) -> Any:
    """The object that a reference names. LightningCLI's `package.module.Thing` is read too."""
    place, _, attributes = reference.rpartition(":" if ":" in reference else ".")
    if not place or not attributes or (place.startswith(".") and not place.endswith(".py")):
        raise ConfigError(f"{reference!r} is no import path. Write package.module:Thing or file.py:Thing.")
    found: Any = load_module(place) if ":" in reference else _load_dotted(place)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise ConfigError(f"{place} has no {attribute!r}. {suggest(attribute, public)}")
        found = getattr(found, attribute)
    return found


def load_module(place: str) -> ModuleType:
    """The module that `package.module` or `file.py` names."""
    try:
        return load_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except ImportError as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if _is_source(frame)]
        where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        raise ConfigError(
            f"cannot import {place}: {error}{where}. Check the spelling, or install the missing package."
        ) from error


def is_installed(name: str, besides: Path) -> bool:
    """Whether Python finds a top-level module of that name that is not a project's, nor the one in a folder."""
    if name in _borrowed:
        return False
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # It is imported, and was made without a spec.
        return True
    return spec is not None and spec.origin is not None and not _belongs(name, Path(spec.origin), [besides])


def load_file(file: Path) -> ModuleType:
    """Import a file once: under its natural name, or under an alias if another module has that name."""
    file = frozen(file)
    if not file.is_file():
        raise ConfigError(f"there is no file {file}.")
    parts = file.relative_to(import_root(file)).with_suffix("").parts
    name = ".".join(part for part in parts if part != "__init__")
    if not any("." in part for part in parts) and _resolves_to(name, file):
        return importlib.import_module(name)
    alias = _alias(file)
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, file, loader=CopyLoader(alias, str(file)))
        assert spec is not None and spec.loader is not None
        module = sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return sys.modules[alias]


def is_users_file(file: str, roots: Sequence[Path]) -> bool:
    """Whether a file is the user's own, as opposed to Python's or an installed package's under the same folder."""
    path = Path(file)
    return not is_library_file(path) and any(path.is_relative_to(root) for root in roots)


def _load_dotted(place: str) -> Any:
    """A module, or a class in one: Hydra names a class method as `package.Class.method`."""
    parent, _, name = place.rpartition(".")
    try:
        return load_module(place)
    except ConfigError as error:
        missing = error.__cause__.name if isinstance(error.__cause__, ModuleNotFoundError) else None
        lacks_submodule = missing and "." in missing and f"{place}.".startswith(f"{missing}.")
        if lacks_submodule and hasattr(holder := _load_dotted(parent), name):
            return getattr(holder, name)
        raise


def _resolves_to(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):  # A parent of that name is some other module.
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file.resolve()


def _alias(file: Path) -> str:
    return f"{ALIAS}{hashlib.sha256(os.fsencode(live(file))).hexdigest()[:12]}"


def _belongs(name: str, file: Path, roots: Sequence[Path]) -> bool:
    top = name.partition(".")[0]
    return name == _alias(file) or any(file == root / f"{top}.py" or file.is_relative_to(root / top) for root in roots)


def _location(module: object) -> Path | None:
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None:
        return None
    if spec.has_location:
        return Path(spec.origin)
    return next(map(Path, spec.submodule_search_locations or ()), None)  # A namespace package.


def _is_edited(file: Path) -> bool:
    return not file.is_file() or file.read_bytes() != loaded[file]


def _is_source(frame: traceback.FrameSummary) -> bool:
    return frame.filename != __file__ and "importlib" not in frame.filename
