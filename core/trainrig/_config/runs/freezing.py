"""Makes the copies that `trainrig._registry.frozen` reads."""

import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError
from trainrig._base.libraries import is_library_file
from trainrig._config.plan.plan import Plan
from trainrig._config.runs.source import Source
from trainrig._config.secrets import written_secrets
from trainrig._config.sources import Layers
from trainrig._registry.frozen import IMPORT_ROOTS, frozen_root, note_files, place_in
from trainrig._registry.imports import forget_projects, import_root, is_users_file
from trainrig._registry.loading import loaded

_COMMIT = ".commit"

_watchers: list[list[tuple[str, int]]] = []


@contextmanager
def watching_opens(root: Path) -> Iterator[list[tuple[str, int]]]:
    """Lists each file that the block opens, with the flags."""
    if not (root / IMPORT_ROOTS).exists():
        forget_projects()  # Their imports must happen in sight.
    _add_audit_hook()
    opened: list[tuple[str, int]] = []
    _watchers.append(opened)
    try:
        yield opened
    finally:
        _watchers.pop()


@cache
def _add_audit_hook() -> None:
    """Python cannot remove one, so it is added only to a process that freezes."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            _watchers[-1].append((os.path.abspath(os.fsdecode(arguments[0])), arguments[2]))

    sys.addaudithook(hear)


def _files_read(opened: Sequence[tuple[str, int]], roots: Sequence[Path]) -> set[Path]:
    """The project's files that were only read. Not a `.env`, whose variables get their values in the job."""
    own = [(Path(file), flags) for file, flags in set(opened) if is_users_file(file, roots)]
    read = {file for file, _ in own} - {file for file, flags in own if flags & (os.O_WRONLY | os.O_RDWR)}
    return {each for each in read if each.is_file() and each.suffix != ".pyc" and not each.name.startswith(".env")}


def freeze(layers: Layers, plan: Plan, root: Path, opened: Sequence[tuple[str, int]]) -> None:
    """Copy the configs and code into `root`. Import the plan's targets first, which shows what else they need."""
    imported = _checked_out_modules()
    elsewhere = {import_root(file) for file in imported if not any(map(file.is_relative_to, plan.roots))}
    freeze_files(layers, plan, root, imported, elsewhere, _files_read(opened, plan.roots) - {*loaded, *imported})


def freeze_files(
    layers: Layers, plan: Plan, root: Path, imported: Collection[Path], elsewhere: set[Path], read: set[Path]
) -> None:
    """`imported` is code besides the plan's, and `elsewhere` has the folders from which Python found it by itself.

    `read` is not copied, and stops the job if it changes.
    """
    if secrets := [node for layer in (*layers.configs, *layers.overrides) for node in written_secrets(layer)]:
        fix = "this holds a secret, which the job's files would keep. Export it, and write ${env:NAME} in its place."
        raise ConfigError(*(node.origin.problem(fix) for node in secrets))
    configs = [Path(layer.origin.source) for layer in layers.configs if layer.origin.source != "mapping"]
    files = {*configs, *imported, *Source(plan).files}
    read = read - {*configs}
    if not read and (root / IMPORT_ROOTS).exists() and all(place_in(root, file).exists() for file in files):
        return  # As for most points of a sweep.
    try:
        root.mkdir(parents=True, exist_ok=True)
        for file in files:
            _copy(file, root)
        for folder in {*filter(Path.is_dir, plan.roots), *(file.parent for file in imported)}:
            _copy_modules(folder, root)
        with (root / IMPORT_ROOTS).open("a+b") as listing:
            listing.seek(0)
            known = listing.read().split(b"\0")
            listing.writelines(each + b"\0" for each in sorted(map(os.fsencode, elsewhere)) if each not in known)
        if read:
            note_files(root, read)
        if not (root / _COMMIT).exists():
            (root / _COMMIT).write_text(git_commit(plan) or "")
    except OSError as error:
        raise ConfigError(f"cannot copy the project's code: {error}.") from error


def git_commit(plan: Plan) -> str | None:
    """The project's HEAD. In a submitted job, what that was when the project was frozen."""
    if (root := frozen_root()) and (root / _COMMIT).is_file():
        return (root / _COMMIT).read_text() or None
    if shutil.which("git") is None:
        return None
    folder = plan.roots[0] if plan.roots else Path.cwd()
    answer = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=False)
    return answer.stdout.strip() if answer.returncode == 0 else None


def _checked_out_modules() -> list[Path]:
    names = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return [Path(file) for name, file in names.items() if isinstance(file, str) and is_checked_out(name, file)]


def is_checked_out(module: str, file: str) -> bool:
    """Whether a module comes from a checkout, as after `pip install -e`. The engine's own do not count."""
    if module.startswith(("trainrig", "__")) or is_library_file(file):
        return False
    return file.endswith(".py") and os.path.isabs(file) and os.path.isfile(file)


def _copy_modules(folder: Path, root: Path) -> None:
    """Copy all modules and packages in a folder, since code may import one by a name that it computes."""
    place_in(root, folder).mkdir(parents=True, exist_ok=True)
    for entry in folder.iterdir():
        if entry.suffix == ".py" and os.path.isfile(entry) and os.access(entry, os.R_OK):
            _copy(entry, root)
        elif os.path.isfile(entry / "__init__.py") and not folder.resolve().is_relative_to(entry.resolve()):
            _copy_modules(entry, root)


def _copy(file: Path, root: Path) -> None:
    if not (copy := place_in(root, file)).exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
