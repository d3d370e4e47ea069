"""wide.py's model and data, and the same under the stock Trainer. As a script, it takes `fit`'s arguments as JSON."""

import json
import sys

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

FEATURES, CLASSES = 24, 7


class Tower(nn.Module):
    def __init__(self, blocks, width, notes=None):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, width), nn.Linear(width, CLASSES)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(blocks)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Records(Dataset):
    """Has a Python object for each row, as a data set of files does."""

    def __init__(self, rows):
        self.images = list(torch.randn(100, FEATURES, generator=torch.Generator().manual_seed(0)))
        self.records = [(f"{index}.png", index % CLASSES) for index in range(rows)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.images[index % 100], self.records[index][1]


class Stock(L.LightningModule):
    def __init__(self, blocks, width):
        super().__init__()
        self.save_hyperparameters()
        self.model = Tower(blocks, width)

    def training_step(self, batch):
        self.log("train/loss", loss := cross_entropy(self.model(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("val/loss", cross_entropy(self.model(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch):
        return self.model(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(blocks, width, rows, batch, steps, stages=1, ckpt_path=None, prepare=None, **arguments):
    """`prepare` gets each Trainer before its fit."""
    module = Stock(blocks, width)
    loaders = DataLoader(Records(rows), batch, shuffle=True), DataLoader(Records(batch), batch)
    for _ in range(stages):
        trainer = L.Trainer(max_steps=steps, accelerator="cpu", **arguments)
        if prepare:
            prepare(trainer)
        trainer.fit(module, *loaders, ckpt_path=ckpt_path)
    return trainer


if __name__ == "__main__":
    fit(**json.loads(sys.argv[1]))
