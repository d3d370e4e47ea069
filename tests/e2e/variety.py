"""Draws random configs, and holds the users' code that they name."""

import os
import signal
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import datasets
import lightning.pytorch as pl
import numpy as np
import schedulefree  # noqa: F401 (so that no process imports it again)
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import zoo as models
from support import PLAIN, zoo

SCHEDULE_FREE = {"name": "schedulefree:SGDScheduleFree", "args": {"lr": 0.05}}


def here(name, /, **args):
    return {"name": f"{__file__}:{name}", "args": args}


def stock(name, /, **args):
    return {"name": f"lightning.pytorch.callbacks:{name}", "args": args}


class Remembers(models.Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.register_buffer("previous", torch.zeros(3), persistent=False)
        self.recent = deque([0.0], maxlen=3)

    def forward(self, x):
        out = super().forward(x) + self.previous / 4 + sum(self.recent) / 10
        if self.training and out.isfinite().all():
            self.previous = out.detach().mean(0).to(self.previous.dtype)
            self.recent.append(out.max().item())
            self.backbone[2].p *= 0.95
        return out


class Counts(models.Lit):
    """A counter, an object and a hook with its flag that the first step makes, and a timer."""

    def __init__(self):
        super().__init__(noisy=True)
        self.steps, self.is_hooked, self.seconds = 0, False, 0.0

    def on_train_batch_start(self, *_):
        self.began = time.perf_counter()

    def training_step(self, batch, batch_idx):
        if not self.is_hooked:
            self.net.head.register_forward_hook(lambda head, given, out: out * 1.5 if head.training else out)
            self.is_hooked = True
        if not self.steps:
            self.recent = Recent()
        self.steps += 1
        self.recent.values = [*self.recent.values[-2:], float(batch[0].nan_to_num().mean())]
        return super().training_step(batch, batch_idx) * (min(self.steps / 6, 1) + abs(sum(self.recent.values)))

    def on_train_batch_end(self, *_):
        self.seconds += time.perf_counter() - self.began


class Recent:
    values = ()


class Jitters(pl.Callback):
    """It has no state_dict. Its lock is made on first use, and its epoch's hook counts."""

    def __init__(self):
        self.noise, self.epochs, self.has_lock = np.random.default_rng(0), 0, False

    def on_train_epoch_start(self, trainer, module):
        self.epochs, self.epoch_began = self.epochs + 1, time.time()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not self.has_lock:
            self.lock, self.has_lock = threading.Lock(), True
        with self.lock:
            factor = 1 + self.noise.random() / self.epochs
        for each in (x for x in module.parameters() if x.grad is not None):
            each.grad *= factor


class Fading(models.Augmented):
    strength = 0.0

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.strength, y


class Fades(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.train_dataloader.dataset.strength += 0.002  # Little enough for the Witness to know each sample.


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.LazyLinear(5), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.backbone(x).tanh())


class Sequenced(models.Lit):
    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop([p for p in self.parameters() if p.requires_grad], lr=0.01)
        kinds = torch.optim.lr_scheduler
        parts = [kinds.LinearLR(optimizer, 0.5, total_iters=2), kinds.ExponentialLR(optimizer, 0.9)]
        return [optimizer], [{"scheduler": kinds.SequentialLR(optimizer, parts, [2]), "interval": "step"}]


class Paired(models.Lit):
    def __init__(self, second: str):
        super().__init__(noisy=True)
        self.second = second

    def training_step(self, batch, batch_idx):
        return super().training_step([torch.cat(pair) for pair in zip(*batch.values(), strict=True)], batch_idx)

    def train_dataloader(self):
        second = DataLoader(models.Augmented(12), 4, True) if self.second == "map" else DataLoader(hub(True, 12), 4)
        return {"first": DataLoader(models.Augmented(32), 8, True), "second": second}

    def val_dataloader(self):
        return DataLoader(models.points(9, 1), 4)


class Pairs(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((torch.tensor(row["x"]), torch.tensor(row["y"])) for row in self.rows)

    def set_epoch(self, epoch):
        self.rows.set_epoch(epoch)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


def hub(shuffled: bool, n: int = 40):
    x, y = models.points(n).tensors
    rows = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).to_iterable_dataset(num_shards=2)
    return Pairs(rows.shuffle(seed=0, buffer_size=7) if shuffled else rows)


def weighted():
    return DataLoader(models.Augmented(), 8, sampler=WeightedRandomSampler(torch.arange(1.0, 41), 32))


def with_a_nan():
    data = models.points()
    data.tensors[0][7] = float("nan")
    return data


def partly_labelled(n: int = 40, seed: int = 0):
    """Runs of samples have no label, so whole batches may have none."""
    x, y = models.points(n, seed).tensors
    return torch.utils.data.TensorDataset(x, y.where(torch.arange(n) % 9 < 4, -100))


class Files(models.Stream):
    """Shares small files out among the ranks and their workers, so that some get more, or none."""

    def rows(self):
        ranks = torch.distributed
        rank, size = (ranks.get_rank(), ranks.get_world_size()) if ranks.is_initialized() else (0, 1)
        rows = 7 if size > 1 else 6  # On one process, torch's BatchNorm refuses a worker's lone last sample.
        files = [range(len(self.x))[start : start + rows] for start in range(0, len(self.x), rows)][rank::size]
        worker = torch.utils.data.get_worker_info()
        return [row for file in (files[worker.id :: worker.num_workers] if worker else files) for row in file]


class Noisy(models.Stream):
    """It knows nothing of ranks or workers, and has noise from a generator of its own."""

    def __init__(self, n: int = 40):
        super().__init__(n)
        self.noise = np.random.default_rng(0)

    def __iter__(self):
        for x, y in zip(self.x, self.y, strict=True):
            yield x + self.noise.normal(0, 0.02), y


class OwnLoss(models.Net):
    def forward(self, x, y):
        return nn.functional.cross_entropy(super().forward(x), y, label_smoothing=0.1)


class CompilesItsBackbone(models.Lit):
    def setup(self, stage):
        if stage == "fit":
            self.net.backbone = torch.compile(self.net.backbone, backend="eager")


class BackwardByHand(models.Lit):
    def __init__(self):
        super().__init__(noisy=True)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx).backward()
        self.optimizers().step()
        self.optimizers().zero_grad()


