"""Callbacks that show what the runs of a sweep do to each other and to their processes."""

import atexit
import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import torch

from trainrig import ServiceLogger

with Path("imports").open("a") as file:
    file.write("once\n")
# As loading data at import does. A plain fork would then hang in its first parallel operation.
THREADS = torch.get_num_threads()
torch.set_num_threads(2)
torch.rand(1_000_000).exp().sum()
torch.set_num_threads(THREADS)
STARTED = []


def version(trainer):
    return Path(trainer.default_root_dir).name


class Steps(pl.Callback):
    """Notes every step, and takes its time."""

    def __init__(self, seconds: float = 0.0):
        self.seconds = seconds

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with Path("steps").open("a") as file:
                file.write(f"{version(trainer)} {trainer.global_step} {os.getppid()}\n")
        time.sleep(self.seconds)


class Mishap(pl.Callback):
    def __init__(self, kind: str):
        self.kind = kind

    def on_train_start(self, trainer, module):
        assert not STARTED and "LEFT_BEHIND" not in os.environ
        STARTED.append(self)
        os.environ["LEFT_BEHIND"] = "1"
        atexit.register(Path(f"exited-{self.kind}").touch)
        torch.set_num_threads(2)
        torch.rand(1_000_000).exp().sum()
        torch.set_num_threads(THREADS)

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step != 7 or Path("mended").exists():
            return
        if self.kind == "raise":
            raise ArithmeticError("[red]the planned fault\x1b[2J")
        if self.kind == "nan":
            next(module.parameters()).data.fill_(torch.nan)
        if self.kind == "exit":
            os._exit(9)
        if self.kind == "killed" or (self.kind == "killed_once" and not Path("was_killed").exists()):
            Path("was_killed" if self.kind == "killed_once" else "other").touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Curve(pl.Callback):
    def __init__(self, values: list):
        self.values = values

    def on_validation_epoch_end(self, trainer, module):
        module.log("cost", float(self.values[trainer.current_epoch]))


class FullDisk(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if Path("full").exists() and version(trainer) != "trial0":
            Path("/dev/full").write_text("a picture, say")


class Service(ServiceLogger):
    name = version = "service"

    def __init__(self, run):
        super().__init__(run)

    def check(self):
        if Path("down").exists():
            raise ConnectionRefusedError

    def send(self, rows):
        with Path(f"sent-{self.run.version}").open("a") as file:
            file.writelines(str(row.step) for row in rows)

    connect = close = log_hyperparams = lambda *_: None
