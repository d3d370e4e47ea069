"""The five invariants, as checks on finished runs. None needs an expected value.

Resume     An interrupted run ends as the unbroken one does.
Reload     A new model with a checkpoint gives the validation score that was logged for it.
Split      Steps and metrics do not depend on how the samples are cut into batches, windows and ranks.
Agreement  The ranks have equal parameters.
Coverage   An epoch or a validation takes each sample once.
"""

import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import zoo as models
from support import assert_identical, checkpoint, record
from trainrig import Run, Step


class Witness(pl.Callback):
    """Writes down, for each rank, the samples of each batch and the parameters at each epoch's end.

    A batch that is trained again after a crash replaces its earlier line. Every data set of the soak is
    `zoo.points` with a little noise, so a sample is known by the point that is nearest to it.
    """

    def __init__(self, train: list | None, val: list | None):
        self.points = {
            split: models.points(*each).tensors[0] for split, each in (("train", train), ("val", val)) if each
        }

    def note(self, trainer, kind, place, value):
        file = Path(f"witness-{Path(trainer.default_root_dir).name}")
        line = [kind, [Step(trainer).stage, trainer.current_epoch, *place], trainer.global_rank, value]
        descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{json.dumps(line)}\n".encode())
        os.close(descriptor)

    def samples(self, split, batch):
        return torch.cdist(batch[0].float().nan_to_num(), self.points[split]).argmin(1).tolist()

    def on_train_batch_start(self, trainer, module, batch, index):
        if "train" in self.points:
            self.note(trainer, "train", [0, index], self.samples("train", batch))

    def on_validation_batch_start(self, trainer, module, batch, index):
        if "val" in self.points and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.note(
                trainer, "val", [Step(trainer).number, trainer.fit_loop.batch_idx, index], self.samples("val", batch)
            )

    def on_train_epoch_end(self, trainer, module):
        values = [each.detach().double().numpy().tobytes() for each in module.parameters()]
        self.note(trainer, "parameters", [], hashlib.sha256(b"".join(values)).hexdigest())


def _witnessed(folder, kind):
    lines = map(json.loads, Path(f"witness-{folder.name}").read_text().splitlines())
    return {(tuple(place), rank): value for found, place, rank, value in lines if found == kind}


def check_resume(struck, whole):
    assert record(struck)["status"] == "finished"
    for name in ("last", "best") if record(whole)["best"] else ("last",):
        assert_identical(checkpoint(struck, name)["state_dict"], checkpoint(whole, name)["state_dict"])
    rows, expected = ((each / "metrics.jsonl").read_text().splitlines() for each in (struck, whole))
    assert rows == expected, next(f"\n{a}\n{b}" for a, b in zip([*rows, ""], [*expected, ""], strict=False) if a != b)
    for key in ("best", "stages", "step"):
        assert record(struck)[key] == record(whole)[key], (record(struck)[key], record(whole)[key])


def check_reload(folder, names):
    """It evaluates, so call it in a process of its own, on as many ranks as trained."""
    run = Run.open(folder)
    logged = {"best": run.best and run.best["value"], "last": run.metrics["val/loss"]}
    for name in filter(logged.get, names):
        found = run.validate(checkpoint=name)["val/loss"]
        assert found == pytest.approx(logged[name], rel=1e-4), f"{name}.ckpt gives {found}, not {logged[name]}"


def check_split(cut, whole):
    torch.testing.assert_close(checkpoint(cut)["state_dict"], checkpoint(whole)["state_dict"], rtol=1e-3, atol=1e-4)
    rows, expected = (Run.open(each).history for each in (cut, whole))
    assert len(rows) == len(expected), f"{len(rows)} rows, and {len(expected)} in one batch"
    for row, other in zip(rows, expected, strict=True):
        assert row.pop("stage") == other.pop("stage")
        assert row == pytest.approx(other, rel=1e-3, abs=1e-5), f"\n{row}\n{other}"


def check_agreement(folder, ranks):
    found = _witnessed(folder, "parameters")
    assert found
    for place in {place for place, _ in found}:
        assert len({found[place, rank] for rank in range(ranks)}) == 1, f"the ranks differ in {place}"


def check_coverage(folder, split, count):
    passes = defaultdict(list)
    for (place, _), samples in _witnessed(folder, split).items():
        passes[place[:-1]] += samples
    assert passes
    for place, samples in passes.items():
        assert sorted(samples) == list(range(count)), f"{split} in {place} took {sorted(samples)}"
