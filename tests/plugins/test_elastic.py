"""The same bits on any number of processes, and across changes of that number."""

import os
import signal
import socket
from contextlib import nullcontext
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import zoo as models
from ranks import on_ranks
from support import LIT, PLAIN, assert_identical, checkpoint, series, train, weights, zoo
from trainrig import ConfigError, Interrupted, Run


class Stop(pl.Callback):
    """Sends SIGTERM at the step of a stage that STOP_AT names."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.global_step == int(os.environ.get("STOP_AT", -1)):
            os.kill(os.getpid(), signal.SIGTERM)


class Branching(models.Lit):
    """Goes by `batch_idx`, leaves a layer unused in most batches, and keeps a teacher that each batch moves."""

    def __init__(self):
        super().__init__(noisy=True, schedule="plateau")
        self.extra, self.never, self.teacher = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(8, 3).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) + self.teacher.weight.dist(self.net.head.weight) / 10
        self.log("synced", loss, sync_dist=True)
        self.last_loss = loss.detach()
        return loss + self.extra(self(batch[0])).square().mean() if batch_idx == 1 else loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.net.head.weight, 0.1)
        self.log("largest", batch[0].max(), sync_dist=True)  # It fails on a batch with no rows.


def partly_labelled():
    x, y = models.points(46).tensors
    return TensorDataset(x, y.where(torch.arange(46) % 7 > 2, -100))


ELASTIC = {"strategy": "elastic", "global_batch_size": 20, "data": {"batch_size": 4}, "callbacks": [Stop]}
NOISY = {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented", n=46)}, "optimizer": "adamw"}
CLIPPED = {"trainer": {"gradient_clip_val": 0.5}}
SCALER = {
    "class_path": "torch.amp.GradScaler",
    "init_args": {"device": "cpu", "init_scale": 2.0**18, "growth_interval": 2},
}
HALF = {"precision": "16-mixed", "device": "cpu", "scaler": SCALER}
SCENARIOS = {
    "bf16": [PLAIN, ELASTIC, NOISY, CLIPPED, {"precision": "bf16-mixed", "callbacks": [Stop, "ema"]}],
    "fp16": [
        PLAIN,
        ELASTIC,
        NOISY,
        CLIPPED,
        {"trainer": {"plugins": [{"class_path": "lightning.pytorch.plugins.MixedPrecision", "init_args": HALF}]}},
    ],
    "counts": [PLAIN, ELASTIC, {"data": {"train": partly_labelled}}],
    "lightning": [
        LIT,
        ELASTIC,
        CLIPPED,
        {"model": Branching, "global_batch_size": 12, "checkpoint": {"monitor": "val/loss"}},
        {"trainer": {"val_check_interval": 5}, "stages": [{"max_epochs": 3}, {"start_from": "best", "max_epochs": 1}]},
    ],
}
STOPS = {3: 1, 1: 2, 4: 4, 2: None}
"""By the number of processes, the step at which each leg of the resized runs ends."""


def join_alone():
    """Otherwise the launcher would start one more process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": free.getsockname()[1]}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]


