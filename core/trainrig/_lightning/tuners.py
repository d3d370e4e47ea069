"""Lightning's LearningRateFinder and BatchSizeFinder, which must not search again when a stage is resumed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.tuner.lr_finder import _determine_lr_attr_name
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_setattr

from trainrig._lightning.patches import patched


def tuned_values(trainer: Trainer) -> dict[str, Any]:
    """The attributes that the tuners set, on the module or the DataModule."""
    module, names = trainer.lightning_module, []
    for callback in vars(trainer)["callbacks"]:
        if isinstance(callback, BatchSizeFinder):
            names.append(callback._batch_arg_name)
        elif isinstance(callback, LearningRateFinder) and callback._update_attr:
            names.append(_determine_lr_attr_name(module, callback._attr_name))
    return {name: lightning_getattr(module, name) for name in names}


@contextmanager
def already_tuned(trainer: Trainer, values: Mapping[str, Any]) -> Iterator[None]:
    for name, value in values.items():
        lightning_setattr(trainer.lightning_module, name, value)
    with ExitStack() as undo:
        for callback in vars(trainer)["callbacks"]:
            if isinstance(callback, BatchSizeFinder | LearningRateFinder):
                search = "scale_batch_size" if isinstance(callback, BatchSizeFinder) else "lr_find"
                undo.enter_context(patched(callback, search, lambda trainer, module: None))
        yield


def finder_of_tuner(trainer: Trainer) -> Callback | None:
    """A `Tuner` searches by a fit that has such a callback, and ends with the search."""
    finders = (each for each in vars(trainer)["callbacks"] if isinstance(each, BatchSizeFinder | LearningRateFinder))
    return next((each for each in finders if each._early_exit), None)


def findings(trainer: Trainer, finder: Any) -> dict[str, Any]:
    if isinstance(finder, BatchSizeFinder):
        return {"attributes": tuned_values(trainer), "batch_size": finder.optimal_batch_size}
    curve = {name: list(map(float, values)) for name, values in finder.optimal_lr.results.items()}
    return {"attributes": {name: float(value) for name, value in tuned_values(trainer).items()}, "curve": curve}


def adopt(trainer: Trainer, finder: Any, found: Mapping[str, Any]) -> None:
    """In place of what this search has found. Another machine's memory, or another seed, gives another answer."""
    for name, value in found["attributes"].items():
        if lightning_getattr(trainer.lightning_module, name) != value:
            lightning_setattr(trainer.lightning_module, name, value)
    if isinstance(finder, BatchSizeFinder):
        finder.optimal_batch_size = found["batch_size"]
    else:
        finder.optimal_lr.results.update(found["curve"])
