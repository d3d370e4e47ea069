"""What `engine submit` checks, freezes and writes, with no SLURM at hand."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ENGINE, PLAIN, record, train
from trainrig import Engine, Script


@pytest.fixture
def dry_run(engine, config_file, monkeypatch):
    def run(*arguments, command="train"):
        with monkeypatch.context() as bare:
            bare.setenv("PATH", "")
            done = engine("submit", command, config_file, *arguments, "--dry-run")
        done.directives = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", done.out, re.MULTILINE))
        return done

    return run


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("seed=1", ["1", "1", "1", None]),
        ("accelerator=gpu", ["1", "1", "1", "gpu:1"]),
        ("accelerator=cuda devices=4 num_nodes=2 data.num_workers=7", ["2", "4", "8", "gpu:4"]),
        ("devices=3 slurm.options.cpus_per_task=5", ["1", "3", "5", None]),
        ("accelerator=auto slurm.options.gres=gpu:a100:2", ["1", "2", "1", "gpu:a100:2"]),
        ("accelerator=gpu devices=2 slurm.options.gres=disk:9", ["1", "2", "1", "gpu:2,disk:9"]),
        ("accelerator=gpu devices=2 slurm.options.gpus-per-task=1", ["1", "2", "1", None]),
        ("accelerator=gpu devices=2 slurm.options.cpus-per-gpu=8", ["1", "2", "8", "gpu:2"]),
    ],
)
def test_nodes_tasks_cores_and_gpus_follow_from_the_config_on_a_machine_without_them(dry_run, settings, expected):
    done = dry_run(*settings.split())
    assert [done.directives.get(key) for key in ("nodes", "ntasks-per-node", "cpus-per-task", "gres")] == expected
    assert (done.status, Path("runs").exists()) == (0, False)


def test_options_for_each_gpu_or_task_hold_for_each_rank_and_hide_no_gpu_from_nccl(dry_run):
    settings = ["accelerator=gpu", "devices=2", "slurm.options={gpus-per-task: 'a100:1', cpus-per-gpu: 8}"]
    keys = ("gpus-per-task", "cpus-per-task", "cpus-per-gpu")
    run, sweep = dry_run(*settings), dry_run("seed=1,2", *settings, command="sweep")
    assert [run.directives.get(key) for key in keys] == ["a100:1", "8", None]
    assert [sweep.directives.get(key) for key in keys] == ["a100:2", "16", None]
    assert re.search(r"^srun .* --gpu-bind=none", run.out, re.MULTILINE)
    assert "--gpu-bind=none" not in dry_run(*settings, "slurm.options.gpu-bind=closest").out


def test_a_sweeps_worker_is_one_task_with_all_that_a_run_needs(dry_run):
    done = dry_run("seed=1,2,3", "sweep.workers=8", "accelerator=gpu", "devices=2", command="sweep")
    assert [done.directives[key] for key in ("array", "ntasks-per-node", "cpus-per-task", "gres")] == [
        "0-2",
        "1",
        "2",
        "gpu:2",
    ]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model.args.hiden=3", "Did you mean 'hidden'"),
        ("accelerator=cdua", "Did you mean 'cuda'"),
        ("devices=2 strategy=single_device", "runs one process, not 2"),
        ("accelerator=gpu devices=[1,2]", "Write devices: 2"),
        ("accelerator=gpu devices=-1", "Give a number"),
        ("accelerator=gpu devices=2 slurm.options.gres=gpu:4", "4 GPUs, and devices uses 2"),
        ("accelerator=gpu slurm.options.cpus-per-gpu=2 slurm.options.cpus-per-task=2", "Remove one"),
        ("slurm.options.cpus-per-gpu=2", "Use cpus-per-task"),
        ("slurm.options.gpus=1", "the run is on the CPU"),
        ("slurm.options.nodes=2", "follows from devices and num_nodes"),
        ("slurm.options.out=x", "log goes with its run"),
        ("slurm.options.p=x", "long options"),
        ('slurm.options.comment="a\\nb"', "one line"),
        ("slurm.time=4h", "HH:MM:SS"),
        ("slurm.time=2:00", "no time to train"),
        ("x-unused.api_key=abcd1234", "write ${env:NAME}"),
        ("devices=2 strategy=ddp strategy.args.max_restarts=1", "they cannot restart"),
        ("--retry-failed", "goes with sweep"),
    ],
)
def test_a_mistake_shows_on_the_login_node(dry_run, arguments, cause):
    done = dry_run(*arguments.split())
    assert (done.status, done.out) == (2, "")
    assert cause in done.err


def test_a_resume_that_would_be_refused_is_refused_at_once(dry_run, tmp_path, config_file):
    train(config_file)
    assert "optimizer.args.lr: 0.1 -> 0.5" in dry_run("optimizer.args.lr=0.5", "--resume").err
    assert "version=v0 --resume" in dry_run("max_epochs=3", "--resume").out
    assert f"version=v1 --resume --from {tmp_path}/runs/t/v0" in dry_run("--from", "runs/t").out


def test_without_sbatch_nothing_is_left_behind(engine, config_file, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = engine("submit", "train", config_file)
    assert (done.status, "no sbatch on PATH" in done.err, Path("runs").exists()) == (2, True, False)


def test_users_text_reaches_the_command_as_it_was_typed(dry_run, tmp_path, monkeypatch):
    text = """it's "a" $(touch made) `touch made`; * \\ {x}"""
    (folder := tmp_path / text.replace("\\", "")).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_TOKEN", "t0ps3cret")
    setup = ['srun() { printf "%s\\0" "$PWD" "$KEPT" "$@" >&2; }', "KEPT=${env:HF_TOKEN}", "touch() { :; }", "cd /"]
    script = dry_run(f"x-note={text}\n!", f"slurm.setup={json.dumps(setup)}").out
    said = subprocess.run(["bash"], input=script, capture_output=True, text=True).stderr.split("\0")
    assert (said[:2], f"x-note={text}\n!" in said, "t0ps3cret" in script) == ([str(folder), "t0ps3cret"], True, False)


