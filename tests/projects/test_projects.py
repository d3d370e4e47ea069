"""Real libraries' own modules, under trainrig and under the stock Trainer. Run by `make test-projects`.

Each folder here is a project: `config.yaml` and `project.py` are what its user would write, and `stock.py` sets the
same up for the stock Trainer. A project costs three processes: an `engine train` that is killed, and the two scripts
in `harness`. Every comparison is exact.
"""

import json
import math
import os
import runpy
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from projects.common import ENVIRONMENT, HERE, assert_same, kill_at, tally, write_data
from support import ENGINE

read = runpy.run_path(HERE / "harness" / "results.py")["read"]

# Every project trains twelve batches, and no epoch of theirs ends at the sixth.
BATCHES, SAVED_AT, KILLED_AFTER = 12, 6, 7
OLD, NEW = "pytorch_lightning", "lightning.pytorch"


@dataclass
class Case:
    name: str
    package: str
    data: str  # A function of synthetic.py.
    evaluates: list[str]
    predicts: str | None = None  # The field of a prediction that is compared, or "" for all of it.
    fixed_order: dict = field(default_factory=lambda: {"data": {"shuffle": False}})
    overrides: list[str] = field(default_factory=list)
    logs: bool = True  # Whether the module logs anything as it trains.


CASES = [
    Case(
        "oml_retrieval",
        OLD,
        "photos",
        ["validate"],
        predicts="embeddings",
        fixed_order={"data": {"train": "project.py:fixed_batches"}},
    ),
    Case(
        "lightly_simclr",
        OLD,
        "photos",
        [],
        fixed_order={"model": {"args": {"fixed": True}}},
    ),
    Case("lightly_linear", OLD, "photos", ["validate"]),
    Case("neuralforecast_nhits", OLD, "sales", ["validate"], predicts=""),
    Case("forecasting_tft", NEW, "sales", ["validate", "test"], predicts="prediction"),
    Case(
        "torchgeo_segmentation",
        NEW,
        "landsat_scenes",
        ["validate", "test"],
        fixed_order={"data": {"module": {"name": "project.py:FixedPatches"}}},
    ),
    Case(
        "torchgeo_cli",
        NEW,
        "sentinel_patches",
        ["validate", "test"],
        overrides=["imports=[torchgeo.trainers, torchgeo.datamodules]"],
    ),
    Case("chemprop_mpnn", NEW, "molecules", ["validate", "test"], predicts="", fixed_order={}),
    Case("anomalib_fastflow", NEW, "parts", ["validate", "test"], predicts="anomaly_map"),
    Case(
        "anomalib_padim",
        NEW,
        "parts",
        ["test"],
        predicts="anomaly_map",
        logs=False,
    ),
    Case("tabular_embedding", OLD, "customers", ["validate", "test"], predicts="logits"),
]


def write_project(case, folder):
    shutil.copytree(HERE / case.name, folder, dirs_exist_ok=True)
    write_data(case.data, folder)
    own = YAML(typ="safe").load(folder / "config.yaml").get("callbacks", [])
    common = {"name": "project", "accelerator": "cpu", "trainer": {"log_every_n_steps": 1}}
    saving = {"every_steps": SAVED_AT, "background": False}  # Written by the time of the kill.
    files = {
        "case.json": asdict(case),
        "comparable.json": common | case.fixed_order | {"callbacks": [*own, "probes:Reseed"]},
        "killable.json": common | {"callbacks": [*own, "probes:Tally"], "checkpoint": saving},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def kill_in_mid_epoch(case, folder):
    command = [*ENGINE, "train", "config.yaml", *case.overrides, "killable.json", "version=killed"]
    environment = os.environ | ENVIRONMENT | {"TALLY": "before-kill.tally", "HOLD_AFTER": str(KILLED_AFTER)}
    with (folder / "killed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    return kill_at(process, folder, "before-kill", KILLED_AFTER)


@dataclass
class Project:
    case: Case
    folder: Path
    killed_status: int

    def result(self, name):
        return read(self.folder, name)


def run_project(case, folder):
    write_project(case, folder)
    status = kill_in_mid_epoch(case, folder)
    for script in ("under_trainrig", "under_stock"):
        log = folder / f"{script}.log"
        with log.open("w") as output:
            command, environment = [sys.executable, "-m", script], os.environ | ENVIRONMENT
            done = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output, timeout=900)
        assert done.returncode == 0, log.read_text()
    return Project(case, folder, status)


_projects = {}


@pytest.fixture
def project(case, tmp_path_factory):
    if case.name not in _projects:
        _projects[case.name] = run_project(case, tmp_path_factory.mktemp(case.name))
    return _projects[case.name]


def each(cases):
    return pytest.mark.parametrize("case", [pytest.param(case, id=case.name) for case in cases])


def by_step_and_name(rows, first_step):
    return {
        (int(row["step"]) - first_step, name): math.nan if value is None else value
        for row in rows
        for name, value in row.items()
        if name not in ("stage", "epoch", "step")
    }


@each(CASES)
def test_it_trains_from_its_config(project):
    assert project.result("unbroken")["status"] == "finished"
    assert tally(project.folder, "unbroken") == BATCHES


@each(CASES)
def test_the_weights_are_the_stock_trainers(project):
    stock = project.result("stock")
    assert_same(project.result("compared")["weights"], stock["weights"])
    with pytest.raises(AssertionError):
        assert_same(stock["untrained"], stock["weights"])


@each(case for case in CASES if case.logs)
def test_the_logged_values_are_the_stock_trainers(project):
    theirs = by_step_and_name(project.result("stock")["rows"], first_step=0)
    ours = by_step_and_name(project.result("compared")["history"], first_step=1)
    assert theirs
    assert_same({key: value for key, value in ours.items() if key[1] != "lr" or key in theirs}, theirs)


@pytest.mark.parametrize(
    ("case", "method"),
    [pytest.param(case, method, id=f"{case.name}-{method}") for case in CASES for method in case.evaluates],
)
def test_evaluation_gives_the_stock_trainers_numbers(project, method):
    theirs = project.result(f"stock-{method}")
    assert theirs
    assert_same(project.result(f"our-{method}"), theirs)


@each(case for case in CASES if case.predicts is not None)
def test_predictions_are_the_stock_trainers(project):
    assert_same(project.result("our-predict"), project.result("stock-predict"))


@each(CASES)
def test_the_librarys_own_loader_reads_our_checkpoint(project):
    loaded = project.result("loaded")
    assert_same(loaded["weights"], project.result("stock")["weights"])
    for method, outputs in loaded["outputs"].items():
        assert_same(outputs, project.result(f"stock-{method}"))


@each(CASES)
def test_a_killed_run_goes_on_from_the_middle_of_its_epoch(project):
    assert project.killed_status == -signal.SIGKILL, (project.folder / "killed.log").read_text()
    assert project.result("resumed")["status"] == "finished"
    assert tally(project.folder, "killed") == BATCHES - SAVED_AT


@each(CASES)
def test_the_resumed_run_ends_as_the_unbroken_one(project):
    resumed, unbroken = project.result("resumed"), project.result("unbroken")
    assert_same(resumed["weights"], unbroken["weights"])
    assert resumed["history"] == unbroken["history"]


@each(CASES)
def test_verify_passes_it(project):
    assert project.result("verified") is None
