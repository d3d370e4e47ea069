"""What a run records of the environment's values, and of secrets that references carry elsewhere."""

import hashlib
import random
import string
import zipfile
from pathlib import Path

import pytest

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, record, train, weights
from trainrig import ConfigError, Engine, Options, Run
from trainrig._base import secrets as _secrets
from trainrig._config import environment
from trainrig._config.record import as_yaml

LOGIN = "not-a-real-login"


@pytest.fixture(autouse=True)
def _none_known(monkeypatch):
    monkeypatch.setattr(_secrets, "_known", frozenset())
    monkeypatch.setattr(_secrets, "_private", frozenset())
    monkeypatch.setenv("WHO", LOGIN)


def net(**settings):
    return models.Net()


def taking(**settings):
    return {"model": {"name": f"{__name__}:net", "args": settings}}


def shown(*sources):
    return Engine.from_config(PLAIN, *sources).config


def files_with(texts, folder):
    found = []
    for file in filter(Path.is_file, folder.rglob("*")):
        content = file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        found += [(file.name, text) for text in texts if text.encode() in content]
    return found


class Keeper(models.Lit):
    def __init__(self, a, b, c, d, e, f, g, h, width):
        super().__init__()
        self.save_hyperparameters({"a": a, "b": b, "c": c, "d": d, "e": e, "f": f, "g": g, "h": h, "width": width})
        self.got = a, b, c, d, e, f, g, h


