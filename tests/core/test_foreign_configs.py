"""Configs that were written for LightningCLI or Hydra."""

import inspect
import json
import shutil
import subprocess
import sys

import jsonschema
import pytest
import torch
from lightning.pytorch import Trainer
from ruamel.yaml import YAML

from support import assert_identical, record, series, train, weights
from trainrig import ConfigError, Engine, Run

PROJECT = """
import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(pl.LightningModule):
    def __init__(self, name="net", args=None, lr: float = 0.1, cap: int | None = 3, part=None, make_optimizer=None):
        super().__init__()
        self.got = {"name": name, "args": args, "lr": lr, "cap": cap, "part": part}
        self.make_optimizer = make_optimizer
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, index):
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return self.weight

    def validation_step(self, batch, index):
        self.log("val_accuracy", float(self.current_epoch))

    def test_step(self, batch, index):
        self.log("weight", self.weight)

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(params=self.parameters())
        return torch.optim.SGD(self.parameters(), lr=self.got["lr"])


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int, num_workers: int = 0, train: str = ""):
        super().__init__()
        self.size = batch_size

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.zeros(8)), self.size)

    val_dataloader = test_dataloader = train_dataloader


class Transformer(Model):
    pass


class Adam(torch.optim.SGD):
    pass


class Quiet(pl.Callback):
    pass


class Parts:
    @classmethod
    def make(cls, *sizes, **rest):
        return sizes, rest
"""
TRAINER_DEFAULTS = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
CLASSES = {
    "model": {"class_path": "project.Model"},
    "data": {"class_path": "project.Data", "init_args": {"batch_size": 4}},
}
NO_CLASSES = {
    "model": {"name": "resnet18.a1", "args": {"a": 1}, "lr": 0.5, "cap": None},
    "data": {"batch_size": 2, "num_workers": 0, "train": "train.csv"},
}
QUICK = ("max_epochs=1", "loggers=[]", "accelerator=cpu")


@pytest.fixture(autouse=True)
def _project(tmp_path):
    (tmp_path / "project.py").write_text(PROJECT)


def write(content, name="c.yaml"):
    with open(name, "w") as file:
        YAML(typ="safe").dump(content, file) if isinstance(content, dict) else file.write(content)
    return name


def printed(sections=CLASSES, **trainer):
    """What --print_config writes: every argument of the Trainer, and null for the sections that are not given."""
    nulls = dict.fromkeys(("optimizer", "lr_scheduler", "ckpt_path", "weights_only"))
    return {"seed_everything": True, "trainer": TRAINER_DEFAULTS | trainer} | nulls | sections


def config(content, *overrides):
    return Engine.from_config(write(content), *overrides).config


def problems(content, *overrides, check=False):
    with pytest.raises(ConfigError) as refusal:
        engine = Engine.from_config(write(content), *overrides)
        if check:
            engine.check()
    return str(refusal.value)


