"""An attached Trainer equals the stock one, and resumes exactly. Every expected value is the stock Trainer's."""

import copy
import gc
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, random_split

from trainrig import ConfigError, Interrupted, attach

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Noisy(Dataset):
    """Augments from all three global generators, and from one that it makes when it is first read."""

    def __init__(self, size):
        self.x, self.strength, self.own = torch.linspace(-1, 1, size * 3).view(size, 3), 0.1, None

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.own is None:
            self.own = np.random.default_rng(5)
        noise = random.random() + np.random.rand() + torch.rand(3) + self.own.random()
        return self.x[index] + self.strength * noise, self.x[index].sum()


class Lazy(Sampler):
    """Draws from a global generator at each index, and from a pool that only its frame has."""

    def __init__(self, size):
        self.size, self.passes = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.passes += 1
        pool = [(each + self.passes) % self.size for each in range(self.size)]
        while pool:
            yield pool.pop(random.randrange(len(pool)))


class Model(LightningModule):
    def __init__(self, loaders, is_manual=False):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.make_loader, self.automatic_optimization = loaders, not is_manual
        self.data = {"train": Noisy(8), "val": Noisy(8)}
        self.seen = self.endings = 0

    def train_dataloader(self):
        return self.make_loader(self.data["train"], "train")

    def val_dataloader(self):
        return self.make_loader(self.data["val"], "val")

    def loss(self, batch):
        x, y = (torch.cat(each) for each in zip(*batch.values(), strict=True)) if isinstance(batch, dict) else batch
        return (self.net(x).squeeze(1) - y).square().mean()

    def training_step(self, batch, index):
        self.seen += 1
        loss = self.loss(batch) * (1 + 1 / self.seen)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if self.seen % 3 == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def validation_step(self, batch, index):
        self.log("val", self.loss(batch), batch_size=2)

    def on_train_epoch_end(self):
        self.data["train"].strength += 0.1

    def on_train_end(self):
        self.endings += 1

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        by_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        return [optimizer], [by_step, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)]


class OneLoader(Model):
    def setup(self, stage):
        self.loader = self.make_loader(self.data["train"], "train")

    def train_dataloader(self):
        return self.loader

    val_dataloader = train_dataloader


class Crash(Exception):
    pass


class Tally(Callback):
    """Its state is an object that would not load safely."""

    def __init__(self):
        self.counts = defaultdict(int)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.counts[index] += 1

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def loaders(**settings):
    return lambda data, split: DataLoader(data, batch_size=2, shuffle=split == "train", **settings)


def with_generator(data, split):
    generator = torch.Generator().manual_seed(random.randrange(100))
    return DataLoader(data, batch_size=2, shuffle=True, generator=generator)


def lazily_sampled(**settings):
    return lambda data, split: DataLoader(data, batch_size=2, sampler=Lazy(len(data)), **settings)


def two_sets(data, split):
    long, short = (DataLoader(each, batch_size=2, shuffle=True) for each in (data, Noisy(6)))
    return {"long": long, "short": short} if split == "train" else long


@dataclass
class Script:
    loaders: object = field(default_factory=loaders)
    arguments: dict = field(default_factory=dict)
    callbacks: object = list
    is_manual: bool = False
    model: type = Model

    def run(self, folder, *, at_batch=None, **settings):
        """With no settings, under the stock Trainer. `at_batch` is called after each batch with their count."""
        seed_everything(1, verbose=False)
        model, tally = self.model(self.loaders, self.is_manual), Tally()

        class Trouble(Callback):
            def on_train_batch_end(self, *_):
                if at_batch:
                    at_batch(model.seen)

        best = ModelCheckpoint(monitor="val", save_top_k=2, save_last=True)
        arguments = {"max_epochs": 2, "log_every_n_steps": 1, "limit_val_batches": 2, **QUIET, **self.arguments}
        logger = CSVLogger(folder, flush_logs_every_n_steps=3)
        trainer = Trainer(logger=logger, callbacks=[tally, Trouble(), best, *self.callbacks()], **arguments)
        if settings:
            settings = {"checkpoint": {"every_steps": 1}, "name": "a", "work_dir": folder / "runs"} | settings
            assert attach(trainer, **settings) is trainer
        trainer.fit(model)
        logs = folder / "lightning_logs"
        return {
            "weights": {name: each.tolist() for name, each in model.state_dict().items()},
            "counters": (model.seen, model.endings, trainer.global_step, trainer.current_epoch, dict(tally.counts)),
            "metrics": {name: float(each) for name, each in trainer.callback_metrics.items()},
            "generators": (random.random(), np.random.rand(), float(torch.rand(1))),
            "best": (Path(best.best_model_path).name, best.best_model_score),
            "files": sorted(str(each.relative_to(logs)) for each in logs.rglob("*")),
            "rows": (logs / "version_0" / "metrics.csv").read_text(),
        }


