"""Two ranks that share one GPU. Each takes itself for a node of its own, so NCCL joins them on loopback."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import zoo as models
from devices.hardware import NAME, ON_DEVICE
from language import LIT_LM, PLAIN_LM, named
from ranks import on_ranks
from support import PLAIN, assert_identical, train, zoo
from trainrig import Interrupted, Run

TWO = ON_DEVICE | {"num_nodes": 2}
NOISY = {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented", n=44)}, "optimizer": "adamw"}


def on_two_nodes(work, *arguments):
    """Through a new process, since a fork of one that has used the GPU could not."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(on_ranks, 2, _as_node, work, *arguments, seconds=120).result()


def _as_node(work, *arguments):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    result = work(*arguments)
    assert torch.distributed.get_backend() == ("nccl" if NAME == "cuda" else "gloo")
    return result


def trained(*sources):
    return str(train(*sources, TWO).folder)


def stopped_and_resumed(*sources):
    sources = [*sources, TWO, {"callbacks": ["ema", zoo("Fault", fuse="fuse")]}]
    whole = train(*sources, "version=whole")
    if os.environ["RANK"] == "1":
        models.arm(whole.folder.parents[2] / "fuse", 3, "SIGTERM", rank=1)
    with pytest.raises(Interrupted):
        train(*sources, "version=stopped")
    return str(whole.folder), str(train(*sources, "version=stopped", resume=True).folder)


def assert_matches_one_rank(sources, settings):
    two = Run.open(on_two_nodes(trained, *sources, settings, "data.batch_size=4")[0])
    one = train(*sources, ON_DEVICE, "data.batch_size=8")
    torch.testing.assert_close(two.load_model().state_dict(), one.load_model().state_dict(), rtol=1e-3, atol=1e-4)
    assert two.metrics["val/loss"] == pytest.approx(one.metrics["val/loss"], rel=1e-3)


def assert_resumes(*sources):
    whole, resumed = map(Run.open, on_two_nodes(stopped_and_resumed, *sources)[0])
    assert_identical(resumed.load_model().state_dict(), whole.load_model().state_dict())
    assert resumed.metrics["val/loss"] == whole.metrics["val/loss"]


def normed():
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3))


CLIPPED = {"accumulate": 2, "trainer": {"gradient_clip_val": 0.5}}
MATCHES = {
    "ddp": ([PLAIN, CLIPPED, {"data": {"train": zoo("points", n=41)}}], {}),
    "ddp with tokens": ([PLAIN_LM], {}),
    "sync_batchnorm": (
        [PLAIN, {"model": {"name": f"{__file__}:normed", "args": None}, "data": {"train": zoo("points", n=43)}}],
        {"trainer": {"sync_batchnorm": True}},
    ),
    "fsdp": ([PLAIN_LM, CLIPPED], {"strategy": "fsdp"}),
}
RESUMES = {
    "ddp": [PLAIN, NOISY, {"precision": "16-mixed"}],
    "fsdp": [PLAIN_LM, {"model": named("LM", dropout=0.2), "strategy": "fsdp", "precision": "bf16-mixed"}],
    "fsdp with a LightningModule": [LIT_LM, {"model": named("LitLM", dropout=0.2), "strategy": "fsdp"}],
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(3, 4, num_layers=2, dropout=0.3, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.rnn(x.view(len(x), -1, 3))[0][:, -1])


def pictures():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(40, 3, 8, 8, generator=generator), torch.arange(40) % 3)


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.2), nn.Flatten(), nn.Linear(288, 3))
