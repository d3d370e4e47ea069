"""Folders are moved, copied, linked and deleted between commands. Each command must be right, or refuse.

Every base run has a seed of its own, and all that descends from it keeps its frozen backbone. So the weights tell
where a run came from, whatever its records say. `python test_moved_folders.py COUNT` tries further seeds.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest

from support import PLAIN, train, weights
from trainrig import ConfigError, Engine, Run, RunFailed, listed_runs
from trainrig._builtin.comparing.entries import means
from trainrig_sweep import sweep

SMALL = [PLAIN, {"freeze": ["backbone"], "max_epochs": 1, "data": {"batch_size": 40}}]
BIRTH = "birth"
"""A file in each run that the test has made, with its number. It travels with the folder."""


def backbone(folder):
    return weights(folder)["model.backbone.0.weight"].sum().item()


def birth(folder):
    return int((folder / BIRTH).read_text())


def runs_in(folder):
    return [each for each in sorted(folder.glob("*")) if (each / "run.json").exists()]


class World:
    def __init__(self, seed):
        self.chance, self.work_dir, self.count = random.Random(seed), Path("runs"), 0
        self.rates, self.branched_from, self.checked, self.log = [0.1, 0.3], {}, Counter(), []

    def number(self):
        self.count += 1
        return self.count

    def born(self, run):
        if is_new := not (run.folder / BIRTH).exists():
            (run.folder / BIRTH).write_text(str(self.number()))
        return is_new

    def sources(self, name, *more):
        return [*SMALL, {"work_dir": str(self.work_dir), "name": name}, *more]

    def pick(self, name):
        found = runs_in(self.work_dir / name)
        return self.chance.choice(found) if found else None

    def disturb(self):
        patterns = ["base/*", "base/*", "branch/*", "tuned/*", "*", "s-sweep*", "s-sweep*/trial[0-9]*", None]
        if (pattern := self.chance.choice(patterns)) is None:
            self.work_dir.mkdir(exist_ok=True)
            new = Path(f"runs{self.number()}")
            self.chance.choice([os.rename, lambda *paths: shutil.copytree(*paths, symlinks=True)])(self.work_dir, new)
            self.log.append(f"work_dir is now {new}")
            self.work_dir = new
        elif found := [each for each in sorted(self.work_dir.glob(pattern)) if each.exists()]:
            source, action = self.chance.choice(found), self.chance.choice(["move", "copy", "link", "delete"])
            names = ["base", "s-sweep0", "s-sweep1"] if source.parent == self.work_dir else ["v0", "v1", "trial0"]
            names = [
                each for each in names if each[0] == source.name[0] and not os.path.lexists(source.with_name(each))
            ]
            target = source.with_name(self.chance.choice([*names, f"{source.name[0]}x{self.number()}"]))
            self.log.append(f"{action} {source} {target}")
            if action == "move":
                source.rename(target)
            elif action == "copy":
                shutil.copytree(source, target, symlinks=True)
            elif action == "link":
                target.symlink_to(source.name)
            else:
                source.unlink() if source.is_symlink() else shutil.rmtree(source)

    def train_base(self):
        shift = timedelta(seconds=self.chance.randint(-3600, 3600))
        clock = mock.Mock(now=lambda zone: datetime.now(zone) + shift)
        with mock.patch("trainrig._stages.resume_point.datetime", clock):
            assert self.born(train(*self.sources("base", f"seed={self.number()}")))
        return True

    def open_newest(self):
        if found := runs_in(self.work_dir / "base"):
            run = Run.open(self.work_dir / "base")
            assert birth(run.folder) == max(map(birth, found))
            assert run.validate()["val/loss"] == run.history[-1]["val/loss"]
            return True

    def average(self):
        if self.work_dir.exists():
            for entry in means(listed_runs(self.work_dir.resolve()), ["seed"]):
                births = [birth(run.folder) for run in entry.runs if (run.folder / BIRTH).exists()]
                assert len(births) == len(set(births))
            return True

    def branch(self):
        if parent := self.pick("base"):
            given = self.chance.choice([parent, parent / "checkpoints/last.ckpt"])
            had = [
                each for each in runs_in(self.work_dir / "branch") if self.branched_from[birth(each)] == birth(parent)
            ]
            run = Engine.from_config(*self.sources("branch", "seed=null", "max_epochs=2")).train(True, parent=given)
            assert self.born(run) == (not had)
            assert self.branched_from.setdefault(birth(run.folder), birth(parent)) == birth(parent)
            assert backbone(run.folder) == backbone(parent) and run.record["step"] == 2
            return True

    def fine_tune(self):
        if base := self.pick("base"):
            run = train(*self.sources("tuned", f"start_from={base}", "checkpoint.trained_only=false"))
            assert self.born(run) and backbone(run.folder) == backbone(base)
            return True

    def fine_tune_further(self):
        if (folder := self.pick("tuned")) and (base := self.pick("base")):
            run, before = Run.open(folder), backbone(folder)
            recorded, epochs = run.config["start_from"], run.record["step"] + 1
            start = self.chance.choice([recorded, str(base.absolute())])
            more = {"start_from": start, "version": folder.name, "max_epochs": epochs}
            run = train(*self.sources("tuned", more), resume=True)
            assert (backbone(run.folder), run.record["step"]) == (before, epochs)
            assert start == recorded or backbone(base) == before
            return True

    def grow_sweep(self):
        if self.pick("base"):
            self.rates.append(self.rates[-1] * 1.5)
            start = {
                "start_from": str(self.work_dir / "base"),
                "sweep": {"parameters": {"optimizer.args.lr": self.rates}},
            }
            result = sweep(*self.sources("s", start), resume=True)
            trials = [each for each in result.trials if each.runs and each.runs[0].folder.exists()]
            assert len({backbone(each.runs[0].folder) for each in trials}) <= 1
            assert result.best.mean == min(each.mean for each in result.trials if each.scores)
            del self.rates[3:]
            return True

    def open_best(self):
        if found := [each for each in sorted(self.work_dir.glob("s*")) if (each / "trials").exists()]:
            folder = self.chance.choice(found)
            trials = [json.loads(file.read_text())["outcomes"] for file in folder.glob("trials/*.json")]
            scores = [each[""]["score"] for each in trials if each and each[""]["score"] is not None]
            assert Run.open(folder).validate()["val/loss"] == min(scores)
            return True

    def run(self, steps, sweeps):
        commands = [self.train_base, self.open_newest, self.average, self.branch, self.branch, self.fine_tune]
        commands += [self.fine_tune_further, self.open_best]
        for step in range(steps):
            command = self.grow_sweep if step % (steps // sweeps) == 2 else self.chance.choice(commands)
            command = command if self.pick("base") else self.train_base
            self.log.append(command.__name__)
            try:
                self.checked[command.__name__] += bool(command())
            except (ConfigError, RunFailed) as refusal:
                self.log.append(f"  refused: {refusal}")
                self.checked["refused"] += 1
            except Exception as error:
                error.add_note("\n".join(self.log))
                raise
            for _ in range(self.chance.randint(0, 2)):
                self.disturb()
        return self.checked


@pytest.mark.parametrize("seed", [0, 1])
def test_no_command_gives_a_wrong_answer_after_folders_are_moved_copied_linked_or_deleted(seed):
    checked = World(seed).run(steps=60, sweeps=3)
    refused = checked.pop("refused", 0)
    assert len(+checked) == 8 and refused < checked.total() / 3, (checked, refused)


if __name__ == "__main__":
    for seed in random.sample(range(10**6), int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(seed, file=sys.stderr)
            print(seed, dict(World(seed).run(steps=120, sweeps=5)), file=sys.stderr)
