"""`${config:a.b}`: another key's final value."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainrig._config.lightning_trainer import OUR_KEYS
from trainrig._config.limits import MAX_REFERENCE_CHAIN, Budget, PastLimit
from trainrig._config.merge import merge
from trainrig._config.read import Reference
from trainrig._config.tree import KeyPath, Live, Node, Origin, dotted, slot_kind
from trainrig._errors import ConfigError, suggest

_REFERENCE = re.compile(r"\$\{config:([^{}]*)\}")
_LITERAL = re.compile(r"\$\{([\w.\[\]-]+)\}")
_MOST_PARTS = 64
_MOST_PROBLEMS = 5
# A key may be named as LightningCLI or Hydra write it, though merging has given it our form.
_OUR_SPELLING = {"init_args": "args", "class_path": "name", "_target_": "name", "seed_everything": "seed"}
_IMPLIED = ("args", "module")


def mark_references(layer: Node) -> Node:
    """In place, before merging: a value that is nothing but a reference may turn out to be a mapping or a list."""
    for _, node in layer.walk():
        if _has_reference(node) and _REFERENCE.fullmatch(node.value):
            node.value = Reference(node.value)
    return layer


def has_references(layer: Node) -> bool:
    return any(_has_reference(node) for _, node in layer.walk())


def fill_references(tree: Node) -> None:
    """In place."""
    filler, problems = _Filler(tree), []
    for path, node in [(path, node) for path, node in tree.walk() if _has_reference(node)]:
        try:
            filler.fill(node, path)
        except ConfigError as error:
            problems += error.problems
            if isinstance(error, PastLimit) or len(problems) >= _MOST_PROBLEMS:
                break
    if problems:
        raise ConfigError(*problems)


def fill_before_merging(layers: Sequence[Node], tree: Node) -> bool:
    """In place, the references on which merging depends: mappings, slots and their names. Returns whether any was.

    `tree` is an earlier merge of the layers, and is used up. What it cannot answer is left for `fill_references`.
    """
    filler, is_changed, failures = _Filler(tree), False, 0
    for index, layer in enumerate(layers):
        for path, node in [(path, node) for path, node in layer.walk() if _has_reference(node)]:
            is_name = len(path) > 1 and path[-1] in ("name", "ref", "class_path", "_target_")
            if failures >= _MOST_PROBLEMS or not (is_name or (index and isinstance(node.value, Reference))):
                continue
            probe = replace(node)
            try:
                filler.fill(probe, ("x-",))
            except ConfigError:
                failures += 1
                continue
            if is_name or isinstance(probe.value, dict) or slot_kind(path):
                node.value, node.origin, node.text, is_changed = probe.value, probe.origin, probe.text, True
    return is_changed


def literal_references(settings: Node, whole: Node) -> Iterator[str]:
    """A hint for each `${a.b}` that names a key of `whole`."""
    for _, node in settings.walk():
        if isinstance(node.value, str) and not node.origin.is_recorded:
            if "${config:" in node.value:
                yield node.origin.problem("this reference has no closing brace, so it stays text.")
            for key in dict.fromkeys(_LITERAL.findall(node.value)):
                if _Filler(whole).has(key):
                    yield node.origin.problem(f"${{{key}}} stays text. For that key's value, write ${{config:{key}}}.")


def _has_reference(node: Node) -> bool:
    """A run's config.yaml has none left, so whatever looks like one there is text."""
    return isinstance(node.value, str) and not node.origin.is_recorded and bool(_REFERENCE.search(node.value))


