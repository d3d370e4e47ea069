import json

import pytest
from lightning.pytorch import Trainer

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, record, train, weights, zoo
from trainrig import ConfigError, Engine, Interrupted, Run, RunFailed, enable

LISTENER = """
import json, torch
from trainrig import hookimpl

def note(*event):
    with open("events.jsonl", "a") as file:
        print(json.dumps(event), file=file)

@hookimpl
def trainrig_run_started(run):
    note("run", run.version, run.resumed_step)

@hookimpl
def trainrig_stage_started(stage):
    note("stage", stage)

@hookimpl
def trainrig_metrics_logged(run, row):
    note("row", row)

@hookimpl
def trainrig_checkpoint_saved(run, path, step):
    note("saved", path.name, step, torch.load(path)["trainrig"]["step"])

@hookimpl
def trainrig_run_ended(run, status, error):
    note("ended", status, json.loads((run.folder / "run.json").read_text())["status"], type(error).__name__)
"""
TWO_STAGES = {"stages": [{"name": "a"}, {"name": "b"}]}


@pytest.fixture
def plugin(tmp_path):
    def write(name, code):
        (tmp_path / f"{name}.py").write_text(f"from trainrig import *\n{code}")
        return f"{name}.py"

    return write


@pytest.fixture
def events(tmp_path):
    def read(*kinds):
        lines = (tmp_path / "events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event[0] in kinds]

    return read


def ending_at(step):
    return f"@hookimpl\ndef trainrig_metrics_logged(row):\n    return 'pruned' if row['step'] == {step} else None"


def test_a_listener_hears_a_whole_run_in_order(plugin, events):
    run = train(PLAIN, TWO_STAGES, {"plugins": [plugin("listener", LISTENER)]})
    assert [row for _, row in events("row")] == run.history
    assert events("run", "stage", "saved", "ended") == [
        ["run", "v0", 0],
        ["stage", "a"],
        *(["saved", "last.ckpt", step, step] for step in (5, 10)),
        ["stage", "b"],
        *(["saved", "last.ckpt", step, step] for step in (15, 20)),
        ["ended", "finished", "finished", "NoneType"],
    ]


@pytest.mark.parametrize(
    ("how", "stop", "status", "error", "step"),
    [
        ("SIGTERM", Interrupted, "interrupted", "NoneType", 13),
        ("raise", ArithmeticError, "failed", "ArithmeticError", 10),
    ],
)
def test_it_hears_how_each_process_ends_and_where_the_next_resumes(
    plugin, events, tmp_path, how, stop, status, error, step
):
    sources = [PLAIN, TWO_STAGES, {"plugins": [plugin("listener", LISTENER)], "callbacks": [zoo("Fault", fuse="fuse")]}]
    models.arm(tmp_path / "fuse", 13, how)
    with pytest.raises(stop):
        train(*sources)
    train(*sources, resume=True)
    assert events("run", "ended")[1:3] == [["ended", status, status, error], ["run", "v0", step]]
    assert events("stage") == [["stage", name] for name in "abb"]


def test_a_check_and_a_trial_fire_nothing(plugin, events, tmp_path):
    settings = {"plugins": [plugin("listener", LISTENER)]}
    Engine.from_config(PLAIN, settings).check()
    assert not (tmp_path / "events.jsonl").exists()
    code = "def tries(stage, options): stage.trial(4, 2)\n@hookimpl\ndef trainrig_callbacks():\n"
    code += "    return Component('tries', 'lightning:Callback', prepare='tries.py:tries')"
    run = train(PLAIN, {"plugins": ["listener.py", plugin("tries", code)], "callbacks": ["tries"]})
    assert (len(events("run", "stage")), len(events("row"))) == (2, len(run.history))


@pytest.mark.parametrize("base", [PLAIN, LIT], ids=["plain", "lightning"])
@pytest.mark.parametrize("step", [3, 5, 10])
def test_a_reason_ends_the_whole_run_saved_and_finished(plugin, capsys, base, step):
    sources = [base, TWO_STAGES, {"plugins": [plugin("pruner", ending_at(step))]}, "trainer.min_epochs=2"]
    run = train(*sources)
    assert (run.status, run.history[-1]["step"], checkpoint(run)["trainrig"]["step"]) == ("finished", step, step)
    assert [stage["ended_by"] for stage in record(run)["stages"]] == ["pruned", None]
    assert "a, pruned" in capsys.readouterr().out
    assert_identical(weights(run), weights(train(base, f"max_steps={step}", "name=short")))
    assert train(*sources, resume=True).history == Run.open(run.folder).history
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    "fault",
    [
        "@hookimpl\ndef trainrig_metrics_logged(row):\n    raise KeyError('boom')",
        "@hookimpl\ndef trainrig_metrics_logged(row):\n    raise SystemExit('boom')",
        "@hookimpl(wrapper=True)\ndef trainrig_metrics_logged(row):\n    raise KeyError('boom')\n    yield",
        "@hookimpl(wrapper=True)\ndef trainrig_metrics_logged(row):\n    yield\n    raise KeyError('boom')",
    ],
)
def test_a_listener_that_raises_is_reported_once_and_harms_no_other(plugin, events, caplog, fault):
    run = train(PLAIN, {"plugins": [plugin("faulty", fault), plugin("listener", LISTENER)]})
    assert (run.status, len(events("row"))) == ("finished", 10)
    assert caplog.text.count("The plugin faulty failed in trainrig_metrics_logged") == 1


