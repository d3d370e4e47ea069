"""What a resume, a branch or a later stage puts back is what the unbroken run has."""

import csv
from collections import deque

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import TensorDataset

import zoo as models
from resuming import assert_resumes, interrupted
from support import LIT, PLAIN, assert_identical, checkpoint, record, train, weights
from trainrig import Engine, Run


def own(name, **args):
    return {"name": f"{__name__}:{name}", "args": args}


class Shares(models.Lit):
    """It writes through one name, and reads through a reference that was taken when it was built."""

    def __init__(self):
        super().__init__()
        self.queue, self.seen, self.counts = deque(maxlen=3), set(), np.zeros(2)
        self.read = lambda queue=self.queue, seen=self.seen, counts=self.counts: sum(queue) + len(seen) + counts.sum()

    def training_step(self, batch, index):
        self.queue.append(index)
        self.seen.add(self.global_step)
        self.counts += 1
        return nn.functional.cross_entropy(self(batch[0]), batch[1]) * (1 + self.read() / 50)


def test_a_deque_a_set_and_an_array_stay_shared_with_what_refers_to_them(tmp_path):
    named = {"model": own("Shares"), "checkpoint": {"attributes": ["queue", "seen", "counts"]}}
    assert_resumes(tmp_path, [LIT, named], [7])


class Patient(models.Lit):
    def configure_callbacks(self):
        return EarlyStopping("flat_loss", patience=50)

    def validation_step(self, batch, index):
        self.log("flat_loss", 1.0, batch_size=1)


def test_early_stopping_keeps_its_own_patience_beside_the_modules(tmp_path):
    ours = {"name": "early_stopping", "args": {"monitor": "flat_loss", "patience": 3}}
    run = assert_resumes(tmp_path, [LIT, {"model": own("Patient"), "max_epochs": 9}], [13], callbacks=[ours])
    assert record(run)["stages"][0]["epochs"] == 4


def test_early_stopping_reads_its_state_under_the_key_of_trainrig_0_2(tmp_path):
    ours = {"name": "early_stopping", "args": {"monitor": "val/loss", "patience": 3, "min_delta": 9}}
    sources = interrupted(tmp_path, PLAIN, "max_epochs=9", batch=13, callbacks=[ours])
    saved = checkpoint(folder := tmp_path / "runs/t/v0")
    (key,) = (each for each in saved["callbacks"] if each.startswith("EarlyStopping"))
    saved["callbacks"][EarlyStopping("val/loss").state_key] = saved["callbacks"].pop(key)
    torch.save(saved, folder / "checkpoints/last.ckpt")
    assert record(train(*sources, resume=True))["stages"][0]["epochs"] == 4


class KeepsTheHead(models.Lit):
    def __init__(self):
        super().__init__()
        self.strict_loading, self.extra = False, nn.Linear(6, 6)

    def forward(self, x):
        return super().forward(self.extra(x))

    def on_save_checkpoint(self, checkpoint):
        frozen = [name for name, each in self.named_parameters() if not each.requires_grad]
        for name in frozen:
            del checkpoint["state_dict"][name]


def test_stripped_weights_that_an_earlier_stage_has_trained_are_kept(tmp_path):
    staged = [LIT, {"model": own("KeepsTheHead"), "max_epochs": 1, "stages": [{}, {"freeze": ["extra"]}]}]
    trained = train(*staged, {"stages": [{}]}).load_model().extra.state_dict()
    assert not trained["weight"].equal(train(*staged, {"stages": [{"freeze": ["extra"]}]}).load_model().extra.weight)
    resumed = [train(*interrupted(tmp_path, *staged, batch=batch), resume=True) for batch in (5, 7)]
    for run in (train(*staged), *resumed):
        assert_identical(Run.open(run.folder).load_model().extra.state_dict(), trained)


def pictures():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(16, 4, 3, 3, generator=generator), torch.randint(3, (16,), generator=generator))


def convolution():
    return nn.Sequential(nn.Conv2d(4, 3, 3), nn.Flatten())


def test_a_branch_in_another_memory_layout_keeps_each_weights_own_moments():
    data = {"train": own("pictures"), "val": None, "test": None}
    sources = [PLAIN, {"model": own("convolution"), "data": data, "optimizer": "adamw"}]
    branch = Engine.from_config(*sources, "max_epochs=6", "channels_last=true").train(parent=train(*sources))
    torch.testing.assert_close(weights(branch), weights(train(*sources, "max_epochs=6")))


class Scaled(nn.Linear):
    def __init__(self, scale: float):
        super().__init__(6, 3)
        for name, value in [("scale", scale), ("noise", torch.rand(()).item() * scale), ("calls", scale)]:
            self.register_buffer(name, torch.tensor(value))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * self.scale + self.noise


def test_a_branch_takes_a_buffer_from_its_new_arguments_unless_it_is_random_or_has_trained():
    parent = train(PLAIN, {"model": own("Scaled", scale=1.0)})
    found = weights(Engine.from_config(PLAIN, {"model": own("Scaled", scale=0.5)}, "max_epochs=3").train(parent=parent))
    assert (found["model.scale"], found["model.noise"], found["model.calls"]) == (
        0.5,
        weights(parent)["model.noise"],
        16,
    )


class BySamples(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log_dict({"seen": 1.0, "step": 8.0 * trainer.global_step})


def test_metrics_csv_keeps_the_rows_of_an_axis_that_is_ahead_of_the_step(tmp_path):
    def steps_in(run):
        with (run.folder / "metrics.csv").open() as file:
            return [int(row["step"]) for row in csv.DictReader(file) if row["seen"]]

    run = train(*interrupted(tmp_path, LIT, "loggers=[csv]", callbacks=[own("BySamples")]), resume=True)
    assert steps_in(run) == list(range(8, 81, 8))
    run.test()
    assert steps_in(run) == list(range(8, 81, 8))


class Thaws(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.backbone, optimizer, train_bn=False)


def test_a_branch_takes_its_new_rate_beside_a_finetuning_callback():
    sources = [LIT, {"callbacks": [own("Thaws")], "optimizer": {"name": "sgd", "args": {"lr": 0.1}}}]
    branch = Engine.from_config(*sources, "optimizer.args.lr=0.3", "max_epochs=3").train(parent=train(*sources))
    assert branch.history[-1]["lr"] == pytest.approx(0.3)
