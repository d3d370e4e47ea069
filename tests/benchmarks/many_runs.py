"""The sections about sweeps and about comparing runs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import alternate, on_a_terminal, table, timed

from trainrig import Engine

HERE = Path(__file__).resolve().parent
CONFIG = {
    "model": f"{HERE / 'trial.py'}:Digits",
    "seed": 0,
    "max_epochs": 3,
    "accelerator": "cpu",
    "checkpoint": {"monitor": "val_loss"},
}
RATES, WIDTHS = "0.0003,0.001,0.003,0.01,0.03,0.1", "16,32,64,128"


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def engine(command, *overrides):
    Path("config.json").write_text(json.dumps(CONFIG))
    python("-m", "trainrig", command, "config.json", *overrides)


def sweep():
    cores = len(os.sched_getaffinity(0))
    hydra = partial(python, HERE / "hydra_app.py", "--multirun", f"model.lr={RATES}", f"model.hidden={WIDTHS}")
    ours = partial(engine, "sweep", f"model.args.lr={RATES}", f"model.args.hidden={WIDTHS}")
    work = {
        "Hydra, basic": hydra,
        "Hydra, joblib": partial(hydra, "hydra/launcher=joblib", f"hydra.launcher.n_jobs={cores}"),
        "trainrig, one worker": ours,
        "trainrig, a worker a core": partial(ours, f"sweep.workers={cores}"),
    }
    seconds = alternate({name: timed(each) for name, each in work.items()}, 3)
    table("24 trials of three epochs", seconds, "s", 1, ["Hydra, basic", "Hydra, joblib"])

    def a_further_trial():
        seeds = [",".join(map(str, range(count))) for count in (2, 26)]
        few, many = (timed(partial(engine, "sweep", "max_steps=1", f"seed={each}"))() for each in seeds)
        return (many - few) / 24

    contenders = {"engine train": timed(partial(engine, "train", "max_steps=1")), "a further trial": a_further_trial}
    table("A run of one step", alternate(contenders, 3, False), "s", 1, ["engine train"])


def listing():
    with tempfile.TemporaryDirectory() as scratch:
        with on_a_terminal():
            run = Engine.from_config(CONFIG, {"work_dir": scratch}).train()
        config = (run.folder / "config.yaml").read_text()
        for count in (100, 1000):
            for number in range(count):
                copy = Path(scratch, str(count), "run", f"v{number}")
                shutil.copytree(run.folder, copy, ignore=shutil.ignore_patterns("*.ckpt"))
                for name in ("config.yaml", ".config.yaml"):
                    (copy / name).write_text(config.replace("seed: 0", f"seed: {number}"))
        command = partial(python, "-m", "trainrig", "runs", "--sort", "val_loss")
        work = {f"{count:,} runs": timed(partial(command, Path(scratch, str(count)))) for count in (100, 1000)}
        table("engine runs --sort", alternate(work, 5), "s", 1, ["100 runs"])
