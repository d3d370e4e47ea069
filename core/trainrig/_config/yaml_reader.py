"""Builds a tree from YAML 1.2 events, which lets the limits apply before any alias is expanded."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml as libyaml
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from trainrig._base.errors import ConfigError
from trainrig._config.limits import Budget, PastLimit
from trainrig._config.tree import Node, Origin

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
# YAML 1.1 reads `[?x]` as a mapping, and ends an anchor's name earlier.
_DIFFERS_IN_1_1 = re.compile(r"[\[{,:\s]\?\S|(?<![^\s\[{,])[&*][\w-]++[:?%@`]|[\x85\u2028\u2029\ufeff]")


def read_yaml(text: str, origin: Origin, budget: Budget | None = None, *, depth: int = 0, lines: bool = True) -> Node:
    """libyaml is twenty times as fast as ruamel.yaml, but knows only YAML 1.1. So the latter has the last word."""

    def read(events: Iterator[Any]) -> Node:
        return _Reader(events, replace(budget or Budget()), lines).document(origin, depth)

    may_differ = _DIFFERS_IN_1_1.search(text)
    try:
        tree = read(libyaml.parse(text, libyaml.CBaseLoader))
        if not may_differ:
            return tree
    except ConfigError as error:
        if isinstance(error, PastLimit) or not may_differ:
            raise
    except (libyaml.YAMLError, UnicodeError):
        pass  # ruamel.yaml reads it, or says what is wrong.
    try:
        return read(YAML(typ="safe", pure=True).parse(text))
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        message = f"this is not valid YAML: {' '.join(filter(None, (error.context, error.problem)))}."
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            message = "this line has a tab, which YAML does not allow here. Use spaces."
        elif re.search(r"[\[{,][^'\"]*\$\{", "".join(text.split("\n")[line : line + 1])):
            message = "within {...} or [...], YAML needs quotes around ${...}. Add them."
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


def _is(event: Any, kind: str) -> bool:
    """The two parsers have event classes of the same names."""
    return type(event).__name__ == kind


class _Reader:
    def __init__(self, stream: Iterator[Any], budget: Budget, lines: bool) -> None:
        self._stream, self._budget, self._lines = stream, budget, lines
        self._anchors: dict[str, Node] = {}

    def document(self, origin: Origin, depth: int) -> Node:
        root = Node(None, origin)
        for event in self._stream:
            if _is(event, "DocumentStartEvent"):
                node = self._node(next(self._stream), origin, depth)
                if root.value is not None and node.value is not None:
                    here = replace(origin, line=self._line(event))
                    raise here.error("a second YAML document starts here. Give it a file of its own.")
                root = node if root.value is None else root
        return root

    def _line(self, event: Any) -> int | None:
        return int(event.start_mark.line) + 1 if self._lines else None

    def _node(self, event: Any, origin: Origin, depth: int) -> Node:
        if _is(event, "AliasEvent"):
            if event.anchor not in self._anchors:
                raise origin.error(f"no complete anchor &{event.anchor} stands above this alias.")
            return self._expanded(self._anchors[event.anchor], origin, depth)
        self._budget.add_value(origin, depth)
        tag = str(event.tag or "").removeprefix(_STANDARD_TAG)
        if tag not in ("", "str", "int", "float", "bool", "null", "map", "seq"):
            raise origin.error(f"the tag {tag!r} is not read. Build objects with class_path and init_args.")
        if _is(event, "ScalarEvent"):
            self._budget.add_text(origin, event.value)
            is_text = tag == "str" or (not tag and event.style)
            node = Node(event.value if is_text else scalar(event.value), origin, event.value)
        elif _is(event, "SequenceStartEvent"):
            node = Node([], origin)
            while not _is(item := next(self._stream), "SequenceEndEvent"):
                place = origin.child(len(node.value), self._line(item), index=True)
                node.value.append(self._node(item, place, depth + 1))
        else:
            node = Node(self._mapping(origin, depth, bool(event.flow_style)), origin)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, origin: Origin, depth: int, is_flow: bool) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        sources: list[Node] = []
        while not _is(event := next(self._stream), "MappingEndEvent"):
            here = replace(origin, line=self._line(event))
            key = self._node(event, here, depth + 1).value
            self._budget.values -= 1  # A key is no value.
            if isinstance(key, dict | list):
                raise here.error("a key must be a word or a number.")
            if key == "<<" and not getattr(event, "style", None):  # In quotes, it is text.
                sources += self._merge_sources(here, depth)
                continue
            place = here.child(key)
            if key in own:
                first = f" (first on line {own[key].origin.line})" if self._lines else ""
                raise place.error(f"duplicate key{first}. Keep one.")
            own[key] = node = self._node(next(self._stream), place, depth + 1)
            if is_flow and ":" in str(key) and not getattr(event, "style", 1) and (node.value, node.text) == (None, ""):
                # The rest of the key is a value, which may be a secret.
                place = here.child(str(key).partition(":")[0] + ":...")
                raise place.error("unknown key. YAML needs a space after the colon, as in {key: value}. Add it.")
        return {key: node for source in reversed(sources) for key, node in source.value.items()} | own

    def _merge_sources(self, origin: Origin, depth: int) -> list[Node]:
        event = next(self._stream)
        value = self._node(event, origin, depth + 1 if _is(event, "MappingStartEvent") else depth)
        sources = value.value if isinstance(value.value, list) else [value]
        if not all(isinstance(source.value, dict) for source in sources):
            raise origin.error("<< merges mappings only.")
        return sources

    def _expanded(self, node: Node, origin: Origin, depth: int) -> Node:
        self._budget.add_value(origin, depth)
        if not isinstance(node.value, dict | list):
            self._budget.add_text(origin, node.text)
            return Node(node.value, origin, node.text)
        is_list, copies = isinstance(node.value, list), {}
        for key, child in node.children().items():
            self._budget.add_text(origin, key)
            copies[key] = self._expanded(child, origin.child(key, child.origin.line, index=is_list), depth + 1)
        return Node(list(copies.values()) if is_list else copies, origin)
