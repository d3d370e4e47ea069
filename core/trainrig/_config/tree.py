"""A config as a tree whose every value knows its file, line and key."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import hide_secrets
from trainrig._base.signatures import is_routine

if TYPE_CHECKING:
    from trainrig._folder.record import RunRecord

KeyPath = tuple[Any, ...]

SLOT_LISTS = ("callbacks", "loggers", "schedulers")
"""The keys that hold a list of slots. Where one is absent, the plugins' defaults are used."""


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    source: str
    """A file's path, or else `override` or `mapping`."""
    folder: Path
    """Where relative paths start."""
    line: int | None = None
    key: str = ""
    paths_from_cwd: bool = False
    """The file was written for a tool that leaves relative `Path` arguments to the current folder."""
    imports: tuple[tuple[str, Origin], ...] = ()
    """The modules and files in which a bare class name is looked up, each with the place that names it."""
    is_recorded: bool = False
    """The file is the config.yaml of a run folder."""
    is_override: bool = False
    """An override has put the value here, though it may have been written elsewhere."""
    run: RunRecord | None = field(default=None, compare=False, repr=False)
    """At the root of a config that resumes, repeats or evaluates a run: its record, which says what the names mean."""

    def child(self, key: object, line: int | None = None, *, index: bool = False) -> Origin:
        label = f"{self.key}[{key}]" if index else f"{self.key}.{key}".removeprefix(".")
        # This runs for every value, and `replace` takes twice as long.
        rest = (self.paths_from_cwd, self.imports, self.is_recorded, self.is_override)
        return Origin(self.source, self.folder, line or self.line, label, *rest)

    @property
    def place(self) -> str:
        """As messages name it: the file, the line and the key."""
        line = self.source if self.line is None else f"{self.source}:{self.line}"
        return f"{line}: {self.key}" if self.key else line

    def problem(self, message: str) -> str:
        return f"{self.place}: {hide_secrets(message)}"

    def error(self, message: str) -> ConfigError:
        return ConfigError(self.problem(message))


@dataclass(frozen=True)
class Live:
    """A Python object that was put in a config as it is."""

    value: Any
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What could be observed of it when the config was read."""

    @property
    def label(self) -> str:
        named = self.value if isinstance(self.value, type) or is_routine(self.value) else type(self.value)
        return str(named.__name__)


@dataclass(frozen=True)
class Supplied:
    """What has gone into a value from the environment, or from a secret elsewhere in the config."""

    variables: Mapping[str, str] = field(default_factory=dict)
    """Each with the value that it had when the config was read."""
    withheld: frozenset[str] = frozenset()
    """The variables that a run records by name, and not by value."""
    secrets: tuple[str, ...] = ()


class _Written(str):
    """A node's text with its `Supplied` attached, so that code which copies the text copies that too."""

    supplied: Supplied


_NOTHING = Supplied()


@dataclass
class Node:
    value: Any
    """A dict or list of nodes, a scalar, or a `Live` object."""
    origin: Origin
    text: str | None = None
    """The scalar as it was written, where that differs from its value: `1.10`, or `${env:NAME}`."""

    @property
    def supplied(self) -> Supplied:
        return self.text.supplied if isinstance(self.text, _Written) else _NOTHING

    @supplied.setter
    def supplied(self, supplied: Supplied) -> None:
        self.text = _Written(self.value if self.text is None else self.text)
        self.text.supplied = supplied

    def children(self) -> dict[Any, Node]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def child(self, key: Any) -> Node | None:
        if isinstance(self.value, list):
            return self.value[key] if isinstance(key, int) and 0 <= key < len(self.value) else None
        return self.children().get(key)

    def get(self, *path: Any) -> Node | None:
        """The node at a path, or None if it is absent or null."""
        node = self
        for key in path:
            child = node.child(key)
            if child is None or child.value is None:
                return None
            node = child
        return node

    def items_at(self, *path: Any) -> list[Node]:
        """The items of the list at a path. Anything else there gives none, and is left for the check of types."""
        node = self.get(*path)
        return node.value if node and isinstance(node.value, list) else []

    def nearest(self, *path: Any) -> Node:
        """The deepest node along a path, for placing an error."""
        child = self.child(path[0]) if path else None
        return self if child is None else child.nearest(*path[1:])

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value.value if isinstance(self.value, Live) else self.value

    def copy(self) -> Node:
        value = self.value
        if isinstance(value, dict):
            value = type(value)((key, child.copy()) for key, child in value.items())
        elif isinstance(value, list):
            value = type(value)(child.copy() for child in value)
        return Node(value, self.origin, self.text)

    def walk(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
        yield path, self
        for key, child in self.children().items():
            if isinstance(child.value, (dict, list)):
                yield from child.walk((*path, key))
            else:  # Most values are leaves, and a generator for each would double the time.
                yield (*path, key), child

    def anchor_path(self) -> Path:
        """Make this value an absolute path, starting from the folder of the config that names it."""
        path = (self.origin.folder / Path(self.value).expanduser()).resolve()
        self.value = str(path)
        return path


def key_parts(key: object) -> list[str]:
    """`a.b[0]` gives `a`, `b` and `0`."""
    return re.findall(r"[^.\[\]]+", str(key))


def without_stage(path: KeyPath) -> KeyPath:
    """The path as it would be at the top level, with no `stages[N]` in front."""
    return path[2:] if path[:1] == ("stages",) else path


def start_path(stage: Node) -> Node | None:
    """The path in `start_from`, which is either a text or a mapping with `path`."""
    return stage.get("start_from", "path") or stage.get("start_from")


def slot_kind(path: KeyPath) -> str | None:
    """What the slot at a key path holds, or None if there is no slot."""
    match without_stage(path):
        case ("model" | "loss" | "weight_by" | "sampler" | "optimizer" | "strategy" as kind,):
            return str(kind)
        case ("schedulers" | "loggers" | "callbacks" | "metrics" as section, _):
            return str(section).removesuffix("s")
        case ("data", "module" | "collate" as kind):
            return str(kind)
        case ("data", "train_collate"):
            return "collate"
        case ("data", str(split)) if is_split(split):
            return "dataset"
    return None


def is_split(key: str) -> bool:
    return key in ("train", "val", "test", "predict") or key.startswith("val_")
