"""Tensors of which each rank holds a part, as torch's DTensors. Any other tensor passes as it is."""

import torch


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. No other rank is asked."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All ranks must call it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
