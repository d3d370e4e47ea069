"""Tells the files of Python and of installed packages from the user's own."""

import os
import sysconfig
from functools import cache


def is_library_file(file: str | os.PathLike[str]) -> bool:
    """Also where the environment lies inside the project, as conda's does for a project in the home folder."""
    path = os.fspath(file)
    return path.startswith(_folders()) or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@cache
def _folders() -> tuple[str, ...]:
    return tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))
