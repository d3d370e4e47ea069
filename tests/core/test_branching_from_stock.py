"""`engine train CONFIG --from FILE`, with a checkpoint that the stock Trainer wrote."""

import argparse
import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import zoo as models
from support import LIT, PLAIN, assert_identical, train, weights, zoo
from trainrig import ConfigError, Engine, Interrupted, Run

EPOCHS, BATCHES = 4, 5
PLATEAU = "torch.optim.lr_scheduler:ReduceLROnPlateau"
SCHEDULES = {
    "none": lambda optimizer, steps: None,
    "one_cycle": lambda optimizer, steps: {
        "scheduler": lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=steps),
        "interval": "step",
    },
    "by_epoch": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, 1, 0.7),
    "plateau": lambda optimizer, steps: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5),
        "monitor": "val/rising",
    },
}


class Fitted(pl.LightningModule):
    """It draws no random numbers and its data have one order, so that a branch can end as the stock Trainer does."""

    def __init__(self, schedule="none", lr=0.05, hidden=8, optimizer="Adam"):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = models.Net(hidden)
        self.backbone = self.net.backbone

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/rising", float(self.current_epoch), batch_size=1)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = getattr(torch.optim, self.hparams.optimizer)(trained, lr=self.hparams.lr)
        scheduler = SCHEDULES[self.hparams.schedule](optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer} | ({"lr_scheduler": scheduler} if scheduler else {})

    def train_dataloader(self):
        return DataLoader(models.points(8 * BATCHES), 8)

    def val_dataloader(self):
        return DataLoader(models.points(8, seed=1), 8)


class TwoOptimizers(Fitted):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.net.backbone, self.net.head)]


class Halving(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2


class SaveAt(pl.Callback):
    """Saves old.ckpt at the given call of a hook."""

    def __init__(self, hook, count):
        self.left = count
        setattr(self, hook, self.count_down)

    def count_down(self, trainer, *_):
        self.left -= 1
        if self.left == 0:
            trainer.save_checkpoint("old.ckpt")


def stock(module, *hooks, ckpt_path=None, data=None, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(each, callbacks.ModelCheckpoint) for each in hooks)
    arguments = {"max_epochs": EPOCHS, "enable_checkpointing": saves} | arguments
    trainer = pl.Trainer(accelerator="cpu", callbacks=list(hooks), **quiet, **arguments)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def branch(module, *sources, file="old.ckpt", resume=False):
    config = {"name": "t", "seed": 0, "accelerator": "cpu", "max_epochs": EPOCHS, "loggers": [], "model": module}
    return Engine.from_config(config | {"trainer": {"log_every_n_steps": 1}}, *sources).train(resume, parent=file)


def steps_of(run):
    return [row["step"] for row in run.history]


@pytest.mark.parametrize(
    ("schedule", "hook", "count", "step"),
    [
        ("one_cycle", "on_train_batch_end", 7, 7),
        ("one_cycle", "on_train_batch_start", 8, 7),
        ("by_epoch", "on_train_batch_end", 10, 10),
        ("by_epoch", "on_validation_end", 2, 10),
        ("by_epoch", "on_train_epoch_end", 2, 10),
        ("by_epoch", "on_train_batch_start", 11, 10),
        ("plateau", "on_train_epoch_start", 3, 10),
        ("plateau", "on_train_batch_end", 12, 12),
    ],
)
def test_it_ends_as_the_stock_trainer_does_wherever_that_saved(schedule, hook, count, step):
    whole = stock(Fitted(schedule), SaveAt(hook, count))
    run = branch(Fitted(schedule))
    assert steps_of(run) == list(range(step + 1, EPOCHS * BATCHES + 1))
    assert_identical(weights(run), whole.lightning_module.state_dict())


@pytest.mark.parametrize(
    ("saving", "arguments", "file", "step"),
    [
        ({}, {}, "epoch=1-step=10", 10),
        ({"every_n_train_steps": 7}, {}, "epoch=1-step=7", 7),
        ({}, {"val_check_interval": 2}, "epoch=1-step=7", 7),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}, "epoch=1-step=4", 4),
    ],
)
def test_it_goes_on_from_the_files_of_a_model_checkpoint(saving, arguments, file, step):
    whole = stock(Fitted("one_cycle"), callbacks.ModelCheckpoint("kept", save_top_k=-1, **saving), **arguments)
    before = sorted(Path("kept").iterdir())
    same = {"accumulate": arguments.get("accumulate_grad_batches", 1)}
    run = branch(Fitted("one_cycle"), same, file=f"kept/{file}.ckpt")
    assert steps_of(run) == list(range(step + 1, whole.global_step + 1))
    assert_identical(weights(run), whole.lightning_module.state_dict())
    assert sorted(Path("kept").iterdir()) == before


def test_a_window_that_had_not_stepped_begins_again():
    whole = stock(Fitted(), SaveAt("on_train_batch_end", 8), accumulate_grad_batches=2)
    assert_identical(weights(branch(Fitted(), "accumulate=2")), whole.lightning_module.state_dict())