def crash_at(count):
    def at_batch(seen):
        if seen == count:
            raise Crash

    return at_batch


def crashed(script, folder, count, **settings):
    with pytest.raises(Crash):
        script.run(folder, at_batch=crash_at(count), **{"resume": True} | settings)
    return folder / "runs" / "a" / "v0"


def record_of(run):
    return json.loads((run / "run.json").read_text())


SCRIPTS = {
    "no workers": Script(),
    "workers": Script(loaders(num_workers=2, prefetch_factor=1), {"limit_val_batches": 1}),
    "persistent workers": Script(loaders(num_workers=2, persistent_workers=True), {"limit_train_batches": 3}),
    "accumulation": Script(arguments={"accumulate_grad_batches": 3, "val_check_interval": 2}),
    "max_steps": Script(arguments={"max_epochs": -1, "max_steps": 6, "val_check_interval": 0.5}),
    "reloading": Script(
        with_generator,
        {
            "max_epochs": 4,
            "limit_train_batches": 2,
            "reload_dataloaders_every_n_epochs": 2,
            "check_val_every_n_epoch": 2,
        },
    ),
    "manual optimization": Script(is_manual=True, arguments={"check_val_every_n_epoch": 2}),
    "early stopping": Script(
        arguments={"max_epochs": 9, "val_check_interval": 2},
        callbacks=lambda: [EarlyStopping("val", min_delta=100, patience=2)],
    ),
    "lazy sampler": Script(lazily_sampled()),
    "lazy sampler and a worker": Script(lazily_sampled(num_workers=1), {"limit_val_batches": 1}),
    "two sets": Script(two_sets),
    "one loader for both": Script(model=OneLoader, arguments={"val_check_interval": 2}),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_equals_the_stock_run_unbroken_and_after_a_crash_at_every_step(name, tmp_path):
    script = SCRIPTS[name]
    stock = script.run(tmp_path / "stock")
    assert script.run(tmp_path / "whole", resume=False) == stock
    for count in range(1, stock["counters"][0] + 1):  # Each attempt goes on from the one before.
        run = crashed(script, tmp_path / "broken", count)
    assert record_of(run)["saved_step"] >= record_of(tmp_path / "whole/runs/a/v0")["step"] - 1
    trained = []
    assert script.run(tmp_path / "broken", resume=True, at_batch=trained.append) == stock
    assert len(trained) <= script.arguments.get("accumulate_grad_batches", 1)
    torch.load(run / "checkpoints" / "last.ckpt", weights_only=True)
    gc.collect()  # As under the stock Trainer, persistent workers end with their loader.
    assert not multiprocessing.active_children()


def test_what_the_lost_steps_wrote_is_dropped(tmp_path):
    script = Script(arguments={"max_epochs": 3, "val_check_interval": 1})
    crashed(script, tmp_path / "broken", 4, checkpoint={"every_steps": 5, "every_epochs": 0})
    crashed(script, tmp_path / "broken", 10, checkpoint={"every_steps": 5, "every_epochs": 0})
    assert script.run(tmp_path / "broken", resume=True) == script.run(tmp_path / "stock")


def test_a_save_hook_that_draws_does_not_disturb_the_run(tmp_path):
    class Drawing(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["drawn"] = random.random(), np.random.rand(), torch.rand(1)

    script = Script(model=Drawing)
    crashed(script, tmp_path / "broken", 3)
    assert script.run(tmp_path / "broken", resume=True) == script.run(tmp_path / "stock")


def test_a_finished_fit_is_restored_and_can_be_made_longer(tmp_path):
    stock = Script().run(tmp_path / "stock")
    Script().run(tmp_path / "a", resume=True)
    for name in ("again", "longer"):  # Under its first name, it would count as this process's second fit.
        shutil.copytree(tmp_path / "a/runs/a", tmp_path / "a/runs" / name)
    trained = []
    assert Script().run(tmp_path / "a", resume=True, name="again", at_batch=trained.append) == stock
    assert not trained
    longer = Script(arguments={"max_epochs": 3})
    assert longer.run(tmp_path / "a", resume=True, name="longer") == longer.run(tmp_path / "long")


def test_a_damaged_checkpoint_falls_back_on_the_one_before(tmp_path, caplog):
    run = crashed(Script(), tmp_path / "a", 7)
    (run / "checkpoints" / "last.ckpt").write_bytes(b"damaged")
    assert Script().run(tmp_path / "a", resume=True) == Script().run(tmp_path / "stock")
    assert "Falling back on previous.ckpt" in caplog.text


def test_another_runs_checkpoint_is_never_unpickled(tmp_path):
    own, other = (crashed(Script(), tmp_path / name, 3) / "checkpoints" / "last.ckpt" for name in "ab")
    shutil.copy(other, own)
    with pytest.raises(ConfigError, match="written by another run"):
        Script().run(tmp_path / "a", resume=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_saves_at_the_next_boundary(number, tmp_path):
    script, before = Script(loaders(num_workers=1), {"limit_val_batches": 1}), signal.getsignal(number)

    def at_batch(seen):
        for pid in [os.getpid(), *(x.pid for x in torch.multiprocessing.active_children())] if seen == 5 else ():
            os.kill(pid, number)

    with pytest.raises(Interrupted, match="resume=True") as stop:
        script.run(tmp_path / "a", at_batch=at_batch, checkpoint={})
    assert (stop.value.signum, stop.value.step) == (number, 5)
    assert record_of(Path(stop.value.folder))["status"] == "interrupted"
    assert signal.getsignal(number) == before
    assert script.run(tmp_path / "a", resume=True) == script.run(tmp_path / "stock")


def test_it_resumes_after_sigkill_and_the_commands_know_its_folder(tmp_path, engine):
    (tmp_path / "train.py").write_text(
        f"import os, pathlib, runpy\nscript = runpy.run_path({__file__!r})['Script']()\n"
        "kill = lambda seen: seen == 7 and os.kill(os.getpid(), 9)\n"
        "script.run(pathlib.Path.cwd(), at_batch=kill, checkpoint={'every_steps': 1, 'background': False})\n"
    )
    assert subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert "interrupted" in engine("runs", "runs").out
    assert "trained by a script" in engine("test", "runs/a").err
    trained = []
    assert Script().run(tmp_path, resume=True, at_batch=trained.append) == Script().run(tmp_path / "stock")
    assert trained == [7, 8]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (Script(lambda data, split: DataLoader(data, batch_size=4)), "batch_size was 2, and is 4"),
        (Script(lambda data, split: DataLoader(data, batch_size=2)), "does not draw the indices"),
        (
            Script(lambda data, split: DataLoader(random_split(data, [8, 0])[0], 2)),
            "Subsets was 0, and is 1",
        ),
        (Script(arguments={"accumulate_grad_batches": 2}), "accumulate_grad_batches was 1, and is 2"),
    ],
)
def test_a_resume_with_other_data_is_refused(changed, message, tmp_path):
    run = crashed(Script(), tmp_path, 3)
    before = record_of(run)
    with pytest.raises(ConfigError, match=message):
        changed.run(tmp_path, resume=True)
    assert record_of(run) == before


def test_state_that_cannot_be_saved_trains_as_stock_and_is_never_resumed(tmp_path, caplog):
    class Cycling(Model):
        def on_train_batch_start(self, batch, index):
            self.weights = getattr(self, "weights", None) or (each for each in range(100))
            next(self.weights)

    Script(model=Cycling).run(tmp_path, resume=False)
    assert "cannot be resumed, because weights holds an iterator" in caplog.text
    shutil.copytree(tmp_path / "runs/a", tmp_path / "runs/b")  # So that it is not this process's second fit.
    with pytest.raises(ConfigError, match="weights holds an iterator"):
        Script(model=Cycling).run(tmp_path, resume=True, name="b")
    assert (tmp_path / "runs/b/v0/checkpoints/last.ckpt").exists()


def test_weights_that_are_nan_replace_no_checkpoint(tmp_path):
    class Diverging(Model):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.seen > 2 else 1)

    assert Script(model=Diverging).run(tmp_path, resume=False)["counters"][0] == 8
    assert torch.load(tmp_path / "runs/a/v0/checkpoints/last.ckpt")["global_step"] == 2


