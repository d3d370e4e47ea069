"""Whether an epoch costs the same all through a long run: `python long_run.py [EPOCHS [LOGGER...]]`."""

import statistics
import sys
import tempfile
import time
from contextlib import chdir
from itertools import pairwise

import lightning.pytorch as pl
import psutil
import torch
from lightning.pytorch.callbacks import LearningRateMonitor

from trainrig import Engine

STEPS_IN_EPOCH = 4


class Net(pl.LightningModule):
    def __init__(self, by_epoch):
        super().__init__()
        self.layer, self.by_epoch = torch.nn.Linear(4, 1), by_epoch

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        self.log("weight", self.layer.weight.norm())
        if self.by_epoch:
            self.log("step", float(self.current_epoch))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(STEPS_IN_EPOCH, 4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def measure(epochs, loggers=("csv",), by_epoch=False):
    """The seconds and the bytes written, of each epoch but the last. Each is saved, as a long one would be."""
    process, readings = psutil.Process(), []

    class Meter(pl.Callback):
        def on_train_epoch_start(self, *_):
            readings.append((time.perf_counter(), process.io_counters().write_chars))

    config = {
        "name": "long",
        "seed": 0,
        "accelerator": "cpu",
        "model": {"name": Net, "args": {"by_epoch": by_epoch}},
        "max_epochs": epochs,
        "loggers": list(loggers),
        "callbacks": [LearningRateMonitor, Meter],
        "checkpoint": {"every_steps": STEPS_IN_EPOCH},
        "trainer": {"log_every_n_steps": 1, "enable_progress_bar": False},
    }
    Engine.from_config(config).train()
    return [[after - before for before, after in pairwise(column)] for column in zip(*readings, strict=True)]


def tenths(costs):
    """The mean of the first tenth, less the two epochs that warm up, and of the last."""
    count = len(costs) // 10
    return statistics.mean(costs[2 : 2 + count]), statistics.mean(costs[-count:])


def long_run(epochs=5000, loggers=("csv",)):
    lines = []
    for name, by_epoch in (("By step", False), ('With `self.log("step", epoch)`', True)):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            seconds, written = map(tenths, measure(epochs, loggers, by_epoch))
        cells = [f"{seconds[0] * 1000:.1f}", f"{seconds[1] / seconds[0]:.2f}"]
        cells += [f"{written[0]:,.0f}", f"{written[1] / written[0]:.2f}"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    print(f"\n### An epoch, among {epochs:,} with {', '.join(loggers)} and a LearningRateMonitor\n")
    print("| | ms, first tenth | last tenth to first | bytes, first tenth | last tenth to first |\n" + "|---" * 5 + "|")
    print("\n".join(lines), flush=True)


if __name__ == "__main__":
    long_run(*map(int, sys.argv[1:2]), loggers=sys.argv[2:] or ["csv"])
