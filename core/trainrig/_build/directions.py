"""Asks the object behind a logged name whether higher is better."""

from collections.abc import Iterator

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric, MetricCollection

from trainrig._build.plain import PlainModule
from trainrig._lightning.results import higher_is_better


def known_direction(trainer: Trainer, name: str) -> bool | None:
    logged: dict[str, bool] = getattr(trainer, "known_directions", {})
    if name in logged:
        return logged[name]
    module = trainer.lightning_module
    if isinstance(module, PlainModule):
        name = name.partition("/")[2]  # Without its data set's name.
        if name in ("loss", "perplexity") and name not in module.metrics_by_name:
            return False
    # The longest name wins. One that only begins so is an entry of the metric's result, such as a class.
    for own, metric in sorted(_named_metrics(module), key=lambda pair: -len(pair[0])):
        if name == own or name.startswith(f"{own}/"):
            return higher_is_better(metric)
    return None


def _named_metrics(module: LightningModule) -> Iterator[tuple[str, object]]:
    """For a LightningModule that logs computed values, these are the names that it is bound to use."""
    is_plain = isinstance(module, PlainModule)
    for name, thing in module.metrics_by_name.items() if isinstance(module, PlainModule) else module.named_children():
        if isinstance(thing, MetricCollection):
            yield from ((f"{name}/{key}" if is_plain else str(key), metric) for key, metric in thing.items())
        elif isinstance(thing, Metric):
            yield name, thing
