import argparse
import json
import subprocess
import zipfile
from pathlib import Path

import pytest

import zoo as models
from support import ENGINE, LIT, PLAIN, checkpoint, record, train
from trainrig import ConfigError, Engine, Run, RunFailed
from trainrig._base import secrets as _secrets
from trainrig._config.record import as_yaml
from trainrig._config.runs.evaluation_plan import evaluation_plan

SECRET = "c0rrect-horse-9"


@pytest.fixture(autouse=True)
def _none_known(monkeypatch):
    monkeypatch.setattr(_secrets, "_known", frozenset())
    monkeypatch.setattr(_secrets, "_private", frozenset())


def shown(**args):
    return Engine.from_config({"model": {"name": "a:b", "args": args}}).config["model"]["args"]


def files_with(text, folder):
    def content(file):
        if not zipfile.is_zipfile(file):
            return file.read_bytes()
        with zipfile.ZipFile(file) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = (file for file in folder.rglob("*") if file.is_file() and "source" not in file.parts)
    return [file.name for file in files if text.encode() in content(file)]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, SECRET) for key in ("github_token", "refresh_token", "slack_bot_token", "token", "wandb_key")),
        *((key, SECRET) for key in ("apiKey", "X-Api-Key", "client_secret", "db_pass", "aws_secret_access_key")),
        ("password", 80417263),
        ("pgpassword", "x"),
        ("maps_key", "AIzaSy0123456789abcdefghij"),
        ("url", f"http://localhost/data?a=1&token={SECRET}"),
        ("url", f"redis://:{SECRET}@localhost"),
        ("url", "http://0123456789abcdef0123@localhost/repo"),
        ("dsn", f"host=localhost password={SECRET}"),
        ("pwd", SECRET),
        ("dsn", f"Server=localhost;Uid=me;Pwd={SECRET};"),
        ("options", json.dumps({"user": "me", "password": SECRET})),
        ("url", f"postgresql://me:a/{SECRET}@b@localhost/rows"),
        ("login", "ghp_" + "a" * 36),
        ("credentials", {"id": SECRET}),
        ("api_keys", [SECRET]),
    ],
)
def test_a_secret_is_hidden(key, value):
    assert "${env:" in str(shown(**{key: value})[key])


@pytest.mark.parametrize(
    "args",
    [
        {"token": "[CLS]", "pad_token": "padding", "audio_token": "<|audio|>", "pooling_token": "cls"},
        {"token": 50256, "max_tokens": 5, "tokens": ["something"], "tokenizer": "bert-base-uncased"},
        {"target_key": "label", "key": "image", "cache_key": "0123456789abcdef0123", "key_file": "/etc/key"},
        {"pwd": "/data", "labels": '{"pad_token": "padding", "key": "image"}', "url": "http://[::1]:80/a@b"},
        {"secret": True, "password": "", "forward_pass": "full", "api_key": None},
        {"url": "http://localhost:80/a@b?key=label&page=2", "repo": "ssh://git@localhost/a"},
    ],
)
def test_what_is_no_secret_is_shown(args):
    assert shown(**args) == args


def test_assignments_within_a_secret_are_no_further_ones():
    assert _secrets.secrets_within("token=" * 50 + " url=http://localhost?token=s3cret") == ["token=" * 49, "s3cret"]


def test_a_variables_name_tells_that_even_a_number_is_secret(monkeypatch):
    hidden, plain = ["PGPASSWORD", "MYSQL_PWD", "GHTOKEN", "MY_KEY"], ["TOKENIZER", "PAD_TOKEN", "KEY_FILE"]
    for index, name in enumerate(hidden + plain):
        monkeypatch.setenv(name, f"{index}")
    found = shown(names=[f"${{env:{name}}}" for name in hidden + plain])["names"]
    assert found == [*(f"${{env:{name}}}" for name in hidden), "4", "5", "6"]


def test_a_password_beside_a_variable_is_hidden(monkeypatch):
    monkeypatch.setenv("SERVER", "localhost")
    monkeypatch.setenv("PW", SECRET)
    assert shown(db=f"pg://me:{SECRET}@${{env:SERVER}}") == {"db": "${env:DB}"}
    assert shown(db="pg://me:${env:PW}@${env:SERVER}") == {"db": "pg://me:${env:PW}@${env:SERVER}"}