def test_a_finished_fit_is_made_longer_and_the_branch_says_what_it_kept(capsys):
    stock(Fitted("by_epoch"), max_epochs=2).save_checkpoint("old.pt")
    run = branch(Fitted("by_epoch"), file="old.pt")
    assert_identical(weights(run), stock(Fitted("by_epoch")).lightning_module.state_dict())
    said = capsys.readouterr().out
    assert f"from step 10 of {Path('old.pt').resolve()}" in said
    assert "kept:    the weights; the step; the epoch; the optimizer; the schedules\n" in said
    assert "reset:   the generators and the order of the data" in said
    assert run.record["parent"]["step"] == 10
    assert run.parent is None


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch ended")
@pytest.mark.parametrize(("hook", "count"), [("on_train_epoch_end", 1), ("on_train_batch_end", 3)])
def test_the_parent_may_itself_have_been_resumed_by_the_stock_trainer(hook, count):
    stock(Fitted(), SaveAt(hook, count), max_epochs=1)
    Path("old.ckpt").rename("first.ckpt")
    whole = stock(Fitted(), SaveAt("on_train_batch_end", 9), ckpt_path="first.ckpt")
    assert_identical(weights(branch(Fitted())), whole.lightning_module.state_dict())


def test_a_step_of_several_optimizers_counts_once():
    whole = stock(TwoOptimizers(), SaveAt("on_train_batch_end", 7))
    run = branch(TwoOptimizers())
    assert run.record["parent"]["step"] == 7
    assert_identical(weights(run), whole.lightning_module.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        Halving,
        lambda: callbacks.EarlyStopping("val/rising", patience=2),
        lambda: callbacks.BackboneFinetuning(1, verbose=False),
        lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=4),
        callbacks.EMAWeightAveraging,
    ],
)
def test_callbacks_go_on_with_their_state_and_with_what_they_have_done(make):
    whole = stock(Fitted(), make(), callbacks.ModelCheckpoint("kept", save_top_k=-1))
    run = branch(Fitted(), {"callbacks": [make()]}, file="kept/epoch=1-step=10.ckpt")
    assert run.record["step"] == whole.global_step
    assert_identical(weights(run), whole.lightning_module.state_dict())


@pytest.mark.parametrize(("schedule", "rate"), [("none", 0.01), ("by_epoch", 0.01 * 0.7**2)])
def test_another_rate_applies_to_the_saved_optimizer(schedule, rate, capsys):
    stock(Fitted(schedule), max_epochs=2).save_checkpoint("old.ckpt")
    run = branch(Fitted(schedule, lr=0.01), {"callbacks": [recorder := models.Recorder()]})
    assert recorder.rates[0] == [pytest.approx(rate)]
    state = torch.load(run.folder / "checkpoints" / "last.ckpt")["optimizer_states"][0]["state"]
    assert state[0]["step"] == EPOCHS * BATCHES
    assert "where the parent had" in capsys.readouterr().out


def test_another_kind_of_optimizer_starts_afresh(capsys):
    stock(Fitted(), max_epochs=2).save_checkpoint("old.ckpt")
    assert branch(Fitted(optimizer="RMSprop")).record["step"] == EPOCHS * BATCHES
    assert "the optimizer, as the parent's state does not fit it" in capsys.readouterr().out


class Wrapper(Fitted):
    def __init__(self, schedule):
        super().__init__(schedule)
        del self.backbone


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("by_epoch", {"name": "torch.optim.lr_scheduler:StepLR", "args": {"step_size": 1, "gamma": 0.7}}),
        ("plateau", {"name": PLATEAU, "args": {"patience": 0, "factor": 0.5, "mode": "min"}}),
    ],
)
def test_a_script_may_become_a_plain_model_with_the_configs_optimizer_and_scheduler(schedule, scheduler):
    whole = stock(Wrapper(schedule), SaveAt("on_train_batch_end", 12), theirs := models.Recorder())
    keys = {"interval": "epoch"} if schedule == "by_epoch" else {"monitor": "val/scripted"}
    config = {
        "max_epochs": EPOCHS,
        "data": {"train": zoo("points", n=8 * BATCHES), "shuffle": False},
        "optimizer": {"name": "torch.optim:Adam", "args": {"lr": 0.05}},
        "schedulers": [scheduler | keys],
        "callbacks": [ours := models.Recorder(), models.Scripted([2, 3])],
    }
    run = Engine.from_config({key: x for key, x in PLAIN.items() if key != "optimizer"}, config).train(
        parent="old.ckpt"
    )
    assert ours.rates == theirs.rates[12:]
    expected = {f"model.{name}": each for name, each in whole.lightning_module.net.state_dict().items()}
    torch.testing.assert_close(weights(run), expected)


def test_a_place_past_the_end_of_a_shorter_epoch_becomes_its_last_batch():
    stock(Fitted(), SaveAt("on_train_batch_end", 9))
    assert branch(Fitted(), "data.batch_size=20").record["step"] == 9 + 1 + 2 * 2