def test_a_printed_lightning_cli_config_trains_as_it_is_and_so_does_its_translation(engine):
    callbacks = [
        {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": {"monitor": "val_accuracy"}},
        {"class_path": "ModelCheckpoint", "init_args": {"dirpath": None, "train_time_interval": "0:10:00"}},
        {"class_path": "GradientAccumulationScheduler", "init_args": {"scheduling": {"0": 1}}},
    ]
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "logs", "version": None}}
    plugins = [{"class_path": "lightning.fabric.plugins.environments.LightningEnvironment"}]
    content = printed(max_epochs=3, callbacks=callbacks, logger=logger, plugins=plugins, log_every_n_steps=1)
    content["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5, "foreach": None, "fused": None}}
    content["lr_scheduler"] = {"class_path": "StepLR", "init_args": {"step_size": 1, "gamma": 0.5, "last_epoch": -1}}
    run = train(write(content))
    assert series(run, "rate") == [0.5, 0.5, 0.25, 0.25, 0.125, 0.125]
    assert weights(run)["weight"] == 1 - 1.75

    shown = engine("config", "c.yaml").out
    ours = YAML(typ="safe").load(shown)
    assert not {"seed_everything", "lr_scheduler", "ckpt_path"} & ours.keys()
    assert (ours["max_epochs"], ours["schedulers"][0]["name"]) == (3, "torch.optim.lr_scheduler.StepLR")
    assert_identical(weights(train(write(shown, "ours.yaml"))), weights(run))


DDP = "lightning.pytorch.strategies.DDPStrategy"
DDP_DEFAULTS = {"accelerator": None, "process_group_backend": None, "timeout": "0:30:00", "start_method": "popen"}


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        ({}, {"seed": -1, "accelerator": "auto", "precision": "32-true", "max_steps": None, "loggers": None}),
        ({"max_epochs": -1, "max_steps": 7}, {"max_epochs": -1, "max_steps": 7}),
        ({"accumulate_grad_batches": 4, "num_nodes": 2}, {"accumulate": 4, "num_nodes": 2}),
        ({"precision": "bf16-mixed", "devices": "0, 2"}, {"precision": "bf16-mixed", "devices": [0, 2]}),
        ({"devices": "1,"}, {"devices": [1]}),
        ({"accelerator": {"class_path": "lightning.pytorch.accelerators.CPUAccelerator"}}, {"accelerator": "cpu"}),
        ({"default_root_dir": "/somewhere"}, {"work_dir": "/somewhere"}),
        ({"logger": False}, {"loggers": []}),
        ({"logger": True}, {"loggers": None}),
        ({"logger": "CSVLogger"}, {"loggers": [{"name": "lightning.pytorch.loggers.CSVLogger"}]}),
        ({"callbacks": {"class_path": "Timer"}}, {"callbacks": [{"name": "lightning.pytorch.callbacks.Timer"}]}),
        ({"strategy": "fsdp"}, {"strategy": {"name": "fsdp"}}),
        ({"strategy": "ddp_spawn"}, {"strategy": {"name": "ddp"}}),
        (
            {"strategy": "ddp_find_unused_parameters_true"},
            {"strategy": {"name": "ddp", "args": {"find_unused_parameters": True}}},
        ),
        ({"strategy": {"class_path": DDP, "init_args": DDP_DEFAULTS}}, {"strategy": {"name": "ddp"}}),
        (
            {
                "strategy": {
                    "class_path": DDP,
                    "init_args": {"timeout": "1:00:00"},
                    "dict_kwargs": {"static_graph": True},
                }
            },
            {"strategy": {"name": "ddp", "args": {"timeout": 3600, "static_graph": True}}},
        ),
        (
            {"strategy": {"class_path": DDP, "init_args": {"timeout": "0:30:00", "bucket_cap_mb": 5}}},
            {"strategy": {"name": DDP, "args": {"bucket_cap_mb": 5}}},
        ),
    ],
)
def test_the_trainers_arguments_become_our_keys(trainer, expected):
    found = config(printed(**trainer))
    assert {key: found.get(key) for key in expected} == expected


def test_the_seed_and_weights_only_become_our_keys():
    assert [config(printed() | {"seed_everything": seed})["seed"] for seed in (7, 0, False, None)] == [7, 0, -1, -1]
    assert config(printed() | {"weights_only": False})["checkpoint"] == {"unsafe": True}


