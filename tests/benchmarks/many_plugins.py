"""The section about many installed plugins. It imports no torch, so it also runs alone: python many_plugins.py"""

import compileall
import json
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import alternate, table, timed

COUNT, ROUNDS = 200, 9
ALONE, MANY = "ours alone", f"with {COUNT} more"
CONFIG = {"model": "torch.nn:Identity", "optimizer": "adamw", "callbacks": ["ema"], "max_epochs": 1}
COMMANDS = {"list-plugins": ["list-plugins"], "config": ["config", "config.json"]}
PLUGIN = '''
"""A component with typed options, and a listener."""

from pydantic import Field

from trainrig import Component, Options, hookimpl

API_VERSION = 1


class NoiseOptions(Options):
    strength: float = Field(0.1, gt=0, description="How much")
    every_steps: int = Field(10, gt=0, description="How often")


@hookimpl
def trainrig_{hook}():
    return [Component("{name}", "{name}.target:Noise", NoiseOptions, "Adds some noise")]


@hookimpl
def trainrig_run_ended(run, status):
    print(run.name, status)
'''
HOOKS = ("callbacks", "loggers", "samplers", "schedulers", "strategies")


def install(site):
    """With the files that pip would write."""
    for number in range(COUNT):
        (package := site / f"team{number}").mkdir()
        (package / "__init__.py").write_text(PLUGIN.format(name=package.name, hook=HOOKS[number % len(HOOKS)]))
        (package / "target.py").write_text("import torch\n")
        (info := site / f"{package.name}-1.0.dist-info").mkdir()
        readme = "A line of its README.\n" * 100
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package.name}\nVersion: 1.0\n\n{readme}")
        (info / "entry_points.txt").write_text(f"[trainrig]\n{package.name} = {package.name}\n")
    compileall.compile_dir(site, quiet=1)


def engine(words, site, *flags, **options):
    Path("config.json").write_text(json.dumps(CONFIG))
    command = [sys.executable, *flags, "-m", "trainrig", *words]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, check=True, **options)


def processor_time(work):
    def measure():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        work()
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return measure


def check(site):
    """All of them load, and no command imports torch."""
    rows = json.loads(engine(["list-plugins", "--json"], site, capture_output=True).stdout)
    assert sum(row["name"].startswith("team") and row["status"] == "ok" for row in rows) == COUNT
    for words in COMMANDS.values():
        lines = engine(words, site, "-X", "importtime", capture_output=True, text=True).stderr.splitlines()
        imported = {line.rpartition("|")[2].strip() for line in lines}
        assert "pluggy" in imported
        assert not imported & {"torch", "lightning", "numpy"}


def plugins(clock=timed):
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as site:
        install(Path(site))
        alternate({"check": partial(check, site)}, 0)
        for title, words in COMMANDS.items():
            work = {ALONE: partial(engine, words, empty), MANY: partial(engine, words, site)}
            seconds = alternate({name: clock(each) for name, each in work.items()}, ROUNDS)
            table(f"engine {title}, with no torch imported", seconds, "s", 1, [ALONE])


if __name__ == "__main__":
    plugins(processor_time if "--cpu" in sys.argv else timed)  # On a busy machine, only processor time says anything.
