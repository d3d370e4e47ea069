import json
import shutil
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from support import PLAIN, train
from trainrig import ConfigError, Engine, Run
from trainrig._config.tree import Node, Origin
from trainrig._config.yaml_reader import read_yaml

DEEP, VALUES, TEXT = "at most 32 levels", "at most 50,000 values", "at most 4,000,000 characters"
STAGES, KEY = "may inherit at most 200,000", "at most 1,000 characters"
MANY_STAGES = {"model": "torch.nn:Identity", "callbacks": ["ema"] * 2000, "stages": [{}] * 5000}
ALIASED_TEXT = f"[&a {'x' * 100_000}, {'*a, ' * 30_000}]"


def written(name, text):
    Path(name).write_text(text)
    return name


def bomb():
    value = [1]
    for _ in range(12):
        value = [value] * 9
    return value


FILES = {
    "text.yaml": (f"a: {ALIASED_TEXT}", TEXT),
    "aliased keys.yaml": (f"a: [&a {{{'k' * 900}: 1}}, {'*a, ' * 20_000}]", TEXT),
    "values.yaml": (f"b: [?x]\na: [{'1,' * 60_000}]", VALUES),
    "values.json": (json.dumps({"a": [1] * 60_000}), VALUES),
    "merges.yaml": ("a: " + "{<<: " * 2000 + "{}" + "}" * 2000, DEEP),
    "key.json": (json.dumps({"k" * 100_000: [1] * 40_000}), KEY),
    "dotted.json": (json.dumps({"trainer" + ".a" * 490: 1}), DEEP),
    "stages.yaml": (json.dumps(MANY_STAGES), STAGES),
    "stages.json": (json.dumps(MANY_STAGES), STAGES),
    "stages.toml": (f"callbacks = {['ema'] * 2000}\n" + "[[stages]]\n" * 5000, STAGES),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(monkeypatch, name):
    monkeypatch.delattr(YAML, "parse")  # The slow parser.
    text, limit = FILES[name]
    with pytest.raises(ConfigError, match=limit):
        Engine.from_config(written(name, text))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a." * 20_000 + "a = 1", DEEP),
        ("[" + "a." * 20_000 + "a]", DEEP),
        ("x = {" + "\"a\" . 'b'." * 5000 + "a = 1}", DEEP),
        (f"a = [{'1,' * 60_000}]", VALUES),
        ("".join(f"k{i}{'.a' * 29} = 1\n" for i in range(3000)), VALUES),
    ],
    ids=["key", "table", "quoted", "list", "tables"],
)
def test_toml_past_a_limit_is_never_parsed(monkeypatch, text, limit):
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(ConfigError, match=limit):
        Engine.from_config(written("c.toml", text))


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_and_commas_in_toml_text_do_not_count(quote):
    note = "a." * 100 + "," * 60_000
    text = f'# {note}\n[model]\nname = "a:b"\nargs.note = {quote}{note}{quote}\n'
    assert Engine.from_config(written("c.toml", text)).config["model"]["args"]["note"] == note


SOURCES = {
    "shared lists": ({"a": bomb()}, VALUES),
    "shared text": ({"a": ["x" * 100_000] * 30_000}, TEXT),
    "stages": (MANY_STAGES, STAGES),
    "override's key": ("a." * 20_000 + "a=1", DEEP),
    "override's key and value": ("a." * 20 + "a=" + "[" * 20 + "]" * 20, DEEP),
    "override's aliases": (f"a={ALIASED_TEXT}", TEXT),
    "override's size": ("a=" + "x" * 300_000, "at most 256 KiB"),
    "override's stages": (f"stages=[{'{},' * 40_000}]", STAGES),
    "variables": ({"model": {"args": {"a": "${env:LONG}" * 100}}}, TEXT),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_mapping_or_override_past_a_limit_is_refused(monkeypatch, name):
    monkeypatch.setenv("LONG", "x" * 100_000)
    source, limit = SOURCES[name]
    with pytest.raises(ConfigError, match=limit):
        Engine.from_config(PLAIN, source)


@pytest.mark.parametrize(
    "config",
    [
        lambda n: {"model": {"name": "a:b", "args": {"weights": [0.5] * n}}},
        lambda n: {"model": "a:b", "freeze": [1] * n},
        lambda n: {"model": "a:b", "callbacks": ["timer"] * n},
        lambda n: {"model": "a:b", "stages": [{}] * n},
    ],
    ids=["numbers", "errors", "callbacks", "stages"],
)
def test_twice_the_config_is_twice_the_work(monkeypatch, config):
    children, visited = Node.children, []

    def counted(node):
        found = children(node)
        visited.append(1 + len(found) * isinstance(node.value, list))
        return found

    def work(n):
        visited.clear()
        try:
            Engine.from_config(config(n))
        except ConfigError as error:
            assert len(error.problems) == n
        return sum(visited)

    monkeypatch.setattr(Node, "children", counted)
    assert work(400) < 2.1 * work(200)


PIECES = [*"[]{},:?-#&*!|>'\"%@ \n\ta1.", ": ", ", ", "\n  ", "\n- ", "&a ", "*a", "a:b"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_text_in_a_list_is_read_as_yaml_1_2(text):
    for item in ("?x", "a:b", ":x", "&a:b c", json.dumps(text)):
        assert read_yaml(f"[{item}]", Origin("c", Path())).plain() == YAML(typ="safe", pure=True).load(f"[{item}]")


def named_net(names):
    import torch

    from zoo import Net

    return torch.nn.Sequential(Net())


def test_a_recorded_config_that_outgrew_the_limits_is_still_used(engine):
    deep = 1
    for _ in range(31):
        deep = [deep]
    layers = [
        PLAIN,
        {"model": {"_target_": f"{__name__}.named_net", "names": {"deep": deep[0][0]}}},
        {"model": {"args": {"names": {"a": ["x" * 60] * 5000}}}},
        {"model": {"args": {"names": {"b": [0] * 46_000}}}},
    ]
    recorded = train(*layers, "max_epochs=1").folder / "config.yaml"
    assert recorded.stat().st_size > 256 * 1024
    resumed = train(*layers, resume=True)
    assert "test/loss" in Run.open(resumed.folder).test()
    assert "finished" in engine("runs").out
    with pytest.raises(ConfigError, match="at most 256 KiB"):
        Engine.from_config(shutil.copy(recorded, "copy.yaml"))


def test_aliases_in_a_run_folder_are_still_counted():
    written("run.json", "{}")
    with pytest.raises(ConfigError, match="at most"):
        Engine.from_config(written("config.yaml", f"a: {ALIASED_TEXT}"))


def test_a_sweep_over_very_many_values_is_checked_in_few_runs_or_refused():
    from trainrig_sweep._options import Range
    from trainrig_sweep._space import Space

    keys = {f"k{index}": list(range(2000)) for index in range(99)} | {"lr": Range(low=0.1, high=1.0)}
    corners = Space("sweep.parameters", keys).corners()
    assert [point["k7"] for point in corners] == list(range(2000))
    with pytest.raises(ConfigError, match="at most 100 keys"):
        Space("sweep.parameters", keys | {"more": [1]})
