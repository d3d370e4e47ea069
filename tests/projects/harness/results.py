"""Carries each step's result, or its traceback, from a process to the tests. One failure then hides no other."""

import traceback
from pathlib import Path

import torch


def keep(name, step):
    Path("results").mkdir(exist_ok=True)
    try:
        torch.save(step(), f"results/{name}.pt")
    except Exception:
        Path(f"results/{name}.txt").write_text(traceback.format_exc())


def read(folder, name):
    file = folder / "results" / f"{name}.pt"
    if (failure := file.with_suffix(".txt")).exists():
        raise RuntimeError(f"{name} failed in {folder}:\n{failure.read_text()}")
    return torch.load(file, weights_only=True)


def part(prediction, name):
    """The named field of a prediction, or all of it."""
    if not name:
        return prediction
    return prediction[name] if isinstance(prediction, dict) else getattr(prediction, name)
