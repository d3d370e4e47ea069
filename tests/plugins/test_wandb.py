"""The real SDK online, against a stand-in for its server on loopback. test_loggers.py has offline mode."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from lightning.pytorch import Callback

import zoo as models
from outages import At, Relay, WandbServer
from support import PLAIN, record, train, wait_until, zoo
from trainrig import ConfigError, ServiceLogger

STEP = "trainer/global_step"
ONLINE = PLAIN | {"loggers": ["wandb"]}


@pytest.fixture
def server(monkeypatch):
    import wandb

    with WandbServer() as stand_in, closing(Relay(stand_in.server_port)) as stand_in.relay:
        for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(name, stand_in.relay.url)
        for name, value in {"MODE": "online", "API_KEY": "f00d" * 10, "X_DISABLE_STATS": "true"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", "netrc")
        monkeypatch.setattr("trainrig._trainer.reporting.services._SHORTEST_REST", 0.05)
        yield stand_in
        stand_in.relay.set("up")
        wandb.teardown()  # While the server still answers.
        stand_in.shutdown()


def curves(rows, step):
    found = {}
    for row in rows:
        for name in row.keys() - {step, "stage"}:
            if not name.startswith("_"):
                found.setdefault(name, []).append((row[step], row[name]))
    return found


def assert_has_history(server, run, run_id=None):
    assert curves(server.history(run_id or record(run)["id"]), STEP) == curves(run.history, "step")


def test_an_outage_from_the_start_is_made_up_for_in_mid_run(server, caplog):
    class Own(Callback):
        def on_train_epoch_end(self, *_):
            import wandb

            wandb.log({"own": 1})

    def mend():
        server.relay.set("up")
        wait_until(lambda: server.runs)

    server.relay.set("reset")
    run = train(ONLINE, {"callbacks": [At({7: mend}), Own]})
    assert_has_history(server, run)
    assert "may lack" not in caplog.text
    rows = server.history(record(run)["id"])
    subprocess.run([sys.executable, "-m", *shlex.split(re.search("wandb sync .*", caplog.text)[0])], check=True)
    synced = server.history(record(run)["id"])
    assert (synced[: len(rows)], [row[STEP] for row in synced if "own" in row]) == (rows, [4, 9])


@pytest.mark.parametrize("outage", ["reset", "hang", "rows only"])
def test_an_outage_that_outlasts_the_run_blocks_no_exit_and_a_resume_sends_the_rest(
    server, caplog, monkeypatch, outage
):
    def cut():
        monkeypatch.setattr(ServiceLogger, "seconds_to_answer", 0.2)
        server.takes_rows = False
        server.relay.set("up" if outage == "rows only" else outage)

    train(ONLINE, {"callbacks": [At({})]}, "max_epochs=1")
    run = train(ONLINE, {"callbacks": [At({7: cut})]}, resume=True)
    assert (run.status, "run the same command with version=v0 --resume" in caplog.text) == ("finished", True)
    assert not [each for each in psutil.Process().children() if each.name() == "wandb-core"]
    monkeypatch.setattr(ServiceLogger, "seconds_to_answer", 30)
    server.takes_rows = True
    server.relay.set("up")
    train(ONLINE, {"callbacks": [At({})]}, "version=v0", resume=True)
    assert_has_history(server, run)


@pytest.mark.parametrize(("live", "at_crash"), [(False, 5), (True, 7)])
def test_a_crash_leaves_each_step_once(server, tmp_path, live, at_crash):
    settings = {"loggers": [{"name": "wandb", "args": {"live": live}}], "callbacks": [zoo("Fault", fuse="fuse")]}
    models.arm(tmp_path / "fuse", 8, "raise")
    with pytest.raises(ArithmeticError):
        train(PLAIN, settings)
    (run_id,) = server.runs

    def steps():
        return [row[STEP] for row in server.history(run_id) if "train/loss" in row]

    assert (steps(), server.runs[run_id]["exit"]) == (list(range(1, at_crash + 1)), 1)
    train(PLAIN, settings, resume=True)
    assert (steps(), server.runs[run_id]["exit"]) == (list(range(1, 11)), 0)


def test_a_deleted_run_is_replaced_by_one_with_the_whole_history(server):
    server.deleted.add(record(train(ONLINE))["id"])
    train(ONLINE, "max_epochs=3", resume=True)
    run = train(ONLINE, "max_epochs=4", resume=True)
    (replacement,) = server.runs.keys() - server.deleted
    assert_has_history(server, run, replacement)


def test_a_run_goes_on_if_the_users_code_finishes_it(server):
    import wandb

    assert_has_history(server, train(ONLINE, {"callbacks": [At({7: wandb.finish})]}))


def test_a_refused_key_is_no_outage(server, tmp_path):
    server.refuses_key = True
    with pytest.raises(ConfigError, match=r"wandb cannot start.*not logged in"):
        train(ONLINE)
    assert not list(tmp_path.glob("runs/t/v*"))


@pytest.mark.parametrize("is_of_earlier_release", [False, True])
@pytest.mark.parametrize("given", [{}, {"id": "mine"}])
def test_a_copy_that_trains_on_gets_a_run_of_its_own(server, given, is_of_earlier_release):
    settings = {"loggers": [{"name": "wandb", "args": given}]}
    original = train(PLAIN, settings)
    if is_of_earlier_release:
        (original.folder / "wandb" / "progress.json").unlink()
    shutil.copytree(original.folder, original.folder.with_name("copy"), symlinks=True)
    for epochs in (3, 4):
        copy = train(PLAIN, settings, "version=copy", f"max_epochs={epochs}", resume=True)
    assert_has_history(server, original, given.get("id"))
    assert_has_history(server, copy)
