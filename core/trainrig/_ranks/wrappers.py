"""Tells Lightning about the ranks, and keeps DDP out of evaluation."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from trainrig._ranks.world import World


class KnownRanks(ClusterEnvironment):
    """Tells Lightning where this process stands, so that it neither guesses nor launches."""

    def __init__(self, world: World) -> None:
        self._world = world

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @property
    @override
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    @override
    def main_port(self) -> int:
        with socket.create_server(("127.0.0.1", 0)) as free:  # Asked for only when a lone rank makes a group.
            return int(free.getsockname()[1])

    @staticmethod
    @override
    def detect() -> bool:
        return False

    @override
    def world_size(self) -> int:
        return self._world.size

    @override
    def global_rank(self) -> int:
        return self._world.rank

    @override
    def local_rank(self) -> int:
        return self._world.local_rank

    @override
    def node_rank(self) -> int:
        return self._world.rank // self._world.local_size

    @override
    def set_world_size(self, size: int) -> None:
        """It is fixed."""

    @override
    def set_global_rank(self, rank: int) -> None:
        """It is fixed."""


@contextmanager
def without_wrapper(trainer: Trainer) -> Iterator[DistributedDataParallel | None]:
    """Sync the buffers once, where DDP's forward would broadcast them at every batch. Gives the wrapper."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, DistributedDataParallel):
        yield None
        return
    sync_buffers(wrapper)
    trainer.strategy.model = wrapper.module
    try:
        yield wrapper
    finally:
        trainer.strategy.model = wrapper


def sync_buffers(wrapper: DistributedDataParallel) -> None:
    ignored = wrapper.parameters_to_ignore
    for name, buffer in wrapper.module.named_buffers():
        if name not in ignored and wrapper.broadcast_buffers is not False:
            sent = buffer.detach().contiguous()  # NCCL takes no other.
            torch.distributed.broadcast(sent, src=0)
            if not buffer.is_contiguous():
                buffer.data = sent if 0 in buffer.stride() else buffer.data.copy_(sent)
