"""A step has the same samples on any number of processes, also after a resume on another number."""

import os
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from ranks import on_ranks
from support import LIT, PLAIN, checkpoint, record, series, train, weights, zoo
from trainrig import ConfigError, Engine, Interrupted, Run
from zoo import Lit


class Numbered(Dataset):
    """Each sample is its number, and a random one."""

    def __init__(self, n=45):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return float(index), torch.rand((), dtype=torch.float64)


class Stream(IterableDataset):
    def __init__(self, n=48):
        self.n = n

    def __iter__(self):
        return map(Numbered().__getitem__, range(self.n))


class ShardedStream(IterableDataset):
    def __iter__(self):
        return map(
            Numbered().__getitem__, range(int(os.environ.get("RANK", 0)), 48, int(os.environ.get("WORLD_SIZE", 1)))
        )


def by_batch_sampler():
    return DataLoader(Numbered(), batch_sampler=[list(range(start, start + 4)) for start in range(0, 44, 4)])


class Unsized:
    def __iter__(self):
        return (list(range(start, start + 4)) for start in range(0, 44, 4))


def by_unsized_sampler():
    return DataLoader(Numbered(), batch_sampler=Unsized())


def by_distributed_sampler():
    place = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    return DataLoader(samples := Numbered(48), 4, sampler=DistributedSampler(samples, *place))


