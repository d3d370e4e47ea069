"""Started once for each number of processes, by torchrun: many runs, for the price of one start."""

import contextlib
import json
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

sys.path.insert(0, str(Path(__file__).parents[1]))
import zoo as models
from support import LIT, PLAIN, series, train, weights, zoo
from trainrig import Engine, Interrupted, RunFailed

RANK = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
SIZE = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
STILL = {"optimizer": {"name": "sgd", "args": {"lr": 0}}, "max_steps": 1}


class Careless(models.Lit):
    """Logs in every way that Lightning gets wrong on uneven shards."""

    def __init__(self):
        super().__init__()
        self.ranking = torchmetrics.retrieval.RetrievalMAP()  # Its list states are not concatenated.
        self.by_hand = torchmetrics.MeanAbsoluteError()

    def evaluate(self, batch, prefix):
        super().evaluate(batch, prefix)
        logits, y = self(batch[0]), batch[1]
        self.log(f"{prefix}/mean", y.float().mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log(f"{prefix}/count", float(len(y)), reduce_fx="sum")
        self.log(f"{prefix}/max", batch[0].max(), reduce_fx="max")
        self.ranking.update(logits[:, 0].sigmoid(), y == 0, indexes=torch.zeros_like(y))
        self.log(f"{prefix}/ranking", self.ranking)
        self.by_hand.update(logits[:, 0], y)
        self.by_hand.compute()

    def on_validation_epoch_end(self):
        self.log("test/error" if self.trainer.testing else "val/error", self.by_hand.compute())
        self.by_hand.reset()

    on_test_epoch_end = on_validation_epoch_end


def metrics():
    found = {}
    for samples in (1, 7, 101):
        data = {"module": None, "train": zoo("points"), "batch_size": 8}
        data |= dict.fromkeys(("val", "val_again", "test", "predict"), zoo("points", n=samples, seed=4))
        for kind, base in (("plain", [PLAIN]), ("lightning", [LIT, {"model": Careless}])):
            run = train(*base, STILL, {"data": data if kind == "plain" else data | {"val_again": None}})
            found[f"{kind} {samples}"] = {**run.metrics, **run.test(), "predictions": run.predict().tolist()}
        file = run.predict(output=f"{samples}.json")
        assert RANK or json.loads(file.read_text()) == found[f"lightning {samples}"]["predictions"]
    data = {"val": zoo("Stream", n=21), "val_few": zoo("points", n=1), "train": zoo("points"), "module": None}
    found["several"] = train(LIT, STILL, {"data": data | {"batch_size": 4}}).metrics
    return found


class OwnSync(torchmetrics.CatMetric):
    """As MeanAveragePrecision does, it adds to torchmetrics' sync."""

    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)
        self.ranks = torch.ones(1)
        torch.distributed.all_reduce(self.ranks)

    def update(self, logits, target):
        super().update(target)

    def compute(self):
        return {"samples": super().compute().numel(), "ranks": self.ranks}


class Strided(models.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2, 3).T)

    def forward(self, x):
        self.table += RANK + 1 if self.training else 0
        return super().forward(x)


def synced():
    """The broadcast refuses what NCCL's would."""
    real, model = torch.distributed.broadcast, Strided()

    def broadcast(tensor, *args, **kwargs):
        assert tensor.is_contiguous()
        return real(tensor, *args, **kwargs)

    with mock.patch("torch.distributed.broadcast", broadcast):
        run = train(PLAIN, STILL, {"model": model, "metrics": {"own": OwnSync}, "data": {"val": zoo("points", n=1)}})
    return [run.metrics["val/own/samples"], run.metrics["val/own/ranks"], model.table.unique().tolist()]