def test_twenty_variables_leave_no_text_in_the_run_or_its_loggers(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    draw = random.Random(0)

    def word(length, letters=string.ascii_lowercase):
        return "".join(draw.choices(letters, k=length))

    names = [word(7).upper() for _ in range(20)]
    texts = [
        *(word(length) for length in (6, 7, 8, 12, 30)),
        *(word(length, "0123456789abcdef") for length in (8, 32, 64)),
        *(f"{word(4)}{between}{word(5)}" for between in " -/:=@&%+"),
        f"/{word(5)}/{word(9)}",
    ]
    for name, value in zip(names, [*texts, "12", "true"], strict=True):
        monkeypatch.setenv(name, value)
    ours, theirs = [f"${{env:{name}}}" for name in names], [f"${{oc.env:{name},other}}" for name in names]
    args = {"a": ours[0], "b": f"before{ours[1]}after", "c": "${config:x-far}", "d": theirs[3], "e": ours[4:9]}
    args |= {"f": {"deep": [{"er": theirs[9:14]}]}, "g": "+".join(ours[14:18]), "h": ours[19], "width": ours[18]}
    loggers = ["csv", "tensorboard", {"name": "mlflow", "args": {"tracking_uri": f"sqlite:///{tmp_path}/mlflow.db"}}]
    run = train(
        LIT,
        {"x-far": ours[2], "model": {"name": f"{__name__}:Keeper", "args": args}, "loggers": [*loggers, "wandb"]},
        {"callbacks": ["lightning.pytorch.callbacks:ModelCheckpoint"], "max_epochs": 1},
    )
    opened = Run.open(run.folder)
    opened.test()
    assert opened.load_model().got[:4] == (texts[0], f"before{texts[1]}after", texts[2], texts[3])
    assert files_with(texts, tmp_path) == []
    assert {name for name, _ in files_with(["scrypt:"], tmp_path)} == {"config.yaml", ".config.yaml"}
    stores = {name for name, _ in files_with([names[0]], tmp_path)}
    assert {"config.yaml", "mlflow.db"} <= stores and any(name.endswith(".wandb") for name in stores)
    assert checkpoint(run)["hyper_parameters"]["width"] == "12"


@pytest.mark.parametrize("value", ["3", "-1.5e-3", "0,1", "true", "No", "", ".", "/"])
def test_a_number_a_flag_or_an_existing_path_is_recorded(monkeypatch, value):
    monkeypatch.setenv("WHO", value)
    assert shown(taking(a="${env:WHO}"))["model"]["args"] == {"a": value}


@pytest.mark.parametrize("value", ["cat", "4111111111111111", "/no/such/place", "s3://bucket/a", "${env:HOME}"])
def test_anything_else_is_recorded_by_name(monkeypatch, value):
    monkeypatch.setenv("WHO", value)
    monkeypatch.setenv("COUNT", "3")
    assert shown(taking(a="${env:WHO}-${env:COUNT}"))["model"]["args"] == {"a": "${env:WHO}-3"}


def test_what_names_the_run_or_a_component_stays_readable(monkeypatch):
    for name, value in {"TRIAL": "wide-resnet-50", "METHOD": "adam", "DEVICE": "cpu"}.items():
        monkeypatch.setenv(name, value)
    run = train(PLAIN, "name=${env:TRIAL}", "optimizer=${env:METHOD}", "accelerator=${env:DEVICE}", "max_epochs=1")
    assert (run.folder.parent.name, run.config["optimizer"]["name"]) == ("wide-resnet-50", "adam")
    assert _secrets.hide_secrets(f"{run.folder} on cpu") == f"{run.folder} on cpu"


def test_an_everyday_word_is_left_in_other_text(monkeypatch):
    monkeypatch.setenv("SPLIT", "train")
    args = shown(taking(a="${env:SPLIT}", b="train/loss", c="${env:WHO}"))["model"]["args"]
    assert args == {"a": "${env:SPLIT}", "b": "train/loss", "c": "${env:WHO}"}
    assert _secrets.hide_secrets(f"engine train: {LOGIN}") == "engine train: <hidden>"


@pytest.mark.parametrize("key", ["max_steps", "accelerator", "optimizer"])
def test_an_error_names_the_variable_and_not_its_value(key):
    with pytest.raises(ConfigError) as refusal:
        shown(f"{key}=${{env:WHO}}")
    assert ("${env:WHO}" in str(refusal.value), LOGIN in str(refusal.value)) == (True, False)


def test_a_changed_variable_stops_a_resume_and_an_evaluation(monkeypatch):
    config = taking(a="as ${env:WHO}")
    run = Run.open(train(PLAIN, config, "max_epochs=1").folder)
    monkeypatch.setenv("WHO", "somebody-else")
    with pytest.raises(ConfigError, match=r"model\.args\.a: as \$\{env:WHO\} has another value"):
        train(PLAIN, config, resume=True)
    with pytest.raises(ConfigError, match=r"model\.args\.a: "):
        train(PLAIN, taking(a="as nobody"), resume=True)
    with pytest.raises(ConfigError, match="WHO has another value than the run was trained with"):
        run.load_model()
    run.load_model("model.args.a=as ${env:WHO}")
    assert Engine.from_config(PLAIN, config, "max_epochs=1").differences(run.config)
    monkeypatch.delenv("WHO")
    with pytest.raises(ConfigError, match="WHO is not set"):
        run.load_model()


@pytest.mark.parametrize("now", ["as ${env:WHO}", "as ${env:TWIN}", f"as {LOGIN}", "as ${env:RENEWED_SECRET}"])
def test_a_run_resumes_with_the_same_value_or_a_renewed_secret(monkeypatch, caplog, now):
    monkeypatch.setenv("TWIN", LOGIN)
    monkeypatch.setenv("RENEWED_SECRET", "another-one")
    train(PLAIN, taking(a="as ${env:WHO}"), "max_epochs=1")
    assert record(train(PLAIN, taking(a=now), resume=True))["step"] == 10
    assert caplog.text.count("The config has changed") == 1, "only its length"


def test_a_run_that_recorded_the_value_itself_resumes():
    config = taking(a="${env:WHO}")
    run = train(PLAIN, config, "max_epochs=1")
    before = {key: value for key, value in run.config.items() if key != "x-variable-digests"} | taking(a=LOGIN)
    for name in ("config.yaml", ".config.yaml"):
        (run.folder / name).write_text(as_yaml(before))
    assert_identical(weights(train(PLAIN, config, resume=True)), weights(train(PLAIN, config)))
    assert files_with([LOGIN], run.folder) == []


def test_a_digest_is_salted_scrypt_and_is_made_once(monkeypatch):
    scrypt, calls = hashlib.scrypt, []
    environment._digest.cache_clear()
    monkeypatch.setattr(hashlib, "scrypt", lambda *args, **more: calls.append(1) or scrypt(*args, **more))
    config = taking(a=[f"${{env:WHO}}/{index}" for index in range(50)])
    here, again, there = (shown(config, f"work_dir={place}")["x-variable-digests"]["WHO"] for place in "aab")
    _, salt, key = here.split(":")
    assert key == scrypt(LOGIN.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()
    assert (here == again, here == there, len(calls)) == (True, False, 2)


def test_a_plugins_options_get_the_value_but_no_password(monkeypatch):
    class Notify(Options):
        channel: str
        password: str
        more: dict[str, str]

    section = {"channel": "${env:WHO}", "password": "${env:WHO}", "more": {"a": "${env:WHO}"}}
    assert dict(Notify.model_validate(section)) == {"channel": LOGIN, "password": "${env:WHO}", "more": {"a": LOGIN}}


@pytest.mark.parametrize(
    ("source", "use", "secret"),
    [
        ("x-db_password: pw-for-the-db", "'${config:x-db_password}'", "pw-for-the-db"),
        ("x-api_key: k3y", "'http://h/${config:x-api_key}/a'", "k3y"),
        ("x-db: {password: 8041}", "'${config:x-db.password}'", "8041"),
        ("x-credentials: {id: who-i-am}", "'${config:x-credentials}'", "who-i-am"),
        ("x-password: ${env:PIN}\nx-on: ${config:x-password}", "'pin ${config:x-on}'", "7391"),
        ("x-password: pw-for-the-db", "'a ${oc.select:x-password,none}'", "pw-for-the-db"),
        ("x-password: &pw pw-for-the-db", "*pw", "pw-for-the-db"),
        ("x-password: &pw ${env:PIN}", "*pw", "7391"),
    ],
)
def test_a_secret_stays_hidden_where_a_reference_or_alias_takes_it(monkeypatch, source, use, secret):
    monkeypatch.setenv("PIN", "7391")
    Path("c.yaml").write_text(f"{source}\nmodel: {{name: 'a:b', args: {{note: {use}}}}}\n")
    engine = Engine.from_config("c.yaml")
    assert secret in str(engine._plan.model.args.plain())
    assert secret not in str(engine.config["model"])


def test_a_password_as_a_variables_default_is_not_frozen_into_a_job(tmp_path):
    Engine.from_config(PLAIN, taking(password="${oc.env:WHO,null}")).freeze(tmp_path / "job")
    with pytest.raises(ConfigError, match=r"model\.args\.password: this holds a secret"):
        Engine.from_config(PLAIN, taking(password="${oc.env:WHO,pw-for-the-db}")).freeze(tmp_path / "job")


@pytest.mark.parametrize("name", ["run-${config:x-password}", "${env:DB_PASSWORD}"])
def test_a_secret_cannot_name_a_run(monkeypatch, name):
    monkeypatch.setenv("DB_PASSWORD", "pw-for-the-db")
    with pytest.raises(ConfigError, match="name: this takes in a secret"):
        shown({"x-password": "pw-for-the-db", "name": name})
