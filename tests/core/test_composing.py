"""`extends`, `${config:...}` and `+=`."""

import pickle
from pathlib import Path

import pytest

from support import PLAIN, train
from trainrig import ConfigError, Engine, Run

MODEL = "model: torch.nn:Identity\n"


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/") + ".yaml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def config(*sources):
    return Engine.from_config(*sources).config


def refusal(*sources):
    with pytest.raises(ConfigError) as refused:
        Engine.from_config(*sources)
    return str(refused.value)


def test_extends_gives_what_naming_the_files_in_order_gives():
    own = "optimizer: {args: {lr: 0.5}}\nname: x\n"
    write(a=MODEL + "max_epochs: 3\noptimizer: {name: sgd, args: {momentum: 0.9}}\n", b="max_epochs: 4\n", own=own)
    write(c="extends: [a.yaml, b.yaml]\n" + own)
    assert config("c.yaml") == config("a.yaml", "b.yaml", "own.yaml")
    assert config("c.yaml")["max_epochs"] == 4


def test_an_extended_file_keeps_its_own_folder_and_gives_no_name(tmp_path):
    write(shared__base="model: net.py:Net\n", here__wide="extends: ../shared/base.yaml\n")
    Path("shared/net.py").write_text("from torch.nn import Identity as Net\n")
    found = config("here/wide.yaml")
    assert (found["model"]["name"], found["name"]) == (f"{tmp_path}/shared/net.py:Net", "wide")


def test_a_base_that_two_files_share_does_not_undo_the_first():
    write(base=MODEL + "max_epochs: 1\n", a="extends: base.yaml\nmax_epochs: 2\n", b="extends: base.yaml\nseed: 1\n")
    assert config("a.yaml", "b.yaml")["max_epochs"] == 2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"c": "extends: a.yaml\n", "a": MODEL + "max_epoch: 3\n"}, "a.yaml:2: max_epoch"),
        ({"c": MODEL + "extends: nowhere.yaml\n"}, "c.yaml:2: extends: there is no file"),
        ({"c": MODEL + "extends: c.yaml\n"}, "cycle: c.yaml extends c.yaml"),
        ({"c": "extends: a.yaml\n", "a": "\nextends: [c.yaml]\n"}, "a.yaml:2: extends[0]: this makes a cycle"),
        ({"c": "extends: {a: b}\n"}, "should be a file"),
        ({"c": "extends: f0.yaml\n"} | {f"f{i}": f"extends: f{i + 1}.yaml\n" for i in range(40)}, "at most 32"),
        ({"c": MODEL + "max_epochs: ${config:max_step}\nmax_steps: 3\n"}, "Did you mean 'max_steps'"),
        ({"c": MODEL + "seed: ${config:max_steps}\nmax_steps: ${config:seed}\n"}, "seed needs max_steps needs seed"),
        ({"c": MODEL + "x-a: {b: '${config:x-a}'}\n"}, "c.yaml:2: x-a.b: this makes a cycle"),
        ({"c": MODEL + "x-a: [1]\nname: a${config:x-a}\n"}, "c.yaml:3: name: x-a is no word or number"),
        ({"c": MODEL + "x-n: many\nmax_epochs: ${config:x-n}\n"}, "c.yaml:2: max_epochs"),
        ({"c": MODEL + "data: {batch_size: ${config:seed}}\n"}, "needs quotes around ${...}"),
        ({"c": MODEL + "x-n: 3\nmax_epochs: ${x-n}\n"}, "write ${config:x-n}"),
    ],
)
def test_a_mistake_is_named_where_it_was_written(files, words):
    write(**files)
    assert words in refusal("c.yaml")


def test_references_that_multiply_are_refused():
    levels = [f"x-{i}: [{', '.join([repr(f'${{config:x-{i + 1}}}')] * 9)}]\n" for i in range(15)]
    write(c=MODEL + "".join(levels) + "x-15: 1\n")
    assert "values" in refusal("c.yaml")


def test_a_reference_has_the_final_value_and_its_type():
    write(
        c="x-sizes: [1, 2]\nmax_epochs: 3\nname: e${config:max_epochs}-${config:model.args.b[1]}\n"
        "model:\n  name: torch.nn:Identity\n  args:\n    a: ${config:max_epochs}\n    b: ${config:x-sizes}\n"
        "    c: ${HOME} ${a.b}\n"
    )
    found = config("c.yaml", "max_epochs=7", "x-sizes+=3")
    assert found["model"]["args"] == {"a": 7, "b": [1, 2, 3], "c": "${HOME} ${a.b}"}
    assert found["name"] == "e7-2"


