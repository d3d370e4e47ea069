"""A stranger's installed plugin, with a command, a section, a loss and a listener for every event."""

import json
import os
import subprocess
import sys

import pytest

from support import ENGINE, PLAIN, record, series, train
from trainrig import Run, testing

STRANGER = """
import json, os

class Budget(Options):
    steps: int

class Scale(Options):
    scale: float

def scaled(output, target, scale):
    import torch
    return scale * torch.nn.functional.cross_entropy(output, target)

def launch(config: str, devices: int = 1):
    run = Engine.from_config(config, f"devices={devices}", f"data.batch_size={8 // devices}").train()
    print("budget:", run.config["budget"]["steps"], run.status)

def note(run, *event):
    with (run.folder / "events.jsonl").open("a") as file:
        print(json.dumps([int(os.environ.get("RANK", 0)), *event]), file=file)

@hookimpl
def trainrig_commands():
    return [Command("launch", "plugin_stranger:launch", "Trains on a budget")]

@hookimpl
def trainrig_sections():
    return [Section("budget", Budget, "When to give up")]

@hookimpl
def trainrig_losses():
    return [Component("scaled", "plugin_stranger:scaled", Scale)]

@hookimpl
def trainrig_run_started(run):
    note(run, "run", run.config["budget"])

@hookimpl
def trainrig_stage_started(run, stage):
    note(run, "stage", stage)

@hookimpl
def trainrig_metrics_logged(run, row):
    note(run, "row", row["step"])
    return "out of budget" if row["step"] == run.config["budget"]["steps"] else None

@hookimpl
def trainrig_checkpoint_saved(run, path, step):
    note(run, "saved", step, path.is_file())

@hookimpl
def trainrig_run_ended(run, status, error):
    note(run, "ended", status)
"""
STAGES = {"stages": [{"name": name, "max_epochs": 1} for name in "abc"]}


@pytest.mark.parametrize("ranks", [1, 2])
def test_all_that_it_adds_works(install, tmp_path, ranks):
    twice_the_rate = train(PLAIN, STAGES, "name=reference", "optimizer.args.lr=0.2")
    site = install("stranger", STRANGER)
    own = {"loss": {"name": "scaled", "args": {"scale": 2}}, "budget": {"steps": 7}}
    (tmp_path / "c.json").write_text(json.dumps(PLAIN | STAGES | own))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    command = [*ENGINE, "launch", "c.json", "--devices", str(ranks)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=400)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "budget: 7 finished"), done.stderr

    run = Run.open("runs/t")
    assert record(run)["hardware"]["processes"] == ranks
    assert [stage["ended_by"] for stage in record(run)["stages"]] == ["max_epochs", "out of budget", None]
    expected = [2 * loss for loss in series(twice_the_rate, "train/loss")[:7]]
    assert series(run, "train/loss") == pytest.approx(expected, rel=1e-4)
    events = [json.loads(line) for line in (run.folder / "events.jsonl").read_text().splitlines()]
    assert {event.pop(0) for event in events} == {0}
    assert events == [
        ["run", {"steps": 7}],
        ["stage", "a"],
        *(["row", step] for step in range(1, 6)),
        ["saved", 5, True],
        ["stage", "b"],
        *(["row", step] for step in (6, 7)),
        ["saved", 7, True],
        ["ended", "finished"],
    ]


def test_the_check_of_listeners_fails_on_one_that_raises(install):
    install("sound", "@hookimpl\ndef trainrig_run_started():\n    pass")
    install("faulty", "@hookimpl\ndef trainrig_run_started():\n    raise KeyError('boom')")
    testing.check_listener("sound")
    for plugin, complaint in (("faulty", "failed in trainrig_run_started"), ("absent", "No plugin called absent")):
        with pytest.raises(AssertionError, match=complaint):
            testing.check_listener(plugin)
