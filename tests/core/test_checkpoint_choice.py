"""Where the engine picks a checkpoint by itself, it takes none of another run or step."""

import json
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from resuming import interrupted
from support import PLAIN, REPO, assert_identical, record, series, train, weights, zoo
from trainrig import ConfigError, Engine, Run

BEST = {"checkpoint": {"monitor": "val/loss"}}
FIRST_IS_BEST = {
    "checkpoint": {"monitor": "val/scripted", "mode": "min"},
    "callbacks": [zoo("Scripted", values=[1, 2, 3, 4])],
}
OTHER = ["name=other", "optimizer.args.lr=0.001"]
FOLDER = Path("runs/t/v0")


def path(run, name):
    return getattr(run, "folder", run) / "checkpoints" / f"{name}.ckpt"


def put(file, target):
    target.unlink(missing_ok=True)  # It may be a hard link.
    shutil.copy(file, target)


def loss(run, **arguments):
    return run.validate(**arguments)["val/loss"]


def test_the_best_is_the_runs_own_and_of_the_recorded_step():
    run, other = train(PLAIN, FIRST_IS_BEST), train(PLAIN, FIRST_IS_BEST, *OTHER)
    first_release = REPO / "tests/fixtures/format-1/runs/fixture/v0"
    for wrong in (path(first_release, "best"), path(run, "last"), path(other, "best")):
        put(wrong, path(run, "best"))
        assert loss(run) == series(run, "val/loss")[0]
    assert torch.equal(run.load_model().head.bias, weights(run, "main-step5")["model.head.bias"])
    assert loss(run, checkpoint="best.ckpt") == series(other, "val/loss")[0], "a file that is named is used"

    put(path(other, "best"), path(run, "main-step5"))
    assert loss(run) == series(run, "val/loss")[0], "previous.ckpt is from that step"
    path(run, "previous").unlink()
    with pytest.raises(ConfigError, match=r"best\.ckpt was written by another run"):
        run.test()
    assert "test/loss" not in run.metrics


def test_the_last_is_the_runs_own_and_of_the_recorded_step():
    run, other = train(PLAIN), train(PLAIN, *OTHER)
    wrongs = {"was written by another run": path(other, "last"), "is from step 5": path(run, "previous")}
    for wrong in wrongs.values():
        put(wrong, path(run, "last"))
        assert loss(run) == loss(run, checkpoint="last") == series(run, "val/loss")[-1]
    path(run, "main-step10").unlink()
    for cause, wrong in wrongs.items():
        put(wrong, path(run, "last"))
        with pytest.raises(ConfigError, match=rf"last\.ckpt {cause}"):
            run.test()


def test_a_killed_runs_checkpoints_may_be_newer_than_its_record():
    run = train(PLAIN, BEST)
    finished, (first, second) = record(run), series(run, "val/loss")
    assert second < first
    for step, best in ((5, finished["best"] | {"step": 5, "value": first}), (0, None)):
        lagging = finished | {"status": "running", "saved_step": step, "best": best}
        (run.folder / "run.json").write_text(json.dumps(lagging))
        assert loss(run) == loss(run, checkpoint="best") == loss(run, checkpoint="last") == second


def test_a_resume_takes_nothing_of_another_run(tmp_path):
    stages = {"stages": [{"name": "a", "max_epochs": 4}, {"name": "b", "max_epochs": 1, "start_from": "best"}]}
    sources = interrupted(tmp_path, PLAIN, FIRST_IS_BEST, stages, batch=17, callbacks=FIRST_IS_BEST["callbacks"])
    whole, other = train(*sources, "name=whole"), train(*sources, *OTHER)
    shutil.copytree("runs/t", "saved")
    for name in ("best", "a-step5", "previous"):
        shutil.rmtree("runs/t")
        shutil.copytree("saved", "runs/t")
        put(path(other, name), path(FOLDER, name))
        if name == "previous":
            path(FOLDER, "last").write_text("torn")
        resumed = train(*sources, resume=True)
        for kind in ("last", "best"):
            assert_identical(weights(resumed, kind), weights(whole, kind))


def test_a_branch_does_not_change_its_parent_for_the_run_whose_file_it_finds():
    run, other = train(PLAIN, FIRST_IS_BEST), train(PLAIN, FIRST_IS_BEST, *OTHER)
    put(path(other, "last"), path(run, "last"))
    with pytest.raises(ConfigError, match=r"last\.ckpt was written by another run"):
        Engine.from_config(PLAIN, FIRST_IS_BEST, "max_epochs=3").train(parent=run)


def test_a_run_that_starts_from_another_gets_that_runs_own_weights():
    run, other = train(PLAIN, FIRST_IS_BEST), train(PLAIN, FIRST_IS_BEST, *OTHER)
    best, branching = {key: each.clone() for key, each in weights(run, "best").items()}, [PLAIN, FIRST_IS_BEST]
    put(path(other, "best"), path(run, "best"))
    assert Engine.from_config(PLAIN, f"start_from={run.folder}").validate()["val/loss"] == series(run, "val/loss")[0]
    put(path(other, "best"), path(run, "main-step5"))
    assert_identical(weights(Engine.from_config(*branching, "max_epochs=3").train(parent=run), "best"), best)
    path(run, "last").write_text("torn")
    with pytest.raises(ConfigError, match=r"last\.ckpt is damaged.*previous\.ckpt"):
        Engine.from_config(*branching, "max_epochs=3").train(parent=run)


class HalvesAtTheEnd(pl.Callback):
    def on_train_end(self, trainer, module):
        module.model.head.weight.data /= 2


def test_a_longer_stage_goes_on_from_its_own_weights_before_the_end():
    sources = [PLAIN, BEST, {"callbacks": [HalvesAtTheEnd]}]
    run, other = train(*sources), train(*sources, *OTHER)
    put(path(other, "previous"), path(run, "previous"))
    path(run, "main-step10").rename("aside")
    with pytest.raises(ConfigError, match=r"previous\.ckpt was written by another run"):
        train(*sources, "max_epochs=3", resume=True)
    Path("aside").rename(path(run, "main-step10"))
    assert_identical(weights(train(*sources, "max_epochs=3", resume=True)), weights(train(*sources, "max_epochs=3")))


def saving(**arguments):
    arguments |= {"dirpath": "shared", "filename": "best", "enable_version_counter": False}
    return {"callbacks": [{"name": "lightning.pytorch.callbacks:ModelCheckpoint", "args": arguments}]}


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("alone", [False, True])
def test_a_model_checkpoints_best_that_another_run_has_overwritten_is_refused(alone):
    run = train(PLAIN, saving(monitor="val/loss", save_weights_only=alone))
    assert loss(run, checkpoint="best") == min(series(run, "val/loss"))
    train(PLAIN, saving(monitor="val/loss", save_weights_only=alone), *OTHER)
    with pytest.raises(ConfigError, match="overwritten by another run"):
        run.test(checkpoint="best")


def test_the_first_releases_checkpoints_name_no_run_and_are_used(tmp_path):
    shutil.copytree(REPO / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    run = Run.open("runs/fixture/v0")
    for kind in ("best", "last"):
        loaded = run.load_model(checkpoint=kind).state_dict()
        assert_identical({f"model.{key}": each for key, each in loaded.items()}, weights(run, kind))
