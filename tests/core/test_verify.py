"""`engine verify` passes what resumes exactly, and names the cause and the fix of what does not."""

import re
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import pandas
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

import zoo as models
from support import LIT, PLAIN, assert_identical, zoo
from trainrig import ConfigError, Engine, RunFailed

LONG = {"max_epochs": 1000, "schedulers": [{"name": "linear_warmup", "args": {"steps": 500}}]}


def verify(*sources):
    Engine.from_config(*sources).verify()


def finding(*sources):
    with pytest.raises(RunFailed) as failure:
        verify(*sources)
    return str(failure.value)


def test_it_interrupts_everywhere_and_leaves_nothing(engine, config_file, tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    before = set(tmp_path.rglob("*"))
    done = engine("verify", config_file, "max_epochs=1000", "stages=[{}, {}]", "loggers=[csv]", "seed=null")
    assert (done.status, done.err) == (0, "")
    assert "24 steps" in done.out
    assert "step 2, within an epoch; after step 8, at an epoch's end; after step 10, within an epoch" in done.out
    assert "step 12, between stages" in done.out
    assert set(tmp_path.rglob("*")) == before


SOUND = {
    "noise": [PLAIN, LONG, {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented", n=400)}}],
    "accumulation": [LIT, LONG, "model.args.noisy=true", "accumulate=2", "callbacks=[timer, device_memory, ema]"],
    "manual optimization": [LIT, {"model": zoo("Gan"), "data": None}],
    "a stream": [PLAIN, LONG, {"data": {"train": zoo("StatefulStream", n=400)}}],
    "a stream by steps": [PLAIN, {"data": {"train": zoo("Stream", n=400)}, "max_epochs": None, "max_steps": 30}],
    "one batch an epoch": [PLAIN, "data.batch_size=64", "max_epochs=5", "checkpoint.monitor=val/loss"],
    "a long validation interval": [
        PLAIN,
        LONG,
        {"data": {"train": zoo("points", n=800)}},
        "trainer.val_check_interval=70",
    ],
}


@pytest.mark.parametrize("case", SOUND)
def test_it_passes_what_is_exact(case, capsys):
    verify(*SOUND[case])
    out = capsys.readouterr().out
    assert "The resume is exact" in out
    assert "loses" not in out


FORGETFUL = "checkpoint.attributes=['!*']"


class Counts(models.Net):
    def forward(self, x):
        self.head.calls = getattr(self.head, "calls", 0) + self.training
        self.last_input = x
        return super().forward(x) * (1 + self.head.calls / 100)


def test_it_lists_the_attributes_that_were_carried(capsys):
    verify(PLAIN, {"model": Counts, "callbacks": [Decays]})
    assert "were carried: Decays.epochs, head.calls, last_input." in capsys.readouterr().out


def test_it_names_a_lost_attribute_and_its_fix_works(engine, config_file):
    arguments = ("verify", config_file, f"model={__file__}:Counts", FORGETFUL)
    done = engine(*arguments)
    assert done.status == 1
    assert "at step 2, the first to differ is the loss, at batch 2 of epoch 0" in done.err
    fix = re.search(r"checkpoint.attributes: (.*)", done.err)[1]
    assert "head.calls" in fix
    assert engine(*arguments, f"checkpoint.attributes={fix}").status == 0


class Anneals(models.Lit):
    def training_step(self, batch, batch_idx):
        self.hparams.lr *= 1.1
        return super().training_step(batch, batch_idx) * self.hparams.lr


def test_it_names_a_hyperparameter_that_training_changes():
    assert "checkpoint.attributes: ['hparams.lr']" in finding(LIT, {"model": Anneals}, FORGETFUL)
    verify(LIT, {"model": Anneals}, "checkpoint.attributes=[hparams.lr]")


class Grows(models.Lit):
    def on_train_epoch_end(self):
        class Teacher(torch.nn.Linear):
            """No other code can find this class."""

        self.teacher = Teacher(1, 1).requires_grad_(False)


class GrowsAsItLoads(Grows):
    def on_load_checkpoint(self, checkpoint):
        if "teacher.bias" in checkpoint["state_dict"]:
            self.on_train_epoch_end()


def test_it_says_where_to_make_a_layer_that_it_cannot_put_back():
    text = finding(LIT, {"model": Grows})
    assert ("teacher.weight" in text, "on_load_checkpoint" in text) == (True, True)
    assert "checkpoint.attributes" not in text
    verify(LIT, {"model": GrowsAsItLoads})


class LooksUpAColumn(models.Lit):
    def train_dataloader(self):
        columns = pandas.Index(["x", "y"])
        return DataLoader(models.points(), 8, collate_fn=lambda rows: [*default_collate(rows), columns])

    def training_step(self, batch, batch_idx):
        return super().training_step([batch[batch[2].get_loc(name)] for name in "xy"], batch_idx)


def test_a_cache_within_a_batch_is_no_difference(capsys):
    verify(LIT, {"model": LooksUpAColumn, "data": None})
    assert "The resume is exact" in capsys.readouterr().out


def test_live_objects_are_copied_for_each_run_and_left_as_they_were():
    model, recorder = Counts(), models.Recorder()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    assert "head.calls" in finding(PLAIN, {"model": model, "callbacks": [recorder]}, FORGETFUL)
    assert_identical(model.state_dict(), before)
    assert recorder.batches == []


class Decays(pl.Callback):
    epochs = 0

    def on_train_epoch_end(self, trainer, module):
        self.epochs += 1
        module.model.head.bias.data *= 0.5**self.epochs


def test_it_names_a_callbacks_lost_state_and_the_first_tensor():
    text = finding(PLAIN, "max_epochs=5", {"callbacks": [Decays]}, FORGETFUL)
    assert "the tensor head.bias, at the end of stage main" in text
    assert "Decays.epochs. Keep that in state_dict()" in text


class Tires(Dataset):
    def __init__(self):
        self.rows, self.reads = models.points(), 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return self.rows[index][0] / self.reads, self.rows[index][1]


def test_it_names_the_first_batch_that_differs():
    text = finding(PLAIN, {"data": {"train": Tires}}, FORGETFUL)
    assert "the first to differ is the batch, at batch 2 of epoch 0" in text
    assert "Tires.reads" in text


def test_state_in_a_module_of_the_project_is_found_as_a_new_process_would(tmp_path):
    Path("mine.py").write_text(
        "import torch\nSEEN = []\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n"
        "        SEEN.append(1)\n        return super().forward(x) / len(SEEN)\n"
    )
    assert "a global variable" in finding(PLAIN, "model=mine.py:Net", "model.args={in_features: 6, out_features: 3}")


class Averages(models.Lit):
    def __init__(self):
        super().__init__()
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append(loss := super().training_step(batch, batch_idx))
        self.log("clock", time.perf_counter() % 1)
        return loss

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())
        self.losses.clear()


def test_a_metric_that_differs_counts_unless_it_never_repeats():
    text = finding(LIT, {"model": Averages}, FORGETFUL)
    assert "the metric mean, at step 4" in text
    assert "clock" not in text
    verify(LIT, {"model": Averages}, "checkpoint.attributes=[losses]")


class Unseeded(models.Net):
    def forward(self, x):
        return super().forward(x) * (1 + time.perf_counter() % 1)


def test_a_run_that_never_repeats_is_told_apart():
    assert "two unbroken runs differ already: first in the loss, at batch 0" in finding(PLAIN, {"model": Unseeded})


class NeedsItsFirstBatch(models.Lit):
    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.first = batch[0]
        return super().training_step(batch, batch_idx) + self.first.mean()


def test_a_resume_that_fails_is_a_finding():
    text = finding(LIT, {"model": NeedsItsFirstBatch}, FORGETFUL)
    assert re.search(r"resume after step 2 fails.*AttributeError.*'first'", text)


class Tallies(models.Net):
    calls = 0

    def forward(self, x):
        self.calls, self.last_input = self.calls + 1, x
        return super().forward(x)


def test_a_loss_that_changes_nothing_is_only_mentioned(capsys):
    verify(PLAIN, {"model": Tallies}, FORGETFUL)
    assert "The model loses calls, which made no difference" in capsys.readouterr().out


def test_what_cannot_be_verified_is_refused():
    with pytest.raises(ConfigError, match="a single step"):
        verify(PLAIN, "max_steps=1")
    loader = DataLoader(models.Stream(), 8)
    loader.dataset.open_file = (each for each in ())
    with pytest.raises(ConfigError, match="Give a function that makes it"):
        verify(PLAIN, {"data": {"train": loader, "batch_size": None}})
