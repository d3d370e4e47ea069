"""An `engine run` command that is to run later, as a job. The script is only read, since running it would train."""

import ast
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import secrets_within
from trainrig._config.runs.freezing import freeze_files, is_checked_out
from trainrig._config.runs.source import reachable_from
from trainrig._folder import folder as folders
from trainrig._folder.jobs import is_reserved
from trainrig._registry.imports import import_root
from trainrig._script.differences import without_secrets
from trainrig._script.program import CommandLine
from trainrig._script.run import ScriptRun
from trainrig._script.settings import Settings, shown_settings

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")


class Script:
    """An `engine run` command, with what a scheduler's plugin needs of an `Engine`."""

    def __init__(self, *words: str) -> None:
        """The words of `engine run`, without `--resume`. Raises `ConfigError`."""
        self._line = CommandLine.parse(words)
        self._settings = Settings(sources=self._line.overrides)
        self._plan = self._settings.plan(self._line.name)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings."""
        return shown_settings(self._plan)

    def destination(self, resume: bool = False) -> Path:
        """The folder that `engine run` would use now. It refuses a resume with other arguments. Nothing is written."""
        run, version = ScriptRun(self._plan, resume=resume), self._plan.keys.version
        run.note_arguments(without_secrets([self._line.name, *self._line.arguments]))
        folder = run.resumed or run.parent / (version or folders.next_version(run.parent))
        if not run.resumed and not (resume and is_reserved(folder)):
            folders.refuse_existing(folder)
        return folder

    def freeze(self, folder: str | os.PathLike[str]) -> None:
        """Copy the script and its code into `folder`, for a process that has that in the variable TRAINRIG_FROZEN."""
        line = self._line
        if any(map(secrets_within, (shlex.join(line.arguments), *line.arguments))):
            raise ConfigError(
                "the script's arguments hold a secret, which the job's files would keep. Export it, and have the "
                "script read that variable."
            )
        main = _file_of_module(line.program) if line.is_module else Path(os.path.abspath(line.program))
        if not main.is_file():
            raise ConfigError(f"{line.program} is a folder. Give the script in it, or -m MODULE.")
        start = Path.cwd() if line.is_module else main.resolve().parent
        code, checkouts = _code_behind([main, main.resolve()], [start, main.parent])
        named = (Path(os.path.abspath(part)) for word in line.arguments for part in (word, word.partition("=")[2]))
        configs = {each for each in (*named, *_hydras_configs(code)) if each.suffix in _CONFIG_SUFFIXES}
        plan = replace(self._plan, roots=(start, *self._plan.roots))
        layers = self._settings.layers(line.name)
        freeze_files(layers, plan, Path(folder).absolute(), code, checkouts, set(filter(os.path.isfile, configs)))


def _file_of_module(module: str) -> Path:
    """Python would import its packages to find it."""
    top, *rest = module.split(".")
    for place in (Path.cwd() / top, *_places_of(top)):
        for file in (place.joinpath(*rest, "__main__.py"), Path(f"{place.joinpath(*rest)}.py")):
            if file.is_file():
                return file
    raise ConfigError(f"there is no module {module} that can be run. Check the spelling, or install its package.")


def _places_of(top: str) -> list[Path]:
    """A top-level package's folders, or a module's file without its suffix."""
    with suppress(ValueError):  # It has no name, or was made without a spec.
        if (spec := importlib.util.find_spec(top)) and spec.submodule_search_locations:
            return list(map(Path, spec.submodule_search_locations))
        if spec and spec.has_location and spec.origin:
            return [Path(spec.origin).with_suffix("")]
    return []


def _code_behind(files: list[Path], roots: list[Path]) -> tuple[dict[Path, ast.Module], set[Path]]:
    """The user's modules that these files reach, and the checkouts that they import, as from `pip install -e`."""
    trees: dict[Path, ast.Module] = {}
    checkouts: set[Path] = set()
    while new := (sources := reachable_from(files, [*roots, *checkouts])).keys() - trees.keys():
        trees |= {file: _parsed(file, sources[file], is_needed=file in files) for file in new}
        for top in {top for file in new for top in _imported_by(trees[file])} - sys.stdlib_module_names:
            found = (each for place in _places_of(top) for each in (place / "__init__.py", Path(f"{place}.py")))
            checkouts |= {import_root(each) for each in found if is_checked_out(top, str(each))}
    return trees, checkouts


def _parsed(file: Path, code: bytes, *, is_needed: bool) -> ast.Module:
    try:
        return ast.parse(code)
    except SyntaxError as error:
        if is_needed:
            raise ConfigError(f"{file}:{error.lineno}: {error.msg}. Mend that, then submit again.") from None
        return ast.Module([], [])  # Python reports it if the file is ever imported.


def _imported_by(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _hydras_configs(code: dict[Path, ast.Module]) -> Iterator[Path]:
    """Those in the folder that `hydra.main` is given. Below the code's own folder lie logs, which have configs too."""
    for file, tree in code.items():
        for node in ast.walk(tree):
            match node:
                case ast.keyword(arg="config_path", value=ast.Constant(value=str(path))):
                    folder = Path(os.path.normpath(file.parent / path))
                    yield from folder.glob("*.yaml" if file.is_relative_to(folder) else "**/*.yaml")