def test_each_value_has_one_variable_of_its_own(monkeypatch):
    monkeypatch.setenv("API_KEY", "fr0m-outside")
    assert shown(
        copy=SECRET,
        keys=[{"api_key": each} for each in (SECRET, "an0ther", SECRET, "${env:API_KEY}")],
        path=f"http://localhost/{SECRET}",
    ) == {
        "copy": "${env:API_KEY_2}",
        "keys": [{"api_key": f"${{env:API_KEY{end}}}"} for end in ("_2", "_3", "_2", "")],
        "path": "${env:PATH_2}",
    }


def test_a_weak_password_leaves_names_readable():
    config = Engine.from_config(
        {"name": "torch", "model": {"name": "torch.nn:Identity", "args": {"password": "torch"}}}
    )
    assert (config.config["name"], config.config["model"]["name"]) == ("torch", "torch.nn:Identity")


@pytest.mark.parametrize("value", [SECRET, ["x" * 70, SECRET]])
def test_a_config_error_does_not_quote_one(value):
    with pytest.raises(ConfigError) as refusal:
        Engine.from_config({"model": {"name": "a:b", "args": {"token": SECRET}}, "max_steps": value})
    assert SECRET[:4] not in str(refusal.value)


class Keeper(models.Lit):
    def __init__(self, api_key, password, objects=False):
        super().__init__()
        kept = {"login": api_key, "header": f"Bearer {api_key}", "nested": [{"a": (api_key,)}], "pin": password}
        kept |= {"settings": argparse.Namespace(inner={"a": api_key})} if objects else {}
        self.save_hyperparameters(kept | {"noisy": False, "lr": 0.1, "schedule": "none", "token": "[CLS]"})


@pytest.mark.parametrize(
    "setting", ["checkpoint.unsafe=false", "checkpoint.unsafe=true", "trainer.enable_autolog_hparams=true"]
)
def test_a_module_cannot_take_one_into_the_run_folder(setting):
    args = {"api_key": SECRET, "password": 80417263, "objects": setting == "checkpoint.unsafe=true"}
    own = {"callbacks": ["lightning.pytorch.callbacks:ModelCheckpoint"]}
    run = train(
        LIT, {"model": {"name": f"{__name__}:Keeper", "args": args}}, "loggers=[csv, tensorboard]", setting, own
    )
    run.test()
    assert files_with(SECRET, run.folder) == files_with("80417263", run.folder) == []
    assert checkpoint(run)["hyper_parameters"].keys() == {"noisy", "lr", "schedule", "token", "objects"}
    assert list(run.folder.glob("model_checkpoints/**/*.ckpt"))


def net(**settings):
    return models.Net()


def with_settings(**settings):
    return {"model": {"name": f"{__name__}:net", "args": settings}}


def test_a_run_resumes_however_its_secrets_were_recorded(caplog):
    settings = {"github_token": SECRET, "password": 1234, "token": "[CLS]", "url": f"http://localhost?token={SECRET}"}
    settings |= {"copy": SECRET, "keys": [{"api_key": "f1rst"}, {"api_key": "sec0nd"}]}
    run = train(PLAIN, with_settings(**settings), "max_epochs=1")
    before = run.config
    before["model"]["args"] = settings | {"token": "${env:TOKEN}", "keys": [{"api_key": "${env:API_KEY}"}] * 2}
    for name in ("config.yaml", ".config.yaml"):
        (run.folder / name).write_text(as_yaml(before))
    train(PLAIN, with_settings(**settings), resume=True)
    assert caplog.text.count("The config has changed") == 1, "only its length"
    assert files_with(SECRET, run.folder) == []


def test_two_secrets_come_back_from_their_variables(monkeypatch):
    run = train(PLAIN, with_settings(a={"api_key": "f1rst"}, b={"api_key": "sec0nd"}))
    monkeypatch.setenv("API_KEY", "f1rst")
    monkeypatch.setenv("API_KEY_2", "sec0nd")
    again = Engine.from_config(run.folder / "config.yaml")
    assert again._plan.model.args.plain() == {"a": {"api_key": "f1rst"}, "b": {"api_key": "sec0nd"}}
    assert again.config["model"] == run.config["model"]


