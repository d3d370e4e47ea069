import json
import os
import subprocess
import sys

import pytest

from support import PLAIN
from trainrig import ConfigError, Engine, testing

GREET = """
def greet(who: str, times: int = 1):
    '''Greets at length.'''
    errors = {"config": ConfigError("bad [b]usage"), "failed": RunFailed("it broke"), "stopped": Interrupted(15)}
    if who in errors:
        raise errors[who]
    print(f"{__name__}: " + f"hello {who} " * times)
"""


def giving(name, target):
    return f"\n@hookimpl\ndef trainrig_commands():\n    return Command({name!r}, {target!r}, 'Says [b]hello')\n"


@pytest.fixture
def greeter(install):
    return lambda plugin, name="greet": install(plugin, GREET + giving(name, f"plugin_{plugin}:greet"))


def rows(engine, *flags):
    return {row["name"]: row for row in json.loads(engine("list-plugins", "--json", *flags).out)}


def test_a_plugins_command_runs_and_shows_in_help_and_listings(engine, greeter):
    greeter("a")
    done = engine("greet", "you", "--times", 2)
    assert (done.status, done.out) == (0, "plugin_a: hello you hello you \n")
    assert "Says [b]hello" in engine("--help").out
    for shown in (engine("greet", "--help").out, engine("describe", "greet").out):
        assert all(part in shown for part in ("Usage: engine greet", "--times", "Greets at length."))
    assert "Did you mean 'greet'?" in engine("gret").err
    commands = {name: row["commands"] for name, row in rows(engine, "--kind", "command").items()}
    assert (commands.keys(), commands["a"]) == (
        {"core", "a", "export", "slurm", "sweep"},
        [{"name": "greet", "summary": "Says [b]hello"}],
    )
    assert "command    greet" in engine("list-plugins").out


@pytest.mark.parametrize(
    ("who", "status", "message"),
    [("config", 2, "bad [b]usage"), ("failed", 1, "it broke"), ("stopped", 143, "SIGTERM")],
)
def test_its_errors_give_our_exit_statuses(engine, greeter, who, status, message):
    greeter("a")
    done = engine("greet", who)
    assert (done.status, message in done.err) == (status, True)


def test_help_imports_no_target_and_our_own_commands_look_for_no_plugin(install):
    site = install("heavy", giving("heavy", "torch:manual_seed"))

    def run(*arguments):
        code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import trainrig.__main__"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()

    assert {"heavy", "plugin_heavy", "torch"} & set(run("--help")) == {"heavy", "plugin_heavy"}
    assert "plugin_heavy" not in run("train", "--help")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent:main", "cannot import absent"),
        ("plugin_bad:nothing", "has no 'nothing'"),
        ("raising:main", "ZeroDivisionError"),
        ("math:pi", "where a function is needed"),
        ("plugin_bad:odd", "Thing"),
    ],
)
def test_a_broken_target_gives_a_message(engine, install, target, cause):
    site = install("bad", "def odd(thing: 'Thing'): ..." + giving("bad", target))
    (site / "raising.py").write_text("1 / 0")
    done = engine("bad")
    assert (done.status, "of the plugin bad is broken" in done.err, cause in done.err) == (2, True, True), done
    assert (engine("--help").status, rows(engine, "--check", "--kind", "command")["bad"]["status"]) == (0, "broken")


def test_the_command_of_a_plugin_that_does_not_load_says_so(engine, install):
    install("greet", "1 / 0")
    assert "The plugin greet is broken: ZeroDivisionError" in engine("greet").err


def test_two_plugins_that_give_one_command_clash(engine, greeter):
    greeter("a")
    greeter("b")
    done = engine("greet", "you")
    assert (done.status, "plugins a and b" in done.err, "engine a/greet or engine b/greet" in done.err) == (2, 1, 1)
    assert engine("b/greet", "you").out.startswith("plugin_b")
    assert "also given by b: write engine a/greet" in rows(engine)["a"]["detail"]
    assert "a/greet" in engine("--help").out


def test_a_plugin_cannot_take_one_of_our_commands(engine, greeter):
    greeter("a", "runs")
    assert "There are no runs" in engine("runs", ".").out
    assert "List and compare the runs" in engine("--help").out
    assert "the engine's own: write engine a/runs" in rows(engine)["a"]["detail"]
    assert engine("a/runs", "you").out.startswith("plugin_a")
    assert engine("new-plugin", "train", "--kind", "command").status == 2


def test_a_configs_own_plugin_is_told_that_its_command_cannot_work(tmp_path):
    (tmp_path / "mine.py").write_text("from trainrig import *" + giving("greet", "mine.py:greet"))
    with pytest.raises(ConfigError, match=r"plugins: mine is incompatible.*Move it to an installed plugin"):
        Engine.from_config(PLAIN, "plugins=[mine.py]")


def test_the_check_runs_the_command(greeter, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(greeter("a")), *sys.path]))
    assert "hello you" in testing.check_command("greet", "you")
    with pytest.raises(AssertionError, match="exits with 1"):
        testing.check_command("greet", "failed")
