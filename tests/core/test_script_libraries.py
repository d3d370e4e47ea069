"""Habits of libraries whose users cannot edit them, each in a small module. Expected values are the stock run's."""

import copy
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import nn
from torch.utils.data import DataLoader

from trainrig import ConfigError, Engine, enable

pytestmark = pytest.mark.filterwarnings("ignore")

EPOCHS, BATCHES = 3, 3


class Crash(Exception):
    pass


class Base(LightningModule):
    trained, crashes_at = 0, None

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1, bias=False))

    def train_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, 12 * BATCHES).view(-1, 3), batch_size=4, shuffle=True)

    def training_step(self, batch):
        Base.trained += 1
        if Base.trained == Base.crashes_at:
            raise Crash
        return (self.net(batch) - self.target(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.05)


class GrowingBank(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(0, 3))
        self.register_buffer("first", None)

    def target(self, batch):
        self.bank = torch.cat([self.bank, batch])
        self.first = batch[0].clone() if self.first is None else self.first
        if not hasattr(self, "spread"):
            self.register_buffer("spread", batch.std())
        return self.bank.mean() + self.first.sum() + self.spread


class LateTeacher(Base):
    """The epoch's start hook, which a resume runs again, both makes it and reads it."""

    def __init__(self):
        super().__init__()
        self.teacher = None

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()
        elif self.current_epoch > 1:
            for own, students in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                own.lerp_(students.detach(), 0.5)

    def target(self, batch):
        return 1 if self.teacher is None else self.teacher(batch) + 1


class LateRecurrence(Base):
    def target(self, batch):
        if self.global_step == 1:
            self.memory = nn.LSTM(3, 1)
        return self.memory(batch)[0].detach() if self.global_step else 1


class MadeAtStart(Base):
    def on_fit_start(self):
        self.judge = nn.Linear(3, 1).requires_grad_(False)

    def target(self, batch):
        self.judge.bias += 0.1
        return self.judge(batch)


class SavesWhatItCannotLoad(Base):
    def __init__(self):
        super().__init__()
        self.statistics = {"rows": torch.zeros(0, 3), "total": torch.zeros(())}

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination |= self.statistics

    def target(self, batch):
        self.statistics["rows"] = torch.cat([self.statistics["rows"], batch])
        self.statistics["total"] = self.statistics["total"] + batch.mean()
        return self.statistics["rows"].mean() + self.statistics["total"]


class Forgiving(LateTeacher):
    def __init__(self):
        super().__init__()
        self.strict_loading = False


class LoadedOnFirstUse(Base):
    """It keeps the layer out of its checkpoints, so only its own code can make that again."""

    def __init__(self):
        super().__init__()
        self.strict_loading, self.judge = False, None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: x for key, x in checkpoint["state_dict"].items() if "judge" not in key}

    def target(self, batch):
        if self.judge is None:
            with torch.random.fork_rng():
                torch.manual_seed(0)
                self.judge = nn.Linear(3, 1).requires_grad_(False)
        return self.judge(batch)


def fit(kind, crashes_at=None, logger=False, **settings):
    """With no settings, under the stock Trainer."""
    seed_everything(1, verbose=False)
    Base.trained, Base.crashes_at, module = 0, crashes_at, kind()
    quiet = {"logger": logger, "log_every_n_steps": 1, "enable_checkpointing": False, "enable_progress_bar": False}
    with enable(checkpoint={"every_steps": 1}, name="a", resume=True, **settings) if settings else nullcontext():
        Trainer(accelerator="cpu", max_epochs=EPOCHS, enable_model_summary=False, **quiet).fit(module)
    return {name: each.tolist() for name, each in module.state_dict().items()}


GROWING = [GrowingBank, LateTeacher, LateRecurrence, MadeAtStart, SavesWhatItCannotLoad, Forgiving, LoadedOnFirstUse]


@pytest.mark.parametrize("kind", GROWING)
def test_a_model_whose_state_dict_grows_resumes_exactly(kind):
    stock = fit(kind)
    for crashes_at in (3, 3, 3, 2):  # Within the epoch that makes a layer, at its end, and within the next.
        with pytest.raises(Crash):
            fit(kind, crashes_at, version="v0")
    assert fit(kind, version="v0") == stock
    assert Base.trained == 2
    if kind is LoadedOnFirstUse:  # A fit that has finished never uses the layer.
        stock = {name: each for name, each in stock.items() if "judge" not in name}
    assert (fit(kind, version="v0"), Base.trained) == (stock, 0)