def plain_trainer(kind=Trainer, **arguments):
    return kind(**{"max_epochs": 1, "logger": False, "enable_checkpointing": False, **QUIET, **arguments})


def test_a_loop_of_its_own_trains_as_stock_and_cannot_be_resumed(caplog):
    class Own(type(Trainer().fit_loop)):
        def advance(self):
            super().advance()

    def fit(**settings):
        trainer = attach(plain_trainer(), **settings)
        trainer.fit_loop.__class__ = Own
        trainer.fit(model := Model(loaders()))
        return model.seen

    assert fit(name="a") == 4
    assert "a training loop of its own" in caplog.text
    assert record_of(Path("runs/a/v0"))["step"] == 4
    with pytest.raises(ConfigError, match="a training loop of its own"):
        fit(name="b", resume=True)
    assert os.listdir("runs") == ["a"]


@pytest.mark.parametrize("mode", ["fast_dev_run", "barebones"])
def test_quick_modes_make_no_folder(mode, tmp_path):
    attach(plain_trainer(**{mode: True}), work_dir=tmp_path, resume=True).fit(Model(loaders()))
    assert not os.listdir(tmp_path)


def test_nothing_is_stored_on_the_trainer_and_a_deep_copy_is_attached(tmp_path, monkeypatch):
    class Own(Trainer):
        pass

    monkeypatch.setattr(sys.modules["__main__"], "__file__", "somewhere/my_script.py", raising=False)
    assert b"trainrig" not in pickle.dumps(attach(plain_trainer()))
    trainer = attach(plain_trainer(Own), work_dir=tmp_path)
    twin = copy.deepcopy(trainer)
    twin.fit(Model(loaders()))
    assert type(twin) is Own
    assert record_of(tmp_path / "my_script" / "v0")["status"] == "finished"
    alive = [weakref.ref(trainer), weakref.ref(twin)]
    del trainer, twin
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_objects_among_the_hyperparameters_do_not_stop_it(tmp_path):
    class WithObjects(Model):
        def __init__(self, loaders, activation):
            super().__init__(loaders)
            self.save_hyperparameters()

    attach(plain_trainer(), work_dir=tmp_path, name="a").fit(WithObjects(loaders(), nn.ReLU()))
    torch.load(tmp_path / "a/v0/checkpoints/last.ckpt", weights_only=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resum": True}, "resum: .* no such setting. Did you mean 'resume'"),
        ({"checkpoint": {"monitor": "val"}}, "checkpoint.monitor: .* own ModelCheckpoint"),
        ({"checkpoint": {"every_steps": -1}}, "checkpoint.every_steps: .* It is -1"),
        ({"name": "a/b"}, "name: .* It is 'a/b'"),
        ({"max_epochs": 3}, "max_epochs: a script decides this itself"),
        ({"resume": "no"}, "should be True or False"),
        ({"callbacks": ["emma"]}, "Did you mean 'ema'"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        attach(plain_trainer(), **settings)
