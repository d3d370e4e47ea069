"""Builds a tree from YAML 1.2 events, which lets the limits apply before any alias is expanded."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from trainrig._config.tree import MAX_VALUES, Node, Origin

_WORDS: dict[str, Any] = {"": None, "~": None}
for _word, _value in (("null", None), ("true", True), ("false", False)):
    _WORDS |= dict.fromkeys((_word, _word.title(), _word.upper()), _value)
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_BASED = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_LONGEST_NUMBER = 100
_STANDARD_TAG = "tag:yaml.org,2002:"


def read_yaml(text: str, origin: Origin, *, lines: bool = True) -> Node:
    try:
        return _Reader(iter(YAML(typ="safe", pure=True).parse(text)), lines).document(origin)
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        message = f"this is not valid YAML: {' '.join(filter(None, (error.context, error.problem)))}."
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            message = "this line has a tab, which YAML does not allow here. Use spaces."
        elif odd := [n for n, each in enumerate(text.split("\n")[: line + 1]) if re.search(r"(^ *|:)\xa0", each)]:
            line, message = odd[0], "this line has a no-break space, which YAML takes for a letter. Use a plain one."
        elif error.context_mark is not None and error.context_mark.line != line:
            message += f" The cause may be on line {error.context_mark.line + 1}."
        raise replace(origin, line=line + 1 if lines else None).error(message) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = str(error).splitlines()[0]
        raise replace(origin, line=line if lines else None).error(f"this is not valid YAML: {problem}") from None


def scalar(text: str) -> Any:
    """The value of unquoted text."""
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INT.fullmatch(text):
        return int(text)
    if _BASED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


class _Reader:
    def __init__(self, stream: Iterator[Any], lines: bool) -> None:
        self._stream, self._lines = stream, lines
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self, origin: Origin) -> Node:
        root = Node(None, origin)
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                node = self._node(next(self._stream), origin, 0)
                if root.value is not None and node.value is not None:
                    here = replace(origin, line=self._line(event))
                    raise here.error("a second YAML document starts here. Give it a file of its own.")
                root = node if root.value is None else root
        return root

    def _line(self, event: Any) -> int | None:
        return int(event.start_mark.line) + 1 if self._lines else None

    def _count(self, origin: Origin, depth: int) -> None:
        origin.check_depth(depth)
        self._values += 1
        if self._values > MAX_VALUES:
            message = f"a config may hold at most {MAX_VALUES:,} values once its aliases are expanded."
            raise replace(origin, key="").error(message)

    def _node(self, event: Any, origin: Origin, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise origin.error(f"no complete anchor &{event.anchor} stands above this alias.")
            return self._expanded(self._anchors[event.anchor], origin, depth)
        self._count(origin, depth)
        tag = str(event.tag or "").removeprefix(_STANDARD_TAG)
        if tag not in ("", "str", "int", "float", "bool", "null", "map", "seq"):
            raise origin.error(f"the tag {tag!r} is not read. Build objects with class_path and init_args.")
        if isinstance(event, events.ScalarEvent):
            is_text = tag == "str" or (not tag and event.style)
            node = Node(event.value if is_text else scalar(event.value), origin, event.value)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node([], origin)
            while not isinstance(item := next(self._stream), events.SequenceEndEvent):
                place = origin.child(len(node.value), self._line(item), index=True)
                node.value.append(self._node(item, place, depth + 1))
        else:
            node = Node(self._mapping(origin, depth), origin)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, origin: Origin, depth: int) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        merged: dict[Any, Node] = {}
        while not isinstance(event := next(self._stream), events.MappingEndEvent):
            here = replace(origin, line=self._line(event))
            key = self._node(event, here, depth + 1).value
            if isinstance(key, dict | list):
                raise here.error("a key must be a word or a number.")
            if key == "<<":
                value = self._node(next(self._stream), here, depth)
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise here.error("<< merges mappings only.")
                    merged = source.value | merged
                continue
            place = here.child(key)
            if key in own:
                first = f" (first on line {own[key].origin.line})" if self._lines else ""
                raise place.error(f"duplicate key{first}. Keep one.")
            own[key] = self._node(next(self._stream), place, depth + 1)
        return merged | own

    def _expanded(self, node: Node, origin: Origin, depth: int) -> Node:
        self._count(origin, depth)
        is_list = isinstance(node.value, list)
        copies = {
            key: self._expanded(child, origin.child(key, child.origin.line, index=is_list), depth + 1)
            for key, child in node.children().items()
        }
        if isinstance(node.value, dict | list):
            return Node(list(copies.values()) if is_list else copies, origin)
        return replace(node, origin=origin)
