"""Which rows of a tensor a rank holds, and the groups in which ranks talk."""

import copy
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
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


def host_group(purpose: str, size: int | None = None) -> dist.ProcessGroup:
    """Consecutive ranks, by default all, over gloo. Each purpose has its own, so that threads do not interleave."""
    return _host_group(dist.group.WORLD, purpose, size or dist.get_world_size())


@cache
def _mesh(world: dist.ProcessGroup, device_type: str, replicas: int) -> DeviceMesh:
    """`init_device_mesh` would give its groups torch's default timeout."""
    if replicas == 1:
        return DeviceMesh.from_group(world, device_type, mesh_dim_names=("shard",))
    ranks = torch.arange(dist.get_world_size(), device="cpu").view(replicas, shards_in(replicas))
    groups = [dist.new_subgroups_by_enumeration(each.tolist(), _timeout_of(world))[0] for each in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replica", "shard"))


@cache
def _host_group(world: dist.ProcessGroup, purpose: str, size: int) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_subgroups(size, timeout=_timeout_of(world), backend="gloo")[0]
    return group


def _timeout_of(world: Any) -> timedelta:
    """The strategy's `timeout`, which the launcher has given to the default group. A new group does not inherit it."""
    timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
    return timeout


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