def test_max_epochs_of_minus_one_sets_no_limit():
    limits = [Engine.from_config(write(printed(max_epochs=n)))._plan.stages[0].max_epochs for n in (-1, None)]
    assert limits == [None, 1000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer:\n  fast_dev_run: 2\n", "c.yaml:3: trainer.fast_dev_run: the engine sets this argument. Use engine"),
        ("trainer:\n  barebones: yes\n", "c.yaml:3: trainer.barebones:"),
        ("trainer:\n  enable_checkpointing: false\n", "c.yaml:3: trainer.enable_checkpointing:"),
        ("trainer:\n  max_steps: 1\n  model_registry: me/m\n", "c.yaml:4: trainer.model_registry: the engine uploads"),
        ("trainer:\n  strategy: deepspeed_stage_2\n", "c.yaml:3: trainer.strategy: deepspeed_stage_2 shards"),
        ("trainer:\n  default_root_dir: ftp://b/runs\n", "c.yaml:3: trainer.default_root_dir: this is a URL"),
        ("trainer:\n  accumulate_grad_batches: 0\n", "c.yaml:3: trainer.accumulate_grad_batches: should be greater"),
        ("trainer:\n  max_epochs: 2\nmax_epochs: 3\n", "c.yaml:3: trainer.max_epochs: this repeats max_epochs"),
        ("seed: 1\nseed_everything: 2\n", "c.yaml:3: seed_everything: this repeats seed"),
        ("seed_everything: soon\n", "c.yaml:2: seed_everything: should be a valid integer"),
        ("ckpt_path: last.ckpt\n", "c.yaml:2: ckpt_path: a run resumes only from its own folder"),
        ("fit:\n  trainer:\n    precision: 8\n", "c.yaml:4: fit.trainer.precision: should be one of"),
        ("test:\n  trainer: {devices: 1}\n", "c.yaml:2: test: this section is for another subcommand"),
        ("optimizer: {lr: 0.1}\n", "c.yaml:2: optimizer: this section names no class"),
        ("lr_scheduler: {gamma: 0.1}\n", "c.yaml:2: lr_scheduler: this section names no class"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named_as_it_was_written(text, message):
    assert problems("model: {class_path: project.Model}\n" + text).startswith(message)


def test_the_fit_section_and_dotted_keys_are_read(caplog):
    found = config({"fit": CLASSES | {"trainer.max_epochs": 4}, "test": {"trainer": {"max_epochs": 9}}})
    assert (found["max_epochs"], found["model"]) == (4, {"name": "project.Model"})
    assert "only the section 'fit' is read, and not test" in caplog.text


@pytest.mark.parametrize(
    "overrides",
    [
        ("model=project.Model", "data=project.Data"),
        ("model.class_path=project.Model", "data.class_path=project.Data"),
        ("model=project.py:Model", "data.module=project.Data"),
    ],
)
@pytest.mark.parametrize("content", [printed(NO_CLASSES), NO_CLASSES], ids=["printed", "sections alone"])
def test_one_override_names_the_class_of_a_section_that_has_none(content, overrides):
    found = config(content, *overrides)
    assert (found["model"]["args"], found["data"]["module"]["args"]) == (NO_CLASSES["model"], NO_CLASSES["data"])
    assert list(found["data"]) == ["module"]


def test_without_that_override_the_error_gives_it():
    message = problems(printed(NO_CLASSES))
    assert "model=package.module.Class" in message
    assert "data=package.module.Class" in message
    assert "model=package.module.Class" in problems(printed({}))


def test_a_section_without_a_class_trains_with_its_arguments_and_their_nulls():
    content = printed(NO_CLASSES, max_epochs=1, logger=False) | {"optimizer": {"lr": 0.25}}
    overrides = ("model=project.Model", "data=project.Data", "optimizer=SGD", "model.name=other", "data.batch_size=8")
    run = train(write(content), *overrides)
    model = run.load_model()
    assert model.got == {"name": "other", "args": {"a": 1}, "lr": 0.5, "cap": None, "part": None}
    assert (record(run)["step"], model.weight.item()) == (1, 0.75)


def test_overrides_may_be_in_lightnings_spelling():
    stopping = {"class_path": "EarlyStopping", "init_args": {"monitor": "a"}}
    content = printed(callbacks=["Timer", stopping], strategy="ddp_find_unused_parameters_true", fast_dev_run=True)
    content["model"] = {"class_path": "project.Model", "init_args": {"part": {"class_path": "torch.nn.Dropout"}}}
    content["lr_scheduler"] = {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}}
    overrides = ["trainer.max_epochs=3", "model.init_args.lr=2", "model.cap=5", "model.part.p=0.1", "data.batch_size=2"]
    overrides += ["trainer.callbacks.patience=9", "lr_scheduler.gamma=0.9", "seed_everything=4"]
    found = config(content, *overrides, "trainer.strategy=auto", "trainer.fast_dev_run=false")
    assert (found["max_epochs"], found["seed"], found["strategy"]) == (3, 4, None)
    part = {"class_path": "torch.nn.Dropout", "init_args": {"p": 0.1}}
    assert found["model"]["args"] == {"lr": 2, "cap": 5, "part": part}
    assert found["data"] == {"module": {"name": "project.Data", "args": {"batch_size": 2}}}
    assert found["callbacks"][1]["args"] == {"monitor": "a", "patience": 9}
    assert found["schedulers"][0]["args"] == {"gamma": 0.9}


def test_sections_that_both_tools_read_keep_our_data_keys_and_take_lightnings_overrides():
    found = config(CLASSES, "data.batch_size=2", "trainer.max_epochs=3")
    assert (found["data"]["batch_size"], found["data"]["module"]["args"], found["max_epochs"]) == (
        2,
        {"batch_size": 4},
        3,
    )


def test_a_misspelt_key_of_ours_is_not_taken_for_an_argument():
    assert "Did you mean 'batch_size'?" in problems({"model": "project:Model", "data": {"batch_sise": 1}})
    assert "Arguments go under 'args'" in problems({"model": {"name": "project.Model", "lr": 1}})


def rates(scheduler, **arguments):
    content = printed(max_epochs=3, logger=False, log_every_n_steps=2)
    return series(train(write(content | {"lr_scheduler": {"class_path": scheduler, "init_args": arguments}})), "rate")


def test_lightning_clis_plateau_scheduler_watches_its_monitor_and_minimises():
    found = rates("lightning.pytorch.cli.ReduceLROnPlateau", monitor="val_accuracy", patience=0, factor=0.5)
    assert found == pytest.approx([0.1, 0.1, 0.05])


def test_lr_scheduler_steps_once_an_epoch_even_where_ours_would_step_with_the_optimizer():
    arguments = {"max_lr": 1.0, "total_steps": None, "epochs": 5, "steps_per_epoch": 2}
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.1)
    scheduler, expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, **arguments), []
    for _ in range(3):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates("torch.optim.lr_scheduler.OneCycleLR", **arguments) == pytest.approx(expected)


