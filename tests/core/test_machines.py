"""Clusters' variables and file systems, other systems and Pythons, and installs without bytecode."""

import errno
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from resuming import assert_resumes, interrupted
from support import PLAIN, REPO, checkpoint, record, train, wait_until, zoo
from trainrig import ConfigError, Engine, RunFailed
from trainrig._build.hardware import resolve_hardware
from trainrig._folder.locks import locked
from trainrig._ranks.world import World, existing_world

TASK = "NTASKS=4 NNODES=2 PROCID=3 LOCALID=1"
STEP = f"{TASK} STEP_ID=0 STEP_NUM_NODES=2 STEP_TASKS_PER_NODE=2(x2)"
RANK = World(rank=3, size=4, local_rank=1, local_size=2)


def under_slurm(monkeypatch, variables):
    for name, _, value in (each.partition("=") for each in variables.split()):
        monkeypatch.setenv(name if name == "ENVIRONMENT" else f"SLURM_{name}", value)


@pytest.mark.parametrize(
    ("variables", "world"),
    [
        pytest.param(f"{TASK} ENVIRONMENT=BATCH", None, id="a batch script"),
        pytest.param(f"{STEP} ENVIRONMENT=BATCH", RANK, id="its srun"),
        pytest.param("NTASKS=4 NNODES=2 JOB_NAME=dev", None, id="salloc's shell on the login node"),
        pytest.param("NTASKS=4 PROCID=0 JOB_NAME=dev STEP_ID=4294967290", None, id="salloc's shell on a node"),
        pytest.param(f"{STEP} JOB_NAME=interactive", RANK, id="an srun in salloc"),
        pytest.param(f"{STEP} JOB_NAME=bash", RANK, id="an srun in srun's shell"),
    ],
)
def test_only_the_tasks_of_an_srun_are_ranks(monkeypatch, variables, world):
    """The variables are those that SLURM 22.05 sets."""
    under_slurm(monkeypatch, variables)
    assert existing_world() == world


@pytest.mark.parametrize(("task", "world"), [(["bash"], None), (["bash", "-c", "read; true"], RANK)])
def test_a_command_typed_into_sruns_shell_is_no_rank(monkeypatch, task, world):
    with subprocess.Popen(task, stdin=subprocess.PIPE) as process:
        under_slurm(monkeypatch, f"{STEP} JOB_NAME=dev PTY_PORT=1 TASK_PID={process.pid}")
        wait_until(psutil.Process(process.pid).cmdline)
        assert existing_world() == world


def test_uneven_tasks_are_named(monkeypatch, engine, config_file):
    under_slurm(monkeypatch, f"{STEP} STEP_TASKS_PER_NODE=3,1")
    done = engine("train", config_file)
    assert done.status == 2
    assert "4 tasks unevenly over 2 nodes (3,1)" in done.err


def test_a_file_system_that_cannot_sync_a_folder_will_do_and_a_failing_one_will_not(monkeypatch):
    def sync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    number = errno.EINVAL
    assert train(PLAIN).status == "finished"
    number = errno.EIO
    with pytest.raises(RunFailed, match="Input/output error"):
        train(PLAIN)


def test_libraries_get_their_bytecode_and_the_project_gets_none(tmp_path, monkeypatch):
    site, project = tmp_path / "project/.venv/site-packages", tmp_path / "project"
    for folder in (site, project / "parts"):
        folder.mkdir(parents=True)
    (site / "library_without_bytecode.py").write_text("from torch.nn import Linear")
    (project / "parts/layers.py").write_text("from library_without_bytecode import Linear")
    (project / "my.model.py").write_text("from parts.layers import Linear\ndef net(): return Linear(6, 3)")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    train(PLAIN, f"model={project}/my.model.py:net")
    assert [each.parent for each in project.rglob("__pycache__")] == [site]


@pytest.mark.parametrize(
    ("variables", "world"),
    [
        pytest.param({"LOCAL_RANK": "1"}, RANK, id="a script under srun has set them"),
        pytest.param({"MASTER_ADDR": "127.0.0.1"}, World(rank=3, size=4), id="a pod"),
    ],
)
def test_ranks_that_have_only_some_of_torchruns_variables(monkeypatch, variables, world):
    if "LOCAL_RANK" in variables:
        under_slurm(monkeypatch, STEP)
    for name, value in (variables | {"RANK": "3", "WORLD_SIZE": "4"}).items():
        monkeypatch.setenv(name, value)
    assert existing_world() == world


