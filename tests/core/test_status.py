"""`engine status`. Time passes only where a test plants it, on a clock of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyte
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from ranks import on_ranks
from support import ENGINE, PLAIN, REPO, train, wait_until
from trainrig import ConfigError, Interrupted, Run, attach, enable

pytestmark = pytest.mark.filterwarnings("ignore")

FOLDER = Path("runs/t/v0")
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class World:
    """What the model does besides training, outside anything that is saved."""

    now, seconds, at_step = 0.0, {}, None

    @staticmethod
    def spend(cause):
        World.now += World.seconds.get(cause, 0)


class Rows(Dataset):
    def __init__(self, cause, length):
        self.cause, self.length = cause, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        World.spend(self.cause)
        return torch.ones(2)


class Planted(LightningModule):
    """An epoch has 5 steps, and a validation 2 batches."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def setup(self, stage):
        World.spend("start")

    def train_dataloader(self):
        return DataLoader(Rows("data", 5 * self.trainer.world_size))

    def val_dataloader(self):
        return DataLoader(Rows("validation", 2))

    def training_step(self, batch):
        if World.at_step:
            World.at_step(self.global_step + 1)
        World.spend("compute")
        self.log("loss", float(abs(self.global_step + 1 - 10)))
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_acc", [0.5, 0.75, 0.25, 0.5][self.current_epoch])

    def on_train_epoch_end(self):
        World.spend("other")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def by_config(*overrides, resume=False):
    config = {"name": "t", "seed": 1, "model": Planted, "max_epochs": 4, "accelerator": "cpu", "loggers": []}
    train(config, "trainer.log_every_n_steps=5", *overrides, resume=resume)


def by_script(resume=False, **arguments):
    with enable(name="t", resume=resume):
        Trainer(**{"max_epochs": 4, "log_every_n_steps": 5, **QUIET, **arguments}).fit(Planted())


either = pytest.mark.parametrize("fit", [by_config, by_script])


@pytest.fixture(autouse=True)
def _own_clock(monkeypatch):
    for name, value in {"now": 1e9, "seconds": {}, "at_step": None}.items():
        monkeypatch.setattr(World, name, value)
    for module in ("_base.stopwatch", "_folder.attempts"):
        monkeypatch.setattr(f"trainrig.{module}.time", lambda: World.now)
    monkeypatch.setattr("trainrig._base.stopwatch._is_command", False)


