import sqlite3
from contextlib import closing

import pytest
import torch
from team.mining import HardExamples
from team.schedule import Trapezoid

from trainrig import Run, testing

COMPONENTS = {
    "strategy": "top_k",
    "logger": "sqlite",
    "sampler": "hard_examples",
    "scheduler": "trapezoid",
    "callback": "retrieval",
}


def test_the_entry_module_is_light():
    testing.check_light("team")


@pytest.mark.parametrize("kind", COMPONENTS)
def test_the_options_match_the_target(kind):
    testing.check_options(kind, COMPONENTS[kind])


@pytest.mark.parametrize("kind", ["sampler", "scheduler", "callback"])
def test_it_resumes_exactly(kind):
    testing.check_resume(kind, COMPONENTS[kind])


def test_the_strategy_on_two_ranks():
    testing.check_strategy("top_k")


def test_the_sampler_is_repeatable_and_shards():
    testing.check_sampler("hard_examples")


def test_the_sampler_favours_what_lies_beside_another_label():
    angles = torch.tensor([0.0, 0.1, 1.0, 1.1, 2.0, 2.1])
    points = torch.utils.data.TensorDataset(
        torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0, 1, 1, 0, 1])
    )
    sampler = HardExamples(points, torch.nn.PReLU(init=1), torch.Generator(), boost=1e9)
    sampler.set_epoch(1)
    assert set(sampler) <= {4, 5}


def test_the_rate_rises_stays_and_falls():
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1), []
    scheduler = Trapezoid(optimizer, total_steps=8, warmup=0.25, decay=0.5)
    for _ in range(8):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_the_database_has_each_step_once():
    def logged_steps(folder):
        query = "SELECT step FROM metrics WHERE run = ? AND name = 'train/loss' ORDER BY rowid"
        with closing(sqlite3.connect(folder.parents[1] / "metrics.sqlite")) as database:
            return [step for (step,) in database.execute(query, [Run.open(folder).record["id"]])]

    testing.check_logger("sqlite", logged_steps)


def test_the_preset_and_the_policy():
    testing.check_preset("pkg://team/presets/base.yaml")
    testing.check_policy("team", refused={"checkpoint": {"every_seconds": 0}})
