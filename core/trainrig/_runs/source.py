"""source/: the user's files that the config names, and the modules beside them that those import."""

import ast
import filecmp
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from trainrig._config.resolve import imports_of, references
from trainrig._config.tree import Node
from trainrig._errors import ConfigError, listed
from trainrig._frozen import frozen
from trainrig._imports import file_of, import_root, is_users_file
from trainrig._plan.plan import Plan
from trainrig._runs.record import checksum
from trainrig._terminal import notice

# The parts are short, because a file system refuses even to look for a very long name.
_IMPORT_PATH = re.compile(r"\w{1,60}([.:]\w{1,60}){1,10}")


class Source:
    """The live files behind a plan."""

    def __init__(self, plan: Plan) -> None:
        self.files = _reachable(plan)
        folders = [root for root in plan.roots if any(file.is_relative_to(root) for file in self.files)]
        self.root = Path(os.path.commonpath(folders)) if folders else None

    def copy_to(self, copy: Path) -> None:
        copy.mkdir(exist_ok=True)
        for name, file in self._by_name().items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy / name)

    def differences(self, copy: Path) -> list[str]:
        """The files that were edited, added or removed since the copy was made."""
        live = self._by_name()
        names = {*live, *(file.relative_to(copy) for file in copy.rglob("*.py"))}
        return sorted(str(name) for name in names if name not in live or not _same(live[name], copy / name))

    def checksums(self, copy: Path) -> dict[str, str]:
        return {name.as_posix(): checksum((copy / name).read_bytes()) for name in self._by_name()}

    def _by_name(self) -> dict[Path, Path]:
        return {file.relative_to(self.root): file for file in self.files} if self.root else {}


def point_at_copy(tree: Node, root: Path, copy: Path, checksums: Mapping[str, str]) -> None:
    """Make a recorded config import from source/.

    Where every live file still equals its copy, the live ones are used: the code is the same, and it
    finds the data files that lie beside it.
    """
    if damaged := _not_as_recorded(copy, checksums):
        problem = f"{listed(damaged)}: this copy of the run's code is damaged, edited or missing."
        if not _not_as_recorded(root, checksums):
            return notice(f"{problem} The live files are still as they were, and are used.")
        raise ConfigError(
            f"{problem} The live files have changed too. Restore it from {root} or its history. If the change is "
            f"meant, remove the file's entry from source_checksums in {copy.with_name('run.json')}."
        )
    copies = list(copy.rglob("*.py"))
    if all(_same(file, root / file.relative_to(copy)) for file in copies):
        return
    listings = [listing for key in ("plugins", "python_path", "imports") if (listing := tree.get(key))]
    for node in (*references(tree), *(item for listing in listings for item in listing.children().values())):
        if Path(node.value).is_relative_to(root):
            node.value = str(copy / Path(node.value).relative_to(root))


def _not_as_recorded(folder: Path, checksums: Mapping[str, str]) -> list[Path]:
    files = {folder / name: expected for name, expected in checksums.items()}
    return [file for file, expected in files.items() if not file.is_file() or checksum(file.read_bytes()) != expected]


def _same(one: Path, other: Path) -> bool:
    filecmp.clear_cache()
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _reachable(plan: Plan) -> list[Path]:
    waiting = [Path(file) for file in plan.keys.plugins]
    for place in (node.value for node in imports_of(plan.tree)):
        waiting += [Path(place)] if place.endswith(".py") else _module_files(place.split("."), plan.roots)
    targets = [slot.target for slot in plan.slots() if slot.component]
    # An argument may be an import path too, as for a parameter that takes a class.
    arguments = [node.value for slot in plan.slots() for _, node in slot.args.walk() if _is_import_path(node.value)]
    for reference in (*targets, *arguments, *(node.value for node in references(plan.tree))):
        file = file_of(reference)
        waiting += [file] if file else _module_files(re.split(r"[.:]", reference), plan.roots)
    found: set[Path] = set()
    while waiting:
        file = frozen(waiting.pop())
        if file not in found and is_users_file(str(file), plan.roots):
            found.add(file)
            root = import_root(file)
            waiting += _module_files(file.relative_to(root).with_suffix("").parts, [root])
            waiting += _imported_by(file, plan.roots)
    return sorted(found)


def _is_import_path(value: object) -> bool:
    return isinstance(value, str) and bool(_IMPORT_PATH.fullmatch(value)) and not file_of(value)


@lru_cache(maxsize=256)
def _imports_in(code: bytes) -> list[ast.Import | ast.ImportFrom]:
    try:
        return [each for each in ast.walk(ast.parse(code)) if isinstance(each, ast.Import | ast.ImportFrom)]
    except SyntaxError:  # Python reports it if the file is ever imported.
        return []


def _imported_by(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    for statement in _imports_in(file.read_bytes()):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield from _module_files(alias.name.split("."), roots)
        else:
            starts = file.parents[statement.level - 1 : statement.level] if statement.level else roots
            package = statement.module.split(".") if statement.module else []
            for alias in statement.names:
                yield from _module_files([*package, alias.name], starts)


def _module_files(parts: Sequence[str], roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing a dotted name would run."""
    for root in roots:
        for length in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:length])
            yield from (file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file())