_PROJECT = {
    "configs/base.yaml": "max_epochs: 1\nloggers: []\nloss: torch.nn:MSELoss",
    "configs/c.yaml": "extends: base.yaml\nmodel: ../code/my.model.py:net\ndata: {train: 'checkout.data:rows'}",
    "code/my.model.py": "import torch\nnet = lambda: torch.nn.Linear(__import__('parts.sizes').sizes.IN, 1)",
    "code/parts/__init__.py": "",
    "code/parts/sizes.py": "IN = 2",
    "src/checkout/__init__.py": "",
    "src/checkout/rows.txt": "5",
    "src/checkout/data.py": """
import importlib.resources, pathlib, torch

def rows():
    count = int(pathlib.Path(__file__).with_name("rows.txt").read_text())
    assert count == int(importlib.resources.files("checkout").joinpath("rows.txt").read_text())
    return torch.utils.data.TensorDataset(torch.ones(count * 32, 2), torch.ones(count * 32, 1))
""",
}


def test_a_frozen_project_needs_none_of_its_live_code_and_finds_its_live_data(tmp_path, monkeypatch):
    for name, text in _PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend("src")
    made = Engine.from_config("configs/c.yaml")
    made.freeze("frozen")
    for name in ("checkout", "checkout.data"):
        del sys.modules[name]
    for name in ("configs", "code"):
        shutil.rmtree(name)
    Path("src/checkout/data.py").write_text("raise SystemExit('this edit came too late')")
    Path("src/checkout/rows.txt").write_text("3")

    environment = os.environ | {"TRAINRIG_FROZEN": "frozen", "PYTHONPATH": str(tmp_path / "src")}
    subprocess.run([*ENGINE, "train", "configs/c.yaml"], env=environment, check=True)
    run = tmp_path / "runs/c/v0"
    assert (record(run)["step"], record(run)["source_root"]) == (3, str(tmp_path / "code"))
    assert made.config["model"]["name"] in (run / "config.yaml").read_text()


