"""Each scenario runs under the stock Trainer and under the engine. docs/reference/lightning.md has what may differ."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.utilities import CombinedLoader
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Subset

from support import REPO, assert_identical, weights
from traced import HOOKS, OPTIONAL, TRACE, Data, Module, Spy, Witness, traced
from trainrig import ConfigError, Engine, Run
from zoo import points

pytestmark = pytest.mark.filterwarnings("ignore")

MANUAL = (REPO / "docs/reference/lightning.md").read_text()
DIFFERENCES = set(re.findall(r"`(?:[\w.]+\.)?(\w+)", MANUAL.partition("## What differs")[2].partition("\n## ")[0]))
SAVING = ("state_dict", "on_save_checkpoint")
"""When the engine saves is a row of the table, so these are left out of a fit's trace."""


@dataclass
class Scenario:
    trainer: dict = field(default_factory=dict)
    callbacks: Callable[[], list] = list
    module: type = Module
    arguments: dict = field(default_factory=dict)
    data: type | None = Data
    also_traced: frozenset = frozenset()

    def project(self):
        """Hooks for loaders and transfers are traced where they are defined, as a project would have them."""
        torch.manual_seed(3)
        of_data = HOOKS["data"] - {"prepare_data", "setup", "teardown"}
        own = HOOKS["module"] - (OPTIONAL - self.also_traced) - (of_data if self.data else set())
        return SimpleNamespace(
            module=traced(self.module, "module", own)(**self.arguments),
            data=self.data and traced(self.data, "data", HOOKS["data"])(),
            callbacks=[traced(Witness, "callback", HOOKS["callback"])(), *self.callbacks()],
            spy=Spy(),
        )

    @property
    def settings(self):
        return {"max_epochs": 3, "accelerator": "cpu", "log_every_n_steps": 1} | self.trainer


def taken_trace():
    trace = [each for each in TRACE if not each["hook"].endswith(tuple(f".{name}" for name in SAVING))]
    TRACE.clear()
    return trace


def stock_trainer(scenario, project):
    has = lambda kind: any(isinstance(each, kind) for each in project.callbacks)  # noqa: E731
    quiet = {"enable_progress_bar": has(stock.ProgressBar), "enable_model_summary": has(stock.ModelSummary)}
    return pl.Trainer(**quiet | {"logger": project.spy, "callbacks": project.callbacks} | scenario.settings)


def config(scenario, project):
    """As LightningCLI would have it, so each of the Trainer's arguments is given under its own name."""
    trainer = {"logger": project.spy, "callbacks": project.callbacks} | scenario.settings
    data = {"data": {"module": project.data}} if project.data else {}
    return {"seed_everything": 3, "model": project.module, "trainer": trainer, **data}


def reset_torchs_flags():
    """The stock Trainer leaves them set."""
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def fit_under_stock(scenario):
    TRACE.clear()
    project = scenario.project()
    trainer = stock_trainer(scenario, project)
    try:
        trainer.fit(project.module, datamodule=project.data)
    finally:
        reset_torchs_flags()
    return SimpleNamespace(**vars(project), trace=taken_trace(), trainer=trainer)


def fit_under_engine(scenario):
    TRACE.clear()
    project = scenario.project()
    run = Engine.from_config(config(scenario, project)).train()
    return SimpleNamespace(**vars(project), trace=taken_trace(), run=run)


def assert_same_trace(ours, theirs):
    for index, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        assert our == their, f"call {index}, after {[each['hook'] for each in theirs[max(index - 3, 0) : index]]}"
    assert [each["hook"] for each in ours] == [each["hook"] for each in theirs]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(part.parameters(), 0.05) for part in (self.backbone, self.head)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


class WithLoaders(Module):
    batch_size = 8
    train_dataloader, val_dataloader = Data.train_dataloader, Data.val_dataloader
    test_dataloader = predict_dataloader = Data.test_dataloader


