"""The elastic strategy beside accumulating DDP, on two CPU ranks with the same batches."""

import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from harness import alternate, table
from lightning.pytorch import Callback
from torch import nn

from trainrig import Engine

BATCH, BATCHES, STEPS = 32, 8, 24


def perceptron():
    layers = [each for _ in range(4) for each in (nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.1))]
    return nn.Sequential(nn.Linear(256, 512), *layers, nn.Linear(512, 10))


def convolutions():
    blocks = [(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (1, 32, 32)]
    layers = [each for block in blocks for each in block]
    return nn.Sequential(
        nn.Unflatten(1, (1, 16, 16)), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    )


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Unflatten(1, (16, 16)), nn.Linear(16, 128), *layers, nn.Flatten(), nn.Linear(2048, 10))


def samples():
    size = BATCH * BATCHES * STEPS
    return torch.utils.data.TensorDataset(torch.randn(size, 256), torch.randint(10, (size,)))


class Marks(Callback):
    def on_train_start(self, *_):
        torch.set_num_threads(1)
        self.marks = []

    def on_before_optimizer_step(self, *_):
        self.marks.append(time.perf_counter())

    def on_train_end(self, trainer, _):
        if trainer.is_global_zero:
            Path("step").write_text(str(statistics.median(b - a for a, b in pairwise(self.marks[3:]))))


def measure(model, strategy):
    config = {
        "model": f"{__file__}:{model.__name__}",
        "loss": "torch.nn:CrossEntropyLoss",
        "data": {"train": f"{__file__}:samples", "batch_size": BATCH},
        "global_batch_size": BATCH * BATCHES,
        "callbacks": [f"{__file__}:Marks"],
        "loggers": [],
    }
    Engine.from_config(config, f"strategy={strategy}", "accelerator=cpu", "devices=2", "seed=0", "max_epochs=1").train()
    return float(Path("step").read_text())


def elastic():
    for model in (perceptron, convolutions, transformer):
        seconds = alternate({name: partial(measure, model, name) for name in ("ddp", "elastic")}, 3, False)
        table(f"A step of {BATCHES} batches on two ranks: {model.__name__}", seconds, "ms", 1000, ["ddp"])
