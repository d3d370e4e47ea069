"""Real libraries through their own APIs and commands, under `python` and under `engine run`.

No script here knows of trainrig. Each program runs four times, from a cold start: under `python`, under `engine run`,
under `engine run` until it is killed, and under `engine run --resume`. Every comparison is exact.
"""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from projects.common import ENVIRONMENT, HERE, assert_same, kill_at, tally, write_data
from support import ENGINE

LEFT = 6
"""The batches that a killed program has yet to save. That is in the middle of an epoch of its last fit."""


@dataclass
class Program:
    name: str
    command: list[str]  # What follows `python`.
    data: str | None  # A function of synthetic.py.
    results: list[str]  # Patterns for the files that are compared.
    batches: int  # In all its fits and searches.


def script(name, data, batches, *results):
    return Program(name, [str(HERE / "scripts" / f"train_{name}.py")], data, list(results), batches)


def installed(command, arguments):
    return [str(Path(sys.executable).with_name(command)), *arguments.split()]


PROGRAMS = [
    script("oml", "photos", 12, "checkpoints/*.ckpt"),
    Program(
        "lightly",
        installed(
            "lightly-ssl-train",
            "input_dir=data/train pre_trained=False model.name=resnet-9 model.width=0.125 collate.input_size=32 "
            "criterion.memory_bank_size=[32,128] loader.batch_size=8 loader.num_workers=2 trainer.max_epochs=3",
        ),
        "photos",
        ["*.ckpt"],
        12,
    ),
    script("neuralforecast", "sales", 24, "result.pt", "forecasts.csv"),
    script("forecasting", "sales", 12, "result.pt"),
    Program(
        "torchgeo",
        ["-m", "torchgeo", "fit", "--config", str(HERE / "torchgeo_cli" / "config.yaml")],
        "sentinel_patches",
        ["lightning_logs/**/*.ckpt"],
        12,
    ),
    Program(
        "chemprop",
        installed(
            "chemprop",
            "train -i data/molecules.csv -o out --target-columns y --splits-column split --pytorch-seed 0 "
            "--ensemble-size 2 --epochs 3 --batch-size 8 --dropout 0.1 --message-hidden-dim 16 --ffn-hidden-dim 16",
        ),
        "molecules",
        ["out/*/best.pt", "out/*/checkpoints/*.ckpt", "out/*/test_predictions.csv"],
        24,
    ),
    script("anomalib", "parts", 24, "result.pt"),
    script("tabular", "customers", 12, "result.pt", "predictions.csv"),
    script("scvi", None, 24, "result.pt", "history-*.csv"),
    script("gluonts", "sales", 12, "result.pt", "lightning_logs/**/*.ckpt"),
    script("darts", "sales", 12, "result.pt"),
    script("uncertainty", "photos", 20, "result.pt", "lightning_logs/**/*.ckpt"),
]


@dataclass
class Outcome:
    program: Program
    folder: Path

    def start(self, launcher, name, **variables):
        environment = os.environ | ENVIRONMENT | {"TALLY": str(self.folder / f"{name}.tally"), **variables}
        with (self.folder / f"{name}.log").open("w") as log:
            command, environment["TALLY_EVERY_TRAINER"] = [*launcher, *self.program.command], "1"
            return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)

    def run(self, launcher, name):
        self.status = kill_at(self.start(launcher, name), self.folder, name, None)
        self.log = (self.folder / f"{name}.log").read_text()
        self.batches = tally(self.folder, name)

    def kill_and_resume(self):
        saving, count = ["checkpoint.every_steps=1", "checkpoint.background=false"], self.program.batches - LEFT + 1
        process = self.start([*ENGINE, "run", *saving], "killed", HOLD_AFTER=str(count))
        self.killed_status = kill_at(process, self.folder, "killed", count)
        self.run([*ENGINE, "run", "--resume", *saving], "resumed")

    def results(self):
        assert self.status == 0, self.log
        found = [sorted(self.folder.glob(pattern)) for pattern in self.program.results]
        assert all(found)
        return {str(file.relative_to(self.folder)): _read(file) for files in found for file in files}


def _read(file):
    if file.suffix == ".csv":
        return torch.tensor(list(file.read_bytes()))
    found = torch.load(file, weights_only=False)
    return found if file.name == "result.pt" else found["state_dict"]


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda program: program.name)
def outcomes(request, tmp_path_factory):
    program = request.param
    found = [Outcome(program, tmp_path_factory.mktemp(f"{program.name}-{x}")) for x in ("stock", "attached", "killed")]
    for each in found if program.data else ():
        write_data(program.data, each.folder)
    stock, attached, resumed = found
    stock.run([sys.executable], "stock")
    assert (stock.status, stock.batches) == (0, program.batches), stock.log
    attached.run([*ENGINE, "run"], "attached")
    resumed.kill_and_resume()
    return found


def test_under_engine_run_a_program_gives_what_it_gives_under_python(outcomes):
    stock, attached, _ = outcomes
    assert_same(attached.results(), stock.results())
    assert attached.batches == stock.batches


def test_a_killed_program_trains_only_what_was_left(outcomes):
    *_, resumed = outcomes
    assert resumed.killed_status == -signal.SIGKILL, (resumed.folder / "killed.log").read_text()
    assert (resumed.status, resumed.batches) == (0, LEFT), resumed.log


def test_a_resumed_program_gives_what_it_gives_under_python(outcomes):
    stock, _, resumed = outcomes
    assert_same(resumed.results(), stock.results())
