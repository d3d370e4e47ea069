"""From files, mappings and overrides to one tree, with variables filled in and paths made absolute."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainrig._config.merge import merge
from trainrig._config.read import OVERRIDE, read_file, read_mapping, read_override
from trainrig._config.tree import KeyPath, Node, slot_kind
from trainrig._errors import ConfigError, Problems
from trainrig._imports import file_of

Source = str | os.PathLike[str] | Mapping[str, Any]

VARIABLE = re.compile(r"\$\{(?:config_dir|env:([^{}]*))\}")
_URL_SCHEME = re.compile(r"[A-Za-z][\w+.:-]*://")


def read_sources(sources: Sequence[Source]) -> Node:
    """Merge files and mappings in their order, then the `key.path=value` overrides."""
    overrides = [source for source in sources if _is_override(source)]
    configs = [source for source in sources if not _is_override(source)]
    if not configs:
        raise ConfigError("no config was given. Write a starter with: engine init DIR")
    problems, layers = Problems(), []
    for source in configs:
        with problems.gathering():
            layers.append(read_mapping(source) if isinstance(source, Mapping) else read_file(Path(source)))
    for override in overrides:
        with problems.gathering():
            layers.append(read_override(str(override)))
    problems.raise_any()
    tree = Node({}, layers[0].origin)
    for layer in layers:
        tree = merge(tree, layer)
    # Keys that start with x- only hold YAML anchors, and $schema is for editors.
    tree.value = {key: node for key, node in tree.value.items() if not str(key).startswith(("x-", "$schema"))}
    if not tree.get("name"):
        first = configs[0]
        tree.value["name"] = Node("run" if isinstance(first, Mapping) else Path(first).stem, tree.origin)
    return tree


def resolve(tree: Node, problems: Problems) -> None:
    """Fill in `${...}` and make paths absolute, in place."""
    for path, node in tree.walk():
        if isinstance(node.value, str) and VARIABLE.search(node.value):
            with problems.gathering():
                _interpolate(node)
        if _is_label(path) and type(node.value) in (int, float):
            node.value = node.text or str(node.value)  # `version: 1.10` is not 1.1.
        if isinstance(node.value, str) and "\0" in node.value:
            problems.add(node.origin.problem("text may not hold a NUL character."))
        elif isinstance(node.value, str) and _is_path(path, node.value):
            node.anchor_path()
    with problems.gathering():
        _resolve_work_dir(tree)

    folders = []
    for node in references(tree):
        if file := file_of(node.value):
            node.value = f"{(node.origin.folder / file.expanduser()).resolve()}:{node.value.rpartition(':')[2]}"
        top = re.split(r"[.:]", node.value)[0]
        if file or (top and any((node.origin.folder / name).exists() for name in (top, f"{top}.py"))):
            folders.append(node.origin.folder)
    listing = tree.get("python_path") or Node([], tree.origin)
    if isinstance(listing.value, list):
        known = [item.value for item in listing.value]
        recorded = [folder for folder in dict.fromkeys(folders) if not (folder / "run.json").is_file()]
        listing.value += [Node(str(folder), listing.origin) for folder in recorded if str(folder) not in known]
        tree.value["python_path"] = listing


def references(tree: Node) -> Iterator[Node]:
    """The nodes that name something to import."""
    for path, node in tree.walk():
        if isinstance(node.value, str) and path:
            is_slot_name = path[-1] == "name" and slot_kind(path[:-1]) is not None
            if (is_slot_name or path[-1] in ("class_path", "ref")) and re.search(r"[.:]", node.value):
                yield node


def _resolve_work_dir(tree: Node) -> None:
    work_dir = tree.get("work_dir") or Node("runs", tree.origin)
    if not isinstance(work_dir.value, str):
        return  # The check of types reports it.
    if url := _URL_SCHEME.match(work_dir.value):
        raise work_dir.origin.error(
            f"this is a URL ({url[0]}), and a run folder must be on a file system, because it relies on locks and "
            "atomic renames. Give a local or mounted folder, and copy the run from there."
        )
    tree.value["work_dir"] = Node(str(Path(work_dir.value).expanduser().absolute()), work_dir.origin)


def _is_override(source: Source) -> bool:
    return isinstance(source, str) and bool(OVERRIDE.fullmatch(source)) and not os.path.isfile(source)


def _is_label(path: KeyPath) -> bool:
    return path in (("name",), ("version",)) or (len(path) == 3 and (path[0], path[2]) == ("stages", "name"))


def _is_path(path: KeyPath, value: str) -> bool:
    match path[2:] if path[:1] == ("stages",) else path:
        case ("plugins" | "python_path", int()) | ("start_from", "path"):
            return True
        case ("start_from",):
            return value not in ("last", "best")
    return False


def _interpolate(node: Node) -> None:
    def value_of(match: re.Match[str]) -> str:
        if match[1] is None:
            return str(node.origin.folder)
        if match[1] not in os.environ:
            raise node.origin.error(f"the environment variable {match[1]} is not set. Set it, or give a value.")
        return os.environ[match[1]]

    node.text = node.value
    node.value = VARIABLE.sub(value_of, node.value)
