"""A project written for LightningCLI, with its dependency injection."""

from itertools import pairwise

import lightning as L
import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class Mlp(nn.Sequential):
    def __init__(self, widths: list[int], activation: type[nn.Module] = nn.ReLU) -> None:
        layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), activation())]
        super().__init__(*layers[:-1])


class Classifier(L.LightningModule):
    def __init__(self, backbone: nn.Module, optimizer: OptimizerCallable, scheduler: LRSchedulerCallable) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["backbone"])
        self.backbone, self.optimizer, self.scheduler = backbone, optimizer, scheduler
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.backbone(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.accuracy(self.backbone(batch[0]), batch[1])
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self) -> dict:
        optimizer = self.optimizer(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": self.scheduler(optimizer)}


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage: str) -> None:
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        self.train_set, self.val_set = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.hparams.batch_size)
