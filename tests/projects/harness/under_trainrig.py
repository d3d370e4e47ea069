"""Run in a project's folder: resumes its killed run, trains it unbroken and for the comparison, and verifies it."""

import json
import os
from pathlib import Path

import torch
from results import keep, part

from trainrig import Engine, Run, RunFailed

case = json.loads(Path("case.json").read_text())


def train(version, overlay, resume=False):
    os.environ["TALLY"] = f"{version}.tally"
    run = Engine.from_config("config.yaml", *case["overrides"], overlay, f"version={version}").train(resume)
    saved = torch.load(run.folder / "checkpoints/last.ckpt", weights_only=False)
    return {"status": run.status, "history": run.history, "weights": dict(saved["state_dict"])}


def verify(*overrides):
    os.environ["TALLY"] = "verify.tally"
    try:
        Engine.from_config("config.yaml", *case["overrides"], "killable.json", *overrides).verify()
    except RunFailed as error:
        return str(error)


def compared():
    return Run.open("runs/project/compared")


# First, so that it meets a process as fresh as that of `engine train --resume`.
keep("resumed", lambda: train("killed", "killable.json", resume=True))
keep("unbroken", lambda: train("unbroken", "killable.json"))
keep("compared", lambda: train("compared", "comparable.json"))
for method in case["evaluates"]:
    keep(f"our-{method}", lambda method=method: getattr(compared(), method)(checkpoint="last"))
if case["predicts"] is not None:
    keep("our-predict", lambda: part(compared().predict(checkpoint="last"), case["predicts"]))
keep("verified", verify)
