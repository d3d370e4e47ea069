"""One training job, written as each framework's quick start would write it."""

import math
import random

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from trainrig import Engine

BATCH = 64


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def digits(copies=1):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return TensorDataset((images.float() / 16).repeat(copies, 1), labels.repeat(copies))


class WholeBatches:
    """The loader of someone who tunes by hand."""

    def __init__(self, dataset):
        self.tensors = dataset.tensors

    def __len__(self):
        return math.ceil(len(self.tensors[0]) / BATCH)

    def __iter__(self):
        for rows in torch.randperm(len(self.tensors[0])).split(BATCH):
            yield [tensor[rows] for tensor in self.tensors]


def loader(data, tuned, workers=0):
    if tuned:
        return WholeBatches(data)
    return DataLoader(data, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def adamw(model, tuned):
    return torch.optim.AdamW(model.parameters(), fused=tuned or None)


def plain_loop(data, epochs, tuned=False, workers=0):
    model = mlp()
    optimizer, batches = adamw(model, tuned), loader(data, tuned, workers)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()


def ignite(data, epochs, tuned=False):
    from ignite.engine import create_supervised_trainer

    model = mlp()
    create_supervised_trainer(model, adamw(model, tuned), cross_entropy).run(loader(data, tuned), epochs)


def accelerate(data, epochs, tuned=False):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), mlp()
    model, optimizer, batches = accelerator.prepare(model, adamw(model, tuned), loader(data, tuned))
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(x), y))
            optimizer.step()


class Module(L.LightningModule):
    def __init__(self, data, tuned=False):
        super().__init__()
        self.model, self.data, self.tuned = mlp(), data, tuned

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.model(batch[0]), batch[1])
        if not self.tuned or self.global_step % 50 == 49:
            self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return adamw(self, self.tuned)

    def train_dataloader(self):
        return loader(self.data, self.tuned)


def lightning(data, epochs, tuned=False, **arguments):
    L.Trainer(max_epochs=epochs, accelerator="cpu", enable_progress_bar=not tuned, **arguments).fit(Module(data, tuned))


def trainrig(data, epochs, *overrides):
    config = {"model": mlp, "loss": "torch.nn:CrossEntropyLoss", "data": {"train": data, "batch_size": BATCH}}
    return Engine.from_config(
        config | {"optimizer": "adamw", "max_epochs": epochs, "accelerator": "cpu"}, *overrides
    ).train()


def trainrig_module(module, epochs, *overrides):
    Engine.from_config({"model": module, "max_epochs": epochs, "accelerator": "cpu"}, *overrides).train()


class Silent(Module):
    def training_step(self, batch, batch_idx):
        return cross_entropy(self.model(batch[0]), batch[1])


class Rows(torch.utils.data.Dataset):
    """Not a TensorDataset, so that nothing can index whole batches."""

    def __init__(self, data):
        self.x, self.y = data.tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class NoisyRows(Rows):
    def __getitem__(self, index):
        image = self.x[index].flip(0) if random.random() < 0.5 else self.x[index]
        return image + 0.1 * torch.randn(64), self.y[index]
