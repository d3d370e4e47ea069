"""What a sweep decides without training: its points, their configs, the search, pruning and the workers' shares."""

import json
import math
import statistics
from pathlib import Path

import pytest

from support import PLAIN, REPO, train
from trainrig import ConfigError, Engine
from trainrig_sweep._arguments import read_arguments
from trainrig_sweep._design import Design
from trainrig_sweep._folder import Objective, Outcome, Trial
from trainrig_sweep._options import SweepOptions
from trainrig_sweep._optuna import should_prune
from trainrig_sweep._resuming import open_folder
from trainrig_sweep._scores import curve_of, objective_of
from trainrig_sweep._search import Search
from trainrig_sweep._shares import Gpus, share, threads_for_each

RATE = "optimizer.args.lr"


def design_of(*sources, **section):
    return Design(read_arguments([PLAIN | ({"sweep": section} if section else {}), *sources]))


def configs(design):
    runs = design.checked_runs(Search(design).points_to_check())
    return [design.engine.with_overrides(*overrides).config for _, overrides in runs]


def search(design, score):
    trials, asked = [], Search(design)
    while settings := asked.next(trials, Objective(metric="m", mode="max")):
        value = score(settings)
        outcome = Outcome(status="failed" if value is None else "finished", score=value)
        trials.append(Trial(number=len(trials), settings=settings, outcomes={"": outcome}))
    return [trial.settings for trial in trials]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3,5,true,null", [0.001, 5, True, None]),
        ("[1,2],[3, [4,5]]", [[1, 2], [3, [4, 5]]]),
        ("{a: 1, b: 2},{a: 3}", [{"a": 1, "b": 2}, {"a": 3}]),
        ("\"a,b\",'1', c #d,it's,é's", ["a,b", "1", "c #d", "it's", "é's"]),
    ],
)
def test_each_value_on_the_command_line_means_what_it_would_alone(text, values):
    assert [each["model"]["args"]["x"] for each in configs(design_of(f"model.args.x={text}"))] == values


def test_overrides_narrow_replace_and_pin_what_the_file_sweeps(caplog):
    section = {
        "parameters": {RATE: {"low": 0.1, "high": 0.9, "step": 0.1}, "max_epochs": [1, 2], "accumulate": [1, 2]},
        "repeats": {"seed": [0, 1]},
    }
    design = design_of(f"sweep.parameters.{RATE}.high=0.3", "max_epochs=5", "accumulate=3,4", "seed=7,8,9", **section)
    found = [(c["optimizer"]["args"]["lr"], c["max_epochs"], c["accumulate"]) for c in configs(design)[:6]]
    assert found == [(rate, 5, accumulate) for rate in (0.1, 0.2, 0.3) for accumulate in (3, 4)]
    assert list(design.repeats_by_label) == ["seed7", "seed8", "seed9"]
    assert "max_epochs is not swept" in caplog.text


@pytest.mark.parametrize("key", ["optimizer", "optimizer.name"])
def test_a_swept_slot_keeps_the_arguments_given_beneath_it(key):
    found = [each["optimizer"] for each in configs(design_of(f"{RATE}=0.5", f"{key}=sgd,adam"))]
    assert found == [{"name": name, "args": {"lr": 0.5}} for name in ("sgd", "adam")]


@pytest.mark.parametrize("key", ["optimizer", "optimizer.name"])
def test_a_point_has_the_config_that_its_override_gives_alone(key):
    alone = [Engine.from_config(PLAIN, f"{key}={name}").config["optimizer"] for name in ("sgd", "adam")]
    assert [each["optimizer"] for each in configs(design_of(f"{key}=sgd,adam"))] == alone