def test_a_config_in_another_folder_finds_the_project_in_the_current_one(tmp_path):
    (tmp_path / "configs" / "project").mkdir(parents=True)
    run = train(write(printed(max_epochs=1, logger=False), "configs/c.yaml"))
    assert (run.folder / "source" / "project.py").is_file()


BARE = {"model": {"class_path": "Transformer"}, "data": {"class_path": "Data", "init_args": {"batch_size": 4}}}


def test_a_bare_name_without_imports_gets_the_fix():
    assert "imports=[project]" in problems({"model": {"class_path": "Model"}})
    assert "imports=[project]" in problems(CLASSES, "callbacks=[Quiet]")
    assert "imports=[project]" in problems(CLASSES, "model.args.part={class_path: Parts}")


@pytest.mark.parametrize("place", ["project", "project.py"])
def test_bare_names_are_found_in_imports_and_then_in_the_runs_own_copy(tmp_path, place):
    (tmp_path / "p").mkdir()
    shutil.move("project.py", "p")
    more = ("callbacks=[Quiet]", "model.args.part={class_path: Parts}")
    sources = (write(BARE | {"imports": [place]}, "p/c.yaml"), *QUICK, *more)
    train(*sources)
    shutil.move("p", "moved")
    run = train("moved/c.yaml", *sources[1:], "max_epochs=2", resume=True)
    shutil.rmtree("moved")
    model = Run.open(run.folder).load_model()
    assert (type(model).__module__, type(model.got["part"]).__name__, record(run)["step"]) == ("project", "Parts", 4)
    assert Run.open(run.folder).test() == {"weight": pytest.approx(0.6)}


def test_torchs_and_lightnings_classes_come_first_and_are_found_without_importing_them():
    write(BARE | {"imports": ["project"], "optimizer": "Adam", "loss": "MSELoss", "callbacks": ["EarlyStopping"]})
    code = "import sys, trainrig; print(trainrig.Engine.from_config('c.yaml').config, 'torch' in sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.endswith(" False\n")
    for path in ("torch.optim.Adam", "torch.nn.MSELoss", "lightning.pytorch.callbacks.EarlyStopping"):
        assert repr(path) in out


def test_misspelt_names_are_reported_with_imports_too():
    assert "Did you mean 'adamw'?" in problems(BARE, "imports=[project]", "optimizer=adamww")
    assert "Did you mean 'adamw'?" in problems(CLASSES, "optimizer=Adamw")
    assert "Did you mean 'Model'?" in problems(BARE, "imports=[project]", "model=Modell", check=True)
    assert problems(CLASSES, "imports=[porject]", check=True).startswith("override: imports[0]: cannot import porject")
    assert "there is no file" in problems(CLASSES, "imports=[absent.py]")


