"""wide.py's baselines that need no torch: what one would write by hand. Each imports only what it uses."""

import json
import sys
from pathlib import Path


def read_yaml(file):
    import yaml

    return yaml.safe_load(Path(file).read_text())


def print_yaml(file):
    import yaml

    print(yaml.safe_dump(read_yaml(file)))


def rows(run):
    with Path(run, "metrics.jsonl").open() as file:
        return [json.loads(line) for line in file]


def record(run):
    return json.loads(Path(run, "run.json").read_text())


def records(work_dir):
    return [record(run) for run in Path(work_dir).glob("*/*")]


def settings(work_dir):
    return {run: (record(run), read_yaml(run / "config.yaml")) for run in Path(work_dir).glob("*/*")}


def status(run):
    history = rows(run)
    print(record(run)["status"], history[-1], min(row["val/loss"] for row in history if "val/loss" in row))


def compare(work_dir):
    for run, (found, config) in settings(work_dir).items():
        print(run.name, found["status"], config["seed"], [row.get("val/loss") for row in rows(run)][-8:])


def plot(work_dir):
    from matplotlib.figure import Figure

    axes = (figure := Figure()).subplots()
    for run in settings(work_dir):
        axes.plot(*zip(*((row["step"], row["val/loss"]) for row in rows(run) if "val/loss" in row), strict=True))
    figure.savefig("curves.png")


def sizes(folder):
    print(sum(file.stat().st_size for file in Path(folder).rglob("*")))


def check_and_delete(work_dir):
    import zipfile

    for run in Path(work_dir).glob("*/*"):
        for file in run.glob("checkpoints/*.ckpt"):
            if "-step" in file.name:
                file.unlink()
            else:
                with zipfile.ZipFile(file) as archive:
                    assert archive.testzip() is None


def plugins():
    from importlib.metadata import entry_points

    print([each.load() for each in entry_points(group="trainrig")])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
