"""Follows the tutorial and each guide as a reader would, in a folder that stands for a clone.

A code block whose first line names a file is saved as that file. The lines of an `sh` block are run, but for pip's.
A `text` block is part of what the last command printed, with other numbers. "..." stands for anything.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.pretrained import SOURCES, use_tiny_models
from plugins import cluster
from support import REPO, wait_until
from trainrig import Run

PAGES = {page.stem: page for page in [REPO / "docs/tutorial.md", *sorted(REPO.glob("docs/guides/*.md"))]}
NEED_TRANSFORMERS = ["hugging-face", "language-model"]
APART = ["sweep", "cluster", "debugging", "team"]  # The last needs a package: test_team_features.py has its steps.


@pytest.fixture
def follow(engine, tmp_path, monkeypatch):
    def run(line, is_tiny):
        program, *arguments = shlex.split(line, comments=True)
        if program == "engine" and (arguments[0] == "run" or arguments[-1].endswith(".py")):  # It takes the process.
            done = subprocess.run([sys.executable, "-m", "trainrig", *arguments], capture_output=True, text=True)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            return done.stdout + done.stderr
        if program == "engine":
            done = engine(*arguments)
            expected = re.search(r"# exits with (\d+)", line)
            assert (done.status or 0) == (int(expected[1]) if expected else 0), f"{line}\n{done.out}{done.err}"
            return done.out + done.err
        if program == "pip":
            assert all(Path(each.partition("[")[0]).exists() for each in arguments if each.startswith(".")), line
        elif program == "cd":
            monkeypatch.chdir(*arguments)
        elif program == "cp":
            shutil.copytree(*arguments[1:], ignore=shutil.ignore_patterns("runs"))
            if is_tiny:
                use_tiny_models(Path(arguments[-1], "config.yaml"))
        else:
            assert program == "python", line
            monkeypatch.syspath_prepend(os.getcwd())
            runpy.run_path(*arguments, run_name="__main__")
        return ""

    def follow(name, is_tiny=False):
        printed = ""
        for kind, body in re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE):
            if file := re.match(r"# (\S+\.(py|yaml))\n", body):
                Path(file[1]).write_text(body)
            elif kind == "sh":
                printed = "".join(run(line, is_tiny) for line in body.splitlines())
            elif kind == "text":
                for line in body.splitlines():
                    assert re.search(".*".join(map(re.escape, shape(line).split("..."))), shape(printed)), printed

    monkeypatch.setenv("COLUMNS", "80")  # The reader's terminal, which the tables adapt to.
    for folder in ("docs", "plugins"):
        (tmp_path / folder).symlink_to(REPO / folder)
    yield follow
    for name in ("project", "model", "faults", "noise", "rounding", "my_strategy"):
        sys.modules.pop(name, None)


def shape(text):
    return re.sub(r" +", " ", re.sub(r"\d+(\.\d+)?(e-\d+)?|[▁-█]+", "0", text)).strip()


@pytest.mark.parametrize("name", [name for name in PAGES if name not in [*NEED_TRANSFORMERS, *APART]])
def test_its_commands_work(follow, name):
    follow(name)
    assert {run.status for run in Run.find("runs")} == {"finished"}


def test_the_debugging_guide_shows_each_fault(follow, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(True))
    follow("debugging")
    skipping, stalled, _, one_batch = Run.find("runs")
    assert (skipping.metrics["train/skipped_steps"], stalled.status) == (30, "failed")
    assert one_batch.metrics["train/loss"] < 0.02
    assert stops


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", NEED_TRANSFORMERS)
def test_a_guide_with_a_pretrained_model(follow, name, source):
    follow(name, is_tiny=source == "tiny")
    assert list(Path().glob("*/model.safetensors"))


@pytest.mark.cold_start
def test_the_sweep_guide(follow):
    follow("sweep")
    assert len(Run.find("runs/digits-folds")) == 15


@pytest.mark.cold_start
@pytest.mark.xdist_group("slurm")
def test_the_cluster_guide(follow, monkeypatch):
    if reason := cluster.why_not():
        pytest.skip(reason)
    with cluster.running() as config:
        monkeypatch.setenv("SLURM_CONF", str(config))
        follow("cluster")
        wait_until(lambda: [run.status for run in Run.find("runs")] == ["finished"])