class Thaws(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.backbone, optimizer, train_bn=False)


class Crash(pl.Callback):
    """Counts the hooks that it sees, and strikes at the one that the soak has chosen."""

    seen, strikes_at, how = 0, None, None

    def tick(self, *_, **__):
        Crash.seen += 1
        if Crash.seen != Crash.strikes_at:
            return
        if Crash.how == "exception":
            raise ArithmeticError("the planned crash")
        os._exit(99) if Crash.how == "exit" else signal.raise_signal(signal.SIGTERM)

    on_train_epoch_start = on_train_batch_start = on_after_backward = on_train_batch_end = tick
    on_validation_batch_end = on_validation_end = on_train_epoch_end = on_save_checkpoint = on_train_end = tick


@dataclass
class Drawn:
    config: dict
    ranks: int
    reloads: list = field(default_factory=list)
    """The checkpoints whose weights were validated."""
    covers: dict = field(default_factory=dict)
    """The number of samples of each split that is read whole, in every pass."""
    uncut: dict | None = None
    """The same steps in one batch each, where the results do not depend on that by nature."""


def draw(rng):
    ranks = rng.choice([1] * 15 + [2] * 3 + [3] * 2)
    drawn = _for_cutting(rng, ranks) if rng.random() < 0.25 else Drawn(_anything(rng, ranks), ranks)
    config, text = drawn.config, str(drawn.config)
    data, limits = config.get("data", {}), config["trainer"]
    points = {split: _points_of(data[split]) for split in ("train", "val") if split in data}
    is_whole = not any(each in text for each in ("sampler", "max_steps", "drop_last", "weighted", "with_a_nan"))
    if points and is_whole and "limit_train_batches" not in limits and "topping" not in text and "adaptive" not in text:
        drawn.covers["train"] = points["train"][0]
    if points and "limit_val_batches" not in limits:
        drawn.covers["val"] = points["val"][0]
    if "Gan" not in text:  # These two change the weights once more after the last validation.
        drawn.reloads = ["best"] if "Stochastic" in text or "Pruning" in text else ["best", "last"]
    witness = {"name": f"{Path(__file__).with_name('invariants.py')}:Witness", "args": {"train": None, "val": None}}
    config["callbacks"] += [witness | {"args": witness["args"] | points}, here("Crash")]
    return drawn


