"""Takes out the two intended differences from the stock Trainer: the order of the data, and what is drawn when.

It imports no Lightning, because the stock side takes whichever package the library uses.
"""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

SEED = 3


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


class Reseeding:
    """The hooks of a callback that gives each training batch the same random numbers under any Trainer."""

    def on_train_epoch_start(self, trainer, module):
        seed(trainer.current_epoch)  # A DataModule may augment the first batch before on_train_batch_start.

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        seed(1000 * trainer.current_epoch + batch_idx + 100)


class SeededItems(Dataset):
    """Augments each item in the same way whenever it is loaded."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        seed(index)
        return self.dataset[index]


def in_order(loader):
    """The stock side of `data.shuffle: false`. With a generator of its own, a loader leaves torch's alone."""
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last,
        generator=torch.Generator(),
    )


def unshuffle(data_module):
    shuffled = data_module.train_dataloader
    data_module.train_dataloader = lambda: in_order(shuffled())
    return data_module


def drawn_once(loader):
    """A loader that repeats one epoch of a random batch sampler."""
    seed(0)
    batches = list(loader.batch_sampler)
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn, generator=torch.Generator())


@dataclass
class Stock:
    """What a project gives the stock Trainer. `data` is a DataModule, or else `loaders` has one for each split."""

    module: object
    trainer: dict
    data: object = None
    loaders: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
