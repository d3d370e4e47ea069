"""OmegaConf's `${a.b}`, `${oc.env:NAME,default}` and the like, evaluated by OmegaConf's own parser and visitor.

The visitor takes its keys and resolvers from callbacks. So the config is never copied into OmegaConf's slow containers,
its values keep their files and lines, and no resolver is registered that a user's own OmegaConf would see.

A variable evaluates to the text `${env:NAME}`, which is filled in later with all others. That keeps its value tracked.
"""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig._base.errors import listed
from trainrig._base.secrets import VARIABLE, is_plain_value, is_secret_variable
from trainrig._config.limits import MAX_INTERPOLATED, Budget
from trainrig._config.merge import MISSING
from trainrig._config.resolve import interpolate
from trainrig._config.tree import Node, Origin

Lookup = Callable[[str, bool], Node | None]
"""The node for a key. If its second argument says that the key is required, it raises in place of returning None."""

_NOT_OURS = re.compile(r"\$\{(?!config_dir\}|config:|env:[^{},]*\})")
_FIRST_KEY = re.compile(r"\$\{([\w-]*+)(?:[.\[]|(?<!\{)\})")
_SHELL_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*")
_LITERAL = "For the characters themselves, write \\${."


@dataclass(frozen=True)
class Dialect:
    """Which texts are OmegaConf's. In a config of our own form, only those that use one of its resolvers."""

    is_foreign: bool = False
    """The config was written for LightningCLI or Hydra."""
    sections: frozenset[str] = frozenset()
    """The top-level keys of a config that fits both LightningCLI and us. There a reference starts with one."""

    def needs_omegaconf(self, text: str) -> bool:
        if "${oc." in text or (self.is_foreign and _NOT_OURS.search(text)):
            return True
        return bool(self.sections) and any(not key or key in self.sections for key in _FIRST_KEY.findall(text))


def evaluate(text: str, origin: Origin, lookup: Lookup, budget: Budget) -> Any:
    """Plain data, or the node that the text stands for if it is nothing but a reference."""
    evaluation = _Evaluation(origin, lookup, budget)
    value = evaluation.visit(text, "configValue", "DEFAULT_MODE")
    return evaluation.last_node if evaluation.last_node and value is evaluation.last_value else value


class _Evaluation:
    def __init__(self, origin: Origin, lookup: Lookup, budget: Budget) -> None:
        self._origin, self._lookup, self._budget = origin, lookup, budget
        self.last_node: Node | None = None
        self.last_value: Any = None

    def visit(self, text: str, rule: str, mode: str) -> Any:
        from omegaconf.errors import OmegaConfBaseException  # It takes 90 ms to import.
        from omegaconf.grammar_visitor import GrammarVisitor

        try:
            return GrammarVisitor(self._key, self._resolver, None).visit(_parsed(text, rule, mode))
        except OmegaConfBaseException as error:
            raise self._origin.error(f"OmegaConf cannot read this: {error}. {_LITERAL}") from None
        except RecursionError:
            raise self._origin.error("these references nest too deep.") from None

    def _key(self, key: str, memo: object = None) -> Any:
        is_optional = key == "config_dir" or bool(_SHELL_VARIABLE.fullmatch(key))
        node = self._lookup(self._filled(key), not is_optional)
        return f"${{{key}}}" if node is None else self._value(node)

    def _value(self, node: Node) -> Any:
        value = node.plain()
        if isinstance(value, str):
            value = value.replace("${config_dir}", str(node.origin.folder))
        self._budget.add_text(self._origin, str(value))
        self.last_node, self.last_value = node, value
        return value

    def _resolver(self, name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
        resolvers: dict[str, tuple[Callable[..., Any], int]] = {
            "oc.env": (self._env, 2),
            "env": (self._env, 2),
            "oc.select": (self._select, 2),
            "oc.decode": (self._decode, 1),
            "oc.dict.keys": (lambda key: list(self._mapping(key)), 1),
            "oc.dict.values": (lambda key: list(self._mapping(key).values()), 1),
            "config": (lambda key: self._key(str(key)), 1),
        }
        if (name, args) == ("hydra", ("runtime.cwd",)):
            return str(Path.cwd())
        if name == "hydra" and str(args[0] if args else "").endswith("dir"):
            raise self._origin.error(
                f"this needs ${{hydra:{args[0]}}}, a folder that only Hydra makes. Set a dirpath to null, which puts "
                "it into the run's own folder, and give any other folder a name."
            )
        if name not in resolvers:
            known = listed([each for each in resolvers if each.startswith("oc.")])
            raise self._origin.error(f"this needs the resolver {name!r}, and there are only {known}. Write the value.")
        function, most = resolvers[name]
        if not 1 <= len(args) <= most:
            count = "one argument" if most == 1 else "a name and at most one default"
            raise self._origin.error(f"{name} takes {count}. Put a text that has commas in quotes.")
        return function(*args)

    def _env(self, name: Any, *default: Any) -> str | None:
        variable = self._filled(str(name))
        if variable in os.environ or not default:
            return f"${{env:{variable}}}"
        return None if default[0] is None else str(default[0])

    def _select(self, key: Any, *default: Any) -> Any:
        node = self._lookup(self._filled(str(key)), False)
        if node is None or node.value == MISSING:
            return default[0] if default else None
        return self._value(node)

    def _decode(self, text: Any) -> Any:
        if text is None:
            return None
        if not isinstance(text, str):
            raise self._origin.error("oc.decode takes a text. Put its argument in quotes.")
        filled, variables = self._filled(text), [name for name in VARIABLE.findall(text) if name]
        is_harmless = all(map(is_plain_value, re.split(r"[\[\],]", filled)))
        if variables and (not is_harmless or any(map(is_secret_variable, variables))):
            if not filled.lstrip().startswith(("[", "{", "'", '"')):
                return text
            raise self._origin.error(
                f"of a variable, oc.decode reads only a text, a number, a flag or a list of numbers, since a run must "
                f"be able to name the variable in place of its value. Split {variables[0]} into several."
            )
        if "${" in filled:
            raise self._origin.error("oc.decode is given a further reference. Write that in its place.")
        self._budget.add_interpolation(self._origin, filled)
        return self.visit(filled, "singleElement", "VALUE_MODE")

    def _mapping(self, key: Any) -> dict[Any, Any]:
        value = self._key(str(key))
        if not isinstance(value, dict):
            raise self._origin.error(f"{key} is no mapping, so it has no keys or values.")
        return value

    def _filled(self, text: str) -> str:
        """For where a variable's value is needed at once: as a key, as a variable's name, or to be decoded."""
        node = Node(text, self._origin)
        if "${" in text:
            interpolate(node, self._budget)
        return str(node.value)


@functools.lru_cache(maxsize=MAX_INTERPOLATED // 4)  # Merging reads each text several times.
def _parsed(text: str, rule: str, mode: str) -> Any:
    from omegaconf.grammar_parser import parse

    return parse(text, rule, mode)
