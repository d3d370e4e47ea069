"""A sweep names the trial that won, from one base and in a folder that is still its own."""

import json
import os
import shutil
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from support import ENGINE, LIT, PLAIN, REPO, train, wait_until, weights
from trainrig import ConfigError, Lock, Run, RunFailed
from trainrig_sweep import sweep

SWEPT = REPO / "tests" / "plugins" / "swept.py"
SHORT = PLAIN | {"max_epochs": 1}
FOLDER = Path("runs/t-sweep0")


def callback(name, **args):
    return {"callbacks": [{"name": f"{SWEPT}:{name}", "args": args}]}


def start(config, *arguments, **variables):
    (file := Path(f"config{len(list(Path().glob('config*')))}.json")).write_text(json.dumps(config))
    command = [*ENGINE, "sweep", file, *arguments]
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def test_all_trials_start_from_the_weights_that_the_first_did_or_the_sweep_stops():
    base = weights(train(SHORT, "name=base", "seed=1"))["model.backbone.0.weight"]
    config = SHORT | {"start_from": "runs/base", "freeze": ["backbone"]}
    sweep(config, "optimizer.args.lr=0.1,0.2")
    train(SHORT, "name=base", "seed=2")
    result = sweep(config, "optimizer.args.lr=0.1,0.2,0.3", resume=True)
    assert [weights(each.runs[0])["model.backbone.0.weight"].equal(base) for each in result.trials] == [True] * 3
    shutil.rmtree("runs/base")
    train(SHORT, "name=base", "seed=3")
    with pytest.raises(ConfigError, match="no longer has the weights that the earlier trials started from"):
        sweep(config, "optimizer.args.lr=0.1,0.2,0.3,0.4", resume=True)
    assert not (FOLDER / "trial3").exists()
    with pytest.raises(ConfigError, match=r"is a sweep.* No trial is training.*--resume"):
        Run.open(FOLDER)


def test_the_winner_is_the_best_that_a_model_checkpoint_has_kept_and_the_folder_stands_for_it():
    keeper = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "cost"}}
    config = LIT | {"max_epochs": 3, "callbacks": [{"name": f"{SWEPT}:Curve", "args": {"values": []}}, keeper]}
    result = sweep(config, "callbacks.0.args.values=[1,0.75,0.5],[1,0.25,2],[1,0.75,0.625]")
    assert (result.metric, result.best.number, [each.mean for each in result.trials]) == ("cost", 1, [0.5, 0.25, 0.625])
    os.rename(FOLDER / "trial1", FOLDER / "renamed")
    shutil.copytree(FOLDER / "trial2", FOLDER / "trial1")
    assert Run.open(FOLDER).folder.name == "renamed"
    shutil.rmtree(FOLDER / "renamed")
    with pytest.raises(ConfigError, match="was trial1, which is gone"):
        Run.open(FOLDER)


def test_a_live_sweep_names_its_live_trials_and_stops_when_another_takes_its_folder(engine):
    grid = "optimizer.args.lr=0.1,0.2"
    sweep(SHORT, grid, "work_dir=other")
    with start(PLAIN | callback("Steps", seconds=0.5), grid, "max_epochs=30") as first:
        try:
            wait_until(Path("steps").exists)
            said = engine("status", FOLDER).err
            assert "Training now: trial0." in said and "--resume" not in said
            before = {file.relative_to("other"): file.read_bytes() for file in Path("other").rglob("*.json*")}
            os.rename("runs", "gone")
            os.rename("other", "runs")
            assert first.wait(60) == 1 and "deleted or moved" in first.stderr.read()
        finally:
            first.kill()
    assert {file.relative_to("runs"): file.read_bytes() for file in Path("runs").rglob("*.json*")} == before


def test_a_full_disk_stops_the_sweep_and_a_resume_leaves_no_trial_out():
    config, grid = SHORT | callback("FullDisk"), "optimizer.args.lr=0.1,0.2,0.3"
    Path("full").touch()
    with pytest.raises(RunFailed, match=r"(?s)trial1: No space left on device.*--resume"):
        sweep(config, grid)
    assert not (FOLDER / "trial2").exists()
    os.remove("full")
    assert [each.status for each in sweep(config, grid, resume=True).trials] == ["finished"] * 3


@pytest.mark.parametrize("flock", ["None", "(_ for _ in ()).throw(OSError(errno.ENOLCK, 'No locks available'))"])
def test_two_processes_train_each_trial_once_where_flock_keeps_nobody_out(flock):
    plugin = "API_VERSION = 1\n@trainrig.hookimpl\ndef trainrig_run_started(): pass\n"  # Each process imports one.
    Path("mount.py").write_text(f"import errno, fcntl, trainrig\nfcntl.flock = lambda *_: {flock}\n{plugin}")
    config = SHORT | callback("Steps", seconds=0.1) | {"plugins": ["mount.py"], "version": "s"}
    processes = [start(config, "optimizer.args.lr=0.1,0.2,0.3", "--resume") for _ in range(2)]
    errors = [each.communicate()[1] for each in processes]
    assert [each.returncode for each in processes] == [0, 0], errors
    taken = Counter(tuple(line.split()[:2]) for line in Path("steps").read_text().splitlines())
    assert len(taken) == 15 and set(taken.values()) == {1}


def test_a_trial_that_a_machine_had_when_it_went_is_trained_once_its_lease_has_run_out(monkeypatch):
    monkeypatch.setattr("trainrig._folder.locks._LEASE_SECONDS", 1)
    monkeypatch.setattr("trainrig_sweep._coordinator._SECONDS_FOR_OTHERS", 0)
    sweep(SHORT, "optimizer.args.lr=0.1,0.2")
    with Lock(FOLDER / "locks/trial2.lock"):
        lease = (FOLDER / "locks/trial2.lease").read_text()
    (FOLDER / "locks/trial2.lease").write_text(lease.replace(socket.gethostname(), "another-node"))
    result = sweep(SHORT, "optimizer.args.lr=0.1,0.2,0.3", resume=True)
    assert result.status == "finished" and len(result.trials) == 3


def test_a_resume_sends_what_an_outage_kept_from_the_trials_loggers(caplog):
    config, grid = SHORT | {"loggers": [f"{SWEPT}:Service"]}, "optimizer.args.lr=0.1,0.2"
    Path("down").touch()
    before = sweep(config, grid)
    assert "lacks a part of 2 of the runs" in caplog.text and not list(Path().glob("sent-*"))
    os.remove("down")
    assert [each.scores for each in sweep(config, grid, resume=True).trials] == [each.scores for each in before.trials]
    assert [Path(f"sent-trial{number}").read_text() for number in (0, 1)] == ["12345"] * 2