HYDRA = """
model:
  _target_: project.Model
  name: mine
  _convert_: all
  part:
    - {_target_: torch.nn.Sequential, _args_: [{_target_: torch.nn.Linear, in_features: 2, out_features: 3}]}
    - made: {_target_: project.Parts.make, _args_: [1, 2], word: a}
    - {_target_: project.Parts.make, _recursive_: false, left: {_target_: torch.nn.ReLU}}
data: {_target_: project.Data, batch_size: 4}
optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.5}
schedulers: [{_target_: torch.optim.lr_scheduler.ExponentialLR, _partial_: true, gamma: 0.5}]
callbacks:
  stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val_accuracy}
  summary: {_target_: lightning.pytorch.callbacks.ModelSummary}
trainer: {_target_: lightning.pytorch.Trainer, max_epochs: 2, logger: false}
"""


def test_hydras_targets_are_built_wherever_they_stand():
    run = train(write(HYDRA))
    got = run.load_model().got
    layers, made, left = got["part"]
    assert (got["name"], layers[0].out_features, made) == ("mine", 3, {"made": ((1, 2), {"word": "a"})})
    assert left == ((), {"left": {"_target_": "torch.nn.ReLU"}})
    assert weights(run)["weight"] == 1 - 1.5


@pytest.mark.parametrize("text", [HYDRA, HYDRA.partition("trainer:")[0]], ids=["with trainer", "without"])
def test_overrides_reach_the_siblings_of_a_target(text):
    overrides = ("model.name=other", "model.lr=2", "data.batch_size=2", "callbacks.stop.patience=9")
    found = config(text, *overrides, "callbacks.summary=null", "optimizer._target_=torch.optim.Adam")
    assert (found["model"]["name"], found["model"]["args"]["name"]) == ("project.Model", "other")
    assert (found["model"]["args"]["lr"], found["data"]["module"]["args"]) == (2, {"batch_size": 2})
    assert [callback["args"] for callback in found["callbacks"]] == [{"monitor": "val_accuracy", "patience": 9}]
    assert found["optimizer"] == {"name": "torch.optim.Adam", "args": {"lr": 0.5}}


@pytest.mark.parametrize(
    "argument",
    [
        "{_target_: torch.optim.SGD, _partial_: true, lr: 0.25}",
        "{class_path: torch.optim.SGD, _partial_: true, init_args: {lr: 0.25}}",
    ],
)
def test_partial_needs_no_annotation(argument):
    assert weights(train(write(CLASSES), *QUICK, f"model.args.make_optimizer={argument}"))["weight"] == 0.5


def test_a_call_that_lacks_an_argument_is_told_about_partial():
    message = problems(CLASSES, "model.args.make_optimizer={class_path: torch.optim.SGD}", check=True)
    assert "needs the argument 'params'" in message
    assert "_partial_: true" in message


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model={_target_: project.Model, _partial_: true}", "model._partial_: the engine needs the model itself"),
        ("model.args.part={_target_: a.B, _partial_: maybe}", "part._partial_: should be a valid boolean"),
        ("model.args.part={_target_: a.B, _convert_: some}", "part._convert_: should be 'none'"),
        ("model.args.part={_target_: a.B, _args_: 1}", "part._args_: should be a valid list"),
        ("model.args.part={_target_: 1}", "part._target_: should be an import path"),
        ("trainer={_target_: mine.Trainer}", "trainer._target_: the engine builds Lightning's own Trainer"),
    ],
)
def test_a_bad_hydra_key_is_named(override, message):
    assert message in problems(CLASSES, override)


def test_arguments_for_the_default_optimizer_do_not_replace_a_modules_own():
    message = problems(CLASSES, *QUICK, "optimizer.args.lr=0.1", check=True)
    assert "Model configures its own optimizer" in message
    assert "optimizer=adamw" in message


def test_the_schema_takes_these_forms(engine):
    validator = jsonschema.Draft202012Validator(json.loads(engine("config", "--schema").out))
    validator.validate(YAML(typ="safe").load(HYDRA))
    validator.validate(printed(BARE) | {"imports": ["project"], "optimizer": {"name": "sgd", "args": {"lr": None}}})
