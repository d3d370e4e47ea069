"""One process writes a run, no command overwrites what is not its own, and what a kill leaves is cleared."""

import csv
import errno
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest

from resuming import interrupted
from support import PLAIN, assert_identical, record, train, wait_until, weights
from trainrig import ConfigError, Engine, Lock, Run, RunFailed, scratch_folder

FOLDER = Path("runs/t/v0")
_HOLDER = """
import fcntl, sys, time, trainrig
fcntl.flock = lambda *_: None
with trainrig.{}(sys.argv[1]) as held:
    print(held, flush=True)
    time.sleep(600)
"""


@pytest.fixture
def local_flock(monkeypatch):
    """As between two machines on Lustre with localflock: it succeeds, and keeps nobody out."""
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setattr("trainrig._folder.locks._SECONDS_FOR_A_LOOK", 0.1)


@contextmanager
def held_by_another_process(kind, path):
    with psutil.Popen([sys.executable, "-c", _HOLDER.format(kind), path], stdout=subprocess.PIPE, text=True) as holder:
        try:
            holder.said = holder.stdout.readline().strip()
            yield holder
        finally:
            holder.kill()


def as_if_on_another_machine(lease):
    with lease.open("r+") as file:
        text = file.read().replace(socket.gethostname(), "x" * len(socket.gethostname()))
        file.seek(0)
        file.write(text)


def killed(tmp_path):
    sources = interrupted(tmp_path, PLAIN)
    for name in ("run.json", ".run.json"):
        (FOLDER / name).write_text(json.dumps(record(FOLDER) | {"status": "running"}))
    return sources


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_second_writer_is_kept_out_where_flock_keeps_nobody_out(tmp_path, local_flock, is_remote):
    sources = killed(tmp_path)
    with held_by_another_process("Lock", FOLDER / ".lock"):
        if is_remote:
            as_if_on_another_machine(FOLDER / ".lease")
        assert Run.open(FOLDER).status == "running"
        with pytest.raises(ConfigError, match="another process is training"):
            train(*sources, resume=True)
    assert record(FOLDER)["step"] == 7


def test_a_holder_that_is_dead_but_not_yet_reaped_has_no_lock_and_neither_has_a_copy(tmp_path, local_flock):
    sources = killed(tmp_path)
    with held_by_another_process("Lock", FOLDER / ".lock") as holder:
        shutil.copytree("runs", "copy")
        assert Run.open("copy/t").status == "interrupted" and Lock("copy/t/v0/.lock").try_acquire()
        holder.kill()
        wait_until(lambda: holder.status() == psutil.STATUS_ZOMBIE)
        assert Run.open(FOLDER).status == "interrupted"
        assert train(*sources, resume=True).status == "finished"


def test_a_lease_that_a_kill_has_left_empty_is_taken_over():
    Path("a.lease").touch()
    lock = Lock("a.lock")
    assert not lock.try_acquire()  # Its maker may be about to write it.
    wait_until(lock.try_acquire, 30)
    lock.release()