def test_a_swept_path_starts_at_its_own_file_and_a_secret_stays_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2hunter2")
    (tmp_path / "far").mkdir()
    (tmp_path / "far/net.py").touch()
    section = {"parameters": {"model": ["net.py:A", {"name": "net.py:B", "args": {"api_key": "${env:MY_API_KEY}"}}]}}
    (tmp_path / "far/sweep.json").write_text(json.dumps({"sweep": section}))
    design = design_of("far/sweep.json")
    assert [each["model"]["name"] for each in configs(design)] == [f"{tmp_path}/far/net.py:{name}" for name in "AB"]
    assert "hunter2" not in json.dumps([configs(design), list(design.parameters.grid())])


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("parameters:\n    seed: 3", "s.yaml:3: sweep.parameters.seed: should be a list"),
        ("parameters:\n    seed: [1, 1]", "s.yaml:3: sweep.parameters.seed: lists a value twice"),
        ("parameters:\n    name: [a, b]", "holds for the whole sweep"),
        ("parameters:\n    a.b: {low: 1, hihg: 2}", "s.yaml:3: sweep.parameters.a.b.hihg: unknown key. Did you mean"),
        ("parameters: {a: {low: 2, high: 1}}", "low should be less than high"),
        ("parameters: {a: {low: 0, high: 1}}", "Write high: 1.0"),
        ("parameters: {a: {low: 0, high: 0.1, log: true}}", "low should be above 0"),
        ("parameters: {a: {low: 0, high: 1, step: 0.3}}", "whole number of steps"),
        ("parameters: {a: {low: 0, high: 0.1}}", "Give it a step, or set sweep.trials"),
        ("parameters: {seed: {low: 0, high: 1000000000}}", "at most 10,000 runs"),
        ("parameters: {seed: [1]}\n  repeats: {seed: [2]}", "in both"),
        ("parameters: {seed: [1]}\n  method: random", "needs sweep.trials"),
        ("parameters: {seed: [1]}\n  seed: 1", "sweep.seed has no effect on a grid"),
        ("parameters: {seed: [1]}\n  prune_after: 1", "no effect without sweep.prune"),
        ("workers: 2", "nothing to sweep"),
        ("parameters: {x-unused: [1, 2]}", "a swept key has no effect"),
        ("parameters:\n    max_epochs:\n      - 1\n      - -4", "s.yaml:5: max_epochs: should be greater"),
        ("parameters: {max_epoch: [1, 2]}", "Did you mean 'max_epochs'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(engine, config_file, section, words):
    Path("s.yaml").write_text(f"sweep:\n  {section}\n")
    done = engine("sweep", config_file, "s.yaml")
    assert (done.status, Path("runs").exists()) == (2, False)
    assert words in done.err


def test_a_value_that_cannot_be_swept_is_named_by_its_own_key():
    with pytest.raises(ConfigError, match=r"sweep\.parameters\.loss: a live object"):
        design_of(parameters={"loss": [math.sin, math.cos]})
    with pytest.raises(ConfigError, match=r"model\.args\.widths: this is not valid YAML"):
        design_of("model.args.widths=[8,8],[16")


def test_tasks_that_would_each_start_a_sweep_are_told_to_share_one(engine, config_file, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "Add --resume" in engine("sweep", config_file, "seed=1,2").err


def test_train_says_that_it_leaves_the_sweep_section_alone(caplog):
    train(REPO / "docs/examples/search/search.yaml", "max_epochs=1")
    assert "The sweep section is for: engine sweep" in caplog.text


def test_tpe_closes_in_on_the_best_and_keeps_away_from_failures():
    def score(settings):
        exponent = math.log10(settings[RATE])
        return None if exponent > -1 else -abs(exponent + 2)

    def late_scores(method):
        design = design_of(parameters={RATE: {"low": 1e-7, "high": 100, "log": True}}, trials=40, method=method)
        return [score(each) for each in search(design, score)[20:]]

    tpe, chance = late_scores("tpe"), late_scores("random")
    assert tpe.count(None) < chance.count(None)
    assert statistics.median(filter(None, tpe)) > statistics.median(filter(None, chance)) / 2


@pytest.mark.parametrize("method", ["tpe", "random"])
def test_a_search_of_a_small_space_tries_every_point_once(method, caplog):
    parameters = {"accumulate": {"low": 1, "high": 6, "log": True}, RATE: {"low": 0.1, "high": 0.3, "step": 0.1}}
    found = search(design_of(parameters=parameters, trials=50, method=method), lambda each: each[RATE])
    assert sorted(tuple(each.values()) for each in found) == [(n, r) for n in range(1, 7) for r in (0.1, 0.2, 0.3)]
    assert "only 18 points" in caplog.text


def test_the_seed_of_a_search_chooses_its_points():
    def points(seed):
        return search(design_of(parameters={RATE: {"low": 0, "high": 0.5}}, trials=3, seed=seed), lambda each: 1)

    assert points(1) == points(1) != points(2)


@pytest.mark.parametrize("pruner", ["median", "hyperband"])
def test_pruning_ends_laggards_after_their_grace_and_never_the_leader(pruner):
    options, trials = SweepOptions(prune=pruner, prune_after=2), []
    for level in [5, 4, 6, 3, 7] + [each for n in range(10) for each in (2 - n, 9 + n)]:
        trials.append(trial := Trial(number=len(trials), settings={"level": level}))
        curve = {}
        while len(curve) < 18 and not trial.pruned_at:
            curve[len(curve) + 1] = level + 1 / (len(curve) + 1)
            if len(curve) < 18 and should_prune(options, "min", trials, trial, curve):
                trial.pruned_at = len(curve)
        trial.curve, trial.outcomes = curve, {"": Outcome(status="pruned" if trial.pruned_at else "finished")}
    leaders, laggards = [each.pruned_at for each in trials[5::2]], [each.pruned_at for each in trials[6::2]]
    assert not any(leaders)
    assert set(laggards) == ({2} if pruner == "median" else {2, None})  # Hyperband's last bracket lets all finish.


def test_a_sweep_takes_the_direction_that_its_runs_know_and_otherwise_asks():
    def hits(output, target):
        return (output.argmax(1) == target).float().mean()

    run = train(PLAIN, {"metrics": {"hits": hits, "odd": PLAIN["metrics"]["accuracy"]}}, "max_epochs=1")
    assert objective_of(run, SweepOptions(metric="val/odd"), is_needed=True).mode == "max"
    assert objective_of(run, SweepOptions(metric="val/hits", mode="max"), is_needed=True).mode == "max"
    with pytest.raises(ConfigError, match=r"sweep\.mode: nothing says"):
        objective_of(run, SweepOptions(metric="val/hits"), is_needed=True)


def test_a_sweep_without_a_seed_takes_that_of_seed_everything(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "11")
    design = Design(read_arguments([PLAIN, "seed=-1", f"{RATE}=0.1,0.2"]))
    assert open_folder(design, design.parameters.first, resume=False).first_config()["seed"] == 11


def test_a_long_curve_is_thinned():
    curve = curve_of(({"m": step} for step in range(1, 100_001)), "m")
    assert list(curve)[:64] == list(range(1, 65)) and len(curve) < 450 and curve[max(curve)] > 98_000


@pytest.mark.parametrize(
    ("devices", "workers", "expected"),
    [("auto", 2, ["3,5", "6,7"]), (1, 4, ["3", "5", "6", "7"]), ("auto", 5, ["3", "5", "6", "7", "3"])],
)
def test_workers_get_their_own_gpus_among_the_visible_ones(monkeypatch, devices, workers, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6,7")
    config = {"accelerator": "auto", "devices": devices}
    assert [
        share(config, slot, workers, None, Gpus.find())["CUDA_VISIBLE_DEVICES"] for slot in range(workers)
    ] == expected
    with pytest.raises(ConfigError, match="every worker on the same GPUs"):
        share(config | {"devices": [0, 1]}, 0, workers, None, Gpus.find())


def test_cores_are_divided_among_workers_and_then_among_ranks(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(12), raising=False)
    assert threads_for_each(3) is None  # The tests set OMP_NUM_THREADS, and a user's choice stands.
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert (threads_for_each(1), threads_for_each(3), threads_for_each(20)) == (None, 4, 1)
    assert share({"accelerator": "cpu", "devices": 2}, 0, 3, 4, None) == {"OMP_NUM_THREADS": "2"}


def test_a_run_is_labelled_with_its_value_from_a_long_list_of_repeats():
    design = design_of(repeats={"seed": list(range(100))})
    labels = design.labels("t-sweep0", "trial0-seed99", 0, {}, {"seed": 99})
    assert design.engine.with_overrides(*labels).config["sweep"]["trial"]["settings"] == {"seed": 99}


def test_what_is_planned_for_each_run_does_not_grow_with_a_long_list_of_numbers():
    def size(count):
        rates = [1e-7 * (1 + each) for each in range(count)]
        config = PLAIN | {"sweep": {"parameters": {"optimizer": {"args.lr": rates}, "max_epochs": [1, 2]}}}
        design = Design(read_arguments([config, f"sweep.repeats.seed={','.join(map(str, range(count)))}"]))
        last = design.engine.with_overrides(
            *design.overrides({"optimizer.args.lr": rates[-1], "max_epochs": 2}, {"seed": count - 1}, 0)
        )
        assert (last.config["optimizer"]["args"]["lr"], last.config["max_epochs"], last.config["seed"]) == (
            rates[-1],
            2,
            count - 1,
        )
        return sum(1 for layer in (*last._layers.configs, *last._layers.overrides) for _ in layer.walk())

    assert size(70) == size(65)
