"""Fits a config's values to a target's signature, and builds the objects among them."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, MutableSequence, Sequence, Set
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_origin

import torch
from pydantic import BaseModel

from trainrig._base.errors import ConfigError, Problems
from trainrig._build.hydra_mappings import with_attributes
from trainrig._build.scalars import as_expected, takes_text
from trainrig._build.signature import Expected, Signature
from trainrig._config.calls import Arguments, Call, read_arguments, read_call
from trainrig._config.plan.class_names import library_path, load_target
from trainrig._config.plan.unfilled import unfilled
from trainrig._config.tree import Live, Node, Origin
from trainrig._config.validate import validate

Builder = Callable[[], Any]
"""Makes a value that has been checked. Nothing of the user's is called before it is."""

# What a config's list becomes. Where a parameter takes several of these, the first counts.
_SEQUENCES: dict[Any, type] = {
    list: list,
    tuple: tuple,
    **dict.fromkeys((Sequence, MutableSequence, Collection, Iterable), list),
    set: set,
    frozenset: frozenset,
    Set: frozenset,
}
_MAPPINGS = (dict, Mapping, MutableMapping)


@dataclasses.dataclass(frozen=True)
class BoundArguments:
    positional: list[Builder]
    keywords: dict[str, Builder]

    def build(self) -> tuple[list[Any], dict[str, Any]]:
        return [build() for build in self.positional], {name: build() for name, build in self.keywords.items()}

    def partial(self, target: Any) -> Callable[..., Any]:
        positional, keywords = self.build()
        return partial(target, *positional, **keywords)


class ArgumentReader:
    """Reading imports what the arguments name and checks them, so a check and a build see the same values."""

    def __init__(self) -> None:
        self.paths: list[tuple[Node, Path]] = []
        """Each value that has become an absolute path."""
        self._convert: str | None = None

    def bind(
        self, target: Any, label: str, arguments: Arguments, origin: Origin, *, given: Collection[str] | None
    ) -> BoundArguments:
        """`given` names the arguments that come from elsewhere. None means that the caller adds any that lack."""
        signature, problems = Signature.of(target), Problems()
        for problem in signature.unknown(arguments.keywords, label):
            problems.add(problem)
        if given is not None:
            by_position = [parameter.name for parameter in signature.positional[: len(arguments.positional)]]
            for name in signature.required():
                if name not in (*arguments.keywords, *by_position, *given):
                    problems.add(origin.problem(_missing(label, name, arguments.is_nested)))

        above = self._convert
        self._convert = convert = arguments.convert or ((above or "none") if arguments.is_hydras else None)

        def read(node: Node, expected: Expected) -> Builder:
            build = as_written(node, expected)
            is_data = isinstance(node.value, dict | list) and not (arguments.is_recursive and names_object(node))
            return (lambda: with_attributes(build(), expected)) if convert == "none" and is_data else build

        def as_written(node: Node, expected: Expected) -> Builder:
            if not arguments.is_recursive and isinstance(node.value, dict | list):
                return node.plain
            with problems.gathering():
                return self._read(node, expected)
            return node.plain

        positional = [read(node, signature.expected_at(index)) for index, node in enumerate(arguments.positional)]
        keywords = {name: read(node, signature.expected(name)) for name, node in arguments.keywords.items()}
        self._convert = above
        problems.raise_any()
        return BoundArguments(positional, keywords)

    def _read(self, node: Node, expected: Expected) -> Builder:
        if call := read_call(node):
            return self._call(node, call, expected)
        if _is_ref(node):
            return _constant(load_target(node.value["ref"].value, node.origin))
        if expected.kinds == [torch.Tensor] and _is_numbers(node):
            return _tensor(node).clone
        if isinstance(node.value, list):
            return self._sequence(node, expected)
        if isinstance(node.value, dict):
            return self._mapping(node, expected)
        if named_class := _class_to_instantiate(node, expected):
            return self._instance(named_class, node.value, Arguments(), node.origin)
        if _names_factory(node, expected):
            return _constant(load_target(library_path(node.value) or node.value, node.origin))
        value = as_expected(node, expected)
        if isinstance(value, Path) and isinstance(node.value, str):
            if problem := unfilled(node):
                raise ConfigError(problem)
            self.paths.append((node, value))
        return _constant(value)

    def _call(self, node: Node, call: Call, expected: Expected) -> Builder:
        name, origin = call.target.value, call.target.origin
        target, label = (name.value, name.label) if isinstance(name, Live) else (load_target(name, origin), name)
        if not callable(target):
            raise origin.error(f"{label} cannot be called. To pass it as it is, write {{ref: {label}}}.")
        if _wants_description(expected, target):
            return node.plain
        is_partial = call.arguments.is_partial
        if is_partial is None:
            is_partial = _wants_factory(expected, target)
        if not is_partial:
            return self._instance(target, label, call.arguments, origin)
        bound = self.bind(target, label, call.arguments, origin, given=None)
        return lambda: bound.partial(target)

    def _instance(self, target: Any, label: str, arguments: Arguments, origin: Origin) -> Builder:
        bound = self.bind(target, label, arguments, origin, given=())
        return lambda: bound.partial(target)()

    def _sequence(self, node: Node, expected: Expected) -> Builder:
        annotations = dict(zip(expected.kinds, expected.types, strict=True))
        kind = next((kind for kind in _SEQUENCES if kind in annotations), None)
        if kind is None and (named_tuple := _first_subclass(expected, tuple)) and hasattr(named_tuple, "_fields"):
            return self._instance(named_tuple, named_tuple.__name__, Arguments(positional=node.value), node.origin)
        item_types = [each for each in get_args(annotations.get(kind)) if each is not Ellipsis]
        if len(item_types) != len(node.value):
            item_types = [item_types[0] if len(item_types) == 1 else None] * len(node.value)
        items = [self._read(item, Expected.items_of(each)) for item, each in zip(node.value, item_types, strict=True)]
        container = _SEQUENCES.get(kind, list)
        return lambda: container(build() for build in items)

    def _mapping(self, node: Node, expected: Expected) -> Builder:
        if expected.kinds == [Callable] and not expected.is_item:
            raise node.origin.error(
                "should be something to call, and this mapping names no class. Write {class_path: NAME, init_args: "
                "{...}}, or override KEY.class_path=NAME beside KEY.init_args.ARGUMENT=VALUE."
            )
        mapping = next((each for each in expected.types if (get_origin(each) or each) in _MAPPINGS), None)
        if mapping is None and Any not in expected.kinds:
            if model := _first_subclass(expected, BaseModel):
                return _constant(validate(model, node.copy(), node.plain()))
            for kind in expected.kinds:
                if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
                    return self._instance(kind, kind.__name__, read_arguments(node), node.origin)
        key_type, value_type = get_args(mapping) if len(get_args(mapping)) == 2 else (None, None)
        items = {
            _key(key, child.origin, key_type): self._read(child, Expected.items_of(value_type))
            for key, child in node.value.items()
        }
        return lambda: {key: build() for key, build in items.items()}


