"""Real processes, on loopback. fsdp_script.py has most of the assertions."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import language
from language import PLAIN_LM, timeless
from plugins import fsdp_script
from ranks import on_ranks
from support import PLAIN, assert_identical, train
from trainrig import ConfigError, Run, RunFailed
from trainrig_fsdp.units import choose_units

SHARDED = [PLAIN_LM, fsdp_script.ADAM, fsdp_script.NOISY, {"strategy": "fsdp", "devices": 2, "max_epochs": 1}]


def _passed(size, folder, *parts):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size}
    place["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    ranks = []
    try:
        for rank in range(size):
            env = {name: str(value) for name, value in (place | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            command = [sys.executable, fsdp_script.__file__, *parts]
            ranks.append(subprocess.Popen(command, cwd=folder, env=os.environ | env))
        for each in ranks:
            each.wait(600)
    finally:
        for each in ranks:
            each.kill()
    return (folder / "passed").read_text().split()


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return _passed(2, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    return _passed(3, tmp_path_factory.mktemp("three"))


@pytest.mark.xdist_group("fsdp on two")
@pytest.mark.parametrize("part", [each.__name__ for each in fsdp_script.ON_ANY + fsdp_script.ON_TWO])
def test_on_two_ranks(on_two, part):
    assert part in on_two


def _timeouts_after_training(replicas):
    strategy = {"name": "fsdp", "args": {"replicas": replicas, "timeout": 7200}}
    train(PLAIN, {"strategy": strategy, "max_steps": 1})
    groups = torch.distributed.distributed_c10d._world.pg_map
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_group_has_the_strategys_timeout(replicas):
    for timeouts in on_ranks(2, _timeouts_after_training, replicas):
        assert (len(timeouts) > 3, set(timeouts)) == (True, {7200})


def test_three_ranks_match_ddp(tmp_path):
    part = fsdp_script.a_plain_module_with_accumulation_clipping_and_ema_matches_ddp.__name__
    assert _passed(3, tmp_path, part) == [part]


@pytest.mark.xdist_group("fsdp on three")
@pytest.mark.parametrize("part", [each.__name__ for each in fsdp_script.ON_ANY])
def test_on_three_ranks(on_three, part):
    assert part in on_three


KILLS = """
import os, signal, pathlib, lightning.pytorch as pl, torch

class KilledWhileSaving(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == 4 and pathlib.Path("armed").exists():
            pathlib.Path("armed").unlink()
            save, written = torch.save, []
            def dying(*args, **kwargs):
                written.append(save(*args, **kwargs))
                if len(written) == 9:
                    os.kill(os.getpid(), signal.SIGKILL)
            torch.save = dying
"""


def _shard_folders(folder):
    return {each.name for each in (folder / "checkpoints/shards").iterdir()}


def test_a_run_killed_during_a_save_resumes_bit_for_bit_and_goes_on_with_one_rank(tmp_path, caplog):
    (tmp_path / "kills.py").write_text(KILLS)
    sources = [*SHARDED, {"callbacks": ["kills.py:KilledWhileSaving"]}, "checkpoint.every_steps=2"]
    whole = train(*sources, "name=whole")
    (tmp_path / "armed").touch()
    with pytest.raises(RunFailed, match="rank 1 was killed by SIGKILL"):
        train(*sources)
    folder = Run.open("runs/text").folder
    (torn,) = (folder / "checkpoints/shards").glob("step4-*")
    assert not (torn / ".metadata").exists() and Run.open(folder).record["saved_step"] == 2
    resumed = train(*sources, resume=True)
    assert_identical(resumed.load_model().state_dict(), whole.load_model().state_dict())
    assert timeless(resumed) == timeless(whole)
    assert sorted(name.partition("-")[0] for name in _shard_folders(folder)) == ["step4", "step6"]

    # torch's own tools read the shards.
    dcp_to_torch_save(next((folder / "checkpoints/shards").glob("step6-*")), "plain.pt")
    assert torch.equal(torch.load("plain.pt")["state_dict.model.gate"], resumed.load_model().gate)

    # One rank, with and without the strategy.
    expected = pytest.approx(resumed.metrics["val/loss"], rel=1e-5)
    assert resumed.validate("devices=1", "strategy=auto")["val/loss"] == expected
    shutil.copytree(folder, folder.with_name("v1"))
    alone = [*sources, "devices=1", "data.batch_size=2", "max_epochs=2"]
    longer = train(*alone, "version=v0", resume=True), train(*alone, "version=v1", "strategy=auto", resume=True)
    assert longer[0].record["step"] == 12
    torch.testing.assert_close(*(each.load_model().state_dict() for each in longer))

    # Damage.
    shard = next((whole.folder / "checkpoints/shards").glob("step6-*/__1_0.distcp"))
    shard.write_bytes(shard.read_bytes()[:900] + b"\1" + shard.read_bytes()[901:])
    with pytest.raises(ConfigError, match=r"__1_0\.distcp fails its checksum.* previous\.ckpt"):
        whole.load_model()
    whole.load_model(checkpoint="previous.ckpt")
    next((whole.folder / "checkpoints/shards").glob("step4-*/.metadata")).write_bytes(pickle.dumps(RunsCode()))
    forged = torch.load(file := whole.folder / "checkpoints/previous.ckpt")
    forged["trainrig_shards"]["files"][".metadata"] = len(code := pickle.dumps(RunsCode())), zlib.crc32(code)
    torch.save(forged, file)
    with pytest.raises(ConfigError, match="which could run code"):
        train(PLAIN_LM, {"start_from": str(whole.folder / "checkpoints/previous.ckpt")})
    assert not Path("made").exists()


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_units_are_the_items_of_lists_but_for_tiny_and_tied_ones():
    model = language.LM()
    assert list(choose_units(model, None)) == ["blocks.0", "blocks.1", "blocks.2"]
    assert list(choose_units(model, ["blocks", "*.up", "head"])) == [
        *(f"blocks.{i}.up" for i in range(3)),
        *(f"blocks.{i}" for i in range(3)),
    ]
    stack = torch.nn.Sequential(model, torch.nn.PReLU(), torch.nn.Linear(23, 23))
    assert list(choose_units(stack, None)) == ["0.blocks.0", "0.blocks.1", "0.blocks.2", "2"]


def test_the_batch_size_finder_is_refused():
    with pytest.raises(ConfigError, match="a trial needs it whole"):
        train(*SHARDED, {"callbacks": ["batchsize_finder"]})
