"""A longer stage or a branch has a ReduceLROnPlateau's cuts as the run that was always so."""

import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

from resuming import assert_resumes, interrupted
from support import LIT, PLAIN, checkpoint, train, zoo
from trainrig import Engine, Run


def warm_then_cosine(optimizer, total):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=3), lr.CosineAnnealingLR(optimizer, total - 3)]
    return lr.SequentialLR(optimizer, parts, [3])


SCHEDULES = {
    "linear": lambda optimizer, total: lr.LinearLR(optimizer, 1.0, 0.5, total),
    "cosine to zero": lr.CosineAnnealingLR,
    "cosine to a floor": lambda optimizer, total: lr.CosineAnnealingLR(optimizer, total, 0.002),
    "function": lambda optimizer, total: lr.LambdaLR(optimizer, lambda count: 1 - count / (total + 1)),
    "sequential": warm_then_cosine,
}


RATES = []


class Flat(pl.LightningModule):
    """Its score never improves, so the plateau cuts at every second look from the third on. An epoch has two steps."""

    def __init__(self, schedule=None, interval="epoch", watch="epoch", rate=0.1, min_lr=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return DataLoader(torch.ones(2, 1))

    def on_train_batch_start(self, *_):
        RATES.extend(group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups)

    def training_step(self, batch):
        self.log("flat", 1.0)
        return self.layer(batch).square().mean()

    def schedulers_of(self, optimizer, schedule):
        given, trainer = self.hparams, self.trainer
        total = trainer.max_epochs if given.interval == "epoch" else trainer.estimated_stepping_batches
        found = [{"scheduler": SCHEDULES[schedule](optimizer, total), "interval": given.interval}] if schedule else []
        plateau = lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, min_lr=given.min_lr)
        return [*found, {"scheduler": plateau, "monitor": "flat", "interval": given.watch}]

    def configure_optimizers(self):
        groups = [{"params": [self.layer.weight]}, {"params": [self.layer.bias], "lr": self.hparams.rate / 4}]
        optimizer = torch.optim.SGD(groups, self.hparams.rate)
        return [optimizer], self.schedulers_of(optimizer, self.hparams.schedule)