def test_tryfirst_and_wrappers_work_across_plugins(plugin):
    first = ending_at(2).replace("@hookimpl", "@hookimpl(tryfirst=True)").replace("pruned", "first")
    run = train(PLAIN, {"plugins": [plugin("pruner", ending_at(2)), plugin("first", first)]})
    assert record(run)["stages"][0]["ended_by"] == "first"
    veto = "@hookimpl(wrapper=True)\ndef trainrig_metrics_logged():\n    yield\n    return []"
    assert record(train(PLAIN, {"plugins": ["pruner.py", plugin("veto", veto)]}))["step"] == 10


def test_a_wrapper_can_change_the_components_of_other_plugins(plugin):
    code = "import dataclasses\n@hookimpl(wrapper=True)\ndef trainrig_optimizers():\n    found = yield\n"
    code += "    return [[dataclasses.replace(c, name=f'my_{c.name}') for c in each] for each in found]"
    run = train(PLAIN, {"plugins": [plugin("renames", code)], "optimizer": {"name": "my_sgd", "args": {"lr": 0.1}}})
    assert_identical(weights(run), weights(train(PLAIN)))


def test_it_hears_the_end_of_a_run_that_was_killed_just_after_its_last_checkpoint(plugin, events):
    sources = [PLAIN, {"plugins": [plugin("listener", LISTENER)], "loggers": ["csv"]}]
    run = train(*sources)
    finished, table = record(run), (run.folder / "metrics.csv").read_text()
    (run.folder / "run.json").write_text(json.dumps(finished | {"status": "running", "metrics": {}}))
    for _ in range(2):
        train(*sources, resume=True)
    assert events("run", "ended")[2:] == [["run", "v0", 10], ["ended", "finished", "finished", "NoneType"]]
    assert (record(run), (run.folder / "metrics.csv").read_text()) == (finished, table)


TESTER = "@hookimpl\ndef trainrig_run_ended(run):\n    Run.open(run.folder).test()"


def test_a_listener_can_test_the_run_that_has_just_ended(plugin, caplog):
    assert "test/loss" in train(PLAIN, {"plugins": [plugin("tester", TESTER)]}).metrics
    assert "another process" not in caplog.text


def test_on_several_ranks_it_is_refused_instead_of_waiting_for_the_others(plugin, capfd):
    assert train(PLAIN, {"plugins": [plugin("tester", TESTER)]}, "devices=2").status == "finished"
    assert "this needs all 2 ranks" in capfd.readouterr().err


ALARM = "@hookimpl\ndef trainrig_run_ended(run, status, error):\n"
ALARM += "    print(status, run.version or 'new', type(error).__name__, file=open('alarms', 'a'), flush=True)"
DATA = "import os, zoo\ndef rows():\n    if os.path.exists('down'): raise ConnectionError\n    return zoo.points()"


def test_it_hears_once_of_a_failure_before_the_first_batch(plugin, tmp_path):
    sources = [PLAIN, {"plugins": [plugin("alarm", ALARM)], "data": {"train": f"{plugin('source', DATA)}:rows"}}]
    train(*sources)
    (tmp_path / "down").touch()
    for resume in (True, False):
        with pytest.raises(ConnectionError):
            train(*sources, "max_epochs=4", resume=resume)
    (tmp_path / "down").unlink()
    for more in ("start_from=gone.ckpt", "data.batch_size=99 data.drop_last=true"):
        with pytest.raises(ConfigError):
            train(*sources, *more.split())
    heard = [line.split() for line in (tmp_path / "alarms").read_text().splitlines()]
    assert heard[:3] == [["finished", "v0", "NoneType"], *(["failed", x, "ConnectionError"] for x in ("v0", "new"))]
    assert [(status, error) for status, _, error in heard[3:]] == [("failed", "ConfigError")] * 2


def test_a_scripts_resume_that_fails_in_its_data_is_no_success(plugin, tmp_path):
    class Down(models.Data):
        def setup(self, stage):
            super().setup(stage)
            if (tmp_path / "down").exists():
                raise ConnectionError

    def fit(epochs):
        with enable(plugins=[plugin("alarm", ALARM)], resume=True):
            Trainer(accelerator="cpu", max_epochs=epochs).fit(models.Lit(), Down())

    fit(1)
    (tmp_path / "down").touch()
    with pytest.raises(ConnectionError):
        fit(2)
    assert (tmp_path / "alarms").read_text() == "finished v0 NoneType\nfailed v0 ConnectionError\n"


def test_it_hears_that_the_first_rank_was_killed(plugin, tmp_path):
    models.arm(tmp_path / "fuse", 2, "SIGKILL")
    with pytest.raises(RunFailed):
        train(PLAIN, {"plugins": [plugin("alarm", ALARM)], "callbacks": [zoo("Fault", fuse="fuse")]}, "devices=2")
    assert (tmp_path / "alarms").read_text() == "failed v0 RunFailed\n"


def test_it_hears_once_of_a_script_that_fails_before_or_in_its_fit(plugin, tmp_path):
    settings = {"plugins": [plugin("alarm", ALARM)]}
    with pytest.raises(ConnectionError), enable(**settings):
        raise ConnectionError
    with pytest.raises(SystemExit), enable(**settings):
        raise SystemExit(0)
    models.arm(tmp_path / "fuse", 2, "raise")
    with pytest.raises(ArithmeticError), enable(**settings):
        Trainer(accelerator="cpu", max_epochs=1, callbacks=[models.Fault("fuse")]).fit(models.Lit(), models.Data())
    assert (tmp_path / "alarms").read_text() == "failed new ConnectionError\nfailed v0 ArithmeticError\n"