def test_a_reserved_version_is_for_its_job_alone_and_outlasts_a_refusal(engine, config_file):
    (reserved := Path("runs/t/v0/job/frozen")).mkdir(parents=True)
    assert engine("train", config_file, "version=v0").status == 2
    assert train(PLAIN, resume=True).folder.name == "v1"
    assert engine("train", config_file, "version=v0", "loss=null", "--resume").status == 2
    assert (train(PLAIN, "version=v0", resume=True).status, reserved.exists()) == ("finished", True)


@pytest.fixture
def dry_run_of_script(engine, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("train.py").write_text("raise SystemExit('it must not run on the login node')")
    return lambda words: engine("submit", "run", "--dry-run", *words.split())


def test_a_scripts_job_asks_for_what_is_given_and_leaves_the_script_its_arguments(dry_run_of_script):
    done = dry_run_of_script("accelerator=gpu devices=4 num_nodes=2 slurm.time=60 train.py --help devices=7 -- -m")
    assert {"--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4", "--time=60"} <= set(done.out.split())
    command = re.search(r"-m trainrig (.*) &", done.out)[1]
    assert re.fullmatch(r"run --resume slurm.time=60 .* version=v0 train.py --help devices=7 -- -m", command)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "no script was given"),
        ("absent.py", "there is no file absent.py"),
        ("-m absent", "there is no module absent"),
        ("devices=[0,1] train.py", "Give the number"),
        ("accelerator=tpu train.py", "gpu, cpu or auto"),
        ("max_epochs=3 train.py", "a script decides this itself"),
        ("--profile train.py", "go with train"),
        ("name=interactive train.py", "Set slurm.options.job-name"),
        ("train.py --api-key abcd1234efgh", "hold a secret"),
    ],
)
def test_a_mistake_about_a_script_shows_on_the_login_node(dry_run_of_script, words, cause):
    done = dry_run_of_script(words)
    assert (done.status, done.out, cause in done.err) == (2, "", True), done.err


_SCRIPTS_PROJECT = {
    "app/__init__.py": "",
    "app/beside.py": "WORD = 'kept'",
    "app/rows.txt": "5",
    "conf/model/small.yaml": "size: 1",
    "given.yaml": "size: 1",
    "src/checkout/__init__.py": "WORD = 'too'",
    "app/main.py": """
import inspect, pathlib, checkout
beside = __import__("app.beside" if __spec__ else "beside", fromlist=["WORD"])
def main(settings=dict(config_path="../conf")):
    print(beside.WORD, checkout.WORD, pathlib.Path(__file__).with_name("rows.txt").read_text())
    assert inspect.getfile(main) == __file__ and "rows.txt" in inspect.getsource(main)
main()
""",
}


@pytest.mark.parametrize(
    ("program", "config"), [("app/main.py", "given.yaml"), ("-m app.main", "conf/model/small.yaml")]
)
def test_a_frozen_script_runs_as_submitted_and_stops_if_its_config_has_changed(monkeypatch, program, config):
    for name, text in _SCRIPTS_PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend("src")
    words = [*program.split(), "--config=given.yaml"]
    Script(*words).freeze("frozen")
    for name in ("app/beside.py", "src/checkout/__init__.py"):
        Path(name).write_text("raise SystemExit('this edit came too late')")
    Path("app/main.py").unlink()

    def job():
        environment = os.environ | {"TRAINRIG_FROZEN": "frozen"}
        return subprocess.run([*ENGINE, "run", *words], env=environment, capture_output=True, text=True)

    assert ((done := job()).returncode, done.stdout) == (0, "kept too 5\n"), done.stderr
    Path(config).write_text("size: 2")
    assert ((done := job()).returncode, config in done.stderr) == (2, True)