class Counting:
    """A loader with a state, as torchdata's has."""

    def __init__(self):
        self.batches, self.done = list(DataLoader(models.points(8 * BATCHES), 8)), 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        while self.done < BATCHES:
            self.done += 1
            batch, self.done = self.batches[self.done - 1], self.done % BATCHES
            yield batch
            if not self.done:
                return

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_loader_with_a_state_goes_on_from_it():
    class Streaming(Fitted):
        def train_dataloader(self):
            return Counting()

    whole = stock(Streaming(), SaveAt("on_train_batch_end", 7))
    assert_identical(weights(branch(Streaming())), whole.lightning_module.state_dict())


def test_the_same_command_resumes_the_branch_also_once_the_file_is_gone(tmp_path):
    whole = stock(Fitted("one_cycle"), SaveAt("on_train_batch_end", 7))
    fault = {"callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}
    models.arm(tmp_path / "fuse", 2, "SIGTERM")
    with pytest.raises(Interrupted):
        branch(Fitted("one_cycle"), fault, resume=True)
    Path("old.ckpt").unlink()
    run = branch(Fitted("one_cycle"), fault, resume=True)
    assert run.folder.name == "v0"
    assert_identical(weights(run), whole.lightning_module.state_dict())


def test_the_counters_of_lightning_1_9_are_read():
    whole = stock(Fitted(), SaveAt("on_train_batch_end", 7))
    old = torch.load("old.ckpt") | {"pytorch-lightning_version": "1.9.5"}
    loop = old["loops"]["fit_loop"]
    for now, then in {"automatic_optimization": "optimizer_loop", "manual_optimization": "manual_loop"}.items():
        for key in [key for key in loop if now in key]:
            loop[key.replace(now, f"batch_loop.{then}")] = loop.pop(key)
    loop["epoch_loop.batch_loop.optimizer_loop.optim_progress"]["optimizer_position"] = 1
    for key in ("fused", "differentiable", "decoupled_weight_decay"):
        del old["optimizer_states"][0]["param_groups"][0][key]
    torch.save(old, "old.ckpt")
    assert_identical(weights(branch(Fitted())), whole.lightning_module.state_dict())


def with_an_object(trainer):
    trainer.save_checkpoint("old.ckpt")
    torch.save(torch.load("old.ckpt") | {"arguments": argparse.Namespace()}, "old.ckpt")


def whole_file(trainer):
    trainer.save_checkpoint("old.ckpt")


@pytest.mark.parametrize(
    ("save", "module", "overrides", "words"),
    [
        (lambda each: each.save_checkpoint("old.ckpt", weights_only=True), Fitted, [], "weights_only.*start_from="),
        (lambda each: torch.save(each.model.state_dict(), "old.ckpt"), Fitted, [], "no Lightning.*start_from="),
        (with_an_object, Fitted, [], "argparse.Namespace.*checkpoint.unsafe: true"),
        (whole_file, lambda: Fitted(hidden=5), [], "does not fit the model"),
        (whole_file, TwoOptimizers, [], "does not fit the optimizer: it has 1 optimizer"),
        (whole_file, Fitted, ["max_epochs=1"], "max_epochs.*has trained 1 epochs and 5 steps"),
    ],
)
def test_a_file_that_cannot_be_continued_is_refused_and_leaves_no_run(save, module, overrides, words):
    save(stock(Fitted(), max_epochs=1))
    with pytest.raises(ConfigError, match=words):
        branch(module(), *overrides)
    assert not Path("runs").exists() or not Run.find()


def test_a_file_with_objects_is_read_once_it_is_trusted():
    with_an_object(stock(Fitted(), max_epochs=1))
    assert steps_of(branch(Fitted(), "checkpoint.unsafe=true"))[0] == BATCHES + 1


def test_a_file_of_a_model_checkpoint_within_a_run_is_not_taken_for_the_stock_trainers():
    train(PLAIN, {"callbacks": [callbacks.ModelCheckpoint("kept", save_last=True)]})
    with pytest.raises(ConfigError, match="Give the run"):
        Engine.from_config(PLAIN, "max_epochs=3").train(parent="kept/last.ckpt")


def test_the_command_needs_a_config_and_lists_the_file_as_the_parent(engine):
    stock(models.Lit(), max_epochs=1, data=models.Data()).save_checkpoint("old.ckpt")
    refused = engine("train", "--from", "old.ckpt")
    assert refused.status == 2
    assert "engine train CONFIG --from old.ckpt" in " ".join(refused.err.split())
    Path("config.json").write_text(json.dumps(LIT))
    assert engine("train", "config.json", "--from", "old.ckpt").status == 0
    assert engine("train", "config.json").status == 0
    assert "old.ckpt@5" in engine("runs").out


def test_it_goes_on_with_several_processes():
    stock(models.Lit(), SaveAt("on_train_batch_end", 7), data=models.Data())
    run = Engine.from_config(LIT, "devices=2", "strategy=ddp", "data.batch_size=4").train(parent="old.ckpt")
    assert steps_of(run) == [8, 9, 10]
