"""The measurements that need a process of their own: python jobs.py NAME [ARGUMENT]. Each writes result.json."""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path

import lightning as L
import peers
import psutil
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Stopwatch(L.Callback):
    """From the first step to the end of training, and this process's memory along the way."""

    def on_train_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        result = {"seconds": time.perf_counter() - self.start, "steps": trainer.global_step}
        if trainer.is_global_zero:
            write(**result, memory=psutil.Process().memory_info().rss)


def write(**result):
    Path("result.json").write_text(json.dumps(result))


def peak():
    """Unlike getrusage, this does not count what the parent held when it started this process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def ddp_by_hand():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(rank_by_hand, (port,), nprocs=2)


def rank_by_hand(rank, port):
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    data, model = peers.digits(), torch.nn.parallel.DistributedDataParallel(peers.mlp())
    loader = DataLoader(data, peers.BATCH, sampler=DistributedSampler(data))
    optimizer, start = peers.adamw(model, tuned=False), time.perf_counter()
    for epoch in range(60):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    if rank == 0:
        write(seconds=time.perf_counter() - start, steps=60 * len(loader))
    torch.distributed.barrier()
    os._exit(0)  # gloo's teardown now and then hangs.


def lightning_ddp():
    peers.lightning(peers.digits(), 60, devices=2, strategy="ddp", callbacks=[Stopwatch()])


def trainrig_ddp():
    peers.trainrig(peers.digits(), 60, {"devices": 2, "callbacks": [Stopwatch]})


def scaled(copies, epochs):
    peers.trainrig(peers.digits(int(copies)), int(epochs), {"callbacks": [Stopwatch]})


class Virtual(Dataset):
    """Takes no memory, however long it is."""

    def __init__(self, length):
        self.length, self.images = length, torch.randn(1000, 64)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % 1000], index % 10


def randperm():
    before, start = peak(), time.perf_counter()
    torch.randperm(50_000_000)
    write(seconds=time.perf_counter() - start, memory=peak() - before)


def epoch_start():
    """The time is from the epoch's start hook to its first batch. The memory is that of two epochs, set-up included."""
    marks, before = [], peak()
    marking = LambdaCallback(
        on_train_epoch_start=lambda *_: marks.append(time.perf_counter()),
        on_train_batch_start=lambda *_: marks.append(time.perf_counter()),
    )
    peers.trainrig(Virtual(50_000_000), 2, {"callbacks": [marking]}, "trainer.limit_train_batches=1")
    write(seconds=marks[1] - marks[0], memory=peak() - before)


class WithIds(Virtual):
    def __getitem__(self, index):
        return *super().__getitem__(index), f"{index:010}"


def predicted(rows, suffix, *options):
    run, start = peers.trainrig(Virtual(64), 1), time.perf_counter()
    data = {"predict": (WithIds if options else Virtual)(int(rows)), "eval_batch_size": 256, "input_keys": [0]}
    run.predict({"data": data}, output=f"rows.{suffix}", keep=[2] if options else [], probabilities=bool(options))
    write(seconds=time.perf_counter() - start, memory=peak())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
