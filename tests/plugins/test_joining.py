"""Ranks that something else has started, on loopback."""

import atexit
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

import zoo as models
from ranks import on_ranks
from support import ENGINE, PLAIN, assert_identical, record, train, weights, zoo
from trainrig import ConfigError, Run, RunFailed
from trainrig._ranks.world import World
from trainrig_ddp import interface, meeting

SECOND = timedelta(seconds=1)


@pytest.fixture(autouse=True)
def port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free = server.getsockname()[1]
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    return free


def test_a_rank_that_waits_says_for_which_and_where(port, caplog):
    with pytest.raises(RunFailed, match=rf"rank 2 has waited 1 s at 127.0.0.1:{port} for rank 0 \(Connection refused"):
        meeting.meet(2, 4, SECOND)
    with ThreadPoolExecutor() as threads:
        threads.submit(meeting.meet, 2, 4, 5 * SECOND)
        with pytest.raises(RunFailed, match="for ranks 1, 3 of 4"):
            meeting.meet(0, 4, 2 * SECOND)
    assert f"Rank 0 has waited 1 s at 127.0.0.1:{port} for ranks 1, 3 of 4." in caplog.text


def test_a_second_attempt_in_torchruns_store_reads_nothing_of_the_first(port, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    agents = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    for _ in range(2):
        with ThreadPoolExecutor() as threads:
            first, second = threads.map(lambda rank: meeting.meet(rank, 2, 30 * SECOND), range(2))
        assert not second.check(["address"])
        first.set("address", "here")
        assert (second.get("address"), agents.check(["address"])) == (b"here", False)


@pytest.mark.parametrize(
    ("rank", "own_name", "given", "expected"),
    [
        pytest.param(1, "127.0.1.1", None, "fabric", id="towards rank 0"),
        pytest.param(0, "127.0.1.1", None, "fabric", id="rank 0 towards another node"),
        pytest.param(1, "172.17.0.1", None, None, id="a name that gloo can use"),
        pytest.param(1, "127.0.1.1", "mine", "mine", id="the user's choice"),
    ],
)
def test_gloo_does_not_listen_on_loopback_among_several_nodes(monkeypatch, rank, own_name, given, expected):
    """The node's interfaces and routes are imitated."""
    own = f"10.0.0.{rank + 1}"
    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "fabric": own}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {k: [SimpleNamespace(address=v)] for k, v in cards.items()})
    monkeypatch.setattr(interface, "_own_address_towards", lambda host: None if (host, rank) == ("first", 0) else own)
    monkeypatch.setattr(socket, "gethostname", lambda: own_name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", given or "")
    store = dist.HashStore()
    store.set("address/1", "10.0.0.2")
    interface.choose_interface(store, rank, 2, "first")
    assert (os.environ["GLOO_SOCKET_IFNAME"] or None) == expected


def _train_and_exit(failing):
    """With NCCL, `destroy_process_group` waits for the other ranks."""
    calls = []
    atexit._clear()
    dist.destroy_process_group = lambda: calls.append("destroy")
    if failing:
        models.arm(Path(f"fuse{os.environ['RANK']}"), 1, "raise", int(os.environ["RANK"]))
    with suppress(ArithmeticError, RunFailed, RuntimeError):
        train(PLAIN, {"max_steps": 2, "callbacks": [zoo("Fault", fuse=f"fuse{os.environ['RANK']}")]})
    vars(sys).pop("last_value", None)  # pytest sets it for a test that has failed.
    atexit._run_exitfuncs()
    return calls


@pytest.mark.parametrize(("failing", "calls"), [(True, []), (False, ["destroy"])])
def test_a_rank_that_has_failed_exits_without_waiting_for_the_others(failing, calls):
    assert on_ranks(2, _train_and_exit, failing) == [calls, calls]


def test_a_port_that_is_taken_and_a_missing_address_are_named(port, monkeypatch):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ConfigError, match="Set MASTER_PORT to a free one"):
        meeting.meet(0, 2, SECOND)
    monkeypatch.delenv("MASTER_ADDR")
    with pytest.raises(ConfigError, match="MASTER_ADDR and MASTER_PORT must say"):
        meeting.meet(0, 2, SECOND)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[007-009,011],cpu1", "gpu007"), ("a,b", "a"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert meeting._address_of_first(nodes) == first


