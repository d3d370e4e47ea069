"""The measurements that need a process of their own: python jobs.py NAME [ARGUMENT]. Each writes result.json."""

import json
import sys
import time
from pathlib import Path

import lightning as L
import peers
import psutil


class Stopwatch(L.Callback):
    """From the first step to the end of training, and this process's memory along the way."""

    def on_train_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        result = {"seconds": time.perf_counter() - self.start, "steps": trainer.global_step}
        if trainer.is_global_zero:
            Path("result.json").write_text(json.dumps(result | {"memory": psutil.Process().memory_info().rss}))


def lightning_ddp():
    peers.lightning(peers.digits(), 60, devices=2, strategy="ddp", callbacks=[Stopwatch()])


def trainrig_ddp():
    peers.trainrig(peers.digits(), 60, {"devices": 2, "callbacks": [Stopwatch]})


def scaled(copies, epochs):
    peers.trainrig(peers.digits(int(copies)), int(epochs), {"callbacks": [Stopwatch]})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
