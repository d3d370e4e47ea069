"""An epoch's checkpoint that the next one replaces before it is written."""

import math
import re

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from resuming import interrupted
from support import PLAIN, assert_identical, checkpoint, record, train, weights
from trainrig import Run, RunFailed
from trainrig._checkpoints.file_store import FileStore

SIX_EPOCHS = PLAIN | {"max_epochs": 6}
EVERY_EPOCH = [5, 10, 15, 20, 25, 30]


@pytest.fixture(autouse=True)
def written(monkeypatch):
    """The steps that reach the disk, with a writer that would rest for ever."""
    steps, write = [], FileStore.write
    monkeypatch.setattr("trainrig._checkpoints.writer._LONGEST_REST", math.inf)
    monkeypatch.setattr("trainrig._checkpoints.writer._RESTS_PER_WRITE", 1e9)
    monkeypatch.setattr(FileStore, "write", lambda *args: (write(*args), steps.append(args[-1].step)))
    return steps


def files(run):
    return {file.name: checkpoint(run, file.stem)["trainrig"]["step"] for file in run.folder.glob("checkpoints/*")}


def test_the_folder_ends_as_if_each_had_been_written(written):
    run = train(SIX_EPOCHS)
    assert written == [5, 25, 30]
    assert files(run) == {"last.ckpt": 30, "previous.ckpt": 25, "main-step30.ckpt": 30}


def test_one_that_is_held_is_written_once_the_writer_has_rested(written, monkeypatch):
    monkeypatch.setattr("trainrig._checkpoints.writer._LONGEST_REST", 0)
    train(SIX_EPOCHS)
    assert written == EVERY_EPOCH


@pytest.mark.parametrize("setting", ["top_k=-1", "top_k=2", "every_steps=5", "background=false"])
def test_one_that_was_asked_for_is_written(written, setting):
    train(SIX_EPOCHS, f"checkpoint.{setting}")
    assert written == EVERY_EPOCH


def test_each_new_best_is_written(written):
    run = train(SIX_EPOCHS, "checkpoint.monitor=train/loss", "optimizer.args.lr=3")
    losses = [row["train/loss"] for row in run.history if row["step"] % 5 == 0]
    records = [step for at, step in enumerate(EVERY_EPOCH) if losses[at] < min(losses[:at], default=math.inf)]
    assert set(records) <= set(written)
    assert files(run)["best.ckpt"] == record(run)["best"]["step"] == records[-1]


def test_a_listener_hears_of_those_that_are_written(written, install, capsys):
    install("hears", "@hookimpl\ndef trainrig_checkpoint_saved(step):\n    print('heard', step)\n")
    train(SIX_EPOCHS)
    assert re.findall(r"heard (\d+)", capsys.readouterr().out) == list(map(str, written))


def test_an_error_writes_the_newest(tmp_path, written):
    sources = interrupted(tmp_path, SIX_EPOCHS, batch=23, how="raise")
    assert (written, record(Run.open("runs/t"))["saved_step"]) == ([5, 20], 20)
    assert_identical(weights(train(*sources, resume=True)), weights(train(SIX_EPOCHS)))


def test_weights_that_are_nan_do_not_take_the_place_of_one_that_is_held():
    def spoil(trainer, module):
        if trainer.current_epoch == 3:
            module.model.head.bias.data.fill_(torch.nan)

    with pytest.raises(RunFailed, match="NaN at step 20"):
        train(SIX_EPOCHS, {"callbacks": [LambdaCallback(on_train_epoch_end=spoil)]})
    assert files(Run.open("runs/t"))["last.ckpt"] == 15
