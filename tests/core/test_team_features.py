"""Required plugins, presets, policies, aliases, callbacks that a component brings, and plugins' own hooks."""

import importlib
import json
import shlex
import sys
from pathlib import Path

import jsonschema
import pytest

from resuming import assert_resumes
from support import PLAIN, assert_identical, train, weights
from trainrig import ConfigError, Engine, Run, call_hook, enable
from trainrig.testing import check_hook, check_options, check_policy, check_preset, check_sampler

MINING = """
import torch
from lightning.pytorch import Callback
heard = []

class Miner(Callback):
    def __init__(self, note="default"):
        self.note = note
    def on_train_start(self, trainer, module):
        heard.append(self.note)

class Hardest(torch.utils.data.Sampler):
    def __init__(self, dataset, model):
        self.dataset, self.model = dataset, model
    def __len__(self):
        return len(self.dataset)
    def __iter__(self):
        weight = next(self.model.parameters()).detach()
        return iter((self.dataset.tensors[0] @ weight.sum(0) * 1e4).sin().argsort().tolist())

@hookimpl
def trainrig_callbacks():
    return [Component("miner", "plugin_team:Miner")]

@hookimpl
def trainrig_samplers():
    return [Component("hardest", "plugin_team:Hardest", aliases=["hard"], callbacks=["miner"])]
"""
POLICY = """
@hookimpl
def trainrig_check_config(config):
    if config.get("stall_seconds", 0) > 100:
        return f"stall_seconds is {config['stall_seconds']}, and may be 100 at most."
"""
DEFINES = '''
def trainrig_mined(count):
    """After each round of mining."""

@hookimpl
def trainrig_hookspecs():
    return [trainrig_mined]
'''
HEARS = "@hookimpl\ndef trainrig_mined(count):\n    return count + 1\n"


def row_of(engine, name):
    return next(row for row in json.loads(engine("list-plugins", "--json").out) if row["name"] == name)


def schema_of(engine):
    return json.loads(engine("config", "--schema").out)


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ("team>=1.3", r"has the version 1\.2\. Install plugin-team>=1\.3"),
        ("teem", "teem is not installed.*Did you mean 'team'"),
        ("bad", "the plugin bad is broken: .*no good"),
        ("team=1", "should be a plugin's name"),
    ],
)
def test_a_required_plugin_that_is_older_missing_or_broken_is_an_error(install, wanted, problem):
    install("team", POLICY)
    install("bad", "raise ValueError('no good')")
    Engine.from_config(PLAIN, {"required_plugins": ["team>=1.2,<2", "Plugin_Team"]})
    with pytest.raises(ConfigError, match=rf"required_plugins\[0]: .*{problem}"):
        Engine.from_config(PLAIN, {"required_plugins": [wanted]})
    with pytest.raises(ConfigError, match=problem):
        enable(required_plugins=[wanted])


def test_requirements_may_change_on_resume_and_an_evaluation_has_none(install, monkeypatch, engine):
    install("team", POLICY)
    assert "team>=1.2" in json.dumps(schema_of(engine)["properties"]["required_plugins"])
    train(PLAIN, "max_epochs=1")
    run = train(PLAIN, "required_plugins+=team", resume=True)
    monkeypatch.setenv("TRAINRIG_DISABLE_PLUGINS", "team")
    assert "test/loss" in Run.open(run.folder).test()


