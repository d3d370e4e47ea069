"""A new environment outside the checkout. It borrows the third-party packages of this one, and needs no index."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from support import REPO
from trainrig._registry.kinds import ALL_KINDS

PLUGINS = sorted(folder.name for folder in (REPO / "plugins").iterdir())
pytestmark = [pytest.mark.xdist_group("packaging"), pytest.mark.cold_start]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env")
        site = Path(sysconfig.get_path("purelib"))
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in site.iterdir():
            if "trainrig" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (next((folder / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))

    def run(self, program, *arguments, status=0):
        command = [self.folder / "env" / "bin" / program, *arguments]
        # pip downloads nothing here, and a machine's own constraints may not admit the packages that are borrowed.
        variables = {name: each for name, each in os.environ.items() if not name.startswith("PIP_")}
        variables["PIP_CONFIG_FILE"] = os.devnull
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def pip_install(self, *things):
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", *things)

    def plugins(self):
        return {row["name"]: row["status"] for row in json.loads(self.run("engine", "list-plugins", "--json"))}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["make", "-C", REPO, "dist-only", f"DIST={folder}", f"PYTHON={sys.executable}"], check=True)
    return folder


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(REPO / "plugins", folder / "plugins", ignore=shutil.ignore_patterns("__pycache__"))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "x"],
    ):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.fixture
def environment(tmp_path, dist):
    made = Environment(tmp_path)
    made.pip_install(next(dist.glob("trainrig-*.whl")))
    return made


def test_there_is_a_typed_wheel_and_an_sdist_for_the_core_and_each_plugin(dist):
    for name in ("trainrig", *(f"trainrig_{plugin}" for plugin in PLUGINS)):
        with zipfile.ZipFile(next(dist.glob(f"{name}-*.whl"))) as wheel:
            assert f"{name}/py.typed" in wheel.namelist()
            metadata = wheel.read(next(file for file in wheel.namelist() if file.endswith("METADATA"))).decode()
        assert name == "trainrig" or "Requires-Dist: trainrig<1,>=0." in metadata
        with tarfile.open(next(dist.glob(f"{name}-*.tar.gz"))) as sdist:
            assert any(file.endswith(f"{name}/py.typed") for file in sdist.getnames())
    assert len(list(dist.iterdir())) == 2 * (1 + len(PLUGINS))


def test_the_core_trains_alone_and_each_plugin_appears_works_and_can_go(environment, dist, git_url):
    run, folder = environment.run, environment.folder
    assert environment.plugins() == {"core": "ok"}
    run("engine", "init", ".")
    assert "trainrig_tensorboard-" in run("engine", "train", "config.yaml", "max_epochs=1"), "how to get TensorBoard"

    for index, plugin in enumerate(PLUGINS):
        wheel = next(dist.glob(f"trainrig_{plugin}-*.whl"))
        environment.pip_install(f"{git_url}#subdirectory=plugins/{plugin}" if index % 2 else wheel)
        assert environment.plugins() == dict.fromkeys(["core", *PLUGINS[: index + 1]], "ok")

    everything = [
        "sampler=class_balance",
        "loggers=[tensorboard, wandb, mlflow]",
        "callbacks=[batchsize_finder]",
        "devices=2",
    ]
    out = run("engine", "train", "config.yaml", "max_epochs=1", "accelerator=cpu", "version=all", *everything)
    assert ("2 processes" in out, "Chosen: batch size 64" in out) == (True, True)
    assert all(list((folder / "runs/digits/all").glob(files)) for files in ("tensorboard/events*", "wandb/offline-*"))
    assert list(folder.glob("runs/mlartifacts/*/artifacts/config.yaml"))
    assert "does not run on cpu" in run(
        "engine", "train", "config.yaml", "strategy=xpu_single", "accelerator=cpu", status=2
    )

    run("python", "-m", "pip", "uninstall", "-y", "trainrig-samplers")
    assert environment.plugins() == {name: "ok" for name in ("core", *PLUGINS) if name != "samplers"}
    complaint = run("engine", "train", "config.yaml", "sampler=class_balance", status=2)
    environment.pip_install(complaint.partition("pip install ")[2].strip())
    assert environment.plugins()["samplers"] == "ok"


def test_a_new_plugin_of_every_kind_installs_passes_its_tests_and_trains(environment):
    run, names = environment.run, {kind: f"my-{kind}" for kind in ALL_KINDS}
    for kind, name in names.items():
        run("engine", "new-plugin", name, "--kind", kind)
    environment.pip_install(*(f"./{name}" for name in names.values()))
    assert environment.plugins() == dict.fromkeys(["core", *names.values()], "ok")
    assert "51 passed" in run("python", "-m", "pytest", *names.values())
    run("engine", "list-plugins", "--check")

    run("engine", "init", ".")
    # The model and the data set are made for the tiny run, where their own tests have trained them.
    settings = [f"{kind}s=[my-{kind}]" for kind in ("logger", "scheduler", "callback")]
    settings += [f"{kind}=my-{kind}" for kind in ("strategy", "sampler", "optimizer", "loss")]
    settings += ["metrics.top2=my-metric", "my-section.text=hello"]
    run("engine", "train", "config.yaml", "max_epochs=2", *settings)
    lines = (environment.folder / "runs/digits/v0/my-logger.txt").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["10", "20"], "half of the 20 batches in each epoch"
    assert "'lr'=0.000145 " in lines[-1]
    assert "gradients/norm" in lines[-1]
    assert (environment.folder / "runs/digits/v0/my-section-note.txt").read_text() == "hello"
    assert (environment.folder / "runs/digits/v0/my-listener.log").read_text().endswith("finished\n")
    assert "val/top2" in run("engine", "my-command", "runs/digits")
