"""Finds a config's secrets, and the variables that stand for them in what is shown and stored."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from trainrig._base.secrets import (
    VARIABLE,
    is_everyday,
    is_plain_value,
    is_secret,
    is_secret_argument,
    is_secret_variable,
    pattern_for,
    remember,
    secrets_in,
    secrets_within,
)
from trainrig._config.schema import DIGESTS, RECORDS
from trainrig._config.tree import KeyPath, Node, slot_kind, without_stage

_GROUPS = ("credentials", "secrets", "passwords", "api_keys")
_ANY_VARIABLE = re.compile(r"\$\{[^{}]*\}|\$[A-Z_]+")
_DEFAULT = re.compile(r"\$\{(?:oc\.)?env:([^{},]*+),\s*+(?!null\s*\})['\"]?([^{}'\"]+)['\"]?\}")
_TARGET_KEYS = ("class_path", "_target_", "ref")
# A secret that took one of these names would be filled in with something else, and no error.
_SHELL_VARIABLES = ("PATH", "HOME", "USER", "USERNAME", "HOST", "HOSTNAME", "PWD", "LANG", "SHELL")


def remember_secrets(tree: Node) -> None:
    remember(secret for path, node in tree.walk() for secret in secrets_at(path, node))


def secrets_passed_on(path: KeyPath, node: Node) -> tuple[str, ...]:
    """The secrets that a reference to this value takes along, with the values of variables not yet filled in."""
    return _with_values(secrets_at(path, node))


def _with_values(found: list[str]) -> tuple[str, ...]:
    return (*found, *(os.environ.get(name, "") for each in found for name in VARIABLE.findall(each) if name))


def mark_secrets(tree: Node, unused: Node, layers: Sequence[Node]) -> None:
    """Mark, in place, the secrets that cannot be told by their own key, such as the item after `--password`.

    `unused` has the keys that are no settings, whose secrets may have reached `tree` through YAML anchors.
    `layers` still have the defaults of variables as they were written.
    """
    for node in _secret_items(tree):
        node.supplied = replace(node.supplied, secrets=(*node.supplied.secrets, str(node.value)))
    secrets = {secret for path, node in unused.walk() for secret in secrets_passed_on(path, node)}
    defaults = (each for layer in layers for _, node in layer.walk() for each in _secret_defaults(node))
    secrets |= {default for name, default in defaults if name not in os.environ}
    pattern = pattern_for(frozenset(secrets))
    for path, node in tree.walk() if secrets else ():
        if isinstance(node.value, str | int | float) and _is_free_text(path):
            text = str(node.value)
            if (text in secrets and not is_everyday(text)) or (isinstance(node.value, str) and pattern.search(text)):
                found = _with_values(pattern.findall(text))
                node.supplied = replace(node.supplied, secrets=(*node.supplied.secrets, *found))


def _secret_items(tree: Node) -> Iterator[Node]:
    """What is written out in `[--password, PASSWORD]` and `auth: [USER, PASSWORD]`."""
    for path, node in tree.walk():
        if isinstance(node.value, list):
            is_login = len(node.value) == 2 and str(path[-1]).rpartition("_")[2] == "auth"
            for before, item in pairwise(node.value):
                is_one = is_secret_argument("--password" if is_login else before.value, item.value)
                if is_one and not _ANY_VARIABLE.search(str(item.value)):
                    yield item


def _secret_defaults(node: Node) -> list[tuple[str, str]]:
    """The name and the default of each variable such as `${oc.env:API_TOKEN,default}`."""
    found = _DEFAULT.findall(node.value) if isinstance(node.value, str) else []
    pairs = [(name.strip(), default.strip()) for name, default in found]
    return [(name, default) for name, default in pairs if is_secret(name, default) and not is_plain_value(default)]


def secrets_in_names(tree: Node) -> Iterator[str]:
    """The run's folder and its stages show their names everywhere, so no placeholder could hide a secret there."""
    nodes = [(path, node) for path, node in tree.walk() if isinstance(node.value, str)]
    under_keys = {
        name for path, node in nodes for name in node.supplied.variables if is_secret(key_of(path), node.value)
    }
    for path, node in nodes:
        if path in (("name",), ("version",), ("work_dir",)) or (path[0], *path[2:]) == ("stages", "name"):
            variables = node.supplied.variables.items()
            if node.supplied.secrets or any(name in under_keys or is_secret(name, value) for name, value in variables):
                yield node.origin.problem("this takes in a secret, which the run would show. Name it without that.")


