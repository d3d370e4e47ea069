"""On several ranks, an epoch or an evaluation takes each sample once, and the steps are those of one process."""

import contextlib
import os
import signal

import datasets
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

from ranks import on_ranks
from support import train
from trainrig import ConfigError, Interrupted

RANKS = 3
CONFIG = {"name": "t", "seed": 0, "accelerator": "cpu", "loggers": [], "max_epochs": 1}


def rank():
    return int(os.environ["RANK"])


def row(index):
    return torch.tensor([float(index)])


def rows(count):
    return [row(index) for index in range(count)]


class Of(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return map(row, self.items())


class Endless(Of):
    def __len__(self):
        return 4


STOP = {}
"""It is kept off the model, whose settings must not change on resume."""


class Fits(pl.LightningModule):
    """Each step moves its weight a tenth of the way to the mean of the step's samples."""

    def __init__(self, loader, val=None, *, normalizes=False, is_manual=False, stops_at=None):
        super().__init__()
        self.w, self.norm = (
            torch.nn.Parameter(torch.zeros(())),
            torch.nn.BatchNorm1d(1, affine=False) if normalizes else None,
        )
        self.counted, self.automatic_optimization = torchmetrics.SumMetric(), not is_manual
        self.train_dataloader, self.val_dataloader, self.predict_dataloader = loader, val, val
        self.seen, self.validated = [], []
        STOP["at"] = stops_at

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def training_step(self, batch):
        if self.norm:
            self.norm(batch)
        loss = (self.w - batch).square().mean()
        self.counted.update(len(batch))
        self.log("samples", float(len(batch)), on_step=False, on_epoch=True, reduce_fx="sum")
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.seen.append(batch.flatten().int().tolist())
        if self.global_step == STOP["at"]:
            signal.raise_signal(signal.SIGTERM)

    def on_train_epoch_end(self):
        self.log("counted", self.counted.compute())

    def validation_step(self, batch):
        self.validated += batch.flatten().int().tolist()

    def predict_step(self, batch):
        return batch.flatten().int()


class Pairs(Fits):
    def training_step(self, batch):
        return super().training_step(torch.cat(batch))

    def on_train_batch_end(self, outputs, batch, index):
        super().on_train_batch_end(outputs, batch[0], index)


class NeedsSamples(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        batch.max()


def fit(loader, *more, resume=False, **arguments):
    module = Fits(loader, **arguments)
    limits = {"num_sanity_val_steps": 0, "limit_val_batches": None if arguments.get("val") else 0}
    run = None
    with contextlib.suppress(Interrupted):
        run = train(CONFIG, {"model": module, "trainer": limits}, *more, resume=resume)
    return module, run


def trained(loader, *more, **arguments):
    module, run = fit(loader, *more, **arguments)
    counts = [run.metrics["samples"], run.metrics["counted"]]
    return {
        "seen": module.seen,
        "w": module.w.item(),
        "counts": counts,
        "norm": module.norm and module.norm.num_batches_tracked.item(),
    }


def noise(count):
    return np.random.default_rng().permutation(count) + np.random.default_rng().random(count) / 2


def noisy_shard():
    first = 5 * torch.distributed.get_rank()
    return noise(5) + first


def shuffled_hub():
    stream = datasets.Dataset.from_dict({"id": list(range(13))}).to_iterable_dataset().shuffle(buffer_size=13)
    return DataLoader(stream, 2, collate_fn=lambda samples: torch.stack([row(each["id"]) for each in samples]))


def held_files():
    files = [range(3), range(3, 5), range(5, 13)][rank()]
    return DataLoader(Of(lambda: np.array(files) + np.random.default_rng().random() / 2), 2)


def uneven():
    return DataLoader(Of(lambda: [range(1), range(1, 13), range(0)][rank()]), 2)


# For each, the number of samples.
LOADERS = {
    "one sample left": (13, lambda: DataLoader(rows(13), 2)),
    "four left": (10, lambda: DataLoader(rows(10), 2)),
    "fewer than the ranks": (2, lambda: DataLoader(rows(2), 2)),
    "a stream": (15, lambda: DataLoader(Of(lambda: range(15)), 2)),
    "a batch sampler": (8, lambda: DataLoader(rows(8), batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7]])),
    "a list of batches": (8, lambda: iter(torch.stack(rows(8)).split(2))),
    "uneven shards": (13, uneven),
    "a noisy stream": (13, lambda: DataLoader(Of(lambda: noise(13)), 2)),
    "a noisy stream in a worker": (
        13,
        lambda: DataLoader(Of(lambda: noise(13)), 2, num_workers=1, multiprocessing_context="fork"),
    ),
    "a noisy stream that shards itself": (15, lambda: DataLoader(Of(noisy_shard), 2)),
    "a noisy stream that was given its files": (13, held_files),
    "an unseeded shuffle of datasets": (13, shuffled_hub),
    "slices by hand": (12, lambda: DataLoader(torch.stack(rows(12))[rank() :: RANKS], 2)),
    "an unseeded Subset": (12, lambda: DataLoader(Subset(rows(12), noise(12).astype(int).tolist()), 2)),
}
IN_ORDER = list(LOADERS)[:6]
EVALUATED = {
    "a DistributedSampler": (7, lambda: DataLoader(rows(7), 2, sampler=DistributedSampler(rows(7)))),
    "one for all ranks": (1, lambda: DataLoader(rows(1), 2, sampler=DistributedSampler(rows(1)))),
    "a noisy stream": LOADERS["a noisy stream"],
    "uneven shards": LOADERS["uneven shards"],
}


