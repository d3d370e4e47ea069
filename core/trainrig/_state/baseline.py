"""Remembers how objects were built, and finds what has changed in them since."""

import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from operator import is_
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.loggers import Logger
from torch.utils.data import Dataset

from trainrig._state import walk
from trainrig._state.generators import plain_state
from trainrig._state.transient import progress
from trainrig._state.walk import ATOMS, Kind, kind_of

CONTENTS = ""
"""The key for a change to a container, an array or a generator as a whole."""
ABSENT: Any = object()
_MOST_NODES, _MOST_CELLS_READ = 20_000, 100_000
_LONGEST_ENTERED, _LONGEST_ENTERED_IN_DATA = 2_000, 64
"""A longer container is watched for items that come and go. Within data, those are samples."""
_BYTES_READ_IN_FULL, _SAMPLED_VALUES = 2**24, 1024
"""For each holder, from its smallest array up. Of the others, evenly spaced values are read."""
_VALUES = (type, Enum, PurePath, bytes, np.generic, torch.dtype, torch.device, torch.Size)
_WATCHED = (Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.ARRAY, Kind.TENSOR, Kind.GENERATOR, Kind.ITERATOR, Kind.TABLE)


class _Address(NamedTuple):
    """Stands for a value that training has made, whose memory we must not keep."""

    id: int


@dataclass(slots=True, eq=False)
class Node:
    """An object that was there from the start, so that another process finds its like by the same path."""

    path: str
    value: Any
    kind: Kind
    is_data: bool
    ignored: frozenset[str] = frozenset()
    seen: Any = None
    """Its attributes, its items or a checksum, as of the latest look."""
    changed: set[str] = field(default_factory=set)
    """A change counts for good, since the hooks that a resume runs again may make it again."""
    is_read_in_full: bool = False

    @property
    def has_keys(self) -> bool:
        """Whether each attribute, or each entry of a short dict with names for keys, changes by itself."""
        return type(self.seen) is dict and self.kind is not Kind.GENERATOR

    @property
    def has_identity(self) -> bool:
        """Whether a reference to it must come back as this very object. For a tuple or a path, an equal one will do."""
        return self.kind is not Kind.TUPLE and not issubclass(type(self.value), _VALUES)

    def path_to(self, key: str) -> str:
        return self.path if key == CONTENTS else f"{self.path}.{key}"

    def changed_keys(self) -> list[str]:
        """In the order that a dict has them."""
        present = [key for key in self.entries() if key in self.changed] if self.has_keys else []
        return [CONTENTS] if CONTENTS in self.changed else present + sorted(self.changed.difference(present))

    def count_as_seen(self, key: str) -> None:
        """It has been restored, which is no change by this process's code."""
        self.changed.add(key)
        if self.has_keys:
            others = {name: each for name, each in self.seen.items() if name != key}
            now = self.entries()
            self.seen = dict(now) if key == CONTENTS else others | ({key: now[key]} if key in now else {})

    def entries(self) -> dict[str, Any]:
        return walk.attributes(self.value) if self.kind is Kind.OBJECT else dict(walk.pairs(walk.items(self.value)))

    def get(self, key: str) -> Any:
        if key == CONTENTS:
            return self.value
        return dict.get(walk.attributes(self.value) if self.kind is Kind.OBJECT else self.value, key, ABSENT)

    def set(self, key: str, value: Any) -> None:
        if self.kind is Kind.DICT:
            base = walk.base_of(self.value)
            base.pop(self.value, key, None) if value is ABSENT else base.__setitem__(self.value, key, value)
        elif value is ABSENT:
            walk.delete_attribute(self.value, key)
        else:
            walk.set_attribute(self.value, key, value)

    def look(self, *, at_values: bool) -> dict[str, Any]:
        """The keys that have changed since the latest look, with what they held. Reading values takes longer."""
        if self.has_keys:
            return self._changed_entries()
        if self.kind in (Kind.LIST, Kind.DICT):
            is_skipped = CONTENTS in self.changed or (not at_values and len(self.seen) > _LONGEST_ENTERED)
            if is_skipped or _has_items(self.value, self.seen):
                return {}
            self.seen = []
        elif not at_values or CONTENTS in self.changed or self.seen == self.fingerprint():
            return {}
        return {CONTENTS: None}

    def fingerprint(self) -> Any:
        if self.kind is Kind.GENERATOR:
            return plain_state(self.value)
        if self.kind is Kind.TABLE:
            return _table_checksum(self.value)
        return progress(self.value) if self.kind is Kind.ITERATOR else _checksum(self)

    def _changed_entries(self) -> dict[str, Any]:
        now, before = self.entries(), self.seen
        if len(now) == len(before) and all(map(is_, now.values(), before.values())) and all(map(is_, now, before)):
            return {}
        self.seen = dict(now)
        held = {key: before.get(key, ABSENT) for key in before | now if key not in self.ignored}
        found = {key: each for key, each in held.items() if not _is_same(each, now.get(key, ABSENT))}
        for key in (found.keys() | self.changed) & now.keys():
            if type(now[key]) not in ATOMS and not callable(now[key]):
                self.seen[key] = _Address(id(now[key]))
        is_reordered = issubclass(type(self.value), OrderedDict) and _shared(now, before) != _shared(before, now)
        return found if all(type(key) is str and key for key in found) and not is_reordered else {CONTENTS: None}


