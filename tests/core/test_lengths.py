"""A stage's length stays the same across a resume, and schedules follow it when the config changes it."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

import zoo as models
from resuming import assert_resumes
from support import LIT, PLAIN, assert_identical, record, series, train, weights, zoo

COSINE = [PLAIN, "schedulers=[cosine_annealing]", "max_epochs=3"]


def test_scheduled_accumulation_counts_in_the_length(tmp_path):
    total = 5 + 3 + 1
    whole = assert_resumes(tmp_path, COSINE, [7, 10], [lambda: GradientAccumulationScheduler({1: 2, 2: 5})])
    assert series(whole, "lr") == pytest.approx([0.05 * (1 + math.cos(math.pi * step / total)) for step in range(9)])


def test_max_steps_gives_the_epochs_under_scheduled_accumulation():
    schedule = "schedulers=[{name: polynomial, interval: epoch}]"
    callbacks = {"callbacks": [lambda: GradientAccumulationScheduler({1: 5})]}
    run = train(PLAIN, schedule, callbacks, "max_epochs=null", "max_steps=8")
    assert series(run, "lr") == pytest.approx([0.1] * 5 + [0.075, 0.05, 0.025])


class Accumulating(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches = trainer.current_epoch + 1


class Shrinking(models.Lit):
    def train_dataloader(self):
        return DataLoader(models.points(40 - 8 * self.current_epoch), 8)


def test_no_other_change_of_pace_changes_the_length_on_resume(tmp_path, caplog):
    assert_resumes(tmp_path, COSINE, [7], [Accumulating])
    reloading = {"model": Shrinking, "data": None, "trainer": {"reload_dataloaders_every_n_epochs": 1}}
    assert_resumes(tmp_path, [LIT, reloading, *COSINE[1:], "name=reloading"], [7, 10])
    assert "length has changed" not in caplog.text


AVERAGED = [PLAIN, {"model": zoo("Net", noisy=True)}, "max_epochs=3"]


def averaging():
    return StochasticWeightAveraging(0.01, 2)


def test_a_run_resumes_around_the_batch_norm_epoch_of_swa(tmp_path):
    assert_resumes(tmp_path, [*AVERAGED, "stages=[{}, {max_epochs: 1, callbacks: []}]"], [12, 15, 17], [averaging])


def test_the_steps_that_an_accumulation_scheduler_adds_to_that_epoch_are_resumed(tmp_path):
    """A validation after the last batch would clear the gradients that they use."""
    sources = [*AVERAGED, "trainer.val_check_interval=2"]
    assert_resumes(tmp_path, sources, [15], [averaging, lambda: GradientAccumulationScheduler({0: 1})])


def test_a_finished_swa_run_has_finished(capsys):
    sources = [*AVERAGED, {"callbacks": [averaging]}]
    train(*sources)
    train(*sources, resume=True)
    assert "already finished" in capsys.readouterr().out


class FailingAtTheEnd(pl.Callback):
    armed = True

    def on_train_end(self, trainer, module):
        if FailingAtTheEnd.armed:
            raise ArithmeticError("the planned fault")


def test_a_crash_after_the_batch_norm_epoch_resumes_exactly(monkeypatch):
    sources = [*AVERAGED, {"callbacks": [averaging, FailingAtTheEnd]}, "checkpoint.monitor=val/loss"]
    with pytest.raises(ArithmeticError):
        train(*sources)
    monkeypatch.setattr(FailingAtTheEnd, "armed", False)
    resumed, whole = train(*sources, resume=True), train(*sources)
    assert_identical(weights(resumed), weights(whole))
    assert (resumed.history, record(resumed)["best"]) == (whole.history, record(whole)["best"])


def warm_then_cosine(optimizer, steps):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=3), lr.CosineAnnealingLR(optimizer, steps - 3)]
    return lr.SequentialLR(optimizer, parts, [3])


SCHEDULES = {
    "sequential": lambda optimizer, steps: [warm_then_cosine(optimizer, steps)],
    "nested": lambda optimizer, steps: [
        lr.ChainedScheduler([warm_then_cosine(optimizer, steps), lr.ExponentialLR(optimizer, 0.9)])
    ],
    "closure": lambda optimizer, steps: [lr.LambdaLR(optimizer, lambda step: 1 - step / steps)],
    "milestones": lambda optimizer, steps: [lr.MultiStepLR(optimizer, [steps * 3 // 4])],
    "two": lambda optimizer, steps: [lr.PolynomialLR(optimizer, steps), lr.StepLR(optimizer, 3, 0.5)],
    "of no length": lambda optimizer, steps: [lr.StepLR(optimizer, 3, 0.5)],
}


class Scheduled(models.Lit):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        schedulers = SCHEDULES[self.hparams.schedule](optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": each, "interval": "step"} for each in schedulers]

    def on_train_epoch_end(self):
        if self.hparams.schedule == "of no length":  # No replay would know of this.
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_modules_own_schedule_follows_a_longer_stage(name, caplog):
    sources = [LIT, {"model": lambda: Scheduled(schedule=name)}]
    train(*sources)
    extended, long = train(*sources, "max_epochs=4", resume=True), train(*sources, "max_epochs=4")
    assert series(extended, "lr")[10:] == series(long, "lr")[10:]
    assert ("is stretched" in caplog.text) == (name != "of no length")


@pytest.mark.parametrize("epochs", [4, 6])
def test_a_stage_that_swa_had_ended_with_an_epoch_of_its_own_can_be_made_longer(epochs):
    swa = {"name": "StochasticWeightAveraging", "args": {"swa_lrs": 0.01, "swa_epoch_start": 2}}
    sources = [PLAIN, {"model": zoo("Net", noisy=True), "callbacks": [swa]}]
    short = train(*sources, "max_epochs=3")
    assert train(*sources, "max_epochs=3", resume=True).history == short.history
    extended, long = (train(*sources, f"max_epochs={epochs}", resume=each) for each in (True, False))
    assert_identical(weights(extended), weights(long))
    assert extended.history == long.history


@pytest.mark.parametrize(
    ("short", "long", "extra"),
    [
        ("max_epochs=2", "max_epochs=4", None),
        ("max_epochs=3", "max_epochs=4", "a validation,"),
        ("max_steps=7", "max_steps=9", "a validation and an epoch's end,"),
    ],
)
def test_a_stage_that_is_made_longer_says_what_its_first_end_has_left(short, long, extra, caplog):
    sources = [PLAIN, "max_epochs=9", "trainer.check_val_every_n_epoch=2"]
    train(*sources, short)
    train(*sources, long, resume=True)
    assert f"had ended with {extra}" in caplog.text if extra else "had ended with" not in caplog.text


def test_lightnings_max_steps_counts_each_optimizers_steps_as_the_stock_trainer_does(tmp_path, capsys):
    stock = pl.Trainer(max_steps=14, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    stock.fit(models.Gan())
    config = {"name": "t", "seed": 1, "model": zoo("Gan"), "loggers": [], "trainer": {"max_steps": 14}}
    whole = assert_resumes(tmp_path, [config], [3, 6])
    stage = record(whole)["stages"][0]
    assert stage["steps"] == stage["total_steps"] == stock.fit_loop.total_batch_idx + 1 == 7
    assert record(train(whole.folder / "config.yaml", "name=again", "callbacks=[]"))["step"] == 7
    train(config, "name=done")
    train(config, "name=done", resume=True)
    assert "has already finished" in capsys.readouterr().out
    assert record(train(config, "name=done", "trainer.max_steps=20", resume=True))["step"] == 10
    assert record(train(config | {"trainer": {}}, "max_steps=14"))["step"] == 14
