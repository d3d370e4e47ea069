"""Fills in a merged tree's variables, and makes its paths absolute."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainrig._base.errors import ConfigError, Problems
from trainrig._base.secrets import VARIABLE
from trainrig._config.limits import Budget
from trainrig._config.read import is_run_folder
from trainrig._config.tree import KeyPath, Node, Supplied, slot_kind, without_stage
from trainrig._folder.storage import as_url, split_url
from trainrig._registry.frozen import frozen
from trainrig._registry.imports import file_of, is_installed
from trainrig._registry.registry import Registry

_TAKE_URLS = (("work_dir",), ("start_from",), ("start_from", "path"))


def resolve(tree: Node, problems: Problems) -> None:
    """In place: fill in variables, make paths absolute, and add the folders of the user's modules to `python_path`."""
    budget = Budget()
    for path, node in tree.walk():
        # A plan may be made again from a plan's tree, and a variable's value is never read for further variables.
        if isinstance(node.value, str) and not node.supplied.variables and VARIABLE.search(node.value):
            with problems.gathering():
                interpolate(node, budget)
        if _is_label(path) and type(node.value) in (int, float):
            node.value = str(node.text or node.value)  # `version: 1.10` is not 1.1.
        if isinstance(node.value, str) and "\0" in node.value:
            problems.add(node.origin.problem("text may not hold a NUL character."))
        elif isinstance(node.value, str) and _is_path(path, node.value):
            node.anchor_path()
    _resolve_work_dir(tree)

    folders = []
    for node in references(tree):
        if file := file_of(node.value):
            node.value = f"{(node.origin.folder / file.expanduser()).resolve()}:{node.value.rpartition(':')[2]}"
        folders += [node.origin.folder] if file else _module_folders(node, tree)
    for node in imports_of(tree):
        folders += [node.origin.folder] if node.value.endswith(".py") else _module_folders(node, tree)
    listing = tree.get("python_path") or Node([], tree.origin)
    if isinstance(listing.value, list):
        known = [item.value for item in listing.value]
        own = [folder for folder in dict.fromkeys(folders) if not is_run_folder(folder)]
        listing.value += [Node(str(folder), listing.origin) for folder in own if str(folder) not in known]
        tree.value["python_path"] = listing


def target_names(tree: Node) -> Iterator[tuple[KeyPath, Node]]:
    """The nodes that name a target: by registered name, bare class name or import path."""
    for path, node in tree.walk():
        if isinstance(node.value, str) and path:
            is_slot_name = path[-1] == "name" and slot_kind(path[:-1]) is not None
            if is_slot_name or path[-1] in ("class_path", "_target_", "ref"):
                yield path, node


def references(tree: Node) -> Iterator[Node]:
    """The nodes that hold an import path."""
    return (node for _, node in target_names(tree) if re.search(r"[.:]", node.value))


def imports_of(tree: Node) -> list[Node]:
    return [node for node in tree.items_at("imports") if isinstance(node.value, str)]


def _module_folders(node: Node, tree: Node) -> list[Path]:
    """Where a user's module is: beside the config that names it, beside the first config, or in the current folder."""
    top = re.split(r"[.:]", node.value)[0]
    if not top:
        return []
    named = [Path(str(item.value)) for item in tree.items_at("python_path")]
    found = []
    for folder in dict.fromkeys((node.origin.folder, *named, tree.origin.folder, Path.cwd())):
        is_module = frozen(folder / f"{top}.py").is_file() or frozen(folder / top / "__init__.py").is_file()
        if not is_module and not frozen(folder / top).exists():
            continue
        if folder == node.origin.folder or not is_installed(top, besides=frozen(folder)):
            found.append(folder)
        if is_module:  # A bare folder may be a namespace package, or may only hold configs or data.
            break
    return found


def _resolve_work_dir(tree: Node) -> None:
    work_dir = tree.get("work_dir") or Node("runs", tree.origin)
    if not isinstance(work_dir.value, str):
        return  # The check of types reports it.
    place = as_url(work_dir.value) or Path(work_dir.value).expanduser().absolute()
    tree.value["work_dir"] = replace(work_dir, value=str(place))


def check_urls(tree: Node, registry: Registry, problems: Problems) -> bool:
    """Report each URL that is malformed or that no plugin takes. Returns whether the config has any URL."""
    nodes = [node for path, node in tree.walk() if without_stage(path) in _TAKE_URLS]
    urls = [(node, url) for node in nodes if isinstance(node.value, str) and (url := as_url(node.value))]
    for node, url in urls:
        try:
            registry.storage(url.partition("://")[0])
            split_url(url)
        except ConfigError as error:
            problems.add(node.origin.problem(str(error)))
    return bool(urls)


def _is_label(path: KeyPath) -> bool:
    return path in (("name",), ("version",)) or (len(path) == 3 and (path[0], path[2]) == ("stages", "name"))


def _is_path(path: KeyPath, value: str) -> bool:
    match without_stage(path):
        case ("plugins" | "python_path", int()):
            return True
        case ("start_from", "path"):
            return not as_url(value)
        case ("imports", int()):
            return value.endswith(".py")
        case ("start_from",):
            return value not in ("last", "best") and not as_url(value)
    return False


def interpolate(node: Node, budget: Budget) -> None:
    """Fill in `${env:NAME}` and `${config_dir}`, and note on the node which variables went into it."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] is not None and match[1] not in os.environ:
            why = " The run has recorded only its name." if node.origin.is_recorded else ""
            raise node.origin.error(f"the environment variable {match[1]} is not set.{why} Set it, or give a value.")
        value = str(node.origin.folder) if match[1] is None else os.environ[match[1]]
        budget.add_text(node.origin, value)
        return value

    written, secrets = str(node.value), node.supplied.secrets
    node.value, node.text = VARIABLE.sub(value_of, written), written
    variables = {name: os.environ[name] for name in VARIABLE.findall(written) if name}
    node.supplied = Supplied(variables, secrets=secrets)
