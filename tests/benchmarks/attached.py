"""An unedited script with default saving, beside the same script under the stock Trainer.

python tests/benchmarks/attached.py [ROUNDS]
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning as L
import peers
import torch
from harness import alternate, table, timed
from torch.utils.data import DataLoader

import trainrig

EPOCHS, STEPS = 40, 40 * 29
STOCK = "stock Lightning"
ONE_STEP = """
import lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
L.Trainer(max_steps=1, accelerator="cpu").fit(BoringModel())
"""


def fit(data, workers):
    loader = DataLoader(data, peers.BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    L.Trainer(max_epochs=EPOCHS, accelerator="cpu").fit(peers.Module(data), loader)


def attached(work):
    with trainrig.enable():
        work()


def start(*command):
    Path("train.py").write_text(ONE_STEP)
    subprocess.run([*command, "train.py"], check=True)


def scripts(rounds=7):
    for workers in (0, 2):
        work = partial(fit, peers.NoisyRows(peers.digits()), workers)
        seconds = alternate({STOCK: timed(work), "attached": timed(partial(attached, work))}, rounds)
        table(f"A script, {workers} workers", seconds, "µs a step", 1e6 / STEPS, [STOCK])
    commands = {"python": [sys.executable], "engine run": [Path(sys.executable).with_name("engine"), "run"]}
    if not commands["engine run"][0].exists():
        commands["engine run"] = [sys.executable, "-m", "trainrig", "run"]
    seconds = alternate({name: timed(partial(start, *each)) for name, each in commands.items()}, rounds)
    table("A script of one step, from its start to its end", seconds, "s", 1, ["python"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    scripts(*map(int, sys.argv[1:]))
