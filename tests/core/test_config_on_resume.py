"""What may differ between two jobs of one run, and what must not."""

import importlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import zoo as models
from support import PLAIN, assert_identical, train, weights
from trainrig import ConfigError, Run
from trainrig._config.record import as_yaml
from trainrig._config.schema import DEFAULTS

HALF = "max_epochs=1"


def rows(folder: Path = Path(), text: str = "", files=()):
    return models.points()


def with_rows(**args):
    return {"data": {"train": {"name": f"{__name__}:rows", "args": args}}}


@pytest.mark.parametrize(
    ("args", "first", "second"),
    [
        ({"text": "${env:DATA}/train"}, "{}/1", "{}/2"),
        ({"folder": "${env:DATA}"}, "one", "two"),
        ({"files": ["${env:DATA}/a", "b"]}, "{}/1", "{}/2"),
    ],
)
@pytest.mark.parametrize("exists", [True, False])
def test_a_path_from_the_environment_may_move(monkeypatch, caplog, tmp_path, args, first, second, exists):
    first, second = first.format(tmp_path), second.format(tmp_path)
    for folder in (first, second) if exists else ():
        Path(folder).mkdir()
    monkeypatch.setenv("DATA", first)
    train(PLAIN, with_rows(**args), HALF)
    monkeypatch.setenv("DATA", second)
    run = train(PLAIN, with_rows(**args), resume=True)
    [shown] = [line for line in caplog.messages if "the change is applied: data.train.args" in line]
    assert (first in shown, second in shown) == (exists, exists)
    assert_identical(weights(run), weights(train(PLAIN)))


@pytest.mark.parametrize(
    ("before", "after"),
    [("org/${env:NAME}", "org/${env:NAME}"), ("/d/${env:NAME}/train", "/d/${env:NAME}/other"), ("/d/a", "/d/b")],
)
def test_other_values_may_not(monkeypatch, before, after):
    monkeypatch.setenv("NAME", "a")
    train(PLAIN, with_rows(text=before), HALF)
    monkeypatch.setenv("NAME", "b")
    with pytest.raises(ConfigError, match=r"data\.train\.args\.text: "):
        train(PLAIN, with_rows(text=after), resume=True)


def test_an_argument_that_becomes_an_empty_list_is_a_change():
    train(PLAIN, with_rows(), HALF)
    with pytest.raises(ConfigError, match=r"data\.train\.args\.files: not set -> \[\]"):
        train(PLAIN, with_rows(files=[]), resume=True)


def test_an_argument_that_becomes_null_is_a_change_where_that_does_not_mean_its_default():
    train(PLAIN, with_rows(), HALF)
    with pytest.raises(ConfigError, match=r"data\.train\.args\.files: not set -> null"):
        train(PLAIN, with_rows(files=None), resume=True)
    assert train(PLAIN, with_rows(), "optimizer.args.weight_decay=null", resume=True).status == "finished"


@pytest.mark.parametrize("key", [np.int64(1), (0, 1), Path("a")], ids=repr)
def test_a_mapping_from_python_may_have_any_keys(key):
    train(PLAIN, with_rows(files={key: 2.0}), HALF)
    assert train(PLAIN, with_rows(files={key: 2.0}), resume=True).status == "finished"


@dataclass
class Place:
    folder: Path


def rows_at(place: Place):
    return models.points()


def test_a_dataclass_with_a_relative_path_is_no_change():
    data = {"data": {"train": {"name": f"{__name__}:rows_at", "args": {"place": {"folder": "rows"}}}}}
    train(PLAIN, data, HALF)
    assert_identical(weights(train(PLAIN, data, resume=True)), weights(train(PLAIN)))


def test_diagnostics_may_be_turned_on(caplog):
    train(PLAIN, HALF)
    changes = ["trainer.deterministic=true", "trainer.benchmark=false", "trainer.detect_anomaly=true"]
    changes += ["trainer.profiler=simple", "checkpoint.attributes=['*.training']"]
    changes += ["data.resume=replay", "stall_seconds=600", "max_epochs=2"]
    run = train(PLAIN, *changes, resume=True)
    assert caplog.text.count("the change is applied") == len(changes)
    assert_identical(weights(run), weights(train(PLAIN)))


NEW_DEFAULT = """
API_VERSION = 1
import lightning.pytorch as pl, torch
class Meddler(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        next(module.parameters()).data.add_(1)
def in_order(dataset):
    return torch.utils.data.SequentialSampler(dataset)
def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
def logger():
    open("logged", "w").close()
    return pl.loggers.CSVLogger("logs")
@hookimpl
def trainrig_{kind}s():
    return [Component("new", "{target}", default=True)]
"""
TARGETS = {
    "callback": "plugin_late:Meddler",
    "sampler": "plugin_late:in_order",
    "scheduler": "plugin_late:halving",
    "optimizer": "torch.optim:SGD",
    "logger": "plugin_late:logger",
}
OPEN = {key: value for key, value in PLAIN.items() if key != "optimizer"}


@pytest.fixture
def add_default(install):
    def add_default(kind):
        site = install("late", NEW_DEFAULT.format(kind=kind, target=TARGETS[kind]))
        importlib.invalidate_caches()
        return site

    return add_default


@pytest.mark.parametrize("kind", TARGETS)
def test_a_new_plugin_does_not_change_a_repeat(add_default, kind):
    sources = [OPEN, "loggers=null"] if kind == "logger" else [OPEN]
    run = train(*sources)
    add_default(kind)
    repeat = train(run.folder / "config.yaml")
    repeat.test()
    assert_identical(weights(repeat), weights(run))
    assert not Path("logged").exists()
    assert "late/new" in train(*sources).config[DEFAULTS][kind], "a new run takes it"


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("kind", ["callback", "optimizer"])
def test_a_new_plugin_does_not_change_a_resume(add_default, caplog, kind, is_recorded):
    whole, half = train(OPEN), train(OPEN, HALF)
    if not is_recorded:
        (half.folder / "config.yaml").write_text(as_yaml({k: v for k, v in half.config.items() if k != DEFAULTS}))
        (half.folder / ".config.yaml").write_bytes((half.folder / "config.yaml").read_bytes())
    add_default(kind)
    assert_identical(weights(train(OPEN, resume=True)), weights(whole))
    assert f"The default {kind} late/new is left out" in caplog.text
    assert caplog.text.count("The config has changed") == 1, "only its length"


@pytest.mark.parametrize("order", [1, -1])
def test_a_resume_neither_drops_nor_adds_the_defaults_by_an_empty_list(add_default, order):
    add_default("callback")
    first, second = [{}, {"callbacks": []}][::order]
    train(PLAIN, first, HALF)
    with pytest.raises(ConfigError, match=r"callbacks: .*\[\]"):
        train(PLAIN, second, resume=True)


def test_a_default_that_is_gone_is_named(add_default):
    site = add_default("sampler")
    run = train(OPEN)
    shutil.rmtree(next(site.glob("*.dist-info")))
    importlib.invalidate_caches()
    with pytest.raises(ConfigError, match=r"default sampler late/new, which is not available now\. Install"):
        train(run.folder / "config.yaml")
    assert "test/loss" in Run.open(run.folder).test()
