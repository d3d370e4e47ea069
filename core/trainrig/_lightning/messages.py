"""Lightning's warnings and errors that the engine knows by their text."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_CHATTY_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.accelerators.cuda",
    "lightning_utilities.core.rank_zero",
)
_ABOUT_OUR_CHOICES = (
    r"The number of training batches .* is smaller than the logging interval",
    r"You defined a `validation_step` but have no `val_dataloader`",
    r"(GPU|TPU|HPU) available but not used",
    r"It is recommended to use `self\.log\(.*sync_dist=True",
    r"Total length of .* across ranks is zero",
    r"Your `IterableDataset` has `__len__` defined",
    r"Checkpoint directory .* exists and is not empty",
    r"You called `self\.log\(.*logger=True\)` but have no logger configured",  # metrics.jsonl gets it.
    r"""Be aware that when using `ckpt_path`.*\["EarlyStopping\{[^}]*\}"\]""",  # Its key holds a mode found later.
    r"Be aware that when using `ckpt_path`.*\[('(\w*WeightAveraging|Ema|ModelPruning|Timer)'|, )+\]",  # We drop them.
    r"You're using the WeightAveraging callback, but loading a checkpoint outside the 'fit' stage",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)
FROZEN_MODULES = r"Found \d+ module\(s\) in eval mode"
NO_MODEL_CHECKPOINT = r"""Be aware that when using `ckpt_path`.*\[("(ModelCheckpoint|EarlyStopping)\{[^}]*\}"|, )+\]"""


@contextmanager
def quiet_about_our_choices() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as undo:
        for pattern in _ABOUT_OUR_CHOICES:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def is_about_val_check_interval(error: ValueError) -> bool:
    return str(error).startswith(" `val_check_interval`")
