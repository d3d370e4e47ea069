"""Loader workers that the machine kills or starves, and how many of them a run keeps."""

import errno
import gc
import json
import multiprocessing
import os
import resource
import signal
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import zoo as models
from ranks import on_ranks
from support import LIT, PLAIN, assert_identical, record, train, weights
from trainrig import ConfigError, Engine, RunFailed
from trainrig._processes import loader_workers

FUSE = Path("fuse")


@pytest.fixture
def forked_workers():
    """A fork server that an earlier test has started has that test's variables, and needs no new descriptors."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def die_at(kind, index):
    """In a worker, as the fuse says. One that dies `once` removes the fuse."""
    plan = json.loads(FUSE.read_text()) if get_worker_info() and FUSE.exists() else {}
    if plan.get(kind) == index and plan.get("rank", "") == os.environ.get("RANK", ""):
        if plan["once"]:
            FUSE.unlink()
        os.kill(os.getpid(), plan.get("signal", signal.SIGKILL))


class Rows(models.Augmented):
    def __init__(self, kind="train", n=96):
        super().__init__(n)
        self.kind = kind

    def __getitem__(self, index):
        die_at(self.kind, index)
        return super().__getitem__(index)


class Lines(models.Stream):
    def __init__(self, kind="train", n=96):
        super().__init__(n)
        self.kind = kind

    def rows(self):
        for index in super().rows():
            die_at(self.kind, index)
            yield index


class CountedLines(Lines):
    def __len__(self):
        return len(self.x)


def job(train_set=Rows, val_set=Rows):
    data = {"train": train_set, "val": {"name": val_set, "args": {"kind": "val", "n": 24}}, "test": None}
    data |= {"batch_size": 4, "num_workers": 2} | ({"shuffle": False} if train_set is Rows else {})
    return [PLAIN, {"data": data, "max_epochs": 1, "trainer": {"num_sanity_val_steps": 0}}]


def fail_and_resume(sources, plan):
    """The message, the record that the failure left, and the weights and history after a resume and with no failure."""
    whole = train(*sources, "version=whole")
    if os.environ.get("RANK", "0") == "0":
        FUSE.write_text(json.dumps(plan))
    with pytest.raises(RunFailed) as failure:
        train(*sources, "version=cut")
    left = record(Path("runs/t/cut"))
    FUSE.unlink(missing_ok=True)
    resumed = train(*sources, "version=cut", resume=True)
    assert_identical(weights(resumed), weights(whole))
    assert resumed.history == whole.history
    assert not multiprocessing.active_children()
    return str(failure.value), left


@pytest.mark.parametrize(
    ("sources", "plan", "least"),
    [
        pytest.param(job(), {"train": 70, "once": False}, 12, id="a sample that kills each worker"),
        pytest.param([*job(), "accumulate=5"], {"train": 70, "once": True}, 3, id="within a window"),
        pytest.param([*job(), "trainer.val_check_interval=5"], {"val": 13, "once": True}, 5, id="in a validation"),
        pytest.param(job(Lines), {"train": 70, "once": False}, 10, id="a stream"),
        pytest.param(job(CountedLines), {"train": 70, "once": False}, 10, id="a stream with a length"),
        pytest.param([*job(Lines), "accumulate=5"], {"train": 70, "once": True}, 3, id="a stream within a window"),
        pytest.param(
            [*job(Rows, Lines), "trainer.val_check_interval=5"], {"val": 21, "once": True}, 5, id="val stream"
        ),
    ],
)
def test_a_killed_worker_costs_no_step_and_the_resume_is_exact(sources, plan, least):
    message, left = fail_and_resume(sources, plan)
    assert left["saved_step"] == left["step"] >= least
    assert message.splitlines()[1:] == [
        f"Step {left['step']} is saved. To continue, run the same command with --resume."
    ]
    assert "killed by SIGKILL, most likely for lack of memory" in message
    assert left["status"] == "failed"


def test_all_ranks_save_when_one_loses_a_worker(forked_workers):
    sources = [*job(), "max_epochs=2"]  # Quick batches share a sync, and a run that has ended by then does not fail.
    for message, left in on_ranks(2, fail_and_resume, sources, {"train": 71, "once": True, "rank": "1"})[:1]:
        assert message.startswith("rank 1: a loader worker was killed by SIGKILL")
        assert left["saved_step"] == left["step"] >= 4


def test_an_evaluation_names_a_bus_error_as_shared_memory():
    run = train(*job(), "max_steps=1")
    FUSE.write_text(json.dumps({"val": 3, "once": True, "signal": signal.SIGBUS}))
    with pytest.raises(RunFailed, match=r"killed by SIGBUS, most likely because /dev/shm"):
        run.validate()


class Unsendable(Dataset):
    """Its batches fail on the thread that hands them over, where torch would leave the run waiting for ever."""

    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index

    def __call__(self, samples):
        return self

    def __reduce__(self):
        if not get_worker_info():  # On its way to a worker that is no fork.
            return Unsendable, (self.number,)
        raise OSError(self.number, os.strerror(self.number))


@pytest.mark.parametrize(
    ("number", "words"),
    [(errno.EMFILE, "Too many open files. Raise the limit"), (errno.ENOSPC, "--shm-size"), (errno.EIO, "status 1")],
)
def test_a_batch_that_cannot_be_handed_over_ends_the_run(number, words):
    data = {"train": Unsendable(number), "collate": Unsendable(number), "val": None, "test": None, "num_workers": 1}
    with pytest.raises(RunFailed, match=words):
        train(PLAIN, {"data": data})


@contextmanager
def spare_descriptors(count):
    gc.collect()  # Earlier failures hold descriptors, which would come free meanwhile.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]
    for descriptor in taken:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(taken), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("spare", [1, 6, 10, 14, 18])
def test_too_few_descriptors_are_named_wherever_they_run_out(spare, capfd, forked_workers):
    engine = Engine.from_config(*job())
    engine.check(batches=False)
    with pytest.raises((RunFailed, ConfigError)) as failure, spare_descriptors(spare):
        engine.train()
    assert failure.value.errno == errno.EMFILE
    assert "ulimit -n" in str(failure.value)
    assert "Traceback" not in capfd.readouterr().err
    assert not multiprocessing.active_children()


def test_a_shared_memory_without_room_for_the_workers_locks_is_named(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(torch.multiprocessing, "Queue", partial(full.write, b"x"))
        with pytest.raises(RunFailed, match="--shm-size"):
            train(*job())


class Stuck(Rows):
    def __getitem__(self, index):
        if index == 20:
            for _ in range(2):
                time.sleep(0.1)
                os.kill(multiprocessing.parent_process().pid, signal.SIGINT)
            time.sleep(60)
        return super().__getitem__(index)


def test_workers_that_a_second_ctrl_c_kills_are_not_replaced():
    with pytest.raises(KeyboardInterrupt):
        train(*job(Stuck), "data.shuffle=false", "accumulate=24")
    assert not multiprocessing.active_children()


class Census(pl.Callback):
    most = 0

    def on_validation_batch_end(self, *_):
        Census.most = max(Census.most, len(multiprocessing.active_children()))

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


class Seen(models.Augmented):
    """Its samples show the seed of the worker that has read them."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + get_worker_info().seed % 7, y


