"""Gives each reference another key's final value: our `${config:a.b}`, and OmegaConf's `${a.b}`."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainrig._base.errors import ConfigError, dotted, suggest
from trainrig._config.interpolations import Dialect, evaluate
from trainrig._config.key_lookup import Found, KeyLookup
from trainrig._config.limits import MAX_REFERENCE_CHAIN, Budget, PastLimit
from trainrig._config.merge import MISSING, merge
from trainrig._config.read import Reference, from_python
from trainrig._config.secrets import secrets_passed_on
from trainrig._config.tree import KeyPath, Live, Node, Origin, Supplied, slot_kind

_REFERENCE = re.compile(r"\$\{config:([^{}]*)\}")
_LITERAL = re.compile(r"\$\{([\w.\[\]-]+)\}")
_MOST_PROBLEMS = 5
_NO_SLOTS = ("x-",)
"""Under this path, merging leaves mappings as they are written."""
_TRANSLATED = ("trainer", "seed_everything", "lr_scheduler")
_TARGET_KEYS = ("class_path", "_target_")


def mark_references(layer: Node, dialect: Dialect | None = None, budget: Budget | None = None) -> Node:
    """Make each value that is wholly a reference a `Reference`, in place. Merging must know: it may be a mapping."""
    dialect, budget, expressions = dialect or Dialect(), budget or Budget(), []
    for path, node in layer.walk():
        if not isinstance(node.value, str) or node.origin.is_recorded:
            continue
        if dialect.needs_omegaconf(node.value):
            budget.add_interpolation(node.origin, node.value)
            node.value = Reference(node.value)
            node.value.written_at = path
            expressions.append(node)
        elif _REFERENCE.fullmatch(node.value):
            node.value = Reference(node.value)
    # What needs no other key is known by now, and other tools' settings are translated by their values.
    for node in expressions:
        with contextlib.suppress(_NeedsKeys, ConfigError):  # It is reported later, if the value is still in use then.
            value = evaluate(node.value, node.origin, _no_keys, budget)
            node.value, node.text = from_python(value, node.origin, budget).value, None
    return layer


def has_references(layer: Node) -> bool:
    return any(_has_reference(node) for _, node in layer.walk())


def as_written(layers: Sequence[Node]) -> Node | None:
    """The layers merged with no translation, which is what OmegaConf's references name. None if there is none."""
    if not any(_is_expression(node) for layer in layers for _, node in layer.walk()):
        return None
    tree = Node({}, layers[0].origin)
    for layer in layers:
        with contextlib.suppress(ConfigError):  # An override that needs the translation is found in the other tree.
            tree = merge(tree, layer.copy(), _NO_SLOTS)
    return tree


def fill_references(tree: Node, written: Node | None = None) -> None:
    """Give each reference its value, in place. OmegaConf's under an `x-` key are evaluated only if they are needed."""
    filler, problems = _Filler(tree, written), []
    for path, node in [(path, node) for path, node in tree.walk() if _has_reference(node)]:
        if _is_expression(node) and str(path[0]).startswith("x-"):
            continue
        try:
            filler.fill(node, path)
        except ConfigError as error:
            problems += error.problems
            if isinstance(error, PastLimit) or len(problems) >= _MOST_PROBLEMS:
                break
    if problems:
        raise ConfigError(*problems)


def fill_before_merging(layers: Sequence[Node], tree: Node, written: Node | None) -> bool:
    """Fill in the references on which merging depends: mappings, slots and their names. Returns whether any was.

    `tree` is an earlier merge of the layers, and is used up. What it cannot answer is left for `fill_references`.
    """
    filler, is_changed, failures = _Filler(tree, written), False, 0
    for index, layer in enumerate(layers):
        for path, node in [(path, node) for path, node in layer.walk() if _has_reference(node)]:
            own = path[1:] if path[0] == "fit" else path
            is_name = len(path) > 1 and path[-1] in ("name", "ref", *_TARGET_KEYS)
            is_translated = _is_expression(node) and (len(own) < 2 or str(own[0]).partition(".")[0] in _TRANSLATED)
            is_laid_over = index and isinstance(node.value, Reference)
            is_unused = _is_expression(node) and str(path[0]).startswith("x-") and not is_laid_over
            if failures >= _MOST_PROBLEMS or is_unused or not (is_name or is_translated or is_laid_over):
                continue
            probe = replace(node)
            try:
                filler.fill(probe, _NO_SLOTS)
            except PastLimit:
                raise
            except ConfigError:
                failures += 1
                continue
            if is_name or is_translated or isinstance(probe.value, dict) or slot_kind(path):
                node.value, node.origin, node.text, is_changed = probe.value, probe.origin, probe.text, True
    return is_changed


