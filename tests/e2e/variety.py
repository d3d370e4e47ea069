"""Draws random configs, and holds the users' code that they name."""

import os
import signal
from collections import deque
from itertools import islice

import datasets
import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import zoo as models
from support import PLAIN, zoo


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


def random_config(rng):
    """A config, and its number of ranks."""

    def maybe(chance):
        return rng.random() < chance

    ranks, epochs = 2 if maybe(0.15) else 1, rng.choice([2, 3, 4])
    config = {"name": "t", "seed": rng.randrange(100), "accelerator": "cpu", "loggers": [], "max_epochs": epochs}
    trainer, checkpoint, callbacks = {"log_every_n_steps": rng.choice([1, 1, 3, 50])}, {}, []

    sized = [zoo("points"), zoo("Augmented", n=rng.choice([32, 36, 44]))]
    streams = [zoo("Stream"), zoo("StatefulStream"), here("hub", shuffled=False), here("hub", shuffled=True)]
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

    kind = rng.choice(["plain"] * 5 + ["lightning"] * 4 + ["paired", "manual"])
    if kind == "plain":
        config |= {key: PLAIN[key] for key in ("loss", "metrics")}
        config["model"] = rng.choice([zoo("Net"), zoo("Net", noisy=True), here("Remembers"), here("Lazy")][: 5 - ranks])
        checkpoint["attributes"] = ["recent"] if "Remembers" in config["model"]["name"] else []
    elif kind == "lightning":
        schedules = ["none", "plateau"] if is_stream else ["none", "plateau", "one_cycle"]
        config["model"] = rng.choice([zoo("Lit", noisy=True, schedule=rng.choice(schedules)), here("Sequenced")])
    else:
        config["model"] = zoo("Gan") if kind == "manual" else here("Paired", second=rng.choice(["map", "stream"]))
        is_stream = kind == "paired"
        for key in ("data", "sampler", "on_nan"):
            config.pop(key, None)
    has_own_schedule = kind == "lightning" and config["model"]["args"].get("schedule") != "none"

    if kind == "plain" or (kind != "manual" and not has_own_schedule and maybe(0.4)):
        sgd = {"name": "sgd", "args": {"lr": 0.05, "momentum": 0.9}}
        config["optimizer"] = rng.choice([sgd, {"name": "adamw", "args": {"lr": 0.02}}, "torch.optim:Adagrad"])
        config["schedulers"] = _schedulers(rng, knows_length=not is_stream)
    if kind != "manual":
        config["accumulate"] = rng.choice([1, 1, 2, 3])
        if "on_nan" in config and ranks == 2:  # A window that holds the whole epoch would always have the NaN.
            config["accumulate"] = 1
        config["precision"] = rng.choice(["32-true"] * 4 + ["bf16-mixed", "64-true"])
        trainer["gradient_clip_val"] = 0.5 if maybe(0.2) else None
        checkpoint |= {"monitor": "val/loss", "top_k": rng.choice([1, 2])} if maybe(0.5) else {}
        trainer |= (interval := rng.choice([{}, {}, {}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}]))
        trainer |= {"limit_val_batches": 1} if maybe(0.15) else {}
        callbacks = _callbacks(rng, config, kind, is_stream, ranks)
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
    return config | {"trainer": trainer, "checkpoint": checkpoint, "callbacks": [*callbacks, here("Crash")]}, ranks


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


def _callbacks(rng, config, kind, is_stream, ranks):
    averages = [{"name": "ema", "args": {"decay": 0.7}}, stock("EMAWeightAveraging", decay=0.7)]
    averages += [] if is_stream else [stock("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2)]
    pruning = {"amount": 0.2, "parameter_names": ["weight"], "use_lottery_ticket_hypothesis": False}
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
    # Under the stock Trainer too, thawing fails with several ranks, these schedulers, or a resume after pruning.
    has_fixed_groups = "one_cycle" in str(config) or "Sequenced" in str(config)
    if kind == "lightning" and ranks == 1 and "optimizer" not in config and not has_fixed_groups:
        choices += [] if "Stochastic" in str(choices) or "Pruning" in str(choices) else [here("Thaws")] * 2
    unique = {str(each): each for each in rng.sample(choices, len(choices))}
    return list(islice(unique.values(), rng.randrange(4)))