def train_all(folder, size):
    os.chdir(folder)
    if size == 1:
        join_alone()
    torch.set_num_threads(1 + size % 2)
    for name, sources in SCENARIOS.items():
        os.environ["STOP_AT"] = "-1"
        train(*sources, f"name={name}", f"version=on{size}")
        os.environ["STOP_AT"] = str(STOPS[size] or -1)
        with pytest.raises(Interrupted) if STOPS[size] else nullcontext():
            train(*sources, f"name={name}", "version=resized", resume=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elastic")
    for size in STOPS:
        on_ranks(size, train_all, folder, size)
    return lambda name, version: Run.open(folder / "runs" / name / version)


@pytest.mark.parametrize("version", ["on2", "on3", "on4", "resized"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_weights_and_the_metrics_are_those_of_one_process(runs, name, version):
    alone, run = runs(name, "on1"), runs(name, version)
    assert_identical(weights(run), weights(alone))
    for metric in ("val/loss", "val/accuracy", "train/loss", "lr", "train_loss_step", "train_accuracy", "largest"):
        assert series(run, metric) == series(alone, metric), metric
    assert series(run, "train_loss_epoch") == pytest.approx(series(alone, "train_loss_epoch"), rel=1e-5)


def test_the_scenarios_reach_what_they_are_for(runs):
    assert checkpoint(runs("fp16", "on3"))["MixedPrecision"]["scale"] < 2**21, (
        "six steps with no overflow would end there"
    )
    assert len(set(series(runs("lightning", "on3"), "lr"))) > 1
    assert weights(runs("bf16", "on3"))["model.backbone.1.num_batches_tracked"] > 0


def test_a_step_is_that_of_one_large_batch(runs):
    whole = train(PLAIN, {"data": {"train": partly_labelled, "batch_size": 20}})
    torch.testing.assert_close(weights(runs("counts", "on3")), weights(whole))
    assert series(runs("counts", "on3"), "train/loss") == pytest.approx(series(whole, "train/loss"), rel=1e-5)


def test_the_launcher_starts_the_ranks_and_a_lightning_module_trains_as_under_the_default_strategy():
    sources = [LIT, {"model": zoo("Lit"), "data": {"module": None, "train": zoo("points", n=46), "batch_size": 4}}]
    elastic = train(*sources, "global_batch_size=12", "strategy=elastic", "devices=2")
    torch.testing.assert_close(weights(elastic), weights(train(*sources, "data.batch_size=12")))


class Masks(models.Lit):
    def training_step(self, batch, batch_idx):
        with Path("draws").open("a") as file:
            print(torch.rand(()).item(), file=file)
        return super().training_step(batch, batch_idx)


def test_each_batch_is_computed_once_and_has_its_own_random_numbers():
    on_ranks(3, train_and_forget, LIT, ELASTIC, {"model": Masks})
    draws = Path("draws").read_text().split()
    assert len(set(draws)) == len(draws) == 20


def train_and_forget(*sources):
    train(*sources)


class Annealed(models.Lit):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return super().training_step(batch, batch_idx) * self.calls


class MovesItsWeights(models.Lit):
    def training_step(self, batch, batch_idx):
        self.net.head.bias.data.mul_(0.9)
        return F.cross_entropy(self(batch[0]), batch[1])


class LogsLoss(models.Lit):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), on_epoch=True)
        return loss


def sharded():
    return DataLoader(points := models.points(), 4, sampler=DistributedSampler(points))


def stopping_on(name):
    return {"callbacks": [{"name": "lightning.pytorch.callbacks:EarlyStopping", "args": {"monitor": name}}]}


REFUSED = {
    "manual optimization": [LIT, {"model": zoo("Gan"), "data": None}],
    "a stream": [PLAIN, {"data": {"train": zoo("Stream")}}],
    "its own samples": [PLAIN, {"data": {"train": sharded}}],
    "LBFGS": [PLAIN, {"optimizer": "torch.optim:LBFGS"}],
    "is lazy": [PLAIN, {"model": {"name": "torch.nn:LazyLinear", "args": {"out_features": 3}}}],
    "earlier batches left in calls": [LIT, {"model": Annealed}],
    "changes the parameter net.head.bias": [LIT, {"model": MovesItsWeights}],
    "train_loss steers the run": [LIT, stopping_on("train_loss")],
    " loss steers the run": [LIT, {"model": LogsLoss}, stopping_on("loss")],
}


def refuse_all():
    join_alone()
    for message, sources in REFUSED.items():
        with pytest.raises(ConfigError, match=message):
            train(*sources, "strategy=elastic", "checkpoint.every_steps=1")


def test_what_would_depend_on_the_processes_is_refused_before_a_step():
    on_ranks(1, refuse_all)
    assert not list(Path().rglob("*.ckpt"))
