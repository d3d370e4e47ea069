"""The weights that a top score was measured on, kept while the hooks that end an epoch may still change them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LearningRateMonitor, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._ranks.shards import local
from trainrig._state.stripped import STRIPPED

_ONLY_LOOK = (Checkpoint, EarlyStopping, LearningRateMonitor, ProgressBar)


def may_change_at_epoch_end(holders: Iterable[LightningModule | Callback]) -> bool:
    return any(is_overridden("on_train_epoch_end", each) and not isinstance(each, _ONLY_LOOK) for each in holders)


class ScoredWeights:
    """ModelPruning is the usual case: it prunes after the validation, and before the epoch's checkpoint."""

    def __init__(self, checkpoint: Mapping[str, Any], frozen: Collection[str]) -> None:
        """The `frozen` weights are not copied, since they may be most of a large model."""
        self.entries = {
            key: {name: each if name in frozen else _copy(each) for name, each in checkpoint.get(key, {}).items()}
            for key in ("state_dict", STRIPPED)
        }

    def differ_from(self, checkpoint: Mapping[str, Any]) -> bool:
        before, now = self.entries["state_dict"], checkpoint["state_dict"]
        return before.keys() != now.keys() or not all(_is_same(before[name], now[name]) for name in now)


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return value
    return value.detach().to("cpu", copy=True) if local(value) is value else value.detach().clone()


def _is_same(before: Any, now: Any) -> bool:
    """A counter does not count as a weight."""
    if before is now or not isinstance(now, torch.Tensor) or not now.is_floating_point() or now.layout != torch.strided:
        return True
    return before.shape == now.shape and local(before).equal(local(now).to(local(before).device))