def _points_of(split):
    return [split["args"].get("n", 40), split["args"].get("seed", 0)]


def _loss(rng):
    """The settings for one, and the training set that it needs, if any."""
    masked, arguments = (
        here("partly_labelled", n=rng.choice([38, 40, 50])),
        [{"weight": [1, 0.2, 9]}, {"reduction": "sum"}],
    )
    loss = {"name": "torch.nn:CrossEntropyLoss", "args": rng.choice([{}, {"label_smoothing": 0.1}, *arguments])}
    return loss, rng.choice([masked, None])


def _for_cutting(rng, ranks):
    """No dropout, BatchNorm or augmentation, and optimizers that do not blow a rounding error up."""
    size, accumulate, (loss, masked) = rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 3]), _loss(rng)
    train = masked or zoo("points", n=rng.randrange(25, 42))
    val = rng.choice([zoo("points", n=13, seed=1), here("partly_labelled", n=11, seed=1), zoo("points", n=2, seed=1)])
    config = {"name": "t", "seed": rng.randrange(100), "accelerator": "cpu", "loggers": [], "max_epochs": 2}
    config |= {"model": zoo("Net"), "loss": loss, "metrics": {"spread": here("spread")}}
    if rng.random() < 0.25:
        config |= {"model": here("OwnLoss"), "loss": None, "metrics": {}}
    optimizers = [{"name": "sgd", "args": {"lr": 0.02, "momentum": 0.5}}, SCHEDULE_FREE]
    config |= {"optimizer": rng.choice(optimizers), "trainer": {"log_every_n_steps": rng.choice([1, 3])}}
    config["trainer"] |= {"gradient_clip_val": 0.5} if rng.random() < 0.3 else {}
    config["checkpoint"] = {"every_steps": rng.choice([0, 1, 3]), "monitor": "val/loss"}
    callbacks = rng.choice(
        [[], [], [{"name": "ema", "args": {"decay": 0.7}}], [stock("EMAWeightAveraging", decay=0.7)]]
    )

    def cut(size, accumulate):
        data = {"train": train, "val": val, "batch_size": size}
        return config | {"data": data, "accumulate": accumulate, "callbacks": list(callbacks)}

    return Drawn(cut(size, accumulate), ranks, uncut=cut(size * accumulate * ranks, 1))


def spread(output, target):
    """A metric that is no mean."""
    return output.max() - output.median()


