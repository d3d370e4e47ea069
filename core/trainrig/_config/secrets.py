"""Finds a config's secrets, and the variables that stand for them in what is shown and stored."""

import os
import re
from collections import Counter

from trainrig._config.resolve import VARIABLE
from trainrig._config.schema import DEFAULTS
from trainrig._config.tree import KeyPath, Node, slot_kind
from trainrig._secrets import is_secret, is_secret_variable, pattern_for, remember, secrets_in, secrets_within

_GROUPS = ("credentials", "secrets", "passwords", "api_keys")
_ANY_VARIABLE = re.compile(r"\$\{[^{}]*\}|\$[A-Z_]+")
_TARGET_KEYS = ("class_path", "_target_", "ref")
# A secret that took one of these names would be filled in with something else, and no error.
_SHELL_VARIABLES = ("PATH", "HOME", "USER", "USERNAME", "HOST", "HOSTNAME", "PWD", "LANG", "SHELL")


def remember_secrets(tree: Node) -> None:
    remember(secret for path, node in tree.walk() for secret in _secrets_at(path, node))


def placeholders(tree: Node, start: KeyPath = ()) -> dict[KeyPath, str]:
    """What stands in the place of each value that is a secret or holds one. Equal values share a variable."""
    nodes = dict(tree.walk(start))
    secrets = {path: found for path, node in nodes.items() if (found := _secrets_at(path, node))}
    pattern = pattern_for(frozenset(secret for found in secrets.values() for secret in found))
    hidden = {path: nodes[path] for path in secrets}  # They come first, so that their keys name the variables.
    for path, node in nodes.items():
        if isinstance(node.value, str) and _is_free_text(path) and pattern.search(node.value):
            hidden[path] = node
    written = {path: text for path, node in hidden.items() if (text := _as_written(node, pattern))}
    by_value: dict[object, str] = {}
    taken = {*_SHELL_VARIABLES, *(name for node in nodes.values() for name in variables_of(node))}
    uses: Counter[str] = Counter()
    for path, node in hidden.items():
        if path not in written and node.value not in by_value:
            name = stem = re.sub(r"\W", "_", key_of(path)).upper()
            while name in taken:
                uses[stem] += 1
                name = f"{stem}_{uses[stem] + 1}"
            taken.add(name)
            by_value[node.value] = "${env:" + name + "}"
    return {path: written.get(path) or by_value[node.value] for path, node in hidden.items()}


def written_secrets(layer: Node) -> list[Node]:
    """The values of one file or override that hold a secret as it is, and not a variable or a reference for it."""

    def is_written(path: KeyPath, node: Node) -> bool:
        if isinstance(node.value, str) and _ANY_VARIABLE.search(node.value):
            return bool(secrets_within(_ANY_VARIABLE.sub(" ", node.value)))
        return bool(_secrets_at(path, node))

    return [node for path, node in layer.walk() if is_written(path, node)]


def variables_of(node: Node) -> list[str]:
    """The environment variables that the value came from."""
    return [name for name in VARIABLE.findall(node.text or "") if name]


def key_of(path: KeyPath) -> str:
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def _secrets_at(path: KeyPath, node: Node) -> list[str]:
    if not path or not isinstance(node.value, str | int | float):
        return []
    key = key_of(path)
    is_in_group = key_of(path[:-1]) in _GROUPS and key not in _TARGET_KEYS and _is_free_text(path)
    if is_in_group or (key == "key" and path[0] == "loggers"):
        key = "credential"
    found = secrets_in(key, node.value)
    variables = variables_of(node)
    if found and not variables and not isinstance(node.value, str) and node.text:
        found.append(node.text)  # 0123 is read as 123.
    is_whole = is_secret(key, node.value)
    return found + [os.environ.get(name, "") for name in variables if is_whole or is_secret_variable(name)]


def _as_written(node: Node, secrets: re.Pattern[str]) -> str | None:
    """The text with its variables, if they supply all that is secret in it."""
    if node.text is None or not variables_of(node):
        return None
    literal = VARIABLE.sub(" ", node.text)
    if secrets.search(literal) or secrets_within(literal):
        return None
    return node.text.replace("${config_dir}", str(node.origin.folder))


def _is_free_text(path: KeyPath) -> bool:
    """A weak password may be a word that also names the run, its folder or a component. Those stay readable."""
    own = path[2:] if path[:1] == ("stages",) else path
    if len(own) < 2 or own[0] in ("python_path", "plugins", "imports", DEFAULTS) or path[-1] in _TARGET_KEYS:
        return False
    return slot_kind(path[:-1]) is None