def literal_references(settings: Node, whole: Node) -> Iterator[str]:
    """A hint for each `${a.b}` that names a key of `whole`."""
    keys = KeyLookup(whole, lambda node, path: None)
    for _, node in settings.walk():
        if isinstance(node.value, str) and not node.origin.is_recorded:
            if "${config:" in node.value:
                yield node.origin.problem("this reference has no closing brace, so it stays text.")
            for key in dict.fromkeys(_LITERAL.findall(node.value)):
                if (found := keys.find(key)) and found[0].value is not None:
                    yield node.origin.problem(f"${{{key}}} stays text. For that key's value, write ${{config:{key}}}.")


def no_value(node: Node) -> str:
    return node.origin.problem(f"{MISSING} stands for a value that must be given. Add {node.origin.key}=VALUE.")


class _NeedsKeys(Exception):
    pass


def _no_keys(key: str, is_required: bool) -> Node | None:
    raise _NeedsKeys


def _is_expression(node: Node) -> bool:
    return isinstance(node.value, Reference) and node.value.written_at is not None


def _has_reference(node: Node) -> bool:
    """A run's config.yaml has none left, so whatever looks like one there is text."""
    if isinstance(node.value, Reference):
        return True
    return isinstance(node.value, str) and not node.origin.is_recorded and bool(_REFERENCE.search(node.value))


