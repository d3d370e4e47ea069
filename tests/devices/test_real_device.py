"""What the pretend accelerator cannot run: scripts, kernels, collectives and forks. `make test-gpu` runs it on CUDA."""

import json
import subprocess
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import playing
from core import test_control as control
from devices import two_nodes
from devices.hardware import NAME, ON_DEVICE
from devices.two_nodes import NOISY, Recurrent, convolutional, pictures
from resuming import assert_resumes, interrupted
from support import ENGINE, LIT, PLAIN, assert_identical, record, train, weights, zoo
from trainrig import Engine, Run


class RecurrentScript(playing.Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Recurrent(), nn.Dropout(0.1), nn.Linear(3, 1))


class Stateful(playing.Net):
    """Keeps a generator and a running value on the device, outside its state_dict."""

    def on_train_start(self):
        self.noise, self.average = torch.Generator(self.device).manual_seed(5), torch.zeros((), device=self.device)

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.average = 0.9 * self.average + loss.detach()
        return loss * (torch.rand((), generator=self.noise, device=self.device) + self.average)


SWA = partial(pl.callbacks.StochasticWeightAveraging, 0.01, swa_epoch_start=2, annealing_epochs=1)
SCRIPTS = {
    "32": lambda: (playing.Net(), {}),
    "fp16": lambda: (playing.Net(), {"precision": "16-mixed", "gradient_clip_val": 1, "accumulate_grad_batches": 2}),
    "bf16": lambda: (playing.Net(epochs=2), {"precision": "bf16-mixed"}),
    "attributes": lambda: (Stateful(), {}),
    "averaging": lambda: (playing.Net(), {"callbacks": [pl.callbacks.WeightAveraging(), SWA()], "max_epochs": 4}),
    "cudnn dropout": lambda: (RecurrentScript(), {}),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_equals_stock_and_resumes_exactly(name):
    def script():
        model, arguments = SCRIPTS[name]()
        return playing.one_fit(model, accelerator=NAME, devices=1, deterministic=True, **arguments)

    stock = playing.play(script, "stock")
    assert playing.play(script, "whole", resume=True) == stock
    for count in (1, 2, 4, 5):
        playing.crash(script, f"at{count}", count)
        assert playing.play(script, f"at{count}", resume=True) == stock


@pytest.mark.parametrize("kind", ["script", "config"])
def test_requests_leave_the_weights_and_cudnns_dropout_as_they_were(kind):
    def trained(name):
        if kind == "config":
            return weights(train(PLAIN, ON_DEVICE, {"model": Recurrent, "callbacks": [control.Asking, "ema"]}))
        arguments = {"accelerator": NAME, "devices": 1, "deterministic": True, "callbacks": [control.Asking()]}
        return playing.play(lambda: playing.one_fit(RecurrentScript(), **arguments), name, resume=True)

    alone = trained("alone")
    control.ANSWERS.clear()
    control.PLAN.update({1: ["validate", "profile 2"], 2: ["save"], 4: ["validate"]})
    asked = trained("asked")
    assert len(control.answers()) == 4
    torch.testing.assert_close(*([each[0] if kind == "script" else each for each in (asked, alone)]), rtol=0, atol=0)


IMAGES = {"model": convolutional, "data": {"train": pictures, "val": pictures}, "optimizer": "adamw"}
CONFIGS = {
    "cudnn dropout": [PLAIN, {"model": Recurrent}],
    "channels_last": [PLAIN, IMAGES, {"channels_last": True, "precision": "bf16-mixed", "matmul_precision": "high"}],
    "compile": [PLAIN, NOISY, {"compile": True}],
    "recompute": [PLAIN, NOISY, {"recompute": ["backbone"]}],
    "large, so that a snapshot takes a while": [PLAIN, NOISY, {"model": zoo("Net", noisy=True, hidden=2_000_000)}],
    "workers": [PLAIN, NOISY, {"data": {"num_workers": 2}, "precision": "bf16-true"}],
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_resumes_exactly(tmp_path, name):
    assert_resumes(tmp_path, [*CONFIGS[name], ON_DEVICE], [3, 8])


@pytest.mark.parametrize("base", [PLAIN | {"optimizer": "adamw"}, LIT], ids=["plain", "lightning"])
@pytest.mark.parametrize(("first", "then"), [(NAME, "cpu"), ("cpu", NAME)], ids=["to the host", "to the device"])
def test_a_run_goes_on_with_other_hardware(tmp_path, base, first, then):
    sources = interrupted(tmp_path, base, ON_DEVICE, f"accelerator={first}", callbacks=["ema"])
    moved = train(*sources, f"accelerator={then}", resume=True)
    torch.testing.assert_close(weights(moved), weights(train(*sources)), rtol=1e-2, atol=1e-3)


def test_an_export_and_a_profile_of_a_run_on_the_device(engine):
    run = Engine.from_config(PLAIN, NOISY, ON_DEVICE).train(profile=True)
    assert engine("export", run.folder, "--output", "m.pt2").status == 0
    x = torch.randn(5, 6)
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), run.load_model()(x))
    assert_identical(weights(run), weights(train(PLAIN, NOISY, ON_DEVICE)))


def test_a_sweeps_workers_share_the_device(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(PLAIN | ON_DEVICE | {"sweep": {"workers": 2}}))
    subprocess.run([*ENGINE, "sweep", "c.json", "optimizer.args.lr=0.1,0.05,0.02"], check=True, timeout=300)
    runs = [Run.open(each.parent) for each in sorted(tmp_path.rglob("run.json"))]
    assert [record(each)["status"] for each in runs] == ["finished"] * 3
    assert_identical(weights(runs[0]), weights(train(PLAIN, ON_DEVICE, "name=alone")))


@pytest.mark.parametrize("name", two_nodes.MATCHES)
def test_two_nodes_match_one(name):
    two_nodes.assert_matches_one_rank(*two_nodes.MATCHES[name])


@pytest.mark.parametrize("name", two_nodes.RESUMES)
def test_two_nodes_resume_exactly(name):
    two_nodes.assert_resumes(*two_nodes.RESUMES[name])


@pytest.mark.parametrize("name", ["cudnn dropout", "channels_last"])
def test_elastic_gives_two_nodes_the_bits_of_one(name):
    sources = [*CONFIGS[name], {"strategy": "elastic", "global_batch_size": 12, "data": {"batch_size": 4}}]
    two = Run.open(two_nodes.on_two_nodes(two_nodes.trained, *sources)[0])
    assert_identical(weights(two), weights(train(*sources, ON_DEVICE)))
