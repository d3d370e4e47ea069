"""Gives a model's weights the width that `precision` names."""

import torch

from trainrig._plan.plan import Plan

_HALF = (torch.float16, torch.bfloat16)
_WITH_32_BIT_WEIGHTS = ("32-true", "16-mixed", "bf16-mixed", "auto")


def widen_trained_weights(model: torch.nn.Module, plan: Plan) -> None:
    """Pretrained weights often come in 16 bits, which round most of a step away. Lightning leaves them so.

    Frozen weights stay as they are where all that trains is wide already, as with an adapter. Otherwise they follow,
    since the model's layers expect each other's dtype.
    """
    if plan.keys.precision not in _WITH_32_BIT_WEIGHTS:
        return
    if any(each.requires_grad and each.dtype in _HALF for each in model.parameters()):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dtype in _HALF:
                tensor.data = tensor.data.float()
