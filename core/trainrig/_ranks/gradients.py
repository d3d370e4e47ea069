"""Averages gradients over the ranks where DDP's reducer does not. It is public, for strategies."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

_BUCKET_BYTES = 25 * 2**20
_NONE, _SPARSE, _DENSE = range(3)


def average_gradients(
    parameters: Sequence[nn.Parameter], device: torch.device, is_wanted: Callable[[nn.Parameter], bool] | None = None
) -> list[nn.Parameter]:
    """Average each gradient that any rank has and wants, and give their parameters. The others stay as they are.

    All ranks must call it with the same parameters. `device` is where the process group takes its tensors.
    """
    own = [_kind(each.grad) if is_wanted is None or is_wanted(each) else _NONE for each in parameters]
    dist.all_reduce(kinds := torch.tensor(own, device=device), dist.ReduceOp.MAX)
    chosen = {each: kind for each, kind in zip(parameters, kinds.tolist(), strict=True) if kind != _NONE}
    dense, size = [], dist.get_world_size()
    with torch.no_grad():
        for parameter, kind in chosen.items():
            gradient = blank_gradient(parameter, kind == _SPARSE) if parameter.grad is None else parameter.grad
            if kind == _SPARSE:
                dist.all_reduce(gradient := gradient / size)
            else:
                dense.append(gradient := gradient.to_dense())
            parameter.grad = gradient
        for bucket in _buckets(dense):
            dist.all_reduce(flat := torch.cat([each.to(device).flatten() for each in bucket]).div_(size))
            for gradient, values in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                gradient.copy_(values.view(gradient.shape))
    return list(chosen)


def blank_gradient(parameter: nn.Parameter, is_sparse: bool) -> Tensor:
    """For a rank that has none. Negative zeros change no sum, and only a sum of nothing else gives them again.

    So the average itself tells whether any rank had a gradient, and the ranks need no collective to find out.
    """
    if not is_sparse:
        return torch.full_like(parameter, -0.0)
    rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    return torch.sparse_coo_tensor(rows, parameter.new_empty(0, *parameter.shape[1:]), parameter.shape)


def _kind(gradient: Tensor | None) -> int:
    return _NONE if gradient is None else _SPARSE if gradient.is_sparse else _DENSE


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(each.dtype for each in gradients):
        bucket, size = [], 0
        for each in (each for each in gradients if each.dtype == dtype):
            bucket.append(each)
            if (size := size + each.nbytes) >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket
