"""A run keeps what its slots resolved to, whatever is installed, upgraded, renamed or removed meanwhile."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything

import zoo as models
from resuming import interrupted
from support import PLAIN, assert_identical, train, weights, zoo
from trainrig import ConfigError, Engine, Run, attach
from trainrig._build.hardware import resolve_hardware
from trainrig._config.runs.as_trained import as_trained

TEAM = """
from pydantic import AliasChoices, Field
from lightning.pytorch import Callback
from trainrig import *

class Limit(Options):
    most: float = 5.0

class NoiseOptions(Options):
    scale: float = 0.01
    decay: float = 0.9
    floor: float | None = None
    limits: list[Limit] = []

class Noise(Callback):
    def __init__(self, scale, decay, floor, limits):
        self._level, self.decay, self.floor, self.limits, self.calls = [scale], decay, floor, limits, 0
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls += 1
        self._level[0] = min([max(self._level[0] * self.decay, self.floor or 0), *(x.most for x in self.limits)])
        for each in module.parameters():
            each.grad += self._level[0] * (1 + self.calls % 3)
    def state_dict(self):
        return {"level": self._level[0]}
    def load_state_dict(self, state):
        self._level = [state["level"]]

class Shrink(Callback):
    def __init__(self, by=(0.99, 1.0)):
        self.by = by
    def on_train_batch_start(self, trainer, module, *_):
        next(module.parameters()).data.mul_(self.by[0])

@hookimpl
def trainrig_callbacks():
    return [Component("noise", "team:Noise", NoiseOptions), Component("shrink", "team:Shrink")]
