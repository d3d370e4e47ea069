"""The configs that the tests start from, and ways to read what a run left."""

import json
import sys
import time
from pathlib import Path

from trainrig import Engine

REPO = Path(__file__).parents[1]
ZOO = f"{REPO / 'tests' / 'zoo.py'}"
ENGINE = [sys.executable, "-m", "trainrig"]


def zoo(name, /, **args):
    return {"name": f"{ZOO}:{name}", "args": args}


_COMMON = {"name": "t", "seed": 3, "accelerator": "cpu", "max_epochs": 2, "loggers": []}
_COMMON["trainer"] = {"log_every_n_steps": 1}
PLAIN = _COMMON | {
    "model": zoo("Net"),
    "loss": "torch.nn:CrossEntropyLoss",
    "metrics": {"accuracy": {"name": "torchmetrics:Accuracy", "args": {"task": "multiclass", "num_classes": 3}}},
    "data": {
        "train": zoo("points"),
        "val": zoo("points", n=13, seed=1),
        "test": zoo("points", n=11, seed=2),
        "batch_size": 8,
    },
    "optimizer": {"name": "sgd", "args": {"lr": 0.1}},
}
LIT = _COMMON | {"model": zoo("Lit"), "data": {"module": zoo("Data")}}


def train(*sources, resume=False):
    return Engine.from_config(*sources).train(resume)


def checkpoint(run, name="last"):
    import torch

    return torch.load(getattr(run, "folder", run) / "checkpoints" / f"{name}.ckpt", weights_only=True)


def weights(run, name="last"):
    return checkpoint(run, name)["state_dict"]


def assert_identical(one, other):
    import torch

    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def record(run):
    return json.loads((getattr(run, "folder", run) / "run.json").read_text())


def series(run, name):
    return [row[name] for row in run.history if name in row]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
