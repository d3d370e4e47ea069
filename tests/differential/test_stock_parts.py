"""Lightning's own parts, beside the config's optimizer, schedulers and checkpoints."""

import base64
import io
import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import CheckpointIO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, record, series, train, weights, zoo
from traced import Data, Module, Spy
from trainrig import ConfigError, Engine, Interrupted, Run
from trainrig._folder.locks import locked

pytestmark = pytest.mark.filterwarnings("ignore")

OWN = LIT | {"model": Module, "data": {"module": Data}, "max_epochs": 5}
SGD = {"optimizer": {"name": "sgd", "args": {"lr": 0.05, "momentum": 0.9}}}


def under_stock(callbacks, scheduler=None):
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return ([optimizer], [scheduler(optimizer)]) if scheduler else optimizer

    torch.manual_seed(3)
    module, seen = Scheduled(), models.Recorder()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=5, accelerator="cpu", callbacks=[*callbacks, seen], **quiet).fit(module, datamodule=Data())
    return module, seen.rates


def resumed_after(batch, tmp_path, *sources, callbacks=list):
    def with_callbacks():
        return [*sources, {"callbacks": [*callbacks(), zoo("Fault", fuse="fuse")], "version": f"at{batch}"}]

    models.arm(tmp_path / "fuse", batch, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*with_callbacks())
    return train(*with_callbacks(), resume=True)


class AddsGroup(pl.Callback):
    """Thaws by hand, without BaseFinetuning."""

    def setup(self, trainer, module, stage):
        module.backbone.requires_grad_(False)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            module.backbone.requires_grad_(True)
            trainer.optimizers[0].add_param_group({"params": module.backbone.parameters(), "lr": 0.01})


def halve(trainer, module):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


EXPONENTIAL = {"name": "exponential", "args": {"gamma": 0.5}}
CALLBACKS = {
    "weight averaging": lambda: [stock.StochasticWeightAveraging(0.02, 3, 1)],
    "fine-tuning": lambda: [stock.BackboneFinetuning(1, verbose=False)],
    "a group by hand": lambda: [AddsGroup()],
    "a rate by hand": lambda: [stock.LambdaCallback(on_train_epoch_start=halve)],
}


