import json

import jsonschema
import pytest

from support import PLAIN, record, train
from trainrig import ConfigError, Engine, Run, testing

OPTIONS = """
import json
from pathlib import Path

class Limits(Options):
    hours: int = 1

class Notes(Options):
    author: str
    times: int = 1
    file: Path | None = None
    token: str | None = None
    limits: Limits = Limits()

@hookimpl
def trainrig_run_started(run):
    Path("heard.json").write_text(json.dumps(run.config.get("notes")))
"""
SPY = """
import json, lightning
def spy(run):
    open("seen.json", "w").write(json.dumps(run.config["notes"]))
    return lightning.Callback()
"""


def giving(name):
    return f"{OPTIONS}\n@hookimpl\ndef trainrig_sections():\n    return [Section({name!r}, Notes, 'Who ran it')]\n"


@pytest.fixture(autouse=True)
def _notes(install):
    install("notes", giving("notes"))


def problems(*sources):
    with pytest.raises(ConfigError) as refusal:
        Engine.from_config(PLAIN, *sources)
    return refusal.value.problems


def rows(engine, *flags):
    return {row["name"]: row for row in json.loads(engine("list-plugins", "--json", *flags).out)}


def test_it_is_typed_anchored_and_recorded_without_its_secrets(tmp_path, engine, config_file):
    (tmp_path / "sub").mkdir()
    text = "notes: {author: me, times: '3', file: a.txt, token: t0ps3cret, limits: {hours: null}}"
    (tmp_path / "sub" / "c.yaml").write_text(text)
    expected = {"author": "me", "times": 3, "file": str(tmp_path / "sub/a.txt"), "token": "${env:TOKEN}", "limits": {}}
    made = Engine.from_config(PLAIN, "sub/c.yaml")
    run = Run.open(made.train().folder)
    assert made.config["notes"] == run.config["notes"] == json.loads((tmp_path / "heard.json").read_text()) == expected
    assert (run.config["seed"], run.config["optimizer"]) == (3, PLAIN["optimizer"])
    for shown in ((run.folder / "config.yaml").read_text(), engine("config", config_file, "sub/c.yaml").out):
        assert ("author: me" in shown, "t0ps3cret" in shown) == (True, False)
    assert "test/loss" in run.test(), "its secret is not needed again"
    assert "notes" not in Engine.from_config(PLAIN, "sub/c.yaml", "notes=null").config


def test_its_problems_come_with_ours_and_have_their_lines(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "max_epoch: 1\nnotes:\n  times: many\n  limits: {huors: 2}\nstages:\n  - notes: {times: 2}\nnote: {}\n"
    )
    assert problems("c.yaml") == [
        "c.yaml:1: max_epoch: unknown key. Did you mean 'max_epochs'?",
        "c.yaml:2: notes: 'author' is required. Add it.",
        "c.yaml:3: notes.times: should be a valid integer. It is 'many'.",
        "c.yaml:4: notes.limits.huors: unknown key. Did you mean 'hours'?",
        "c.yaml:6: stages[0].notes: this holds for the whole run. Move it to the top level.",
        "c.yaml:7: note: unknown key. Did you mean 'notes'?",
    ]
    assert problems("notes=3") == ["override: notes: should be a mapping. It is 3."]


def test_it_may_come_change_and_go_on_resume(caplog):
    train(PLAIN, "max_epochs=1")
    for epochs, overrides in ((2, ["notes.author=me"]), (3, ["notes.author=you", "accumulate=1"]), (4, [])):
        run = train(PLAIN, f"max_epochs={epochs}", *overrides, resume=True)
        assert (record(run)["step"], "notes" in run.config) == (5 * epochs, bool(overrides))
    changes = [line.partition("applied: ")[2] for line in caplog.messages if "max_epochs" not in line]
    assert changes == [f"notes.author: {each}" for each in ("not set -> 'me'", "'me' -> 'you'", "'you' -> not set")]
    with pytest.raises(ConfigError, match="cannot be resumed"):
        train(PLAIN, "notes.author=me", "optimizer.args.lr=1", resume=True)


def test_a_run_is_evaluated_without_the_plugin_and_its_components_still_see_the_section(tmp_path, monkeypatch):
    (tmp_path / "spy.py").write_text(SPY)
    run = Run.open(train(PLAIN, "notes.author=me", "callbacks=[spy.py:spy]").folder)
    run.test("notes.times=2")
    assert json.loads((tmp_path / "seen.json").read_text()) == {"author": "me", "times": 2}
    monkeypatch.setenv("TRAINRIG_DISABLE_PLUGINS", "notes")
    assert ("test/loss" in run.test(), len(run.predict()), run.load_model().training) == (True, 11, False)
    assert json.loads((tmp_path / "seen.json").read_text()) == {"author": "me"}
    assert "The plugin notes is disabled" in problems("notes.author=me")[-1]


def test_two_plugins_that_give_one_section_clash_only_where_it_is_used(install, engine, monkeypatch):
    install("other", giving("notes"))
    Engine.from_config(PLAIN)
    (problem,) = problems("notes.author=me")
    assert "of notes is also given by other: remove one, or set TRAINRIG_DISABLE_PLUGINS=other" in problem
    assert "also given by notes" in rows(engine)["other"]["detail"]
    monkeypatch.setenv("TRAINRIG_DISABLE_PLUGINS", "other")
    Engine.from_config(PLAIN, "notes.author=me")


@pytest.mark.parametrize("key", ["data", "keep_optimizer", "seed_everything", "x-notes"])
def test_it_cannot_shadow_a_key_of_ours(install, engine, tmp_path, key):
    install("greedy", giving(key))
    assert Engine.from_config(PLAIN).config["data"]["batch_size"] == 8
    assert "is never read" in rows(engine)["greedy"]["detail"]
    assert rows(engine, "--check", "--kind", "section")["greedy"]["status"] == "broken"
    (tmp_path / "mine.py").write_text(f"from trainrig import *\n{giving(key)}")
    assert "is never read" in problems("plugins=[mine.py]")[0]
    with pytest.raises(AssertionError, match="is never read"):
        testing.check_section(key, {"author": "me"})


def test_the_listing_describe_the_schema_and_the_check_know_it(engine):
    assert rows(engine, "--kind", "section")["notes"]["sections"] == [{"name": "notes", "summary": "Who ran it"}]
    assert rows(engine, "--kind", "listener")["notes"]["events"] == ["trainrig_run_started"]
    shown = engine("describe", "notes").out
    assert all(part in shown for part in ("Who ran it", "times", "  notes: {author: ...}", "trainrig_run_started"))
    validator = jsonschema.Draft202012Validator(json.loads(engine("config", "--schema").out))
    validator.validate({"notes": {"times": 2, "limits": {"hours": 3}}})
    for bad in ({"notes": {"limits": {"huors": 3}}}, {"stages": [{"notes": {}}]}):
        assert not validator.is_valid(bad)
    testing.check_section("notes", {"author": "me"})
    with pytest.raises(AssertionError, match="'author' is required"):
        testing.check_section("notes", {})