class Baseline:
    """The objects that one holder had when it was built."""

    def __init__(self, holder: object, is_foreign: Callable[[Any], bool], *, is_data: bool) -> None:
        """`is_foreign` says which objects are others' to watch."""
        self.holder = holder
        self.nodes: dict[str, Node] = {}
        self.watched: list[Node] = []
        cls: type = type(holder)
        self._ignored = walk.inherited_attributes(cls)
        self._ignored |= frozenset(walk.own_dict(holder).get("_defaults", ()) if hasattr(cls, "add_state") else ())
        self.add("", holder, is_foreign, is_data=is_data)

    def add(self, path: str, value: Any, is_foreign: Callable[[Any], bool], *, is_data: bool) -> None:
        """From now on the value counts as built, in place of whatever had that path."""
        self.drop(path)
        seen = {id(each.value) for each in self.nodes.values()}
        new: list[Node] = []
        waiting = deque([(path, value, is_data)])
        while waiting and len(new) < _MOST_NODES:
            at, part, is_in_data = waiting.popleft()
            kind = kind_of(type(part))
            if id(part) in seen or kind is Kind.ATOM or (at and is_foreign(part)):
                continue
            seen.add(id(part))
            kind = Kind.OF_THE_RUN if at and kind is Kind.OBJECT and walk.is_client(part) else kind
            kind = Kind.OBJECT if not at and issubclass(type(part), Logger) else kind
            is_in_data |= issubclass(type(part), Dataset)
            new.append(node := Node(at, part, kind, is_in_data, frozenset() if at else self._ignored))
            waiting += [(at + step, each, is_in_data) for step, each in _entered(node) if type(each) not in ATOMS]
        room = _BYTES_READ_IN_FULL
        for node in sorted(
            (x for x in new if x.kind in (Kind.ARRAY, Kind.TENSOR)), key=lambda x: walk.bytes_in(x.value)
        ):
            room -= walk.bytes_in(node.value)
            node.is_read_in_full = room >= 0
        for node in new:
            if node.kind in _WATCHED and node.seen is None:
                node.seen = node.fingerprint()
        self._keep(self.nodes | {node.path: node for node in new})

    @property
    def is_complete(self) -> bool:
        """Whether every change to what it holds would be seen, and could be undone."""
        for node in self.nodes.values():
            is_unread = node.kind is Kind.ARRAY and not node.is_read_in_full
            is_unentered = type(node.seen) is list and len(node.seen) > _LONGEST_ENTERED
            if is_unread or (is_unentered and any(kind_of(each) in _WATCHED for each in set(map(type, node.seen)))):
                return False
        return len(self.nodes) < _MOST_NODES and all(each.kind is not Kind.ITERATOR for each in self.watched)

    def drop(self, path: str) -> None:
        self._keep({at: each for at, each in self.nodes.items() if not _is_within(at, path)})

    def drop_all_but(self, alive: set[int]) -> None:
        """`alive` has ids. We must not keep the memory of what the user's code has let go."""
        self._keep({path: node for path, node in self.nodes.items() if id(node.value) in alive or node.is_data})

    def _keep(self, nodes: dict[str, Node]) -> None:
        self.nodes, self.watched = nodes, [node for node in nodes.values() if node.kind in _WATCHED]