class TwoOptimizers(Flat):
    """The first steps its schedule after its plateau. The second has only a plateau."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.layer(batch).square().mean())
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        schedule, *plateaus = self.lr_schedulers()
        for each in plateaus:
            each.step(1.0)
        schedule.step()

    def configure_optimizers(self):
        first, second = (torch.optim.SGD([each], self.hparams.rate) for each in self.layer.parameters())
        configs = self.schedulers_of(first, self.hparams.schedule) + self.schedulers_of(second, None)
        return [first, second], [each["scheduler"] for each in configs]


class Thawing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        module.late = torch.nn.Linear(1, 1).requires_grad_(False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 3:
            self.unfreeze_and_add_param_group(module.late, optimizer)


class Growing(Flat):
    def configure_callbacks(self):
        return Thawing()


def config(kind=Flat, epochs=9, **args):
    return LIT | {"model": {"name": kind, "args": args}, "data": None, "max_epochs": epochs}


def rates_in(action):
    RATES.clear()
    action()
    return list(RATES)


def assert_ends_as_stock(rates, kind=Flat, epochs=9, **args):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    stock = rates_in(lambda: pl.Trainer(max_epochs=epochs, **quiet).fit(kind(**args)))
    assert 0 < len(rates) < len(stock)
    assert rates == pytest.approx(stock[-len(rates) :], rel=1e-9)


def label(value):
    return getattr(value, "__name__", str(value))


CASES = [
    (Flat, {"schedule": "linear"}),
    (Flat, {"schedule": "linear", "min_lr": [0.03, 0.001]}),
    (Flat, {"schedule": "cosine to zero", "min_lr": 0.01}),
    (Flat, {"schedule": "cosine to a floor", "interval": "step"}),
    (Flat, {"schedule": "function"}),
    (Flat, {"schedule": "function", "interval": "step"}),
    (Flat, {"schedule": "sequential"}),
    (Flat, {"schedule": "cosine to a floor", "watch": "step"}),
    (TwoOptimizers, {"schedule": "cosine to a floor", "min_lr": 0.02}),
    (TwoOptimizers, {"schedule": "function"}),
]


@pytest.mark.parametrize(("kind", "args"), [*CASES, (Growing, {"schedule": "linear"})], ids=label)
def test_a_stage_that_is_made_longer_twice_keeps_the_cuts(kind, args):
    train(config(kind, 5, **args))
    for epochs in (7, 9):
        rates = rates_in(lambda epochs=epochs: train(config(kind, epochs, **args), resume=True))
        assert_ends_as_stock(rates, kind, epochs, **args)


@pytest.mark.parametrize(("kind", "args"), [*CASES, (Flat, {"min_lr": 0.04})], ids=label)
def test_a_branch_with_another_rate_keeps_the_cuts_also_when_it_is_made_longer(kind, args):
    parent, args = train(config(kind, 5, **args)), args | {"rate": 0.3}
    rates = rates_in(lambda: Engine.from_config(config(kind, 7, **args)).train(parent=parent))
    assert_ends_as_stock(rates, kind, 7, **args)
    assert_ends_as_stock(rates_in(lambda: train(config(kind, **args), "version=v1", resume=True)), kind, **args)


@pytest.mark.parametrize("watch", ["epoch", "step"])
@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({}, {"schedule": "cosine to a floor"}),
        ({}, {"schedule": "cosine to a floor", "interval": "step"}),
        ({"schedule": "linear"}, {}),
    ],
    ids=str,
)
def test_a_branch_that_adds_or_drops_a_schedule_keeps_the_cuts(tmp_path, before, now, watch):
    *_, callbacks = interrupted(tmp_path, config(watch=watch, **before), batch=11)
    branch = Engine.from_config(config(watch=watch, **now), callbacks)
    assert_ends_as_stock(rates_in(lambda: branch.train(parent=Run.open("runs/t"))), watch=watch, **now)


class Halving(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            trainer.optimizers[0].param_groups[0]["lr"] /= 2


def test_a_branch_with_no_schedule_keeps_what_a_callback_took_off_beside_the_cuts():
    parent = train(config(epochs=5), {"callbacks": [Halving]})
    branch = Engine.from_config(config(epochs=6, rate=0.8), {"callbacks": [Halving]})
    assert rates_in(lambda: branch.train(parent=parent))[:2] == pytest.approx([0.8 / 2 / 4, 0.2 / 4])


def test_a_resume_of_the_same_length_is_exact(tmp_path):
    assert_resumes(tmp_path, [config(epochs=6, schedule="cosine to a floor")], [7, 10])


@pytest.fixture
def as_earlier_release(monkeypatch):
    """Trains with no record of the cuts."""

    def trained(*sources):
        with monkeypatch.context() as patch:
            patch.setattr("trainrig._trainer.schedules.own_schedules.record_cuts", lambda *_: None)
            run = train(*sources)
        assert "trainrig_cuts" not in checkpoint(run)["lr_schedulers"][-1]
        return run

    return trained


@pytest.mark.parametrize("schedule", ["linear", "function"])
def test_the_cuts_of_an_earlier_release_are_read_from_its_rate(as_earlier_release, schedule):
    parent = as_earlier_release(config(epochs=5, schedule=schedule))
    branch = Engine.from_config(config(schedule=schedule, rate=0.3), "name=branch")
    assert_ends_as_stock(rates_in(lambda: branch.train(parent=parent)), schedule=schedule, rate=0.3)
    for epochs in (7, 9):
        rates = rates_in(lambda epochs=epochs: train(config(epochs=epochs, schedule=schedule), resume=True))
        assert_ends_as_stock(rates, epochs=epochs, schedule=schedule)


def test_an_earlier_releases_rate_of_zero_shows_no_cuts_and_the_resume_says_so(as_earlier_release, caplog):
    as_earlier_release(config(epochs=5, schedule="cosine to zero"))
    assert rates_in(lambda: train(config(epochs=10, schedule="cosine to zero"), resume=True))[0] == pytest.approx(0.05)
    assert "is not kept" in caplog.text


def test_a_copy_of_the_plateau_is_torchs_own():
    copies = []

    class Copying(pl.Callback):
        def on_train_end(self, trainer, module):
            plateau = module.lr_schedulers()
            copies.extend([copy.deepcopy(plateau), pickle.loads(pickle.dumps(plateau))])

    train(config(epochs=3), {"callbacks": [Copying]})
    assert [(type(each), each.last_epoch) for each in copies] == [(lr.ReduceLROnPlateau, 3)] * 2


PLATEAU = {"name": "reduce_on_plateau", "monitor": "val/scripted"}
PLATEAU["args"] = {"mode": "min", "patience": 0, "factor": 0.5, "min_lr": 0.02}
DECAY = {"name": "polynomial", "interval": "epoch"}


def of_config(epochs, *schedulers):
    return PLAIN, {"schedulers": list(schedulers), "max_epochs": epochs, "callbacks": [zoo("Scripted", values=[1])]}


def decayed_and_cut(epochs):
    return [max(0.1 * 0.5 ** max(epoch - 1, 0), 0.02) * (1 - epoch / epochs) for epoch in range(epochs)]


def by_epoch(run):
    return [row["lr"] for row in run.history if row["step"] % 5 == 1]


def test_the_configs_plateau_keeps_its_cuts_over_two_lengthenings():
    train(*of_config(3, DECAY, PLATEAU))
    train(*of_config(4, DECAY, PLATEAU), resume=True)
    assert by_epoch(train(*of_config(6, DECAY, PLATEAU), resume=True))[4:] == pytest.approx(decayed_and_cut(6)[4:])


def test_the_configs_plateau_keeps_its_cuts_when_a_branch_puts_a_scheduler_before_it():
    child = Engine.from_config(*of_config(6, DECAY, PLATEAU)).train(parent=train(*of_config(3, PLATEAU)))
    assert by_epoch(child)[3:] == pytest.approx(decayed_and_cut(6)[3:])
