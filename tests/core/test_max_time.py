import json
import time

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Timer

from support import LIT, PLAIN, assert_identical, record, train, weights, zoo
from trainrig import ConfigError, Engine, Run

NO_TIME = {"trainer": {"max_time": "00:00:00:00"}}
TWO_STAGES = {"stages": [{"name": "a"}, {"name": "b"}], "max_epochs": 1, "accumulate": 2}


class Naps(Callback):
    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def on_train_end(self, *_):
        time.sleep(self.seconds)


@pytest.mark.parametrize("base", [PLAIN | {"model": zoo("Net", noisy=True)}, LIT], ids=["plain", "lightning"])
def test_a_run_that_is_out_of_time_at_every_step_ends_as_an_unbroken_one(base, capsys):
    whole, steps = train(base, TWO_STAGES, "name=whole"), []
    while (run := train(base, TWO_STAGES, NO_TIME, resume=True)).status == "interrupted":
        steps.append(record(run)["saved_step"])
        assert "max_time is up" in (said := capsys.readouterr().err) and "--resume" in said
    assert (run.status, steps) == ("finished", list(range(1, record(whole)["step"])))
    assert_identical(weights(run), weights(whole))
    assert run.history == whole.history


def test_the_exit_status_says_that_work_is_left_and_a_resume_may_have_another_limit(engine, config_file):
    assert engine("train", config_file, f"trainer={json.dumps(NO_TIME['trainer'])}").status == 75
    assert engine("train", config_file, "trainer.max_time={hours: 1}", "--resume").status == 0
    assert record(Run.open("runs/t"))["step"] == 10


def test_the_top_levels_time_spans_the_stages_and_a_stages_own_does_not():
    limit = {"trainer": {"max_time": {"seconds": 2}}}
    stages = [{"callbacks": [Naps(2)]}, {}]
    assert train(PLAIN, limit, {"stages": stages}).status == "interrupted"
    assert train(PLAIN, {"stages": [stages[0], limit]}).status == "finished"


def test_it_is_the_length_of_a_stage_that_has_no_other():
    run = train(PLAIN, {"max_epochs": None, "stages": [{"trainer": {"max_time": {"seconds": 0.2}}}, {"max_steps": 2}]})
    assert (run.status, [stage["ended_by"] for stage in record(run)["stages"]]) == (
        "finished",
        ["early stop", "max_steps"],
    )


def test_a_users_timer_stops_early_as_under_stock():
    run = train(PLAIN, {"callbacks": [Timer({"seconds": 0.001})], "max_epochs": 99}, "trainer.max_time={hours: 1}")
    assert (run.status, record(run)["stages"][0]["ended_by"]) == ("finished", "early stop")


def test_a_check_is_not_interrupted_and_refuses_a_bad_time(capsys):
    Engine.from_config(PLAIN, NO_TIME).check()
    assert "The check passed" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="DD:HH:MM:SS"):
        Engine.from_config(PLAIN, "trainer.max_time=soon").check()


def test_a_number_is_seconds():
    assert train(PLAIN, "trainer.max_time=3600").status == "finished"
    assert train(PLAIN, "trainer.max_time=0.000001").status == "interrupted"


def test_a_resume_without_the_limit_does_not_ask_for_lightnings_timer(recwarn):
    assert train(PLAIN, "trainer.max_time=0.001").status == "interrupted"
    assert train(PLAIN, resume=True).status == "finished"
    assert not [each for each in recwarn if "Timer" in str(each.message)]