FAILING = """
import sys
import lightning.pytorch as pl
class Login(pl.Callback):
    def __init__(self, url): self.url = url
    def setup(self, *_, **__):
        if "pytest" not in sys.modules:
            sys.excepthook = sys.__excepthook__  # A library may put in its own.
    def on_train_epoch_end(self, trainer, module):
        raise RuntimeError(f"refused: {self.url.partition('token=')[2]}")
"""


@pytest.fixture
def failing(tmp_path):
    (tmp_path / "login.py").write_text(FAILING)
    return {"callbacks": [{"name": "login.py:Login", "args": {"url": f"http://localhost?token={SECRET}"}}]}


def test_run_json_does_not_quote_one(failing):
    with pytest.raises(RuntimeError):
        train(PLAIN, failing)
    assert record(Run.open("runs/t"))["error"] == "RuntimeError: refused: <hidden>"


def test_a_traceback_does_not_quote_one(failing):
    Path("c.json").write_text(json.dumps(PLAIN | failing))
    done = subprocess.run([*ENGINE, "train", "c.json"], capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr, "refused: <hidden>" in done.stderr) == (1, True, True)
    assert SECRET not in done.stdout + done.stderr


def test_a_ranks_report_does_not_quote_one(failing):
    with pytest.raises(RunFailed, match="refused: <hidden>"):
        train(PLAIN, failing, "devices=2")
    assert files_with(SECRET, Path("runs")) == []


def test_a_notice_does_not_quote_one(caplog):
    from lightning.pytorch.loggers import CSVLogger

    class Offline(CSVLogger):
        def __init__(self, api_key):
            super().__init__("logs")
            self.api_key = api_key

        def log_metrics(self, metrics, step=None):
            raise OSError(f"bad key {self.api_key}")

    train(PLAIN, {"loggers": [{"name": Offline, "args": {"api_key": SECRET}}]})
    assert "bad key <hidden>" in caplog.text


@pytest.mark.parametrize(
    "value",
    [
        ["tool", "--password", SECRET],
        {"auth": ["me", SECRET]},
        f"tool --token {SECRET} -v",
        f"tool --api-key '{SECRET}'",
        f"${{oc.env:UNSET_API_TOKEN,{SECRET}}}",
        f"a ${{oc.env:UNSET_API_TOKEN,'{SECRET}'}} b",
    ],
)
def test_a_secret_is_known_by_the_flag_or_the_variable_before_it(value):
    assert SECRET not in str(shown(given=value))
    assert _secrets.hide_secrets(SECRET) == "<hidden>"


def test_other_arguments_and_defaults_stay():
    plain = {"a": ["--no-password", "somehost"], "b": "tool --pad-token padding --password -v", "c": ["--key", "image"]}
    defaults = {"d": "${oc.env:UNSET_KEY,image}", "e": "${oc.env:UNSET_API_TOKEN,none}"}
    assert shown(**plain, **defaults) == plain | {"d": "image", "e": "none"}


@pytest.mark.parametrize(
    "escape",
    [json.dumps, lambda text: json.dumps(text, ensure_ascii=False), str.encode, lambda text: [json.dumps(text)]],
)
def test_an_escaped_secret_is_hidden(escape):
    shown(password=(secret := "LEAK\"it's\\\né-1"))
    assert "LEAK" not in _secrets.hide_secrets(str(escape(secret)))


def test_a_run_with_a_secret_argument_resumes_and_keeps_it_out_of_its_folder():
    def net(argv):
        return models.Net()

    config = PLAIN | {"model": {"name": net, "args": {"argv": ["--password", SECRET]}}}
    train(config, "max_epochs=1")
    run = train(config, resume=True)
    assert (record(run)["step"], files_with(SECRET, run.folder)) == (10, [])


def test_an_evaluations_override_hides_the_item_after_a_password_flag():
    run = train(PLAIN, "max_epochs=1")
    override = "data.test.args.command=[fetch, --password, tr0ub4dor]"
    config = evaluation_plan(run.folder, None, [override], "test").document()
    assert config["data"]["test"]["args"]["command"] == ["fetch", "--password", "${env:COMMAND}"]
