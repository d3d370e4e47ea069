"""Kills real `engine train` processes at random moments, and compares each run with one that was left alone.

python tests/e2e/soak.py [KILLS [SEED]]
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import ENGINE, PLAIN, assert_identical, weights, zoo
from trainrig import Run

CONFIG = PLAIN | {
    "model": zoo("Net", noisy=True, hidden=20_000),  # Large enough that a save takes a while.
    "data": PLAIN["data"] | {"train": zoo("Augmented", n=120), "num_workers": 2},
    "optimizer": {"name": "adamw", "args": {"lr": 1e-4}},
    "schedulers": [
        {"name": "linear_warmup", "args": {"steps": 5}},
        {"name": "reduce_on_plateau", "args": {"patience": 0}},
    ],
    "accumulate": 2,
    "loggers": ["csv"],
    "checkpoint": {"monitor": "val/loss", "every_steps": 3, "background": True},
    "stages": [{"freeze": ["backbone"], "max_epochs": 4}, {"start_from": "best", "max_epochs": 8}],
}


def start(folder, version):
    command = [*ENGINE, "train", "c.json", f"version={version}", "--resume"]
    with (folder / "log").open("a") as log:
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, start_new_session=True)


def strike(process, run, rng, window):
    """Returns what was done, or None if the run finished first."""
    process.stdout.readline()  # The imports are over, and the folder is open.
    moment = rng.choice(["at random", "at random", "during a save"])
    deadline = time.monotonic() + rng.uniform(0, window)
    while time.monotonic() < deadline or (moment == "during a save" and not list(run.glob("checkpoints/.*.partial"))):
        if process.poll() is not None:
            return None
        time.sleep(0.0005)
    number, send = rng.choice([signal.SIGKILL, signal.SIGTERM]), rng.choice([os.kill, os.killpg])
    was_finished = json.loads((run / "run.json").read_text())["status"] == "finished"
    with suppress(ProcessLookupError):
        send(process.pid, number)
    status = process.wait(60)
    if was_finished or status == 0:
        return None
    assert status in ((-9,) if number == signal.SIGKILL else (143, -15)), f"{number.name} gave status {status}"
    return f"{number.name} {moment}"


def soak(folder, kills, seed):
    rng, done, runs = random.Random(seed), Counter(), 0
    (folder / "c.json").write_text(json.dumps(CONFIG))
    with start(folder, "whole") as process:
        process.stdout.readline()
        began = time.monotonic()
        process.communicate()
    window = (time.monotonic() - began) / 3  # About six kills a run, spread over all of it.
    whole = Run.open(folder / "runs/t/whole")
    while done.total() < kills:
        runs, earlier = runs + 1, done.total()
        run = folder / "runs" / "t" / f"struck{runs}"
        while True:
            with start(folder, run.name) as process:
                try:
                    what = strike(process, run, rng, window) if done.total() < kills else None
                    process.wait(120)
                finally:
                    process.kill()
            if what is None:
                break
            done[what] += 1
            assert Run.open(run).status in ("interrupted", "finished"), (folder / "log").read_text()
        if done.total() - earlier < 3:  # The machine was busier when the first run was timed.
            window /= 2
        assert Run.open(run).status == "finished", (folder / "log").read_text()
        for name in ("last", "best"):
            assert_identical(weights(run, name), weights(whole, name))
        for name in ("metrics.jsonl", "metrics.csv"):
            assert (run / name).read_text() == (whole.folder / name).read_text(), name
    assert "damaged" not in (folder / "log").read_text()
    return f"{done.total()} kills over {runs} runs, each bit-identical to the run left alone: {dict(done)}"


if __name__ == "__main__":
    count, seed = (*map(int, sys.argv[1:]), *(50, random.randrange(10**6))[len(sys.argv) - 1 :])
    print(f"seed {seed}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        print(soak(Path(name), count, seed))
