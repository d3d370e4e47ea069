"""`engine run` gives a script the process that `python` would, and resumes it. Python itself is the reference."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from trainrig._script.differences import changed_arguments

TRAIN = """
import argparse, os, random, sys
import numpy as np, torch
import {package} as pl
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--noise", type=float, default=0.1)
parser.add_argument("--seed", type=int)
parser.add_argument("--api-key")
arguments = parser.parse_args()
if arguments.seed:
    pl.seed_everything(arguments.seed)

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    def training_step(self, batch):
        print("step", self.global_step)
        if str(self.global_step) == os.environ.get("AT"):
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return (self.net(batch[0]) - 1 + arguments.noise * random.random()).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

order = [int(each) for each in {{str(each) for each in range(12)}}]
data = torch.tensor(np.random.rand(12, 2), dtype=torch.float32)[order if not arguments.seed else slice(None)]
train, _ = torch.utils.data.random_split(torch.utils.data.TensorDataset(data), [8, 4])
model = Net()
if not os.environ.get("SKIP"):
    trainer = pl.Trainer(max_epochs=arguments.epochs, enable_progress_bar=False, accelerator="cpu", logger=False)
    {attach}trainer.fit(model, torch.utils.data.DataLoader(train, 2, shuffle=True))
print("weights", [each.tolist() for each in model.parameters()])
"""
RUN = ["-m", "trainrig", "run"]
EVERY_STEP = "checkpoint={every_steps: 1, background: false}"


def python(*words, **variables):
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


def last_line(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.fixture
def train():
    Path("train.py").write_text(TRAIN.format(package="lightning", attach=""))


@pytest.fixture
def warm(monkeypatch):
    """`engine run` then has no reason to start Python again, and stays a fork of the tests' server."""
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setattr("fork_server._READ_AT_START", ("OMP_",))


SHOW = """
import atexit, sys
print(__name__, __file__, __package__, sys.argv, sys.path[0], "torch" in sys.modules, sorted(globals()))
atexit.register(lambda: print(sys.modules["__main__"].sys.argv))
{ending}
"""


@pytest.mark.cold_start
@pytest.mark.parametrize(
    ("program", "ending"),
    [
        (["project/__main__.py"], "sys.exit(3)"),
        (["project/__main__.py"], "raise ValueError('mine')"),
        (["-m", "project"], "sys.exit('text')"),
        (["project"], ""),
    ],
)
def test_a_script_runs_as_under_python(program, ending):
    Path("project").mkdir()
    Path("project/__main__.py").write_text(SHOW.format(ending=ending))
    words = [*program, "--resume", "name=x", "--help", "--", "a b"]
    stock, ours = python(*words), python(*RUN, "name=y", *words)
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert ours.stderr == stock.stderr if ending else "without a call of Trainer.fit" in ours.stderr
    assert not Path("runs").exists()


@pytest.mark.cold_start
def test_an_unseeded_script_resumes_with_its_split_and_its_order_of_sets():
    Path("train.py").write_text(TRAIN.format(package="pytorch_lightning", attach=""))
    assert python(*RUN, EVERY_STEP, "train.py", AT="5", SIGNAL="9").returncode == -signal.SIGKILL
    resumed = python(*RUN, "--resume", "train.py")
    assert resumed.stdout.count("step") == 3
    seeds = json.loads(Path("runs/train/v0/run.json").read_text())["script"]["seeds"]["0"]
    Path("seeded.py").write_text(
        f"seed = {seeds['generators']}; import random, runpy; random.seed(seed); import numpy\n"
        "numpy.random.seed(seed); import torch; torch.manual_seed(seed); runpy.run_path('train.py')"
    )
    assert last_line(resumed) == last_line(python("seeded.py", PYTHONHASHSEED=str(seeds["hashes"])))


@pytest.mark.cold_start
def test_a_trainer_of_the_old_package_can_be_attached_where_that_was_imported_first():
    attach = "import trainrig; trainrig.attach(trainer, resume=True); "
    Path("train.py").write_text(TRAIN.format(package="pytorch_lightning", attach=attach))
    stopped = python("train.py", "--seed=1", AT="2", SIGNAL="15")
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (143, False)
    resumed = python("train.py", "--seed=1")
    assert resumed.stdout.count("step") == 5
    Path("train.py").write_text(TRAIN.format(package="pytorch_lightning", attach=""))
    assert last_line(resumed) == last_line(python("train.py", "--seed=1"))