def _anything(rng, ranks):
    def maybe(chance):
        return rng.random() < chance

    epochs = rng.choice([2, 3, 4])
    config = {"name": "t", "seed": rng.randrange(100), "accelerator": "cpu", "loggers": [], "max_epochs": epochs}
    trainer, checkpoint, callbacks = {"log_every_n_steps": rng.choice([1, 1, 3, 50])}, {}, []

    sized = [zoo("points"), zoo("Augmented", n=rng.choice([32, 36, 44])), here("Fading", n=36)]
    streams = [zoo("Stream"), zoo("StatefulStream"), here("hub", shuffled=False), here("hub", shuffled=True)]
    streams += [here("Files", n=rng.choice([30, 40])), here("Noisy")]
    train = rng.choice(streams if (is_stream := maybe(0.3)) else sized)
    val = rng.choice([zoo("points", n=13, seed=1), zoo("Augmented", n=9), zoo("StatefulStream", n=10)])
    data = {"train": train, "val": val, "batch_size": rng.choice([4, 8]), "num_workers": 2 * maybe(0.1)}
    if not is_stream and maybe(0.3):
        balance = {"name": "balance", "args": {"n_labels": 2, "n_instances": 4}}
        samplers = ["class_balance", {"name": "mini_epoch", "args": {"length": 24}}, balance]
        config["sampler"] = rng.choice([*samplers, {"name": "random", "args": {"replacement": True}}])
        data["batch_size"] = None if config["sampler"] is balance else data["batch_size"]
        if config["sampler"] == "class_balance":  # Its length may leave one sample over, which batch norm refuses.
            data["drop_last"] = True
    elif not is_stream and maybe(0.15):
        data |= {"train": here("weighted"), "batch_size": None}
    elif not is_stream and maybe(0.15):
        data["train"], config["on_nan"] = here("with_a_nan"), "skip"
    config["data"] = data

    kind = rng.choice(["plain"] * 5 + ["lightning"] * 4 + ["paired", "manual", "by hand"])
    if kind == "plain":
        config |= {key: PLAIN[key] for key in ("loss", "metrics")}
        config["model"] = rng.choice(
            [zoo("Net"), zoo("Net", noisy=True), here("Remembers"), here("Lazy")][: 3 + (ranks == 1)]
        )
        config["loss"], masked = _loss(rng)
        if masked and "points" in str(data["train"]) and "sampler" not in config:
            data["train"] = masked
    elif kind == "lightning":
        schedules = ["none", "plateau"] if is_stream else ["none", "plateau", "one_cycle"]
        config["model"] = rng.choice([zoo("Lit", noisy=True, schedule=rng.choice(schedules)), here("Sequenced")])
        if maybe(0.3):
            config["model"] = here("Counts")
        elif maybe(0.15):
            config["model"] = here("CompilesItsBackbone", schedule="none")
    elif kind == "by hand":
        config["model"], kind = here("BackwardByHand"), "manual"
        config.pop("on_nan", None)
        data["train"] = zoo("points") if "with_a_nan" in str(data) else data["train"]
    else:
        config["model"] = zoo("Gan") if kind == "manual" else here("Paired", second=rng.choice(["map", "stream"]))
        is_stream = kind == "paired"
        for key in ("data", "sampler", "on_nan"):
            config.pop(key, None)
    has_own_schedule = (
        kind == "lightning" and config["model"]["args"].get("schedule") != "none" and "Counts" not in str(config)
    )

    if kind == "plain" or (kind != "manual" and not has_own_schedule and maybe(0.4)):
        sgd = {"name": "sgd", "args": {"lr": 0.05, "momentum": 0.9}}
        config["optimizer"] = rng.choice([sgd, {"name": "adamw", "args": {"lr": 0.02}}, "torch.optim:Adagrad"])
        config["schedulers"] = _schedulers(rng, knows_length=not is_stream)
        if maybe(0.2):
            config["optimizer"], config["schedulers"] = SCHEDULE_FREE, []
    if kind != "manual":
        config["accumulate"] = rng.choice([1, 1, 2, 3])
        if "on_nan" in config and ranks > 1:  # A window that holds the whole epoch would always have the NaN.
            config["accumulate"] = 1
        config["precision"] = rng.choice(["32-true"] * 4 + ["bf16-mixed", "64-true"])
        trainer["gradient_clip_val"] = 0.5 if maybe(0.2) else None
        checkpoint |= {"monitor": "val/loss", "top_k": rng.choice([1, 2])} if maybe(0.5) else {}
        trainer |= (interval := rng.choice([{}, {}, {}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}]))
        trainer |= {"limit_val_batches": 1} if maybe(0.15) else {}
        callbacks = _callbacks(rng, config, kind, is_stream)
        callbacks += [here("Jitters")] if maybe(0.25) else []
        callbacks += [here("Fades")] if "Fading" in str(config.get("data", {}).get("train")) else []
        if not interval and not is_stream and maybe(0.15):
            callbacks.append({"name": "adaptive_validation", "args": {"min_steps": 6}})
    trainer |= {"limit_train_batches": 3} if maybe(0.1) and not is_stream and "on_nan" not in config else {}
    trainer |= {"reload_dataloaders_every_n_epochs": rng.choice([1, 2])} if maybe(0.15) else {}
    checkpoint |= {"every_steps": rng.choice([0, 1, 2, 3]), "background": maybe(0.6)}

    is_tied_to_epochs = any(each in str(callbacks) for each in ("Stochastic", "Thaws"))
    if maybe(0.2) and not is_tied_to_epochs:
        config |= {"max_epochs": None, "max_steps": rng.randrange(5, 14)}
    if maybe(0.35) and kind != "manual" and not is_tied_to_epochs:
        first = {"freeze": ["*backbone.*"]} if maybe(0.6) and "Lazy" not in str(config) else {}
        second = {"keep_optimizer": maybe(0.5)} | (
            {"start_from": "best"} if "monitor" in checkpoint and maybe(0.5) else {}
        )
        config["stages"] = [first, second]
    return config | {"trainer": trainer, "checkpoint": checkpoint, "callbacks": callbacks}


