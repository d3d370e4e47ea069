"""Small rules on which a run's results rest, and which no larger scenario would miss."""

import csv
import math

import torch

import zoo as models
from resuming import interrupted
from support import PLAIN, record, train, zoo


def test_a_nan_score_never_becomes_the_best():
    scores = zoo("Scripted", values=[math.nan, 2, 1, math.nan])
    run = train(
        PLAIN, {"callbacks": [scores], "checkpoint": {"monitor": "val/scripted", "mode": "min"}, "max_epochs": 4}
    )
    assert (record(run)["best"]["value"], record(run)["best"]["step"]) == (1, 15)


def test_a_loaded_model_has_no_dropout_and_keeps_its_statistics():
    run = train(PLAIN, {"model": zoo("Net", noisy=True)})
    torch.testing.assert_close(run.load_model()(models.points(11, 2).tensors[0]), run.predict())


def test_metrics_csv_drops_what_was_logged_after_the_checkpoint_that_a_run_resumes_from(tmp_path):
    sources = interrupted(tmp_path, PLAIN, {"loggers": ["csv"]}, batch=9, how="raise")
    run = train(*sources, "trainer.log_every_n_steps=5", resume=True)
    with (run.folder / "metrics.csv").open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == [1, 2, 3, 4, 5, 10]
