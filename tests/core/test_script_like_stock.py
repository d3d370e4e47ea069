"""Corners of the stock Trainer's behaviour that an attached one keeps."""

import enum
import os
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from trainrig import ConfigError, attach

pytestmark = pytest.mark.filterwarnings("ignore")

LAST = "runs/t/v0/checkpoints/last.ckpt"
ROWS = torch.linspace(-1, 1, 24).view(8, 3)


class Names(enum.StrEnum):
    LOSS = "loss"


class Model(LightningModule):
    def __init__(self, name="loss", extra=None):
        super().__init__()
        self.save_hyperparameters("extra")
        self.layer, self.name = torch.nn.Linear(3, 1), name

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log(self.name, loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val", self.layer(batch).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Terminate(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def trainer_for(**arguments):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **arguments})


def attached(resume=False, **arguments):
    return attach(trainer_for(**arguments), name="t", resume=resume)


def fit(trainer, **arguments):
    seed_everything(0, verbose=False)
    trainer.fit(model := Model(**arguments), DataLoader(ROWS, 2, shuffle=True), DataLoader(ROWS, 4))
    return model.layer.weight.tolist(), {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize(
    ("of_trainer", "of_model"),
    [
        ({"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, {}),
        ({"val_check_interval": timedelta(hours=1)}, {}),
        ({}, {"name": Names.LOSS}),
    ],
    ids=["clipping algorithm", "validation by the clock", "enum as a metric's name"],
)
def test_a_fit_is_saved_safely_and_resumes_as_stock(of_trainer, of_model):
    expected = fit(trainer_for(**of_trainer), **of_model)
    with pytest.raises(SystemExit):
        fit(attached(callbacks=[Terminate()], **of_trainer), **of_model)
    assert torch.load(LAST, weights_only=True)["global_step"] == 3
    assert fit(attached(resume=True, **of_trainer), **of_model) == expected


def test_a_resume_with_another_time_between_validations_is_refused():
    with pytest.raises(SystemExit):
        fit(attached(val_check_interval="00:01:00:00", callbacks=[Terminate()]))
    with pytest.raises(ConfigError, match="val_check_interval"):
        fit(attached(resume=True, val_check_interval="00:02:00:00"))


@pytest.mark.parametrize("make", [trainer_for, attached])
def test_a_script_and_its_hooks_know_a_sigterm_as_under_stock(make):
    seen = []

    class Listen(Terminate):
        def on_exception(self, trainer, module, exception):
            seen.append((isinstance(exception, SIGTERMException), trainer.received_sigterm))

    with pytest.raises(SIGTERMException):
        fit(make(callbacks=[Listen()]))
    assert seen == [(True, True)]


def test_the_scripts_profiler_counts_the_same_calls():
    def calls(make):
        fit(make(profiler=(profiler := SimpleProfiler())))
        return {name: len(durations) for name, durations in profiler.recorded_durations.items()}

    assert calls(attached) == calls(trainer_for)


def test_a_script_that_replaces_torch_save_and_load_is_still_saved_safely(monkeypatch):
    saved, load = [], torch.load
    monkeypatch.setattr(torch, "save", lambda *arguments, **_: saved.append(arguments))
    monkeypatch.setattr(torch, "load", lambda file, **_: load(file, weights_only=False))
    fit(attached(), extra=Namespace(depth=2))
    assert not saved
    assert load(LAST, weights_only=True)["global_step"] == 8


def test_no_thread_outlives_the_fit():
    before = set(threading.enumerate())
    fit(attach(trainer_for(), name="t", stall_seconds=600))
    assert set(threading.enumerate()) <= before


FREEING = """
import gc, weakref, torch, trainrig
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
iterators = []

class Loader(torch.utils.data.DataLoader):
    def _get_iterator(self):
        iterators.append(weakref.ref(iterator := super()._get_iterator()))
        return iterator

gc.disable()
trainer = trainrig.attach(Trainer(max_epochs=2, limit_val_batches=0, accelerator="cpu"), name="t")
trainer.fit(BoringModel(), Loader(torch.ones(8, 32), 2, num_workers=1, persistent_workers=True))
assert [each() for each in iterators] == [None]
"""


def test_a_loaders_own_iterator_is_freed_with_the_fit_and_not_by_the_garbage_collector():
    subprocess.run([sys.executable, "-c", FREEING], check=True)
