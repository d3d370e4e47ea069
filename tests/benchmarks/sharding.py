"""A transformer of 150 million parameters on two CPU ranks. Run as a script, this is one rank of one contender."""

import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from harness import alternate, table
from torch import nn

WORDS, WIDTH, LENGTH, BATCH, STEPS = 1024, 1024, 64, 2, 6
BY_HAND = "FSDP2 by hand"


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        layer = partial(nn.TransformerEncoderLayer, WIDTH, 16, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(layer() for _ in range(12))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).transpose(1, 2)


def text(samples):
    tokens = torch.randint(WORDS, (samples, LENGTH), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(tokens, tokens.roll(1, 1))


def by_hand(marks):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = Transformer()
    for part in (*model.layers, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for tokens, targets in torch.utils.data.DataLoader(text(STEPS * BATCH), BATCH):
        marks.append(time.perf_counter())
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), targets).backward()
        optimizer.step()
    torch.distributed.destroy_process_group()


def with_engine(strategy, marks):
    """Two epochs, so that training also goes on beside a save. Only the first is timed."""
    from lightning.pytorch.callbacks import LambdaCallback

    from trainrig import Engine

    marking = LambdaCallback(on_train_batch_start=lambda *_: marks.append(time.perf_counter()))
    config = {
        "model": Transformer,
        "loss": nn.CrossEntropyLoss(),
        "data": {"train": text(2 * STEPS * BATCH), "val": text(2 * BATCH + 1), "batch_size": BATCH},
        "optimizer": {"name": "adamw", "args": {"lr": 1e-4}},
        "callbacks": [marking],
    }
    Engine.from_config(config, f"strategy={strategy}", "accelerator=cpu", "seed=0", "max_steps=8").train()


def sharding():
    peaks = {}

    def measure(name):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, __file__, name]
        ranks = [subprocess.Popen(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
        assert [each.wait() for each in ranks] == [0, 0]
        results = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in "01"]
        peaks.setdefault(name, []).append(max(each["peak"] for each in results))
        return results[0]["step"]

    seconds = alternate({name: partial(measure, name) for name in ("ddp", BY_HAND, "fsdp")}, 3, False)
    table("150 million parameters on two ranks: a step", seconds, "s", 1, [BY_HAND])
    table("The same: the largest rank's peak memory", peaks, "MiB", 1 / 1024, ["ddp"])


if __name__ == "__main__":
    marks = []
    by_hand(marks) if sys.argv[1] == BY_HAND else with_engine(sys.argv[1], marks)
    step = statistics.median(after - before for before, after in pairwise(marks[1:STEPS]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps({"step": step, "peak": peak}))
