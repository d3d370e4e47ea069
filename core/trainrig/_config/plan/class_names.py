"""Finds the class behind a bare name such as `Adam`: among torch's and Lightning's own, then in `imports`."""

import ast
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from trainrig._base.errors import ConfigError, Problems, listed, suggest
from trainrig._config.resolve import imports_of, target_names
from trainrig._config.tree import Node, Origin, slot_kind
from trainrig._registry.imports import load, load_module
from trainrig._registry.kinds import kind_for_slot
from trainrig._registry.registry import Registry

# Each public module, and the file that lists its names. We parse those files, since a check may not import torch.
_LIBRARY_MODULES = {
    "torch.optim": "optim/__init__.py",
    "torch.optim.lr_scheduler": "optim/lr_scheduler.py",
    "torch.nn": "nn/modules/__init__.py",
    "torch.utils.data": "utils/data/__init__.py",
    "lightning.pytorch.callbacks": "pytorch/callbacks/__init__.py",
    "lightning.pytorch.loggers": "pytorch/loggers/__init__.py",
    "lightning.pytorch.strategies": "pytorch/strategies/__init__.py",
    "lightning.pytorch.plugins": "pytorch/plugins/__init__.py",
    "lightning.pytorch.profilers": "pytorch/profilers/__init__.py",
}


def library_path(name: str) -> str | None:
    """The import path of torch's or Lightning's class of that name."""
    if not name[:1].isupper():
        return None
    return next((f"{module}.{name}" for module in _LIBRARY_MODULES if name in _exported_by(module)), None)


def resolve_class_names(tree: Node, registry: Registry, problems: Problems) -> None:
    """Write out the paths of torch's and Lightning's classes. Other bare names wait until `imports` is imported."""
    imports = tuple((node.value, replace(node.origin, imports=())) for node in imports_of(tree))
    for _, node in tree.walk():
        if node.origin.imports != imports:
            node.origin = replace(node.origin, imports=imports)
    for path, node in target_names(tree):
        kind = slot_kind(path[:-1])
        registered = kind_for_slot(kind)
        if not node.value.isidentifier() or path[-1] == "ref":
            continue
        if registered and registry.matching(registered.name, node.value):
            continue
        if imports and kind in ("model", "module"):
            continue  # The user's model called Transformer is not torch's layer of that name.
        if full_path := library_path(node.value):
            node.value = full_path
        elif kind is None and not imports:
            problems.add(node.origin.problem(no_import_path(node.value, node.origin)))


def load_target(reference: str, origin: Origin) -> Any:
    """The object behind an import path or a bare name. An error is placed at `origin`."""
    if reference.isidentifier():
        return _load_bare(reference, origin)
    with _placed_at(origin):
        return load(reference)


def load_imports(origin: Origin) -> list[ModuleType]:
    modules = []
    for place, named_at in origin.imports:
        with _placed_at(named_at):
            modules.append(load_module(place))
    return modules


def no_import_path(name: str, origin: Origin) -> str:
    module = defining_module(name, origin) or "package.module"
    forms = f"package.module:{name} or file.py:{name}"
    return f"{name!r} is no import path. Write {forms}, or say where to look for it: imports=[{module}]"


def defining_module(name: str, origin: Origin) -> str | None:
    """A module beside the config that has a class of that name, for an error to suggest."""
    definition = re.compile(rb"^class %b\b" % re.escape(name).encode(), re.MULTILINE)
    files = (file for file in sorted(origin.folder.glob("*.py")) if file.is_file() and os.access(file, os.R_OK))
    return next((file.stem for file in files if definition.search(file.read_bytes())), None)


def _load_bare(name: str, origin: Origin) -> Any:
    modules = load_imports(origin)
    for module in modules:
        if hasattr(module, name):
            return getattr(module, name)
    if full_path := library_path(name):
        return load(full_path)
    if not modules:
        raise origin.error(no_import_path(name, origin))
    known = [each for module in modules for each in dir(module) if each[:1].isupper()]
    places = listed(place for place, _ in origin.imports)
    raise origin.error(f"there is no {name!r} in torch, Lightning or the imports ({places}). {suggest(name, known)}")


@contextmanager
def _placed_at(origin: Origin) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise origin.error(str(error)) from error.__cause__


@functools.cache
def _exported_by(module: str) -> frozenset[str]:
    package = importlib.util.find_spec(module.partition(".")[0])
    assert package is not None and package.origin is not None
    source = Path(package.origin).parent / _LIBRARY_MODULES[module]
    for statement in ast.parse(source.read_bytes()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            return frozenset(ast.literal_eval(statement.value))
    return frozenset()