class _Filler:
    def __init__(self, tree: Node, written: Node | None) -> None:
        self._tree, self._written, self._budget = tree, written, Budget()
        self._keys = KeyLookup(tree, self.fill)
        self._written_keys = written and KeyLookup(written, self.fill, _NO_SLOTS)
        self._items_read = 0
        self._waiting: list[Node] = []
        """The values that are being filled in, each for the sake of the one before."""

    def fill(self, node: Node, path: KeyPath) -> None:
        if not _has_reference(node):
            return
        self._refuse_cycle(node)
        self._waiting.append(node)
        sources: list[Found] = []
        try:
            if isinstance(node.value, Reference):
                filled = merge(None, self._value_for(node, len(path), sources), path)
                for layer in node.value.layers:
                    filled = merge(filled, layer.copy(), path)
            else:
                text = _REFERENCE.sub(lambda match: self._text_for(node, match[1], sources), node.value)
                filled = Node(text, node.origin)
        finally:
            self._waiting.pop()
        node.value, node.origin, node.text = filled.value, filled.origin, filled.text
        _mark_secrets(node, sources)
        for inner_path, inner in list(node.walk(path))[1:]:  # Those that later layers have laid over the copy.
            self.fill(inner, inner_path)

    def _refuse_cycle(self, node: Node) -> None:
        for index, waiting in enumerate(self._waiting):
            if waiting is node:
                keys = dict.fromkeys(each.origin.key for each in self._waiting[index:])
                circle = " needs ".join([*keys, node.origin.key])
                raise node.origin.error(f"this makes a cycle: {circle}. Give one of them a value.")
        if len(self._waiting) >= MAX_REFERENCE_CHAIN:
            raise node.origin.error(f"at most {MAX_REFERENCE_CHAIN} references may lead to one another.")

    def _value_for(self, node: Node, depth: int, sources: list[Found]) -> Node:
        """`sources` gets the values that it was made from, unless it is a copy of one."""
        if not _is_expression(node):
            source, path = self._value_of(node, node.value.key)
            return self._copied(source, path, source.origin.key, node.origin, depth)

        def lookup(key: str, is_required: bool) -> Node | None:
            found = self._find_as_written(_absolute(key, node.value.written_at))
            if found is None and is_required:
                raise self._not_found(node, key)
            if found is not None and (is_required or found[0].value != MISSING):
                sources.append(self._complete(found))
            return found and found[0]

        # A resolver's error is placed at the setting that needs it, which is where it can be mended.
        value = evaluate(node.value, self._waiting[0].origin, lookup, self._budget)
        if not isinstance(value, Node):
            return from_python(value, node.origin, self._budget)
        path = sources[-1][1]
        sources.clear()
        return self._copied(value, path, value.origin.key, node.origin, depth)

    def _copied(self, node: Node, path: KeyPath, source_key: str, user: Origin, depth: int) -> Node:
        """The copy has the key that uses it, and keeps the file, line and folder in which it was written."""
        key = user.key + node.origin.key.removeprefix(source_key)
        origin = replace(node.origin, key=key, is_override=user.is_override or node.origin.is_override)
        self._budget.add_value(user, depth)
        self._budget.add_text(user, node.value)
        copies = {
            name: self._copied(child, (*path, name), source_key, user, depth + 1)
            for name, child in node.children().items()
        }
        if isinstance(node.value, dict | list):
            return Node(copies if isinstance(node.value, dict) else list(copies.values()), origin)
        copy = Node(node.value, origin, node.text)
        _mark_secrets(copy, [(node, path)])
        return copy

    def _text_for(self, node: Node, key: str, sources: list[Found]) -> str:
        sources.append(self._value_of(node, key))
        source = sources[-1][0]
        if isinstance(source.value, dict | list | Live | None):
            raise node.origin.error(f"{key} is no word or number, so it cannot be part of a text.")
        if isinstance(source.value, str):
            text = source.value.replace("${config_dir}", str(source.origin.folder))
        else:
            text = source.text or str(source.value).lower()
        self._budget.add_text(node.origin, text)
        return text

    def _value_of(self, user: Node, key: str) -> Found:
        found = self._keys.find(key)
        if found is None:
            raise self._not_found(user, key)
        if found[1] == ("seed",) and found[0].value in (None, -1):
            raise user.origin.error("the seed is drawn only when training starts. Set seed.")
        return self._complete(found)

    def _complete(self, found: Found) -> Found:
        nodes = list(found[0].walk(found[1]))
        self._items_read += len(nodes) - 1
        self._budget.check_values(self._waiting[0].origin, self._items_read)
        for path, inner in nodes:
            self.fill(inner, path)
        if found[0].value == MISSING:
            raise ConfigError(no_value(found[0]))
        return found

    def _find_as_written(self, key: str) -> Found | None:
        """What an OmegaConf key names: the value before translation, unless a layer sets it under another spelling."""
        written = self._written_keys.find(key) if self._written_keys else None
        final = self._keys.find(key.removeprefix("fit.")) or self._keys.find(f"x-{key}")
        if written is None or final is None:
            return written or final
        (node, path), spelling = final, final[0].origin.key
        is_respelt = spelling != written[0].origin.key and not spelling.endswith(_TARGET_KEYS)
        is_final = "args" in path[:-1] or (is_respelt and not isinstance(node.value, dict))
        return final if is_final else written

    def _not_found(self, user: Node, key: str) -> ConfigError:
        tree = self._written if self._written and _is_expression(user) else self._tree
        keys = [dotted(path) for path, node in tree.walk() if path and node.origin.key != user.origin.key]
        hint = suggest(key, keys[:2000])
        fix = hint if hint.startswith("Did") else "Only a key that is written out has a value here, not a default."
        literal = " For the characters themselves, write \\${." if _is_expression(user) else ""
        return user.origin.error(f"the config has no key {key!r}. {fix}{literal}")


def _absolute(key: str, written_at: KeyPath) -> str:
    """In OmegaConf, `.a` is a sibling, `..a` is one level up, and so on."""
    name = key.lstrip(".")
    levels = len(key) - len(name)
    if levels > len(written_at):
        return ""
    return ".".join([*map(str, written_at[:-levels]), name]) if levels else key


def _mark_secrets(node: Node, sources: Sequence[Found]) -> None:
    """A value that is made from a secret is hidden too, whatever its own key."""
    found = [
        secret for source, at in sources for path, each in source.walk(at) for secret in secrets_passed_on(path, each)
    ]
    for _, leaf in node.walk() if found else ():
        if isinstance(leaf.value, str | int | float):
            leaf.supplied = Supplied(leaf.supplied.variables, secrets=tuple(dict.fromkeys(found)))
