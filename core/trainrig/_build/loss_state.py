"""Decides what of a loss's saved state is loaded. What the stage's own arguments have set never is."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

FIRST_LOSS_STATE = "trainrig_first_loss_state"
"""The checkpoint's key for the digests of the loss as it was built."""


def digests(loss: object) -> dict[str, int]:
    state = loss.state_dict() if isinstance(loss, torch.nn.Module) else {}
    return {key: _digest(value) for key, value in state.items()}


def carried_keys(
    loss: torch.nn.Module,
    first_state: Mapping[str, int],
    saved_first_state: Mapping[str, int] | None,
    build_again: Callable[[], object],
) -> set[str]:
    """The entries that this loss began with just as the saved one did, or that it draws at random.

    `build_again` builds it under another seed. For a checkpoint that does not say how its loss began, it is the
    parameters that are carried, since arguments such as class weights end up in buffers.
    """
    if saved_first_state is None:
        return {name for name, _ in loss.named_parameters(remove_duplicate=False)}
    differing = {key for key, digest in first_state.items() if saved_first_state.get(key) != digest}
    if differing:
        redrawn = digests(build_again())
        differing = {key for key in differing if redrawn.get(key) == first_state[key]}
    return set(loss.state_dict()) - differing


def _digest(value: Any) -> int:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return 0
    return zlib.crc32(value.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy().data)