def test_a_preset_comes_from_an_installed_package(install, engine):
    site = install("team", POLICY)
    (presets := site / "plugin_team" / "presets").mkdir(parents=True)
    (site / "plugin_team.py").rename(site / "plugin_team" / "__init__.py")
    (presets / "base.yaml").write_text("accumulate: 2\nrequired_plugins: [team]\n")
    (presets / "fast.yaml").write_text("extends: base.yaml\nmax_steps: 3\n")
    (presets / "stale.yaml").write_text("callbacks: [gone]\n")
    importlib.invalidate_caches()
    for address in ("pkg://plugin_team.presets/fast.yaml", "pkg://plugin_team/presets/fast.yaml"):
        config = Engine.from_config(PLAIN | {"extends": address}).config
        assert (config["accumulate"], config["max_steps"]) == (2, 3)
    assert address in row_of(engine, "team")["presets"]
    assert address in json.dumps(schema_of(engine)["properties"]["extends"])
    assert "max_steps: 3" in engine("describe", address).out
    check_preset(address)
    with pytest.raises(AssertionError, match="no callback is called 'gone'"):
        check_preset("pkg://plugin_team/presets/stale.yaml")
    mistakes = {
        "pkg://plugin_team/presets/fest.yaml": f"Did you mean '{address}'",
        "pkg://nobody/base.yaml": "no package called nobody is installed",
        "pkg://plugin_team/../x.yaml": "should be pkg://PACKAGE/FILE",
    }
    for wrong, problem in mistakes.items():
        with pytest.raises(ConfigError, match=f"extends: .*{problem}"):
            Engine.from_config(PLAIN | {"extends": wrong})


def test_a_run_resumes_from_its_own_config_after_its_preset_has_changed(install, engine):
    (package := install("team", POLICY) / "team_presets").mkdir()
    (package / "base.yaml").write_text("accumulate: 2\n")
    importlib.invalidate_caches()
    config = PLAIN | {"extends": "pkg://team_presets/base.yaml"}
    whole, half = train(config), train(config, "max_epochs=1")
    (package / "base.yaml").write_text("accumulate: 4\n")
    with pytest.raises(ConfigError, match=r"accumulate: 2 -> 4 \(.*team_presets/base\.yaml:1\)") as refusal:
        train(config, resume=True)
    [command] = [line.partition(": engine ")[2] for line in refusal.value.problems if ": engine train" in line]
    assert engine(*shlex.split(command), "max_epochs=2").status == 0
    assert_identical(weights(half), weights(whole))


def test_a_policy_refuses_a_run_before_it_has_a_folder(install, engine, config_file):
    install("team", POLICY)
    for command in ("train", "config"):
        done = engine(command, config_file, "stall_seconds=101")
        assert (done.status, "The plugin team refuses this config: stall_seconds is 101" in done.err) == (2, True)
    with pytest.raises(ConfigError, match="refuses this config"):
        enable(stall_seconds=101)
    assert not Path("runs").exists()
    assert row_of(engine, "team")["checks_config"]
    assert "trainrig_check_config" in engine("describe", "team").out
    assert "team" in schema_of(engine)["description"]
    check_policy("team", refused={"stall_seconds": 101})
    with pytest.raises(AssertionError, match="accepts"):
        check_policy("team", refused={"stall_seconds": 99})


def test_a_new_policy_lets_a_run_finish_as_it_began_and_nothing_else(install, caplog):
    half = train(PLAIN, "stall_seconds=200", "max_epochs=1")
    install("team", POLICY)
    importlib.invalidate_caches()
    for how in ({}, {"parent": half}):
        with pytest.raises(ConfigError, match="refuses this config"):
            Engine.from_config(PLAIN, "stall_seconds=200").train(**how)
    with pytest.raises(ConfigError, match="refuses this config"):
        train(PLAIN, "stall_seconds=300", resume=True)
    assert train(PLAIN, "stall_seconds=200", resume=True).folder == half.folder
    assert "A new run would be refused" in caplog.text


def test_a_component_brings_its_callback_unless_the_config_has_it(install, engine):
    install("team", MINING)
    by_name, by_alias = train(PLAIN, "sampler=hardest"), train(PLAIN, "sampler=hard", "callbacks=[]")
    assert_identical(weights(by_alias), weights(by_name))
    train(PLAIN, "sampler=hardest", {"callbacks": [{"name": "team/miner", "args": {"note": "mine"}}]})
    train(PLAIN)
    assert sys.modules["plugin_team"].heard == ["default", "default", "mine"]
    assert {"hardest", "miner"} <= {each["name"] for each in by_alias.components}
    shown = next(each for each in row_of(engine, "team")["components"] if each["kind"] == "sampler")
    assert (shown["aliases"], shown["callbacks"]) == (["hard"], ["miner"])
    assert "Earlier names: hard\nCallbacks that it brings: miner" in engine("describe", "hard").out
    jsonschema.validate({"sampler": "hard"}, schema_of(engine))