class Skips(Module):
    """Leaves the second epoch early, and returns no loss for one batch."""

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 2) else None

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 and self.current_epoch == 0 else super().training_step(batch, batch_idx)


class Peeks(Module):
    def peek(self, *_):
        for loader in (self.trainer.train_dataloader, self.trainer.val_dataloaders):
            TRACE.append({"hook": "peek", "batches": [batch[1].tolist() for batch in loader or ()]})
        TRACE.append({"hook": "first", "batch": next(iter(self.trainer.train_dataloader))[1].tolist()})

    on_train_start = on_train_epoch_start = on_train_batch_end = on_train_epoch_end = on_train_end = peek


class Changes(Module):
    """Gives each epoch other data, in each of the ways that a loader allows."""

    def on_train_epoch_start(self):
        loader = self.trainer.train_dataloader
        if self.current_epoch == 1:
            loader.dataset.indices = loader.dataset.indices[::-1]
            loader.dataset.dataset.tensors = points(30, seed=5).tensors
            self.trainer.val_dataloaders.dataset.tensors = points(12, seed=6).tensors
        if self.current_epoch == 2:
            loader.collate_fn = lambda rows: [torch.stack(each).flip(0) for each in zip(*rows, strict=True)]

    def on_train_batch_end(self, *_):
        self.trainer.train_dataloader.dataset.dataset.tensors[0].mul_(0.9)


class OfSubset(Data):
    def train_dataloader(self):
        return DataLoader(Subset(points(30), list(range(2, 26))), 8)


class Rows(IterableDataset):
    def __iter__(self):
        return iter(points(30))


class Streams(Data):
    def train_dataloader(self):
        return DataLoader(Rows(), 8)


class Several(Data):
    mode = None

    def train_dataloader(self):
        loaders = {"long": DataLoader(points(30), 8), "short": DataLoader(points(12, seed=4), 8)}
        return CombinedLoader(loaders, self.mode) if self.mode else loaders

    def val_dataloader(self):
        return [DataLoader(points(12, seed=seed), 8) for seed in (1, 2)]


class Shortest(Several):
    mode = "min_size"