def _is_within(path: str, parent: str) -> bool:
    return path.startswith(parent) and path[len(parent) : len(parent) + 1] in ("", ".", "[")


def _entered(node: Node) -> Iterator[tuple[str, Any]]:
    """Notes what the node holds now, and gives the steps to its parts."""
    if node.kind is Kind.OBJECT:
        node.seen = dict(node.entries())
        hooks = [key for key in node.seen if "_hooks" in key] if issubclass(type(node.value), torch.nn.Module) else []
        node.ignored |= frozenset(hooks)
        yield from ((f".{key}", each) for key, each in node.seen.items() if key not in node.ignored)
    elif node.kind in (Kind.LIST, Kind.DICT, Kind.TUPLE):
        node.seen = found = walk.items(node.value)
        # A dict at the root has the attributes of a loader or a stream.
        has_samples = node.is_data and (node.path or node.kind is not Kind.DICT)
        if len(found) > (_LONGEST_ENTERED_IN_DATA if has_samples else _LONGEST_ENTERED) or isinstance(node.value, set):
            return
        if node.kind is not Kind.DICT:
            yield from ((f"[{index}]", each) for index, each in enumerate(found))
        elif found and all(type(key) is str and key for key, _ in walk.pairs(found)):
            node.seen = dict(walk.pairs(found))
            yield from ((f".{key}", each) for key, each in node.seen.items())
        else:  # By position, since a key may be an object, or the `id` of one.
            yield from ((f"[{index}]", each) for index, (_, each) in enumerate(walk.pairs(found)))


def _shared(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The keys that both have, in the order of the first."""
    return [key for key in one if key in other]


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is _Address:
        return one.id == id(other)
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)


def _has_items(container: Any, before: list[Any]) -> bool:
    now = container if type(container) is list else walk.items(container)
    if len(now) <= _LONGEST_ENTERED or len(now) != len(before):
        return len(now) == len(before) and all(map(is_, now, before))
    try:
        return now == before  # Ten times as fast. It asks an item only if that has been replaced.
    except (ValueError, RuntimeError, TypeError):  # Such as an array, which has no single answer.
        return False


def _table_checksum(table: Any) -> Any:
    if table.size > _MOST_CELLS_READ:
        return table.shape
    columns = [each.to_numpy() for _, each in table.items()] if table.ndim == 2 else [table.to_numpy()]
    return table.shape, [zlib.crc32(each.tobytes()) for each in columns]  # Of objects, these are the addresses.


def _checksum(node: Node) -> Any:
    """It stays the same when a tensor only moves to another device."""
    values = node.value
    if isinstance(values, np.ndarray):
        step = 1 if node.is_read_in_full else values.size // _SAMPLED_VALUES + 1
        picked = np.ascontiguousarray(values if step == 1 else values.flat[::step])
        return values.shape, zlib.crc32(
            picked.tobytes() if picked.dtype.hasobject else picked.reshape(-1).view("u1").data
        )
    if type(values) not in (torch.Tensor, torch.nn.Parameter) or values.is_meta:
        return None
    version = 0 if values.is_inference() else values._version
    if values.layout != torch.strided or values.is_nested or values.is_quantized:
        return version
    # torch counts a tensor's changes, but for those through `.data`, which are rare in a data set.
    step = 1 if node.is_read_in_full and not node.is_data else values.numel() // _SAMPLED_VALUES + 1
    flat = values.detach().resolve_conj()
    picked = (
        flat.view(-1)[::step]
        if flat.is_contiguous()
        else flat.take(torch.arange(0, flat.numel(), step).to(flat.device))
    )
    copy = torch.empty(len(picked), dtype=picked.dtype, device="cpu").copy_(picked)
    return (
        version,
        values.is_leaf and values.grad is None,
        values.shape,
        zlib.crc32(copy.view(torch.uint8).numpy().data),
    )
