"""Parts that hang, crawl or talk when a test wants them to."""

import bdb
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

_STDOUT = sys.stdout


class Share(torch.utils.data.Dataset):
    """On a network share that dies while the file `dead` exists."""

    def __init__(self, n=40, seconds=0.0, slow_rank=None):
        self.n, self.seconds = n, seconds if slow_rank in (None, int(os.environ.get("RANK", 0))) else 0

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        time.sleep(self.seconds)
        if Path("dead").exists():
            Path(f"blocked-{os.getpid()}").touch()
            time.sleep(600)
        return torch.sin(torch.arange(6.0) * (i + 1)), i % 3


class Stream(torch.utils.data.IterableDataset):
    """It has no state, and is slow while the file `slow` exists."""

    def __iter__(self):
        for i in range(40):
            time.sleep(0.1 * Path("slow").exists())
            yield torch.sin(torch.arange(6.0) * (i + 1)), i % 3


class Tunable(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(6, 3), 0.1

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class At(Callback):
    """Calls one of this module's functions in a step, on one rank, and not again after a resume."""

    def __init__(self, step: int, do: str, rank: int = 0):
        self.step, self.do, self.rank = step, do, rank

    def on_train_batch_start(self, trainer, *_):
        mark = Path(f"reached-{self.do}")
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank) and not mark.exists():
            mark.touch()
            globals()[self.do]()


def kill_the_share():
    Path("dead").touch()


def retry_for_ever():
    while True:
        try:
            time.sleep(600)
        except Exception:
            continue


def nap():
    time.sleep(2)


def deadlock_in_c():
    """No signal ends this call."""
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def hold_the_lock():
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def suspend():
    os.kill(os.getpid(), signal.SIGSTOP)


def sit_in_debugger():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            nap()
            self.set_continue()

    Debugger().runcall(lambda: None)


def signal_twice():
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
    time.sleep(3)


def insist():
    for seconds in (0, 1.5):
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGUSR2)).start()
    retry_for_ever()


def warn_as_slurm():
    os.kill(os.getpid(), signal.SIGUSR1)


class SlowDisk(TorchCheckpointIO):
    """The first save is slow, and SLURM's SIGTERM comes in the middle of it."""

    is_slow = True

    def save_checkpoint(self, *args, **kwargs):
        if self.is_slow:
            self.is_slow = False
            time.sleep(1.5)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3)
        super().save_checkpoint(*args, **kwargs)


class SlowToSave(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_save_checkpoint(self, trainer, *_):
        if trainer.global_step == self.step:
            self.step = None
            time.sleep(3)


class SlowToClose(CSVLogger):
    def __init__(self):
        super().__init__("logs")

    def finalize(self, status):
        time.sleep(3)


class Chatty(Callback):
    def on_train_batch_end(self, *_):
        print("a step", flush=True)
        print("a step" * 5000, file=_STDOUT)
        sys.stderr.buffer.write(b"a step\n")
        sys.stderr.flush()
