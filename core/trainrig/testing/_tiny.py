"""A run that takes a moment: 12 steps in 3 epochs, on data with labels and categories."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import nn
from torch.utils.data import TensorDataset

from trainrig._base.errors import RunFailed
from trainrig._cli.engine import Engine
from trainrig._cli.run import Run
from trainrig._config.sources import Source
from trainrig._ranks.agreement import is_local_sgd

_HERE = "trainrig.testing._tiny"
LABELS = 8


class Points(TensorDataset):
    """64 points: 8 of each label, and 4 labels in each of 2 categories."""

    def __init__(self) -> None:
        labels = torch.arange(64) % LABELS
        noise = torch.randn(64, LABELS, generator=torch.Generator().manual_seed(0))
        super().__init__(torch.eye(LABELS)[labels] + noise / 4, labels)

    def get_label2category(self) -> dict[int, str]:
        return {label: "odd" if label % 2 else "even" for label in range(LABELS)}


def net() -> nn.Module:
    return nn.Sequential(nn.Linear(LABELS, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, LABELS))


class Crash(Callback):
    """Raises once, if the file `fuse` exists, in the second batch of the second epoch, or in its only one."""

    def __init__(self, fuse: str) -> None:
        self._fuse = Path(fuse)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        is_due = trainer.current_epoch == 1 and (trainer.is_last_batch or trainer.global_step % 2 == 0)
        if is_due and trainer.is_global_zero and self._fuse.exists():
            self._fuse.unlink()
            raise RuntimeError("the planned crash")


class EqualRanks(Callback):
    """The engine itself compares the ranks' weights only under a strategy that it knows to keep them equal."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if getattr(trainer.strategy, "keeps_parameters_equal", True) and not is_local_sgd(trainer):
            for name, parameter in pl_module.named_parameters():
                own = parameter.detach()
                if type(own) is torch.Tensor and not own.equal(trainer.strategy.broadcast(own.clone())):
                    raise RunFailed(f"the ranks' {name} differ. If they should, set keeps_parameters_equal = False.")


class OtherData(Callback):
    """Changes the last rank's training batches."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.global_rank == trainer.world_size - 1:
            apply_to_collection(batch, torch.Tensor, lambda each: each.neg_() if each.is_floating_point() else each)


def tiny_config(work_dir: Path) -> dict[str, Any]:
    return {
        "name": "tiny",
        "work_dir": str(work_dir),
        "seed": 0,
        "model": f"{_HERE}:net",
        "loss": "torch.nn:CrossEntropyLoss",
        "data": {
            "train": f"{_HERE}:Points",
            "val": f"{_HERE}:Points",
            "test": f"{_HERE}:Points",
            "batch_size": 16,
        },
        "optimizer": {"name": "adamw", "args": {"lr": 0.05}},
        "max_epochs": 3,
        "checkpoint": {"monitor": "val/loss", "background": False},  # So that each epoch's is written, however fast.
        "loggers": [],
        "trainer": {"log_every_n_steps": 1, "enable_progress_bar": False},
    }


@pytest.fixture
def tiny_run(tmp_path: Path) -> Callable[..., Run]:
    """A fixture: a function that trains 12 steps with your overrides, as in `tiny_run({"callbacks": ["mine"]})`."""

    def train(*overrides: Source) -> Run:
        return Engine.from_config(tiny_config(tmp_path / "runs"), *overrides).train()

    return train