def test_a_task_that_sees_only_its_own_gpu_takes_that(monkeypatch):
    from trainrig._build.trainer import make_trainer

    under_slurm(monkeypatch, STEP)
    monkeypatch.setattr("trainrig._ranks.devices.Cuda.unavailable", lambda self: None)
    for name in ("torch.cuda.device_count", "torch.cuda.is_available"):
        monkeypatch.setattr(name, lambda: 1)
    plan = Engine.from_config(PLAIN, "accelerator=cuda")._plan
    with pytest.raises(ConfigError, match="device 1, and the machine has 1"):
        resolve_hardware(plan)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    monkeypatch.setattr("lightning.pytorch.utilities.rank_zero_only.rank", 0)  # The Trainer sets it.
    run = type("Run", (), {"folder": Path()})
    rest = {"accumulate": 1, "steps_before": 0, "callbacks": [], "loggers": [], "forced": {}}
    trainer = make_trainer(None, plan, plan.stages[0], resolve_hardware(plan), run, **rest)
    assert (trainer.strategy.root_device, trainer.local_rank, trainer.world_size) == (torch.device("cuda:0"), 1, 4)


def test_each_task_of_an_array_resumes_a_run_of_its_own(tmp_path, monkeypatch, caplog):
    def task(number, *overrides):
        under_slurm(monkeypatch, f"ARRAY_JOB_ID=7 ARRAY_TASK_ID={number}")
        return train(PLAIN, *overrides, resume=True)

    assert [task(number).folder.name for number in (0, 1)] == ["v0", "v1"]
    assert "give it a version" in caplog.text
    assert record(longer := task(0, "max_epochs=3"))["job"] == {"id": "7_0", "array_task": "0"}
    assert (longer.folder.name, record(longer)["step"]) == ("v0", 15)
    assert record(task(5, "version=v0", "max_epochs=4"))["step"] == 20


