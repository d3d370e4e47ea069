"""What must hold on an accelerator. `make test-gpu` runs it on CUDA, and `make test` on a pretend one."""

import json
import os
import socket
import subprocess
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import zoo as models
from devices.hardware import NAME, ON_DEVICE
from resuming import assert_resumes
from support import ENGINE, LIT, PLAIN, assert_identical, record, series, train, weights, zoo
from trainrig import Engine, Run

NOISY = {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented")}, "optimizer": "adamw"}
not_pretend = pytest.mark.skipif(NAME == "fake", reason="the pretend accelerator cannot do this")


@pytest.fixture(autouse=True, scope="module")
def _device_is_there():
    if NAME == "cuda" and not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} finds no CUDA device, so nothing was tested", returncode=1)


@pytest.mark.parametrize("base", [PLAIN, LIT], ids=["plain", "lightning"])
def test_it_trains_evaluates_and_predicts_as_the_cpu_does(base):
    class Where(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            assert {batch[0].device.type, next(module.parameters()).device.type} == {NAME}

    here, there = train(base), train(base, ON_DEVICE, {"callbacks": [Where]})
    torch.testing.assert_close(weights(there), weights(here), rtol=1e-3, atol=1e-4)
    assert there.test() == pytest.approx(here.test(), rel=1e-3)
    torch.testing.assert_close(there.predict(), here.predict(), rtol=1e-3, atol=1e-4)
    assert {each.device.type for each in (*weights(there).values(), *there.load_model().parameters())} == {"cpu"}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_resume_is_exact_in_each_precision(tmp_path, precision):
    settings = {"precision": precision, "accumulate": 2, "trainer": {"gradient_clip_val": 1}}
    run = assert_resumes(tmp_path, [PLAIN, NOISY, ON_DEVICE, settings], [3, 8], callbacks=["ema", "grad_norm"])
    assert 0 < series(run, "train/grad_norm")[-1] < 10


def test_a_lightning_module_resumes_exactly_through_stages(tmp_path):
    settings = {"model": zoo("Lit", noisy=True, schedule="plateau"), "checkpoint": {"monitor": "val/loss"}}
    stages = {"stages": [{"freeze": ["net.backbone"]}, {"start_from": "best"}]}
    assert_resumes(tmp_path, [LIT, ON_DEVICE, settings, stages], [3, 12], callbacks=["early_stopping"])


def test_the_engines_own_parts_mix_no_devices():
    callbacks = ["confusion_matrix", "device_memory", "timer", "ema", "grad_norm"]
    data = models.points()
    data.tensors[0][0] = float("nan")
    stages = [{"on_nan": "skip", "data": {"train": data}}, {"keep_optimizer": True, "data": {"train": zoo("Stream")}}]
    run = train(PLAIN, NOISY, ON_DEVICE, {"callbacks": callbacks, "stages": stages})
    assert series(run, "train/skipped_steps")[-1] == 2
    branch = Engine.from_config(PLAIN, NOISY, ON_DEVICE, "max_epochs=3").train(parent=train(PLAIN, NOISY, ON_DEVICE))
    assert_identical(weights(branch), weights(train(PLAIN, NOISY, ON_DEVICE, "max_epochs=3")))
    Engine.from_config(PLAIN, NOISY, ON_DEVICE).verify()


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = torch.nn.LSTM(6, 4), torch.nn.Linear(4, 3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        if NAME != "cuda":  # What that does there.
            for parameter in self.rnn.parameters():
                parameter.data = parameter.data.clone()
        return self.head(self.rnn(x[None])[0][0] if NAME != "fake" else x @ self.rnn.weight_ih_l0[:4].T)


def test_ema_follows_weights_that_cudnn_has_moved(tmp_path):
    assert_resumes(tmp_path, [PLAIN, ON_DEVICE, {"model": Recurrent}], [3], callbacks=["ema"])


@pytest.mark.skipif(NAME != "cuda", reason="test_pretend_device.py counts the transfers")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("data", ["points", "Augmented", "Stream"])
def test_batches_come_from_pinned_memory(data, workers):
    class Looks(models.Lit):
        def on_before_batch_transfer(self, batch, index):
            assert batch[0].is_pinned()
            return batch

    train(LIT, ON_DEVICE, {"model": Looks, "data": {"module": None, "train": zoo(data), "num_workers": workers}})


class Hungry(models.Net):
    """A batch of 64 needs more memory than the device has."""

    def forward(self, x):
        memory = torch.cuda.mem_get_info()[1] if x.is_cuda else 2**31
        return super().forward(x) * torch.ones(len(x), memory // 4 // 48, device=x.device)[:, :1]


@not_pretend
def test_the_finder_backs_off_from_a_batch_that_does_not_fit():
    finder = {"name": "batchsize_finder", "args": {} if NAME == "cuda" else {"memory_limit": "2GiB"}}
    data = {"train": zoo("points", n=128), "batch_size": 64}
    model = {"name": f"{__file__}:Hungry"}
    run = train(PLAIN, ON_DEVICE, {"model": model, "data": data, "callbacks": [finder], "max_epochs": 1})
    assert 4 <= record(run)["stages"][0]["batch_size"] < 48


@not_pretend
@pytest.mark.skipif(NAME == "cuda" and torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_two_ranks_match_one_and_resume_exactly(tmp_path):
    data = {"data": {"train": zoo("points", n=48), "batch_size": 4}, "checkpoint": {"every_steps": 1}}
    two = [PLAIN, ON_DEVICE, data, {"devices": 2, "callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}]
    whole, alone = train(*two), train(PLAIN, ON_DEVICE, data, "data.batch_size=8")
    assert whole.metrics["val/loss"] == pytest.approx(alone.metrics["val/loss"], rel=1e-3)
    models.arm(tmp_path / "fuse", 5, "SIGKILL", rank=1)
    restarted = train(*two, "strategy={name: ddp, args: {max_restarts: 1}}")
    assert not (tmp_path / "fuse").exists()
    assert_identical(weights(restarted), weights(whole))


def on_one_device(size, *arguments):
    """Each rank is a node of its own, so all take the first device. Gives their exit statuses."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    place |= {"WORLD_SIZE": size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    places = [{name: str(value) for name, value in (place | {"RANK": rank}).items()} for rank in range(size)]
    command = [*ENGINE, "train", "config.yaml", "strategy.args.backend=gloo", *arguments]
    ranks = [subprocess.Popen(command, env=os.environ | each) for each in places]
    try:
        return {each.wait(240) for each in ranks}
    finally:
        for each in ranks:
            each.kill()


@not_pretend
@pytest.mark.parametrize(
    ("base", "precision"), [(PLAIN | NOISY, "16-mixed"), (LIT, "bf16-mixed")], ids=["plain", "lit"]
)
def test_elastic_gives_the_same_bits_on_other_processes(tmp_path, base, precision):
    settings = {"strategy": {"name": "elastic"}, "global_batch_size": 20, "precision": precision}
    settings |= {"trainer": {"gradient_clip_val": 1}, "callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}
    settings |= {"data": base["data"] | {"batch_size": 4}, "accelerator": NAME, "devices": 1}
    settings |= {"model": zoo("Lit", noisy=True)} if base is LIT else {}
    Path("config.yaml").write_text(json.dumps(base | settings))
    alone = train("config.yaml")
    models.arm(tmp_path / "fuse", 3, "SIGTERM")
    assert on_one_device(3, "version=resized") == {143}
    assert on_one_device(2, "version=resized", "--resume") == {0}
    assert_identical(weights(Run.open("runs/t/resized")), weights(alone))
    if NAME == "cuda" and torch.cuda.device_count() > 1:
        assert_identical(weights(train("config.yaml", "devices=2")), weights(alone))
