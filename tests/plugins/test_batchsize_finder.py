import json
import math
import os
import re
import subprocess
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import ENGINE, LIT, PLAIN, assert_identical, record, series, train, weights, zoo
from trainrig import ConfigError, Run, RunFailed, Trial
from trainrig_batchsize_finder import FinderOptions, server
from trainrig_batchsize_finder.finder import prepare
from trainrig_batchsize_finder.search import Outcome, Search
from trainrig_batchsize_finder.trials import Report
from trainrig_sweep import _launcher

LIMIT = 1_500_000_000
HUNGRY = PLAIN | {
    "model": zoo("Hungry"),
    "data": {"train": zoo("points", n=2000), "val": zoo("points", n=500), "batch_size": 16},
    "max_epochs": None,
    "max_steps": 4,
}


def finder(**args):
    return {"callbacks": [{"name": "batchsize_finder", "args": args}, "device_memory"]}


def in_own_process(tmp_path, *sources):
    """Memory is measured for a whole process, so the test runner's must not count."""
    files = []
    for index, source in enumerate(sources):
        files.append(tmp_path / f"{index}.json")
        files[-1].write_text(json.dumps(source))
    out = subprocess.run([*ENGINE, "train", *files], stdout=subprocess.PIPE, text=True, check=True).stdout
    tried = [int(size) for size in re.findall(r"^(\d+) .*(?:fits|budget|limit|memory)", out, re.MULTILINE)]
    return Run.open("runs/t"), tried


@pytest.mark.cold_start
def test_full_lands_within_a_tenth_of_the_largest_size_and_training_stays_under_the_limit(tmp_path):
    run, tried = in_own_process(tmp_path, HUNGRY, finder(mode="full", memory_limit="1.5GB"))
    size = record(run)["stages"][0]["batch_size"]
    assert size in tried
    assert len(tried) <= 8
    assert max(series(run, "memory/peak_mib")) * 2**20 <= LIMIT
    larger = {"data": {"batch_size": math.ceil(size / 0.9)}, "callbacks": ["device_memory"]}
    assert max(series(in_own_process(tmp_path, HUNGRY, larger)[0], "memory/peak_mib")) * 2**20 > LIMIT
    assert_identical(weights(run), weights(train(HUNGRY, f"data.batch_size={size}")))


@pytest.mark.cold_start
def test_safe_rescues_a_size_that_is_too_large_on_two_ranks(tmp_path):
    settings = {"devices": 2, "data": {"batch_size": 960}, "max_steps": 2}
    run, tried = in_own_process(
        tmp_path, HUNGRY, settings, finder(memory_limit="1.5GB", keep_effective_batch=True, steps_per_trial=2)
    )
    stage = record(run)["stages"][0]
    assert (tried[0], stage["batch_size"] * stage["accumulate"]) == (960, 960)
    assert stage["batch_size"] in tried[1:]
    assert max(series(run, "memory/peak_mib")) * 2**20 <= LIMIT


def test_a_data_modules_size_is_found_capped_by_its_data_and_reused_on_resume(tmp_path, capsys, monkeypatch):
    sources = [LIT, finder(mode="full", lr_scaling="linear")]
    run = train(*sources)
    assert (record(run)["stages"][0]["batch_size"], run.metrics["lr"]) == (40, pytest.approx(0.05 * 5))
    monkeypatch.setattr("trainrig_batchsize_finder.finder.Trials", None)  # Another search would raise.
    longer = train(*sources, "max_epochs=4", resume=True)
    assert_identical(
        weights(longer),
        weights(train(LIT, "max_epochs=4", "data.module.args.batch_size=40", "model.args.lr=0.25")),
    )
    assert "test/loss" in longer.test()


def test_a_bug_in_the_users_code_is_shown_as_one():
    with pytest.raises(RunFailed, match=r"(?s)not for lack of memory.*zoo\.py.*a bug above 10"):
        train(PLAIN, {"model": zoo("Hungry", bug_above=10)}, finder(mode="full"))


def test_a_size_beyond_a_kernels_limit_is_too_large(capsys):
    def limited(module, inputs):
        if len(inputs[0]) > 9:
            raise RuntimeError("CUDA error: invalid configuration argument")

    model = torch.nn.Linear(6, 3)
    model.register_forward_pre_hook(limited)
    run = train(PLAIN, {"model": model, "max_steps": 1}, finder(mode="full"))
    assert record(run)["stages"][0]["batch_size"] == 9
    assert "beyond a kernel's limit" in capsys.readouterr().out