@pytest.mark.parametrize("schedulers", [[EXPONENTIAL], [EXPONENTIAL, "constant"]], ids=["one", "chained"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks_that_change_rates_and_groups_do_to_the_configs_optimizer_what_they_do_to_stocks(name, schedulers):
    module, rates = under_stock(CALLBACKS[name](), lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5))
    seen = models.Recorder()
    run = train(OWN, SGD, {"schedulers": schedulers, "callbacks": [*CALLBACKS[name](), seen]})
    assert seen.rates == [pytest.approx(each) for each in rates]
    torch.testing.assert_close(weights(run), module.state_dict())


@pytest.mark.parametrize("name", ["weight averaging", "fine-tuning", "a rate by hand"])
def test_those_runs_resume_exactly(tmp_path, name):
    sources = [OWN, SGD, {"schedulers": [EXPONENTIAL, {"name": "linear_warmup", "end": 6}]}]
    whole = train(*sources, {"callbacks": CALLBACKS[name]()})
    for batch in (6, 8, 14, 16):
        resumed = resumed_after(batch, tmp_path, *sources, callbacks=CALLBACKS[name])
        assert series(resumed, "lr") == series(whole, "lr"), batch
        assert_identical(weights(resumed), weights(whole))


def test_a_group_that_a_closed_form_scheduler_does_not_know_moves_with_the_first():
    seen = models.Recorder()
    train(OWN, SGD, {"schedulers": ["one_cycle"], "callbacks": [AddsGroup, seen]})
    ratios = [added / first for first, added in seen.rates[8:]]
    assert ratios == pytest.approx([0.01 / seen.rates[8][0]] * 12)


def test_the_module_sees_the_configs_scheduler_and_its_hook_steps_it():
    class Twice(Module):
        def lr_scheduler_step(self, scheduler, metric):
            assert scheduler is self.lr_schedulers()
            scheduler.step()
            scheduler.step()

    run = train(OWN, SGD, {"model": Twice, "schedulers": [EXPONENTIAL]})
    assert series(run, "lr")[::4] == pytest.approx([0.05 / 4**epoch for epoch in range(5)])


def test_a_scheduler_that_a_manual_module_steps_is_not_stepped_twice():
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

    run = train(OWN, SGD, {"model": Manual, "schedulers": [EXPONENTIAL]})
    assert series(run, "lr")[::4] == pytest.approx([0.05 / 2**epoch for epoch in range(5)])


def test_a_learning_rate_finders_probe_is_not_training():
    finder = stock.LearningRateFinder(num_training_steps=30, update_attr=False)
    sources = [PLAIN, {"max_epochs": None, "max_steps": 8, "checkpoint": {"monitor": "val/loss"}}]
    run, plain = train(*sources, {"callbacks": [finder]}), train(*sources)
    assert len(finder.optimal_lr.results["lr"]) > 20
    assert (run.history, record(run)["best"]) == (plain.history, record(plain)["best"])
    assert [file.name for file in run.folder.glob(".lr_find*")] == []


class FindsLater(stock.LearningRateFinder):
    def on_fit_start(self, trainer, module):
        """Not yet."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


@pytest.mark.parametrize(
    "tuner",
    [
        lambda: stock.LearningRateFinder(1e-3, num_training_steps=25),
        lambda: FindsLater(1e-3, num_training_steps=15, early_stop_threshold=None),
        lambda: stock.BatchSizeFinder(max_trials=2),
    ],
)
def test_what_a_tuner_found_is_scheduled_and_survives_a_resume(tmp_path, tuner):
    sources = [OWN, SGD, {"schedulers": [EXPONENTIAL, "constant"]}]
    whole = train(*sources, {"callbacks": [tuner()]})
    assert series(whole, "lr") != series(train(*sources), "lr")
    resumed = resumed_after(6, tmp_path, *sources, callbacks=lambda: [tuner()])
    assert resumed.history == whole.history
    assert_identical(weights(resumed), weights(whole))
    assert checkpoint(resumed)["hyper_parameters"] == checkpoint(whole)["hyper_parameters"]


def test_a_batch_size_finder_and_a_batch_size_are_refused_together():
    with pytest.raises(ConfigError, match="BatchSizeFinder sets the batch size"):
        train(OWN, "data.batch_size=4", {"callbacks": [stock.BatchSizeFinder]})


class Encoded(CheckpointIO):
    """Writes files that torch cannot read."""

    def __init__(self):
        self.calls = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.calls.append(("save", Path(path).name))
        torch.save(checkpoint, buffer := io.BytesIO())
        Path(path).write_bytes(base64.b64encode(buffer.getvalue()))

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return torch.load(io.BytesIO(base64.b64decode(Path(path).read_bytes())), weights_only=weights_only)

    def remove_checkpoint(self, path):
        self.calls.append(("remove", Path(path).name))
        Path(path).unlink()


def test_a_checkpoint_io_saves_loads_and_removes_the_runs_checkpoints(tmp_path, caplog):
    plugin = Encoded()
    stages = {"stages": [{}, {"start_from": "best", "keep_optimizer": True}], "checkpoint": {"monitor": "val/loss"}}
    sources = [PLAIN, stages, {"trainer": {"plugins": [plugin]}}]
    run, plain = resumed_after(13, tmp_path, *sources), train(PLAIN, stages)
    assert {("save", "last.ckpt"), ("save", "best.ckpt"), ("remove", "stage1-step5.ckpt")} <= set(plugin.calls)
    assert (run.folder / "checkpoints/last.ckpt").read_bytes().isascii()
    assert (run.history, run.test()) == (plain.history, plain.test())
    assert_identical(run.load_model().state_dict(), plain.load_model().state_dict())
    (run.folder / "checkpoints/last.ckpt").write_text("torn")
    train(*sources, {"callbacks": [zoo("Fault", fuse="fuse")], "version": "at13"}, resume=True)
    assert "last.ckpt is damaged: Encoded raises" in caplog.text


def test_a_checkpoint_io_that_leaves_no_file_fails_the_run():
    class Elsewhere(Encoded):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            """To a bucket."""

    with pytest.raises(Exception, match=r"Elsewhere\.save_checkpoint left no file"):
        train(PLAIN, {"trainer": {"plugins": Elsewhere()}})


def test_checkpoint_callback_names_the_runs_files_as_soon_as_they_can_be_opened():
    class Looks(pl.Callback):
        def on_train_end(self, trainer, module):
            shown = trainer.checkpoint_callback
            self.seen = (
                torch.load(shown.best_model_path)["global_step"],
                shown.best_model_score,
                len(shown.best_k_models),
            )

        def on_test_start(self, trainer, module):
            self.tested = trainer.checkpoint_callback.best_model_path, trainer.ckpt_path

    looks = Looks()
    settings = {"callbacks": [zoo("Scripted", values=[3, 1, 2]), looks], "max_epochs": 3}
    run = train(PLAIN, settings, "checkpoint={monitor: val/scripted, mode: min, top_k: 2}")
    run.test()
    assert looks.seen == (10, 1, 2)
    assert looks.tested == (str(run.folder / "checkpoints/best.ckpt"),) * 2


def test_a_test_from_within_a_hook_is_no_part_of_the_stage():
    class TestsItself(Module):
        def on_fit_end(self):
            self.results = self.trainer.test(self, datamodule=self.trainer.datamodule, ckpt_path="best", verbose=False)

    run = train(OWN, {"model": (module := TestsItself())}, "checkpoint.monitor=val_loss")
    assert module.results == [run.test()]


class Notes(pl.LightningModule):
    """Uses every logger, and its folder, wherever a hook can."""

    def note(self, *_):
        for logger in self.loggers:
            logger.experiment.add_text("note", "text", self.current_epoch)
        (Path(self.trainer.log_dir) / "note").touch()
        assert Path(self.logger.log_dir).is_dir()

    on_validation_start = on_train_epoch_end = on_test_end = on_predict_end = note


class Noting(Notes, models.Lit):
    pass


def test_every_mode_has_working_loggers_and_a_log_dir():
    engine = Engine.from_config(LIT, {"model": Noting, "loggers": ["tensorboard"], "stages": [{}, {}]})
    engine.check()
    engine.validate()
    run = engine.train()
    (run.folder / "tensorboard" / "note").unlink()
    metrics, _ = run.test(), run.predict()
    assert (run.folder / "tensorboard" / "note").exists()
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("test/loss")] == [(20, metrics["test/loss"])]
    assert [each.step for each in events.Scalars("val/loss")] == [5, 10, 15, 20]
    assert "note/text_summary" in events.Tags()["tensors"]


def test_a_callback_that_needs_a_logger_works_without_one():
    assert train(PLAIN, {"callbacks": [stock.LearningRateMonitor]}).metrics["lr-SGD"] == 0.1


def test_a_run_is_tested_without_loggers_that_are_gone_or_busy(caplog):
    run = train(PLAIN, {"loggers": [spy := Spy()]})
    expected = Run.open(run.folder).test()
    assert "loggers do not get these results" in caplog.text
    (run.folder / "run.json").write_text((run.folder / "run.json").read_text().replace("finished", "running"))
    with locked(run.folder):
        assert run.test(checkpoint="last") == expected
    assert "The run is training" in caplog.text
    assert not [row for row in spy.rows if row[1].startswith("test")]


def test_a_logged_step_is_the_x_axis_and_a_logged_rate_is_the_modules_own():
    class ByTokens(Module):
        def training_step(self, batch, batch_idx):
            self.log_dict({"step": 100.0 * self.global_step, "lr": 7.0})
            return super().training_step(batch, batch_idx)

    class OwnRate(Module):
        def on_train_batch_end(self, *_):
            self.log("lr", 7.0)

    train(OWN, {"model": ByTokens, "loggers": [spy := Spy()], "max_epochs": 1})
    assert [step for step, name, _ in spy.rows if name == "train_loss_step"] == [0, 100, 200, 300]
    assert set(series(train(OWN, {"model": OwnRate}), "lr")) == {7}


def test_a_healthy_run_with_stages_calls_no_on_exception():
    class Watchful(models.Data):
        calls = ()

        def on_exception(self, exception):
            Watchful.calls += (exception,)

        def teardown(self, stage):
            Watchful.calls += ("teardown",)

    train(LIT, {"data": {"module": Watchful}, "stages": [{}, {}]})
    assert Watchful.calls == ("teardown",) * 3


@pytest.mark.parametrize("name", ["ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"])
def test_a_strategy_that_shards_the_model_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=f"{name} shards the model"):
        train(PLAIN, f"strategy=lightning.pytorch.strategies:{name}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("hook", "target", "setting"),
    [
        ("strategies", "lightning.pytorch.strategies:SingleDeviceStrategy", {"strategy": "mine"}),
        ("loggers", "lightning.pytorch.loggers.logger:DummyLogger", {"loggers": ["mine"]}),
    ],
)
def test_prepare_is_called_for_any_kind(tmp_path, hook, target, setting):
    (tmp_path / "p.py").write_text(
        "from trainrig import *\ndef prepare(stage, options): return StageChanges(batch_size=20)\n"
        f"@hookimpl\ndef trainrig_{hook}(): return Component('mine', {target!r}, prepare='p.py:prepare')"
    )
    assert record(train(PLAIN, "plugins=[p.py]", setting))["step"] == 4


class Poisons(pl.Callback):
    """Puts a NaN in the third batch of each epoch, or in its gradient."""

    def __init__(self, part):
        self.part = part

    def on_train_batch_start(self, trainer, module, batch, index):
        self.is_due = index == 2
        if self.is_due and self.part == "input":
            batch[0].fill_(math.nan)

    def on_after_backward(self, trainer, module):
        if self.is_due and self.part == "gradient":
            next(module.parameters()).grad.fill_(math.inf)


@pytest.mark.parametrize("part", ["input", "gradient"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_on_nan_skip_leaves_that_step_out(tmp_path, part, accumulate):
    seen = models.Recorder()
    sources = [PLAIN, {"on_nan": "skip", "accumulate": accumulate, "optimizer": {"args": {"momentum": 0.9}}}]
    run = train(*sources, {"callbacks": [Poisons(part), seen]})
    torch.manual_seed(3)
    net = models.Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
    for epoch in (seen.batches[:5], seen.batches[5:]):
        for start in set(range(0, 5, accumulate)) - {2}:
            for x, y in (window := epoch[start : start + accumulate]):
                (torch.nn.functional.cross_entropy(net(x), y) / len(window)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(run.load_model().state_dict(), net.state_dict())
    assert run.metrics["train/skipped_steps"] == 2
    assert resumed_after(7, tmp_path, *sources, callbacks=lambda: [Poisons(part)]).history == run.history


def test_on_nan_skip_spares_batch_norms_statistics():
    run = train(PLAIN, "on_nan=skip", {"model": zoo("Net", noisy=True), "callbacks": [Poisons("input")]})
    assert all(each.isfinite().all() for each in weights(run).values())


def test_a_modules_own_guard_runs_under_on_nan_ignore_which_the_error_names():
    class Guarded(Module):
        def on_after_backward(self):
            if not self.head.bias.grad.isfinite().all():
                self.zero_grad()

    sources = [OWN, {"model": Guarded, "callbacks": [Poisons("input")]}]
    with pytest.raises(Exception, match=r"NaN at step 3.*return None.*on_nan: ignore"):
        train(*sources)
    run = train(*sources, "on_nan=ignore", resume=True)
    assert (record(run)["step"], weights(run)["head.bias"].isfinite().all()) == (20, True)
    with pytest.raises(ConfigError, match="manual optimization"):
        train(LIT, {"model": zoo("Gan"), "data": None, "on_nan": "skip"})
