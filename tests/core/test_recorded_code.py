"""source/ has the code that ran, however it was loaded and whenever it was edited."""

import colorsys
import importlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ENGINE, record, train
from trainrig import ConfigError, Engine, Run
from trainrig._registry import imports
from trainrig._registry.imports import forget_projects
from trainrig._registry.loading import loaded

CONFIG = """
name: t
seed: 1
loggers: []
model: project.py:Net
loss: torch.nn:MSELoss
data: {train: project.py:rows, val: project.py:rows, batch_size: 4}
optimizer: {name: sgd, args: {lr: 0.05}}
max_epochs: 2
"""
PROJECT = """
import importlib.util, json, runpy, torch
from pathlib import Path

NAME = "shi" + "ft"
HERE = Path(__file__).parent

def by_spec(file):
    spec = importlib.util.spec_from_file_location("loaded", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.VALUE

def by_exec():
    exec(HERE.joinpath("shift.py").read_text(), names := {})
    return names["VALUE"]

def rows():
    WHILE_DATA_LOAD
    x = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        return super().forward(x) * 1.0 + SHIFT
"""
WAYS = {
    "by name": "importlib.import_module(NAME).VALUE",
    "by runpy": "runpy.run_path(str(HERE / f'{NAME}.py'))['VALUE']",
    "from the working folder": "runpy.run_path(f'{NAME}.py')['VALUE']",
    "by spec": "by_spec(HERE / f'{NAME}.py')",
    "by exec": "by_exec()",
}


@pytest.fixture(autouse=True)
def _modules_forgotten():
    forget_projects()
    yield
    for name in ("project", "shift"):
        sys.modules.pop(name, None)


def write_project(shift="0", while_data_load="pass", at_import=""):
    code = PROJECT.replace("SHIFT", shift).replace("WHILE_DATA_LOAD", while_data_load)
    Path("project.py").write_text((code if "exec" in shift else code.replace('"shift.py"', "NAME")) + at_import)
    Path("config.yaml").write_text(CONFIG)
    Path("shift.py").write_text("VALUE = 0.5\n")
    Path("unrelated.py").write_text("PASSWORD = 'kept out of the run'\n")


@pytest.mark.parametrize("way", WAYS)
def test_an_evaluation_uses_each_file_as_training_loaded_it(way, caplog):
    write_project(WAYS[way])
    train("config.yaml", "max_epochs=1")
    run = train("config.yaml", resume=True)
    assert (
        sorted(os.listdir(run.folder / "source")) == ["project.py", "shift.py"] == list(run.record["source_checksums"])
    )
    assert "differ" not in caplog.text and not Path("__pycache__").exists()
    Path("shift.py").write_text("VALUE = 9.5\n")
    assert Run.open(run.folder).validate()["val/loss"] == run.metrics["val/loss"]


def test_an_edit_while_the_data_load_is_not_recorded_and_reaches_the_next_run():
    edit = "(file := Path('project.py')).write_text(file.read_text().replace('* 1' + '.0', '* 3' + '.0'))"
    write_project(while_data_load=edit)
    before = Path("project.py").read_text()
    run = train("config.yaml")
    assert (run.folder / "source/project.py").read_text() == before != Path("project.py").read_text()
    assert Run.open(run.folder).validate()["val/loss"] == run.metrics["val/loss"]
    assert train("config.yaml").metrics["val/loss"] != run.metrics["val/loss"]


@pytest.mark.parametrize(("old", "new", "has_bytecode"), [("* 1.0", "* 3.00", False), ('"ft"', '"fted"', True)])
def test_a_file_that_was_edited_after_the_caller_imported_it_is_refused(monkeypatch, old, new, has_bytecode):
    write_project()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", not has_bytecode)
    module = importlib.import_module("project")
    Path("project.py").touch()
    train("config.yaml")
    Path("project.py").write_text(Path("project.py").read_text().replace(old, new))
    with pytest.raises(ConfigError, match=r"project\.py was edited after this process had imported it"):
        train("config.yaml")
    importlib.reload(module)
    assert new in (train("config.yaml").folder / "source/project.py").read_text()


def test_a_job_runs_the_python_files_as_submitted_and_refuses_other_settings():
    reads = "SCALE = json.loads((HERE / 'settings.json').read_text())\nHERE.joinpath('.env').read_text()\n"
    write_project(f"SCALE * ({WAYS['by runpy']} + {WAYS['by spec']})", at_import=reads)
    for name in ("settings.json", ".env"):
        Path(name).write_text("2")
    submitted = train("config.yaml").metrics["val/loss"]
    Engine.from_config("config.yaml").freeze("frozen")
    assert not [file for file in Path("frozen").rglob("*") if file.name in ("settings.json", ".env")]
    shutil.rmtree("runs")
    Path("shift.py").write_text("VALUE = 9.5\n")
    Path(".env").write_text("renewed")

    def job(settings):
        Path("settings.json").write_text(settings)
        environment = os.environ | {"TRAINRIG_FROZEN": "frozen"}
        return subprocess.run([*ENGINE, "train", "config.yaml"], env=environment, capture_output=True, text=True)

    refused = job("3")
    assert refused.returncode == 2 and "settings.json" in refused.stderr and not Path("runs").exists()
    assert job("2").returncode == 0
    assert record(Path("runs/t/v0"))["metrics"]["val/loss"] == submitted
    assert Path("runs/t/v0/source/shift.py").read_text() == "VALUE = 0.5\n" and not Path("__pycache__").exists()


def test_a_python_that_is_installed_below_the_project_is_not_its_code():
    """As with a project in the home folder, which also holds conda."""
    own, library = Path("own.py").absolute(), Path(colorsys.__file__)
    own.touch()
    with imports.project([own.parent, library.parents[2]]):
        for file in (own, library):
            runpy.run_path(str(file))
    assert (own in loaded, library in loaded) == (True, False)
