"""docs/examples/team, installed from its wheel."""

import ast
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from support import ENGINE, REPO, assert_identical, weights
from trainrig import Run

TEAM = REPO / "docs/examples/team"
SECOND_VERSION = {
    'version = "1.0.0"': 'version = "2.0.0"',
    "decay: float = Field(0.3,": "decay: float = Field(0.8,",
    "import Field": "import AliasChoices, Field",
    "share: float = Field(0.25,": 'density: float = Field(0.5, validation_alias=AliasChoices("density", "share"),',
    "self, share: float": "self, density: float",
    "= share": "= density",
    "class TopK(": "class Sparsifier(",
    '"top_k", "team.compression:TopK",': '"sparse", "team.compression:Sparsifier",',
    "launcher=LAUNCHER": 'launcher=LAUNCHER, aliases=["top_k"]',
    "strategy: top_k": "strategy: sparse",
    "class Retrieval(": "class RecallAtK(",
    "retrieval:Retrieval": "retrieval:RecallAtK",
}
KILL = """
import os
from lightning.pytorch import Callback

class Kill(Callback):
    def on_train_batch_start(self, trainer, *_):
        if os.environ["KILL_AT"] == str(trainer.global_step) and trainer.is_global_zero:
            os.kill(os.getppid() if "RANK" in os.environ else os.getpid(), 9)  # The command itself.
            os.kill(os.getpid(), 9)
"""
SETTINGS = ["callbacks=[retrieval, kill.py:Kill]", "checkpoint={every_steps: 4, background: false}"]


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def release(name, edits=()):
        source, unused = Path(shutil.copytree(TEAM, name, ignore=shutil.ignore_patterns("__pycache__"))), set(edits)
        for file in [source / "pyproject.toml", *source.glob("team/**/*.*")]:
            text = file.read_text()
            for old in [each for each in edits if each in text]:
                text = text.replace(old, edits[old])
                unused.discard(old)
            file.write_text(text)
        assert not unused
        subprocess.run([sys.executable, "-m", "hatchling", "build", "--target=wheel"], cwd=source, check=True)
        (wheel,) = source.glob("dist/*.whl")
        assert "team/py.typed" in zipfile.ZipFile(wheel).namelist()
        shutil.rmtree("site", ignore_errors=True)
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target=site", wheel]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    return release


def engine(*words, kill_at=None):
    environment = os.environ | {"KILL_AT": str(kill_at)}
    done = subprocess.run([*ENGINE, *words], capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stderr[-4000:]
    return done.stdout + done.stderr


def in_database(folder):
    query = "SELECT step, name, value FROM metrics WHERE run = ? AND name NOT GLOB '[tm][ie]m*' ORDER BY step, name"
    with closing(sqlite3.connect("runs/metrics.sqlite")) as database:
        return database.execute(query, [Run.open(folder).record["id"]]).fetchall()


def assert_same_end(name):
    whole, killed = Path("runs", name, "whole"), Path("runs", name, "killed")
    assert_identical(weights(killed), weights(whole))
    assert in_database(killed) == in_database(whole)
    recall = {step: value for step, key, value in in_database(killed) if key == "val/recall"}
    assert list(recall) == [10, 20, 30, 40]

    state, generator = list(weights(killed).values()), torch.Generator().manual_seed(1)
    labels = torch.arange(101) % 10
    inputs = 3 * torch.eye(10, 32)[labels] + torch.randn(101, 32, generator=generator)
    embeddings = (inputs @ state[0].T + state[1]).relu() @ state[2].T + state[3]
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(embeddings).kneighbors()[1][:, 0]
    assert recall[40] == pytest.approx(float((labels[nearest] == labels).float().mean()))
    assert recall[40] > 0.5


def test_a_killed_run_resumes_through_an_upgrade_and_the_package_then_serves_a_script(release):
    shutil.copytree(TEAM / "demo", ".", dirs_exist_ok=True)
    Path("kill.py").write_text(KILL)
    train = ["train", "config.yaml", "strategy.args.share=0.1", *SETTINGS]
    release("first")
    engine(*train, "version=whole")
    engine(*train, "version=killed", kill_at=26)

    release("second", SECOND_VERSION)
    assert "from step 24" in engine(*train, "version=killed", "--resume")
    assert_same_end("demo")
    used = {each["kind"]: each for each in Run.open("runs/demo/killed").components if each["plugin"] == "team"}
    assert (used["scheduler"]["options"]["decay"], used["strategy"]["versions"]) == (0.3, ["1.0.0", "2.0.0"])

    run = ["strategy=sparse", "sampler=hard_examples", "schedulers=[trapezoid]", "loggers=[sqlite]", *SETTINGS]
    engine("run", *run, "version=whole", "train.py")
    engine("run", *run, "version=killed", "train.py", kill_at=26)
    engine("run", "--resume", *run, "version=killed", "train.py", kill_at=33)
    assert "from step 32" in engine("run", "--resume", *run, "version=killed", "train.py")
    assert_same_end("train")
    used = {each["kind"]: each for each in Run.open("runs/train/killed").components if each["plugin"] == "team"}
    assert (len(used), used["scheduler"]["options"]["decay"]) == (5, 0.8)


def test_it_passes_its_own_contract_checks(release, monkeypatch):
    release("first")
    monkeypatch.syspath_prepend("site")
    tests = {}
    exec((TEAM / "tests/test_team.py").read_text(), tests)  # Here, where Lightning is imported and the ranks are forks.
    try:
        for test in (each for name, each in tests.items() if name.startswith("test_")):
            marks = getattr(test, "pytestmark", ())
            for arguments in [[each] for mark in marks for each in mark.args[1]] or [[]]:
                test(*arguments)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "team"]:
            del sys.modules[name]


@pytest.mark.parametrize("file", sorted(TEAM.glob("team/*.py")), ids=lambda file: file.name)
def test_it_uses_no_global_variable_and_no_private_name(file):
    tree = ast.parse(file.read_text())
    assigned = [ast.unparse(each) for each in tree.body if isinstance(each, ast.Assign | ast.AnnAssign)]
    assert assigned in ([], ["API_VERSION = 1"])
    assert not [each for each in ast.walk(tree) if isinstance(each, ast.Global)]
    names = [getattr(each, key, None) for each in ast.walk(tree) for key in ("attr", "id", "module", "name")]
    parts = {part for name in names if name for part in name.split(".")}
    assert not {each for each in parts if each.startswith("_") and not each.endswith("__")}
