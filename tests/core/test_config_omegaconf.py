"""OmegaConf's references, variables, `???` and attributes, with OmegaConf itself as the oracle."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import DictConfig, OmegaConf

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, train, weights
from trainrig import ConfigError, Engine, Run
from trainrig._config import interpolations, key_lookup
from trainrig._config.record import as_yaml

HYDRA = """
x-sizes: {small: 8, large: 64}
x-unused: ${hydra:runtime.output_dir}
x-open: ???
seed: null
data: {_target_: a.Data, batch_size: 4}
optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.5}
trainer: {_target_: lightning.pytorch.Trainer, max_epochs: 3, accumulate_grad_batches: 1, strategy: ddp_spawn}
model:
  _target_: a.Model
  name: resnet
  widths: [1, 2]
  part: {a: 1, b: "${.a}", c: "${..name}"}
  value: VALUE
"""


def write(text):
    Path("c.yaml").write_text(text)
    return "c.yaml"


def arguments(text, *overrides):
    return Engine.from_config(write(text), *overrides)._plan.model.args.plain()


def refusal(*sources):
    with pytest.raises(ConfigError) as refused:
        Engine.from_config(*sources).check(batches=False)
    return str(refused.value)


@pytest.mark.parametrize(
    "value",
    [
        *("${data.batch_size}", "${model.name}", "${.name}-${.widths[1]}-${seed}", "${model.part}", "${optimizer}"),
        *("${trainer.max_epochs}", "${trainer.accumulate_grad_batches}", "${trainer.strategy}", "${seed}"),
        *("${oc.env:SIZE}", "${oc.env:ABSENT,32}", "${oc.env:ABSENT,null}", "${oc.env:ABSENT,'a,b'}/c"),
        *("${oc.env:ABSENT,${oc.env:SIZE,x}}", "${oc.env:ABSENT,${oc.env:GONE,${.name}}}", "${x-sizes.${oc.env:SIZE}}"),
        *("${oc.decode:${oc.env:GPUS}}", "${oc.decode:${oc.env:ABSENT,1e-3}}", "${oc.decode:${oc.env:SIZE}}"),
        *("${oc.select:a.b,7}", "${oc.select:x-open,7}", "${oc.select:.name,7}", r"\${kept} ${.name}", "a ${.widths}"),
    ],
)
def test_a_value_is_what_omegaconf_makes_of_it(monkeypatch, value):
    monkeypatch.setenv("SIZE", "large")
    monkeypatch.setenv("GPUS", "[0, 1]")
    text = HYDRA.replace("VALUE", json.dumps(value))
    expected = OmegaConf.to_container(OmegaConf.create(text).model, resolve=True)
    found = arguments(text)
    assert (found["value"], found["part"]) == (expected["value"], expected["part"])


CLI = """
seed_everything: ${oc.env:ABSENT,7}
ckpt_path: ${oc.env:ABSENT,null}
trainer:
  max_epochs: 3
  devices: ${oc.env:GPUS,1}
  strategy: ${model.init_args.way}
model:
  class_path: a.Model
  init_args:
    way: ddp_find_unused_parameters_true
    steps: ${trainer.max_epochs}
    size: ${data.init_args.size}
    cache_dir: ${HOME}/cache
data: {class_path: a.Data, init_args: {size: 4}}
"""


@pytest.mark.parametrize(
    "overrides", [("trainer.max_epochs=5", "data.init_args.size=6"), ("max_epochs=5", "data.size=6")]
)
def test_a_lightning_cli_files_references_follow_overrides_in_either_spelling(monkeypatch, overrides):
    monkeypatch.setenv("GPUS", "0,1")
    config = Engine.from_config(write(CLI), *overrides).config
    assert [config["model"]["args"][key] for key in ("steps", "size", "cache_dir")] == [5, 6, "${HOME}/cache"]
    assert (config["seed"], config["devices"]) == (7, [0, 1])
    assert config["strategy"] == {"name": "ddp", "args": {"find_unused_parameters": True}}


def test_a_section_that_got_the_prefix_keeps_its_references():
    assert arguments(HYDRA.replace("VALUE", "${sizes.small}"))["value"] == 8


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("${data.batch_sise}", "c.yaml:14: model.value: the config has no key 'data.batch_sise'. Did you mean"),
        ("${oc.env:ABSENT}", "c.yaml:14: model.value: the environment variable ABSENT is not set"),
        ("a${.value}", "c.yaml:14: model.value: this makes a cycle"),
        ("${a.b", "c.yaml:14: model.value: OmegaConf cannot read this"),
        ("${now:%H}", "c.yaml:14: model.value: this needs the resolver 'now'"),
        ("${x-unused}/checkpoints", "c.yaml:14: model.value: this needs ${hydra:runtime.output_dir}"),
        ("???", "c.yaml:14: model.value: ??? stands for a value that must be given. Add model.value=VALUE"),
        ("a-${x-open}", "c.yaml:4: x-open: ??? stands for"),
        ("{dirpath: None/checkpoints}", "c.yaml:14: model.value.dirpath: this starts with None"),
        ("${a:" * 2000 + "}" * 2000, "nest too deep"),
    ],
    ids=lambda each: each[:20],
)
def test_a_mistake_has_its_file_and_line(value, words):
    assert words in refusal(write(HYDRA.replace("VALUE", value)))


def test_a_missing_value_is_given_by_any_layer():
    text = HYDRA.replace("VALUE", "???")
    assert arguments(text, "model.value=3", "model.name=???").items() >= {"value": 3, "name": "resnet"}.items()
    assert arguments(text, r"model.value=\???")["value"] == "???"


def test_references_that_double_are_refused():
    levels = "".join(f"x-{i}: '{f'${{x-{i + 1}}}' * 9}'\n" for i in range(15))
    assert "4,000,000 characters" in refusal(write(HYDRA.replace("VALUE", "${x-0}") + levels + "x-15: a\n"))


def test_reading_a_large_value_again_and_again_is_refused():
    uses = json.dumps(["${oc.dict.keys:x-big}"] * 100)
    assert "at most 50,000 values" in refusal(write(HYDRA.replace("VALUE", uses) + f"x-big: {{a: {[0] * 1000}}}\n"))


def test_too_many_references_never_reach_the_slow_parser(monkeypatch):
    monkeypatch.delattr(interpolations, "_parsed")
    many = json.dumps([f"${{oc.env:A{index},1}}" for index in range(5000)])
    assert "at most 50,000 characters" in refusal(write(HYDRA.replace("VALUE", many)))


def test_a_lists_names_are_gathered_once(monkeypatch):
    counter, calls = key_lookup.Counter, []
    monkeypatch.setattr(key_lookup, "Counter", lambda names: calls.append(1) or counter(names))
    uses = [f"${{config:x-l.n{index}.v}}" for index in range(50)]
    config = {
        "x-l": [{"name": f"n{index}", "v": index} for index in range(50)],
        "model": {"_target_": "a.b", "v": uses},
    }
    assert (Engine.from_config(config).config["model"]["args"]["v"], len(calls)) == (list(range(50)), 1)


def test_all_files_together_have_a_limit():
    assert "at most 100,000 values" in refusal(*({f"x-{index}": [0] * 40_000} for index in range(3)))


def test_omegaconf_is_imported_only_for_its_syntax_and_gets_no_resolver():
    code = f"""
import sys, trainrig
trainrig.Engine.from_config({{"model": "a:b", "name": "${{config:model.name}}"}})
assert "omegaconf" not in sys.modules
trainrig.Engine.from_config({write(CLI)!r})
assert not any(map(sys.modules["omegaconf"].OmegaConf.has_resolver, ("env", "config", "hydra")))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


class Reader(models.Lit):
    def __init__(self, encoder, options: dict, part=None):
        super().__init__()
        self.save_hyperparameters(ignore="part")
        self.got = encoder.width, encoder.layers[0].note, options.a.b
        self.kinds = type(encoder), isinstance(options, dict), type(part)


def passed(value):
    return value


def test_a_targets_mappings_have_attributes_also_in_the_recorded_run():
    model = {"_target_": f"{__name__}.Reader", "encoder": {"width": 3, "layers": [{"note": r"\${x"}]}}
    model |= {"options": {"a": {"b": 1}}, "part": {"_target_": f"{__name__}.passed", "_convert_": "all", "value": {}}}
    run = Run.open(train(LIT | {"model": model}).folder)
    loaded = run.load_model()
    assert (loaded.got, loaded.kinds) == ((3, "${x", 1), (DictConfig, True, dict))
    assert checkpoint(run)["hyper_parameters"]["options"] == {"a": {"b": 1}}
    assert Reader.load_from_checkpoint(run.folder / "checkpoints/last.ckpt").got == loaded.got


def net(**settings):
    return models.Net()


def test_a_run_that_recorded_no_conversion_and_an_unknown_null_resumes():
    config = PLAIN | {"model": {"_target_": f"{__name__}.net", "part": {"a": 1}}}
    run = train(config, "max_epochs=1")
    before = run.config | {"checkpoint": {"moniter": None}}
    del before["model"]["args"]["_convert_"]
    for name in ("config.yaml", ".config.yaml"):
        (run.folder / name).write_text(as_yaml(before))
    Run.open(run.folder).load_model()
    assert_identical(weights(train(config, resume=True)), weights(train(config)))


def test_what_a_hydra_template_has_for_its_script_is_named():
    text = HYDRA.replace("VALUE", "1")
    assert "rename it to x-test" in refusal(write(text + "test: true\nckpt_path: null\n"))
    entries = "loggers:\n  csv: {_target_: a.B}\n  wandb: {group: a}\n"
    assert "c.yaml:17: loggers.wandb: this entry has no _target_" in refusal(write(text + entries))


@pytest.mark.parametrize("base", [PLAIN, LIT | {"seed_everything": 1, "seed": None}], ids=["ours", "LightningCLI"])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("max_epoch=null", "Did you mean 'max_epochs'"),
        ("checkpoint.moniter=null", "Did you mean 'monitor'"),
        ("checkpoint={monitor:val/loss}", "a space after the colon"),
        ("model.args={hidden:4}", "a space after the colon"),
        ("optimizer={name: sgd, args: {momentun: null}}", "Did you mean 'momentum'"),
        ("optimizer={name: sgd, groups: [{match: a, lr_mul: null}]}", "Did you mean 'lr_mult'"),
        ("stages=[{checkpoint: {topk: null}}]", "Did you mean 'top_k'"),
        ("callbacks=[{name: timer, arg: null}]", "Did you mean 'args'"),
        ("trainer.gradient_clip_vall=null", "Did you mean 'gradient_clip_val'"),
    ],
)
def test_a_misspelt_key_is_refused_though_it_is_null(base, mistake, words):
    assert words in refusal(base, mistake)


def test_a_misspelt_entry_cannot_be_removed():
    assert "Did you mean 'accuracy'" in refusal(PLAIN, "metrics.acuracy=null")


@pytest.mark.parametrize(("wrong", "right"), [("x-widht", "x-width"), ("x-paths.dataa", "x-paths.data")])
def test_an_override_that_nearly_names_an_x_key_is_refused(wrong, right):
    config = {"model": {"name": "torch.nn:Identity", "args": {"a": "${config:x-width}", "b": "${config:x-paths}"}}}
    config |= {"x-width": 1, "x-paths": {"data": 1}}
    with pytest.raises(ConfigError, match=f"Did you mean '{right.rpartition('.')[2]}'"):
        Engine.from_config(config, f"{wrong}=2")
    assert Engine.from_config(config, f"{right}=2", "x-note=free").config != Engine.from_config(config).config
    assert (
        Engine.from_config(config, f"{wrong}=2", f"model.args.a=${{config:{wrong}}}").config["model"]["args"]["a"] == 2
    )
