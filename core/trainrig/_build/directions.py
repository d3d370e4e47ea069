"""Asks the object behind a logged name whether higher is better."""

import importlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric, MetricCollection

from trainrig._base.signatures import is_routine
from trainrig._build.plain import PlainModule
from trainrig._lightning.results import higher_is_better


def known_direction(trainer: Trainer, name: str) -> bool | None:
    if (logged := _logged(trainer).get(name)) is not None:
        return logged
    module = trainer.lightning_module
    if isinstance(module, PlainModule):
        name = name.partition("/")[2]  # Without its data set's name.
        if name in ("loss", "perplexity") and name not in module.metrics_by_name:
            return False
    # The longest name wins. One that only begins so is an entry of the metric's result, such as a class.
    for own, metric in sorted(_named_metrics(module), key=lambda pair: -len(pair[0])):
        if name == own or name.startswith(f"{own}/"):
            return _direction_of(metric)
    return None


def name_in_code(trainer: Trainer, name: str) -> str:
    """What the class or function behind one of the config's metrics is called. Empty for any other name."""
    module = trainer.lightning_module
    metric = module.metrics_by_name.get(name.partition("/")[2]) if isinstance(module, PlainModule) else None
    return "" if metric is None else str(_definition(metric).__name__)


def may_show_later(trainer: Trainer, name: str) -> bool:
    """Whether a LightningModule may yet log, under this name, a Metric that knows its direction."""
    module = trainer.lightning_module
    if isinstance(module, PlainModule) or name in _logged(trainer):
        return False
    return any(isinstance(each, Metric) and higher_is_better(each) is not None for each in module.modules())


def _logged(trainer: Trainer) -> Mapping[str, bool | None]:
    return getattr(trainer, "known_directions", {})


def _named_metrics(module: LightningModule) -> Iterator[tuple[str, object]]:
    """For a LightningModule that logs computed values, these are the names that it is bound to use."""
    is_plain = isinstance(module, PlainModule)
    for name, thing in module.metrics_by_name.items() if isinstance(module, PlainModule) else module.named_children():
        if isinstance(thing, MetricCollection):
            yield from ((f"{name}/{key}" if is_plain else str(key), metric) for key, metric in thing.items())
        elif is_plain or isinstance(thing, Metric):
            yield name, thing


def _direction_of(metric: object) -> bool | None:
    definition = _definition(metric)
    place = str(getattr(definition, "__module__", ""))
    if place.startswith("torchmetrics.functional."):
        return higher_is_better(_class_of(definition.__name__, domain=place.split(".")[2]))
    return False if place == torch.nn.modules.loss.__name__ else higher_is_better(metric)


def _definition(metric: Any) -> Any:
    while isinstance(metric, partial):
        metric = metric.func
    return metric if is_routine(metric) else type(metric)


def _class_of(function: str, domain: str) -> object:
    """torchmetrics names a class as its function. One that takes a `task` leaves the direction to each task's."""
    try:
        classes = {name.lower(): each for name, each in vars(importlib.import_module(f"torchmetrics.{domain}")).items()}
    except ModuleNotFoundError:  # Its pairwise functions have no classes.
        return None
    name = function.replace("_", "")
    return classes.get(f"binary{name}") or classes.get(f"multiclass{name}") or classes.get(name)
