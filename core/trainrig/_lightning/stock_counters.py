"""Reads how far the stock Trainer had come from its checkpoint, which a hook may have written in the middle of a step.

Lightning mends such counters as it restarts. Our fits start on a boundary, so the counters are moved to one instead.
"""

from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

_PHASES = ("ready", "started", "processed", "completed")


class StockPlace(NamedTuple):
    steps: int
    """Accumulation windows, however many optimizers stepped in each."""
    epoch: int
    position: int | None
    """Batches of the epoch that are done. None between epochs."""
    skips_epoch_end: bool
    """Whether the checkpoint is from after an epoch's last batch, but from before the hooks that end that epoch."""


def is_lightnings(checkpoint: object) -> bool:
    return isinstance(checkpoint, dict) and {"pytorch-lightning_version", "state_dict"} <= checkpoint.keys()


def move_to_boundary(checkpoint: dict[str, Any], path: Path, accumulate: int) -> StockPlace:
    """Rewrites the checkpoint's counters. A window whose step was not taken begins again, as its gradients are gone."""
    loop = _pl_migrate_checkpoint(checkpoint, str(path))["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    epoch, done = epochs["current"]["completed"], batches["current"]["processed"]
    is_open = epochs["current"]["started"] > epochs["current"]["processed"]
    is_through = is_open and batches["is_last_batch"] and batches["current"]["ready"] == done
    position = done // accumulate * accumulate if is_open and not is_through else 0
    epoch = epoch + is_through if is_open else max(epoch, epochs["current"]["processed"])

    automatic = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]["completed"]
    in_all = batches["total"]["processed"] - (done - position if is_open and not is_through else 0)
    steps = automatic or batches["total"]["processed"]  # Under manual optimization, each batch is a window.

    begun = epoch + bool(position)
    counts = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    epochs.update(current=counts, total=dict(counts))
    batches.update(current=dict.fromkeys(_PHASES, position), total=dict.fromkeys(_PHASES, in_all), is_last_batch=False)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = steps
    checkpoint["epoch"] = epoch
    return StockPlace(steps, epoch, position or None, is_through)


def loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each training loader that has a `state_dict`."""
    return list(checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", ()))