def _schedulers(rng, knows_length):
    choices = [
        {"name": "linear_warmup", "args": {"steps": 2}},
        {"name": "step", "args": {"step_size": 2, "gamma": 0.7}},
        {"name": "exponential", "args": {"gamma": 0.9}},
        {"name": "cosine_warm_restarts", "args": {"T_0": 3}},
        {"name": "reduce_on_plateau", "monitor": "val/loss", "args": {"patience": 0, "threshold": 0.5}},
    ]
    choices += ["cosine_annealing", "polynomial"] if knows_length else []
    return ["one_cycle"] if knows_length and rng.random() < 0.1 else rng.sample(choices, rng.randrange(3))


def _callbacks(rng, config, kind, is_stream):
    averages = [{"name": "ema", "args": {"decay": 0.7}}, stock("EMAWeightAveraging", decay=0.7)]
    averages += [] if is_stream else [stock("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2)]
    pruning = {"amount": 0.2, "parameter_names": ["weight"], "use_lottery_ticket_hypothesis": rng.random() < 0.5}
    reshapers = [*averages, stock("ModelPruning", pruning_fn="l1_unstructured", **pruning)]
    patience = {"patience": 2, "min_delta": 0.02}
    choices = [
        rng.choice(
            [{"name": "early_stopping", "args": patience}, stock("EarlyStopping", monitor="val/loss", **patience)]
        ),
        stock("ModelCheckpoint", monitor="val/loss"),
        stock("LearningRateMonitor"),
        "grad_norm",
    ]
    choices += [] if "Lazy" in str(config) else [rng.choice(reshapers)] * 3
    choices += [stock("GradientAccumulationScheduler", scheduling={1: 2})] if config["accumulate"] == 1 else []
    # Under the stock Trainer too, thawing fails with these schedulers, or a resume after pruning.
    has_fixed_groups = "one_cycle" in str(config) or "Sequenced" in str(config)
    if kind == "lightning" and "optimizer" not in config and not has_fixed_groups:
        choices += [] if "Stochastic" in str(choices) or "Pruning" in str(choices) else [here("Thaws")] * 2
    unique = {str(each): each for each in rng.sample(choices, len(choices))}
    return list(islice(unique.values(), rng.randrange(4)))
