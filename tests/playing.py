"""A small script, to be played under the stock Trainer or under `enable`, and crashed at any step."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainrig import enable


class Crash(BaseException):
    pass


class Steps:
    """Counts the training steps of every model, outside anything that is saved."""

    taken, trouble = 0, None


class Net(LightningModule):
    def __init__(self, lr=0.05, batch_size=4, epochs=None, out=""):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1))
        self.rows, self.seen = torch.linspace(-1, 1, 36).view(12, 3), 0

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.rows), batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.rows), batch_size=6)

    def loss(self, batch):
        return (self.net(batch[0]).squeeze(1) - batch[0].sum(1)).square().mean()

    def training_step(self, batch, index):
        Steps.taken, self.seen = Steps.taken + 1, self.seen + 1
        if Steps.trouble:
            Steps.trouble(Steps.taken)
        self.log("loss", loss := self.loss(batch) * (1 + 1 / self.seen), on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        if self.hparams.epochs is None:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.hparams.epochs)]


def trainer(**arguments):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    return Trainer(**{"max_epochs": 2, "logger": CSVLogger("logs"), **quiet, **arguments})


def weights(*models):
    return [{name: each.tolist() for name, each in model.state_dict().items()} for model in models]


def crash_at(count):
    def trouble(taken):
        if taken == count:
            raise Crash

    return trouble


def play(script, folder, trouble=None, **settings):
    """With no settings, under the stock Trainer. It gives the script's result, and what it has left in logs/."""
    Path(folder).mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(Steps, "trouble", trouble)
        Steps.taken = 0
        with enable(**{"name": "a", "checkpoint": {"every_steps": 1}, **settings}) if settings else nullcontext():
            seed_everything(1, verbose=False)
            result = script()
        files = sorted(each for each in Path("logs").rglob("*") if each.is_file())
        return result, {str(each): each.suffix == ".csv" and each.read_text() for each in files}, float(torch.rand(1))


def crash(script, folder, count, **settings):
    with pytest.raises(Crash):
        play(script, folder, crash_at(count), **{"resume": True, **settings})


def one_fit(model=None, **arguments):
    trainer(**arguments).fit(model := model or Net())
    return weights(model)
