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

import pandas as pd
import pytest
import torch

from e2e.pretrained import SOURCES, use_tiny_models
from plugins import cluster
from support import REPO, wait_until
from trainrig import Run

PAGES = {page.stem: page for page in [REPO / "docs/tutorial.md", *sorted(REPO.glob("docs/guides/*.md"))]}
NEED_TRANSFORMERS = ["hugging-face", "language-model"]
APART = [
    "sweep",
    "cluster",
    "debugging",
    "tabular",
    "team",
]  # The last needs a package: test_team_features.py has its steps.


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


def test_the_tabular_guide_gives_each_customer_its_own_score(follow):
    follow("tabular")
    run, scores = Run.open("runs/churn"), pd.read_parquet("scores.parquet")
    rows = [line.split(",") for line in Path("new.csv").read_text().splitlines()[1:]]
    expected = run.load_model()(torch.tensor([list(map(float, row[1:])) for row in rows])).sigmoid()
    assert list(scores.customer) == [row[0] for row in rows]
    assert list(scores.probability) == pytest.approx(expected.flatten().tolist(), rel=1e-5)
    assert run.best["value"] < 0.5


@pytest.mark.parametrize("source", SOURCES)
def test_the_hugging_face_guide(follow, source):
    from transformers import pipeline

    follow("hugging-face", is_tiny=source == "tiny")
    assert len(pipeline("text-classification", "classifier").tokenizer) > 50


@pytest.mark.parametrize("source", SOURCES)
def test_the_language_model_guide_ends_in_a_pipeline_that_needs_no_trainrig(follow, source):
    from transformers import AutoTokenizer

    follow("language-model", is_tiny=source == "tiny")
    run = Run.open("runs/lora")
    tokenizer = AutoTokenizer.from_pretrained(run.config["model"]["args"]["base"])
    prompt = tokenizer("Platform 4 for", return_tensors="pt")
    expected = tokenizer.decode(run.load_model().generate(**prompt, max_new_tokens=5, do_sample=False)[0])
    shutil.rmtree("../downloads", ignore_errors=True)
    code = """
import runpy, sys
sys.modules.update(dict.fromkeys(["trainrig", *(name for name in sys.modules if name.startswith("trainrig"))]))
runpy.run_path("generate.py")
"""
    printed = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "".join(printed.split()) == "".join(expected.split())
    assert source == "tiny" or "the service to" in printed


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
