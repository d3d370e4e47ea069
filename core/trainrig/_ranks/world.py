"""This process's place among the ranks, and the few collectives that the engine itself needs."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

from trainrig._base.errors import ConfigError, RunFailed
from trainrig._base.secrets import hide_secrets
from trainrig._ranks import slurm

T = TypeVar("T")
_SECONDS_AFTER_FAILURE = 120
_BYTES_AT_ONCE = 2**17
"""From all ranks together. A network takes about as long for these as for one more round trip."""


class FailedTogether(Exception):
    """Its text is the first rank's error. The ranks are still in step, so they can go on."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = field(default=None, compare=False)
    """A gloo group, so that agreeing on a flag never waits for a GPU. None is the default group."""

    def __reduce__(self) -> tuple[Any, ...]:
        return World, (self.rank, self.size, self.local_rank, self.local_size)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process writes and speaks for the run."""
        return self.rank == 0

    def connected(self) -> "World":
        if self.size == 1:
            return self
        import torch.distributed as dist

        if dist.get_backend() == "gloo":
            return self
        default: Any = dist.group.WORLD  # A new group would not inherit its timeout, which torch tells in no other way.
        timeout = getattr(getattr(default._get_backend(default._device_types[0]), "options", None), "_timeout", None)
        return replace(self, group=dist.new_group(backend="gloo", timeout=timeout))

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Small ones travel with their sizes, in one collective where torch would take two."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        if dist.get_backend(self.group) != "gloo":
            values: list[Any] = [None] * self.size
            dist.all_gather_object(values, value, group=self.group)
            return values
        data, room = pickle.dumps(value), max(_BYTES_AT_ONCE // self.size, 256)
        heads = self._gather_bytes(len(data).to_bytes(8) + data[:room], 8 + room)
        parts, longest = [each[8:] for each in heads], max(int.from_bytes(each[:8]) for each in heads)
        if longest > room:
            parts = list(map(bytes.__add__, parts, self._gather_bytes(data[room:], longest - room)))
        return list(map(pickle.loads, parts))  # It stops before the padding.

    def _gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        import torch
        from torch.distributed.distributed_c10d import all_gather  # `refusing_unequal_gathers` replaces the other.

        own = torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
        all_gather(of_ranks := [torch.empty_like(own) for _ in range(self.size)], own, group=self.group)
        return [each.numpy().tobytes() for each in of_ranks]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        if self.size == 1:
            return value
        import torch.distributed as dist

        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.group)
        return value if self.is_rank_zero else box[0]

    def send(self, value: T, source: int, destination: int) -> T:
        """The source's value, on the destination. Any other rank gets its own back, and waits for nobody."""
        import torch.distributed as dist

        box = [value]
        if source != destination and self.rank == source:
            dist.send_object_list(box, destination, group=self.group)
        elif source != destination and self.rank == destination:
            dist.recv_object_list(box, source, group=self.group)
        return box[0]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Do something on rank 0 alone, and give every rank its result, or its complaint."""
        outcome: T | ConfigError | None = None
        if self.is_rank_zero:
            try:
                outcome = work()
            except ConfigError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, ConfigError):
            raise outcome
        return cast(T, outcome)

    @contextmanager
    def local_rank_zero_first(self) -> Iterator[None]:
        """The first rank of each node goes through before the others."""
        if self.local_rank != 0:
            self.barrier()
        try:
            yield
        finally:
            if self.local_rank == 0:
                self.barrier()

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The largest of each number over all ranks."""
        if self.size == 1:
            return list(numbers)
        import torch
        import torch.distributed as dist

        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def all_reduce_sum(self, number: Any) -> Any:
        """A tensor stays on its device, so that the host does not wait for it."""
        if self.size == 1:
            return number
        import torch
        import torch.distributed as dist

        if isinstance(number, torch.Tensor):
            dist.all_reduce(total := number.clone())
            return total
        dist.all_reduce(total := torch.tensor(number, dtype=torch.float64), group=self.group)
        return total.item()

    def gather_numbers(self, number: float | None) -> list[float]:
        """Those of the ranks that have one. For use at each step, as it sends far less than `gather`."""
        if self.size == 1:
            return [] if number is None else [number]
        import torch
        import torch.distributed as dist

        slots = torch.zeros(self.size, 2, dtype=torch.float64)
        if number is not None:
            slots[self.rank] = slots.new_tensor([1, number])
        dist.all_reduce(slots, group=self.group)
        return [each for is_given, each in slots.tolist() if is_given]

    def barrier(self) -> None:
        self.all_reduce_max(0)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Around work with collectives that may fail. If all ranks leave it in step, they all raise `FailedTogether`.

        They compare notes in a group of their own, since some may be waiting in a collective that a failed rank will
        never join. Then that rank raises its own error.
        """
        import torch.distributed as dist

        side = replace(self, group=dist.new_group(backend="gloo")) if self.size > 1 else self
        before, failure = self.collectives_begun(), None
        try:
            yield
        except Exception as error:
            failure = error
        begun = self.collectives_begun() - before
        if self.size > 1:
            try:
                arrival = dist.barrier(side.group, async_op=True)
                arrival.wait(timedelta(seconds=_SECONDS_AFTER_FAILURE)) if failure else arrival.wait()
            except RuntimeError as timeout:
                raise failure or timeout from None
        notes = side.gather((hide_secrets(f"{type(failure).__name__}: {failure}") if failure else None, begun))
        if self.size > 1:
            dist.destroy_process_group(side.group)
        if cause := next((each for each, _ in notes if each), None):
            if len({count for _, count in notes}) > 1:
                raise failure or RunFailed(f"another rank has failed: {cause}")
            raise FailedTogether(cause) from failure

    def collectives_begun(self) -> int:
        """How many this rank has entered, DDP's among them. Any thread may ask."""
        if self.size == 1:
            return 0
        import torch.distributed as dist

        groups: list[Any] = [dist.group.WORLD, self.group]
        return sum(group._get_sequence_number_for_group() for group in groups if group is not None)


is_in_event: ContextVar[bool] = ContextVar("is_in_event", default=False)
"""Plugins hear of events on rank 0 only. The other ranks are elsewhere, and would answer no collective."""


def existing_world() -> World | None:
    """The ranks that torchrun, SLURM or a launcher has started, if this process is one of them."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        size = local_size = int(env["WORLD_SIZE"])
        if "LOCAL_WORLD_SIZE" in env:
            local_size = int(env["LOCAL_WORLD_SIZE"])
        elif env.get("SLURM_NTASKS") == str(size) and slurm.is_task_among_several():  # A script has set the others.
            local_size = slurm.tasks_on_each_node(size)
        return World(int(env["RANK"]), size, int(env["LOCAL_RANK"]), local_size)
    if slurm.is_task_among_several():
        size = int(env["SLURM_NTASKS"])
        return World(int(env["SLURM_PROCID"]), size, int(env.get("SLURM_LOCALID", 0)), slurm.tasks_on_each_node(size))
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys() and env["WORLD_SIZE"] != "1":
        return World(int(env["RANK"]), int(env["WORLD_SIZE"]))  # Kubernetes' operators start one in each pod.
    return None
