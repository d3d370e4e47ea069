"""Kills one run in a bucket again and again. Each time it loses its disk, and comes back on 1 to 4 processes.

python tests/e2e/lost_machines.py [KILLS [SEED]]

Under `strategy: elastic`, it must end with the bits of an unbroken run on one process, in a plain folder.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
import fork_server
from s3 import BUCKET, s3_server
from support import ENGINE, PLAIN, assert_identical, wait_until, weights, zoo

MOST_STEPS = 20
"""In one life, so that the run outlasts its kills."""
PACED = """
import os, pathlib, time
import lightning.pytorch as pl

class Paced(pl.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        if trainer.is_global_zero and "PACED" in os.environ:
            with pathlib.Path(os.environ["PACED"]).open("a") as file:
                file.write(".")
            time.sleep(0.04)
"""


def config(kills):
    steps = kills * MOST_STEPS // 2 + MOST_STEPS
    return PLAIN | {
        "model": zoo("Net", noisy=True, hidden=2000),
        "data": PLAIN["data"] | {"train": zoo("Augmented", n=200), "batch_size": 4},
        "strategy": "elastic",
        "global_batch_size": 24,
        "precision": "bf16-mixed",
        "optimizer": {"name": "adamw", "args": {"lr": 1e-3}},
        "schedulers": [{"name": "reduce_on_plateau", "args": {"patience": 2, "factor": 0.9}}],
        "trainer": {"gradient_clip_val": 1, "log_every_n_steps": 1},
        "callbacks": ["ema", "paced.py:Paced"],
        "checkpoint": {"monitor": "val/loss", "every_steps": 2},
        "max_epochs": None,
        "stages": [{"freeze": ["backbone.0"], "max_steps": steps // 2}, {"max_steps": steps * 3 // 2}],
        "buckets": {"lease_seconds": 2},
    }


def start(folder, environment, *arguments):
    command = [*ENGINE, "train", "c.json", *arguments, "--resume"]
    with (folder / "log").open("a") as log:
        return subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)


def lose_machine(process):
    """All its processes freeze before any dies, so that none can tidy up after another."""
    found = set()
    with suppress(psutil.NoSuchProcess):
        while new := {(root := psutil.Process(process.pid)), *root.children(recursive=True)} - found:
            found |= new
            for each in new:
                with suppress(psutil.NoSuchProcess):
                    each.suspend()
    for each in found:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def strike(process, steps, rng):
    """Returns what was done."""
    moment, count = rng.choice(["while starting", *["in training"] * 5, "after a warning"]), rng.randint(1, MOST_STEPS)
    if moment == "while starting":
        deadline = time.monotonic() + rng.uniform(0, 4)
        wait_until(lambda: time.monotonic() > deadline or steps.stat().st_size)
    else:
        wait_until(lambda: steps.stat().st_size >= count or process.poll() is not None)
        time.sleep(rng.uniform(0, 0.05))
    assert process.poll() is None, f"it has ended by itself, with status {process.returncode}"
    if moment == "after a warning":
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            assert process.wait(rng.choice([0.1, 60])) == 143
    return moment


def soak(folder, server, kills, seed):
    rng, done, disk, steps = random.Random(seed), Counter(), folder / "disk", folder / "steps"
    (folder / "c.json").write_text(json.dumps(config(kills)))
    (folder / "paced.py").write_text(PACED)
    assert start(folder, {}, "devices=1").wait() == 0, (folder / "log").read_text()
    for life in range(kills + 1):
        shutil.rmtree(disk, ignore_errors=True)
        steps.write_text("")
        machine = server | {"TRAINRIG_CACHE": str(disk)} | ({"PACED": str(steps)} if life < kills else {})
        devices = rng.randint(1, 4)
        process = start(folder, machine, f"work_dir=s3://{BUCKET}/soak", f"devices={devices}")
        try:
            if life < kills:
                done.update([strike(process, steps, rng), f"on {devices}"])
            else:
                assert process.wait(1200) == 0
        except AssertionError as error:
            raise AssertionError(f"life {life}: {error}\n{(folder / 'log').read_text()[-3000:]}") from None
        finally:
            if process.poll() is None:
                lose_machine(process)
    shutil.rmtree(disk)
    fetch = f"from trainrig import Run; Run.open('s3://{BUCKET}/soak/t').load_model(checkpoint='last')"
    subprocess.run([sys.executable, "-c", f"{fetch}; {fetch.replace('last', 'best')}"], env=os.environ | machine)
    (struck,), whole = disk.glob("*/*/soak/t/*/"), folder / "runs/t/v0"
    for name in ("last", "best"):
        assert_identical(weights(struck, name), weights(whole, name))
    assert (struck / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()
    places = sorted(set(map(int, re.findall(r"Resuming .* from step (\d+)", (folder / "log").read_text()))))
    assert places, "no life has gone on from another"
    return f"{kills} kills, {len(places)} places of resume up to step {places[-1]}: {dict(sorted(done.items()))}"


if __name__ == "__main__":
    count, seed = (*map(int, sys.argv[1:]), *(100, random.randrange(10**6))[len(sys.argv) - 1 :])
    print(f"seed {seed}", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    fork_server.install()
    with tempfile.TemporaryDirectory() as name, s3_server() as environment:
        print("The bits of the unbroken run, after", soak(Path(name), environment, count, seed))