"""
NOISE = {"name": "noise", "args": {"scale": 0.1, "limits": [{}]}}
RENAMED = {
    "scale: float = 0.01": 'sigma: float = Field(0.01, validation_alias=AliasChoices("sigma", "scale"))',
    "self, scale,": "self, sigma,",
    "[scale]": "[sigma]",
    "class Noise(": "class Jitter(",
    '"noise", "team:Noise", NoiseOptions': '"jitter", "team:Jitter", NoiseOptions, aliases=["noise"]',
    "decay: float = 0.9": "decay: float = 1.2",
}
JITTER = {"name": "jitter", "args": {"sigma": 0.1, "limits": [{}]}}


@pytest.fixture
def release(tmp_path_factory, monkeypatch):
    """Puts a version of a plugin in the place of the last one. With no version, it uninstalls it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(site := tmp_path_factory.mktemp("site"))
    names = set()

    def release(version, edits=(), code=TEAM, name="team"):
        names.add(name)
        sys.modules.pop(name, None)
        for info in site.glob(f"{name}-*.dist-info"):
            shutil.rmtree(info)
        for old, new in dict(edits).items():
            assert old in code
            code = code.replace(old, new)
        (site / f"{name}.py").write_text(code)
        if version:
            (info := site / f"{name}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            (info / "entry_points.txt").write_text(f"[trainrig]\n{name} = {name}\n")
        importlib.invalidate_caches()

    yield release
    for name in names:
        sys.modules.pop(name, None)


def giving(hook, *components, decorator="@hookimpl"):
    return f"from trainrig import *\n{decorator}\ndef trainrig_{hook}():\n    return [{', '.join(components)}]\n"


def stopped(tmp_path, *callbacks, config=PLAIN):
    """The weights of an unbroken run, and the sources of one that has been interrupted."""
    return weights(train(config, {"callbacks": list(callbacks)})), interrupted(tmp_path, config, callbacks=callbacks)


def with_first_callback(sources, slot):
    return [*sources[:-1], {"callbacks": [slot, *sources[-1]["callbacks"][1:]]}]


def component(run, kind):
    return next(each for each in run.components if each["kind"] == kind)


def forget_components(folder):
    """As trainrig 0.2 wrote it."""
    for file in (folder / "run.json", folder / ".run.json"):
        record = json.loads(file.read_text())
        file.write_text(json.dumps({k: v for k, v in record.items() if k not in ("components", "plugin_checksums")}))


def test_a_run_records_each_slot_with_the_defaults_that_the_engine_chose(release):
    release("1.0")
    run = train({key: value for key, value in PLAIN.items() if key != "optimizer"}, {"callbacks": [NOISE]})
    found = {each["slot"]: (each["name"], each["plugin"]) for each in run.components}
    assert (found["optimizer"], found["strategy"]) == (("adamw", "core"), ("single_device", "core"))
    assert (found["callbacks"], found["loss"]) == (("noise", "team"), ("torch.nn:CrossEntropyLoss", None))
    noise = component(run, "callback")
    assert noise["options"] == {"scale": 0.1, "decay": 0.9, "floor": None, "limits": [{"most": 5.0}]}
    assert noise["versions"] == ["1.0"]


def test_the_record_has_no_secret_and_no_text_from_the_environment(release, monkeypatch):
    texts = {"PLACE": "a private place", "OTHER": "read by the plugin"}
    for name, text in texts.items():
        monkeypatch.setenv(name, text)
    fields = "password: str\n    place: str\n    other: str = Field(default_factory=lambda: os.environ['OTHER'])"
    edits = {"floor: float": f"{fields}\n    floor: float", "floor, limits):": "floor, limits, **_):"}
    release("1.0", edits, "import os" + TEAM)
    run = train(PLAIN, {"callbacks": [{"name": "noise", "args": {"password": "hunter2!x", "place": "${env:PLACE}"}}]})
    text = (run.folder / "run.json").read_text()
    assert [each for each in (*texts.values(), "hunter2!x") if each in text] == []
    assert component(run, "callback")["options"]["place"] == "${env:PLACE}"


def test_new_defaults_do_not_reach_a_run_that_has_begun(release, tmp_path, caplog):
    release("1.0")
    whole, sources = stopped(tmp_path, NOISE, "shrink")
    new = {"= 0.9": "= 1.2", "None = None": "None = 0.5", "= 5.0": "= 0.001", "(0.99, 1.0)": "(0.5, 1.0)"}
    release("2.0", new)
    models.arm(tmp_path / "fuse", 1, "raise")
    with pytest.raises(ArithmeticError):
        train(*sources, "callbacks.noise.args.decay=0.9", resume=True)
    assert "plugin team 1.0, and this is 2.0" in caplog.text
    assert "keeps decay=0.9" in caplog.text
    with pytest.raises(ConfigError, match=r"decay: 0\.9 -> 1\.2"):
        train(*sources, "callbacks.noise.args.decay=1.2", resume=True)
    run = train(*sources, resume=True)
    assert_identical(weights(run), whole)
    assert component(run, "callback")["versions"] == ["1.0", "2.0"]
    repeat = train(run.folder / "config.yaml")
    assert_identical(weights(repeat), whole)
    assert component(repeat, "callback")["versions"] == ["2.0"]
    assert component(train(*sources), "callback")["options"]["decay"] == 1.2, "a new run takes them"


@pytest.mark.parametrize("slot", [NOISE, JITTER], ids=["old names", "new names"])
def test_a_renamed_component_class_and_option_resume_with_their_state(release, tmp_path, caplog, slot):
    release("1.0")
    whole, sources = stopped(tmp_path, NOISE, config=PLAIN | {"checkpoint": {"attributes": ["!*._level"]}})
    release("2.0", RENAMED)
    assert_identical(weights(train(*with_first_callback(sources, slot), resume=True)), whole)
    assert "team/noise is now called team/jitter" in caplog.text
    assert "The config has changed" not in caplog.text


def test_a_branch_keeps_the_state_of_a_renamed_callback(release, tmp_path):
    release("1.0")
    whole, _ = stopped(tmp_path, NOISE)
    release("2.0", RENAMED)
    branch = Engine.from_config(PLAIN, {"callbacks": [JITTER]}).train(parent="runs/t/v1")
    assert_identical(weights(branch), whole)


def test_a_component_that_is_renamed_with_no_alias_is_known_by_its_target(release, tmp_path):
    release("1.0")
    whole, sources = stopped(tmp_path, NOISE)
    release("2.0", {'"noise", ': '"jitter", '})
    with pytest.raises(ConfigError, match="no callback is called 'noise'"):
        train(*sources)
    assert_identical(weights(train(*sources, resume=True)), whole)


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("name", ["noise", "team/noise"])
def test_a_name_that_another_plugin_takes_later_still_means_the_first(release, tmp_path, name, is_recorded):
    release("1.0")
    whole, sources = stopped(tmp_path, NOISE)
    if not is_recorded:
        forget_components(Path("runs/t/v1"))
    release("1.0", code=giving("callbacks", 'Component("noise", "lightning.pytorch:Callback")'), name="acme")
    with pytest.raises(ConfigError, match="Write acme/noise or team/noise"):
        train(*sources)
    with pytest.raises(ConfigError, match="'noise' -> 'acme/noise'"):
        train(*with_first_callback(sources, "acme/noise"), resume=True)
    run = train(*with_first_callback(sources, NOISE | {"name": name}), resume=True)
    assert_identical(weights(run), whole)
    assert "test/loss" in run.test()


def test_a_missing_plugin_is_named_with_its_version_also_if_another_has_the_name(release, tmp_path, engine):
    release("1.0")
    sources = interrupted(tmp_path, PLAIN, callbacks=["noise"])
    release(None)
    missing = r"callback 'noise' of the plugin team 1\.0, which is not installed\. Install team==1\.0"
    with pytest.raises(ConfigError, match=missing):
        Run.open("runs/t").test()
    with pytest.raises(ConfigError, match=missing):
        train(*sources, resume=True)
    release("1.0", code=giving("callbacks", 'Component("noise", "lightning.pytorch:Callback")'), name="acme")
    with pytest.raises(ConfigError, match=missing):
        train(*sources, resume=True)
    assert "Install team==1.0" in json.loads(engine("list-plugins", "--run", "runs/t", "--json").out)["missing"][0]


def test_edited_code_of_a_plugin_is_named(release, tmp_path, caplog, engine):
    release("1.0")
    sources = interrupted(tmp_path, PLAIN, callbacks=["noise"])
    assert "as they were" in engine("list-plugins", "--run", "runs/t").out
    release("1.0", {"each.grad += ": "each.grad += 2 * "})
    assert "team.py" in engine("list-plugins", "--run", "runs/t").out
    train(*sources, resume=True)
    assert "files of the plugin team differ from those that trained the run" in caplog.text


def test_an_edited_module_that_a_plugin_imports_is_named(release, tmp_path, engine):
    release(None, code="FACTOR = 1", name="team_helper")
    release("1.0", code="import team_helper" + TEAM)
    interrupted(tmp_path, PLAIN, callbacks=["noise"])
    release(None, code="FACTOR = 2", name="team_helper")
    assert "team_helper.py" in engine("list-plugins", "--run", "runs/t").out


def test_another_value_from_a_new_validator_is_named(release, tmp_path, caplog):
    release("1.0")
    sources = interrupted(tmp_path, PLAIN, callbacks=[NOISE])
    halved = "from typing import Annotated\nfrom pydantic import AfterValidator" + TEAM
    release("2.0", {"scale: float": "scale: Annotated[float, AfterValidator(lambda x: x / 2)]"}, halved)
    train(*sources, resume=True)
    assert "gets other options than it had: scale: 0.1 -> 0.05" in caplog.text


def test_a_removed_option_does_not_count_if_it_had_its_default(release, tmp_path):
    release("1.0")
    whole, sources = stopped(tmp_path, {"name": "noise", "args": {"decay": 0.9}})
    release("2.0", {"    decay: float = 0.9\n": "", "decay, floor, limits):": "floor, limits, decay=0.9):"})
    assert_identical(weights(train(*with_first_callback(sources, "noise"), resume=True)), whole)


def test_a_script_needs_no_default_sampler_and_records_none(release):
    for name in ("team", "acme"):
        sampler = f'Component("{name}", "torch.utils.data:SequentialSampler", default=True)'
        release("1.0", code=giving("samplers", sampler), name=name)
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    attach(trainer, name="s", callbacks=["grad_norm"]).fit(models.Lit(), torch.utils.data.DataLoader(models.points()))
    run = Run.open("runs/s")
    assert ([each["name"] for each in run.components], run.record["plugins"]["acme"]) == (["grad_norm"], "1.0")


def test_a_wrapper_is_recorded_and_does_not_reach_a_run_that_has_begun(release, tmp_path):
    whole, sources = stopped(tmp_path)
    wrapper = """from trainrig import *
@hookimpl(wrapper=True)
def trainrig_optimizers():
    given = [each for group in (yield) for each in group]
    return [Component("sgd", "torch.optim:Adam") if each.name == "sgd" else each for each in given]
"""
    release("1.0", code=wrapper)
    assert_identical(weights(train(*sources, resume=True)), whole)
    swapped = component(train(*sources), "optimizer")
    assert (swapped["plugin"], swapped["target"]) == ("team", "torch.optim:Adam")


def test_a_default_that_comes_later_is_not_appended_to(release, tmp_path):
    whole = weights(train(PLAIN, "callbacks+=grad_norm"))
    train(PLAIN, "callbacks+=grad_norm", "max_epochs=1")
    release("1.0", {'"team:Shrink"': '"team:Shrink", default=True'})
    assert_identical(weights(train(PLAIN, "callbacks+=grad_norm", resume=True)), whole)


@pytest.mark.parametrize(
    ("kind", "target"), [("optimizer", "torch.optim:SGD"), ("sampler", "torch.utils.data:SequentialSampler")]
)
def test_two_defaults_are_an_error_where_one_is_needed(release, tmp_path, kind, target):
    config = {key: value for key, value in PLAIN.items() if key != "optimizer"}
    release("1.0", code=giving(f"{kind}s", f'Component("ours", "{target}", default=True)'))
    whole, sources = stopped(tmp_path, config=config)
    release("1.0", code=giving(f"{kind}s", f'Component("theirs", "{target}", default=True)'), name="acme")
    with pytest.raises(ConfigError, match=f"each the default {kind}.*{kind}=theirs or {kind}=ours"):
        train(*sources)
    run = train(*sources, resume=True)
    assert_identical(weights(run), whole)
    assert component(run, kind)["name"] == "ours"
    assert "test/loss" in run.test()
    assert train(*sources, f"{kind}=theirs").status == "finished"


def test_a_run_keeps_its_default_strategy(release):
    def strategy(*overrides, resumed=None):
        return resolve_hardware(as_trained(Engine.from_config(PLAIN, *overrides)._plan, resumed)).strategy.name

    run = train(PLAIN, "devices=2", "max_steps=1")
    launched = 'default=True, launcher="trainrig_ddp.launcher:launch"'
    half = f'Component("half", "lightning.pytorch.strategies:DDPStrategy", {launched})'
    release("1.0", code=giving("strategies", half), name="acme")
    with pytest.raises(ConfigError, match="strategy=half or strategy=ddp"):
        strategy("devices=2")
    assert (strategy(), strategy("devices=2", "strategy=half")) == ("single_device", "half")
    assert strategy("devices=2", resumed=run.folder) == component(run, "strategy")["name"] == "ddp"
    forget_components(run.folder)
    assert strategy("devices=2", resumed=run.folder) == "ddp"


def test_a_scripts_run_is_recorded_and_survives_an_upgrade(release, tmp_path, caplog):
    def fit(slot, **settings):
        seed_everything(0)
        model, fault = models.Lit(), zoo("Fault", fuse=str(tmp_path / "fuse"))
        loader = torch.utils.data.DataLoader(models.points(), 8, shuffle=True)
        trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        attach(trainer, callbacks=[slot, fault], checkpoint={"every_steps": 1}, **settings).fit(model, loader)
        return model.state_dict()

    release("1.0")
    whole = fit(NOISE, name="whole")
    models.arm(tmp_path / "fuse", 7, "raise")
    with pytest.raises(ArithmeticError):
        fit(NOISE, name="cut")
    release("2.0", RENAMED)
    release("1.0", code=giving("callbacks", 'Component("jitter", "lightning.pytorch:Callback")'), name="acme")
    torch.testing.assert_close(fit(JITTER, name="cut", resume=True), whole, rtol=0, atol=0)
    assert "plugin team 1.0, and this is 2.0" in caplog.text
    used = component(Run.open("runs/cut"), "callback")
    assert (used["name"], used["versions"]) == ("jitter", ["1.0", "2.0"])


SLOTS = """
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from trainrig import *

class Rate(Options):
    rate: float = 0.9

class Scaled(SingleDeviceStrategy):
    def __init__(self, device, rate):
        super().__init__(device)
        self.rate = rate
    def pre_backward(self, loss):
        loss.data.mul_(self.rate)

class Some(torch.utils.data.Sampler):
    def __init__(self, dataset, rate):
        self.count, self.epochs = int(len(dataset) * rate), 0
    def __len__(self):
        return self.count
    def __iter__(self):
        self.epochs += 1
        return iter(torch.arange(self.count).roll(self.epochs).tolist())

def decay(optimizer, rate):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, rate)

@hookimpl
def trainrig_strategies():
    return [Component("old", "team:Scaled", Rate)]
@hookimpl
def trainrig_samplers():
    return [Component("old", "team:Some", Rate)]
@hookimpl
def trainrig_schedulers():
    return [Component("old", "team:decay", Rate, interval="step")]
"""


def test_a_scripts_strategy_sampler_and_schedulers_survive_an_upgrade(release, tmp_path):
    def fit(slot, **settings):
        seed_everything(0)
        model, loader = models.Lit(), torch.utils.data.DataLoader(models.points(), 8)
        settings |= {"strategy": slot, "sampler": slot, "schedulers": [slot], "checkpoint": {"every_steps": 1}}
        trainer = Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        attach(trainer, callbacks=[zoo("Fault", fuse=str(tmp_path / "fuse"))], **settings).fit(model, loader)
        return model.state_dict()

    release("1.0", code=SLOTS)
    whole = fit("old", name="whole")
    models.arm(tmp_path / "fuse", 7, "raise")
    with pytest.raises(ArithmeticError):
        fit("old", name="cut")
    edits = {"= 0.9": "= 0.5", '"old"': '"new"', ", Rate": ', Rate, aliases=["old"]', "Some": "Few", "Scaled": "Damped"}
    release("2.0", edits, SLOTS)
    with pytest.raises(ConfigError, match="other settings"):
        fit({"name": "new", "args": {"rate": 0.5}}, name="cut", resume=True)
    torch.testing.assert_close(fit("new", name="cut", resume=True), whole, rtol=0, atol=0)
    used = {each["kind"]: (each["versions"], each["options"]) for each in Run.open("runs/cut").components[:3]}
    assert used == dict.fromkeys(("strategy", "sampler", "scheduler"), (["1.0", "2.0"], {"rate": 0.9}))
