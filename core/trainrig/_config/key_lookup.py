"""Finds the value that a dotted key names, in any of the spellings that a config may have been written in."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from trainrig._config.lightning_trainer import OUR_KEYS
from trainrig._config.read import Reference
from trainrig._config.tree import KeyPath, Node, key_parts

Found = tuple[Node, KeyPath]

_MOST_PARTS = 64
# A key may be named as LightningCLI or Hydra write it, though merging has given it our form.
_OUR_SPELLING = {
    "init_args": "args",
    "class_path": "name",
    "_target_": "name",
    "seed_everything": "seed",
    "logger": "loggers",
}
_IMPLIED = ("args", "module")


class KeyLookup:
    def __init__(self, tree: Node, fill: Callable[[Node, KeyPath], None], root: KeyPath = ()) -> None:
        """`fill` is given each reference that a key leads through. The paths that are found start with `root`."""
        self._tree, self._fill, self._root = tree, fill, root
        self._found: dict[str, Found | None] = {}
        self._places: dict[int, dict[object, int]] = {}

    def find(self, key: str) -> Found | None:
        if key not in self._found:
            parts = key_parts(key.strip())
            self._found[key] = self._find(self._tree, self._root, parts) if 0 < len(parts) <= _MOST_PARTS else None
        return self._found[key]

    def _find(self, node: Node, path: KeyPath, parts: Sequence[str]) -> Found | None:
        if not parts:
            return node, path
        if isinstance(node.value, Reference):
            self._fill(node, path)
        for key, rest in self._steps(node, parts):
            if found := self._find(node.value[key], (*path, key), rest):
                return found
        if not path and len(parts) > 1 and parts[0] == "trainer" and parts[1] in OUR_KEYS:
            return self._find(node, path, [OUR_KEYS[parts[1]], *parts[2:]])
        return None

    def _steps(self, node: Node, parts: Sequence[str]) -> Iterator[tuple[object, Sequence[str]]]:
        """The children that the parts may lead through, each with the parts that are left."""
        first, rest = parts[0], parts[1:]
        if isinstance(node.value, list):
            if re.fullmatch(r"\d{1,9}", first):
                yield from [(int(first), rest)] if int(first) < len(node.value) else []
            elif (index := self._places_in(node).get(first)) is not None:
                yield index, rest
        elif isinstance(node.value, dict):
            yield from self._keys_spelt(node, parts)
            if first in _OUR_SPELLING and _OUR_SPELLING[first] in node.value:
                yield _OUR_SPELLING[first], rest
            yield from ((key, parts) for key in _IMPLIED if key in node.value and key != first)

    def _keys_spelt(self, node: Node, parts: Sequence[str]) -> list[tuple[object, Sequence[str]]]:
        """A key may have dots in it. Where a path can be read in two ways, the later key wins, as in merging."""
        found: list[tuple[object, Sequence[str]]] = []
        dotted = indexed = ""
        for length, part in enumerate(parts, 1):
            dotted += f".{part}" if dotted else part
            indexed += part if not indexed else f"[{part}]" if part.isdecimal() else f".{part}"
            number = int(dotted) if dotted.isdecimal() and len(dotted) < 10 else dotted
            found += [(key, parts[length:]) for key in dict.fromkeys((dotted, indexed, number)) if key in node.value]
        if len(found) > 1:
            found.sort(key=lambda step: self._places_in(node)[step[0]], reverse=True)
        return found

    def _places_in(self, node: Node) -> dict[object, int]:
        """The position of each key of a mapping, or of each item of a list that alone has its name."""
        if id(node) not in self._places:
            names = list(node.value)
            if isinstance(node.value, list):
                names = [str(name.value) if (name := item.get("name")) else None for item in node.value]
            uses = Counter(names)
            self._places[id(node)] = {name: index for index, name in enumerate(names) if uses[name] == 1}
        return self._places[id(node)]
