"""A run, a parent and a base are known by id or content: not by where they lie, nor by what the clock said."""

import json
import os
import pickle
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import zoo as models
from resuming import interrupted
from support import LIT, PLAIN, assert_identical, record, series, train, weights
from trainrig import ConfigError, Engine, Run, RunFailed

SHORT = [PLAIN, "max_epochs=1"]


def set_clock(monkeypatch, seconds):
    class Shifted(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(seconds=seconds)

    monkeypatch.setattr("trainrig._stages.resume_point.datetime", Shifted)


def versions(name="runs/t"):
    return sorted(each.name for each in Path(name).iterdir())


def test_a_run_that_is_made_later_is_newer_whatever_the_clock_says(monkeypatch):
    for seconds, version in [(3600, "b"), (-120, "a"), (-7200, "v0"), (0, "0")]:
        set_clock(monkeypatch, seconds)
        train(*SHORT, {"version": version})
        assert Run.open("runs/t").folder.name == version
    assert [run.folder.name for run in Run.find()] == ["b", "a", "v0", "0"]
    assert train(PLAIN, resume=True).folder.name == "0"


def test_a_copy_that_is_trained_on_becomes_another_run_and_a_moved_folder_stays_the_same():
    first = record(train(*SHORT))["id"]
    shutil.copytree("runs/t/v0", "runs/t/backup")
    shutil.copytree("runs", "copied")
    run = train(PLAIN, resume=True)
    assert (run.folder.name, record(run)["id"]) == ("v0", first)
    copies = [train(PLAIN, "version=backup", resume=True), train(PLAIN, "work_dir=copied", "version=v0", resume=True)]
    assert len({first, *(record(each)["id"] for each in copies)}) == 3
    for copy in copies:
        assert_identical(weights(copy), weights(run))
        assert copy.validate() == run.validate()
    shutil.copytree("runs", "elsewhere")  # As a move between two disks does.
    for name in ("runs", "elsewhere/t/backup"):
        shutil.rmtree(name)
    assert record(train(PLAIN, "work_dir=elsewhere", "max_epochs=3", resume=True))["id"] == first


def test_training_a_copy_made_of_hard_links_leaves_the_original_as_it_was():
    folder = train(*SHORT, "loggers=[csv]").folder
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    shutil.copytree("runs", "linked", copy_function=os.link)
    train(PLAIN, "loggers=[csv]", "work_dir=linked", resume=True)
    assert {file: file.read_bytes() for file in before} == before


def test_links_and_copies_count_once_in_a_mean(engine):
    losses = [train(*SHORT, f"seed={seed}").metrics["val/loss"] for seed in (1, 2)]
    Path("runs/t/best").symlink_to("v0")
    Path("runs/alias").symlink_to("t")
    assert [run.folder.name for run in Run.find()] == ["v0", "v1"]
    shutil.copytree("runs/t/v1", "runs/t/kept")
    (mean,) = json.loads(engine("runs", "--mean-over", "seed", "--json").out)
    assert len(mean["runs"]) == 2 and mean["metrics"]["val/loss"] == pytest.approx(sum(losses) / 2)


def test_a_run_object_does_not_answer_for_another_that_has_taken_its_folder():
    run = train(*SHORT)
    shutil.rmtree("runs")
    train(*SHORT, "seed=9")
    for use in (lambda: run.metrics, lambda: run.history, run.test, run.load_model):
        with pytest.raises(ConfigError, match="now holds another run"):
            use()


@pytest.mark.parametrize("given", ["t/v0/checkpoints/last.ckpt", "t/v0", "t"])
def test_a_branch_is_found_again_after_its_work_dir_has_moved(engine, config_file, given):
    train(*SHORT)
    assert engine("train", config_file, "--from", f"runs/{given}", "--resume").status == 0
    os.rename("runs", "moved")
    for config in ([config_file, "work_dir=moved"], ["max_epochs=2"]):
        assert "v1 has already finished" in engine("train", *config, "--from", f"moved/{given}", "--resume").out
    assert versions("moved/t") == ["v0", "v1"] and not Path("runs").exists()
    assert Run.open("moved/t/v1").parent.folder == Path("moved/t/v0").resolve()


def test_a_checkpoint_outside_its_run_is_known_by_its_content():
    shutil.copy(train(*SHORT).folder / "checkpoints/last.ckpt", "one.ckpt")
    shutil.copy(train(*SHORT, "seed=4").folder / "checkpoints/last.ckpt", "other.ckpt")
    branch = Engine.from_config(PLAIN, "seed=null", "name=b")
    assert branch.train(True, parent="one.ckpt").folder.name == "v0"
    os.rename("one.ckpt", "renamed.ckpt")
    os.rename("other.ckpt", "one.ckpt")
    assert [branch.train(True, parent=each).folder.name for each in ("renamed.ckpt", "one.ckpt")] == ["v0", "v1"]


@pytest.mark.parametrize("given", ["runs/base/v0/checkpoints/last.ckpt", "runs/base/v0", "runs/base"])
def test_a_parent_that_was_trained_anew_gets_a_new_branch_and_one_that_is_gone_is_not_missed(given):
    branch, found = Engine.from_config(PLAIN, "seed=null"), []
    for seed in (1, 2):
        train(*SHORT, "name=base", f"seed={seed}")
        found.append(branch.train(True, parent=given))
        shutil.rmtree("runs/base")
    assert [(run.folder.name, record(run)["seed"], run.parent) for run in found] == [("v0", 1, None), ("v1", 2, None)]
    assert branch.train(True, parent=given).folder == found[1].folder


@pytest.mark.parametrize("given", ["runs/{}/v0", "runs/{}", "runs/{}/v0/checkpoints/last.ckpt"])
def test_a_stage_that_has_begun_goes_on_without_its_start_from_or_with_its_new_place(given):
    train(*SHORT, "name=base", "seed=1")
    train(*SHORT, "name=other", "seed=2")
    old, new, other = (f"start_from={given.format(name)}" for name in ("base", "moved", "other"))
    whole = train(PLAIN, old, "max_epochs=3", "name=whole")
    train(*SHORT, old)
    os.rename("runs/base", "runs/moved")
    with pytest.raises(ConfigError, match="start_from: there is no file or run"):
        train(PLAIN, old)
    with pytest.raises(ConfigError, match="cannot be resumed with these changes"):
        train(PLAIN, other, resume=True)
    run = train(PLAIN, old, resume=True)
    longer = Engine.from_config(PLAIN, new, "max_epochs=3")
    assert longer.destination(resume=True) == run.folder
    assert_identical(weights(longer.train(parent=run)), weights(whole))
    assert_identical(weights(train(PLAIN, new, "max_epochs=3", "version=v0", resume=True)), weights(whole))


def test_a_later_stages_missing_start_from_is_refused_before_a_resume_trains(tmp_path):
    torch.save(models.Net().state_dict(), "base.pt")
    sources = interrupted(tmp_path, PLAIN, {"stages": [{}, {"start_from": "base.pt"}]})
    os.remove("base.pt")
    with pytest.raises(ConfigError, match=r"stages\[1].start_from: there is no file"):
        train(*sources, resume=True)
    assert record(Path("runs/t/v0"))["step"] == 7


def test_trained_only_takes_a_new_path_whose_weights_fit_and_no_other():
    for name in ("base", "other"):
        torch.save((state := models.Net().state_dict()), f"{name}.pt")
        safetensors.torch.save_file(state, f"{name}.safetensors")
    sources = [PLAIN, "freeze=[backbone]", "checkpoint.trained_only=true"]
    whole = train(*sources, "start_from=base.pt", "name=whole")
    train(*sources, "start_from=base.pt", "max_epochs=1")
    os.remove("base.pt")
    for path, problem in [("base.pt", "there is no file"), ("other.pt", "other base weights")]:
        with pytest.raises(ConfigError, match=problem):
            train(*sources, f"start_from={path}", resume=True)
    assert_identical(weights(train(*sources, "start_from=base.safetensors", resume=True)), weights(whole))


class KeepsLittle(models.Lit):
    def __init__(self):
        super().__init__()
        self.strict_loading, self.base = False, torch.nn.Parameter(torch.randn(3), requires_grad=False)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["base"]


def test_weights_that_a_checkpoint_leaves_out_do_not_come_from_a_replaced_file():
    torch.save(KeepsLittle().state_dict(), "base.pt")
    sources = [LIT, {"model": KeepsLittle, "start_from": "base.pt"}]
    run = train(*sources, "max_epochs=1")
    os.rename("base.pt", "moved.pt")
    torch.save(KeepsLittle().state_dict(), "base.pt")
    for use in (run.load_model, lambda: train(*sources, resume=True)):
        with pytest.raises(ConfigError, match="has other weights than the run started from"):
            use()
    os.replace("moved.pt", "base.pt")
    assert run.load_model().base.equal(torch.load("base.pt")["base"])


@pytest.mark.parametrize("name", ["base.ckpt", "base.pt", "folder/pytorch_model.bin"])
def test_weights_that_fail_their_checksum_are_not_started_from(name):
    state, file = models.Net().state_dict(), Path(name)
    file.parent.mkdir(exist_ok=True)
    torch.save(state, file)
    data = bytearray(file.read_bytes())
    data[data.index(next(iter(state.values())).numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(ConfigError, match="fails its checksum"):
        train(*SHORT, f"start_from={file.parts[0]}")
    assert not Path("runs").exists()


def test_weights_that_were_saved_without_checksums_still_load():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state := models.Net().state_dict(), "bare.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(state, "legacy.ckpt", _use_new_zipfile_serialization=False)
    legacy = {"path": "legacy.ckpt"}
    try:
        torch.load("legacy.ckpt", weights_only=True)
    except pickle.UnpicklingError:  # Newer versions of torch refuse.
        with pytest.raises(ConfigError, match=r"from before torch 1\.6.*unsafe: true"):
            train(*SHORT, {"start_from": legacy})
        legacy["unsafe"] = True
    assert_identical(*(weights(train(*SHORT, {"start_from": each})) for each in ("bare.pt", legacy)))


class Curve(models.Lit):
    def validation_step(self, batch, index):
        self.log("score", [1.0, 0.2, 0.9][self.current_epoch], batch_size=1)


def test_runs_are_compared_by_the_best_that_their_own_model_checkpoint_has_kept(engine):
    keeper = {"name": f"{ModelCheckpoint.__module__}:ModelCheckpoint", "args": {"monitor": "score"}}
    sources = [LIT, {"model": Curve, "callbacks": [keeper]}]
    train(*sources)
    os.rename("runs", "moved")
    run = train(*sources, "work_dir=moved", "max_epochs=3", resume=True)
    assert series(run, "score")[-1] == pytest.approx(0.9)
    assert run.kept_scores == {"score": {"mode": "min", "value": pytest.approx(0.2)}}
    assert [file.name for file in run.folder.glob("model_checkpoints/*/*")] == ["epoch=1-step=10.ckpt"]
    assert len(json.loads(engine("runs", "moved", "--where", "score<0.5", "--json").out)) == 1


class Swaps(torch.utils.data.TensorDataset):
    """Puts a copy of the run's folder in its place, as restoring a backup does."""

    def __getitem__(self, index):
        if Path("runs/t/v0/checkpoints/last.ckpt").exists() and not Path("old").exists():
            os.rename("runs", "old")
            shutil.copytree("old", "runs")
        return super().__getitem__(index)


def test_a_run_whose_folder_is_replaced_by_a_copy_stops_and_the_copy_resumes():
    data = {"data": {"train": Swaps(*models.points().tensors)}, "checkpoint": {"background": False}}
    with pytest.raises(RunFailed, match="no longer this process's"):
        train(PLAIN, data, "max_epochs=3")
    assert train(PLAIN, data, "max_epochs=3", resume=True).history == train(PLAIN, data, "max_epochs=3").history


def labelled(label: str):
    return models.points()


def test_runs_that_had_other_values_in_a_variable_share_no_mean(engine, monkeypatch):
    data = {"data": {"train": {"name": f"{__file__}:labelled", "args": {"label": "${env:KIND}"}}}}
    for seed, kind in enumerate(["first kind", "first kind", "second kind"]):
        monkeypatch.setenv("KIND", kind)
        train(*SHORT, data, f"seed={seed}")
    out = engine("runs", "--mean-over", "seed", "--json").out
    assert [len(each["runs"]) for each in json.loads(out)] == [2, 1] and "first kind" not in out


def test_a_start_from_on_another_drive_does_not_stop_an_evaluation(monkeypatch):
    def relpath(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    torch.save(models.Net().state_dict(), "base.pt")
    run = train(*SHORT, "start_from=base.pt")
    monkeypatch.setattr(os.path, "relpath", relpath)
    assert run.validate()["val/loss"] == run.metrics["val/loss"]


def test_a_branch_of_a_copy_goes_beside_the_copy(engine):
    train(*SHORT)
    shutil.copytree("runs", "copied")
    assert engine("train", "--from", "copied/t/v0", "max_epochs=2").status == 0
    assert (versions(), versions("copied/t")) == (["v0"], ["v0", "v1"])


def test_a_branch_in_a_copied_project_does_not_train_the_originals_code(engine):
    Path("one").mkdir()
    Path("one/net.py").write_text("import torch\n\ndef net():\n    return torch.nn.Linear(6, 3)\n")
    Path("one/c.json").write_text(json.dumps(PLAIN | {"model": "net.py:net"}))
    train("one/c.json", "max_epochs=1", "work_dir=one/runs")
    shutil.copytree("one", "two")
    result = engine("train", "--from", "two/runs/t/v0", "max_epochs=2")
    assert result.status == 2 and "Give the config of the project that is meant" in result.err
    assert engine("train", "two/c.json", "work_dir=two/runs", "--from", "two/runs/t/v0").status == 0
    assert (versions("one/runs/t"), versions("two/runs/t")) == (["v0"], ["v0", "v1"])