@pytest.mark.usefixtures("train", "warm")
def test_a_signal_saves_and_a_resume_may_be_longer_but_not_otherwise_different(engine):
    stopped = python(*RUN, "train.py", "--seed", "1", "--api-key", "first-key-1234", AT="2", SIGNAL="15")
    assert (stopped.returncode, "Step 3 is saved" in stopped.stderr) == (143, True)
    assert "interrupted" in engine("runs").out
    files = {each: each.read_bytes() for each in Path("runs").rglob("*") if each.is_file()}
    assert not any(b"first-key" in each for each in files.values())
    assert Path("runs/train/v0/source/train.py") in files

    resume = [*RUN, "--resume", "train.py", "--api-key=second-key-5678"]
    for changed, message in [
        (["--seed=1", "--noise", "0.2"], "--noise was not given, and is 0.2"),
        (["--seed=2", "--epochs=3"], "--seed was 1, and is 2"),
    ]:
        refused = python(*resume, *changed)
        assert (refused.returncode, message in refused.stderr, "step" in refused.stdout) == (2, True, False)
    skipped = python(*resume, "--seed=1", SKIP="1")
    assert (skipped.returncode, "after 0 of the 1 fits" in skipped.stderr) == (2, True)
    assert Path("runs/train/v0/run.json").read_bytes() == files[Path("runs/train/v0/run.json")]

    longer = python(*resume, "--epochs", "3", "--seed=1")
    assert longer.stdout.count("step") == 9
    assert last_line(longer) == last_line(python("train.py", "--epochs", "3", "--seed=1"))


HYDRA = """
import hydra, runpy, sys
@hydra.main(version_base=None, config_path=".", config_name="settings")
def main(settings):
    sys.argv[1:] = [f"--seed={settings.seed}"]
    runpy.run_path(hydra.utils.to_absolute_path("train.py"))
main()
"""
CLI = """
import os, torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
class Model(BoringModel):
    def on_train_batch_start(self, batch, index):
        print("step")
        if str(self.global_step) == os.environ.get("AT"):
            os.kill(os.getpid(), 9)
print(LightningCLI(Model).model.layer.weight.tolist())
"""
OF_CLI = ["fit", "--seed_everything=1", "--trainer.max_steps=8", "--trainer.enable_progress_bar=false"]


@pytest.mark.usefixtures("train", "warm")
@pytest.mark.parametrize(
    ("code", "arguments"), [(HYDRA, ["seed=2", "hydra.job.chdir=true"]), (CLI, OF_CLI)], ids=["hydra", "cli"]
)
def test_a_program_with_a_parser_of_its_own_resumes(code, arguments):
    Path("app.py").write_text(code)
    Path("settings.yaml").write_text("seed: 1")
    assert python(*RUN, EVERY_STEP, "app.py", *arguments, AT="6", SIGNAL="9").returncode == -signal.SIGKILL
    resumed = python(*RUN, "--resume", "app.py", *arguments)
    assert last_line(resumed) == last_line(python("app.py", *arguments))
    assert resumed.stdout.count("step") == 2


@pytest.mark.usefixtures("train", "warm")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no script was given"),
        (["trian.py"], "there is no file trian.py"),
        (["python", "train.py"], "leave python out"),
        (["--resum", "train.py"], "no option --resum"),
        (["resume=true", "train.py"], "write --resume"),
        (["work_dri=x", "train.py"], "Did you mean 'work_dir'"),
        (["max_epochs=3", "train.py"], "a script decides this itself"),
        (["config.yaml"], "engine train config.yaml"),
    ],
)
def test_bad_input_is_named_before_the_script_runs(words, message, engine):
    Path("config.yaml").touch()
    done = engine("run", *words)
    assert (done.status, message in done.err, done.out) == (2, True, "")


def test_arguments_are_compared_by_what_they_say():
    assert not changed_arguments(["a", "--x", "1", "--y=2", "k=3"], ["a", "+k=3", "--y", "2", "--x=1"])
    changes = changed_arguments(["a", "fit", "--x", "-1", "--fast"], ["b", "test", "--x", "-2"])
    assert [tuple(each) for each in changes] == [
        *[("the script", "a", "b"), ("an argument", "fit", "test")],
        *[("--x", "-1", "-2"), ("--fast", "given", None)],
    ]


OUTPUTS = """
import atexit
atexit.register(open, "after.txt", "w")
import lightning as L
stock = L.Trainer
L.Trainer = lambda **given: stock(
    **given | {"logger": L.pytorch.loggers.CSVLogger(".", version=0)},
    callbacks=[L.pytorch.callbacks.ModelCheckpoint("kept", "best", enable_version_counter=False)],
)
"""


@pytest.mark.usefixtures("train", "warm")
def test_verify_proves_a_script_exact_and_leaves_its_results_alone(engine):
    Path("train.py").write_text(OUTPUTS + Path("train.py").read_text())
    for earlier in ("kept/best.ckpt", "lightning_logs/version_0/metrics.csv"):
        Path(earlier).parent.mkdir(parents=True)
        Path(earlier).write_text("of a real run")
    before = {each: each.is_file() and each.read_bytes() for each in Path().rglob("*")}
    done = engine("verify", "train.py", "--epochs", "50")
    assert (done.status, "The resume is exact" in done.out, "12 steps" in done.out) == (0, True, True), done.err
    assert {each: each.is_file() and each.read_bytes() for each in Path().rglob("*")} == before


@pytest.mark.usefixtures("train", "warm")
def test_verify_finds_state_that_a_resume_loses(engine):
    code = Path("train.py").read_text().replace("random.random()", "next(COUNT)")
    Path("train.py").write_text(f"import itertools\nCOUNT = itertools.count()\n{code}")
    done = engine("verify", "train.py", "--epochs=1")
    assert (done.status, "first to differ is the loss, at batch 2 of epoch 0" in done.err) == (1, True), done.err
