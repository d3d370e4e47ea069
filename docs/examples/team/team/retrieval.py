import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat


def are_retrieved(embeddings: Tensor, labels: Tensor, k: int) -> Tensor:
    """For each sample, whether one of the k others that lie nearest has its label."""
    unit = torch.nn.functional.normalize(embeddings.double())
    nearest = (unit @ unit.T).fill_diagonal_(-math.inf).topk(min(k, len(labels) - 1)).indices
    return (labels[nearest] == labels[:, None]).any(1)


class Recall(Metric):
    """As a Metric with list states, it sees every rank's samples, each exactly once."""

    embeddings: list[Tensor]
    labels: list[Tensor]

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k
        self.add_state("embeddings", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, embeddings: Tensor, labels: Tensor) -> None:
        self.embeddings.append(embeddings)
        self.labels.append(labels)

    def compute(self) -> Tensor:
        return are_retrieved(dim_zero_cat(self.embeddings), dim_zero_cat(self.labels), self.k).float().mean()


class Retrieval(Callback):
    """Each sample of the first validation set queries all the others."""

    def __init__(self, k: int) -> None:
        self.recall, self.best = Recall(k), 0.0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.recall.to(pl_module.device)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == 0:
            inputs, labels = batch
            self.recall.update(pl_module(inputs), labels)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recall = float(self.recall.compute())
        self.recall.reset()
        if not trainer.sanity_checking:
            self.best = max(self.best, recall)
            pl_module.log_dict({"val/recall": recall, "val/best_recall": self.best}, sync_dist=True)

    def state_dict(self) -> dict[str, float]:
        return {"best": self.best}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self.best = state_dict["best"]