def test_many_validation_sets_keep_the_workers_of_two_and_give_the_same_batches(monkeypatch):
    sets = {f"val_{number}": Seen(8, number) for number in range(5)}
    sources = [PLAIN, {"data": sets | {"val": None, "num_workers": 1}, "callbacks": [Census()]}]
    Census.most = 0
    run = train(*sources)
    assert Census.most == 3
    monkeypatch.setattr("trainrig._build.feeding._SETS_WITH_IDLE_WORKERS", 5)
    assert train(*sources).history == run.history
    assert Census.most == 5


class Scorer(models.Lit):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("sum", batch[0].sum())

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch[0]


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


class ManySets(models.Data):
    def test_dataloader(self):
        kinds = [(DataLoader, Rows), (DataLoader, CountedLines), (OwnLoader, Rows)]
        return [loader(rows(n=8), 4, num_workers=1) for loader, rows in kinds * 2]

    predict_dataloader = test_dataloader


def test_the_workers_of_a_test_or_prediction_set_end_with_it():
    run = train(LIT, {"model": Scorer, "data": {"module": ManySets}, "callbacks": [Census()], "max_steps": 1})
    Census.most = 0
    run.test(), run.predict()
    assert Census.most == 1


def test_workers_are_killed_on_a_system_without_sigchld(monkeypatch):
    monkeypatch.delattr(signal, "SIGCHLD")
    loader_workers.kill_all()
