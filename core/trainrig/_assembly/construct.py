"""Checks and builds the object that a slot names."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim.lr_scheduler import LRScheduler

from trainrig._assembly.arguments import Parameter, Signature, fitted, wants_factory
from trainrig._config.tree import Live, Node, Origin
from trainrig._errors import ConfigError, Problems
from trainrig._imports import is_users_file, load
from trainrig._old_package import IMPORTED_FIRST, is_from_old_package
from trainrig._plan.slots import Slot
from trainrig._registry.hooks import SUPPLIED

PRODUCTS: dict[str, type] = {
    "model": torch.nn.Module,
    "module": LightningDataModule,
    "strategy": Strategy,
    "logger": Logger,
    "callback": Callback,
    "optimizer": torch.optim.Optimizer,
    "scheduler": LRScheduler,
}
_FUNCTION_KINDS = ("loss", "metric", "collate")


def check(slot: Slot) -> None:
    """Import the target and everything among its arguments, and check them, without building anything."""
    target = target_of(slot)
    if _is_finished(slot, target):
        if slot.args.value:
            raise slot.args.origin.error("an object that is already built takes no arguments.")
        return _check_product(slot, target)
    if isinstance(target, type) and slot.kind in PRODUCTS and not issubclass(target, PRODUCTS[slot.kind]):
        raise _wrong_product(slot, target)
    given = [*SUPPLIED.get(slot.kind, ()), *(type(slot.options).model_fields if slot.options else ())]
    is_partial = _stays_function(slot, target)
    _check_call(target, slot.name, slot.args.children(), slot.origin, None if is_partial else given)


def build(slot: Slot, roots: Sequence[Path], **supplied: Callable[[], Any]) -> Any:
    """Call the target with its arguments, and with those `supplied` values that it has a parameter for."""
    target = target_of(slot)
    if _is_finished(slot, target):
        return target
    signature, nodes = Signature.of(target), slot.args.children()
    with blamed_on(slot.origin, roots, slot.name):
        arguments = dict(slot.options or {})
        for name, node in nodes.items():
            if slot.options is None or any(_names_object(each) for _, each in node.walk()):
                arguments[name] = _value(node, signature.named.get(name))
        for name, supply in supplied.items():
            if name in signature.named and slot.args.get(name) is None:
                arguments[name] = supply()
        product = partial(target, **arguments) if _stays_function(slot, target) else target(**arguments)
    _check_product(slot, product)
    return product


def check_keywords(target: Any, label: str, node: Node) -> None:
    _check_call(target, label, node.children(), node.origin, None)


def keywords(target: Any, node: Node) -> dict[str, Any]:
    named = Signature.of(target).named
    return {name: _value(child, named.get(name)) for name, child in node.children().items()}


def target_of(slot: Slot) -> Any:
    return slot.target.value if isinstance(slot.target, Live) else _load_at(slot.target, slot.origin)


@contextmanager
def blamed_on(origin: Origin, roots: Sequence[Path], label: str) -> Iterator[None]:
    """A library that refuses its arguments means a bad config. A failure in the user's code keeps its traceback."""
    try:
        yield
    except ConfigError as error:
        is_placed = error.problems and error.problems[0].startswith((origin.source, "override", "mapping"))
        raise (error if is_placed else origin.error(f"{label}: {error}")) from None
    except FileNotFoundError as error:
        raise origin.error(f"{label}: {error}") from None
    except (ValueError, TypeError, KeyError, AssertionError, MisconfigurationException) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        own = str(Path(__file__).parents[1])
        if any(
            not file.startswith((own, "<frozen")) and (is_users_file(file, roots) or _is_interactive(file))
            for file in files
        ):
            raise
        raise origin.error(f"{label} refuses its arguments: {error}") from error


def _is_interactive(file: str) -> bool:
    return file in ("<stdin>", getattr(sys.modules["__main__"], "__file__", None)) or "ipykernel_" in file