class Mean(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.total = torch.nn.Parameter(torch.zeros(())), torchmetrics.SumMetric()

    def training_step(self, batch):
        ids, noise = batch
        self.log("mean", ids.mean(), on_step=False, on_epoch=True)
        self.log("largest", ids.max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.total.update(ids)
        self.log("total", self.total, on_step=False, on_epoch=True)
        with (Path(self.trainer.default_root_dir) / "draws").open("a") as file:
            print(torch.rand((), dtype=torch.float64).item(), *noise.tolist(), file=file)
        if self.global_step + 1 == int(os.environ.get("STOP_AT", -1)):
            del os.environ["STOP_AT"]
            os.kill(os.getpid(), signal.SIGTERM)
        return (self.weight - ids).square().mean()

    def validation_step(self, batch):
        self.log("val/weight", self.weight)


class Manual(Mean):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Divides(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Numbered(), 8 // self.trainer.world_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Numbered(4), 4)


class Grows(Divides):
    def train_dataloader(self):
        return DataLoader(Numbered(32), (8 << self.trainer.current_epoch) // self.trainer.world_size, shuffle=True)


def decay(step, length):
    return 1 - step / (length + 1)


class Schedules(Mean):
    """It works its schedule's length out for the processes that the run begins on."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def configure_optimizers(self):
        processes = self.trainer.world_size
        optimizer, length = torch.optim.SGD(self.parameters(), 0.025 * processes), 24 // processes
        self.length = length
        build = {
            "attribute": lambda: LambdaLR(optimizer, lambda step: decay(step, self.length)),
            "closure": lambda: LambdaLR(optimizer, lambda step: decay(step, length)),
            "partial": lambda: LambdaLR(optimizer, partial(decay, length=length)),
        }.get(self.kind, lambda: CosineAnnealingLR(optimizer, length))
        return [optimizer], [{"scheduler": build(), "interval": "step", "frequency": 1 + (self.kind == "frequency")}]


def scheduled(kind):
    return {"model": {"name": Schedules, "args": {"kind": kind}}, "optimizer": None, "schedulers": []}


BASE = LIT | {
    "model": Mean,
    "data": {"train": Numbered, "val": Numbered(4), "batch_size": 4},
    "optimizer": {"name": "sgd", "args": {"lr": 0.05}},
    "schedulers": [{"name": "cosine_annealing", "interval": "step"}],
}
OWN_DATA = {"train": None, "val": None, "batch_size": None}
GROWING = {"name": "lightning.pytorch.callbacks:GradientAccumulationScheduler", "args": {"scheduling": {1: 2}}}
SCENARIOS = {
    "short last step": {},
    "drop_last": {"data": {"drop_last": True}},
    "stages": {"stages": [{"max_epochs": 1}, {"max_epochs": 1, "accumulate": 2, "data": {"train": Numbered(48)}}]},
    "counted in batches": {"trainer": {"limit_train_batches": 5, "val_check_interval": 2}},
    "accumulation scheduler": {"callbacks": [GROWING], "data": {"train": Numbered(48)}},
    "divided by hand": {
        "data": OWN_DATA | {"module": Divides},
        "stages": [{"max_epochs": 1}, {"max_epochs": 1}],
    },
    **{f"schedule by {kind}": scheduled(kind) for kind in ("closure", "partial", "attribute", "state", "frequency")},
    "manual": {"model": Manual},
    "explicit": {"global_batch_size": 16, "max_epochs": 3},
    "own sampler": {"data": {"train": by_distributed_sampler}},
    "batch sampler": {"data": {"train": by_batch_sampler}},
    "stream": {"data": {"train": Stream}, "max_steps": 12},
}
WHOLE_BATCHES = ("batch sampler", "stream")

STREAM = {"train": Stream(42)}
# A step has two batches on each of two processes, so an epoch has three. Four processes take it past the first's end.
SHORT_STEPS = {
    "samples": {},
    "samples in smaller batches": {"accumulate": 3, "max_epochs": 3},
    "batch sampler": {"data": {"train": by_batch_sampler}},
    "unsized sampler": {"data": {"train": by_unsized_sampler}, "max_steps": 6},
    "stream": {"data": STREAM, "max_steps": 6},
    "stream that drops": {"data": STREAM | {"drop_last": True}, "max_steps": 6},
    "limit": {"trainer": {"limit_train_batches": 5, "val_check_interval": 3}},
    "limit of a stream": {"data": STREAM, "max_steps": 6, "trainer": {"limit_train_batches": 5}},
    "fractions": {"trainer": {"limit_train_batches": 0.9, "val_check_interval": 0.5}},
    "interval over epochs": {
        "data": {"train": Numbered(36)},
        "trainer": {"val_check_interval": 3, "check_val_every_n_epoch": None},
        "max_epochs": 3,
    },
}
SCENARIOS |= {f"short step, {name}": {"accumulate": 2} | settings for name, settings in SHORT_STEPS.items()}
SCENARIOS |= {
    f"later stage's {kind}": scheduled(kind) | {"stages": [{"max_steps": 3}, {"max_steps": 3}]}
    for kind in ("closure", "attribute", "state")
}
SCENARIOS["reloaded"] = {
    "data": OWN_DATA | {"module": Grows},
    "trainer": {"reload_dataloaders_every_n_epochs": 1},
    "max_epochs": 3,
    "schedulers": [],
}
# The steps after which two and then four processes are stopped. "reloaded" is resumed between epochs.
STOPS = {f"short step, {name}": (1, 4) for name in SHORT_STEPS} | {"reloaded": (4, 6)}


def train_leg(folder, size):
    os.chdir(folder)
    for name, settings in SCENARIOS.items():
        sources = [BASE, settings, {"name": name}]
        if size == 2:
            train(*sources, "version=whole")
        if size == 4 and name in WHOLE_BATCHES:
            with pytest.raises(ConfigError, match=r"cannot share evenly.* numbers of processes: 1, 2\. "):
                train(*sources, "version=resized", resume=True)
            continue
        stop_at = dict(zip((2, 4), STOPS.get(name, (1, 2)), strict=True)).get(size)
        os.environ["STOP_AT"] = str(stop_at or -1)
        with pytest.raises(Interrupted) if stop_at else nullcontext():
            train(*sources, "version=resized", resume=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resized")
    for size in (2, 4, 1):
        on_ranks(size, train_leg, folder, size)
    return lambda name: [Run.open(folder / "runs" / name / version) for version in ("resized", "whole")]


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_resume_on_other_processes_has_the_same_steps_rates_and_sums(runs, name):
    resized, whole = runs(name)
    for metric in ("step", "lr", "mean", "largest", "total", "val/weight"):
        assert series(whole, metric)
        assert series(resized, metric) == pytest.approx(series(whole, metric), rel=1e-5), metric
    assert [x["step"] for x in resized.history if "val/weight" in x] == [
        x["step"] for x in whole.history if "val/weight" in x
    ]
    assert [x["global_batch_size"] for x in record(resized)["stages"]] == [
        x["global_batch_size"] for x in record(whole)["stages"]
    ]


def test_after_a_resize_every_random_number_is_new(runs):
    resized, whole = runs("drop_last")
    draws = (resized.folder / "draws").read_text().split()
    assert len(set(draws)) == len(draws) > 80
    assert record(whole)["stages"][0]["global_batch_size"] == 8


@pytest.mark.parametrize("base", [PLAIN, LIT | {"data": {"train": zoo("points", n=45)}}], ids=["plain", "lightning"])
def test_global_batch_size_gives_the_steps_of_one_large_batch(base):
    cut = train(base, "data.batch_size=4", "global_batch_size=16")
    assert record(cut)["stages"][0]["accumulate"] == 4
    torch.testing.assert_close(weights(cut), weights(train(base, "data.batch_size=16")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_batch_size": 10}, "multiple of data.batch_size, which is 4, such as 8 or 12"),
        ({"global_batch_size": 8, "accumulate": 2}, "follows from global_batch_size"),
        ({"global_batch_size": 8, "callbacks": [GROWING]}, "a hook sets accumulate_grad_batches"),
        ({"global_batch_size": 8, "data": {"train": by_batch_sampler}}, "a batch sampler .* decides"),
    ],
)
def test_a_global_batch_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        train(BASE, settings)


def test_a_batch_size_that_prepare_has_chosen_is_the_most_that_a_batch_has():
    Path("chooser.py").write_text(CHOOSER)
    run = train(BASE, {"plugins": ["chooser.py"], "callbacks": ["chooser"], "global_batch_size": 16})
    assert [record(run)["stages"][0][key] for key in ("batch_size", "accumulate", "steps")] == [8, 2, 6]


CHOOSER = """
from trainrig import Component, StageChanges, hookimpl

def choose(stage, options):
    assert stage.trial(11, 1).batch_size == 11
    return StageChanges(batch_size=11)

@hookimpl
def trainrig_callbacks():
    return [Component("chooser", "lightning.pytorch:Callback", prepare=f"{__name__}:choose")]
"""


def stop_on_two():
    for name, settings in {"t": {}, "stream": {"data": {"train": ShardedStream}, "max_steps": 12}}.items():
        os.environ["STOP_AT"] = "2"
        with pytest.raises(Interrupted):
            train(BASE, settings, {"name": name})


def resume_on_three():
    with pytest.raises(ConfigError, match=r"8 samples, which 3 .* processes: 1, 2, 4, 8\. .*size=12, .*--from"):
        train(BASE, resume=True)


def test_what_a_resume_and_a_branch_may_do_with_the_global_batch():
    on_ranks(2, stop_on_two)
    on_ranks(3, resume_on_three)
    with pytest.raises(ConfigError, match="shards itself by rank, so finish this epoch on 2"):
        train(BASE, {"name": "stream", "data": {"train": ShardedStream}, "max_steps": 12}, resume=True)

    parent = Run.open("runs/t/v0")
    older = checkpoint(parent)  # As it was stored before runs had these two.
    del older["trainrig"]["stages"][0]["global_batch_size"], older["trainrig"]["stages"][0]["first_processes"]
    torch.save(older, parent.folder / "checkpoints" / "older.ckpt")
    for origin, change, size in [("older", "optimizer.args.lr=0.01", 8), ("last", "data.batch_size=5", 5)]:
        branch = Engine.from_config(BASE, change, "name=branch").train(parent=f"runs/t/v0/checkpoints/{origin}.ckpt")
        assert record(branch)["stages"][0]["global_batch_size"] == size

    with pytest.raises(ConfigError, match="global_batch_size: not set -> 4"):
        train(BASE, "global_batch_size=4", resume=True)
    assert series(train(BASE, "global_batch_size=8", resume=True), "step")[-1] == 12


class Pairs(Divides):
    def train_dataloader(self):
        return [DataLoader(Numbered(20), 4), DataLoader(Numbered(20), 4)]


class OfPairs(Mean):
    def training_step(self, batch):
        return super().training_step(batch[0])


class Remembers(Schedules):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01 * self.trainer.world_size / (1 + self.weight.item()))


PAIRS = {"model": OfPairs, "data": OWN_DATA | {"module": Pairs}}
UNREPEATABLE = {
    "ends in a short step": PAIRS,
    "fraction of several loaders": PAIRS | {"trainer": {"limit_train_batches": 0.7}},
    "takes SGD.*lr from the number of processes": scheduled("")
    | {"model": {"name": Remembers, "args": {"kind": ""}}, "stages": [{"max_steps": 2}, {"max_steps": 1}]},
}


def stop_unrepeatable():
    for index, settings in enumerate(UNREPEATABLE.values()):
        os.environ["STOP_AT"] = "1"
        with pytest.raises(Interrupted):
            train(BASE, settings, f"name=run{index}")


def test_a_resume_that_cannot_train_as_the_first_processes_would_stops_and_can_be_told_to_go_on():
    on_ranks(2, stop_unrepeatable)
    for index, (cause, settings) in enumerate(UNREPEATABLE.items()):
        with pytest.raises(ConfigError, match=f"{cause}.* Resume on 2. .*inexact"):
            train(BASE, settings, f"name=run{index}", resume=True)
        assert train(BASE, settings, f"name=run{index}", "data.resume=inexact", resume=True).status == "finished"


class Correlates(Lit):
    def __init__(self):
        super().__init__()
        self.correlation = torchmetrics.PearsonCorrCoef()

    def training_step(self, batch, batch_idx):
        self.correlation.update(batch[0][:, 0], batch[0][:, 1])
        return super().training_step(batch, batch_idx)


CORRELATING = [LIT, {"model": f"{__file__}:Correlates", "max_steps": 1, "data": {"batch_size": 4}}]


def correlate():
    train(*CORRELATING)


def test_a_metric_that_would_lose_a_ranks_samples_stops_the_resume():
    on_ranks(2, correlate)
    with pytest.raises(ConfigError, match="PearsonCorrCoef has samples on 2 ranks"):
        train(*CORRELATING, "max_steps=2", resume=True)
    assert record(train(*CORRELATING, "max_steps=2", "data.resume=inexact", resume=True))["step"] == 2
