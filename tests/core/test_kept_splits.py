"""A split without a seed stays the run's own in later stages, branches and evaluations."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from ranks import on_ranks
from resuming import interrupted
from support import train
from trainrig import ConfigError, Run

SEEN = {}
UNSEEDED = []
"""Stands for chance, which would now and then draw a test set that hardly overlaps the training set."""
RELOADING = {"max_epochs": 3, "trainer": {"reload_dataloaders_every_n_epochs": 1}}
TWO_STAGES = {"stages": [{"name": "one"}, {"name": "two"}]}


@pytest.fixture(autouse=True)
def _nothing_seen():
    SEEN.clear()
    UNSEEDED[:] = range(100, 200)


def taken():
    seen = dict(SEEN)
    SEEN.clear()
    return seen


def rows(n=60):
    return TensorDataset(torch.arange(n))


class Records(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def note(self, split, batch):
        SEEN.setdefault(split, set()).update(batch[0].tolist())

    def training_step(self, batch):
        self.note("train", batch)
        return self.layer(batch[0][:, None] / 100).square().mean()

    def validation_step(self, batch):
        self.note("val", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def predict_step(self, batch):
        self.note("predict", batch)
        return batch[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Loaders:
    def part(self, name):
        part = getattr(self, f"{name}_part")
        if isinstance(part, SubsetRandomSampler):
            return DataLoader(rows(), 20, sampler=part)
        return DataLoader(Subset(rows(), part) if isinstance(part, np.ndarray) else part, 20)

    def train_dataloader(self):
        return self.part("train")

    def val_dataloader(self):
        return self.part("val")

    def test_dataloader(self):
        return self.part("test")

    predict_dataloader = test_dataloader


class Data(Loaders, pl.LightningDataModule):
    def __init__(self, kind="subsets", seed=None):
        super().__init__()
        self.kind, self.seed = kind, seed

    def setup(self, stage):
        parts = np.split(np.random.default_rng(UNSEEDED.pop() if self.seed is None else self.seed).permutation(60), 3)
        if self.kind == "copies":
            parts = [TensorDataset(torch.tensor(each)) for each in parts]
        elif self.kind == "noise":
            parts = [TensorDataset(torch.tensor(np.random.default_rng().random(20)).float()) for _ in parts]
        elif self.kind == "samplers":
            parts = [SubsetRandomSampler(each.tolist()) for each in parts]
        elif self.kind != "indices":
            parts = [Subset(rows(), each.tolist()) for each in parts]
        self.train_part, self.val_part = parts[:2]
        if stage == "test" or self.kind != "late":
            self.test_part = parts[2]


class Folds(Loaders, Records):
    fold = 0

    def setup(self, stage):
        first = 40 if stage == "test" else 20 * self.fold
        self.val_part = self.test_part = Subset(rows(), list(range(first, first + 20)))
        self.train_part = Subset(rows(), [each for each in range(40) if each // 20 != self.fold])

    def on_fit_end(self):
        self.fold = 1


def drawn(first):
    return Subset(rows(), (first + np.random.default_rng().permutation(30)[:15]).tolist())


def own(name, **args):
    return {"name": f"{__name__}:{name}", "args": args}


def config(model="Records", **data):
    return {"name": "t", "seed": 3, "accelerator": "cpu", "max_epochs": 1, "loggers": [], "model": own(model)} | {
        "data": data,
        "trainer": {"num_sanity_val_steps": 0},
    }


@pytest.mark.parametrize("kind", ["subsets", "indices"])
def test_later_stages_and_evaluations_get_the_runs_split(kind):
    run = Run.open(train(config(module=own("Data", kind=kind)), TWO_STAGES).folder)
    fit = taken()
    assert len(fit["train"]) == len(fit["val"]) == 20
    run.validate(), run.test(), run.predict()
    rest = set(range(60)) - fit["train"] - fit["val"]
    assert taken() == {"val": fit["val"], "test": rest, "predict": rest}
    run.validate("data.module.args.seed=1")
    assert taken()["val"] == set(np.random.default_rng(1).permutation(60)[20:40].tolist())


@pytest.mark.parametrize(("kind", "batch"), [("subsets", 1), ("indices", 1), ("indices", 2), ("samplers", 2)])
def test_loaders_that_are_made_anew_after_a_resume_get_the_runs_split(tmp_path, kind, batch):
    settings = config(module=own("Data", kind=kind), batch_size=10, shuffle=True)
    train(*interrupted(tmp_path, settings, RELOADING, batch=batch), resume=True)
    fit = taken()
    assert len(fit["train"]) == len(fit["val"]) == 20
    assert not fit["train"] & fit["val"]


class Swaps(Records):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            data = self.trainer.datamodule
            data.train_part, data.val_part = data.val_part, data.train_part
            SEEN.clear()


class SavesItsSplit(Data):
    def state_dict(self):
        return {"parts": [self.train_part.tolist(), self.val_part.tolist()]}

    def load_state_dict(self, state):
        self.train_part, self.val_part = map(np.array, state["parts"])


@pytest.mark.parametrize("data", ["Data", "SavesItsSplit"])
def test_a_resume_keeps_what_training_has_made_of_the_split(tmp_path, data):
    settings = config("Swaps", module=own(data, kind="indices"), batch_size=10)
    first = np.random.default_rng(UNSEEDED[-1]).permutation(60).tolist()
    train(*interrupted(tmp_path, settings, RELOADING, batch=3), resume=True)
    assert taken() == {"train": set(first[20:40]), "val": set(first[:20])}


def test_a_branch_that_begins_its_epoch_again_gets_the_runs_split(engine):
    run = train(config(module=own("Data")))
    fit = taken()
    engine("train", run.folder / "config.yaml", "--from", run.folder, "max_epochs=2", "data.batch_size=5", "name=b")
    assert taken() == fit


def test_the_configs_splits_are_put_back():
    run = train(config(train=own("drawn", first=0), val=own("drawn", first=30)))
    fit = taken()
    run.validate()
    assert taken() == {"val": fit["val"]}


@pytest.mark.parametrize("kind", ["copies", "late"])
def test_a_split_that_cannot_be_put_back_is_refused(kind):
    run = train(config(module=own("Data", kind=kind)))
    with pytest.raises(ConfigError, match=r"test set now holds samples that the run has trained on.*seed"):
        run.test()
    run.test("data.resume=inexact")


def test_data_that_differ_on_purpose_are_left_alone():
    run = train(config("Folds"), TWO_STAGES)
    assert taken() == {"train": set(range(40)), "val": set(range(40))}
    run.test()
    assert taken() == {"test": set(range(40, 60))}
    train(config(module=own("Data", kind="noise")), TWO_STAGES).test()


def trained_and_evaluated():
    run = train(config(module=own("Data")), TWO_STAGES, {"devices": 2})
    fit = taken()
    run.validate(), run.test()
    return fit, taken()


def test_the_ranks_share_one_split_in_every_stage_and_evaluation():
    fits, evaluations = zip(*on_ranks(2, trained_and_evaluated), strict=True)
    trained, validated = (fits[0][name] | fits[1][name] for name in ("train", "val"))
    assert len(trained) == 20
    assert evaluations[0]["val"] | evaluations[1]["val"] == validated
    assert evaluations[0]["test"] | evaluations[1]["test"] == set(range(60)) - trained - validated


class SetUpOnce(Data):
    """As one that takes a lock or a port does, it cannot be set up a second time in a process."""

    times = 0

    def setup(self, stage):
        SetUpOnce.times += 1
        assert SetUpOnce.times == 1
        super().setup(stage)


def test_a_changed_split_that_cannot_be_made_again_is_not_scored_on_trained_samples():
    SetUpOnce.times = 0
    run = train({"model": own("Records"), "data": {"module": own("SetUpOnce")}, "max_epochs": 1, "loggers": []})
    SetUpOnce.times = 0
    with pytest.raises(ConfigError, match="holds samples that the run has trained on"):
        run.test()
