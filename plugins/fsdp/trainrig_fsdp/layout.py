"""Which rows of a tensor a rank holds, and the groups in which ranks talk."""

import copy
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from trainrig import ConfigError

KeyPath = tuple[Any, ...]


def shards_in(replicas: int) -> int:
    ranks = dist.get_world_size()
    if ranks % replicas:
        raise ConfigError(f"strategy.args.replicas: {ranks} ranks cannot form {replicas} equal groups. Use a divisor.")
    return ranks // replicas


def mesh_of(device_type: str, replicas: int) -> DeviceMesh:
    return _mesh(dist.group.WORLD, device_type, replicas)


def host_group(purpose: str, size: int | None = None, timeout: float = 1800) -> dist.ProcessGroup:
    """Consecutive ranks, by default all, over gloo. Each purpose has its own, so that threads do not interleave."""
    return _host_group(dist.group.WORLD, purpose, size or dist.get_world_size(), timeout)


@cache
def _mesh(world: object, device_type: str, replicas: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(device_type, (shards_in(1),), mesh_dim_names=("shard",))
    return init_device_mesh(device_type, (replicas, shards_in(replicas)), mesh_dim_names=("replica", "shard"))


@cache
def _host_group(world: object, purpose: str, size: int, timeout: float) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_subgroups(size, timeout=timedelta(seconds=timeout), backend="gloo")[0]
    return group


def own_rows(rows: int, shards: int) -> slice:
    """As `fully_shard` cuts them: the last ranks may get fewer, or none."""
    most = -(-rows // shards)
    first = min(dist.get_rank() % shards * most, rows)
    return slice(first, min(first + most, rows))


def is_cut_by_rows(tensor: DTensor) -> bool:
    return tensor.placements in ((Shard(0),), (Replicate(), Shard(0)))


def sharded(whole: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """Only this rank's rows of `whole` are read."""
    rows = whole[own_rows(len(whole), mesh.size(-1))].detach().to(mesh.device_type, copy=True).contiguous()
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, placements, shape=whole.shape, stride=stride)


def mapped(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy of nested dicts and lists, with `change` applied to all else. A state dict keeps its attributes."""
    if isinstance(value, dict | list):
        copied = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (changed := mapped(item, change, (*path, key))) is not item:
                copied[key] = changed
        return copied
    if type(value) is tuple:
        return tuple(mapped(item, change, (*path, index)) for index, item in enumerate(value))
    return change(path, value)