def test_an_override_merges_over_a_copy_and_leaves_its_source():
    data = {"data": {"test": "${config:data.val}"}}
    found = config(PLAIN, data, "data.test.args.seed=9", "data.val.args.n=5")["data"]
    assert (found["val"]["args"], found["test"]["args"]) == ({"n": 5, "seed": 1}, {"n": 5, "seed": 9})


def test_a_literal_that_names_a_key_stays_text_with_a_hint(caplog):
    write(c="max_epochs: 3\nmodel:\n  name: torch.nn:Identity\n  args:\n    a: ${max_epochs}\n    b: ${other}\n")
    assert config("c.yaml")["model"]["args"] == {"a": "${max_epochs}", "b": "${other}"}
    assert caplog.messages == [
        "c.yaml:5: model.args.a: ${max_epochs} stays text. For that key's value, write ${config:max_epochs}."
    ]


def names(slots):
    return [slot["name"] for slot in slots]


def test_append_adds_to_the_list_that_would_be_used():
    write(c=MODEL + "callbacks: [timer]\nstages: [{name: a}, {name: b}]\n")
    found = config("c.yaml", "callbacks+=grad_norm", "stages.b.callbacks+=ema", "freeze+=[a, b]", "loggers+=csv")
    assert names(found["callbacks"]) == ["timer", "grad_norm"]
    assert names(found["stages"][1]["callbacks"]) == ["timer", "grad_norm", "ema"]
    assert found["freeze"] == ["a", "b"]
    assert config(PLAIN, "recompute+=blocks.*")["recompute"] == ["blocks.*"]
    assert names(found["loggers"]) == ["tensorboard", "csv"]
    assert names(config(PLAIN, "stages+={name: more}")["stages"]) == ["main", "more"]


@pytest.mark.parametrize(
    ("override", "words"),
    [("max_epochs+=1", "this is none"), ("model.args.sizes+=1", "no list here"), ("extends=a.yaml", "only a file")],
)
def test_an_append_needs_a_list(override, words):
    assert words in refusal(PLAIN, override)


def test_a_run_records_values_so_that_it_needs_none_of_the_files(config_file):
    write(c=f"extends: {config_file}\nx-width: 4\nmodel:\n  args:\n    hidden: ${{config:x-width}}\n")
    run = train("c.yaml", "callbacks+=grad_norm")
    config_file.unlink()
    assert "extends" not in run.config
    assert Run.open(run.folder).load_model().head.in_features == 4


def test_further_overrides_go_over_the_files_as_they_were_read():
    write(c=MODEL + "max_epochs: 3\nmax_steps: ${config:max_epochs}\n")
    first = Engine.from_config("c.yaml")
    Path("c.yaml").unlink()
    second = pickle.loads(pickle.dumps(first)).with_overrides("max_epochs=5")
    assert (first.config["max_steps"], second.config["max_steps"]) == (3, 5)
    assert first.with_overrides("loggers=[]").differences(first.config) == []
    assert any("max_epochs" in line for line in second.differences(first.config))


@pytest.mark.parametrize(
    ("value", "referring", "literal"),
    [
        ("sgd", "optimizer: {name: '${config:x-v}'}", "optimizer: {name: sgd}"),
        ("adam", "optimizer: {name: '${config:x-v}'}", "optimizer: {name: adam}"),
        ("sgd", "optimizer: ${config:x-v}", "optimizer: sgd"),
        ("{args: {momentum: 0.5}}", "optimizer: ${config:x-v}", "optimizer: {args: {momentum: 0.5}}"),
        ("{batch_size: 2}", "data: ${config:x-v}", "data: {batch_size: 2}"),
    ],
)
@pytest.mark.parametrize("overrides", [[], ["optimizer.name=sgd"]])
def test_a_reference_merges_as_its_value_would(value, referring, literal, overrides):
    write(referring=f"x-v: {value}\n{referring}\n", literal=literal)
    assert config(PLAIN, "referring.yaml", *overrides) == config(PLAIN, "literal.yaml", *overrides)


def test_a_reference_to_a_merged_reference_has_all_of_it():
    write(both="x-v: sgd\noptimizer: ${config:x-v}\nstages: [{optimizer: '${config:optimizer}'}]\n")
    assert config(PLAIN, "both.yaml")["stages"][0]["optimizer"] == PLAIN["optimizer"]


def test_the_last_named_callback_can_be_removed():
    write(named=MODEL + "callbacks: {bar: {_target_: lightning.pytorch.callbacks.RichProgressBar}}\n")
    assert config("named.yaml", "callbacks.bar=null")["callbacks"] == []