def test_the_first_nodes_address_is_the_one_that_slurm_has(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "NodeName=$3 NodeAddr=127.0.0.$3 NodeHostName=x"')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert meeting._address_of_first("[7-8]") == "127.0.0.7"


@pytest.mark.parametrize("handled", ["SIGTERM", "SIGTERM,SIGUSR1"])
def test_a_torchrun_that_slurms_warning_would_kill_is_mentioned(monkeypatch, caplog, handled):
    for name in ("TORCHELASTIC_RUN_ID", "SLURM_STEP_ID"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", handled)
    meeting.meet(0, 1, SECOND)
    assert ("--signals-to-handle" in caplog.text) == (handled == "SIGTERM")


def test_the_engines_own_group_beside_nccl_has_the_same_timeout():
    """Any backend but plain gloo gets that group."""
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=7 * SECOND)
    try:
        group = World(size=2).connected().group
        assert group._get_backend(group._device_types[0]).options._timeout == 7 * SECOND
    finally:
        dist.destroy_process_group()


_RESTARTS = """
import os, sys
from trainrig import Engine

Engine.from_config("c.json", "version=restarted").train(resume=True)
Engine.from_config("c.json", "version=whole").train()
"""


def test_torchrun_restarts_a_killed_rank_and_the_run_ends_bit_identically(tmp_path, port):
    settings = {"model": zoo("Net", noisy=True), "callbacks": [zoo("Fault", fuse="fuse")]}
    (tmp_path / "c.json").write_text(json.dumps(PLAIN | settings | {"checkpoint": {"every_steps": 1}}))
    (tmp_path / "script.py").write_text(_RESTARTS)
    models.arm(tmp_path / "fuse", 4, "SIGKILL", rank=1)
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *place]
    done = subprocess.run([*command, "script.py"], capture_output=True, text=True, timeout=400)
    assert (done.returncode, "Resuming" in done.stdout) == (0, True), done.stderr
    assert record(tmp_path / "runs/t/restarted")["hardware"]["processes"] == 2
    assert_identical(weights(tmp_path / "runs/t/restarted"), weights(tmp_path / "runs/t/whole"))


_IN_MAIN = """
from typing import NamedTuple
import torch
from trainrig import Engine

class Sample(NamedTuple):
    x: torch.Tensor
    y: int

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Sample(torch.ones(6), index % 3)

def loader():
    return torch.utils.data.DataLoader(Data(), 2, num_workers=1, multiprocessing_context="spawn")

data = {"train": loader, "val": None, "batch_size": None}
print(Engine.from_config("plain.json", {"data": data}, "devices=2", "max_epochs=1").train().status)
"""


def test_a_scripts_own_classes_reach_the_spawned_workers_of_its_ranks(tmp_path, config_file):
    (tmp_path / "script.py").write_text(_IN_MAIN)
    assert subprocess.check_output([sys.executable, "script.py"], text=True, timeout=400).endswith("finished\n")


def test_the_run_records_the_rank_that_failed_first_and_not_the_broken_connection(tmp_path):
    models.arm(tmp_path / "fuse", 2, "raise", rank=1)
    config = PLAIN | {"callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))], "devices": 2}
    (tmp_path / "c.json").write_text(json.dumps(config))
    places = [os.environ | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    ranks = [subprocess.Popen([*ENGINE, "train", "c.json"], env=each, stderr=subprocess.PIPE) for each in places]
    try:
        said = [each.communicate(timeout=200)[1].decode() for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    cause = "rank 1 raised ArithmeticError: the planned fault"
    assert Run.open("runs/t").record["error"] == f"RunFailed: {cause}"
    assert (f"The run failed: {cause}" in said[0], "gloo" in said[0], "zoo.py" in said[1]) == (True, False, True)
