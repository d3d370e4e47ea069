"""What the loggers write stays right, and costs the same for each epoch, however long the run."""

import csv
import runpy
import time

import pytest
from lightning.pytorch.callbacks import LearningRateMonitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import PLAIN, REPO, series, train
from trainrig import Run


@pytest.mark.parametrize("by_epoch", [False, True])
def test_an_epoch_writes_no_more_at_the_end_of_a_run_than_at_its_start(by_epoch):
    benchmark = runpy.run_path(str(REPO / "tests" / "benchmarks" / "long_run.py"))
    _, written = benchmark["measure"](100, ["csv", "tensorboard"], by_epoch)
    assert sum(written[-25:]) < 1.2 * sum(written[2:27]), "a save in the background may count for the next epoch"

    with open("runs/long/v0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == list(range(401))
    weights = {int(row["step"]): float(row["weight"]) for row in rows if row["weight"]}
    steps = range(100) if by_epoch else range(4, 401, 4)
    assert weights == dict(zip(steps, series(Run.open("runs/long"), "weight"), strict=True))
    assert [int(row["step"]) for row in rows if row["lr-SGD"]] == list(range(400))


def test_a_value_for_the_last_step_joins_its_row_while_the_run_trains(tmp_path):
    seen = []

    class Reader(LearningRateMonitor):
        def on_train_end(self, *_):
            seen.extend(line.partition(",")[0] for line in (tmp_path / "runs/t/v0/metrics.csv").read_text().split()[1:])

    train(PLAIN, {"loggers": ["csv"], "callbacks": [Reader], "max_epochs": 4, "checkpoint": {"every_steps": 5}})
    assert seen == [str(step) for step in range(21)]


def test_tensorboard_shows_a_resume_whose_clock_is_behind(monkeypatch):
    train(PLAIN, "loggers=[tensorboard]", "max_epochs=1")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    run = train(PLAIN, "loggers=[tensorboard]", resume=True)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("train/loss")] == list(range(1, 11))