def parity():
    """141 samples: the last global batch has 13, which no number of ranks divides."""
    data = {"train": zoo("points", n=141), "batch_size": 64 // SIZE}
    return {key: value.tolist() for key, value in weights(train(PLAIN, {"data": data})).items()}


class Unseeded(torch.utils.data.Sampler):
    def __len__(self):
        return 7

    def __iter__(self):
        groups = [list(range(start, start + 4)) for start in range(0, 28, 4)]
        return iter(random.Random().sample(groups, 7))


class Rows(IterableDataset):
    def __init__(self, rows, own_share):
        self.rows, self.own_share = rows, own_share

    def __iter__(self):
        return (self.rows[i] for i in (range(RANK, 29, SIZE) if self.own_share else range(29)))


def shards():
    rows = TensorDataset(torch.arange(30.0)[:, None].repeat(1, 6), torch.arange(30) % 3)
    distributed = DistributedSampler(rows, SIZE, RANK, shuffle=False)
    loaders = {
        "ours": rows,
        "the user's batch sampler": DataLoader(rows, batch_sampler=Unseeded()),
        "a distributed sampler": DataLoader(rows, 4, sampler=distributed),
        "a subset by hand": DataLoader(Subset(rows, range(RANK, 30, SIZE)), 4),
        "a stream": DataLoader(Rows(rows, False), 4),
        "a stream by hand": DataLoader(Rows(rows, True), 1),
    }
    found = {}
    for name, loader in loaders.items():
        seen = models.Recorder()
        train(
            PLAIN,
            {"callbacks": [seen], "data": {"train": loader, "batch_size": 4 if loader is rows else None}},
        )
        found[name] = [x[:, 0].int().tolist() for x, _ in seen.batches]
    return found


class StopsAlone(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_rank == SIZE - 1 and trainer.global_step == 2


def agreement():
    scripted = models.Scripted([3, 2, 1, 0] if RANK else [0, 5, 5, 5])
    callbacks = [
        scripted,
        {"name": "early_stopping", "args": {"monitor": "val/scripted", "mode": "min", "patience": 1}},
    ]
    stopped = train(PLAIN, {"callbacks": callbacks, "max_epochs": 9})
    alone = train(PLAIN, {"callbacks": [StopsAlone]})
    gan = train(
        LIT,
        {"model": models.Gan(), "data": None, "strategy": {"name": "ddp", "args": {"compression": "fp16"}}},
    )
    return {"epochs": stopped.history[-1]["epoch"] + 1, "alone": alone.history[-1]["step"], "gan": gan.status}


def resumed():
    fuse = Path("fuse").absolute()
    settings = {
        "model": zoo("Lit", noisy=True),
        "data": {"batch_size": 4},
        "stages": [{"freeze": ["net.backbone"]}, {"start_from": "best"}],
        "checkpoint": {"monitor": "val/loss"},
        "callbacks": [zoo("Fault", fuse=str(fuse))],
    }
    whole, same = train(LIT, settings), []
    for batch in (2, 6, 11):
        if RANK == SIZE - 1:
            models.arm(fuse, batch, "SIGTERM", rank=RANK)
        try:
            train(LIT, settings)
        except Interrupted as stop:
            run = train(LIT, settings, resume=True)
            is_same = all(map(torch.equal, weights(run).values(), weights(whole).values()))
            same.append([stop.step, is_same, run.history == whole.history])
    return same


class Looks(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        loader = trainer.train_dataloader
        self.found = {
            "loader": [isinstance(loader, DataLoader), len(loader), len(list(loader)), trainer.num_training_batches],
            "loggers": [type(each).__name__ for each in trainer.loggers],
            "log_dir": trainer.log_dir,
        }


def visible():
    looks, stock = Looks(), {"name": "lightning.pytorch.loggers:CSVLogger", "args": {"save_dir": "logs", "version": 0}}
    train(LIT, {"callbacks": [looks], "loggers": [stock], "data": {"batch_size": 4}})
    return looks.found


def dropped():
    """Only the first rank gets the bad sample."""
    data, model = models.points(48), models.Net(noisy=True)
    data.tensors[0][0] = float("nan")
    run = train(PLAIN, {"model": model, "data": {"train": data, "shuffle": False}, "on_nan": "skip"})
    return [series(run, "train/skipped_steps")[-1], [each.tolist() for each in model.parameters()]]


def averaged():
    """The callback swaps its average in once validation has started, and each rank has averaged its own buffers."""
    callback = {"name": "lightning.pytorch.callbacks:EMAWeightAveraging", "args": {"decay": 0.7}}
    run = train(PLAIN, {"model": zoo("Net", noisy=True), "callbacks": [callback]})
    model = models.Net(noisy=True).eval()
    model.load_state_dict({name.removeprefix("model."): value for name, value in weights(run).items()})
    x, y = models.points(**PLAIN["data"]["val"]["args"]).tensors
    return [run.metrics["val/loss"], torch.nn.functional.cross_entropy(model(x), y).item()]


def streams():
    from e2e.variety import hub

    fuse, found = Path("fuse").absolute(), {}
    for shuffled, workers in [(False, 0), (True, 0), (False, 2), (True, 2)]:
        data = {"train": lambda shuffled=shuffled: hub(shuffled, 48), "batch_size": 4, "num_workers": workers}
        settings = {"data": data, "callbacks": [zoo("Fault", fuse=str(fuse))]}
        whole = train(PLAIN, settings)
        if RANK == 0:
            models.arm(fuse, 2, "SIGTERM")
        with contextlib.suppress(Interrupted):
            train(PLAIN, settings)
        run = train(PLAIN, settings, resume=True)
        found[f"{shuffled} {workers}"] = [run.folder != whole.folder, run.history == whole.history, len(run.history)]
    return found


class CountsOnOneRank(models.Net):
    calls = 0

    def forward(self, x):
        self.calls += RANK
        return super().forward(x) * (1 + self.calls / 10)


MEANS = {}


class BlendsByRank(pl.Callback):
    """Its state differs between the ranks, and only its own methods know where that is. One tensor is large."""

    def setup(self, trainer, module, stage):
        MEANS.update(own=torch.zeros(100_000), shared=torch.zeros(100_000))

    def on_train_batch_start(self, trainer, module, batch, index):
        MEANS.update(own=0.9 * MEANS["own"] + batch[0].mean(), shared=MEANS["shared"] + 0.01)
        batch[0].sub_(MEANS["own"][0] + MEANS["shared"][0])

    def state_dict(self):
        return dict(MEANS)

    def load_state_dict(self, state):
        MEANS.update(state)


def verified():
    Engine.from_config(PLAIN, {"model": CountsOnOneRank, "callbacks": [BlendsByRank]}).verify()
    try:
        Engine.from_config(PLAIN, {"model": CountsOnOneRank}, "checkpoint.attributes=['!calls']").verify()
    except RunFailed as error:
        return str(error)


class Signals(models.Net):
    calls_left = -1

    def forward(self, x):
        Signals.calls_left -= 1
        if Signals.calls_left == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(x)


@mock.patch("trainrig._stages.stopping._MICROSECONDS_BETWEEN_SYNCS", 10**9)
def quick_batches():
    """With no hook within a batch. By that patch, every batch counts as quick."""
    settings = {"model": Signals, "data": {"train": zoo("points", n=100), "val": None, "batch_size": 2}}
    whole, Signals.calls_left = train(PLAIN, settings), 5 * RANK
    try:
        train(PLAIN, settings)
    except Interrupted as stop:
        return [stop.step, train(PLAIN, settings, resume=True).history == whole.history]


if __name__ == "__main__":
    parts = [metrics, parity, shards, agreement, resumed] if SIZE > 1 else [metrics, parity]
    parts += [visible, dropped, averaged, streams, verified, synced, quick_batches] if SIZE == 2 else []
    Path(f"rank{RANK}.json").write_text(json.dumps({part.__name__: part() for part in parts}))
