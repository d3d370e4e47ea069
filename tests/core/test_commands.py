import json
from pathlib import Path

import numpy as np
import pytest
import torch

from support import PLAIN, record, train
from trainrig import Run
from trainrig._folder.locks import locked
from trainrig._ranks.devices import cgroup_headroom


def test_the_starter_trains_tests_and_predicts(engine, tmp_path):
    assert engine("init", "my [project]").status == 0
    done = engine("train", "my [project]/config.yaml")
    run = Run.open("runs/digits")
    assert (done.status, done.err) == (0, "")
    assert run.metrics["val/accuracy"] >= 0.96
    assert f"results: {run.folder}" in done.out
    assert "\x1b" not in done.out
    assert sorted(file.name for file in run.folder.glob("[!.]*")) == [
        "attempts.json",
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "run.json",
        "source",
        "tensorboard",
    ]
    assert {"torch", "lightning"} <= record(run)["versions"].keys()
    assert "test/accuracy" in engine("test", run.folder).out
    assert run.metrics["test/accuracy"] > 0.95

    expected = run.predict(checkpoint="last")
    readers = {
        "pt": torch.load,
        "npy": np.load,
        "csv": lambda file: np.loadtxt(file, delimiter=",", skiprows=1),
        "json": lambda file: json.loads(file.read_text()),
        "jsonl": lambda file: [json.loads(line) for line in file.read_text().splitlines()],
    }
    for suffix, read in readers.items():
        file = tmp_path / "out" / f"p.{suffix}"
        assert engine("predict", run.folder, "--output", file, "--checkpoint", "last").status == 0
        assert torch.equal(torch.as_tensor(read(file), dtype=torch.float32), expected)
    assert engine("init", "my [project]").status == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.yaml"], "cannot read this config"),
        (["train", "max_epochs=1"], "no config was given"),
        (["train", "plain.json", "--check", "--resume"], "neither --resume"),
        (["test", "."], "is no run folder"),
        (["test", "runs/t", "--checkpoint", "absent.ckpt"], "there is no checkpoint"),
        (["test", "runs/t", "data.test=null"], "no data to test"),
        (["test", "runs/t", "optimizer=adam"], "no effect outside training"),
        (["test", "runs/t", "model.args.hidden=9"], "does not fit the model"),
        (["predict", "runs/t", "--output", "p.xlsx"], "ends in .pt"),
        (["runs", "absent"], "there is no folder"),
        (["list-plugins", "--kind", "loger"], "Did you mean 'logger'?"),
        (["new-plugin", "9lives", "--kind", "logger"], "cannot name a plugin"),
        (["new-plugin", "two", "--kind", "strategy", "--kind", "distributed"], "Choose one"),
        (["new-plugin", "csv", "--kind", "logger"], "already"),
    ],
)
def test_bad_usage_exits_2_with_a_message(engine, config_file, arguments, message):
    if "runs/t" in arguments:
        train(PLAIN)
    done = engine(*arguments)
    assert (done.status, message in done.err) == (2, True), done.err


def test_runs_shows_status_progress_best_and_the_settings_that_differ(engine, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    for rate in (0.1, 0.2):
        run = train(PLAIN, "name=[red]x", "checkpoint.monitor=val/loss", f"optimizer.args.lr={rate}")
    (run.folder / "run.json").write_text(json.dumps(record(run) | {"status": "running"}))
    first, second = engine("runs").out.splitlines()[1:]
    assert first.split()[:5] == ["[red]x/v0", "finished", "10", "steps", "val/loss"]
    assert first.split()[-2:] == ["█▁", "optimizer.args.lr=0.1"]
    assert second.split()[1] == "interrupted"
    with locked(run.folder):
        assert engine("runs").out.splitlines()[2].split()[1] == "running"


def test_with_the_core_alone_it_says_once_how_to_get_tensorboard(monkeypatch, caplog):
    monkeypatch.setattr("trainrig._registry.discovery.entry_points", lambda group: [])
    train(PLAIN, "loggers=null", "stages=[{}, {}]")
    assert len(caplog.messages) == 1
    assert "pip install" in caplog.text


@pytest.mark.parametrize(
    ("line", "top", "names"),
    [
        ("0::/a/b", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/a/b",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_parent_cgroups_limit_bounds_the_free_memory(tmp_path, line, top, names):
    (tmp_path / "membership").write_text(line)
    for group, limit in (("a/b", "max"), ("a", "1000")):
        folder = tmp_path / top / group
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in {names[0]: limit, names[1]: "700", "memory.stat": f"{names[2]} 200"}.items():
            (folder / name).write_text(text)
    assert list(cgroup_headroom(tmp_path, tmp_path / "membership")) == [500]


@pytest.mark.parametrize(
    ("override", "answer"),
    [
        ("x-Lr=0.5", "Did you mean 'x-lr'?"),
        ("+model.args.b=1", "a new key needs none"),
        ("++model.args.b=1", "a new key needs none"),
        ("~metrics.accuracy", "write metrics.accuracy=null"),
    ],
)
def test_an_override_that_would_do_nothing_says_what_to_write(engine, config_file, override, answer):
    Path("more.yaml").write_text("x-lr: 0.1\noptimizer: {args: {lr: '${config:x-lr}'}}\n")
    result = engine("config", config_file, "more.yaml", override)
    assert result.status == 2 and answer in result.err


def test_an_x_key_is_refused_for_a_runs_own_config(engine, config_file):
    assert engine("train", config_file, "max_epochs=1").status == 0
    for command in (["test"], ["train", "--from"]):
        result = engine(*command, "runs/t/v0", "x-lr=0.5")
        assert result.status == 2 and "has its references filled in" in result.err