def placeholders(tree: Node, start: KeyPath = ()) -> dict[KeyPath, str]:
    """What stands in the place of each value that is a secret or holds one. Equal values share a variable."""
    nodes = dict(tree.walk(start))
    secrets = {path: found for path, node in nodes.items() if (found := secrets_at(path, node))}
    pattern = pattern_for(frozenset(secret for found in secrets.values() for secret in found))
    hidden = {path: nodes[path] for path in secrets}  # They come first, so that their keys name the variables.
    for path, node in nodes.items():
        if isinstance(node.value, str) and _is_free_text(path) and pattern.search(node.value):
            hidden[path] = node
    withheld = {
        path: _with_names_of_withheld(node)
        for path, node in nodes.items()
        if node.supplied.withheld and path not in hidden
    }
    written = {path: text for path, node in hidden.items() if (text := _as_written(node, pattern))}
    by_value: dict[object, str] = {}
    taken = {*_SHELL_VARIABLES, *(name for node in nodes.values() for name in node.supplied.variables)}
    uses: Counter[str] = Counter()
    for path, node in hidden.items():
        if path not in written and node.value not in by_value:
            name = stem = re.sub(r"\W", "_", key_of(path)).upper()
            while name in taken:
                uses[stem] += 1
                name = f"{stem}_{uses[stem] + 1}"
            taken.add(name)
            by_value[node.value] = "${env:" + name + "}"
    return withheld | {path: written.get(path) or by_value[node.value] for path, node in hidden.items()}


def written_secrets(layer: Node) -> list[Node]:
    """The values of one file or override that hold a secret as it is, and not a variable or a reference for it."""

    def is_written(path: KeyPath, node: Node) -> bool:
        if isinstance(node.value, str) and _ANY_VARIABLE.search(node.value):
            has_default = any(secrets_at(path, replace(node, value=each)) for _, each in _DEFAULT.findall(node.value))
            return has_default or bool(_secret_defaults(node) or secrets_within(_ANY_VARIABLE.sub(" ", node.value)))
        return bool(secrets_at(path, node))

    return [node for path, node in layer.walk() if is_written(path, node)] + list(_secret_items(layer))


def key_of(path: KeyPath) -> str:
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def secrets_at(path: KeyPath, node: Node) -> list[str]:
    """The texts to hide on account of one value: by its key, its contents, or the variables that went into it."""
    if not path or path[0] == DIGESTS or not isinstance(node.value, str | int | float):
        return []
    key = key_of(path)
    is_in_group = key_of(path[:-1]).removeprefix("x-") in _GROUPS and key not in _TARGET_KEYS and _is_free_text(path)
    if is_in_group or (key == "key" and path[0] == "loggers"):
        key = "credential"
    found = secrets_in(key, node.value)
    variables = node.supplied.variables
    if found and not variables and not isinstance(node.value, str) and node.text:
        found.append(str(node.text))  # 0123 is read as 123.
    is_whole = is_secret(key, node.value)
    found += [value for name, value in variables.items() if is_whole or is_secret_variable(name)]
    return found + list(node.supplied.secrets)


def _with_names_of_withheld(node: Node) -> str:
    """The value with `${env:NAME}` in the place of each withheld variable's."""

    def filled(kept: frozenset[str]) -> str:
        values = {"": str(node.origin.folder), **node.supplied.variables}
        return VARIABLE.sub(lambda match: match[0] if match[1] in kept else values[match[1] or ""], str(node.text))

    value, whole = str(node.value), filled(frozenset())
    folder = value.removesuffix(whole) if value.endswith(whole) else ""  # A path has been made absolute.
    return folder + filled(node.supplied.withheld)


def _as_written(node: Node, secrets: re.Pattern[str]) -> str | None:
    """The text with its variables, if they supply all that is secret in it."""
    if node.text is None or not node.supplied.variables:
        return None
    literal = VARIABLE.sub(" ", node.text)
    if secrets.search(literal) or secrets_within(literal):
        return None
    return node.text.replace("${config_dir}", str(node.origin.folder))


def _is_free_text(path: KeyPath) -> bool:
    """A weak password may be a word that also names the run, its folder or a component. Those stay readable."""
    own = without_stage(path)
    if len(own) < 2 or own[0] in ("python_path", "plugins", "imports", *RECORDS) or path[-1] in _TARGET_KEYS:
        return False
    return slot_kind(path[:-1]) is None
