"""A full disk, a refused file and closed streams give a few lines with the cause and the way on."""

import ctypes
import errno
import os
import pickle
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from support import ENGINE, PLAIN, record, train
from trainrig import ConfigError, RunFailed


@contextmanager
def files_of_at_most(size):
    """To a program, this is a disk that fills in the middle of a write."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_within_torchs_writer_is_named_by_each_command(engine, config_file):
    wide = "model.args.hidden=2000"
    folder = train(config_file, wide, "max_epochs=1").folder
    for arguments in (
        ["train", "--from", folder, "max_epochs=2"],
        ["predict", folder, "--output", "p.pt", "data.test.args.n=4000", "data.batch_size=1000"],
        ["verify", config_file, wide],
    ):
        with files_of_at_most(30_000):
            done = engine(*arguments)
        assert done.status in (1, 2)
        assert "File too large" in done.err.splitlines()[-1]
        assert "Traceback" not in done.err


class Saver(pl.Callback):
    def on_train_batch_end(self, *_):
        torch.save(torch.zeros(100_000), "/dev/full")


class Reader(pl.Callback):
    def on_train_start(self, *_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), "labels.csv")


def test_a_shortage_in_the_users_code_says_where_and_a_refusal_keeps_its_traceback(engine, config_file):
    done = engine("train", config_file, f"callbacks=[{__file__}:Saver]")
    cause, place = done.err.splitlines()[-2:]
    assert (done.status, "No space left on device" in cause) == (1, True)
    assert place.endswith(f"{__file__}:{Saver.on_train_batch_end.__code__.co_firstlineno + 1}, in on_train_batch_end.")
    with pytest.raises(PermissionError):
        engine("train", config_file, f"callbacks=[{__file__}:Reader]")


def test_a_ranks_traceback_is_cut_down_to_the_cause(config_file):
    with pytest.raises(RunFailed, match=r"^rank \d: No space left on device") as failure:
        train(config_file, "devices=2", f"callbacks=[{__file__}:Saver]")
    assert len(str(failure.value).splitlines()) == 2
    assert pickle.loads(pickle.dumps(failure.value)).errno == errno.ENOSPC


def test_errno_tells_a_full_disk_from_other_failures():
    with files_of_at_most(30_000), pytest.raises(RunFailed) as failure:
        train(PLAIN, "model.args.hidden=2000")
    assert pickle.loads(pickle.dumps(failure.value)).errno == errno.EFBIG
    assert RunFailed("the loss is NaN").errno is ConfigError("no such key").errno is None


def test_a_plugins_command_is_covered_too(engine, install):
    code = "def fill():\n    with open('/dev/full', 'w') as file:\n        file.write('x')\n"
    install(
        "filler", f"{code}@hookimpl\ndef trainrig_commands():\n    return [Command('fill', 'plugin_filler:fill', 'x')]"
    )
    done = engine("fill")
    assert (done.status, done.err.partition(". ")[0]) == (1, "No space left on device")


@contextmanager
def unreadable(path):
    """For root too, which goes without its capabilities meanwhile."""
    libc, header, granted = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, granted)
    mode, effective, granted[0] = path.stat().st_mode, granted[0], 0
    path.chmod(0)
    libc.capset(header, granted)
    try:
        yield
    finally:
        granted[0] = effective
        libc.capset(header, granted)
        path.chmod(mode)


@pytest.mark.parametrize("part", ["", "..", "checkpoints", "checkpoints/last.ckpt"])
def test_resuming_a_run_that_one_may_not_read_is_refused_and_changes_nothing(engine, config_file, part):
    run = train(config_file, "max_epochs=1")
    before = record(run)
    with unreadable(run.folder / part):
        done = engine("train", config_file, "--resume")
    assert (done.status, "Permission denied" in done.err, "Traceback" in done.err) == (2, True, False)
    assert record(run) == before


class Printer(pl.Callback):
    def on_train_batch_end(self, *_):
        for descriptor in (1, 2):
            os.write(descriptor, b"a line from a C library\n" * 3)
            assert os.path.samestat(os.fstat(descriptor), os.stat(os.devnull))
        sys.stdout.write("and one from Python\n")


@pytest.mark.parametrize(
    "call",
    [
        "from trainrig._cli.main import main; main()",
        "from trainrig import Engine; Engine.from_config(*sys.argv[2:]).train()",
    ],
)
def test_closed_standard_streams_lead_to_the_null_device(config_file, call):
    script = f"import os, sys; os.closerange(0, 3); sys.stdin = sys.stdout = sys.stderr = None; {call}"
    subprocess.run([sys.executable, "-c", script, "train", config_file, f"callbacks=[{__file__}:Printer]"], check=True)
    assert record(Path("runs/t/v0"))["status"] == "finished"


def test_a_listing_may_lose_its_reader_but_not_its_disk(config_file):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as gone, open("/dev/full", "w") as full:
        done = subprocess.run([*ENGINE, "config", config_file], stdout=gone, stderr=subprocess.PIPE, text=True)
        assert (done.returncode, "pipe" in done.stderr) == (0, False)
        assert subprocess.run([*ENGINE, "config", config_file, "sed=1"], stderr=full).returncode == 2
        done = subprocess.run([*ENGINE, "config", config_file], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Error" in done.stderr) == (1, False)
    assert "\nthe standard output: No space left on device" in done.stderr
