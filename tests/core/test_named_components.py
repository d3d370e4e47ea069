"""Models, losses, metrics and data sets that plugins give."""

import json

import jsonschema
import pytest
import torch

from support import LIT, PLAIN, ZOO, assert_identical, record, series, train, weights
from trainrig import ConfigError, Engine, Run, testing

PARTS = f"""
from pathlib import Path

class Size(Options):
    hidden: int = 8

class Train(Options):
    n: int = 40
    seed: int = 0

class Val(Options):
    n: int = 13
    seed: int = 1

class Scale(Options):
    scale: float = 1.0

def scaled(output, target, scale):
    import torch
    return scale * torch.nn.functional.cross_entropy(output, target)

def make_scaled(scale):
    return lambda output, target: scaled(output, target, scale)

def accuracy():
    import torchmetrics
    return torchmetrics.Accuracy("multiclass", num_classes=3)

def halve(stage, options):
    return StageChanges(batch_size=4)

@hookimpl
def trainrig_models():
    return [Component("mlp", "{ZOO}:Net", Size, "A small one"), Component("lit", "{ZOO}:Lit")]

@hookimpl
def trainrig_losses():
    return [
        Component("scaled", "plugin_parts:scaled", Scale),
        Component("made", "plugin_parts:make_scaled", Scale),
        Component("halving", "torch.nn:CrossEntropyLoss", prepare="plugin_parts:halve"),
        Component("exotic", "nowhere:Loss", requires=["no_such_module"]),
    ]

@hookimpl
def trainrig_metrics():
    return Component("acc", "plugin_parts:accuracy")

@hookimpl
def trainrig_datasets():
    return [
        Component("points", "{ZOO}:points", Train),
        Component("few", "{ZOO}:points", Val),
        Component("bundle", "{ZOO}:Data"),
    ]
"""
NAMED = {"model": "mlp", "loss": "scaled", "metrics": {"accuracy": "acc"}, "data": {"train": "points", "val": "few"}}


@pytest.fixture(autouse=True)
def _parts(install):
    install("parts", PARTS)


def problems(*sources):
    with pytest.raises(ConfigError) as refusal:
        Engine.from_config(*sources).check()
    return str(refusal.value)


@pytest.mark.parametrize("loss", ["scaled", "made", "parts/scaled"])
def test_a_run_by_names_equals_the_one_by_import_paths(loss):
    named, by_path = train(PLAIN, NAMED, {"loss": loss}), train(PLAIN)
    assert_identical(weights(named), weights(by_path))
    assert series(named, "val/loss") == series(by_path, "val/loss"), "two data sets that share a target stay apart"
    named = Run.open(named.folder)
    assert (named.test(), named.validate()) == (by_path.test(), by_path.validate())
    assert torch.equal(named.predict(), by_path.predict())
    assert_identical(named.load_model().state_dict(), by_path.load_model().state_dict())


def test_options_reach_the_targets():
    run = train(PLAIN, NAMED, "model.args.hidden=5", "loss.args.scale=2", "data.train.args.n=16", "max_epochs=1")
    doubled = train(PLAIN, "model.args.hidden=5", "optimizer.args.lr=0.2", "data.train.args.n=16", "max_epochs=1")
    torch.testing.assert_close(weights(run), weights(doubled))


def test_a_data_module_is_a_data_set_under_data_module():
    assert_identical(weights(train(LIT, "model=lit", "data.module=bundle")), weights(train(LIT)))
    assert "A DataModule goes under data.module" in problems(PLAIN, "data.train=bundle")
    assert "where a LightningDataModule is needed" in problems(LIT, "data.module=points")
    testing.check_resume("module", "bundle", {"model": "lit", "loss": None, "checkpoint": {"monitor": None}})


def test_prepare_works_on_a_loss():
    assert record(train(PLAIN, "loss=halving"))["stages"][0]["batch_size"] == 4