def test_the_check_of_options_finds_a_taken_alias_and_a_callback_that_is_not_there(install):
    install("team", MINING.replace('["hard"]', '["random"]'))
    install("other", MINING.replace('"hardest"', '"lost"').replace('["miner"]', '["digger"]'))
    assert Engine.from_config(PLAIN, "sampler=random")._plan.stages[0].sampler.name == "random"
    with pytest.raises(AssertionError, match="alias 'random' means core/random"):
        check_options("sampler", "hardest")
    with pytest.raises(AssertionError, match="no callback is called 'digger'"):
        check_options("sampler", "lost")


def test_a_sampler_that_reads_the_model_resumes_exactly(install, tmp_path):
    install("team", MINING)
    check_options("sampler", "hardest")
    check_sampler("hardest")
    assert_resumes(tmp_path, [PLAIN, "sampler=hardest"], [2, 7])


def test_a_plugin_calls_its_own_hook_in_the_others(install, engine, caplog):
    install(
        "team",
        DEFINES + "@hookimpl\ndef trainrig_run_ended():\n    global got; got = call_hook('trainrig_mined', count=1)",
    )
    install("a_hears", HEARS)
    install("fails", HEARS.replace("count + 1", "1 / 0"))
    assert call_hook("trainrig_mined", count=3) == [4]
    assert "The plugin fails failed in trainrig_mined" in caplog.text
    Path("own.py").write_text("from trainrig import hookimpl\n" + HEARS.replace("+ 1", "+ 10"))
    train(PLAIN, "plugins=[own.py]", "max_steps=1")
    assert sys.modules["plugin_team"].got == [2, 11]
    with pytest.raises(TypeError, match=r"trainrig_mined\(count\)"):
        call_hook("trainrig_mined", number=3)
    with pytest.raises(ValueError, match="Did you mean 'trainrig_mined'"):
        call_hook("trainrig_mind", count=3)
    assert row_of(engine, "team")["hookspecs"][0]["summary"] == "After each round of mining."
    assert "Implemented by: a_hears, fails" in engine("describe", "trainrig_mined").out
    with pytest.raises(AssertionError, match="fails failed in trainrig_mined"):
        check_hook("trainrig_mined", {"count": 1})


def test_the_listing_says_why_a_hook_is_never_called(install, engine):
    install("team", DEFINES)
    install("args", HEARS.replace("(count)", "(count, more)"))
    install("typo", HEARS.replace("mined", "minde"))
    install("waits", HEARS.replace("mined", "other").replace("@hookimpl", "@hookimpl(optionalhook=True)"))
    assert "takes more, and the hook is trainrig_mined(count)" in row_of(engine, "args")["detail"]
    assert "Did you mean 'trainrig_mined'" in row_of(engine, "typo")["detail"]
    assert row_of(engine, "waits")["implements"] == [{"name": "trainrig_other", "defined_by": None}]
    assert "Never called" in engine("list-plugins").out


def test_a_sweep_tells_of_each_trial(engine, config_file):
    Path("own.py").write_text(
        "from trainrig import hookimpl\n@hookimpl\ndef trainrig_trial_ended(run, settings):\n"
        "    with open('heard', 'a') as file:\n        print(run.folder.name, run.status, settings, file=file)\n"
    )
    assert engine("sweep", config_file, "accumulate=1,2", "max_steps=1", "plugins=[own.py]").status == 0
    heard = Path("heard").read_text().splitlines()
    assert heard == ["trial0 finished {'accumulate': 1}", "trial1 finished {'accumulate': 2}"]
