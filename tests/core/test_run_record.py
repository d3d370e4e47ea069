"""run.json and metrics.jsonl say what has happened, also after a failure or a resume."""

import errno
import json

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor

import zoo as models
from support import LIT, PLAIN, assert_identical, record, series, train, weights, zoo
from trainrig import Interrupted, Run, RunFailed
from trainrig._trainer.reporting.metrics_log import MetricsLog


def with_fault(tmp_path, *sources, callbacks=()):
    return [*sources, {"callbacks": [*callbacks, zoo("Fault", fuse=str(tmp_path / "fuse"))]}]


def stop(tmp_path, sources, batch, how="SIGTERM"):
    models.arm(tmp_path / "fuse", batch, how)
    with pytest.raises(Interrupted if how == "SIGTERM" else ArithmeticError):
        train(*sources)


def text(run):
    return (run.folder / "metrics.jsonl").read_text()


@pytest.mark.parametrize("background", [True, False])
def test_a_run_whose_first_save_failed_starts_again(monkeypatch, background):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sources = [PLAIN, {"checkpoint": {"monitor": "val/loss", "background": background}}]
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="--resume"):
        patch.setattr(torch.serialization, "save", full)
        train(*sources)
    failed = record(Run.open("runs/t"))
    assert (failed["saved_step"], failed["best"]) == (0, None)
    assert failed["step"] >= 5
    resumed, whole = train(*sources, resume=True), train(*sources)
    assert_identical(weights(resumed), weights(whole))
    assert text(resumed) == text(whole)


def test_a_top_score_within_a_window_is_not_taken_for_a_saved_step(tmp_path):
    settings = [
        "accumulate=5",
        "trainer.val_check_interval=2",
        "checkpoint={monitor: val/scripted, mode: min, every_epochs: 0}",
    ]
    scores = [zoo("Scripted", values=[4, 3, 2, 1])]
    sources = with_fault(tmp_path, PLAIN, *settings, callbacks=scores)
    stop(tmp_path, sources, 8, "raise")
    assert record(Run.open("runs/t"))["saved_step"] == 0
    assert_identical(weights(train(*sources, resume=True)), weights(train(*sources)))


class Pruning(pl.Callback):
    armed = True

    def on_validation_end(self, trainer, module):
        if trainer.current_epoch == 1 and Pruning.armed:
            raise ArithmeticError("pruned")


def test_a_failed_run_keeps_the_validation_that_it_failed_on(monkeypatch):
    with pytest.raises(ArithmeticError):
        train(PLAIN, {"callbacks": [Pruning]})
    failed = Run.open("runs/t")
    losses = series(failed, "val/loss")
    assert (record(failed)["step"], record(failed)["saved_step"], failed.metrics["val/loss"]) == (10, 5, losses[-1])
    monkeypatch.setattr(Pruning, "armed", False)
    whole = train(PLAIN, {"callbacks": [Pruning]}, "name=whole")
    assert losses == series(whole, "val/loss")
    assert text(train(PLAIN, {"callbacks": [Pruning]}, resume=True)) == text(whole)


class Sparse(models.Lit):
    in_bar = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.global_step >= 3:
            self.log("late", loss * 3)
        if batch_idx == 0:
            self.log("rare", loss * 2, prog_bar=Sparse.in_bar)
            self.log("rare_both", loss, on_epoch=True)
            self.accuracy(self(batch[0]), batch[1])
            self.log("rare_metric", self.accuracy)
        return loss


@pytest.mark.parametrize("batch", [1, 4, 5, 6])
def test_what_is_logged_now_and_then_is_in_the_same_rows_after_a_resume(tmp_path, batch):
    settings = {"model": Sparse, "trainer": {"log_every_n_steps": 3}}
    sources = with_fault(tmp_path, LIT, settings, callbacks=[lambda: LearningRateMonitor("epoch")])
    stop(tmp_path, sources, batch)
    assert text(train(*sources, resume=True)) == text(train(*sources))


def test_the_arguments_of_self_log_may_be_edited_before_a_resume(tmp_path, monkeypatch):
    sources = with_fault(tmp_path, LIT, {"model": Sparse})
    stop(tmp_path, sources, 2)
    monkeypatch.setattr(Sparse, "in_bar", True)
    assert train(*sources, resume=True).history == train(*sources).history


class Resting(pl.Callback):
    armed = True

    def on_train_epoch_end(self, trainer, module):
        module.log("rested", float(trainer.current_epoch))
        if trainer.current_epoch == 5 and Resting.armed:
            raise ArithmeticError("the planned fault")


class Skipping(models.Lit):
    def on_train_batch_start(self, batch, index):
        return -1 if 0 < self.current_epoch < 5 else None


def test_rows_of_epochs_without_a_step_are_not_doubled(monkeypatch):
    sources = [LIT, {"model": Skipping, "callbacks": [Resting]}, "max_epochs=6", "checkpoint.every_epochs=3"]
    with pytest.raises(ArithmeticError):
        train(*sources)
    monkeypatch.setattr(Resting, "armed", False)
    assert text(train(*sources, resume=True)) == text(train(*sources))


class NearlyFull:
    """A file that takes half of its third write, and then either the rest or nothing."""

    def __init__(self, file, recovers):
        self.file, self.recovers, self.writes = file, recovers, 0

    def write(self, data):
        self.writes += 1
        if self.writes > 3 and not self.recovers:
            raise OSError(errno.ENOSPC, "No space left on device")
        return self.file.write(data[: len(data) // 2] if self.writes == 3 else data)

    def __getattr__(self, name):
        return getattr(self.file, name)


@pytest.mark.parametrize("recovers", [True, False])
def test_a_short_write_is_completed_or_undone(monkeypatch, recovers):
    whole, append = text(train(PLAIN)), MetricsLog._append

    def append_to_full_disk(self, row):
        if not isinstance(self._file, NearlyFull):
            self._file = NearlyFull(self._file, recovers)
        return append(self, row)

    monkeypatch.setattr(MetricsLog, "_append", append_to_full_disk)
    if recovers:
        assert text(train(PLAIN)) == whole
    else:
        with pytest.raises(RunFailed, match=r"metrics\.jsonl: No space left"):
            train(PLAIN)
        assert [json.loads(line)["step"] for line in text(Run.open("runs/t")).splitlines()] == [1, 2]


def test_a_stage_whose_every_step_was_dropped_fails_also_on_resume():
    sources = [PLAIN, {"loss": lambda: lambda output, target: output.sum() * torch.nan}, "on_nan=skip"]
    for resume in (False, True):
        with pytest.raises(RunFailed, match="dropped all its 10 steps"):
            train(*sources, resume=resume)
        assert Run.open("runs/t").status == "failed"
