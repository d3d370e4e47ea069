"""The LightningModule of the sweep's benchmark. It imports nothing of trainrig's or Hydra's."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset


class Digits(L.LightningModule):
    def __init__(self, lr: float = 0.01, hidden: int = 64):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def setup(self, stage):
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        self.data = TensorDataset(images.float() / 16, labels)

    def train_dataloader(self):
        return DataLoader(Subset(self.data, range(1500)), 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(self.data, range(1500, 1797)), 32)

    def training_step(self, batch):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)
