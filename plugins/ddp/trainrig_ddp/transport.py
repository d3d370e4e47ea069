"""Sends tensors between the ranks, for the strategies that have no DistributedDataParallel to do it."""

import torch
import torch.distributed as dist
from torch import Tensor


def broadcast(tensors: list[Tensor], source: int) -> None:
    """In place, with one collective for each dtype."""
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each.detach() for each in tensors if each.dtype == dtype and _has_own_values(each)]
        if not any(each.numel() for each in alike):
            continue
        flat = for_transport(torch.cat([each.reshape(-1) for each in alike]))
        dist.broadcast(flat.view(torch.uint8), source)
        if dist.get_rank() != source:
            parts = flat.to(alike[0].device).split([each.numel() for each in alike])
            copy_into(alike, [part.view(each.shape) for part, each in zip(parts, alike, strict=True)])


def copy_into(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        if _has_own_values(target):
            target.data.copy_(value)


def for_transport(tensor: Tensor) -> Tensor:
    """gloo has few collectives for tensors on a GPU."""
    return tensor.cpu() if dist.get_backend() == "gloo" else tensor


def _has_own_values(tensor: Tensor) -> bool:
    """A sparse or an expanded tensor is taken for a constant."""
    return tensor.layout == torch.strided and 0 not in tensor.stride()