@pytest.fixture
def status(engine):
    def read(folder=FOLDER):
        result = engine("status", folder, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return read


def raising(error, step):
    def at_step(number):
        if number == step:
            raise error

    return at_step


def wait_for_news():
    wait_until(lambda: (attempts := Run.open(FOLDER).attempts) and attempts[-1]["until"] == World.now)


@either
def test_each_cause_has_what_was_planted_in_it_over_two_crashes_and_they_add_up(fit, status, monkeypatch):
    World.seconds = {"start": 100, "data": 30, "compute": 7, "validation": 2, "other": 1}
    began, saves = World.now, []

    def save(self, checkpoint):
        if self.trainer.fit_loop.epoch_progress.current.completed > len(saves):  # Not a check before the first step.
            saves.append(self.global_step)
            World.now += 11

    monkeypatch.setattr(Planted, "on_save_checkpoint", save)
    for step in (9, 13):  # Steps 6 to 8 are lost, and then 11 and 12.
        World.at_step = raising(ValueError("no"), step)
        with pytest.raises(ValueError):
            fit(resume=True)
        World.now += 1000
    World.at_step = None
    fit(resume=True)

    found = status()
    assert saves == [5, 10, 15, 20]
    sanity_check, fetched_in_vain = 2 * 2, 2 * 30
    assert found["seconds"] == {
        "start": 3 * 100 + sanity_check,
        "data": 20 * 30 + fetched_in_vain,
        "compute": 20 * 7,
        "validation": 4 * 2 * 2,
        "checkpoint": 4 * 11,
        "waiting": 0,
        "redone": 5 * (30 + 7),
        "down": 2 * 1000,
        "other": 4,
    }
    assert sum(found["seconds"].values()) == World.now - began
    attempts = [(x["status"], x["reason"], x["first_step"], x["step"]) for x in found["attempts"]]
    failure = ("failed", "ValueError: no")
    assert attempts == [(*failure, 0, 8), (*failure, 5, 12), ("finished", None, 10, 20)]
    assert [found[key] for key in ("status", "step", "total_steps", "seconds_left")] == ["finished", 20, 20, 0]
    assert (found["advice"]["cause"], "num_workers" in found["advice"]["text"]) == ("data", True)


@either
def test_a_live_run_shows_its_step_time_left_and_metrics_between_saves(fit, status, engine):
    World.seconds, seen = {"compute": 3}, []

    def look(step):
        if step == 18:
            wait_for_news()
            seen.extend([status(), json.loads(engine("runs", "--json").out)[0], engine("runs").out])

    World.at_step = look
    fit()
    live, listed, table = seen
    assert [live[key] for key in ("status", "step", "total_steps", "seconds_left")] == ["running", 17, 20, 3 * 3]
    assert (live["metrics"]["loss"], live["metrics"]["val_acc"]) == (5, 0.25)
    assert live["best"]["val_acc"] == {"value": 0.75, "step": 10, "mode": "max"}
    assert (listed["step"], listed["metrics"]["loss"], "17/20" in table) == (17, 5, True)


def test_runs_filters_and_exports_by_the_rows_since_the_last_save(engine):
    seen = []

    def look(step):
        if step == 4:
            seen.extend([engine("runs", "--csv", "--where", "step>=3").out, Run.open(FOLDER).metrics["loss"]])

    World.at_step = look
    by_config("trainer.log_every_n_steps=1", "max_epochs=1")
    assert (seen[0].splitlines()[1].split(",")[3:5], seen[1]) == (["running", "3"], 7)


SCRIPT = """
import os, time, torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos import BoringModel

class Model(BoringModel):
    def training_step(self, batch):
        if self.global_step == 7 and "STAND" in os.environ:
            time.sleep(300)
        return self.step(batch)

if __name__ == "__main__":
    Trainer(max_steps=10, accelerator="cpu", logger=False, enable_checkpointing=False).fit(Model())
"""
SLOW_TO_START = """
import pathlib, runpy, time
time.sleep(0.1)
pathlib.Path("imported").write_text(str(time.time()))
runpy.run_module("trainrig", run_name="__main__")
"""


@pytest.mark.parametrize(
    "words", [("train", "t.json", "--resume"), ("run", "--resume", "checkpoint.every_steps=5", "t.py")]
)
def test_a_killed_attempt_is_known_as_such_and_watching_ends_with_it(words, status, monkeypatch):
    Path("t.py").write_text(SCRIPT)
    config = {"name": "t", "model": "t.py:Model", "max_steps": 10, "checkpoint": {"every_steps": 5}, "loggers": []}
    Path("t.json").write_text(json.dumps(config | {"accelerator": "cpu"}))
    monkeypatch.setenv("STAND", "1")
    with subprocess.Popen([sys.executable, "-c", SLOW_TO_START, *words]) as training:
        try:
            wait_until(lambda: (FOLDER / "checkpoints/last.ckpt").exists() and status()["step"] == 7)
            with subprocess.Popen([*ENGINE, "status", FOLDER, "--watch", "--json"], stdout=subprocess.PIPE) as watching:
                first = json.loads(watching.stdout.readline())
                training.kill()
                last = json.loads(watching.stdout.readlines()[-1])
        finally:
            training.kill()
    assert (first["status"], last["status"], watching.returncode) == ("running", "interrupted", 0)
    assert [(each["status"], each["step"]) for each in last["attempts"]] == [("killed", 7)]

    monkeypatch.delenv("STAND")
    subprocess.run([*ENGINE, *words], check=True)
    one, two = (found := status())["attempts"]
    assert (one["status"], two["status"], two["first_step"], found["seconds"]["redone"] > 0) == (
        "killed",
        "finished",
        5,
        True,
    )
    assert one["started"] < float(Path("imported").read_text()) < one["until"] < two["started"] < two["until"]


def test_a_stop_names_its_signal_and_loses_nothing(status):
    World.seconds, World.at_step = {"compute": 1}, lambda step: step == 7 and signal.raise_signal(signal.SIGTERM)
    with pytest.raises(Interrupted):
        by_config()
    assert status()["seconds_left"] == 13
    World.at_step = None
    by_config(resume=True)
    found = status()
    assert [(x["status"], x["reason"]) for x in found["attempts"]] == [("interrupted", "SIGTERM"), ("finished", None)]
    assert (found["seconds"]["redone"], found["seconds"]["compute"], found["advice"]) == (0, 20, None)


def test_a_refused_resume_is_no_attempt():
    by_script(max_epochs=1)
    before = (FOLDER / "attempts.json").read_bytes()
    with pytest.raises(ConfigError):
        by_script(resume=True, accumulate_grad_batches=2)
    assert (FOLDER / "attempts.json").read_bytes() == before


def test_the_fits_of_one_script_are_one_attempt_and_its_own_checkpoints_count_as_saving(status, monkeypatch):
    World.seconds = {"compute": 1}

    def write_slowly(*_, **__):
        World.now += 50

    for _ in range(2):
        trainer = attach(Trainer(**QUIET | {"max_epochs": 1, "enable_checkpointing": True}), name="t")
        monkeypatch.setattr(trainer.strategy.checkpoint_io, "save_checkpoint", write_slowly)
        trainer.fit(Planted())
        World.now += 9
    found = status()
    assert (len(found["attempts"]), found["step"], found["total_steps"]) == (1, 10, 10)
    assert {cause: x for cause, x in found["seconds"].items() if x} == {"compute": 10, "checkpoint": 100, "other": 9}


def _with_late_data_on_second_rank(fit):
    # The first rank's clock stands for its wait in the backward pass, of 4 seconds.
    World.seconds = {"compute": 5} if os.environ["RANK"] == "0" else {"compute": 1, "data": 4}
    by_config("strategy=ddp", "devices=2") if fit is by_config else by_script(strategy="ddp", devices=2)


@either
def test_time_in_which_another_rank_loads_its_data_is_waiting(fit, status):
    on_ranks(2, _with_late_data_on_second_rank, fit)
    found = status()
    assert (found["seconds"]["compute"], found["seconds"]["waiting"], found["advice"]["cause"]) == (20, 80, "waiting")


def test_the_length_of_a_run_is_unknown_until_its_last_stage(status):
    World.seconds, World.at_step = {"compute": 2}, raising(ValueError(), 8)
    with pytest.raises(ValueError):
        by_config("stages=[{name: a}, {name: b}]", "max_epochs=2")
    found = status()
    assert (found["total_steps"], found["seconds_left"]) == (None, None)
    assert [found["stage"][key] for key in ("name", "total_steps", "seconds_left")] == ["a", 10, 5 * 2]


def test_the_best_is_that_of_the_best_checkpoint_where_a_stage_has_other_validation_data(status):
    class Summing(Planted):
        def validation_step(self, batch):
            self.log("val_loss", batch.sum(), batch_size=1)

    rows = [{"train": Rows("data", 2), "val": Rows("validation", n), "batch_size": 8} for n in (2, 4)]
    by_config({"model": Summing, "checkpoint": {"monitor": "val_loss"}, "stages": [{"data": x} for x in rows]})
    best = status()["best"]["val_loss"]
    assert (best["value"], best["step"]) == (8, Run.open(FOLDER).best["step"])


def test_a_cause_of_under_a_second_gets_no_advice(status):
    World.seconds = {"validation": 0.1}
    by_script()
    assert status()["advice"] is None


def test_a_run_from_before_attempts_were_kept_shows_what_is_known(status, engine):
    shutil.copytree(REPO / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    found = status("runs/fixture")
    assert (found["step"], found["total_steps"], found["seconds_left"], found["attempts"]) == (8, 12, None, [])
    assert (set(found["seconds"].values()), found["best"]["val/loss"]["step"]) == ({None}, 6)
    assert "Its attempts and its time are unknown" in engine("status", "runs/fixture").out
    train("config.yaml", resume=True)
    assert "the time before step 8 are unknown" in engine("status", "runs/fixture").out


@pytest.mark.parametrize("text", ["[{", "{}", '[{"started": NaN}]', "\udcff"])
def test_a_damaged_record_of_attempts_stops_nothing(text, status, caplog):
    by_config("max_epochs=1")
    (FOLDER / "attempts.json").write_text(text, errors="surrogateescape")
    assert (status()["attempts"], "attempts.json is damaged" in caplog.text) == ([], True)
    by_config("max_epochs=2", resume=True)
    assert [each["first_step"] for each in status()["attempts"]] == [5]


@pytest.mark.parametrize("columns", [40, 80, 140])
def test_watching_fits_the_terminal_draws_over_itself_and_keeps_users_text_as_text(columns, engine, monkeypatch):
    nasty = "[red]日本\x1b[2J\n" + "x" * 150
    monkeypatch.setattr(Planted, "on_train_start", lambda self: self.log_dict({nasty: 1.0, "nan": float("nan")}))
    World.seconds = {"data": 5, "compute": 1}
    for step in range(12, 19):
        World.at_step = raising(ValueError(nasty), step)
        with pytest.raises(ValueError):
            by_config(resume=True)
    with monkeypatch.context() as patch:
        for name, value in {"COLUMNS": columns, "LINES": 30, "FORCE_COLOR": 1, "TERM": "xterm"}.items():
            patch.setenv(name, str(value))
        attempts = Run.open(FOLDER).attempts
        looks = iter([[*attempts[:-1], attempts[-1] | {"status": "running"}]] * 2)
        patch.setattr(Run, "attempts", property(lambda run: next(looks, attempts)))
        patch.setattr(time, "sleep", lambda seconds: None)
        output = engine("status", FOLDER, "--watch").out
    pyte.Stream(screen := pyte.Screen(columns, 30)).feed(output.replace("\n", "\r\n"))
    shown = "\n".join(screen.display)
    assert (output.count("runs/t/v0"), shown.count("runs/t/v0"), screen.display[0].split()[1]) == (3, 1, "failed")
    assert r"[red]日本\x1b[2J" in shown
    assert any("\u2800" < each <= "\u28ff" for each in shown) == (columns > 40)  # The curve gives way.


@pytest.mark.cold_start
def test_it_imports_no_torch():
    run = train(PLAIN)
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *ENGINE[1:], "status", run.folder, "--watch"],
        capture_output=True,
        text=True,
    )
    assert ("finished" in result.stdout, " rich" in result.stderr, " torch" in result.stderr) == (True, True, False)