def plain_loader():
    return DataLoader(rows(6), 2)


def everything():
    found = {name: trained(loader) for name, (_, loader) in LOADERS.items()}
    found["manual"] = trained(LOADERS["four left"][1], is_manual=True, normalizes=True)
    found["lone"] = trained(LOADERS["one sample left"][1], normalizes=True)
    shards = Of(lambda: range(11)[torch.distributed.get_rank() :: RANKS])
    found["lone in a shard"] = trained(lambda: DataLoader(shards, 2), normalizes=True)
    found["lone in a stream"] = trained(
        lambda: DataLoader(Of(lambda: range(7)), 2), {"callbacks": [NeedsSamples]}, normalizes=True
    )
    found["endless"] = trained(lambda: DataLoader(Endless(lambda: range(100 * rank(), 10**9)), 2))
    both = Pairs(lambda: [DataLoader(rows(13), 2), DataLoader(rows(7), 2)])
    train(CONFIG, {"model": both}, "trainer.limit_val_batches=0")
    found["two loaders"] = {"seen": both.seen}
    for name, (_, loader) in EVALUATED.items():
        found["validated", name] = fit(plain_loader, val=loader)[0].validated
    found["predicted"] = fit(plain_loader, val=EVALUATED["a DistributedSampler"][1])[1].predict().tolist()
    for name in ("uneven shards", "a stream"):
        _, second = (
            fit(LOADERS[name][1], "max_epochs=2", f"name={len(name)}x", resume=True, stops_at=at)[0] for at in (2, None)
        )
        found["resumed", name] = second.seen  # It has been given back what the first one saw.
    with pytest.raises(ConfigError, match="Give the split or the shuffle a seed"):
        fit(lambda: DataLoader(TensorDataset(torch.tensor(noise(40).astype(int)[:36])), 2))
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("coverage")):
        return on_ranks(RANKS, everything)


pytestmark = pytest.mark.xdist_group("coverage")


def seen_in(ranks, name):
    return sorted(index for each in ranks for batch in each[name]["seen"] for index in batch)


def weight_alone(count):
    weight = 0
    for batch in torch.arange(float(count)).split(2 * RANKS):
        weight += (batch.mean().item() - weight) / 10
    return weight


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_has_each_sample_once_and_a_filler_leaves_no_trace(ranks, name):
    count = LOADERS[name][0]
    assert seen_in(ranks, name) == list(range(count))
    assert ranks[0][name]["counts"] == [count, count]
    assert all(ranks[0][name]["seen"])
    assert len({each[name]["w"] for each in ranks}) == 1


@pytest.mark.parametrize("name", IN_ORDER)
def test_the_steps_are_those_of_one_process_with_the_whole_batch(ranks, name):
    assert ranks[0][name]["w"] == pytest.approx(weight_alone(LOADERS[name][0]), rel=1e-5)


def test_a_filler_does_not_count_in_a_manual_backward(ranks):
    assert ranks[0]["manual"]["w"] == pytest.approx(weight_alone(10), rel=1e-5)
    assert [each["manual"]["seen"][-1] for each in ranks] == [[6, 7], [8, 9], []]


def test_batch_norm_sees_no_filler_and_survives_a_lone_sample(ranks):
    assert [each["manual"]["norm"] for each in ranks] == [2, 2, 1]
    assert seen_in(ranks, "lone") == list(range(13))
    assert seen_in(ranks, "lone in a stream") == list(range(7))
    assert seen_in(ranks, "lone in a shard") == list(range(11))


def test_a_shorter_loaders_filler_takes_no_sample_from_the_longer_one(ranks):
    assert seen_in(ranks, "two loaders") == list(range(13))


def test_an_endless_stream_ends_at_its_length(ranks):
    assert ranks[1]["endless"]["seen"] == [[100, 101], [102, 103]]


@pytest.mark.parametrize("name", EVALUATED)
def test_an_evaluation_has_each_sample_once(ranks, name):
    assert sorted(index for each in ranks for index in each["validated", name]) == list(range(EVALUATED[name][0]))


def test_a_distributed_samplers_predictions_come_once_each(ranks):
    assert ranks[0]["predicted"] == list(range(7))


@pytest.mark.parametrize("name", ["uneven shards", "a stream"])
def test_a_resume_goes_on_with_the_batches_that_are_handed_round(ranks, name):
    assert [each["resumed", name] for each in ranks] == [each[name]["seen"] * 2 for each in ranks]