class _Filler:
    def __init__(self, tree: Node) -> None:
        self._tree, self._budget = tree, Budget()
        self._waiting: list[tuple[Node, KeyPath]] = []
        """The values that are being filled in, each for the sake of the one before."""

    def has(self, key: str) -> bool:
        found = self._find(self._tree, (), _parts(key))
        return found is not None and found[0].value is not None

    def fill(self, node: Node, path: KeyPath) -> None:
        if not _has_reference(node):
            return
        self._refuse_cycle(node)
        self._waiting.append((node, path))
        try:
            if isinstance(node.value, Reference):
                filled = self._copy_for(node, path)
                node.value, node.origin, node.text = filled.value, filled.origin, filled.text
            else:
                node.value, node.text = _REFERENCE.sub(lambda match: self._text_for(node, match[1]), node.value), None
        finally:
            self._waiting.pop()
        for inner_path, inner in list(node.walk(path))[1:]:  # Those that later layers have laid over the copy.
            self.fill(inner, inner_path)

    def _refuse_cycle(self, node: Node) -> None:
        for index, (waiting, path) in enumerate(self._waiting):
            if waiting is node:
                keys = [*(dotted(each) for _, each in self._waiting[index:]), dotted(path)]
                raise node.origin.error(f"this makes a cycle: {' needs '.join(keys)}. Give one of them a value.")
        if len(self._waiting) >= MAX_REFERENCE_CHAIN:
            raise node.origin.error(f"at most {MAX_REFERENCE_CHAIN} references may lead to one another.")

    def _copy_for(self, node: Node, path: KeyPath) -> Node:
        source = self._value_of(node, node.value.key)
        filled = merge(None, self._copied(source, source.origin.key, node.origin, len(path)), path)
        for layer in node.value.layers:
            filled = merge(filled, layer, path)
        return filled

    def _copied(self, node: Node, source_key: str, user: Origin, depth: int) -> Node:
        """The copy has the key that uses it, and keeps the file, line and folder in which it was written."""
        key = user.key + node.origin.key.removeprefix(source_key)
        origin = replace(node.origin, key=key, is_override=user.is_override or node.origin.is_override)
        self._budget.add_value(user, depth)
        self._budget.add_text(user, node.value)
        copies = {name: self._copied(child, source_key, user, depth + 1) for name, child in node.children().items()}
        if isinstance(node.value, dict | list):
            return Node(copies if isinstance(node.value, dict) else list(copies.values()), origin)
        return Node(node.value, origin, node.text)

    def _text_for(self, node: Node, key: str) -> str:
        source = self._value_of(node, key)
        if isinstance(source.value, dict | list | Live | None):
            raise node.origin.error(f"{key} is no word or number, so it cannot be part of a text.")
        if isinstance(source.value, str):
            text = source.value.replace("${config_dir}", str(source.origin.folder))
        else:
            text = source.text or str(source.value).lower()
        self._budget.add_text(node.origin, text)
        return text

    def _value_of(self, user: Node, key: str) -> Node:
        found = self._find(self._tree, (), _parts(key))
        if found is None:
            raise self._not_found(user, key)
        node, path = found
        if path == ("seed",) and node.value in (None, -1):
            raise user.origin.error("the seed is drawn only when training starts. Set seed.")
        for inner_path, inner in list(node.walk(path)):
            self.fill(inner, inner_path)
        return node

    def _find(self, node: Node, path: KeyPath, parts: Sequence[str]) -> tuple[Node, KeyPath] | None:
        if not parts:
            return (node, path) if path else None
        if isinstance(node.value, Reference):
            self.fill(node, path)
        for key, rest in _steps(node, parts):
            if found := self._find(node.value[key], (*path, key), rest):
                return found
        if not path and len(parts) > 1 and parts[0] == "trainer" and parts[1] in OUR_KEYS:
            return self._find(node, path, [OUR_KEYS[parts[1]], *parts[2:]])
        return None

    def _not_found(self, user: Node, key: str) -> ConfigError:
        keys = [dotted(path) for path, node in self._tree.walk() if path and node is not user]
        hint = suggest(key, keys[:2000])
        fix = hint if hint.startswith("Did") else "Only a key that is written out has a value here, not a default."
        return user.origin.error(f"the config has no key {key!r}. {fix}")


def _parts(key: str) -> list[str]:
    parts = re.findall(r"[^.\[\]]+", key.strip())
    return parts if len(parts) <= _MOST_PARTS else []


def _steps(node: Node, parts: Sequence[str]) -> Iterator[tuple[object, Sequence[str]]]:
    """The children that the parts may lead through, each with the parts that are left."""
    first, rest = parts[0], parts[1:]
    if isinstance(node.value, list):
        if first.isdecimal():
            yield from [(int(first), rest)] if len(first) < 10 and int(first) < len(node.value) else []
        else:
            names = [name.value if (name := item.get("name")) else None for item in node.value]
            yield from [(names.index(first), rest)] if names.count(first) == 1 else []
    elif isinstance(node.value, dict):
        yield from _keys_spelt(node.value, parts)
        if _OUR_SPELLING.get(first) in node.value:
            yield _OUR_SPELLING[first], rest
        yield from ((key, parts) for key in _IMPLIED if key in node.value and key != first)


def _keys_spelt(mapping: dict[object, Node], parts: Sequence[str]) -> list[tuple[object, Sequence[str]]]:
    """A key may have dots in it. Where a path can be read in two ways, the later key wins, as it does in merging."""
    found: list[tuple[object, Sequence[str]]] = []
    for length in range(1, len(parts) + 1):
        text = ".".join(parts[:length])
        spellings = [
            text,
            re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", text),
            int(text) if re.fullmatch(r"\d{1,9}", text) else text,
        ]
        found += [(key, parts[length:]) for key in dict.fromkeys(spellings) if key in mapping]
    if len(found) > 1:
        found.sort(key=lambda step: list(mapping).index(step[0]), reverse=True)
    return found
