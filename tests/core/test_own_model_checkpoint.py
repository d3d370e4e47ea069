"""Evaluating a run whose project has a ModelCheckpoint of its own, and runs with several stages."""

import argparse
import enum
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo as models
from support import LIT, PLAIN, series, train, zoo
from trainrig import ConfigError, Run

SMOOTHED = {"name": "smoothed", "loss": {"args": {"label_smoothing": 0.5}}}


def saving(**arguments):
    return {"name": "lightning.pytorch.callbacks:ModelCheckpoint", "args": arguments}


@pytest.mark.parametrize("folder", [None, "elsewhere"])
def test_its_file_is_evaluated_and_logged_as_of_the_stage_that_wrote_it(folder):
    first = {"name": "first", "callbacks": [saving(dirpath=folder, filename="mine")]}
    run = train(PLAIN, {"stages": [first, SMOOTHED], "loggers": ["csv"]})
    file = Path(folder or run.folder / "model_checkpoints" / "first") / "mine.ckpt"
    assert run.validate(checkpoint=file)["val/loss"] == series(run, "val/loss")[1]
    run.test(checkpoint=file)
    header, *rows = (line.split(",") for line in (run.folder / "metrics.csv").read_text().splitlines())
    assert [row[0] for row in rows if row[header.index("test/loss")]] == ["10"]


def test_a_file_that_does_not_name_its_stage_goes_by_its_folder_or_gets_a_notice(caplog):
    run = train(PLAIN, {"stages": [{"name": "first", "callbacks": [saving(filename="mine")]}, SMOOTHED]})
    file = run.folder / "model_checkpoints" / "first" / "mine.ckpt"
    torch.save({"state_dict": torch.load(file)["state_dict"]}, file)
    assert run.validate(checkpoint=file)["val/loss"] == series(run, "val/loss")[1]
    assert "does not say" not in caplog.text
    run.validate(checkpoint=shutil.copy(file, "copy.ckpt"))
    assert "does not say which stage" in caplog.text


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_best_is_its_best_and_the_default_says_that_it_is_not(engine, caplog):
    run = train(PLAIN, {"callbacks": [saving(monitor="val/loss", mode="max")]})
    worst, last = series(run, "val/loss")
    assert worst > last
    run = Run.open(run.folder.rename(run.folder.with_name("moved")))
    done = engine("validate", run.folder)
    assert f"{last:.6g}" in done.out
    assert "checkpoints/last.ckpt" in done.err
    assert "--checkpoint best" in caplog.text + done.err
    done = engine("validate", run.folder, "--checkpoint", "best")
    assert f"{worst:.6g}" in done.out
    assert "moved/model_checkpoints/main/epoch=0-step=5.ckpt" in done.err
    assert not torch.equal(run.load_model(checkpoint="best").head.bias, run.load_model().head.bias)


@pytest.mark.parametrize(
    ("callbacks", "cause"),
    [
        ([saving()], r"no best checkpoint.*model_checkpoints/main/epoch=1-step=10.ckpt"),
        ([saving(monitor="val/loss"), saving(monitor="val/accuracy")], r"several.*val/loss.*val/accuracy"),
    ],
)
def test_best_lists_the_files_where_it_cannot_choose(callbacks, cause):
    with pytest.raises(ConfigError, match=cause):
        train(PLAIN, {"callbacks": callbacks}).test(checkpoint="best")


class Size(enum.Enum):
    SMALL, LARGE = 1, 2


def tattle():
    Path("unpickled").touch()
    return Tattles()


class Tattles:
    def __reduce__(self):
        return tattle, ()


class WithObjects(models.Lit):
    def __init__(self, api_key=None):
        super().__init__()
        objects = {"size": Size.LARGE, "kind": torch.nn.Tanh, "layer": torch.nn.Linear(1, 1), "root": Path("data")}
        self.hparams.update(objects, noisy=False, lr=0.1, schedule="none", settings=argparse.Namespace(a=1))

    def on_train_start(self):
        self.hparams["tattles"] = Tattles()
        self.trainer.optimizers[0].param_groups[0]["lr"] = np.float64(0.1)


def test_objects_among_its_hyperparameters_are_kept_and_need_not_be_unpickled():
    model = {"name": f"{__name__}:WithObjects", "args": {"api_key": "s3cr3t-0123456789"}}
    run = train(LIT, {"model": model, "callbacks": [saving(filename="mine")]})
    file = run.folder / "model_checkpoints" / "main" / "mine.ckpt"
    Path("unpickled").unlink(missing_ok=True)
    assert run.test(checkpoint=file) == run.test()
    assert not Path("unpickled").exists()
    assert b"s3cr3t" not in file.read_bytes()
    saved = torch.load(file, weights_only=False)
    assert saved["hyper_parameters"]["size"] is Size.LARGE
    torch.save(saved | {"scaler": argparse.Namespace()}, file)
    with pytest.raises(ConfigError, match=r"checkpoint\.unsafe"):
        run.test(checkpoint=file)


def test_an_override_for_another_stage_than_the_checkpoints_is_an_error():
    run = train(PLAIN, {"stages": [{"name": "first"}, SMOOTHED]})
    fewer = "data.test.args.n=3"
    for stage in ("0", "first"):
        with pytest.raises(ConfigError, match=r"is from the stage smoothed.*Write data\.test\.args\.n="):
            run.test(f"stages.{stage}.{fewer}")
    with pytest.raises(ConfigError, match="no effect outside training"):
        run.test("stages.1.optimizer=adam")
    expected = run.test(fewer)
    assert run.test(f"stages.1.{fewer}") == run.test(f"stages.0.{fewer}", f"stages.1.{fewer}") == expected
    assert run.test({"stages": [{"name": "first"}, SMOOTHED | {"data": {"test": zoo("points", n=3)}}]}) == expected


def test_an_override_holds_where_the_list_of_stages_is_empty_or_replaced():
    fewer = {"data": {"test": zoo("points", n=3)}}
    assert len(train(PLAIN, "stages=[]").predict(fewer)) == 3
    run, stages = train(PLAIN, {"stages": [{}]}), {"stages": [{}]}
    assert len(run.predict(fewer | stages)) == len(run.predict(fewer, stages)) == 3