@pytest.mark.parametrize("limit", [255, 65535])
def test_a_kernels_limit_is_found_exactly(limit):
    def attempt(size):
        return Outcome(size, 10) if size <= limit else Outcome(size, None, failure="beyond a kernel's limit")

    search = Search(attempt, budget=10**9, cap=10**6)
    search.fits(128)
    assert search.largest() == limit


@pytest.mark.parametrize(("is_driver_started", "gpus", "forks"), [(False, 1, True), (True, 1, False), (True, 0, True)])
def test_neither_the_finder_nor_a_sweep_forks_once_the_driver_has_started(monkeypatch, is_driver_started, gpus, forks):
    """As in torch's CUDA build after `is_available()`, or after counting MIG slices: only a fork is told."""
    parent = os.getpid()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: is_driver_started and os.getpid() != parent)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert server.forks_can_use_devices() == _launcher._may_fork(None) == forks


def test_a_batch_sampler_that_fixes_the_size_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="fixes the size"):
        train(PLAIN, finder(), "sampler={name: balance, args: {n_labels: 2, n_instances: 2}}")
    assert not (tmp_path / "runs").exists()


def test_a_killed_trial_and_a_failed_allocation_both_mean_too_large(capsys):
    run = train(PLAIN, {"model": zoo("Hungry", killed_above=20, refused_above=3)}, "data.batch_size=32", finder())
    assert record(run)["stages"][0]["batch_size"] == 3
    assert re.search(r"(?s)32 +killed.*8 +out of memory", capsys.readouterr().out)


@given(st.integers(1, 20_000), st.integers(1, 4096), st.floats(0.05, 0.7), st.booleans())
def test_the_search_extrapolates_to_within_a_tenth_in_few_trials(largest, start, fixed_share, is_killed):
    budget = 10**9

    def attempt(size):
        memory = int(budget * (fixed_share + (1 - fixed_share) * size / (largest + 0.5)))
        return Outcome(size, memory) if size <= largest else Outcome(size, None if is_killed else memory, failure="no")

    search = Search(attempt, budget, cap=50_000)
    search.fits(start)
    assert 0.9 * largest <= search.largest() <= largest
    assert len(search.outcomes) <= 8


class Simulated:
    """Stands in for the stage and for its trials: a device that holds 100 samples and is fastest at 32."""

    name, accumulate, rank, world_size, local_processes, device_index = "s", 1, 0, 1, 1, 0

    def __init__(self, configured, room=100):
        self.configured, self.room, self.device = configured, room, self

    def free_memory(self, index):
        return 10**9

    def gather(self, value):
        return [value]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def run(self, size, most, host_limit):
        size = size or self.configured
        if size > self.room:
            return Report(True, size, 5000, failure="out of memory")
        speed = 1 / (1 + abs(math.log2(size / 32)))
        trial = Trial(
            batch_size=size,
            samples_per_second=speed,
            gradient_bytes=0,
            checkpoint_bytes=0,
        )
        return Report(True, size, 5000, trial, memory=int(0.833e9 * size / (self.room + 0.5)))


@pytest.mark.parametrize(
    ("configured", "options", "expected"),
    [
        (50, {}, (50, 1, 1)),
        (8, {"mode": "throughput", "lr_scaling": "sqrt"}, (32, 1, 2)),
        (64, {"mode": "throughput"}, (32, 1, 1)),
        (8, {"mode": "full", "max_batch_size": 24, "lr_scaling": "linear"}, (24, 1, 3)),
        (256, {"keep_effective_batch": True, "lr_scaling": "linear"}, (64, 4, 1)),
    ],
)
def test_modes_and_options(monkeypatch, configured, options, expected):
    monkeypatch.setattr("trainrig_batchsize_finder.finder.Trials", lambda stage, *_: stage)
    changes = prepare(Simulated(configured), FinderOptions(**options))
    assert (changes.batch_size, changes.accumulate, changes.lr_scale) == expected


def test_it_says_so_if_nothing_fits(monkeypatch):
    monkeypatch.setattr("trainrig_batchsize_finder.finder.Trials", lambda stage, *_: stage)
    with pytest.raises(ConfigError, match="not even a batch of 1 fits"):
        prepare(Simulated(64, room=0), FinderOptions())