def test_no_update_is_lost_under_a_lock_where_flock_keeps_nobody_out(local_flock):
    def add():
        for _ in range(25):
            with Lock("count.lock"):
                count.write_text(str(int(count.read_text()) + 1))

    (count := Path("count")).write_text("0")
    threads = [threading.Thread(target=add) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert count.read_text() == "100"


class TakenOver(pl.Callback):
    """What a process finds that has stood still for longer than its lease, while its successor finished."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            (FOLDER / ".lease").unlink()
            self.found = {file: file.read_bytes() for file in (FOLDER / "run.json", *FOLDER.glob("checkpoints/*"))}


def test_a_process_that_has_lost_its_lease_writes_no_further_checkpoint():
    with pytest.raises(RunFailed, match="another process took it over"):
        train(PLAIN, {"callbacks": [callback := TakenOver()], "checkpoint": {"background": False}})
    assert all(file.read_bytes() == data for file, data in callback.found.items() if file.suffix == ".ckpt")


def test_a_killed_run_is_interrupted_for_one_who_may_only_read_it(tmp_path, monkeypatch):
    killed(tmp_path)
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **more: not mode & os.W_OK and access(path, mode))
    assert Run.open(FOLDER).status == "interrupted"
    with Lock(FOLDER / ".lock"):
        (FOLDER / ".lease").rename("aside")  # The flock alone must tell.
        assert Run.open(FOLDER).status == "running"


@contextmanager
def without_roots_rights():
    is_root = os.geteuid() == 0
    if is_root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)


def test_a_run_that_may_not_be_read_is_named_and_no_older_one_is_taken_for_it(tmp_path, caplog):
    from trainrig._folder.folder import readable_runs, run_at

    for name in ("t", "t", "u"):
        train(PLAIN, "max_epochs=1", f"name={name}")
    tmp_path.chmod(0o755)
    for closed in ("runs/t/v1", "runs/u"):
        Path(closed).chmod(0)
    with without_roots_rights():
        assert [folder for folder, _ in readable_runs(Path("runs"))] == [FOLDER]
        with pytest.raises(ConfigError, match="v1 cannot be read: Permission denied"):
            run_at(Path("runs/t"))
    assert "runs/t/v1 cannot be read" in caplog.text and "runs/u cannot be read" in caplog.text


def test_what_a_kill_leaves_is_cleared_and_what_a_live_process_has_is_not(tmp_path):
    sources = interrupted(tmp_path, PLAIN)
    with held_by_another_process("scratch_folder", "runs/t") as holder:
        (Path(holder.said) / "half").touch()
        train(PLAIN, "max_epochs=1")
        assert (Path(holder.said) / "half").exists()
    for name in (".0a.partial", "checkpoints/.main-step3.ckpt.partial"):
        (FOLDER / name).touch()
    train(PLAIN, "max_epochs=1")
    train(*sources, "version=v0", resume=True)
    assert sorted(os.listdir("runs/t")) == ["v0", "v1", "v2"] and not list(FOLDER.rglob("*.partial"))
    with scratch_folder() as private:
        assert private.parent.stat().st_mode & 0o077 == 0
    assert not private.parent.exists()


def test_no_output_replaces_a_file_of_a_run_but_it_replaces_an_earlier_output(engine):
    run = train(PLAIN, "loggers=[csv]")
    (FOLDER / "notes").mkdir()
    for name in ("notes/by_a_logger.csv", "notes/image.png"):
        (FOLDER / name).write_text("kept")
    Path("link").symlink_to(FOLDER)
    Path("link.json").symlink_to(FOLDER / "run.json")
    before = {file: file.read_bytes() for file in FOLDER.rglob("*") if file.is_file()}
    own = ["metrics.jsonl", "run.json", ".run.json", "metrics.csv", "notes/by_a_logger.csv", "checkpoints/new.pt"]
    for file in (*(FOLDER / name for name in own), "link/metrics.jsonl", "link.json"):
        result = engine("predict", FOLDER, "--output", file)
        assert result.status == 2 and "belongs to" in result.err, file
    assert engine("runs", "--plot", FOLDER / "notes/image.png").status == 2
    assert {file: file.read_bytes() for file in before} == before
    for rows in (3, 5):
        file = run.predict(f"data.test.args.n={rows}", output=FOLDER / "predictions.jsonl")
        assert len(file.read_text().splitlines()) == rows


def rows_in(path):
    import torch

    return torch.utils.data.TensorDataset(torch.tensor(json.loads(Path(path).read_text())))


def test_predictions_do_not_replace_their_own_input():
    Path("rows.json").write_text(text := json.dumps([[0.5] * 6]))
    with pytest.raises(ConfigError, match="is an input of this command"):
        train(PLAIN).predict(
            {"data": {"predict": {"name": rows_in, "args": {"path": "rows.json"}}}}, output="rows.json"
        )
    assert Path("rows.json").read_text() == text


@pytest.mark.parametrize("has_attributes", [True, False])
def test_predictions_replace_only_an_earlier_output(monkeypatch, has_attributes):
    def unsupported(*_):
        raise OSError("not supported")

    if not has_attributes:
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    run, file = train(PLAIN, "max_epochs=1"), Path("rows.json")
    for rows in (3, 5):
        assert len(json.loads(run.predict(f"data.test.args.n={rows}", output=file).read_text())) == rows
    file.write_text(text := json.dumps([[0.5] * 6]))
    with pytest.raises(ConfigError, match="not known as an earlier output"):
        run.predict({"data": {"predict": {"name": lambda: rows_in(file)}}}, output=file)
    assert file.read_text() == text


def test_two_predictions_to_one_file_each_publish_their_own_rows(monkeypatch):
    run, fsync, seen = train(PLAIN), os.fsync, []

    def overtaken(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        seen.append(len(run.predict("data.test.args.n=20", output="p.jsonl").read_text().splitlines()))

    monkeypatch.setattr(os, "fsync", overtaken)
    seen.append(len(run.predict("data.test.args.n=10", output="p.jsonl").read_text().splitlines()))
    assert seen == [20, 10] and sorted(os.listdir()) == ["p.jsonl", "runs"]


def test_on_windows_a_reader_does_not_fail_a_run_and_a_refused_run_shows_its_error(monkeypatch):
    """Windows neither replaces nor deletes a file that is open."""
    whole, replace, rmtree, refusals = train(PLAIN), os.replace, shutil.rmtree, []

    def replace_unless_read(source, target):
        if Path(target).name in ("run.json", "last.ckpt") and target not in refusals:
            refusals.append(target)
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    def remove_unless_open(folder, **options):
        if any(Path(each.path).is_relative_to(folder) for each in psutil.Process().open_files()):
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        rmtree(folder, **options)

    monkeypatch.setattr("trainrig._folder.atomic.sys", type("Windows", (), {"platform": "win32"}))
    monkeypatch.setattr(os, "replace", replace_unless_read)
    monkeypatch.setattr(shutil, "rmtree", remove_unless_open)
    assert_identical(weights(train(PLAIN)), weights(whole))
    assert {each.name for each in refusals} == {"run.json", "last.ckpt"}
    with pytest.raises(ConfigError, match="freeze"):
        Engine.from_config(PLAIN, "name=refused", "freeze=[nothing]").train()
    assert os.listdir("runs") == ["t"]


def test_a_table_of_runs_as_csv_has_no_terminal_escapes(engine):
    for name in ("\x1b[2Ja", "b\x9b\x07"):
        train(PLAIN, "max_epochs=1", {"stages": [{"name": "s"}], "metrics": {name: PLAIN["metrics"]["accuracy"]}})
    out = engine("runs", "--csv").out
    assert not set(out) & set("\x1b\x9b\x07") and "val/\\x1b[2Ja" in next(csv.reader(io.StringIO(out)))
