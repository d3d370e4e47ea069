"""Whether `engine status` finds the delays that were planted in a run, and what a step pays for that."""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import peers
import planted
import psutil
from harness import on_a_terminal
from lightning.pytorch import Callback

from trainrig._base.stopwatch import Stopwatch
from trainrig._lightning.timing import timed

ENGINE = [sys.executable, "-m", "trainrig"]
KILLED_AT, SECONDS_DOWN = (70, 110), 10


def causes():
    config = {"name": "planted", "model": f"{planted.__file__}:Planted", "max_epochs": planted.EPOCHS}
    commands = {"a config": ["train", "config.json", "--resume"], "a script": ["run", "--resume", planted.__file__]}
    for kind, words in commands.items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Path("config.json").write_text(json.dumps(config | {"accelerator": "cpu"}))
            began, expected = time.time(), _killed_twice([*ENGINE, *words])
            wall = time.time() - began
            found = json.loads(subprocess.check_output([*ENGINE, "status", "runs/planted", "--json"]))["seconds"]
        print(f"\n### Time by cause: {kind}, killed twice\n\n| | s planted | s found | ratio |\n|---|---|---|---|")
        for cause, seconds in found.items():
            figures = (f"{expected[cause]:.2f}", f"{seconds / expected[cause]:.3f}") if expected[cause] else ("", "")
            print(f"| {cause} | {figures[0]} | {seconds:.2f} | {figures[1]} |")
        total = sum(found.values())
        print(f"| all, against the wall time | {wall:.2f} | {total:.2f} | {total / wall:.3f} |", flush=True)


def _killed_twice(command):
    """The seconds of sleep by cause. Those of a step that an earlier process had taken are redone."""
    expected, furthest, log = Counter(), 0, Path("sleeps.jsonl")
    for last_step in (*KILLED_AT, None):
        log.write_text("")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while last_step and process.poll() is None:
                if f'"step": {last_step}}}' in log.read_text():
                    process.kill()
                time.sleep(0.05)
        sleeps = [json.loads(line) for line in log.read_text().splitlines()]
        first = next(index for index, each in enumerate(sleeps) if each["step"])
        for index, each in enumerate(sleeps[first:], first):  # What comes before is part of the start.
            step = next((later["step"] for later in sleeps[index:] if later["step"]), furthest + 1)
            expected["redone" if step <= furthest else each["cause"]] += each["seconds"]
        if last_step:
            furthest = last_step
            time.sleep(SECONDS_DOWN)
            expected["down"] += SECONDS_DOWN
    return expected


class _Alternating(Callback):
    """Only every other epoch has the accounting. Neighbouring epochs tell its cost apart from any drift."""

    def __init__(self):
        self.seconds, self.of_threads = [], 0.0

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch % 2:
            _extra.enter_context(timed(trainer, stopwatch := Stopwatch(time.time())))
            stopwatch.end_setup()
        self.seconds.append(-time.thread_time())

    def on_train_epoch_end(self, trainer, module):
        self.seconds[-1] += time.thread_time()
        _extra.close()

    def on_train_end(self, trainer, module):
        ours = {each.native_id for each in threading.enumerate() if each.name in _THREADS}
        self.of_threads = sum(x.user_time + x.system_time for x in psutil.Process().threads() if x.id in ours)


_extra = ExitStack()
_THREADS = ("attempt log", "requests")


def accounting():
    epochs, steps_in_epoch, probe = 2000, 29, _Alternating()
    untimed = mock.patch("trainrig._stages.stage.timed", lambda *_: ExitStack())
    with tempfile.TemporaryDirectory() as folder, chdir(folder), on_a_terminal(), untimed:
        peers.trainrig(peers.digits(), epochs, {"callbacks": [probe]}, "checkpoint.every_epochs=0")
    without, with_it = probe.seconds[::2], probe.seconds[1::2]
    step = statistics.median(without) / steps_in_epoch * 1e6
    costs = {
        "accounting, in the step": statistics.median(b - a for a, b in zip(without, with_it, strict=True)),
        "the threads that write the status and look for requests": probe.of_threads / epochs,
    }
    print(f"\n### Operating costs, in a step of {step:.0f} µs of CPU time\n\n| | µs a step | share |\n|---|---|---|")
    for name, seconds in (costs | {"all": sum(costs.values())}).items():
        print(f"| {name} | {(cost := seconds / steps_in_epoch * 1e6):.1f} | {cost / step:.2%} |")
