"""The real client, on SQLite and through a real `mlflow server` on loopback."""

import json
import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from argparse import Namespace
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import requests
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import MLFlowLogger

import playing
import zoo as models
from outages import At, Relay
from support import ENGINE, LIT, PLAIN, record, train, wait_until, zoo
from trainrig import ConfigError, Engine, Interrupted, Run, ServiceLogger, testing

pytestmark = pytest.mark.xdist_group("mlflow")
FAULT = zoo("Fault", fuse="fuse")
DEFAULT_URI = "sqlite:///{}/runs/mlflow.db"


def client_of(uri):
    from mlflow import MlflowClient  # It takes seconds, which only the worker that runs these tests should pay.

    return MlflowClient(uri)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    client_of(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def client(tmp_path, empty_database):
    """On the default database. Creating its tables takes seconds, so most tests start from a copy."""
    (tmp_path / "runs").mkdir()
    shutil.copy(empty_database, tmp_path / "runs" / "mlflow.db")
    return client_of(DEFAULT_URI.format(tmp_path))


def logger(**args):
    return {"loggers": [{"name": "mlflow", "args": args}]}


def only_run(client, experiment="t"):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def curves(client, experiment="t"):
    run = only_run(client, experiment)
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((each.step, each.value) for each in found) for name, found in histories.items()}


def curves_in_folder(run):
    found = {}
    for row in run.history:
        for name in row.keys() - {"stage", "step"}:
            found.setdefault(name, []).append((row["step"], row[name]))
    return found


def steps(client):
    return [step for step, _ in curves(client).get("train/loss", [])]


