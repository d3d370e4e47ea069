"""A script that trains with its own DDP, and what tests compare of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

TRAIN = """
import json, os, random, sys
import lightning as L, torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

def event(name, rank):
    for each in os.environ.get("EVENTS", "").split():
        at, who, number = each.split(":")
        if at == name and who in (str(rank), "all"):
            os.kill(os.getpid(), int(number))

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 1)  # Its gradients do not come in the order of its parameters.
        self.body = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 16))
    def loss(self, batch):
        return (self.head(self.body(batch)) - batch[:, :1]).square().mean()
    def training_step(self, batch):
        event(str(self.global_step), self.global_rank)
        with open(f"steps{self.global_rank}", "a") as file:
            file.write(".")
        self.log("loss", loss := self.loss(batch + random.random()), on_epoch=True, sync_dist=True)
        return loss
    def validation_step(self, batch):
        self.log("score", self.loss(batch), sync_dist=True)
    def on_train_end(self):
        state = {name: each.tolist() for name, each in self.state_dict().items()}
        with open(f"result{self.global_rank}", "w") as file:
            json.dump([state, random.random(), float(self.trainer.callback_metrics["score"])], file)
        self.trainer.strategy.barrier()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

def train(strategy="ddp", devices=3, model=None, **options):
    data = torch.randn(42, 5, generator=torch.Generator().manual_seed(0))
    trainer = L.Trainer(
        accelerator="cpu", strategy=strategy, devices=devices, enable_progress_bar=False, enable_model_summary=False,
        logger=L.pytorch.loggers.CSVLogger("."), log_every_n_steps=1,
        **{"max_epochs": 3, "callbacks": [ModelCheckpoint(monitor="score", save_top_k=2)], **options},
    )
    attach(trainer).fit(model := model or Net(), DataLoader(data[:36], 3, shuffle=True), DataLoader(data[36:], 3))
    return model

def attach(trainer):
    if "ATTACH" in os.environ:
        import trainrig
        trainrig.attach(trainer, resume=True, checkpoint={"every_steps": 1, "background": False})
    return trainer

if __name__ == "__main__":
    if "UNSEEDED" not in os.environ:
        L.seed_everything(1)
"""
RUN = ["-m", "trainrig", "run"]
EVERY_STEP = "checkpoint={every_steps: 1, background: false}"


def script(folder, *lines):
    Path(folder).mkdir()
    Path(folder, "train.py").write_text(TRAIN + "".join(f"    {line}\n" for line in lines))


def python(folder, *words, status=0, **variables):
    """It returns once every rank has ended, since they all hold its pipes."""
    for each in Path(folder).glob("steps*"):
        each.unlink()
    command, environment = [sys.executable, *words], os.environ | variables
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=environment, timeout=300, check=False
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done.stderr


def outcome(folder):
    """Each rank's weights and buffers, the logs, and the names of the checkpoints."""
    logs = Path(folder, "lightning_logs")
    files = {str(each.relative_to(logs)): each.suffix == ".csv" and each.read_text() for each in logs.rglob("*.*")}
    return [json.loads(each.read_text()) for each in sorted(Path(folder).glob("result*"))], files


def steps(folder, rank=0):
    return len(Path(folder, f"steps{rank}").read_text())


def record(folder):
    (file,) = Path(folder).glob("runs/*/*/run.json")
    return json.loads(file.read_text())
