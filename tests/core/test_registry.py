import json
import os
import subprocess
import sys

import pytest

from support import PLAIN, train
from trainrig import ConfigError, Engine


def giving(name, hook="trainrig_callbacks", extra=""):
    return f"@hookimpl\ndef {hook}():\n    return [Component({name!r}, 'lightning.pytorch:Callback'{extra})]\n"


BAD = {
    "raises": ("raise RuntimeError('no [bold]luck')", "broken", "RuntimeError: no [bold]luck"),
    "exits": ("import sys; print('bye'); sys.exit(3)", "broken", "sys.exit(3)"),
    "future": ("API_VERSION = 2\n" + giving("x"), "incompatible", "API_VERSION 2"),
    "misspelt": (giving("x", "trainrig_calbacks"), "incompatible", "Did you mean 'trainrig_callbacks'?"),
    "argument": (giving("x").replace("()", "(config)"), "incompatible", "config"),
    "undecorated": (giving("x").removeprefix("@hookimpl"), "broken", "lacks the @hookimpl"),
    "lazy": ("@hookimpl\ndef trainrig_loggers():\n    yield 1 / 0", "broken", "ZeroDivisionError"),
    "strings": ("@hookimpl\ndef trainrig_loggers():\n    return ['x']", "broken", "must return Components"),
    "needy": (giving("needy", extra=", requires=['no_such_module']"), "unavailable", "no_such_module"),
    "clash_a": (giving("same"), "ok", "also given by clash_b"),
    "clash_b": (giving("same"), "ok", "also given by clash_a"),
}


@pytest.fixture
def bad_plugins(install):
    return [install(name, code) for name, (code, _, _) in BAD.items()][-1]


def test_the_listing_explains_each_bad_plugin(engine, bad_plugins):
    rows = {row["name"]: row for row in json.loads(engine("list-plugins", "--json").out)}
    text = engine("list-plugins")
    assert list(rows) == ["core", *sorted(set(rows) - {"core"})]
    for name, (_, status, detail) in BAD.items():
        assert (rows[name]["status"], detail in rows[name]["detail"], detail in text.out) == (
            status,
            True,
            True,
        ), name
    assert rows["clash_a"] | {"detail": ""} == {
        "name": "clash_a",
        "distribution": "plugin-clash_a",
        "version": "1.2",
        "status": "ok",
        "detail": "",
        "components": [{"kind": "callback", "name": "same", "summary": ""}],
    }


def test_a_bad_plugin_fails_only_the_runs_that_ask_for_it(bad_plugins):
    assert train(PLAIN, "callbacks=[clash_b/same]").status == "finished"
    for name, message in (
        ("same", "clash_a/same or clash_b/same"),
        ("raises", "is broken"),
        ("needy", "no_such_module"),
    ):
        with pytest.raises(ConfigError, match=message):
            Engine.from_config(PLAIN, f"callbacks=[{name}]")


def test_help_listing_and_config_import_neither_torch_nor_lightning(bad_plugins, config_file):
    for command in (
        ["--help"],
        ["list-plugins"],
        ["describe", "balance"],
        ["config", config_file],
        ["runs", "."],
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "trainrig", *command],
            capture_output=True,
            text=True,
            check=True,
            env=os.environ | {"PYTHONPATH": str(bad_plugins)},
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "pluggy" in imported
        assert not imported & {"torch", "lightning", "numpy"}


def test_a_disabled_plugin_is_not_imported(engine, install, monkeypatch, tmp_path):
    install("loud", "open('imported', 'w')")
    monkeypatch.setenv("TRAINRIG_DISABLE_PLUGINS", "loud, ddp")
    rows = {row["name"]: row["status"] for row in json.loads(engine("list-plugins", "--json").out)}
    assert (rows["loud"], rows["ddp"], (tmp_path / "imported").exists()) == ("disabled", "disabled", False)
    with pytest.raises(ConfigError, match="trainrig-ddp, which is disabled"):
        train(PLAIN, "devices=2")


def test_check_imports_every_target(engine, install):
    assert engine("list-plugins", "--check").status == 0
    install("hollow", giving("x").replace("Callback", "Nothing"))
    done = engine("list-plugins", "--check", "--kind", "callback")
    assert (done.status, "hollow (plugin-hollow 1.2): broken" in done.out, "sampler" in done.out) == (
        1,
        True,
        False,
    )


def test_a_local_plugin_gets_supplied_values_and_paths(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "mine.py").write_text(
        "from pathlib import Path\nfrom trainrig import *\n"
        "class Where(Options):\n    file: Path\n"
        "def make(run, file):\n"
        "    import lightning\n    file.write_text(f'{run.version} {run.seed}')\n    return lightning.Callback()\n"
        "@hookimpl\ndef trainrig_callbacks():\n    return [Component('note', 'mine.py:make', Where)]\n"
    )
    (tmp_path / "sub" / "c.yaml").write_text("plugins: [mine.py]\ncallbacks: [{name: note, args: {file: note.txt}}]\n")
    run = train(PLAIN, "sub/c.yaml")
    assert (tmp_path / "sub" / "note.txt").read_text() == "v0 3"
    assert list(run.folder.glob("source/**/mine.py"))


def test_describe_shows_options_defaults_and_a_snippet(engine):
    shown = engine("describe", "step").out
    assert "gamma" in shown
    assert "0.1" in shown
    assert "- {name: step, args: {step_size: ...}}" in shown
    assert "momentum_decay" in engine("describe", "nadam").out
    missing = engine("describe", "early_stoping")
    assert (missing.status, "Did you mean 'early_stopping'?" in missing.err) == (2, True)


def test_the_catalogue_of_install_hints_matches_the_plugins(engine):
    from trainrig._registry.catalogue import PROVIDERS

    rows = [row for row in json.loads(engine("list-plugins", "--json").out) if row["name"] != "core"]
    given = {(each["kind"], each["name"]): row["name"] for row in rows for each in row["components"]}
    for kind in ("command", "section", "storage"):
        given |= {(kind, each["name"]): row["name"] for row in rows for each in row.get(f"{kind}s", ())}
    assert given == PROVIDERS
