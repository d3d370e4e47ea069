"""Runs and commands at a URL. A machine is lost by deleting its cache."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import safetensors.torch
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from s3 import BUCKET, KEY, SECRET, WEED, Proxy, client
from support import ENGINE, PLAIN, REPO, assert_identical, train, wait_until, weights, zoo
from trainrig import ConfigError, Interrupted, Run, RunFailed, attach, fetched
from trainrig._folder.folder import mark_failed
from zoo import arm

RANKED = PLAIN | {"max_epochs": 3, "checkpoint": {"monitor": "val/loss", "top_k": 3}}
SCRIPT = f"""
import sys
sys.path.insert(0, {str(REPO / "tests")!r})
import lightning.pytorch as pl, torch, zoo
pl.seed_everything(0)
model, loader = zoo.Lit(noisy=True), torch.utils.data.DataLoader(zoo.points(), 8, shuffle=True)
pl.Trainer(max_epochs=2, accelerator="cpu", callbacks=[zoo.Fault("fuse")]).fit(model, loader)
torch.save(model.state_dict(), "weights.pt")
"""


@pytest.fixture
def lose_disk(tmp_path):
    return lambda: shutil.rmtree(tmp_path / "cache")


@contextmanager
def started(*arguments, command=ENGINE, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    with subprocess.Popen([*command, *arguments], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process):
    said = process.communicate(timeout=300)[1]
    return process.returncode, said


def last_weights(run):
    fetched(run.folder / "checkpoints/last.ckpt")
    return weights(run)


def test_a_stopped_run_goes_on_from_an_empty_disk_and_takes_only_what_it_needs(
    bucket, s3, lose_disk, tmp_path, monkeypatch
):
    config = RANKED | {"callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}
    unbroken = train(config)
    arm(tmp_path / "fuse", 12, "SIGTERM")
    with pytest.raises(Interrupted, match=f"step 12 of {bucket}/t/v0"):
        train(config, f"work_dir={bucket}", resume=True)
    lose_disk()
    with Proxy(s3) as proxy, monkeypatch.context() as patch:
        for name, value in proxy.environment.items():
            patch.setenv(name, value)
        train(config, f"work_dir={bucket}", resume=True)
    assert len([path for verb, path in proxy.requests if verb == "GET" and path.endswith(".ckpt")]) == 2  # Of 3.
    lose_disk()
    run = Run.open(f"{bucket}/t")
    assert (run.status, run.history, run.best) == ("finished", unbroken.history, unbroken.best)
    assert (run.config["work_dir"], repr(run)) == (bucket, f"Run.open('{bucket}/t/v0')")
    assert_identical(last_weights(run), weights(unbroken))
    assert sorted(os.listdir(run.folder / "checkpoints")) == sorted(os.listdir(unbroken.folder / "checkpoints"))
    tool, prefix = client(s3), bucket.rpartition("/")[2]
    for each in tool.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]:
        data = tool.get_object(Bucket=BUCKET, Key=each["Key"])["Body"].read()
        assert SECRET.encode() not in data and KEY.encode() not in data


def test_a_callback_that_asks_for_the_kept_checkpoints_gets_whole_files(bucket, lose_disk, tmp_path):
    (tmp_path / "reader.py").write_text(
        "import lightning.pytorch as pl, torch\n"
        "class Reader(pl.Callback):\n"
        "    def on_train_end(self, trainer, module):\n"
        "        steps = [torch.load(file)['global_step'] for file in trainer.checkpoint_callback.best_k_models]\n"
        "        torch.save(sorted(steps), 'steps.pt')\n"
    )
    config = RANKED | {"work_dir": bucket, "callbacks": ["reader.py:Reader"], "max_epochs": 2}
    train(config)
    lose_disk()
    train(config, "max_epochs=3", resume=True)
    assert torch.load("steps.pt") == [5, 10, 15]


def test_each_command_takes_a_url(bucket, lose_disk, engine, tmp_path):
    local, url = train(RANKED), f"{bucket}/t/v0"
    train(RANKED, f"work_dir={bucket}")

    def elsewhere(*arguments):
        lose_disk()
        done = engine(*arguments)
        assert done.status == 0, done.err
        return done.out

    elsewhere("test", url)
    (row,) = json.loads(elsewhere("runs", bucket, "--json"))
    assert (row["folder"], row["metrics"]["test/loss"]) == (url, local.test()["test/loss"])
    elsewhere("predict", url, "--output", "p.pt", "--checkpoint", "previous.ckpt")
    assert torch.equal(torch.load("p.pt"), local.predict(checkpoint="previous.ckpt"))
    elsewhere("export", f"{bucket}/t", "--output", "m.safetensors")
    assert_identical(safetensors.torch.load_file("m.safetensors"), local.load_model().state_dict())
    assert "sgd" in elsewhere("list-plugins", "--run", url)
    engine("train", "--from", local.folder, "max_epochs=4")
    for _ in range(2):
        elsewhere("train", "--from", url, "max_epochs=4", "--resume")
    lose_disk()
    first, branch = Run.find(bucket)
    assert (branch.parent.folder, branch.record["parent"]["folder"]) == (first.folder, url)
    assert_identical(last_weights(branch), weights(Run.open("runs/t/v1")))
    assert not (tmp_path / "s3:").exists()


def test_start_from_takes_a_run_one_of_its_checkpoints_or_any_object(bucket, s3, lose_disk):
    local, prefix = train(RANKED), bucket.rpartition("/")[2]
    train(RANKED, f"work_dir={bucket}")
    client(s3).upload_file(str(local.folder / "checkpoints/last.ckpt"), BUCKET, f"{prefix}/given/w.ckpt")
    previous, last = (local.folder / "checkpoints" / name for name in ("previous.ckpt", "last.ckpt"))
    for there, here in {"t/v0/checkpoints/previous.ckpt": previous, "given/w.ckpt": last, "t": local.folder}.items():
        lose_disk()
        run, expected = (train(PLAIN, "max_epochs=1", f"start_from={each}") for each in (f"{bucket}/{there}", here))
        assert_identical(weights(run), weights(expected))
    assert run.config["start_from"] == f"{bucket}/t/v0"
    with pytest.raises(ConfigError, match=f"there is no file or run {bucket}/none"):
        train(PLAIN, f"start_from={bucket}/none")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("train CONFIG work_dir=s3://no-such-bucket/runs", "there is no such bucket"),
        (f"train CONFIG work_dir=s3://{KEY}:{SECRET}@runs/x", "Give keys in the environment"),
        ("train CONFIG work_dir=s3://runs/../../x", "no . or .."),
        ("train CONFIG work_dir=URL buckets.lease_seconds=0", "lease_seconds"),
        ("train CONFIG work_dir=URL loggers=[mlflow]", "Give the tracking_uri"),
        ("sweep CONFIG work_dir=URL seed=1,2", "a sweep cannot be kept at a URL"),
        ("submit train CONFIG work_dir=URL --dry-run", "a job cannot be submitted to a URL"),
        ("train URL/t/v0/config.yaml", "a config cannot be read from a URL"),
        ("test URL/t/v9", "there is no run at s3://"),
        ("export runs/t --output URL/m.safetensors", "only a run can be written"),
        ("runs runs --plot URL/curves.png", "only a run can be written"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(bucket, engine, config_file, tmp_path, words, reason):
    done = engine(*words.replace("CONFIG", str(config_file)).replace("URL", bucket).split())
    assert (done.status, reason in done.err, SECRET in done.err) == (2, True, False), done.err
    assert not (tmp_path / "s3:").exists()
    assert json.loads(engine("runs", bucket, "--json").out or "[]") == []


@pytest.mark.skipif(not WEED, reason="moto checks no key")
def test_a_wrong_key_is_an_error_before_training(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    with pytest.raises(ConfigError, match="the key is wrong"):
        train(PLAIN, f"work_dir={bucket}")


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"])
def test_a_key_that_ends_in_a_line_break_is_named_as_the_cause(bucket, engine, monkeypatch, name):
    monkeypatch.setenv(name, f"{SECRET}\n")
    done = engine("runs", bucket)
    assert (done.status, "has a line break" in done.err, SECRET in done.err) == (2, True, False), done.err


def test_a_replacement_waits_for_a_machine_that_still_saves_and_fences_one_that_has_frozen(bucket, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import lightning.pytorch as pl, os, pathlib, time\n"
        "class Slow(pl.Callback):\n"
        "    def on_train_batch_end(self, trainer, *_):\n"
        "        if (step := trainer.global_step) == int(os.environ.get('SLOW_AT', 0)):\n"
        "            pathlib.Path(f'at{step}').touch()\n"
        "            while pathlib.Path(f'at{step}').exists():\n"
        "                time.sleep(0.02)\n"
    )
    config = PLAIN | {"callbacks": [f"{tmp_path}/slow.py:Slow"], "buckets": {"lease_seconds": 3}}
    (tmp_path / "c.json").write_text(json.dumps(config | {"work_dir": bucket}))
    with started("train", "c.json", "--resume", TRAINRIG_CACHE="one", SLOW_AT="3") as one:
        wait_until((tmp_path / "at3").exists)
        assert Run.open(f"{bucket}/t").status == "running"
        with started("train", "c.json", "--resume", TRAINRIG_CACHE="two", SLOW_AT="7") as two:
            assert any("Another machine has" in line for line in two.stderr)
            one.terminate()
            (tmp_path / "at3").unlink()
            assert ended(one)[0] == 128 + signal.SIGTERM
            wait_until((tmp_path / "at7").exists)
            frozen = [psutil.Process(two.pid), *psutil.Process(two.pid).children()]
            with ExitStack() as thaw:
                for each in frozen:
                    each.suspend()
                    thaw.callback(each.resume)
                run = train("c.json", resume=True)
            status, said = ended(two)  # In the middle of a step that never ends.
    assert (status, "another process has taken over" in said) == (1, True), said
    assert (run.folder.name, run.status) == ("v0", "finished")
    assert_identical(last_weights(run), weights(train(config)))


def test_status_control_and_clean_reach_a_run_on_another_machine(bucket, engine, tmp_path, lose_disk):
    (tmp_path / "slow.py").write_text(
        "import lightning.pytorch as pl, time\n"
        "class Slow(pl.Callback):\n"
        "    def on_train_batch_end(self, trainer, *_):\n"
        "        time.sleep(0.3 if trainer.global_step > 20 else 0)\n"
    )
    config = RANKED | {"callbacks": ["slow.py:Slow"], "max_epochs": 999, "buckets": {"lease_seconds": 3}}
    (tmp_path / "c.json").write_text(json.dumps(config | {"work_dir": bucket, "checkpoint": {"top_k": -1}}))
    url = f"{bucket}/t/v0"
    with started("train", "c.json", TRAINRIG_CACHE="elsewhere") as training:
        wait_until(lambda: json.loads(engine("status", url, "--json").out or "{}").get("step", 0) > 20)
        assert json.loads(engine("status", url, "--json").out)["status"] == "running"
        assert "is live" in engine("clean", bucket, "--yes").out
        saved = json.loads(engine("control", url, "save", "--json").out)
        assert saved["file"] == f"{url}/checkpoints/requested-{saved['step']}.ckpt"
        Run.open(url).load_model(checkpoint=saved["file"])
        stopped = json.loads(engine("control", url, "stop", "--json").out)
        assert Run.open(url).record["saved_step"] == stopped["step"]
        status, said = ended(training)
        assert status == 0 and f"at step {stopped['step']} of {url}." in said
    assert (Run.open(url).folder / "checkpoints/main-step5.ckpt").exists()
    assert "Deleted" in engine("clean", bucket, "--yes").out
    lose_disk()
    assert not (Run.open(url).folder / "checkpoints/main-step5.ckpt").exists()
    assert last_weights(Run.open(url))


def test_training_goes_on_in_an_outage_and_waits_once_work_is_at_risk(bucket, s3, lose_disk, monkeypatch, caplog):
    import lightning.pytorch as pl

    from trainrig_buckets import mirror

    class Outage(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                proxy.fault = lambda verb, path: None if "Training waits" in caplog.text else "down"
            if trainer.global_step == 12:
                wait_until(lambda: "Nothing can be uploaded" in caplog.text)
                assert "Training waits" not in caplog.text
                monkeypatch.setattr(mirror, "_LEASES_OF_WORK_AT_RISK", 1)

    monkeypatch.setattr(mirror, "_LEASES_OF_WORK_AT_RISK", 1000)
    with Proxy(s3) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        train(RANKED, {"work_dir": bucket, "callbacks": [Outage()], "buckets": {"lease_seconds": 1}})
        assert "Training waits" in caplog.text
        lose_disk()
        assert Run.open(f"{bucket}/t").record["saved_step"] == 15


def test_a_stop_in_an_outage_does_not_claim_that_nothing_is_lost(bucket, s3, monkeypatch):
    import lightning.pytorch as pl

    class Outage(pl.Callback):
        def on_train_batch_end(self, *_):
            proxy.fault = lambda verb, path: "down"
            signal.raise_signal(signal.SIGTERM)

    with Proxy(s3) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(RunFailed, match="the newest files have not reached"):
            train(PLAIN, {"work_dir": bucket, "callbacks": [Outage()], "buckets": {"lease_seconds": 1}})


def test_a_script_goes_on_from_an_empty_disk(bucket, lose_disk, tmp_path):
    def script(*words):
        with started("run", "--resume", *words, "train.py", PYTHONHASHSEED="0") as process:
            return ended(process)

    (tmp_path / "train.py").write_text(SCRIPT)
    assert script()[0] == 0
    unbroken = torch.load("weights.pt")
    arm(tmp_path / "fuse", 7, "SIGTERM")
    assert script(f"work_dir={bucket}")[0] == 128 + signal.SIGTERM
    lose_disk()
    shutil.rmtree("lightning_logs")
    status, said = script(f"work_dir={bucket}")
    assert (status, f"Resuming {bucket}/train/v0 from step 7" in said) == (0, True), said
    assert_identical(torch.load("weights.pt"), unbroken)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_scripts_own_checkpoints_outlive_its_disk(bucket, lose_disk, engine, tmp_path, save_last):
    (tmp_path / "own.py").write_text(
        "import lightning.pytorch as pl, torch\n"
        "class Net(pl.LightningModule):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.weight = torch.nn.Parameter(torch.zeros(2**18))\n"
        "    def forward(self, batch):\n"
        "        return self.weight[:1]\n"
        "    def training_step(self, batch):\n"
        "        self.log('distance', abs(self.current_epoch - 1.2))\n"
        "        return -self.weight.sum()\n"
        "    def configure_optimizers(self):\n"
        "        return torch.optim.SGD(self.parameters(), 1)\n"
        "def data():\n"
        "    return torch.zeros(1, 1)\n"
    )

    def fit():
        kept = ModelCheckpoint("kept", "{epoch}", monitor="distance", save_top_k=2, save_last=save_last)
        trainer = Trainer(max_epochs=5, accelerator="cpu", logger=False, callbacks=[kept, Crash()])
        attach(trainer, work_dir=bucket, name="own", resume=True).fit(own["Net"](), [torch.zeros(1)])

    class Crash(Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 4 and not crashed:
                crashed.append(shutil.move("kept", "lost"))
                raise ZeroDivisionError

    own, crashed = runpy.run_path("own.py"), []
    with pytest.raises(ZeroDivisionError):
        fit()
    lose_disk()
    fit()
    steps = {file.stem: torch.load(file)["state_dict"]["weight"][0] for file in (tmp_path / "kept").iterdir()}
    assert steps == {"epoch=1": 2, "epoch=2": 3, "last": 3}
    lose_disk()
    shutil.rmtree("kept")
    parts = "model=own.py:Net", "data.predict=own.py:data"
    done = engine("predict", f"{bucket}/own", *parts, "--checkpoint", "best", "--output", "best.pt")
    assert done.status == 0, done.err
    assert torch.load("best.pt").tolist() == [2]


NODE = """
import ctypes, os, pathlib
libc, ids = ctypes.CDLL(None), {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
assert libc.unshare(0x10000000 | 0x20000) == 0  # CLONE_NEWUSER and CLONE_NEWNS
for name, text in ids.items():
    pathlib.Path("/proc/self", name).write_text(text)
assert libc.mount(b"tmpfs", b"cache", b"tmpfs", 0, None) == 0
from trainrig._cli.main import main
main()
"""
"""`engine`, with a cache that is empty and that no other process sees."""


def test_ranks_of_the_launcher_upload_before_they_exit_and_a_busy_run_says_try_again(
    bucket, engine, lose_disk, tmp_path
):
    config = PLAIN | {"work_dir": bucket, "devices": 2, "callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}
    (tmp_path / "c.json").write_text(json.dumps(config))
    arm(tmp_path / "fuse", 2, "SIGTERM", rank=1)
    assert engine("train", "c.json").status == 128 + signal.SIGTERM
    lose_disk()
    run = Run.open(f"{bucket}/t")
    assert (run.status, run.record["saved_step"], run.is_live) == ("interrupted", 2, False)
    with run.locked():
        assert engine("train", "c.json", "--resume").status == 75


def test_a_run_whose_rank_0_has_crashed_shows_as_failed_on_any_machine(bucket, lose_disk, tmp_path):
    arm(tmp_path / "fuse", 5, "SIGKILL")
    with pytest.raises(RunFailed, match="SIGKILL"):
        train(PLAIN, {"work_dir": bucket, "devices": 2, "callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]})
    lose_disk()
    run = Run.open(f"{bucket}/t")
    assert (run.status, run.is_live) == ("failed", False)
    assert "SIGKILL" in run.record["error"]


def test_a_late_failure_is_not_recorded_over_the_attempt_of_a_successor(bucket, monkeypatch, tmp_path):
    first = train(PLAIN, f"work_dir={bucket}")
    run_id = first.record["id"]
    monkeypatch.setenv("TRAINRIG_CACHE", str(tmp_path / "successor"))
    second = train(PLAIN, f"work_dir={bucket}", "max_epochs=3", resume=True)
    with second.locked():  # As a kill leaves it.
        (second.folder / "run.json").write_text(json.dumps(second.record | {"status": "running"}))
    (first.folder / "run.json").write_text((second.folder / "run.json").read_text())
    mark_failed(first.folder, run_id, RunFailed("rank 0 was killed"))
    assert Run.open(f"{bucket}/t").status == "interrupted"


def test_properties_that_are_read_together_ask_the_bucket_once(bucket, s3, monkeypatch):
    train(PLAIN, f"work_dir={bucket}")
    clock = [0.0]
    monkeypatch.setattr("trainrig._cli.run.monotonic", lambda: clock[0], raising=False)
    with Proxy(s3) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        run = Run.open(f"{bucket}/t/v0")
        for expected in (0, 1):
            proxy.requests.clear()
            assert (run.status, run.is_live) == ("finished", False) and run.history and run.config and run.attempts
            assert len(proxy.requests) == expected
            clock[0] += 1


def _can_have_own_disks():
    return bool(shutil.which("unshare")) and subprocess.run(["unshare", "-rm", "true"], check=False).returncode == 0


@pytest.mark.skipif(not _can_have_own_disks(), reason="it needs a mount namespace for each node")
def test_shards_and_stages_pass_between_nodes_that_share_no_disk(bucket, tmp_path):
    stages = [{"name": "a", "max_epochs": 2}, {"name": "b", "max_epochs": 1, "start_from": "best"}]
    config = RANKED | {"strategy": "fsdp", "stages": stages, "callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}
    (tmp_path / "c.json").write_text(json.dumps(config | {"work_dir": bucket, "num_nodes": 2, "devices": 1}))
    (tmp_path / "cache").mkdir()

    def on_two_nodes():
        with socket.create_server(("127.0.0.1", 0)) as server:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": "2"}
        meeting |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        with ExitStack() as nodes:
            words, ranks = ("train", "c.json", "--resume"), [{"RANK": x, "GROUP_RANK": x} for x in "01"]
            both = [
                nodes.enter_context(started(*words, command=[sys.executable, "-c", NODE], **meeting, **x))
                for x in ranks
            ]
            return list(zip(*map(ended, both), strict=True))

    arm(tmp_path / "fuse", 4, "SIGTERM")
    statuses, said = on_two_nodes()
    assert statuses == (143, 143), said
    statuses, said = on_two_nodes()
    assert statuses == (0, 0), said
    run, unbroken = Run.open(f"{bucket}/t"), train(config, "devices=2")
    assert run.history == unbroken.history
    assert_identical(*(each.load_model(checkpoint="last").state_dict() for each in (run, unbroken)))
