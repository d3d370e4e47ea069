"""Sees which of the users' Python files are loaded, and with which bytes: by an import, by a spec or by `runpy`.

Their bytecode is neither read nor written. So what is seen is what runs, and `__pycache__` stays out of projects and
run folders. `sys.dont_write_bytecode` would hold for every library too, and uv installs those with no bytecode.
"""

import io
import marshal
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import IO, Any

Locator = Callable[[Path], Path | None]
"""For one of the users' files, where to read it from. None for any other."""

loaded: dict[Path, bytes] = {}
"""What each of the users' files held when this process last loaded it."""

_CLOCK_SLACK, _BYTECODE_HEADER = 2, 16

_locators: list[Locator] = []
_get_code, _open_code = SourceFileLoader.get_code, io.open_code


@contextmanager
def loading_from(locate: Locator) -> Iterator[None]:
    """In the block, record and serve the files that `locate` knows. Where blocks nest, the innermost is asked first."""
    _locators.append(locate)
    _patch(_users_code, _open_users_code)
    try:
        yield
    finally:
        _locators.remove(locate)
        if not _locators:
            _patch(_get_code, _open_code)


def _patch(get_code: Any, open_code: Any) -> None:
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign]
    io.open_code = open_code


def _users_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    path = loader.get_filename(name)
    source = _users_source(path)
    return _get_code(loader, name) if source is None else loader.source_to_code(source, path)


def _open_users_code(path: str) -> IO[bytes]:
    source = _users_source(path)
    return _open_code(path) if source is None else io.BytesIO(source)


def _users_source(path: str) -> bytes | None:
    given = Path(os.path.abspath(path))
    file = next(filter(None, (locate(given) for locate in reversed(_locators))), None)
    if file is None or file.suffix != ".py":
        return None
    loaded[file] = source = file.read_bytes()
    return source


def edited_since_import(files: Collection[Path]) -> list[Path]:
    """The files that were imported outside `loading_from`, as in a notebook, and have been edited since."""
    import psutil

    began, edited = psutil.Process().create_time(), []
    unseen = {str(file) for file in files if file not in loaded and file.stat().st_mtime >= began - _CLOCK_SLACK}
    for module in list(sys.modules.values()) if unseen else ():
        names = getattr(module, "__dict__", {})
        is_plain = type(names.get("__loader__")) is SourceFileLoader  # Any other may have rewritten the code.
        if is_plain and (file := names.get("__file__")) in unseen and not _is_as_on_disk(names, file):
            edited.append(Path(file))
    return edited


def _is_as_on_disk(names: dict[str, Any], file: str) -> bool:
    """Whether the module's functions, and its cached bytecode, are what the file compiles to now."""
    try:
        now = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    except SyntaxError:
        return False
    members = [
        *names.values(),
        *(each for cls in names.values() if issubclass(type(cls), type) for each in vars(cls).values()),
    ]
    running = [each.__code__ for each in members if type(each) is FunctionType and each.__code__.co_filename == file]
    cached = Path(getattr(names.get("__spec__"), "cached", None) or "")
    if not sys.dont_write_bytecode and cached.is_file() and os.access(cached, os.W_OK):
        running.append(marshal.loads(cached.read_bytes()[_BYTECODE_HEADER:]))
    return set(running) <= set(_nested(now))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