def _load_at(reference: str, origin: Origin) -> Any:
    try:
        return load(reference)
    except ConfigError as error:
        raise origin.error(str(error)) from error.__cause__


def _is_finished(slot: Slot, target: Any) -> bool:
    """Whether the target is the object itself, and not a class or factory."""
    return slot.is_ref or not (isinstance(target, type | partial) or inspect.isroutine(target))


def _stays_function(slot: Slot, target: Any) -> bool:
    """Whether a loss, metric or collate function is named directly, and not through a factory."""
    if slot.kind not in _FUNCTION_KINDS or isinstance(target, type):
        return False
    return inspect.isbuiltin(target) or bool(set(Signature.of(target).required()) - slot.args.value.keys())


def _check_call(target: Any, label: str, nodes: dict[str, Node], origin: Origin, given: list[str] | None) -> None:
    """`given` names the arguments that come from elsewhere. None means that the caller adds any that lack."""
    signature, problems = Signature.of(target), Problems()
    for problem in signature.unknown(nodes, label):
        problems.add(problem)
    for name in signature.required() if given is not None else ():
        if name not in nodes and name not in (given or ()):
            problems.add(origin.problem(f"{label} needs the argument {name!r}. Add it to its args."))
    for name, node in nodes.items():
        with problems.gathering():
            _check_value(node, None if name in (given or ()) else signature.named.get(name))
    problems.raise_any()


def _check_value(node: Node, parameter: Parameter | None) -> None:
    if path := node.get("class_path"):
        target = _load_at(path.value, path.origin)
        given: list[str] | None = None if wants_factory(parameter, target) else []
        _check_call(target, path.value, _nested_arguments(node), path.origin, given)
    elif _names_object(node):
        _value(node, None)
    elif isinstance(node.value, dict | list):
        for child in node.children().values():
            _check_value(child, None)
    else:
        fitted(node.plain(), node, parameter)


def _value(node: Node, parameter: Parameter | None) -> Any:
    if path := node.get("class_path"):
        target = _load_at(path.value, path.origin)
        arguments = keywords(target, Node(_nested_arguments(node), node.origin))
        return partial(target, **arguments) if wants_factory(parameter, target) else target(**arguments)
    if _names_object(node):
        return _load_at(node.value["ref"].value, node.origin)
    value = node.plain()
    if isinstance(node.value, dict | list):
        built = {key: _value(child, None) for key, child in node.children().items()}
        value = built if isinstance(node.value, dict) else list(built.values())
    return fitted(value, node, parameter)


def _names_object(node: Node) -> bool:
    ref = node.get("ref")
    return node.get("class_path") is not None or (
        ref is not None and len(node.value) == 1 and isinstance(ref.value, str)
    )


def _nested_arguments(node: Node) -> dict[str, Node]:
    parts = [part.children() for key in ("init_args", "dict_kwargs") if (part := node.get(key))]
    return {name: child for part in parts for name, child in part.items()}


def _check_product(slot: Slot, product: Any) -> None:
    if slot.kind in _FUNCTION_KINDS:
        fits = callable(product)
    elif slot.kind in PRODUCTS:
        fits = isinstance(product, PRODUCTS[slot.kind])
    else:
        fits = not isinstance(product, str) and (hasattr(product, "__iter__") or hasattr(product, "__getitem__"))
    if not fits:
        raise _wrong_product(slot, type(product))


def _wrong_product(slot: Slot, found: type) -> ConfigError:
    wanted = {"dataset": "Dataset or DataLoader", "sampler": "Sampler"}.get(slot.kind, "function")
    wanted = PRODUCTS[slot.kind].__name__ if slot.kind in PRODUCTS else wanted
    message = f"{slot.name} gives a {found.__name__}, where a {wanted} is needed."
    return slot.origin.error(f"{message} {IMPORTED_FIRST}" if is_from_old_package(found) else message)
