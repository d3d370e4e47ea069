"""Keeps `__pycache__` out of users' projects and run folders.

`sys.dont_write_bytecode` would do it for every library too, and uv installs those with no bytecode. Each start would
then compile torch again.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import machinery
from typing import Any


class UncachedLoader(machinery.SourceFileLoader):
    def set_data(self, *arguments: Any, **keywords: Any) -> None:
        """The import system writes bytecode through this."""


def uncached_finder(folder: str) -> machinery.FileFinder:
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


@contextmanager
def without_bytecode(is_users_folder: Callable[[str], bool]) -> Iterator[None]:
    def finder_for(folder: str) -> machinery.FileFinder:
        if not (is_users_folder(folder) and os.path.isdir(folder)):
            raise ImportError("the next hook has this folder")
        return uncached_finder(folder)

    def forget_finders() -> None:
        for folder in [each for each in sys.path_importer_cache if is_users_folder(each)]:
            del sys.path_importer_cache[folder]

    sys.path_hooks.insert(0, finder_for)
    forget_finders()
    try:
        yield
    finally:
        sys.path_hooks.remove(finder_for)
        forget_finders()
