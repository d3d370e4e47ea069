import gc
import importlib.metadata
import json
import multiprocessing
import os
import signal
import sys
import uuid
from types import SimpleNamespace

import importlib_metadata
import pytest
from hypothesis import settings

import fork_server

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
    os.environ[name] = "http://127.0.0.1:9"  # A test that goes online by mistake stays on loopback.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", ORT_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1"
)
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_RUN_ID", "WANDB_RUN_ID", "WANDB_API_KEY"):
    os.environ.pop(name, None)  # A developer's own server must get nothing.
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs that the tests start would ignore it too.
if multiprocessing.get_all_start_methods()[0] == "forkserver":  # From Python 3.14. Each worker would import torch anew.
    multiprocessing.set_forkserver_preload(["__main__", "lightning.pytorch"])
pytest.register_assert_rewrite("resuming")
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def _once_for_what_is_installed(read):
    """Reading the distributions' metadata again, for each Engine and each Trainer, would be a third of a small run."""
    found = {}

    def remembered(*arguments, **keywords):
        folders = filter(os.path.isdir, sys.path)
        installed = tuple((each, name) for each in folders for name in os.listdir(each) if name.endswith("-info"))
        if (key := (installed, arguments, *keywords.items())) not in found:
            found[key] = read(*arguments, **keywords)
        return found[key]

    return remembered


importlib.metadata.entry_points = _once_for_what_is_installed(importlib.metadata.entry_points)
importlib_metadata.version = _once_for_what_is_installed(importlib_metadata.version)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests spend their time waiting for a timeout or for SLURM."""
    return os.cpu_count() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects and no garbage."""
    fork_server.install()  # Not sooner, or xdist's workers would be forks themselves.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _old_objects_frozen():
    """Otherwise each full collection, here and in every loader worker, would go through all the libraries again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


@pytest.fixture(autouse=True)
def _own_wandb_session(_in_own_folder):
    """wandb reads its variables once, and would keep one test's key, server and folders for the next."""
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture(autouse=True)
def _tests_are_no_source():
    """A script's run counts every module near it as loaded, and a later run in this process would copy them too."""
    from trainrig._registry.loading import loaded

    for file in [each for each in loaded if each.name.startswith("test_")]:
        del loaded[file]


@pytest.fixture(autouse=True)
def _cold_start_where_marked(request, monkeypatch, tmp_path_factory):
    """torchmetrics imports transformers, which adds a third to each start, unless that seems too old to be of use."""
    if request.node.get_closest_marker("cold_start"):
        (info := tmp_path_factory.mktemp("site") / "transformers-0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: transformers\nVersion: 0\n")
        monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
        monkeypatch.setenv(fork_server.COLD_START, "1")


@pytest.fixture
def engine(monkeypatch, capsys):
    """Runs the command line in this process, which saves importing Lightning again."""
    from trainrig._cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["engine", *map(str, arguments)])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as stop:
                main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def s3():
    """The environment variables of a server on loopback."""
    from s3 import s3_server

    with s3_server() as environment:
        yield environment


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """The URL of an empty work_dir. The cache is tmp_path/cache."""
    from s3 import BUCKET

    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (s3 | {"TRAINRIG_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("trainrig._folder.storage._sections", {})
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def config_file(tmp_path):
    from support import PLAIN

    file = tmp_path / "plain.json"
    file.write_text(json.dumps(PLAIN, indent=1))
    return file


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a plugin where Python finds it, with the files that pip would write."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    modules = []

    def install(name, code):
        modules.append(f"plugin_{name}")
        (site / f"plugin_{name}.py").write_text(f"from trainrig import *\n{code}")
        info = site / f"plugin_{name}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[trainrig]\n{name} = plugin_{name}\n")
        return site

    yield install
    for module in modules:
        sys.modules.pop(module, None)
