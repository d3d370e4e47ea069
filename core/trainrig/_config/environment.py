"""Decides which values from the environment a run may record, and recognises the others by a digest."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import VARIABLE, is_everyday, is_plain_value, remember_private
from trainrig._config.schema import DIGESTS, ConfigKeys, StageKeys, sections_in
from trainrig._config.secrets import secrets_at
from trainrig._config.tree import KeyPath, Node

_ENGINES_KEYS = frozenset((*ConfigKeys.model_fields, *StageKeys.model_fields)) - {"trainer", "compile"}


def withhold_variables(tree: Node) -> None:
    """Mark the variables that a run records by name only: all whose values are not plainly harmless. In place."""
    uses = [(path, node) for path, node in tree.walk() if node.supplied.variables]
    # The engine's own settings name the run's folder, a device, a component or a metric, and the run shows all those.
    shown = {name for path, node in uses if not _is_passed_on(path) for name in node.supplied.variables}
    folders = {*tree.origin.folder.parts, *Path(str(tree.nearest("work_dir").value)).parts}
    for _, node in uses:
        values = {
            name: value
            for name, value in node.supplied.variables.items()
            if not (name in shown or value in folders or is_plain_value(value) or _exists(value, node))
        }
        if values and _exists(str(node.value), node):
            values = {}
        node.supplied = replace(node.supplied, withheld=frozenset(values))
        if values:
            remember_private(values.values(), whole=str(node.value))


@contextlib.contextmanager
def variables_named(tree: Node) -> Iterator[None]:
    """In a `ConfigError` from the block, put `${env:NAME}` in place of each variable's value, which may be a secret."""
    try:
        yield
    except ConfigError as error:
        names = {
            value: name
            for _, node in tree.walk()
            for name, value in node.supplied.variables.items()
            if not (is_everyday(value) or is_plain_value(value))
        }
        for value, name in names.items():
            error.args = tuple(str(each).replace(repr(value), f"${{env:{name}}}") for each in error.args)
        raise


def digests(tree: Node) -> dict[str, str]:
    """A salted digest of each withheld variable that bears on training. A secret gets none, as it may be renewed."""
    work_dir, sections = tree.nearest("work_dir").value, sections_in(tree.value)
    values = {
        name: node.supplied.variables[name]
        for path, node in tree.walk()
        if node.supplied.withheld and path[0] not in ("loggers", *sections) and not secrets_at(path, node)
        for name in node.supplied.withheld
    }
    # The salt is the same for the runs of one work_dir, so that they can be compared, and a config has one text.
    salts = {name: hashlib.sha256(os.fsencode(f"{work_dir}\0{name}")).hexdigest()[:16] for name in values}
    return {name: _digest(values[name], salts[name]) for name in sorted(values)}


def changed_variables(tree: Node) -> Iterator[str]:
    """Where a run's own config is used, a problem for each value that is not what the run was trained with."""
    recorded = tree.get(DIGESTS)
    for path, node in tree.walk() if recorded else ():
        if not node.origin.is_recorded or path[:1] == ("loggers",):
            continue
        for name, value in node.supplied.variables.items():
            if (digest := tree.get(DIGESTS, name)) and not _matches(digest.value, value):
                yield node.origin.problem(
                    f"the environment variable {name} has another value than the run was trained with. Set it as it "
                    f"was. If the change is meant, add the override '{node.origin.key}={node.text}'."
                )


def has_recorded_value(node: Node, recorded: str, known: Mapping[str, str]) -> bool:
    """Whether the node has the value that a recorded text stood for. `known` has the digests of that config."""
    values, now = node.supplied.variables, str(node.value)
    if VARIABLE.sub(lambda match: values.get(match[1], match[0]), recorded) != now:
        # The value may now be written out, or come from another variable.
        start, name, *rest = VARIABLE.split(recorded)
        middle = re.fullmatch(f"{re.escape(start)}(.*){re.escape(rest[0])}", now, re.DOTALL)
        if middle is None or len(rest) > 1:
            return False
        values = {name: middle[1]}
    return all(_matches(known[name], value) for name, value in values.items() if name in known)


def _is_passed_on(path: KeyPath) -> bool:
    """Whether the value goes to a target or a plugin, which may do anything with it."""
    own = path[2:] if path[:1] == ("stages",) and len(path) > 2 else path
    return (own[0] not in _ENGINES_KEYS or "args" in own) and own[-1] not in ("class_path", "_target_")


def _exists(text: str, node: Node) -> bool:
    path = os.path.expanduser(text)
    return os.path.exists(path) or os.path.exists(node.origin.folder / path)


def _matches(digest: object, value: str) -> bool:
    salt = re.fullmatch(r"scrypt:(\w+):\w+", str(digest))
    return salt is not None and _digest(value, salt[1]) == digest


@functools.lru_cache(maxsize=1024)
def _digest(value: str, salt: str) -> str:
    """The costs are those that scrypt's author gives for a login: 16 MiB, and about 50 ms."""
    key = hashlib.scrypt(os.fsencode(value), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16)
    return f"scrypt:{salt}:{key.hex()}"
