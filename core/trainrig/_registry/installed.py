"""Reads the entry points of the installed packages, each package apart, since any of them may be damaged."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from importlib_metadata import distribution, distributions

if TYPE_CHECKING:
    from importlib_metadata import IDistribution


class Point(NamedTuple):
    name: str
    distribution: str
    version: str | None
    target: str
    """`module` or `module:object`."""
    damage: str | None


def entry_points(group: str) -> list[Point]:
    """A group's entry points, sorted by name. importlib's function would raise if any package's are damaged."""
    copies: dict[str, list[IDistribution]] = {}
    for each in distributions():
        copies.setdefault(re.sub(r"[_.]+", "_", _name_of_folder(each).lower()), []).append(each)
    # The first on the path hides the others, unless it is what an upgrade has left behind.
    used = [next((x for x in same if len(same) == 1 or _header(x)), same[0]) for same in copies.values()]
    return sorted((point for each in used for point in _points_of(each, group)), key=lambda point: point[:2])


@cache
def own_version() -> str | None:
    return _header(distribution("trainrig")).get("version")


def _points_of(package: IDistribution, group: str) -> Iterator[Point]:
    try:
        text, problem = package.read_text("entry_points.txt") or "", None
    except UnicodeDecodeError as error:
        text, problem = error.object.decode(errors="replace"), "its entry_points.txt is not UTF-8"
    except OSError:  # Nothing says that it is a plugin.
        return
    sections = re.findall(rf"^[ \t]*\[{group}\][ \t]*$(.*?)(?=^[ \t]*\[|\Z)", text, re.MULTILINE | re.DOTALL)
    lines = [line.strip() for section in sections for line in section.splitlines()]
    if not (lines := [line for line in lines if line and not line.startswith("#")]):
        return
    header = _header(package)
    if not {"name", "version"} <= header.keys():
        problem = "its METADATA is missing or damaged"
    for line in lines:
        name, _, target = (part.strip() for part in line.partition("="))
        damage = problem or (None if name and target else f"its entry_points.txt has the line {line!r}")
        damage = damage and f"{damage}, in {_folder(package)}. Install it again, or delete that folder"
        yield Point(name, header.get("name") or _name_of_folder(package), header.get("version"), target, damage)


def _header(package: IDistribution) -> dict[str, str]:
    """Its name and version. importlib would import `email`, and parse the whole README once for each of the two."""
    try:
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
    except (UnicodeDecodeError, OSError):
        return {}
    fields = re.findall(r"^(name|version):[ \t]*(\S+)", text.partition("\n\n")[0], re.MULTILINE | re.IGNORECASE)
    return {key.lower(): value for key, value in fields}


def _folder(package: IDistribution) -> str:
    return str(getattr(package, "_path", package))  # It has no public name.


def _name_of_folder(package: IDistribution) -> str:
    folder = Path(_folder(package))
    if folder.suffix in (".dist-info", ".egg-info"):
        return folder.stem.partition("-")[0]
    return _header(package).get("name", str(folder))
