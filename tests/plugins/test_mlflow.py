"""The real client, on SQLite and through a real `mlflow server` on loopback."""

import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests
import torch
from lightning.pytorch import Callback

import zoo as models
from support import ENGINE, PLAIN, record, train, wait_until, zoo
from trainrig import ConfigError, Engine, Interrupted, Run, testing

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
def server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri={DEFAULT_URI.format(folder)}", f"--artifacts-destination={folder / 'served'}"]
    # No background workers, and no catalogue of language models to fetch.
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    process = psutil.Popen(command, env=os.environ | quiet)

    def is_up():
        assert process.poll() is None, "the server exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_up, 240)
        assert requests.get(f"{uri}/health", timeout=120).ok
        yield uri
    finally:
        family = [process, *process.children(recursive=True)]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def test_a_killed_and_resumed_run_reads_back_whole_through_a_server(tmp_path, config_file, monkeypatch):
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

    with server(tmp_path) as uri:
        client = client_of(uri)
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

        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        other = train(PLAIN, logger(), "name=sent", "work_dir=elsewhere")
        assert curves(client, "sent") == curves_in_folder(other)
        assert list(tmp_path.glob("served/**/config.yaml"))
        assert not list(tmp_path.glob("elsewhere/ml*"))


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


def test_evaluating_again_repeats_nothing_and_leaves_the_curves_alone(client):
    run = train(PLAIN, logger(), "checkpoint.monitor=val/loss")
    run.test()
    before = curves(client)
    run.test()
    run.validate("data.val.args.seed=5")
    with pytest.raises(ConfigError, match="no data to test"):
        run.test("data.test=null")
    assert (curves(client), only_run(client).info.status) == (before, "FINISHED")


def test_live_values_arrive_before_a_checkpoint_and_are_not_repeated(client, tmp_path, monkeypatch):
    monkeypatch.setattr("trainrig._reporting.metrics_log._SAVE_EVERY_SECONDS", 0)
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


def test_values_go_in_batches_and_an_outage_loses_none(client, monkeypatch, caplog):
    log_batch, sizes = type(client).log_batch, []

    def flaky(self, run_id, metrics=(), **more):
        if metrics:
            sizes.append(len(metrics))
            if len(sizes) == 2:
                raise ConnectionError("down")
        return log_batch(self, run_id, metrics, **more)

    monkeypatch.setattr(type(client), "log_batch", flaky)
    run = train(PLAIN, logger(), "max_epochs=3")
    assert (curves(client), len(sizes)) == (curves_in_folder(run), 3)
    assert "The plugin mlflow failed in trainrig_checkpoint_saved: ConnectionError: down" in caplog.text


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


def test_what_cannot_work_fails_before_training(client, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="upload_best needs a best checkpoint"):
        train(PLAIN, logger(upload_best=True))
    client.delete_experiment(client.create_experiment("t", str(tmp_path / "artifacts")))
    with pytest.raises(ConfigError, match="experiment 't' was deleted"):
        train(PLAIN, logger())
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:  # It is ours, and does not listen.
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match=r"mlflow cannot use http://127\.0\.0\.1") as refusal:
            train(PLAIN, logger(tracking_uri=f"http://me:t0ps3cret@127.0.0.1:{closed.getsockname()[1]}"))
    assert ("t0ps3cret" in str(refusal.value), list(tmp_path.glob("runs/t/v*"))) == (False, [])


def test_a_resume_ends_a_run_that_was_killed_just_after_its_last_checkpoint(client):
    run = train(PLAIN, logger())
    file = run.folder / "run.json"
    file.write_text(file.read_text().replace('"finished"', '"running"'))
    client.update_run(only_run(client).info.run_id, status="RUNNING")
    train(PLAIN, logger(), resume=True)
    assert (only_run(client).info.status, curves(client)) == ("FINISHED", curves_in_folder(run))