def names_object(node: Node) -> bool:
    return read_call(node) is not None or _is_ref(node)


def _is_ref(node: Node) -> bool:
    ref = node.get("ref")
    return ref is not None and len(node.value) == 1 and isinstance(ref.value, str)


def _constant(value: Any) -> Builder:
    return lambda: value


def _missing(label: str, name: str, is_nested: bool) -> str:
    message = f"{label} needs the argument {name!r}. Add it to its args."
    if is_nested:
        message += " If the code that receives it supplies the rest, write beside this line: _partial_: true"
    return message


def _key(key: Any, origin: Origin, annotation: Any) -> Any:
    """JSON and TOML have only text for keys, and LightningCLI prints numbers as text."""
    if not isinstance(key, str) or annotation is Path:
        return key
    return as_expected(Node(key, origin), Expected.items_of(annotation))


def _first_subclass(expected: Expected, base: type) -> Any:
    return next((kind for kind in expected.kinds if isinstance(kind, type) and issubclass(kind, base)), None)


def _class_to_instantiate(node: Node, expected: Expected) -> type | None:
    """Where a parameter takes an instance, LightningCLI reads `torch.nn.ReLU` or `ReLU` as one with no arguments."""
    if not isinstance(node.value, str) or takes_text(expected):
        return None
    bases = [kind for kind in expected.kinds if isinstance(kind, type) and kind not in (type, Callable)]
    is_plain = Path in bases or all(base.__module__ in ("builtins", "collections.abc") for base in bases)
    if is_plain or _first_subclass(expected, Enum) or not re.fullmatch(r"(\w+[.:])*[A-Z]\w*", node.value):
        return None
    try:
        found = load_target(library_path(node.value) or node.value, node.origin)
    except ConfigError:
        if node.value.isidentifier():
            return None  # It may be only a word.
        raise
    is_subclass = isinstance(found, type) and any(base in found.__mro__ for base in bases)
    return found if is_subclass else None


def _names_factory(node: Node, expected: Expected) -> bool:
    """Where a parameter takes a callable, LightningCLI reads `Adam` as that class."""
    is_class_name = isinstance(node.value, str) and node.value.isidentifier() and node.value[0].isupper()
    return (
        is_class_name
        and Callable in expected.kinds
        and not takes_text(expected)
        and not _first_subclass(expected, Enum)
    )


def _is_numbers(node: Node) -> bool:
    return all(isinstance(each.value, list | int | float) for _, each in node.walk())


def _tensor(node: Node) -> torch.Tensor:
    """Whole numbers stay whole, as indices must. Weights cannot: torch's losses take only floating-point ones."""
    try:
        tensor = torch.tensor(node.plain())
    except (TypeError, ValueError, RuntimeError) as error:
        raise node.origin.error(
            f"should be a tensor, and this list is none: {error}. Write numbers in rows of one length, or "
            "{ref: file.py:name}."
        ) from None
    is_weight = node.origin.key.endswith(("weight", "weights"))
    return tensor.to(torch.get_default_dtype()) if is_weight else tensor


def _wants_description(expected: Expected, target: Any) -> bool:
    """Whether the parameter takes the mapping itself, to call Lightning's `instantiate_class` or Hydra's with it."""
    if not isinstance(target, type) or hasattr(target, "keys") or not expected.types:
        return False
    takes_any_values = all(get_args(each)[1:] in ((), (Any,)) for each in expected.types)
    return takes_any_values and all(map(_is_mapping_type, expected.kinds))


def _is_mapping_type(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Mapping)  # OmegaConf's DictConfig is one.


def _wants_factory(expected: Expected, target: Any) -> bool:
    """Whether a `class_path` stands for a partial, as in LightningCLI, and not for an instance."""
    callables = [each for each in expected.types if (get_origin(each) or each) is Callable]
    if not callables:
        return False
    if not isinstance(target, type):
        return not expected.is_item  # In a list of transforms, a function makes one.
    returned = [kind for each in callables if get_args(each) for kind in Expected.items_of(get_args(each)[-1]).kinds]
    is_product = any(kind is not Any and kind in target.__mro__ for kind in returned)
    return is_product or not any("__call__" in vars(base) for base in target.__mro__)
