"""From a killed rank to the next step, with `max_restarts`, beside the same command's way to its first step."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from harness import alternate, table
from lightning.pytorch import Callback


class Killed(Callback):
    """The run is not killed in its first seconds, as a real one would not be."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank != 1:
            return
        if trainer.global_step in (1, 10):
            note("step")
        if trainer.global_step == 10 and len(noted()) == 3:
            time.sleep(2 * (noted()[1] - noted()[0]))
            note("kill")
            os.kill(os.getpid(), signal.SIGKILL)


def note(what):
    with Path("times").open("a") as file:
        print(time.time(), what, file=file)


def noted():
    return [float(line.split()[0]) for line in Path("times").read_text().splitlines()]


def samples():
    return torch.utils.data.TensorDataset(torch.randn(640, 64), torch.randint(10, (640,)))


def measure():
    config = {"model": {"name": "torch.nn:Linear", "args": {"in_features": 64, "out_features": 10}}}
    config |= {"loss": "torch.nn:CrossEntropyLoss", "data": {"train": f"{__file__}:samples", "batch_size": 16}}
    config |= {"strategy": {"name": "ddp", "args": {"max_restarts": 1}}, "accelerator": "cpu", "devices": 2}
    config |= {"checkpoint": {"every_steps": 1}, "callbacks": [f"{__file__}:Killed"], "max_epochs": 1}
    Path("config.json").write_text(json.dumps(config))
    note("start")
    subprocess.run([sys.executable, "-m", "trainrig", "train", "config.json"], check=True)
    start, first_step, _, kill, next_step = noted()
    return first_step - start, next_step - kill


def restarts():
    starts, restarts = zip(*alternate({"run": measure}, 3, False)["run"], strict=True)
    table("To the next step on two ranks", {"the start": starts, "a restart": restarts}, "s", 1, ["the start"])