class OfSeveral(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step([torch.cat(pair) for pair in zip(*batch.values(), strict=True)], batch_idx)


class FromIterator(Module):
    def training_step(self, dataloader_iter):
        (x, y), _, _ = next(dataloader_iter)
        self.log("train_loss", loss := F.cross_entropy(self(x), y), batch_size=len(y))
        return loss


class OwnCallbacks(Module):
    def configure_callbacks(self):
        return stock.EarlyStopping("val_loss", min_delta=9, patience=1)


class Sharded(Module):
    def configure_sharded_model(self):
        """The older name of configure_model."""


class Thaws(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Bar(stock.ProgressBar):
    def on_train_batch_end(self, trainer, module, *_):
        TRACE.append(
            {"hook": "bar", "total": self.total_train_batches, "shown": sorted(self.get_metrics(trainer, module))}
        )


class Saves(stock.Checkpoint):
    def on_validation_end(self, trainer, module):
        trainer.save_checkpoint("own.ckpt")


class Writes(stock.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        TRACE.append({"hook": "write batch", "indices": batch_indices, "prediction": prediction.tolist()})

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        TRACE.append({"hook": "write epoch", "indices": batch_indices, "batches": len(predictions)})


def stopping():
    return [stock.EarlyStopping("val_loss", min_delta=9, patience=1)]


def halve(trainer, module):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


SCENARIOS = {
    "defaults": Scenario(),
    "a module with its own loaders": Scenario(
        module=WithLoaders, data=None, also_traced=frozenset(OPTIONAL) - {"configure_sharded_model"}
    ),
    "manual optimization": Scenario(module=Manual),
    "a step scheduler": Scenario({"accumulate_grad_batches": 3}, arguments={"schedule": "step"}),
    "an epoch scheduler": Scenario(arguments={"schedule": "epoch"}),
    "a plateau scheduler": Scenario(arguments={"schedule": "plateau"}),
    "skipped batches": Scenario(module=Skips),
    "hooks that read the loaders": Scenario(module=Peeks),
    "hooks that change the data": Scenario(module=Changes, data=OfSubset),
    "a stream": Scenario(data=Streams),
    "several loaders": Scenario(module=OfSeveral, data=Several),
    "a CombinedLoader": Scenario(module=OfSeveral, data=Shortest),
    "dataloader_iter": Scenario(module=FromIterator),
    "the module's own callbacks": Scenario({"max_epochs": 9}, module=OwnCallbacks),
    "no logger": Scenario({"logger": False}),
    "max_steps": Scenario({"max_epochs": None, "max_steps": 8}),
    "min_epochs": Scenario({"min_epochs": 3, "max_epochs": 9}, stopping),
    "min_steps": Scenario({"min_steps": 12, "max_epochs": 9}, stopping),
    "limits": Scenario(
        {f"limit_{name}_batches": n for name, n in {"train": 0.75, "val": 1, "test": 1, "predict": 1}.items()}
    ),
    "no validation": Scenario({"limit_val_batches": 0}),
    "overfit_batches": Scenario({"overfit_batches": 2}),
    "validation within epochs": Scenario({"val_check_interval": 0.5, "num_sanity_val_steps": -1}),
    "validation by steps": Scenario({"val_check_interval": 6, "check_val_every_n_epoch": None}),
    "validation every second epoch": Scenario({"check_val_every_n_epoch": 2, "max_epochs": 4}),
    "sparse logging": Scenario({"log_every_n_steps": 2}),
    "clipping": Scenario({"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "reloading": Scenario({"reload_dataloaders_every_n_epochs": 2}),
    "bf16": Scenario({"precision": "bf16-mixed"}),
    "a precision plugin": Scenario({"plugins": [DoublePrecision()]}),
    "torch's flags": Scenario(
        {"deterministic": True, "benchmark": False, "detect_anomaly": True, "inference_mode": False}
    ),
    "one device": Scenario(
        {"devices": 1, "num_nodes": 1, "strategy": "auto", "use_distributed_sampler": False, "sync_batchnorm": False}
    ),
    "a profiler and a summary": Scenario(
        {"profiler": "simple", "enable_model_summary": True, "enable_autolog_hparams": True}
    ),
    "a long max_time": Scenario({"max_time": "01:00:00:00", "default_root_dir": "elsewhere"}),
    "BackboneFinetuning": Scenario(callbacks=lambda: [stock.BackboneFinetuning(1, verbose=False)]),
    "BaseFinetuning": Scenario(callbacks=lambda: [Thaws()], arguments={"schedule": "epoch", "norm": True}),
    "BasePredictionWriter": Scenario(callbacks=lambda: [Writes("batch_and_epoch")]),
    "BatchSizeFinder": Scenario(callbacks=lambda: [stock.BatchSizeFinder(max_trials=3)]),
    "Checkpoint": Scenario(callbacks=lambda: [stock.ModelCheckpoint(), Saves()]),
    "DeviceStatsMonitor": Scenario(callbacks=lambda: [stock.DeviceStatsMonitor()]),
    "EarlyStopping": Scenario({"max_epochs": 9}, stopping),
    "EMAWeightAveraging": Scenario(callbacks=lambda: [stock.EMAWeightAveraging(decay=0.5)]),
    "GradientAccumulationScheduler": Scenario(callbacks=lambda: [stock.GradientAccumulationScheduler({1: 2})]),
    "LambdaCallback": Scenario(callbacks=lambda: [stock.LambdaCallback(on_train_epoch_end=halve)]),
    "LearningRateFinder": Scenario(callbacks=lambda: [stock.LearningRateFinder(1e-3, num_training_steps=25)]),
    "LearningRateMonitor": Scenario(
        callbacks=lambda: [stock.LearningRateMonitor("step")], arguments={"schedule": "step"}
    ),
    "ModelCheckpoint": Scenario(callbacks=lambda: [stock.ModelCheckpoint(monitor="val_loss", save_top_k=2)]),
    "ModelPruning": Scenario(callbacks=lambda: [stock.ModelPruning("l1_unstructured", amount=0.2)]),
    "OnExceptionCheckpoint": Scenario(
        callbacks=lambda: [stock.ModelCheckpoint(), stock.OnExceptionCheckpoint("saved")]
    ),
    "ProgressBar": Scenario(callbacks=lambda: [Bar(), stock.ModelSummary()]),
    "RichProgressBar": Scenario(callbacks=lambda: [stock.RichProgressBar(), stock.RichModelSummary()]),
    "SpikeDetection": Scenario(callbacks=lambda: [stock.SpikeDetection(exclude_batches_path="spikes.json")]),
    "StochasticWeightAveraging": Scenario(
        {"max_epochs": 5}, lambda: [stock.StochasticWeightAveraging(0.02, 3, 1)], arguments={"schedule": "epoch"}
    ),
    "ThroughputMonitor": Scenario(callbacks=lambda: [stock.ThroughputMonitor(lambda batch: len(batch[1]))]),
    "Timer": Scenario(callbacks=lambda: [stock.Timer("01:00:00:00")]),
    "TQDMProgressBar": Scenario({"enable_progress_bar": True}, lambda: [stock.TQDMProgressBar()]),
    "WeightAveraging": Scenario(callbacks=lambda: [stock.WeightAveraging()]),
}
REFUSED = {"fast_dev_run": True, "barebones": True, "enable_checkpointing": False, "model_registry": "models"}


def values_by_step(rows, shift):
    """A callback that calls the loggers itself gives its own steps, which are left as they are."""
    rows = [row for row in rows if not row[1].startswith("validate/")]  # Those of single validation batches.
    return {(step + shift * (not name.startswith("lr-")), name): value for step, name, value in rows}


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_is_the_same(name):
    theirs, ours = fit_under_stock(SCENARIOS[name]), fit_under_engine(SCENARIOS[name])
    assert_same_trace(ours.trace, theirs.trace)
    assert_identical(ours.module.state_dict(), theirs.module.state_dict())
    assert_identical(weights(ours.run), theirs.module.state_dict())
    logged = {key: value for key, value in values_by_step(ours.spy.rows, 0).items() if not re.match("lr($|/)", key[1])}
    assert logged == values_by_step(theirs.spy.rows, 1)
    assert theirs.spy.hyperparameters.items() <= ours.spy.hyperparameters.items()


EVALUATED = [
    "defaults",
    "a module with its own loaders",
    "limits",
    "torch's flags",
    "BasePredictionWriter",
    "no logger",
]
EVALUATED += ["EMAWeightAveraging", "ModelCheckpoint", "TQDMProgressBar", "BatchSizeFinder"]


@pytest.mark.parametrize("job", ["validate", "test", "predict"])
@pytest.mark.parametrize("name", EVALUATED)
def test_evaluating_is_the_same_as_after_a_stock_fit(name, job):
    scenario = SCENARIOS[name]
    fitted, run = fit_under_stock(scenario), fit_under_engine(scenario).run
    fitted.trainer.save_checkpoint("stock.ckpt")
    theirs, ours = scenario.project(), scenario.project()
    trainer = stock_trainer(scenario, theirs)
    trainer.fit_loop.load_state_dict(fitted.trainer.fit_loop.state_dict())
    TRACE.clear()
    options = {} if job == "predict" else {"verbose": False}
    expected = getattr(trainer, job)(theirs.module, datamodule=theirs.data, ckpt_path="stock.ckpt", **options)
    their_trace = taken_trace()
    reset_torchs_flags()

    again = {"model": ours.module, "callbacks": ours.callbacks} | ({"data": {"module": ours.data}} if ours.data else {})
    again |= {"loggers": [ours.spy]} if trainer.loggers else {}
    found = getattr(Run.open(run.folder), job)(again, checkpoint="last")
    assert_same_trace(taken_trace(), their_trace)
    assert ours.spy.rows == theirs.spy.rows
    if job == "predict":
        assert torch.equal(found, torch.cat(expected))
    else:
        assert [found] == expected


def test_a_failure_reaches_the_same_hooks():
    def fail(*_):
        raise ArithmeticError

    scenario, traces = Scenario(callbacks=lambda: [stock.LambdaCallback(on_validation_epoch_end=fail)]), []
    for fit in (fit_under_stock, fit_under_engine):
        with pytest.raises(ArithmeticError):
            fit(scenario)
        traces.append(taken_trace())
    assert_same_trace(*traces[::-1])
    assert [each["hook"] for each in traces[1][-2:]] == ["callback.on_exception", "data.on_exception"]


def test_configure_sharded_model_is_called_as_by_stock():
    class Older(Scenario):
        def project(self):
            project = super().project()
            torch.manual_seed(3)
            project.module = traced(Sharded, "module", {"configure_sharded_model", "setup"})()
            return project

    theirs, ours = fit_under_stock(Older()), fit_under_engine(Older())
    assert_same_trace(ours.trace, theirs.trace)
    assert "module.configure_sharded_model" in [each["hook"] for each in ours.trace]


def test_a_checkpoint_has_all_that_stocks_has_and_loggers_hear_of_each():
    theirs, ours = fit_under_stock(Scenario()), fit_under_engine(Scenario())
    expected = torch.load(theirs.trainer.checkpoint_callback.best_model_path)
    found = torch.load(ours.run.folder / "checkpoints" / "last.ckpt")
    for key in expected.keys() - {"epoch", "loops", "callbacks", "state_dict", "optimizer_states"}:
        assert found[key] == expected[key], key
    torch.testing.assert_close(found["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    assert found["callbacks"]["Witness"] == expected["callbacks"]["Witness"]
    assert theirs.spy.checkpoints == [4, 8, 12]
    assert ours.spy.checkpoints == [4, 8, 12, 12]  # The last is saved again, as `on_train_end` may change the weights.


@pytest.mark.parametrize("argument", REFUSED)
def test_what_cannot_be_honoured_is_refused_with_a_way_out(argument):
    scenario = Scenario({argument: REFUSED[argument]})
    with pytest.raises(ConfigError, match=rf"trainer\.{argument}: .*\. (Use|Set) "):
        Engine.from_config(config(scenario, scenario.project()))


def test_every_callback_that_lightning_ships_is_in_a_scenario():
    used = {kind for each in SCENARIOS.values() for callback in each.callbacks() for kind in type(callback).__mro__}
    assert [name for name in stock.__all__ if getattr(stock, name) not in used] == []


def test_every_argument_of_the_trainer_is_in_a_scenario_or_refused():
    covered = {"logger", "callbacks", *REFUSED, *(key for each in SCENARIOS.values() for key in each.settings)}
    assert inspect.signature(pl.Trainer).parameters.keys() - covered == set()
    assert REFUSED.keys() <= DIFFERENCES


def test_every_hook_is_compared_or_in_the_manuals_table():
    called = {"callback.on_exception", "data.on_exception", "module.configure_sharded_model"}  # By their own tests.
    for name in ("defaults", "a module with its own loaders", "an epoch scheduler"):
        fitted = fit_under_engine(SCENARIOS[name])
        for job in (fitted.run.validate, fitted.run.test, fitted.run.predict):
            job()
        called |= {each["hook"] for each in [*fitted.trace, *taken_trace()]}
    missing = {f"{owner}.{name}" for owner, names in HOOKS.items() for name in names} - called
    assert {each.partition(".")[2] for each in missing} == set(SAVING) <= DIFFERENCES