@pytest.mark.parametrize("kind", [GrowingBank, LateTeacher])
def test_it_does_so_under_a_config_too(kind):
    def train(version, crashes_at=None):
        seed_everything(1, verbose=False)
        Base.trained, Base.crashes_at = 0, crashes_at
        config = {"model": kind(), "seed": 0, "accelerator": "cpu", "max_epochs": EPOCHS, "loggers": []}
        run = Engine.from_config(config, "checkpoint.every_steps=1", f"version={version}").train(resume=True)
        return {name: x.tolist() for name, x in torch.load(run.folder / "checkpoints/last.ckpt")["state_dict"].items()}

    whole = train("whole")
    with pytest.raises(Crash):
        train("killed", 8)
    assert train("killed") == whole


class TrainsALateLayer(Base):
    def target(self, batch):
        if self.global_step == 1:
            self.extra = nn.Linear(3, 1)
            self.optimizers().add_param_group({"params": list(self.extra.parameters())})
        return self.extra(batch) if self.global_step else 1


class HasALocalClass(Base):
    def target(self, batch):
        class Local(nn.Linear):
            pass

        if self.global_step == 1:
            self.extra = Local(3, 1).requires_grad_(False)
        return self.extra(batch) if self.global_step else 1


@pytest.mark.parametrize("kind", [TrainsALateLayer, HasALocalClass])
def test_a_layer_that_cannot_be_put_back_stops_the_resume(kind):
    with pytest.raises(Crash):
        fit(kind, 5, version="v0")
    with pytest.raises(ConfigError, match=r"does not fit the model.*extra\..*on_load_checkpoint"):
        fit(kind, version="v0")


def test_growth_does_not_hide_that_the_model_was_changed():
    class Edited(GrowingBank):
        width = 1

        def __init__(self):
            super().__init__()
            self.register_buffer("unused", torch.zeros(self.width))

    with pytest.raises(Crash):
        fit(Edited, 5, version="v0")
    Edited.width = 2
    with pytest.raises(ConfigError, match="does not fit the model"):
        fit(Edited, version="v0")


class Logging(GrowingBank):
    def training_step(self, batch):
        self.log("loss", loss := super().training_step(batch), on_epoch=True)
        return loss


class InMemory(Logger):
    """It makes its table, and opens its file, when it first needs them."""

    name, version = "memory", 0

    def __init__(self):
        self.table, self.file, self.steps, self.latest = None, None, [], {}

    def log_hyperparams(self, values):
        pass

    def log_metrics(self, metrics, step):
        self.file = self.file or open("steps.txt", "a")  # noqa: SIM115
        self.file.write(f"{step}\n")
        self.table = pd.concat([self.table, pd.DataFrame([metrics])])
        self.steps.append(step)
        self.latest = dict(metrics)

    def finalize(self, status):
        self.file and self.file.close()

    def result(self):
        return self.table.to_csv(), self.steps, self.latest


class WithHistory(CSVLogger):
    def __init__(self):
        super().__init__("logs")
        self.history = []

    def log_metrics(self, metrics, step):
        super().log_metrics(metrics, step)
        self.history.append(dict(metrics))

    def result(self):
        return self.history, pd.read_csv(f"{self.log_dir}/metrics.csv").to_csv()


@pytest.mark.parametrize("kind", [InMemory, WithHistory])
def test_the_history_that_a_logger_keeps_in_memory_is_whole_after_a_resume(kind):
    fit(Logging, logger=(stock := kind()))
    for crashes_at in (3, 2, 3):
        with pytest.raises(Crash):
            fit(Logging, crashes_at, kind(), version="v0")
    for trained in (4, 0):  # The second time, the fit has finished before.
        fit(Logging, logger=(resumed := kind()), version="v0")
        assert (resumed.result(), Base.trained) == (stock.result(), trained)


def test_objects_among_the_hyperparameters_need_no_remark_as_the_scripts_own_checkpoints_have_them(caplog, capsys):
    class Composed(GrowingBank):
        def __init__(self, activation):
            super().__init__()
            self.save_hyperparameters()

    fit(lambda: Composed(nn.Tanh()), version="v0")
    assert "leave out the hyperparameters" not in caplog.text + capsys.readouterr().err
