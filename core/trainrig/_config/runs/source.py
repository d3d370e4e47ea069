"""source/: the user's files that the run has loaded, or that the config names and those import."""

import ast
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from pathlib import Path

from trainrig._base.errors import ConfigError, listed
from trainrig._base.terminal import notice
from trainrig._config.plan.plan import Plan
from trainrig._config.resolve import imports_of, references
from trainrig._config.tree import Node
from trainrig._folder.atomic import contents, replacing
from trainrig._folder.record import RunRecord, checksum, record_if_any
from trainrig._registry.frozen import frozen, live
from trainrig._registry.imports import file_of, import_root, is_users_file
from trainrig._registry.loading import loaded, loading_from

FOLDER = "source"

# The parts are short, because a file system refuses even to look for a very long name.
_IMPORT_PATH = re.compile(r"\w{1,60}([.:]\w{1,60}){1,10}")
_FILE_PATH = re.compile(r"[^\0\n]{1,200}\.py")


class Source:
    """The files behind a plan, with the bytes that this process has loaded, or else those on disk."""

    def __init__(self, plan: Plan, earlier: RunRecord | None = None) -> None:
        """`earlier` names the files that the run has needed so far, which this process may have yet to load."""
        self._roots = plan.roots
        self.files = _reachable(plan)
        self.catch_up()
        if earlier and earlier.source_root:
            root = frozen(Path(earlier.source_root))
            for place in filter(None, (root, self.root)):  # The project may have moved.
                files = [place / name for name in earlier.source_checksums]
                if known := [each for each in files if is_users_file(str(each), self._roots) and each.is_file()]:
                    self.files = {each: _bytes_of(each) for each in known} | self.files
                    break

    @property
    def root(self) -> Path | None:
        folders = [root for root in self._roots if any(file.is_relative_to(root) for file in self.files)]
        return Path(os.path.commonpath(folders)) if folders else None

    def catch_up(self) -> bool:
        """Take in what has been loaded since. False if there is nothing."""
        new = {file: code for file, code in list(loaded.items()) if self.files.get(file) != code}
        self.files |= (own := {file: code for file, code in new.items() if is_users_file(str(file), self._roots)})
        return bool(own)

    def write_to(self, copy: Path) -> None:
        copy.mkdir(exist_ok=True)
        for name, code in self._by_name().items():
            if not (copy / name).exists():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(copy / name) as file:
                    file.write(code)

    def differences(self, copy: Path) -> list[str]:
        """The files that were edited or removed since the copy was made."""
        own = self._by_name()
        return sorted(
            str(name) for file in copy.rglob("*.py") if own.get(name := file.relative_to(copy)) != file.read_bytes()
        )

    def checksums(self) -> dict[str, str]:
        return {name.as_posix(): checksum(code) for name, code in self._by_name().items()}

    def _by_name(self) -> dict[Path, bytes]:
        root = self.root
        return {file.relative_to(root): self.files[file] for file in sorted(self.files)} if root else {}


def serving_copies(roots: Sequence[Path]) -> AbstractContextManager[None]:
    """Where a plan imports from a run's source/, a file that the code loads by its live path comes from there too."""
    for copy in (each for root in roots for each in (root, *root.parents) if each.name == FOLDER):
        if (record := record_if_any(copy.parent)) and record.source_root:
            files = [file.relative_to(copy) for file in copy.rglob("*.py")]
            return loading_from({Path(record.source_root, name): copy / name for name in files}.get)
    return nullcontext()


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
    if all(file.read_bytes() == contents(root / file.relative_to(copy)) for file in copy.rglob("*.py")):
        return
    for node in (
        *references(tree),
        *tree.items_at("plugins"),
        *tree.items_at("python_path"),
        *tree.items_at("imports"),
    ):
        if Path(node.value).is_relative_to(root):
            node.value = str(copy / Path(node.value).relative_to(root))


def _not_as_recorded(folder: Path, checksums: Mapping[str, str]) -> list[Path]:
    files = {folder / name: expected for name, expected in checksums.items()}
    return [file for file, expected in files.items() if not file.is_file() or checksum(file.read_bytes()) != expected]


def _reachable(plan: Plan) -> dict[Path, bytes]:
    waiting = [Path(file) for file in plan.keys.plugins]
    for place in (node.value for node in imports_of(plan.tree)):
        waiting += [Path(place)] if place.endswith(".py") else _module_files(place.split("."), plan.roots)
    targets = [slot.target for slot in plan.slots() if slot.component]
    # An argument may be an import path too, as for a parameter that takes a class.
    arguments = [node.value for slot in plan.slots() for _, node in slot.args.walk() if _is_import_path(node.value)]
    for reference in (*targets, *arguments, *(node.value for node in references(plan.tree))):
        file = file_of(reference)
        waiting += [file] if file else _module_files(re.split(r"[.:]", reference), plan.roots)
    return reachable_from(waiting, plan.roots)


def reachable_from(files: Sequence[Path], roots: Sequence[Path]) -> dict[Path, bytes]:
    """Those files, and the ones below `roots` that they import or name. No code is run."""
    waiting = list(files)
    found: dict[Path, bytes] = {}
    while waiting:
        file = frozen(waiting.pop())
        if file not in found and is_users_file(str(file), roots):
            found[file] = code = _bytes_of(file)
            root = import_root(file)
            waiting += _module_files(file.relative_to(root).with_suffix("").parts, [root])
            waiting += named_by(file, code, roots)
    return found


def _bytes_of(file: Path) -> bytes:
    return loaded[file] if file in loaded else file.read_bytes()


def _is_import_path(value: object) -> bool:
    return isinstance(value, str) and bool(_IMPORT_PATH.fullmatch(value)) and not file_of(value)


@lru_cache(maxsize=256)
def _mentions_in(code: bytes) -> list[ast.Import | ast.ImportFrom | str]:
    """Its imports, and its texts that name a Python file."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:  # Python reports it if the file is ever imported.
        return []
    texts = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return [
        *(each for each in nodes if isinstance(each, ast.Import | ast.ImportFrom)),
        *filter(_FILE_PATH.fullmatch, texts),
    ]


def named_by(file: Path, code: bytes, roots: Sequence[Path]) -> Iterator[Path]:
    for mention in _mentions_in(code):
        if isinstance(mention, str):  # As for `exec`, which gets text and so cannot be seen to load a file.
            places = (Path(os.path.normpath(folder / mention)) for folder in (file.parent, *roots))
            yield from filter(os.path.isfile, places)
        elif isinstance(mention, ast.Import):
            for alias in mention.names:
                yield from _module_files(alias.name.split("."), roots)
        else:
            starts = file.parents[mention.level - 1 : mention.level] if mention.level else roots
            package = mention.module.split(".") if mention.module else []
            for alias in mention.names:
                yield from _module_files([*package, alias.name], starts)


def _module_files(parts: Sequence[str], roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing a dotted name would run."""
    for root in roots:
        for length in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:length])
            yield from (file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file())


def keep_source(source: Source, record: RunRecord, folder: Path) -> None:
    """Write source/. If files have changed since the last attempt, its copy is kept as source-until-stepN."""
    copy = folder / FOLDER
    if copy.is_dir() and source.differences(copy):
        earlier = folder / f"source-until-step{record.step}"
        if earlier.exists():
            shutil.rmtree(copy)
        else:
            copy.rename(earlier)
    source.write_to(copy)
    record.source_checksums = source.checksums()
    record.source_root = str(live(source.root)) if source.root else None
