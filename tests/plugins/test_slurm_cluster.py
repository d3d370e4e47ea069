"""Against a real SLURM, with two nodes on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ranked_script
from plugins import cluster
from plugins.cluster import ask
from support import ENGINE, PLAIN, ZOO, assert_identical, record, weights
from trainrig import Run

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.cold_start]
NAME = "it's 100% $x"
PACE = """
import time
from pathlib import Path

import lightning.pytorch as pl


class Pace(pl.Callback):
    def on_train_batch_end(self, *_):
        time.sleep(float(Path(__file__).with_name("seconds").read_text()))
"""


@pytest.fixture(scope="module")
def slurm_conf():
    if reason := cluster.why_not():
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    with cluster.running() as config:
        yield config


@pytest.fixture(autouse=True)
def _project(slurm_conf, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(slurm_conf))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shutil.copy(ZOO, "nets.py")
    Path("pace.py").write_text(PACE)
    Path("seconds").write_text("0")
    data = {"train": "nets.py:Augmented", "val": "nets.py:points", "batch_size": 4}
    settings = {"name": NAME, "model": {"name": "nets.py:Net", "args": {"noisy": True}}, "data": data}
    settings |= {"max_epochs": 30, "callbacks": ["pace.py:Pace"], "checkpoint": {"every_steps": 3}}
    Path("c.json").write_text(json.dumps(PLAIN | settings | {"slurm": {"time": "10:00"}}))
    yield
    ask("scancel", "--me")


def submit(engine, *arguments):
    done = engine("submit", *arguments)
    assert done.status == 0, done.err
    return re.search(r"Submitted job (\d+)", done.out)[1]


def facts(job):
    return dict(re.findall(r"(\w+)=(\S*)", ask("scontrol", "show", "job", job)))


def until(job, condition, seconds=180):
    """A job that has been requeued would wait for its credential to expire."""
    deadline = time.monotonic() + seconds
    while not condition():
        now = facts(job)
        logs = "".join(file.read_text() for file in Path().glob("runs/**/job/*.log"))
        assert time.monotonic() < deadline, f"{now}\n{logs}"
        if now.get("Reason") == "BeginTime":
            time.sleep(2)
            ask("scontrol", "update", f"job={job}", "StartTime=now")
        time.sleep(0.3)


def ended(job):
    until(job, lambda: not ask("squeue", "-h", "-j", job))
    return facts(job)["JobState"], int(facts(job)["Restarts"])


def trains(job, folder, turn):
    def has_begun():
        log = folder / "job/slurm.log"
        return log.exists() and len(re.findall("^(Training|Resuming)", log.read_text(), re.MULTILINE)) == turn

    def step():
        return Run.open(folder).history[-1]["step"] if Run.open(folder).history else 0

    until(job, has_begun)
    first = step()
    until(job, lambda: step() > first + 4)


def listed(engine):
    return [(row["version"], row["status"], row["job"]) for row in json.loads(engine("runs", "--json").out)]


def test_two_nodes_that_are_warned_requeued_and_killed_end_as_one_run_under_salloc_does(engine):
    allocation = ["salloc", "--nodes=2", "--ntasks-per-node=1", "--job-name=interactive"]
    subprocess.run([*allocation, "srun", *ENGINE, "train", "c.json"], check=True, timeout=300)
    (whole,) = Run.find()
    assert record(whole)["hardware"]["processes"] == 2

    Path("seconds").write_text("0.2")
    job = submit(engine, "train", "c.json", "num_nodes=2", "slurm.options.hold=true")
    folder, originals = whole.folder.with_name("v1"), {name: Path(name).read_text() for name in ("nets.py", "c.json")}
    assert listed(engine)[1] == ("v1", "submitted", f"job {job} pending (JobHeldUser)")
    assert "has a job already" in engine("submit", "train", "c.json", "version=v1", "--resume").err
    Path("nets.py").write_text("raise SystemExit('this edit came too late')")
    Path("c.json").unlink()
    ask("scontrol", "release", job)

    trains(job, folder, turn=1)
    assert listed(engine)[1] == ("v1", "running", f"job {job} running")
    ask("scancel", "--signal=USR1", job)
    trains(job, folder, turn=2)
    ask("scontrol", "requeue", job)
    trains(job, folder, turn=3)
    ask("scancel", "--signal=KILL", job)
    assert ended(job) == ("CANCELLED", 2)
    assert listed(engine)[1] == ("v1", "interrupted", f"job {job} has ended")

    for name, text in originals.items():
        Path(name).write_text(text)
    Path("seconds").write_text("0")
    assert ended(submit(engine, "train", "c.json", "num_nodes=2", "--resume")) == ("COMPLETED", 0)
    assert_identical(weights(folder), weights(whole))
    assert Run.open(folder).history == whole.history
    assert "frozen" not in (folder / "config.yaml").read_text() + (folder / "run.json").read_text()
    assert "has already finished" in engine("submit", "train", "c.json", "--resume").out


def test_a_script_on_two_nodes_is_requeued_once_for_a_warning_and_ends_as_under_the_stock_trainer(engine, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    lines = ["os.environ['EVENTS'] = '' if 'SLURM_RESTART_COUNT' in os.environ else sys.argv[2]"]
    for folder in ("stock", "ours"):
        ranked_script.script(folder, *lines, "train(devices=1, num_nodes=2)")
    srun = ["srun", "--nodes=2", "--ntasks-per-node=1", sys.executable, "train.py", "--resume", ""]
    subprocess.run(srun, cwd="stock", check=True, timeout=300)

    monkeypatch.chdir("ours")
    job = submit(engine, "run", "num_nodes=2", "slurm.options.hold=true", "train.py", "--resume", "7:all:10")
    assert listed(engine) == [("v0", "submitted", f"job {job} pending (JobHeldUser)")]
    code = Path("train.py").read_text()
    Path("train.py").write_text("raise SystemExit('this edit came too late')")
    ask("scontrol", "release", job)
    assert ended(job) == ("COMPLETED", 1)
    log = Path("runs/train/v0/job/slurm.log").read_text()
    assert (log.count("requeues itself"), "from step 8" in log, list(Path().glob("hpc*"))) == (1, True, [])
    assert ranked_script.outcome(".") == ranked_script.outcome("../stock")
    assert Path("runs/train/v0/source/train.py").read_text() == code


def test_a_sweep_is_an_array_of_workers(engine):
    job = submit(engine, "sweep", "c.json", "optimizer.args.lr=0.1,0.01,0.001", "max_epochs=1", "sweep.workers=2")
    Path("nets.py").unlink()
    assert ended(job) == ("COMPLETED", 0)
    runs = Run.find()
    assert sorted(run.config["optimizer"]["args"]["lr"] for run in runs if run.status == "finished") == [
        0.001,
        0.01,
        0.1,
    ]
    assert sorted(log.name for log in runs[0].folder.parent.glob("job/*.log")) == ["worker0.log", "worker1.log"]
    assert (runs[0].folder.parent / "best.yaml").exists()


@pytest.mark.parametrize(("line", "cause"), [("cd absent", "failed at: cd absent"), ("unset SEED", "SEED is not set")])
def test_a_failure_is_not_requeued(engine, monkeypatch, line, cause):
    monkeypatch.setenv("SEED", "1")
    job = submit(engine, "train", "c.json", "seed=${env:SEED}", f"slurm.setup=[{line}]")
    assert ended(job) == ("FAILED", 0)
    assert listed(engine) == [("v0", "submitted", f"job {job} has ended")]
    assert cause in Path(f"runs/{NAME}/v0/job/slurm.log").read_text()


@pytest.mark.parametrize("command", [["train"], ["sweep", "seed=1,2"]], ids=["train", "sweep"])
def test_a_refusal_leaves_nothing_behind(engine, command):
    done = engine("submit", command[0], "c.json", *command[1:], "slurm.partition=absent")
    assert (done.status, "invalid partition" in done.err, Path("runs").exists()) == (2, True, False)


def test_slurm_reads_the_scripts_own_directives_as_they_were_meant(engine, monkeypatch):
    comment = r"""a "b" 'c' \d # $(touch e)"""
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    settings = ["slurm.partition=gpu", "accelerator=auto", "devices=2", f"slurm.options.comment={comment}"]
    first = submit(engine, "train", "c.json", *settings)
    monkeypatch.delenv("SBATCH_PARTITION")
    for job in (first, ask("sbatch", "--parsable", f"runs/{NAME}/v0/job/job.sh")):
        assert ask("squeue", "-h", "-j", job, "-o", "%j|%k|%P") == f"{NAME}|{comment}|gpu"
        assert ask("squeue", "-h", "-j", job, "-o", "%b").endswith("gpu:2")


def test_preemption_and_the_time_limit_requeue_and_scancel_does_not(engine):
    Path("seconds").write_text("0.2")
    job = submit(engine, "train", "c.json", "max_epochs=1000", "slurm.time=2", "slurm.warning_seconds=30")
    folder = Path(f"runs/{NAME}/v0")
    trains(job, folder, turn=1)
    ask("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    trains(job, folder, turn=2)
    trains(job, folder, turn=3)
    ask("scancel", job)
    assert ended(job) == ("CANCELLED", 2)
    stops = re.findall(r"Stopped by (\w+)", (folder / "job/slurm.log").read_text())
    assert stops == ["SIGTERM", "SIGUSR1", "SIGTERM"]