def test_lightnings_hint_about_srun_is_not_shown(tmp_path, monkeypatch, recwarn):
    (tmp_path / "srun").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    train(PLAIN)
    assert not [each for each in recwarn if "srun" in str(each.message)]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_run_is_still_guarded_and_a_kill_on_another_node_frees_it(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("trainrig._folder.locks._LEASE_SECONDS", 0.5)
    monkeypatch.setattr("trainrig._folder.locks._SECONDS_FOR_A_LOOK", 0.5)
    sources, folder = interrupted(tmp_path, PLAIN), tmp_path / "runs/t/v0"
    with locked(folder):
        lease = (folder / ".lease").read_text()
        with pytest.raises(ConfigError, match="another process is training"):
            train(*sources, resume=True)
    assert socket.gethostname() in lease
    (folder / ".lease").write_text(lease.replace(socket.gethostname(), "another-node"))
    assert train(*sources, resume=True).status == "finished"


def test_without_hard_links_the_last_checkpoint_is_not_copied(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def copy(source, target, real=shutil.copyfile):
        copied.append(Path(target).name)
        return real(source, target)

    copied = []
    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(shutil, "copyfile", copy)
    run = assert_resumes(tmp_path, [PLAIN], [7])
    assert checkpoint(run, "previous")["global_step"] == 5
    assert [name for name in copied if "ckpt" in name][:2] == [f".main-step{step}.ckpt.partial" for step in (5, 10)]
    assert not [name for name in copied if "previous" in name]


def test_on_windows_what_cannot_work_says_why_and_no_checkpoint_stays_mapped(tmp_path, monkeypatch, engine):
    sources, mapped, load = interrupted(tmp_path, PLAIN), [], torch.load
    for name in ("trainrig_ddp", "trainrig_sweep", "trainrig_batchsize_finder", "trainrig_buckets"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        rows = json.loads(engine("list-plugins", "--json").out)
        with pytest.raises(ConfigError, match="trainrig-ddp, which is unavailable: Windows lacks"):
            train(PLAIN, "devices=2")
    for name in ("trainrig_ddp", "trainrig_sweep", "trainrig_batchsize_finder", "trainrig_buckets"):
        del sys.modules[name]
    assert {row["name"] for row in rows if "Windows" in row["detail"]} == {
        "batchsize_finder",
        "buckets",
        "ddp",
        "sweep",
    }

    monkeypatch.setattr("trainrig._checkpoints.file_store.sys", type("sys", (), {"platform": "win32"}))
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: mapped.append(kwargs["mmap"]) or load(*args, **kwargs))
    train(*sources, resume=True)
    assert set(mapped) == {False}


def test_the_finder_refuses_an_apple_gpu():
    from trainrig._ranks.devices import Mps
    from trainrig_batchsize_finder.finder import FinderOptions, prepare

    with pytest.raises(ConfigError, match="a fork cannot use an Apple GPU"):
        prepare(type("Stage", (), {"device": Mps()}), FinderOptions())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="an older Python refuses such a file")
def test_an_annotation_may_name_what_only_type_checkers_import(tmp_path, engine):
    code = (
        "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self, sizes: tuple, log: Absent | None = None):\n"
    )
    (tmp_path / "lazy.py").write_text(f"{code}        assert sizes == (6, 3)\n        super().__init__(*sizes)")
    assert train(PLAIN, "model={name: 'lazy.py:Net', args: {sizes: [6, 3]}}").status == "finished"
    assert "Absent | None" in engine("describe", "lazy.py:Net").out


def test_a_torch_without_set_vital_still_reads_streams(monkeypatch):
    def getattr_(name, real=torch.__getattr__):
        return real("absent" if name == "set_vital" else name)

    monkeypatch.delitem(vars(torch), "set_vital", raising=False)
    monkeypatch.setattr(torch, "__getattr__", getattr_)
    assert train(PLAIN, {"data": {"train": zoo("Stream")}}).status == "finished"


def test_a_torch_whose_safe_loading_is_not_safe_is_named(monkeypatch, caplog):
    run = train(PLAIN)
    run.load_model()
    assert "CVE" not in caplog.text or torch.__version__ < "2.10"
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    run.load_model()
    assert "CVE-2026-24747" in caplog.text


@pytest.mark.cold_start
def test_the_last_collection_is_not_skipped_beside_nanobind():
    script = "import gc; from trainrig._base.exit import *; {}; skip_last_collection(); print(gc.get_freeze_count())"
    nanobind = "gc.freeze(); meta = type('nb_meta', (type,), {'__module__': 'nanobind'})"
    counts = [int(subprocess.check_output([sys.executable, "-c", script.format(each)])) for each in ("0", nanobind)]
    assert counts[0] > 10_000 > counts[1]


_UNDER_A_FORK_SERVER = """
import multiprocessing, os, signal, sys
from pathlib import Path
from trainrig import Engine

def blocked():
    sys.exit(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))

def callback():
    import lightning.pytorch as pl

    def leave(*_):
        own = multiprocessing.Process(target=blocked)
        own.start()
        own.join()
        Path("found").write_text(str([own.exitcode, *(each.pid for each in multiprocessing.active_children())]))
        os._exit(0)

    return pl.callbacks.LambdaCallback(on_train_batch_end=leave)

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    Engine.from_config(sys.argv[1], "data.num_workers=2", {"callbacks": [callback()]}).train()
"""


def test_a_fork_servers_workers_end_with_the_run_and_other_processes_keep_their_signals(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(PLAIN | {"data": {"train": zoo("Augmented")}}))
    (tmp_path / "script.py").write_text(_UNDER_A_FORK_SERVER)
    subprocess.run([sys.executable, "script.py", "c.json"], check=True, timeout=300)
    blocked, *workers = json.loads((tmp_path / "found").read_text())
    assert (blocked, len(workers)) == (0, 2)
    wait_until(
        lambda: not any(p.pid in workers and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])), 30
    )


@pytest.mark.cold_start
def test_the_scenarios_hold_on_a_pretend_accelerator():
    """torch takes a new type of device once in a process, and for good."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/devices"]
    command += ["--ignore", "tests/devices/test_real_device.py"]
    done = subprocess.run(command, cwd=REPO, env=os.environ | {"TEST_DEVICE": "fake"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
