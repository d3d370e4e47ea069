"""Reads a mapping that stands for a call: LightningCLI's `class_path`, or Hydra's `_target_`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import Field

from trainrig._base.errors import suggest
from trainrig._config.tree import Live, Node
from trainrig._config.validate import validate
from trainrig._registry.component import Options

_BESIDE_CLASS_PATH = ("init_args", "dict_kwargs", "_partial_")
_HYDRA_KEYS = ("_args_", "_partial_", "_recursive_", "_convert_")


class _HydraKeys(Options):
    args: list[Any] = Field([], alias="_args_")
    partial: bool | None = Field(None, alias="_partial_")
    recursive: bool = Field(True, alias="_recursive_")
    convert: Literal["none", "partial", "object", "all"] | None = Field(None, alias="_convert_")


@dataclass(frozen=True)
class Arguments:
    keywords: dict[str, Node] = field(default_factory=dict)
    positional: list[Node] = field(default_factory=list)
    is_partial: bool | None = None
    """None leaves it to the parameter that receives the result."""
    is_recursive: bool = True
    """Whether calls among the arguments are made, or passed on as mappings."""
    convert: str | None = None
    """Hydra's `_convert_`. With `none`, mappings give their keys as attributes too."""
    is_hydras: bool = False
    """They stand beside a `_target_` among the arguments, which takes its `_convert_` from the call above it."""
    is_nested: bool = False
    """They belong to a call among the arguments, and not to a slot."""


@dataclass(frozen=True)
class Call:
    target: Node
    arguments: Arguments


def read_arguments(node: Node) -> Arguments:
    """Tell the arguments from Hydra's keys, which say how to call."""
    keywords = {key: child for key, child in node.children().items() if key not in _HYDRA_KEYS}
    written = {key: child.plain() for key in _HYDRA_KEYS if (child := node.get(key))}
    if not written:
        return Arguments(keywords)
    keys = validate(_HydraKeys, node, written)
    positional = node.value["_args_"].value if keys.args else []
    return Arguments(keywords, positional, keys.partial, keys.recursive, keys.convert)


def read_call(node: Node) -> Call | None:
    """The call that a value among the arguments stands for, if it stands for one."""
    children = node.children()
    if "_target_" in children:
        arguments = read_arguments(Node({k: v for k, v in children.items() if k != "_target_"}, node.origin))
        is_partial = bool(arguments.is_partial)  # Hydra does not look at annotations.
        arguments = replace(arguments, is_partial=is_partial, is_hydras=True, is_nested=True)
        return Call(_target(children["_target_"]), arguments)
    if "class_path" not in children:
        return None
    given: dict[str, Node] = {}
    for key, child in children.items():
        if key in ("init_args", "dict_kwargs"):
            if not isinstance(child.value, dict | None):
                raise child.origin.error("should be a mapping.")
            given |= child.children()
        elif key == "_partial_":
            given[key] = child
        elif key != "class_path":
            raise child.origin.error(f"unknown key beside class_path. {suggest(key, _BESIDE_CLASS_PATH)}")
    arguments = read_arguments(Node(given, node.origin))
    return Call(_target(children["class_path"]), replace(arguments, is_nested=True))


def _target(node: Node) -> Node:
    if not isinstance(node.value, str | Live):
        raise node.origin.error("should be an import path.")
    return node
