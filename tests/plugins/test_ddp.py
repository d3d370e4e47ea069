"""Real processes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from sklearn import metrics as sk

import zoo as models
from support import ENGINE, PLAIN, assert_identical, record, train, wait_until, weights, zoo
from trainrig import ConfigError, Run, RunFailed

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
shared = pytest.mark.xdist_group("ranks")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def all_succeed(commands, **options):
    processes = [subprocess.Popen(command, env=os.environ | LOOPBACK | env, **options) for command, env in commands]
    try:
        assert [process.wait(400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each rank's findings: alone, as two nodes under torchrun, and as three tasks under SLURM's variables."""
    script, port = str(Path(__file__).with_name("ranks_script.py")), str(free_port())
    agent = [
        *TORCHRUN,
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    slurm = {
        "SLURM_NTASKS": "3",
        "SLURM_NNODES": "1",
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    starts = {
        1: [([sys.executable, script], {})],
        2: [([*agent, f"--node-rank={node}", script], {}) for node in range(2)],
        3: [([sys.executable, script], slurm | {"SLURM_PROCID": str(i), "SLURM_LOCALID": str(i)}) for i in range(3)],
    }
    found = {}
    for size, commands in starts.items():
        folder = tmp_path_factory.mktemp(f"ranks{size}")
        all_succeed(commands, cwd=folder)
        found[size] = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(size)]
    return found


@shared
def test_quick_batches_share_a_sync_and_a_signal_to_one_rank_still_stops_all_at_one_step(results):
    assert [rank["quick_batches"] for rank in results[2]] == [[18, True]] * 2


@shared
@pytest.mark.parametrize("kind", ["plain", "lightning"])
@pytest.mark.parametrize("samples", [1, 7, 101])
def test_metrics_and_predictions_are_the_same_on_any_number_of_ranks_and_equal_scikit_learns(results, kind, samples):
    x, y = models.points(samples, seed=4).tensors
    torch.manual_seed(3)
    logits = models.Net()(x).detach()
    expected = {
        "loss": sk.log_loss(y, logits.double().softmax(1).numpy(), labels=[0, 1, 2]),
        "accuracy": sk.accuracy_score(y, logits.argmax(1)),
    }
    if kind == "lightning":
        ranking = sk.average_precision_score(y == 0, logits[:, 0]) if (y == 0).any() else 0
        error = sk.mean_absolute_error(y, logits[:, 0])
        expected |= {
            "mean_epoch": y.numpy().mean(),
            "count": samples,
            "max": x.max().item(),
            "ranking": ranking,
            "error": error,
        }
    for size, ranks in results.items():
        for found in (rank["metrics"][f"{kind} {samples}"] for rank in ranks):
            for prefix in ("val", "test", *(["val_again"] if kind == "plain" else [])):
                assert {n: found[f"{prefix}/{n}"] for n in expected} == pytest.approx(expected, rel=1e-5), (
                    size,
                    prefix,
                )
            np.testing.assert_allclose(found["predictions"], logits, atol=1e-6)


@shared
def test_several_validation_sets_with_a_stream_and_an_almost_empty_one(results):
    alone, *others = (
        {k: v for k, v in ranks[0]["metrics"]["several"].items() if "loss" in k and "val" in k}
        for ranks in results.values()
    )
    assert alone.keys() == {"val/loss", "val_few/loss"}
    assert others == [pytest.approx(alone, rel=1e-5)] * 2


@shared
def test_each_rank_sees_a_real_loader_of_its_share_and_the_real_loggers(results):
    first, second = (rank["visible"] for rank in results[2])
    assert first == second
    assert (first["loader"], first["loggers"]) == ([True, 5, 5, 5], ["CSVLogger"])


@shared
def test_a_step_that_one_rank_spoils_is_dropped_by_all(results):
    first, second = (rank["dropped"] for rank in results[2])
    assert first == second
    assert first[0] == 2


@shared
def test_the_score_of_a_swapped_in_average_is_that_of_the_saved_model(results):
    logged, of_saved = results[2][0]["averaged"]
    assert logged == pytest.approx(of_saved, rel=1e-6)


@shared
def test_datasets_streams_resume_exactly_on_two_ranks(results):
    assert list(results[2][0]["streams"].values()) == [[True, True, 12]] * 4


@shared
def test_verify_finds_what_one_rank_loses(results):
    for rank in results[2]:
        assert "checkpoint.attributes: ['calls']" in rank["verified"]
        assert "rank 1" in rank["verified"]


@shared
def test_a_metric_with_a_sync_of_its_own_and_a_strided_buffer_are_shared(results):
    assert [rank["synced"] for rank in results[2]] == [[1, 2, [1]]] * 2


@shared
def test_two_ranks_at_batch_32_match_one_process_at_batch_64(results):
    for key, value in results[1][0]["parity"].items():
        np.testing.assert_allclose(results[2][0]["parity"][key], value, atol=1e-6)


@shared
@pytest.mark.parametrize("size", [2, 3])
def test_every_loader_gives_the_ranks_disjoint_parts_in_equal_numbers(results, size):
    for name in results[size][0]["shards"]:
        shards = [rank["shards"][name] for rank in results[size]]
        assert len({len(shard) for shard in shards}) == 1, name
        half = len(shards[0]) // 2
        epochs = [
            [i for shard in shards for batch in shard[start : start + half] for i in batch] for start in (0, half)
        ]
        assert all(24 <= len(epoch) == len(set(epoch)) for epoch in epochs), name
    own = results[size][1]["shards"]
    assert own["ours"][: len(own["ours"]) // 2] != own["ours"][len(own["ours"]) // 2 :]
    assert all(batch == list(range(batch[0], batch[0] + 4)) for batch in own["the user's batch sampler"] if batch)
    assert own["a distributed sampler"][0] == own["a subset by hand"][0] == [1 + size * i for i in range(4)]


@shared
@pytest.mark.parametrize("size", [2, 3])
def test_the_ranks_agree_on_stopping(results, size):
    assert [rank["agreement"] for rank in results[size]] == [{"epochs": 2, "alone": 2, "gan": "finished"}] * size


@shared
@pytest.mark.parametrize("size", [2, 3])
def test_a_signal_to_one_rank_stops_all_at_one_step_and_they_resume_exactly(results, size):
    assert [rank["resumed"] for rank in results[size]] == [[[step, True, True] for step in (2, 6, 11)]] * size


TWO_STAGES = PLAIN | {
    "model": zoo("Net", noisy=True),
    "data": PLAIN["data"] | {"train": zoo("Augmented"), "batch_size": 4},
    "stages": [{"freeze": ["backbone"]}, {}],
    "devices": 2,
    "checkpoint": {"every_steps": 2},
    "loggers": ["csv"],
}


def test_a_killed_rank_ends_the_job_and_the_group_restarts_bit_identically(tmp_path, caplog):
    sources = [TWO_STAGES, {"callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))]}]
    environment, children = dict(os.environ), set(psutil.Process().children(recursive=True))
    whole = train(*sources)
    models.arm(tmp_path / "fuse", 14, "SIGKILL", rank=1)
    restarted = train(*sources, "strategy={name: ddp, args: {max_restarts: 1}}")
    assert "rank 1 was killed by SIGKILL" in caplog.text
    assert_identical(weights(restarted), weights(whole))
    assert restarted.history == whole.history
    assert (restarted.folder / "metrics.csv").read_text() == (whole.folder / "metrics.csv").read_text()
    assert sorted(file.name for file in tmp_path.glob("runs/t/*")) == ["v0", "v1"]
    assert (dict(os.environ), set(psutil.Process().children(recursive=True))) == (environment, children)


@pytest.mark.parametrize("spoils", [False, True], ids=["sound", "one has died"])
def test_a_restart_takes_ranks_that_were_started_beforehand(spoils):
    callback = {"name": f"{Path(__file__).with_name('standby.py')}:AwaitsStandby", "args": {"spoils": spoils}}
    run = train(PLAIN, {"devices": 2, "callbacks": [callback]}, "strategy={name: ddp, args: {max_restarts: 1}}")
    have_trained = [Path(f"trained-{pid}").exists() for pid in Path("standby").read_text().split()]
    assert (run.status, have_trained) == ("finished", [not spoils] * 2)


def test_a_rank_that_raises_gives_its_traceback_and_the_run_resumes_on_fewer_ranks(tmp_path, caplog):
    sources = [
        TWO_STAGES,
        {"callbacks": [zoo("Fault", fuse=str(tmp_path / "fuse"))], "data": {"num_workers": 1}},
    ]
    models.arm(tmp_path / "fuse", 9, "raise", rank=1)
    with pytest.raises(RunFailed, match=r"(?s)rank 1 raised.*zoo\.py.*ArithmeticError: the planned fault"):
        train(*sources, "strategy=lightning.pytorch.strategies:DDPStrategy")
    assert time.time() - tmp_path.stat().st_mtime < 30, "the fuse went at the moment of the fault"
    assert "the planned fault" in record(Run.open("runs/t"))["error"]
    wait_until(lambda: not in_folder(tmp_path))  # A fork server takes a moment to follow its rank.
    assert train(*sources, "devices=1", resume=True).status == "finished"
    assert "not bit-exact: processes was 2, and is 1" in caplog.text


def in_folder(folder):
    """The other processes that this test started, and that are still alive."""
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder) and p.pid != os.getpid()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_reaches_the_ranks_and_leaves_no_orphan(tmp_path, number):
    (tmp_path / "c.json").write_text(json.dumps(TWO_STAGES | {"max_epochs": 10**6}))
    with subprocess.Popen([*ENGINE, "train", "c.json"]) as command:
        try:
            wait_until((tmp_path / "runs/t/v0/checkpoints/last.ckpt").exists)
            command.send_signal(number)
            assert command.wait(30) == {signal.SIGTERM: 143, signal.SIGKILL: -9}[number]
        finally:
            command.kill()
    wait_until(lambda: not in_folder(tmp_path), 30)
    run = Run.open("runs/t")
    wait_until(lambda: run.status == "interrupted", 5)
    assert number == signal.SIGKILL or record(run)["step"] == run.history[-1]["step"]


def test_without_the_plugin_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr("trainrig._registry.discovery.entry_points", lambda group: [])
    with pytest.raises(ConfigError, match=r"need the plugin trainrig-ddp.*pip install .*plugins/ddp"):
        train(PLAIN, "devices=2")


def test_options_that_cannot_hold_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match="nccl needs CUDA"):
        train(PLAIN, "devices=2", "strategy={name: ddp, args: {backend: nccl}}")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="but 4 were started"):
        train(PLAIN, "devices=2")