@contextmanager
def serving(handler):
    with HTTPServer(("127.0.0.1", 0), handler) as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        try:
            yield stand_in.server_port
        finally:
            stand_in.shutdown()


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.uri, self._process = folder, f"http://127.0.0.1:{self.port}", None

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={self.port}", "--workers=1"]
        command += [f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db"]
        command += [f"--artifacts-destination={self.folder / 'served'}"]
        # No background workers, and no catalogue of language models to fetch.
        quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
        self._process = psutil.Popen(command, env=os.environ | quiet, cwd=self.folder)
        wait_until(self._is_up, 240)
        assert requests.get(f"{self.uri}/health", timeout=120).ok

    def stop(self):
        if self._process.poll() is None:
            for each in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self._process.wait()

    def _is_up(self):
        assert self._process.poll() is None, "the server exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    """The tests share it, each with an experiment of its own."""
    started = Server(tmp_path_factory.mktemp("server"))
    shutil.copy(empty_database, started.folder / "mlflow.db")
    try:
        started.start()
        yield started
    finally:
        started.stop()


@pytest.fixture(autouse=True)
def _short_rests(monkeypatch):
    """And a busy test machine is no outage."""
    monkeypatch.setattr("trainrig._trainer.reporting.services._SHORTEST_REST", 0.05)
    monkeypatch.setattr(ServiceLogger, "seconds_to_answer", 30)


def test_a_killed_and_resumed_run_reads_back_whole(tmp_path, config_file):
    (tmp_path / "more.yaml").write_text(
        "loggers: [{name: mlflow, args: {upload_best: true, tags: {team: vision}}}]\n"
        f"callbacks: [confusion_matrix, {FAULT}]\nstages: [{{}}, {{}}]\ncheckpoint: {{monitor: val/loss}}\n"
    )
    models.arm(tmp_path / "fuse", 13, "SIGKILL")
    assert subprocess.run([*ENGINE, "train", config_file, "more.yaml"], check=False).returncode == -signal.SIGKILL
    assert Run.open("runs/t").history[-1]["step"] == 12, "there are steps to repeat"
    assert only_run(client_of(DEFAULT_URI.format(tmp_path))).info.status == "RUNNING"
    run = train(config_file, "more.yaml", resume=True)
    expected, tested = curves_in_folder(run), run.test()
    assert {file.name for file in tmp_path.iterdir()} == {"plain.json", "more.yaml", "fuse.0", "runs"}

    client = client_of(DEFAULT_URI.format(tmp_path))
    stored, found = only_run(client), curves(client)
    assert (stored.info.status, stored.info.run_name, stored.data.tags["team"]) == ("FINISHED", "v0", "vision")
    assert [step for step, _ in found["train/loss"]] == list(range(1, 21))
    assert {name: found.pop(name) for name in expected} == expected
    assert {name: [value for _, value in points] for name, points in found.items()} == {
        name: [value] for name, value in tested.items()
    }
    assert stored.data.params["optimizer.args.lr"] == "0.1"
    artifacts = Path(client.download_artifacts(stored.info.run_id, "", str(tmp_path)))
    best = (run.folder / "checkpoints" / "best.ckpt").read_bytes()
    assert (artifacts / "checkpoints" / "best.ckpt").read_bytes() == best
    images = sorted(file.name for file in artifacts.glob("images/val/confusion_matrix/*"))
    assert images == [f"step{step:06}.png" for step in (5, 10, 15, 20)]


def test_a_server_that_is_stopped_and_started_in_mid_run_ends_with_every_row(server, tmp_path, monkeypatch, caplog):
    def start_again():
        wait_until(lambda: "MLflow takes nothing for now" in caplog.text)
        server.start()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    callbacks = [At({7: server.stop, 17: start_again}), "confusion_matrix"]
    run = train(PLAIN, logger(), {"callbacks": callbacks}, "name=restarted", "max_epochs=4")
    client = client_of(server.uri)
    assert curves(client, "restarted") == curves_in_folder(run)
    assert (only_run(client, "restarted").info.status, "may lack" in caplog.text) == ("FINISHED", False)
    served = server.folder / "served" / only_run(client, "restarted").info.experiment_id
    assert (len(list(served.rglob("*.png"))), len(list(served.rglob("config.yaml")))) == (4, 1)
    assert not list(tmp_path.glob("runs/ml*"))


@pytest.mark.parametrize(("outage", "begins"), [("reset", 0), ("hang", 0), ("reset", 7), ("hang", 10)])
def test_an_outage_that_outlasts_the_run_stops_nothing_and_a_resume_sends_the_rest(
    server, monkeypatch, caplog, outage, begins
):
    def cut():
        monkeypatch.setattr(ServiceLogger, "seconds_to_answer", 0.2)
        relay.set(outage)

    with closing(Relay(server.port)) as relay:
        name = f"{outage}{begins}"
        sources = [PLAIN, logger(tracking_uri=relay.url, upload_best=True), f"name={name}"]
        sources += [{"callbacks": [At({begins: cut}), "confusion_matrix"]}, "checkpoint.monitor=val/loss"]
        if begins == 0:
            cut()
        run = train(*sources)
        assert (run.status, "run the same command with version=v0 --resume" in caplog.text) == ("finished", True)
        history = run.history
        monkeypatch.setattr(ServiceLogger, "seconds_to_answer", 30)
        relay.set("up")
        train(*sources, "version=v0", resume=True)
    client = client_of(server.uri)
    stored = only_run(client, name)
    assert (run.history, curves(client, name)) == (history, curves_in_folder(run))
    assert (stored.info.status, stored.data.params["optimizer.args.lr"]) == ("FINISHED", "0.1")
    files = sorted(file.name for file in (server.folder / "served" / stored.info.experiment_id).rglob("*.*"))
    assert files == ["best.ckpt", "config.yaml", "step000005.png", "step000010.png"]


def test_an_outage_draws_none_of_the_runs_random_numbers_and_shows_no_password(caplog):
    states = []

    def note_after_some_tries():
        states.append(random.getstate())
        wait_until(lambda: len(tries) > 3)
        states.append(random.getstate())

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            tries.append(self.path)
            self.send_error(503)

    with serving(Busy) as port:
        tries, uri = [], f"http://me:pw@127.0.0.1:{port}"
        train(PLAIN, logger(tracking_uri=uri), {"callbacks": [At({1: note_after_some_tries})]})
    assert (states[0] == states[1], "503" in caplog.text, "me:pw" in caplog.text) == (True, True, False)


class Watch(Callback):
    def __init__(self, client):
        self.look, self.seen = lambda: only_run(client).info.status, set()

    def on_train_epoch_start(self, *_):
        self.seen.add(self.look())


@pytest.mark.parametrize(
    ("how", "stop", "status", "saved"), [("SIGTERM", Interrupted, "KILLED", 8), ("raise", ArithmeticError, "FAILED", 5)]
)
def test_the_status_follows_the_run_and_a_test_leaves_it_alone(client, tmp_path, how, stop, status, saved):
    watch = Watch(client)
    sources = [PLAIN, logger(), {"callbacks": [FAULT, watch]}]
    models.arm(tmp_path / "fuse", 8, how)
    with pytest.raises(stop):
        train(*sources)
    assert (only_run(client).info.status, steps(client)) == (status, list(range(1, saved + 1)))
    assert ("planned fault" in only_run(client).data.tags.get("trainrig.error", "")) == (status == "FAILED")
    Run.open("runs/t").test({"callbacks": []})
    assert (only_run(client).info.status, "test/loss" in curves(client)) == (status, True)
    train(*sources, "max_epochs=3", resume=True)
    assert (watch.seen, only_run(client).info.status) == ({"RUNNING"}, "FINISHED")
    assert (steps(client), "trainrig.error" in only_run(client).data.tags) == (list(range(1, 16)), False)


def test_the_uploaded_best_checkpoint_of_a_sharded_model_has_its_weights(client, tmp_path):
    run = train(PLAIN, logger(upload_best=True), "strategy=fsdp", "checkpoint.monitor=val/loss")
    expected = run.load_model(checkpoint="best").state_dict()
    shutil.rmtree(run.folder / "checkpoints" / "shards")
    folder = Path(client.download_artifacts(only_run(client).info.run_id, "checkpoints", str(tmp_path)))
    torch.testing.assert_close(run.load_model(checkpoint=folder / "best.ckpt").state_dict(), expected)


def test_evaluating_again_repeats_nothing_and_leaves_the_curves_alone(client):
    run = train(PLAIN, logger(), "checkpoint.monitor=val/loss")
    run.test()
    before = curves(client)
    run.test()
    run.validate("data.val.args.seed=5")
    with pytest.raises(ConfigError, match="no data to test"):
        run.test("data.test=null")
    assert (curves(client), only_run(client).info.status) == (before, "FINISHED")


def test_live_values_arrive_before_a_checkpoint_and_are_not_repeated(client, tmp_path):
    sources = [PLAIN, logger(live=True), {"callbacks": [FAULT]}]
    models.arm(tmp_path / "fuse", 9, "raise")
    with pytest.raises(ArithmeticError):
        train(*sources)
    assert (record(Run.open("runs/t"))["saved_step"], steps(client)) == (5, list(range(1, 9)))
    train(*sources, resume=True)
    assert steps(client) == list(range(1, 11))


def test_a_logger_that_is_added_late_gets_the_history_and_changed_settings_become_tags(client):
    train(PLAIN)
    train(PLAIN, logger(), "max_epochs=3", resume=True)
    run = train(PLAIN, logger(), "max_epochs=4", resume=True)
    data = only_run(client).data
    assert curves(client) == curves_in_folder(run)
    changed = {key: value for key, value in data.tags.items() if key.startswith("current.")}
    assert (data.params["max_epochs"], changed) == ("3", {"current.max_epochs": "4"})


def test_values_go_in_batches_and_one_whose_answer_is_lost_is_not_repeated(client, monkeypatch):
    log_batch, sizes = type(client).log_batch, []

    def flaky(self, run_id, metrics=(), **more):
        log_batch(self, run_id, metrics, **more)
        if metrics:
            sizes.append(len(metrics))
            if len(sizes) == 1:
                raise ConnectionError("down")

    monkeypatch.setattr(type(client), "log_batch", flaky)
    run = train(PLAIN, logger(), "max_epochs=3")
    assert curves(client) == curves_in_folder(run)
    assert (sum(sizes), len(sizes) <= 3) == (sum(map(len, curves_in_folder(run).values())), True)


ODD = ["recall@1", "f1 (macro)", "f1 [macro]", "../up", "a//b", "x" * 300]


class Odd(Callback):
    def __init__(self, text):
        pass

    def on_train_epoch_end(self, trainer, module):
        module.log_dict({name: float(index) for index, name in enumerate(ODD)} | {"nan": torch.nan})


def test_odd_names_and_long_values_arrive_apart(client):
    train(PLAIN, logger(), {"callbacks": [{"name": Odd, "args": {"text": "y" * 7000}}], "max_epochs": 1})
    data = only_run(client).data
    own = {name: value for name, value in data.metrics.items() if not name.startswith(("val/", "train/", "time/"))}
    assert math.isnan(own.pop("nan"))
    assert (own.pop("epoch"), own.pop("lr"), own["recall_at_1"]) == (0, 0.1, 0)
    assert sorted(own.values()) == list(range(len(ODD)))
    assert data.params["callbacks.0.args.text"] == "y" * 5997 + "..."


def test_it_keeps_the_loggers_contract_on_a_database_elsewhere(client, tmp_path):
    slot = {"name": "mlflow", "args": {"tracking_uri": DEFAULT_URI.format(tmp_path), "experiment": "t"}}
    testing.check_logger(slot, lambda folder: steps(client))
    assert [file.name for file in tmp_path.iterdir()] == ["runs"]


def test_the_work_folders_name_stays_text(tmp_path, empty_database):
    work_dir = tmp_path / "a?b%20 #c"
    work_dir.mkdir()
    shutil.copy(empty_database, work_dir / "mlflow.db")
    train(PLAIN, logger(), {"work_dir": work_dir})
    assert (list(tmp_path.iterdir()), len(list(work_dir.glob("mlartifacts/*/artifacts/config.yaml")))) == (
        [work_dir],
        1,
    )


def test_a_check_leaves_nothing_behind(tmp_path):
    Engine.from_config(PLAIN, logger()).check()
    assert not list(tmp_path.iterdir())


def test_what_cannot_work_fails_before_training(client, tmp_path):
    with pytest.raises(ConfigError, match="upload_best needs a best checkpoint"):
        train(PLAIN, logger(upload_best=True))
    client.delete_experiment(client.create_experiment("t", str(tmp_path / "artifacts")))
    with pytest.raises(ConfigError, match="experiment 't' was deleted"):
        train(PLAIN, logger())
    for uri in ("nonsense://x", "http://", "postgresql+absent://127.0.0.1/x"):
        with pytest.raises(ConfigError, match="mlflow cannot use"):
            train(PLAIN, logger(tracking_uri=uri))

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with serving(Refusing) as port, pytest.raises(ConfigError, match=r"cannot use http://127.*401") as refusal:
        train(PLAIN, logger(tracking_uri=f"http://me:t0ps3cret@127.0.0.1:{port}"))
    assert ("t0ps3cret" in str(refusal.value), list(tmp_path.glob("runs/t/v*"))) == (False, [])


def test_a_resume_ends_a_run_that_was_killed_just_after_its_last_checkpoint(client):
    run = train(PLAIN, logger())
    file = run.folder / "run.json"
    file.write_text(file.read_text().replace('"finished"', '"running"'))
    client.update_run(only_run(client).info.run_id, status="RUNNING")
    train(PLAIN, logger(), resume=True)
    assert (only_run(client).info.status, curves(client)) == ("FINISHED", curves_in_folder(run))


def test_a_given_run_gets_the_metrics_also_after_a_resume_and_a_second_run_becomes_its_child(client, monkeypatch):
    given = client.create_run(client.create_experiment("platform", "artifacts"), run_name="job").info.run_id
    with monkeypatch.context() as job:
        job.setenv("MLFLOW_RUN_ID", given)
        train(PLAIN, logger())
    run = train(PLAIN, logger(), "max_epochs=3", resume=True)
    assert (curves(client, "platform"), client.get_run(given).info.run_name) == (curves_in_folder(run), "job")
    train(PLAIN, logger(run_id=given))
    (child,) = client.search_runs([client.get_run(given).info.experiment_id], f"tags.mlflow.parentRunId = '{given}'")
    assert len(client.get_metric_history(child.info.run_id, "train/loss")) == 10
    with pytest.raises(ConfigError, match="MLflow has no run absent"):
        train(PLAIN, logger(run_id="absent"))


class Nested(Callback):
    def on_train_start(self, trainer, module):
        trainer.logger.log_hyperparams({"encoder": {"depth": 2, "norm": Namespace(kind="layer")}, "none": {}})


def test_nested_hyperparameters_arrive_by_dotted_key(client):
    train(PLAIN, logger(), {"callbacks": [Nested], "max_epochs": 1})
    expected = {"encoder.depth": "2", "encoder.norm.kind": "layer", "none": "{}"}
    assert only_run(client).data.params.items() >= expected.items()


def test_a_line_that_is_no_row_is_passed_over(client):
    run = train(PLAIN)
    expected, file = curves_in_folder(run), run.folder / "metrics.jsonl"
    file.write_text(f'{{"note": 1}}\n[1]\n{file.read_text()}')
    (run.folder / ".metrics.jsonl").unlink()
    run.test(logger())
    assert curves(client).items() >= expected.items()


def test_a_platform_keeps_its_own_place_for_artifacts(tmp_path, monkeypatch, empty_database):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry

    store = SqlAlchemyStore(f"sqlite:///{shutil.copy(empty_database, tmp_path)}", (tmp_path / "theirs").as_uri())
    monkeypatch.setitem(_tracking_store_registry._registry, "platform", lambda **_: store)
    train(PLAIN, logger(tracking_uri="platform://workspace"), "max_epochs=1")
    assert (len(list(tmp_path.glob("theirs/**/config.yaml"))), list(tmp_path.glob("runs/ml*"))) == (1, [])


def refusing(api_key):
    class Refusing(Callback):
        def on_train_batch_end(self, *_):
            raise PermissionError(f"refused the key {api_key}")

    return Refusing()


def test_no_secret_reaches_a_tag(client, tmp_path):
    settings = {"callbacks": [{"name": refusing, "args": {"api_key": "t0ps3cret-key"}}]}
    with pytest.raises(PermissionError):
        train(PLAIN, logger(tags={"note": "uses t0ps3cret-key"}), settings)
    assert only_run(client).data.tags["trainrig.error"] == "PermissionError: refused the key <hidden>"
    assert [file for file in tmp_path.rglob("*") if file.is_file() and b"t0ps3cret-key" in file.read_bytes()] == []


class Configured(models.Lit):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters(settings)


def test_no_text_from_the_environment_reaches_any_loggers_store(client, tmp_path, monkeypatch):
    values = {f"PLAIN_NAME_{letter}": f"text-of-{letter}-here" for letter in "ABCDEFGHIJKLMNOPQRST"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    tags = [{"name": "mlflow", "args": {"tags": {"a": "${PLAIN_NAME_A}"}}}]
    tags += [{"name": "wandb", "args": {"tags": ["${PLAIN_NAME_B}"]}}]
    model = {"name": f"{__file__}:Configured", "args": {name.lower(): f"${{{name}}}" for name in values}}
    (tmp_path / "c.json").write_text(json.dumps(LIT | {"model": model, "loggers": [*tags, "tensorboard", "csv"]}))
    train("c.json", "max_epochs=1")
    assert "model.args.plain_name_t" in only_run(client).data.params
    contents = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert [value for value in values.values() if value.encode() in contents] == []


def test_a_copy_that_trains_on_gets_a_run_of_its_own_and_a_moved_folder_does_not(client):
    original = train(PLAIN, logger())
    shutil.copytree(original.folder, original.folder.with_name("copy"))
    train(PLAIN, logger(), "version=copy", "max_epochs=3", resume=True)
    original.folder.rename(original.folder.with_name("moved"))
    train(PLAIN, logger(), "version=moved", "max_epochs=4", resume=True)
    stored = client.search_runs([client.get_experiment_by_name("t").experiment_id])
    assert sorted(len(client.get_metric_history(each.info.run_id, "train/loss")) for each in stored) == [15, 20]


@pytest.fixture
def stock_logger(monkeypatch):
    monkeypatch.setattr("mlflow.set_tracking_uri", lambda uri: None)  # Lightning would set it for all later tests.
    name = "lightning.pytorch.loggers:MLFlowLogger"
    return lambda **args: {"loggers": [{"name": name, "args": {"experiment_name": "t", **args}}]}


@pytest.mark.parametrize("is_stock", [False, True])
def test_the_links_that_mlflow_prints_show_no_password(server, capsys, stock_logger, is_stock):
    uri, name = server.uri.replace("://", "://me:l1nked-pw@"), f"linked{is_stock}"
    given = stock_logger(tracking_uri=uri, experiment_name=name) if is_stock else logger(tracking_uri=uri)
    train(PLAIN, given, f"name={name}", "max_epochs=1")
    assert "l1nked-pw" not in "".join(capsys.readouterr())
    assert only_run(client_of(server.uri), name).info.status == "FINISHED"


@pytest.mark.filterwarnings("ignore")
def test_a_scripts_own_logger_has_each_value_once_after_a_resume(client, tmp_path, stock_logger):
    def script():
        own = playing.trainer(logger=MLFlowLogger(Path.cwd().name, tracking_uri=DEFAULT_URI.format(tmp_path)))
        own.fit(model := playing.Net())
        own.validate(model, verbose=False)

    playing.play(script, "stock")
    playing.crash(script, "ours", 6, checkpoint={})
    for _ in range(2):
        playing.play(script, "ours", resume=True)
        assert curves(client, "ours") == curves(client, "stock")


def test_lightnings_own_logger_takes_the_configs_keys_and_a_longer_resume(client, tmp_path, stock_logger):
    run_id = client.create_run(client.create_experiment("t")).info.run_id
    sources = [PLAIN, stock_logger(tracking_uri=DEFAULT_URI.format(tmp_path), run_id=run_id), "callbacks=[grad_norm]"]
    sources.append({"metrics": {"top@1": PLAIN["metrics"]["accuracy"]}})
    train(*sources, "max_epochs=1")
    train(*sources, resume=True)
    data = only_run(client).data
    assert (data.params["callbacks.0.name"], data.params["metrics.top_1.args.task"]) == ("grad_norm", "multiclass")
    assert (data.params["max_epochs"], data.tags["current.max_epochs"]) == ("1", "2")


@pytest.mark.parametrize("way", ["at once", "live", "after training without it"])
def test_a_restored_backup_that_trains_on_leaves_the_discarded_training_behind(client, caplog, way):
    sources = [PLAIN, logger(live=way == "live"), "schedulers=[cosine_annealing]"]
    folder = train(*sources, "max_epochs=1").folder
    shutil.copytree(folder, "backup")
    train(*sources, "max_epochs=2", resume=True)
    assert "a new MLflow run" not in caplog.text
    shutil.rmtree(folder)
    shutil.move("backup", folder)
    if way == "after training without it":
        train(*sources, "max_epochs=3", "loggers=[]", resume=True)
    run = train(*sources, "max_epochs=4", resume=True)
    stored = client.search_runs([client.get_experiment_by_name("t").experiment_id])
    (discarded,) = (each for each in stored if each.data.tags["trainrig.id"] != record(run)["id"])
    client.delete_run(discarded.info.run_id)
    assert (curves(client), "a new MLflow run" in caplog.text) == (curves_in_folder(run), True)


def test_a_test_on_other_data_leaves_the_runs_own_result(client):
    run = train(PLAIN, logger(), "max_epochs=1")
    own, *others = (run.test(*each)["test/loss"] for each in ([], ["data.test.args.seed=8"], ["data.test.args.seed=9"]))
    shown = only_run(client).data.metrics
    assert shown["test/loss"] == own
    assert sorted(value for name, value in shown.items() if name.startswith("test/loss-")) == sorted(others)


def test_a_run_of_live_objects_that_is_made_longer_in_mid_epoch_stays_one_run_with_its_own_names(client):
    for length in (3, 7):
        sources = [PLAIN, logger(), {"model": models.Net(), "max_epochs": None, "max_steps": length}]
        run = train(*sources, "schedulers=[cosine_annealing]", "callbacks=[ema]", resume=True)
    assert run.test("data.num_workers=0")["test/loss"] == only_run(client).data.metrics["test/loss"]
