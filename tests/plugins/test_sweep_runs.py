"""Sweeps that really train. Each pays for an import of torch, so each test asks several questions."""

import itertools
import json
import random
import signal
import statistics
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import ENGINE, PLAIN, REPO, assert_identical, series, train, wait_until, weights, zoo
from trainrig import ConfigError, Run
from trainrig_sweep import sweep

SWEPT = REPO / "tests" / "plugins" / "swept.py"
NOISY = {"model": zoo("Net", noisy=True), "data": PLAIN["data"] | {"train": zoo("Augmented")}}
BASE = PLAIN | NOISY | {"checkpoint": {"monitor": "val/loss", "every_steps": 2}}
FOLDER = Path("runs/t-sweep0")


def write_config(seconds, **more):
    config = BASE | {"callbacks": [{"name": f"{SWEPT}:Steps", "args": {"seconds": seconds}}]} | more
    Path("config.json").write_text(json.dumps(config))


def steps():
    return [line.split() for line in Path("steps").read_text().splitlines()] if Path("steps").exists() else []


def start(*arguments):
    with Path("output").open("ab") as output:
        return psutil.Popen([*ENGINE, "sweep", "config.json", *arguments], stdout=output, stderr=subprocess.STDOUT)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_until_it_ends(chance, most_steps, *arguments):
    """By turns the sweep's own process alone, and all of its processes. Returns how often."""
    for kills in itertools.count():
        wanted, process = len(steps()) + chance.randint(most_steps // 2, most_steps), start(*arguments, "--resume")
        wait_until(lambda: process.poll() is not None or len(steps()) >= wanted)  # noqa: B023
        time.sleep(chance.random() / 4)
        if process.poll() is not None:
            assert process.returncode == 0, Path("output").read_text()
            return kills
        family = [process, *process.children(recursive=True)]
        for each in chance.sample(family, len(family)) if kills % 2 else [process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        wait_until(lambda: all(map(is_gone, family)), 10)  # noqa: B023


def test_a_grid_killed_at_random_runs_each_point_once_to_the_weights_it_has_alone():
    write_config(0.04, max_epochs=3)
    grid = ["optimizer.args.lr=0.1,0.03,0.3", "model.args.hidden=4,8", "sweep.workers=2"]
    kills = kill_until_it_ends(random.Random(0), 36, *grid)
    assert kills >= 2
    runs = {tuple(run.config["sweep"]["trial"]["settings"].values()): run for run in Run.find("runs")}
    assert sorted(runs) == sorted(itertools.product([0.1, 0.03, 0.3], [4, 8])) and len(Run.find("runs")) == 6
    # A kill costs each of two workers the steps since a checkpoint that has reached the disk.
    assert len(steps()) <= 6 * 15 + kills * 2 * 4
    for (rate, hidden), run in runs.items():
        alone = train(BASE, "max_epochs=3", f"optimizer.args.lr={rate}", f"model.args.hidden={hidden}")
        assert_identical(weights(run), weights(alone))
        assert (run.status, run.history) == ("finished", alone.history)


def test_a_search_with_pruning_killed_at_random_leaves_no_trial_running_and_repeats_none():
    parameters = {"optimizer.args.lr": {"low": 1e-4, "high": 1, "log": True}, "model.args.hidden": [4, 8]}
    search = {"parameters": parameters, "repeats": {"seed": [1, 2]}, "trials": 13, "prune": "median", "workers": 2}
    write_config(0.005, max_epochs=3, sweep=search)
    assert kill_until_it_ends(random.Random(1), 200) >= 1
    trials = [json.loads(file.read_text()) for file in FOLDER.glob("trials/*.json")]
    assert len({json.dumps(trial["settings"]) for trial in trials}) == len(trials) == 13
    assert {run.status for run in Run.find("runs")} == {"finished"}
    ends = Counter(tuple(each["status"] for each in trial["outcomes"].values()) for trial in trials)
    assert set(ends) == {("finished", "finished"), ("pruned",)}
    for trial in (each for each in trials if each["pruned_at"]):
        run = Run.open(FOLDER / f"trial{trial['number']}-seed1")
        assert run.record["stages"][0]["ended_by"] == "pruned by median"
        assert len(series(run, "val/loss")) == trial["pruned_at"] < 3
    assert len(Run.find("runs")) == 13 + ends["finished", "finished"]


def test_failures_are_recorded_the_rest_go_on_and_no_trial_sees_another(engine):
    write_config(0, seed=-1, callbacks=[{"name": f"{SWEPT}:Mishap", "args": {"kind": "none"}}])
    grid = "callbacks.0.args.kind=raise,nan,exit,killed,killed_once,none"
    done = engine("sweep", "config.json", grid)
    assert done.status == 0
    assert "Trials: 4 failed, 2 finished" in done.out
    for words in ("ArithmeticError: [red]the planned fault\\x1b[2J", "exited with status 9", "killed 3 times"):
        assert words in done.out
    assert "Traceback" in (FOLDER / "logs/trial0.log").read_text()
    assert (Path("imports").read_text(), Path("exited-none").exists()) == ("once\n", True)
    assert_identical(weights(FOLDER / "trial4"), weights(FOLDER / "trial5"))  # So they share the seed that was drawn.

    Path("mended").touch()
    result = sweep("config.json", f"{grid},more", retry_failed=True)
    assert [trial.status for trial in result.trials] == ["finished"] * 7
    assert len({trial.mean for trial in result.trials}) == 1
    for change, words in [("max_epochs=3", "max_epochs: 2 -> 3"), ("sweep.mode=max", "sweep.mode: min -> max")]:
        assert words in engine("sweep", "config.json", f"{grid},more", change, "--resume").err
    assert "more has been tried" in engine("sweep", "config.json", grid, "--resume").err


def test_processes_share_a_sweep_a_signal_saves_it_and_a_trial_may_have_ranks():
    write_config(0.1)
    grid = ["devices=1,2", "optimizer.args.lr=0.1,0.2", "data.batch_size=4", "--resume"]
    one, other = start(*grid), start(*grid)
    wait_until(lambda: len({launcher for _, _, launcher in steps()}) == 2)
    one.send_signal(signal.SIGTERM)
    assert (one.wait(), other.wait()) == (143, 0), Path("output").read_text()
    assert "run the same command with --resume" in Path("output").read_text()
    counts = Counter(version for version, _, _ in steps())
    assert counts == {"trial0": 20, "trial1": 20, "trial2": 10, "trial3": 10}  # The other took over, and lost no step.
    assert [path.name for path in Path("runs").iterdir()] == ["t-sweep0"]
    assert Run.open(FOLDER / "trial3").record["hardware"]["processes"] == 2


def test_the_cross_validation_example_gives_a_mean_a_spread_and_a_config_that_repeats_the_best(engine):
    result = sweep(REPO / "docs/examples/search/folds.yaml", "max_epochs=2", "model.args.hidden=2,64")
    best = result.best
    assert (best.settings, result.metric, result.mode) == ({"model.args.hidden": 64}, "val/loss", "min")
    assert [[run.config["data"][part]["args"]["fold"] for part in ("train", "val")] for run in best.runs] == [
        [fold, fold] for fold in range(5)
    ]
    losses = [min(series(run, "val/loss")) for run in best.runs]
    assert (best.mean, best.spread) == pytest.approx((statistics.mean(losses), statistics.stdev(losses)))
    assert_identical(weights(train(result.config)), weights(best.runs[0]))
    listed = json.loads(engine("runs", result.folder, "--mean-over", "fold", "--sort", "val/loss", "--json").out)
    assert [each["best"]["value"] for each in listed] == pytest.approx([best.mean, result.trials[0].mean])


def test_a_wrong_argument_at_the_last_point_shows_before_any_trains():
    with pytest.raises(ConfigError, match=r"(?s)momentum.*With optimizer.name=adamw"):
        sweep(PLAIN, {"sweep": {"parameters": {"optimizer.name": ["sgd", "adamw"], "optimizer.args.momentum": [0.9]}}})
    assert not Path("runs").exists()


def test_a_lightning_cli_project_is_swept_and_a_mistyped_metric_loses_nothing():
    sources = [REPO / "docs/examples/lightning_cli/config.yaml", "trainer.max_epochs=1", "data.batch_size=64,512"]
    with pytest.raises(ConfigError, match=r"'val_acuracy' is never logged\. Did you mean 'val_accuracy'"):
        sweep(*sources, "sweep.metric=val_acuracy")
    [first] = Run.find("runs")
    saved = (first.folder / "checkpoints/last.ckpt").stat().st_mtime_ns
    result = sweep(*sources, "sweep.metric=val_accuracy", resume=True)
    assert (first.folder / "checkpoints/last.ckpt").stat().st_mtime_ns == saved
    assert (result.mode, result.best.settings) == ("max", {"data.batch_size": 64})
    assert [trial.runs[0].config["data"]["module"]["args"]["batch_size"] for trial in result.trials] == [64, 512]
