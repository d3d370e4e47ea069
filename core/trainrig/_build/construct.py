"""Checks and builds the object that a slot names."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, Sampler
from torchmetrics import Metric

from trainrig._base.errors import ConfigError
from trainrig._build.arguments import ArgumentReader, BoundArguments, names_object
from trainrig._build.signature import Signature
from trainrig._config.calls import read_arguments
from trainrig._config.plan.class_names import load_imports
from trainrig._config.plan.slots import FUNCTION_KINDS, Slot
from trainrig._config.tree import Node, Origin
from trainrig._registry.imports import is_users_file
from trainrig._registry.kinds import KINDS
from trainrig._registry.old_package import IMPORTED_FIRST, is_from_old_package
from trainrig._registry.usage import as_data

PRODUCTS: dict[str, type] = {
    "model": torch.nn.Module,
    "module": LightningDataModule,
    "strategy": Strategy,
    "logger": Logger,
    "callback": Callback,
    "optimizer": torch.optim.Optimizer,
    "scheduler": LRScheduler,
}


def check(slot: Slot) -> None:
    """Import the target and everything among its arguments, and check them, without building anything."""
    load_imports(slot.origin)  # A misspelt one is an error even if no bare name needs it yet.
    target = slot.load()
    if _is_finished(slot, target):
        if slot.args.value:
            raise slot.args.origin.error("an object that is already built takes no arguments.")
        return _check_product(slot, target)
    if isinstance(target, type) and slot.kind in PRODUCTS and not issubclass(target, PRODUCTS[slot.kind]):
        raise _wrong_product(slot, target)
    if unknown := Signature.of(target).unknown(dict(slot.unset), slot.name):
        raise ConfigError(*unknown)
    _bind(slot, target, ArgumentReader())


def build(slot: Slot, roots: Sequence[Path], **supplied: Callable[[], Any]) -> Any:
    """Call the target with its arguments, and with those `supplied` values that it has a parameter for."""
    target = slot.load()
    if _is_finished(slot, target):
        return target
    signature = Signature.of(target)
    with blamed_on(slot.origin, roots, slot.name):
        positional, arguments = _bind(slot, target, ArgumentReader(), also_given=supplied).build()
        arguments = dict(slot.options or {}) | arguments
        for name, value in slot.entry.kept_defaults.items() if slot.entry and slot.options is None else ():
            if name in signature.named and name not in [*arguments, *list(signature.named)[: len(positional)]]:
                arguments |= _kept_default(signature.named[name], value)
        for name, supply in supplied.items():
            if name in signature.named and slot.args.get(name) is None:
                arguments[name] = supply()
        if _stays_function(slot, target):
            product = partial(target, *positional, **arguments)
        else:
            product = target(*positional, **arguments)
    _check_product(slot, product)
    if slot.entry and slot.kind in ("callback", "module"):
        _keep_state_keys(slot, product)
    return product


def _kept_default(parameter: inspect.Parameter, kept: Any) -> dict[str, Any]:
    """The argument that gives a target the default which the run began with, if it has another now."""
    with suppress(ValueError):
        if as_data(parameter.default) == kept:
            return {}
    kind = type(parameter.default)
    return {parameter.name: kind(kept) if kept is not None and issubclass(kind, tuple | Path | Enum) else kept}


def _keep_state_keys(slot: Slot, product: Any) -> None:
    """Checkpoints have a callback's or DataModule's state under its class's name, which a plugin may change.

    For the rest of the run, the object then answers to the earlier name.
    """
    cls: Any = type(product)
    usage = slot.same_usage()
    if usage and (usage.class_name, usage.state_key) != (cls.__qualname__, getattr(product, "state_key", None)):
        names = {"__module__": cls.__module__, "__qualname__": usage.class_name, "__slots__": ()}
        names |= {"state_key": usage.state_key} if usage.state_key else {}
        product.__class__ = type(cls)(str(usage.class_name).rpartition(".")[2], (cls,), names)
    slot.built.update(class_name=type(product).__qualname__, state_key=getattr(product, "state_key", None))


def is_supplied(slot: Slot, name: str) -> bool:
    """Whether `build` would hand the slot's target the engine's value of that name."""
    target = slot.load()
    return not _is_finished(slot, target) and name in Signature.of(target).named and slot.args.get(name) is None


def paths_in(slot: Slot) -> list[tuple[Node, Path]]:
    """The arguments that reach the target as paths, each with its absolute path."""
    target, reader = slot.load(), ArgumentReader()
    if not _is_finished(slot, target):
        _bind(slot, target, reader)
    return reader.paths


def check_keywords(target: Any, label: str, node: Node) -> None:
    ArgumentReader().bind(target, label, read_arguments(node), node.origin, given=None)


def keywords(target: Any, node: Node) -> dict[str, Any]:
    bound = ArgumentReader().bind(target, target.__name__, read_arguments(node), node.origin, given=None)
    return bound.build()[1]


def kind_of(target: Any) -> str | None:
    """The kind of slot that a class fills. What a function returns cannot be told."""
    if not isinstance(target, type):
        return None
    if issubclass(target, torch.nn.Module) and target.__module__ == torch.nn.modules.loss.__name__:
        return "loss"
    bases = {"metric": Metric, "dataset": Dataset, "sampler": Sampler, **PRODUCTS}  # A Metric is a Module too.
    return next((kind for kind, base in bases.items() if issubclass(target, base)), None)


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


def _is_finished(slot: Slot, target: Any) -> bool:
    """Whether the target is the object itself, and not a class or factory."""
    return slot.is_ref or not (isinstance(target, type | partial) or inspect.isroutine(target))


def _stays_function(slot: Slot, target: Any) -> bool:
    """Whether a loss, metric or collate function is named directly, and not through a factory."""
    if slot.kind not in FUNCTION_KINDS or isinstance(target, type):
        return False
    arguments = read_arguments(slot.args)
    if arguments.is_partial is not None:
        return arguments.is_partial
    lacking = set(Signature.of(target).required()[len(arguments.positional) :]) - arguments.keywords.keys()
    if slot.options is not None:
        lacking -= type(slot.options).model_fields.keys()
    return inspect.isbuiltin(target) or bool(lacking)


def _bind(slot: Slot, target: Any, reader: ArgumentReader, also_given: Iterable[str] = ()) -> BoundArguments:
    arguments = read_arguments(slot.args)
    given = [*(KINDS[slot.kind].supplied if slot.kind in KINDS else ()), *also_given]
    if slot.options is not None:  # They are typed already. Only the objects among them are left to build.
        given += type(slot.options).model_fields
        with_objects = {name: node for name, node in arguments.keywords.items() if _holds_object(node)}
        arguments = replace(arguments, keywords=with_objects)
    return reader.bind(
        target, slot.name, arguments, slot.origin, given=None if _stays_function(slot, target) else given
    )


def _holds_object(node: Node) -> bool:
    return any(names_object(each) for _, each in node.walk())


def _check_product(slot: Slot, product: Any) -> None:
    if slot.kind in FUNCTION_KINDS:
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
    if slot.kind == "dataset" and issubclass(found, LightningDataModule):
        message += " A DataModule goes under data.module."
    return slot.origin.error(f"{message} {IMPORTED_FIRST}" if is_from_old_package(found) else message)
