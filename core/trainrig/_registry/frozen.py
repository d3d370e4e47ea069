"""The copies of a project's code and configs that a submitted job reads in place of the live files.

They lie in one folder, each under its whole path. Configs and `__file__` keep the live paths, so that a run records
what it would have without a job, and code finds the data that lies beside it.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from trainrig._base.errors import ConfigError, listed

VARIABLE = "TRAINRIG_FROZEN"
IMPORT_ROOTS = ".import-roots"
"""A file that lists where the packages are that Python found by itself, as after `pip install -e`."""
_NOTED = ".files-read"
"""A file that lists the project's other files which its code reads as it is imported, such as settings."""


def frozen_root() -> Path | None:
    return Path(os.environ[VARIABLE]).absolute() if os.environ.get(VARIABLE) else None


def place_in(root: Path, path: Path) -> Path:
    return path if path.is_relative_to(root) else root.joinpath(*Path(os.path.abspath(path)).parts[1:])


def frozen(path: Path) -> Path:
    """The copy of a file or folder, if this process has one."""
    root = frozen_root()
    return copy if root and os.path.exists(copy := place_in(root, path)) else path


def is_copy(path: Path) -> bool:
    return (root := frozen_root()) is not None and path.is_relative_to(root)


def live(path: Path) -> Path:
    """The original path of a frozen copy. Any other path is returned as it is."""
    root = frozen_root()
    return Path(root.anchor, path.relative_to(root)) if root and path.is_relative_to(root) else path


def require_copies() -> None:
    """In a submitted job, stop if the copies are gone, or if a file that was not copied has changed."""
    if (root := frozen_root()) and not (root / IMPORT_ROOTS).is_file():
        raise ConfigError(f"{VARIABLE} names {root}, and no frozen project is there. Submit the job again.")
    if root and (changed := _changed_files(root)):
        raise ConfigError(
            f"{listed(changed)}: the project's code reads this as it starts, and it has changed since the job was "
            "submitted. Put it back, or submit the job again."
        )


def note_files(root: Path, files: Iterable[Path]) -> None:
    """Record a digest of files that are not copied. They may hold a secret, so the digest is salted and slow."""
    names = sorted({*map(str, files), *_noted(root).get("files", ())})
    salt = os.urandom(16).hex()
    noted = {"files": {name: _stamp(name) for name in names}, "salt": salt, "digest": _digest(names, salt)}
    (root / _NOTED).write_text(json.dumps(noted))


def _changed_files(root: Path) -> list[str]:
    noted = _noted(root)
    touched = [name for name, stamp in noted.get("files", {}).items() if _stamp(name) != stamp]
    return touched if touched and _digest(noted["files"], noted["salt"]) != noted["digest"] else []


def _noted(root: Path) -> dict[str, Any]:
    return dict(json.loads((root / _NOTED).read_bytes())) if (root / _NOTED).is_file() else {}


def _stamp(file: str) -> list[int]:
    return [(status := os.stat(file)).st_size, status.st_ctime_ns] if os.path.isfile(file) else []


def _digest(files: Iterable[str], salt: str) -> str:
    whole = hashlib.sha256()
    for name in filter(os.path.isfile, files):
        with open(name, "rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return hashlib.scrypt(whole.digest(), salt=salt.encode(), n=2**14, r=8, p=1).hex()


def import_from_copies() -> None:
    root = frozen_root()
    if root is None or not (root / IMPORT_ROOTS).is_file():
        return

    def finder_for(folder: str) -> machinery.FileFinder:
        copy = frozen(Path(folder))
        if not (is_copy(copy) and copy.is_dir()):
            raise ImportError("the next hook has this folder")
        return _CopyFinder(copy)

    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.clear()
    sys.path += map(os.fsdecode, filter(None, (root / IMPORT_ROOTS).read_bytes().split(b"\0")))


class _UncachedLoader(machinery.SourceFileLoader):
    def set_data(self, *arguments: Any, **keywords: Any) -> None:
        """The import system writes bytecode through this."""


class CopyLoader(_UncachedLoader):
    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(live(Path(self.path)))
        super().exec_module(module)

    def get_resource_reader(self, name: str | None = None) -> Any:
        return _UncachedLoader(self.name, str(live(Path(self.path)))).get_resource_reader(name)


class _CopyFinder(machinery.FileFinder):
    """What has not been copied, such as a compiled extension, comes from the live folder."""

    def __init__(self, copy: Path) -> None:
        super().__init__(str(copy), (CopyLoader, machinery.SOURCE_SUFFIXES))
        self._live = machinery.FileFinder(
            str(live(copy)),
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_UncachedLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        own = super().find_spec(fullname, target)
        if own and own.loader:
            return own
        other = self._live.find_spec(fullname, target)
        return other if other and (other.loader or not own) else own
