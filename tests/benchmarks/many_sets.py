"""Many validation sets with loader workers, under a low limit of descriptors.

python tests/benchmarks/many_sets.py [SETS [ROUNDS]]
"""

import resource
import sys
from contextlib import contextmanager
from functools import partial

import lightning.pytorch as pl
import psutil
import torch
from harness import alternate, table, timed
from torch.utils.data import DataLoader, Dataset

from trainrig import Engine

LIMIT, EPOCHS, WORKERS, BATCH_SIZE = 256, 2, 2, 8
STOCK = "stock Lightning"


class Rows(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((4,), index / 32), index % 2


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Peaks(pl.Callback):
    """Counts at the first batch of each set, when its workers have just started."""

    def __init__(self):
        self.descriptors = self.processes = 0

    def on_validation_batch_end(self, trainer, module, output, batch, batch_idx, dataloader_idx=0):
        if batch_idx == 0:
            process = psutil.Process()
            workers = [each for each in process.children() if each.name() != "cat"]  # That one is the harness's.
            self.descriptors = max(self.descriptors, process.num_fds())
            self.processes = max(self.processes, len(workers))


def stock(sets, peaks):
    loaders = [DataLoader(Rows(), BATCH_SIZE, num_workers=WORKERS) for _ in range(sets + 1)]
    trainer = pl.Trainer(accelerator="cpu", max_epochs=EPOCHS, logger=False, callbacks=[peaks], num_sanity_val_steps=2)
    trainer.fit(Model(), loaders[0], loaders[1:])


def ours(sets, peaks):
    data = {f"val_{number}": Rows for number in range(sets)}
    data |= {"train": Rows, "batch_size": BATCH_SIZE, "num_workers": WORKERS}
    config = {"name": "sets", "model": Model, "data": data, "max_epochs": EPOCHS, "accelerator": "cpu", "loggers": []}
    run = Engine.from_config(config, {"callbacks": [peaks], "trainer": {"num_sanity_val_steps": 2}}).train()
    assert sum(name.startswith("val_") for name in run.metrics) == sets


@contextmanager
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def many_sets(sets=100, rounds=3):
    peaks = {STOCK: Peaks(), "trainrig": Peaks()}
    work = {STOCK: partial(stock, sets, peaks[STOCK]), "trainrig": partial(ours, sets, peaks["trainrig"])}
    with few_descriptors():
        seconds = alternate({name: timed(each) for name, each in work.items()}, rounds)
    table(
        f"{sets} validation sets with {WORKERS} workers, under a limit of {LIMIT} descriptors", seconds, "s", 1, [STOCK]
    )
    print("\n| | most descriptors | most worker processes |\n|---|---|---|")
    for name, each in peaks.items():
        print(f"| {name} | {each.descriptors} | {each.processes} |")


if __name__ == "__main__":
    many_sets(*map(int, sys.argv[1:]))
