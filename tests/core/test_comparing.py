"""`engine runs` and `Run.find`."""

import csv
import io
import json
import shutil
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from support import PLAIN, series, train, zoo
from trainrig import Engine, Run, listed_runs
from trainrig._builtin.comparing.entries import means
from trainrig._builtin.comparing.plot import figure

RATES, SEEDS = (0.01, 0.3), (1, 2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    common = [PLAIN, f"work_dir={folder}", "checkpoint.monitor=val/accuracy", "max_epochs=3"]
    for rate in RATES:
        for seed in SEEDS:
            train(*common, f"optimizer.args.lr={rate}", f"seed={seed}").test()
    with pytest.raises(IndexError):
        train(
            *common,
            {"model": zoo("Hungry", bug_above=8), "data": {"eval_batch_size": 13}, "name": "bad"},
            "trainer.num_sanity_val_steps=0",
        )
    return folder


@pytest.fixture
def runs(trained):
    shutil.copytree(trained, "runs")
    return Run.find("runs/t")


def listed(engine, *flags):
    done = engine("runs", "--json", *flags)
    assert done.status == 0, done.err
    return json.loads(done.out)


def test_find_gives_the_runs_with_their_configs_and_bests(runs):
    assert [(run.config["optimizer"]["args"]["lr"], run.config["seed"]) for run in runs] == [
        (rate, seed) for rate in RATES for seed in SEEDS
    ]
    assert [run.best["value"] for run in runs] == [max(series(run, "val/accuracy")) for run in runs]
    assert [run.folder.parent.name for run in Run.find()] == ["bad", "t", "t", "t", "t"]


@pytest.mark.parametrize("folder", ["runs", "runs/t"])
def test_each_run_has_one_line_at_80_columns(engine, runs, monkeypatch, folder):
    monkeypatch.setenv("COLUMNS", "80")
    lines = engine("runs", folder).out.splitlines()[1:]
    assert len(lines) == len(Run.find(folder))
    assert max(map(cell_len, lines)) <= 80
    for run, line in zip(runs, lines[-4:], strict=True):
        assert f"{run.best['value']:.4g}" in line
        assert f"{run.metrics['test/accuracy']:.4g}" in line
        assert f"lr={run.config['optimizer']['args']['lr']}" in line
    assert ("IndexError: a bug above 8" in lines[0]) == (folder == "runs")


def test_sort_puts_the_best_first_whichever_way_that_is(engine, runs):
    by_accuracy = [each["best"]["value"] for each in listed(engine, "runs/t", "--sort", "val/accuracy")]
    assert by_accuracy == sorted((run.best["value"] for run in runs), reverse=True)
    by_loss = listed(engine, "--sort", "val/loss")
    assert [each["metrics"].get("val/loss") for each in by_loss] == [*sorted(r.metrics["val/loss"] for r in runs), None]


def test_a_setting_that_is_text_sorts_in_either_direction(engine, runs):
    for word, expected in {"model": ["Hungry", "Net"], "model:max": ["Net", "Hungry"]}.items():
        models = [each["settings"]["model.name"].rpartition(":")[2] for each in listed(engine, "--sort", word)]
        assert [models[0], models[-1]] == expected


@pytest.mark.parametrize(
    ("conditions", "versions"),
    [
        (["lr=1e-2"], ["v0", "v1"]),
        (["optimizer.args.lr>0.1", "seed!=1"], ["v3"]),
        (["status=failed"], []),
        (["status=submitted"], []),
        (["optimizer=sgd", "test/loss>=0"], ["v0", "v1", "v2", "v3"]),
    ],
)
def test_where_keeps_the_runs_that_fit(engine, runs, conditions, versions):
    flags = [word for condition in conditions for word in ("--where", condition)]
    assert [each["version"] for each in listed(engine, "runs/t", *flags)] == versions


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--sort", "val/acuracy"], "Did you mean 'val/accuracy'"),
        (["--where", "seed"], "no condition"),
        (["--where", "seed<few"], "compares numbers"),
        (["--mean-over", "fold"], "no run has 'fold'"),
        (["--plot", "a.txt"], "ends in .png"),
        (["--json", "--csv"], "Give one"),
    ],
)
def test_a_wrong_flag_is_named(engine, runs, flags, words):
    done = engine("runs", *flags)
    assert (done.status, done.out) == (2, "")
    assert words in done.err


def test_a_mean_and_its_band_are_over_the_runs_that_differ_in_the_seed_alone(engine, runs):
    rows = listed(engine, "runs/t", "--mean-over", "seed")
    base = Path("runs/t").resolve()
    axes = figure(means(listed_runs(base), ["seed"]), base, "val/loss").axes[0]
    for row, pair, line, band in zip(rows, (runs[:2], runs[2:]), axes.lines, axes.collections, strict=True):
        bests = [run.best["value"] for run in pair]
        assert (row["best"]["value"], row["best"]["spread"]) == (statistics.mean(bests), statistics.stdev(bests))
        columns = list(zip(*(series(run, "val/loss") for run in pair), strict=True))
        assert list(line.get_ydata()) == pytest.approx(list(map(statistics.mean, columns)))
        top = max(statistics.mean(each) + statistics.stdev(each) for each in columns)
        assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(top)


def test_users_text_stays_text(engine):
    names = ["=1+1", "_$x^$ [red]é"]
    for name in names:
        train(PLAIN, {"version": name, "max_epochs": 1})
    rows = list(csv.DictReader(io.StringIO(engine("runs", "--csv").out)))
    assert [row["version"] for row in rows] == ["'=1+1", names[1]]
    done = engine("runs", "--plot", "curves.svg")
    assert all(name in done.out for name in names)
    assert set(names) <= {"".join(each.itertext()).strip() for each in ElementTree.parse("curves.svg").iter()}


def test_lr_is_the_setting_and_a_branch_is_not_taken_for_a_fresh_run(engine, caplog):
    common = PLAIN, "schedulers=[cosine_annealing]"
    for seed in SEEDS:
        parent = train(*common, f"seed={seed}", "max_epochs=1", "optimizer.args.lr=0.3")
        Engine.from_config(*common, f"seed={seed}").train(parent=parent)
        fresh = train(*common, f"seed={seed}")
    fresh.test()
    assert [each["version"] for each in listed(engine, "--where", "lr==0.1")] == ["v1", "v2", "v4", "v5"]
    assert "parent=v3@5" in engine("runs", "--where", "seed=2").out
    groups = listed(engine, "--where", "lr=0.1", "--mean-over", "seed")
    assert [[Path(folder).name for folder in each["runs"]] for each in groups] == [["v1", "v4"], ["v2", "v5"]]
    assert "v2+1 has 2 runs, but is a mean of test/loss over 1" in caplog.text