@pytest.mark.parametrize(
    ("overrides", "messages"),
    [
        (["loss=scalde"], ["no loss is called 'scalde'", "Did you mean 'scaled'?"]),
        (["loss=scalde", "imports=[math]"], ["or the imports (math)", "Did you mean 'scaled'?"]),
        (["model=Mlp"], ["imports=[package.module]", "Did you mean 'mlp'?"]),
        (["model=acc"], ["There is a metric of that name"]),
        (["loss=exotic"], ["install no_such_module"]),
        (["model=mlp", "model.args.hiden=1"], ["model.args.hiden: unknown key. Did you mean 'hidden'?"]),
    ],
)
def test_mistakes_get_the_cause_and_the_fix(overrides, messages):
    found = problems(PLAIN, *overrides)
    assert [message for message in messages if message not in found] == [], found


def test_a_function_from_the_imports_is_still_found():
    assert train(PLAIN, {"imports": [ZOO]}, "data.train=plugin-parts/points", "loss=scaled").status == "finished"
    assert train(PLAIN, {"imports": ["torch.nn.functional"]}, "loss=cross_entropy").status == "finished"


def test_a_named_model_is_not_taken_for_lightning_clis_arguments():
    written = {"model": {"name": "mlp", "args": {"hidden": 3}}}
    assert Engine.from_config(written | {"seed_everything": 1}).config["model"] == written["model"]
    assert "Did you mean 'batch_size'?" in problems({"model": "mlp", "data": {"train": "points", "batchsize": 2}})


@pytest.mark.parametrize("field", ["default=True", "order=1", "every_rank=True", "launcher='a:b'"])
def test_a_field_that_would_be_ignored_is_refused(install, engine, field):
    install("keen", f"@hookimpl\ndef trainrig_losses():\n    return Component('mine', 'torch.nn:L1Loss', {field})")
    row = next(row for row in json.loads(engine("list-plugins", "--json").out) if row["name"] == "keen")
    assert (row["status"], f"{field.partition('=')[0]} has no meaning for a loss" in row["detail"]) == ("broken", True)


def test_the_listing_the_schema_and_the_checks_know_them(engine):
    (row,) = json.loads(engine("list-plugins", "--json", "--kind", "models").out)
    assert row["components"][0] == {"kind": "model", "name": "mlp", "summary": "A small one"}
    validator = jsonschema.Draft202012Validator(json.loads(engine("config", "--schema").out))
    validator.validate(NAMED | {"stages": [{"data": {"module": "bundle", "val_2": "few"}}]})
    for bad in ({"loss": "mlp"}, {"metrics": {"x": "ac"}}, {"data": {"val": {"name": "few", "args": {"m": 1}}}}):
        assert not validator.is_valid(bad)
    for kind, name in (("model", "mlp"), ("loss", "scaled"), ("loss", "made"), ("dataset", "points")):
        testing.check_options(kind, name)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["mlp"], "  model: {name: mlp, args: {hidden: 8}}"),
        (["acc"], "  metrics:\n    acc: acc"),
        (["few"], "  data:\n    train: {name: few, args: {n: 13}}"),
        (["torch.optim:SGD"], "  optimizer: {name: torch.optim:SGD, args: {lr: 0.001}}"),
        (["MSELoss"], "  loss: {name: torch.nn.MSELoss"),
        (["mine.py:Net"], "  model: {name: mine.py:Net, args: {width: ...}}"),
        (["mine:distance", "--kind", "loss"], "  loss: {name: mine:distance, args: {power: 2}}"),
        ([f"{ZOO}:Data"], "  data:\n    module: {name: "),
    ],
)
def test_describe_shows_where_it_goes(engine, tmp_path, arguments, shown):
    (tmp_path / "mine.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n    def __init__(self, width: int): ...\n"
        "def distance(output, target, power=2): ...\n"
    )
    done = engine("describe", *arguments)
    assert (done.status, shown in done.out) == (0, True), done


@pytest.mark.parametrize(
    ("path", "message"),
    [("torch.optim:SDG", "has no 'SDG'"), ("absent.py:Net", "there is no file"), ("math:pi", "takes no arguments")],
)
def test_describe_explains_a_bad_import_path(engine, path, message):
    done = engine("describe", path)
    assert (done.status, message in done.err) == (2, True), done
