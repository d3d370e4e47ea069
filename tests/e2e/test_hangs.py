"""Runs that stall, are told twice to stop, or lose their terminal."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import zoo as models
from support import ENGINE, PLAIN, assert_identical, record, train, wait_until, weights, zoo
from trainrig import Interrupted, Run, RunFailed

HANGING = Path(__file__).with_name("hanging.py")


def part(name, /, **args):
    return {"name": f"{HANGING}:{name}", "args": args}


def at(step, do, rank=0):
    return part("At", step=step, do=do, rank=rank)


_REPORTS_AT_ONCE = [
    sys.executable,
    "-c",
    "import trainrig._processes.stalls as s, trainrig._cli.main as m; s.DEFAULT_SECONDS = 1; m.main()",
]
ON_A_SHARE = PLAIN | {"data": {"train": part("Share"), "batch_size": 4, "num_workers": 2}, "max_epochs": 3}


@contextmanager
def started(config, *arguments, launcher=ENGINE, **streams):
    Path("c.json").write_text(json.dumps(config))
    with Path("log").open("w") as log:
        command = [*launcher, "train", "c.json", *arguments]
        process = psutil.Popen(command, **{"stdout": log, "stderr": log} | streams)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.wait()


def log():
    return Path("log").read_text()


def wait_for(pattern):
    wait_until(lambda: list(Path().glob(pattern)))


def assert_all_end(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_until(lambda: not any(map(is_alive, processes)), 20)


def state():
    found = record(Path("runs/t/v0"))
    return found["status"], found["error"]


def test_a_stall_raises_run_failed_with_the_stack_and_the_run_resumes_exactly(capsys):
    whole, children = train(ON_A_SHARE, "name=whole"), set(psutil.Process().children())
    with pytest.raises(RunFailed, match="no progress for 2 s"):
        train(ON_A_SHARE, {"callbacks": [at(13, "kill_the_share")], "stall_seconds": 2})
    assert re.search(r"(?s)Stack of rank 0.*dataloader\.py", capsys.readouterr().err)
    assert state()[0] == "failed" and "stalled" in state()[1]
    assert set(psutil.Process().children()) <= children
    Path("dead").unlink()
    resumed = train(ON_A_SHARE, {"callbacks": [at(13, "kill_the_share")]}, resume=True)
    assert_identical(weights(resumed), weights(whole))


def test_a_stall_shows_where_a_loader_worker_is_stuck():
    with started(ON_A_SHARE | {"callbacks": [at(2, "kill_the_share")]}, launcher=_REPORTS_AT_ONCE):
        wait_until(lambda: re.search(r"Stack of a loader worker.*\n(  .*\n)+.*in __getitem__", log()))


def test_a_retry_loop_cannot_swallow_a_stall():
    with pytest.raises(RunFailed, match="stalled"):
        train(PLAIN, {"callbacks": [at(2, "retry_for_ever")], "stall_seconds": 1})


def test_by_default_the_stack_is_printed_and_the_run_goes_on(monkeypatch, capsys):
    monkeypatch.setattr("trainrig._processes.stalls.DEFAULT_SECONDS", 0.7)
    assert train(PLAIN, {"callbacks": [at(2, "nap")]}).status == "finished"
    assert re.search(r"(?s)in nap.*has stalled.*It goes on", capsys.readouterr().err)


def test_a_long_validation_a_tuners_probe_and_a_debugger_are_no_stall():
    slow = {"train": part("Share", n=20, seconds=0.1), "val": part("Share", n=20, seconds=0.1), "batch_size": 1}
    finder = {"name": "lightning.pytorch.callbacks:LearningRateFinder", "args": {"num_training_steps": 20}}
    settings = {"data": slow, "callbacks": [finder, at(2, "sit_in_debugger")], "max_steps": 2, "stall_seconds": 1.5}
    module = {"model": part("Tunable"), "loss": None, "metrics": None, "optimizer": None}
    assert train(PLAIN | settings | module).status == "finished"
    assert Path("reached-sit_in_debugger").exists()


def test_finding_the_place_in_a_stream_a_long_save_and_a_loggers_upload_are_no_stall():
    config = PLAIN | {"data": {"train": part("Stream"), "batch_size": 1}, "max_epochs": None, "max_steps": 31}
    config |= {"callbacks": [at(30, "warn_as_slurm"), part("SlowToSave", step=31)], "checkpoint": None}
    with pytest.raises(Interrupted):
        train(config)
    Path("slow").touch()
    assert train(config, {"stall_seconds": 2, "loggers": [part("SlowToClose")]}, resume=True).status == "finished"


def test_a_save_is_excused_only_so_long(monkeypatch):
    monkeypatch.setattr("trainrig._folder.heartbeat.LONGEST_PAUSE_SECONDS", 0.1)
    with pytest.raises(RunFailed, match="stalled"):
        train(PLAIN, {"callbacks": [part("SlowToSave", step=5)], "stall_seconds": 0.5})


def test_a_suspended_process_is_no_stall_but_a_call_that_holds_pythons_lock_is():
    with started(PLAIN | {"callbacks": [at(2, "suspend"), at(7, "hold_the_lock")], "stall_seconds": 2}) as process:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(8)
        process.resume()
        assert process.wait(60) != 0
    assert "in hold_the_lock" in log()
    assert state()[0] == "failed" and "holds Python's lock" in state()[1]


def test_a_second_signal_ends_a_stuck_run_and_its_workers_and_runs_shows_the_last_progress(engine):
    with started(ON_A_SHARE | {"callbacks": [at(2, "kill_the_share"), at(3, "deadlock_in_c")]}) as process:
        wait_for("reached-deadlock_in_c")
        workers = process.children()
        process.terminate()
        time.sleep(2)  # Any sooner, the second would count as the first's echo.
        wait_until(lambda: re.search(r"running .* last progress 0:\d\d:\d\d ago", engine("runs").out))
        process.terminate()
        assert process.wait(30) == 143
    assert_all_end(workers)
    assert (state()[0], "in deadlock_in_c" in log(), "progress 0" in engine("runs").out) == ("interrupted", True, False)


def test_from_python_a_second_signal_raises_interrupted():
    with pytest.raises(Interrupted, match="second signal") as stop:
        train(PLAIN, {"callbacks": [at(7, "insist")]})
    assert (stop.value.signum, stop.value.step, state()[0]) == (signal.SIGUSR2, 5, "interrupted")


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": [at(2, "signal_twice")]},
        {"callbacks": [at(2, "warn_as_slurm")], "trainer": {"plugins": [{"class_path": f"{HANGING}:SlowDisk"}]}},
    ],
    ids=["one signal delivered twice", "SIGTERM during the save for SIGUSR1"],
)
def test_a_schedulers_signals_lose_no_save(settings):
    with pytest.raises(Interrupted, match="Nothing is lost"):
        train(PLAIN, settings)
    assert record(Run.open("runs/t"))["saved_step"] == 2


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR2"])
def test_other_signals_save_like_sigterm_unless_nohup_ignores_them(engine, config_file, tmp_path, name):
    number, callbacks = signal.Signals[name], json.dumps([zoo("Fault", fuse="fuse")])
    before = signal.signal(number, lambda *_: None)
    try:
        models.arm(tmp_path / "fuse", 3, name)
        assert engine("train", config_file, f"callbacks={callbacks}").status == 128 + number
        assert record(Run.open("runs/t"))["saved_step"] == 3
        signal.signal(number, signal.SIG_IGN)
        models.arm(tmp_path / "fuse", 3, name)
        assert engine("train", config_file, f"callbacks={callbacks}").status == (0 if name == "SIGHUP" else 140)
    finally:
        signal.signal(number, before)


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /dev/full.")
def test_a_closed_terminal_and_a_full_disk_fail_no_run():
    terminal, screen = pty.openpty()
    config = PLAIN | {"callbacks": [part("Chatty")]}
    with open("/dev/full", "w") as full, started(config, stdout=screen, stderr=full) as process:
        os.close(screen)
        seen = b""
        while b"a step" not in seen:
            seen += os.read(terminal, 100)
        os.close(terminal)
        assert process.wait(120) == 0
    assert state() == ("finished", None)


def test_a_closed_pipe_fails_no_run_and_stuck_workers_end_with_a_killed_parent():
    config = ON_A_SHARE | {"callbacks": [part("Chatty"), at(13, "kill_the_share")]}
    with started(config, stdout=subprocess.PIPE) as process:
        process.stdout.close()
        wait_until(lambda: process.poll() is not None or list(Path().glob("blocked-*")))
        workers = process.children()
        process.kill()
        assert_all_end(workers)
    assert log().count("Output is being lost: Broken pipe") == 1


TWO_RANKS = PLAIN | {"devices": 2, "data": {"train": part("Share"), "batch_size": 4}}


def test_a_stall_names_the_rank_that_the_others_wait_for_but_waiting_for_a_busy_one_is_none(capfd):
    uneven = {"val": part("Share", n=60, seconds=0.15, slow_rank=0), "batch_size": 1}
    settings = {"data": TWO_RANKS["data"] | uneven, "callbacks": [at(22, "retry_for_ever", 1)], "stall_seconds": 3}
    with pytest.raises(RunFailed, match=r"^the run has stalled.*Behind: rank 1, which the others wait for"):
        train(TWO_RANKS, settings)
    assert re.search(r"(?s)Stack of rank 0.*backward.*Stack of rank 1.*in retry_for_ever", capfd.readouterr().err)
    assert state()[0] == "failed" and "Behind: rank 1" in state()[1]


@pytest.mark.cold_start
def test_under_torchrun_another_rank_records_that_rank_0_does_not_answer():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        torchrun += [f"--master-port={server.getsockname()[1]}", "-m", "trainrig"]
    config = TWO_RANKS | {"callbacks": [at(3, "suspend")], "stall_seconds": 3}
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with started(config, launcher=torchrun, env=os.environ | loopback) as process:
        wait_until(lambda: process.poll() is not None or "Behind: rank 0, with no answer" in log())
        assert state()[0] == "failed" and "Behind: rank 0" in state()[1]


def test_the_launcher_names_a_stopped_rank_and_a_second_signal_ends_the_group():
    with started(TWO_RANKS | {"callbacks": [at(3, "suspend", 1)]}) as process:
        wait_until(lambda: "Rank 1 is stopped" in log())
        ranks = process.children(recursive=True)
        process.send_signal(signal.SIGHUP)
        time.sleep(2)
        process.terminate()
        assert process.wait(30) == 143
    assert_all_end(ranks)
    assert state()[0] == "interrupted"
