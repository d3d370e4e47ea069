"""Clusters' variables and file systems, and installs without bytecode."""

import errno
import os
import stat
import subprocess
import sys

import psutil
import pytest

from support import PLAIN, train, wait_until
from trainrig import RunFailed
from trainrig._hardware.world import World, existing_world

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
