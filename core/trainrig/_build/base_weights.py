"""`checkpoint.trained_only`: the tensors that the config can build again, and the digests that stand in for them.

Digests go by the names that the tensors have in a model that is not compiled.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule

from trainrig._build.plain import PlainModule
from trainrig._config.plan.plan import Plan
from trainrig._ranks.shards import whole
from trainrig._state.compiled import uncompiled_name
from trainrig._state.digest import digest

LEFT_OUT = "trainrig_left_out"
TRUE_PRECISIONS = {"64-true": torch.float64, "16-true": torch.float16, "bf16-true": torch.bfloat16}


class Digest(NamedTuple):
    dtype: str
    sha256: str

    @classmethod
    def of(cls, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> "Digest":
        tensor = whole(tensor).detach()
        if dtype is not None and tensor.is_floating_point():
            tensor = tensor.to(dtype)
        return cls(str(tensor.dtype).removeprefix("torch."), digest(tensor))

    def fits(self, tensor: object) -> bool:
        """The model may have yet to get the precision in which it was trained."""
        return isinstance(tensor, torch.Tensor) and Digest.of(tensor, getattr(torch, self.dtype)) == self


def digests_of(module: LightningModule, plan: Plan, frozen: set[torch.nn.Parameter]) -> dict[str, Digest]:
    """Of all that no optimizer will train. A plain model's loss is built for each stage, and is always saved."""
    model, prefix = (module.model, "model") if isinstance(module, PlainModule) else (module, "")
    named = model.named_parameters(prefix, remove_duplicate=False)
    tensors: dict[str, torch.Tensor] = {name: each for name, each in named if each in frozen or not each.requires_grad}
    tensors |= model.named_buffers(prefix, remove_duplicate=False)
    dtype = TRUE_PRECISIONS.get(str(plan.keys.precision))
    built = {uncompiled_name(name): each for name, each in tensors.items() if not torch.nn.parameter.is_lazy(each)}
    return {name: Digest.of(each, dtype) for name, each in built.items()}


def leave_out(checkpoint: dict[str, Any], base: dict[str, Digest]) -> None:
    """Each is hashed again, since hooks change frozen weights too. One that has changed leaves `base` for good."""
    state, left_out = checkpoint["state_dict"], {}
    for key, name in [(key, name) for key in state if (name := uncompiled_name(key)) in base]:
        if isinstance(state[key], torch.Tensor) and Digest.of(state[key]) == base[name]:
            left_out[name] = tuple(base[name])
            del state[key]
        else:
            del base[name]
    checkpoint[LEFT_OUT] = left_out


def left_out_of(checkpoint: Mapping[str, Any]) -> dict[str, Digest]:
    return {uncompiled_name(key): Digest(*each) for key, each in checkpoint.get(LEFT_OUT, {}).items()}


def differing(module: torch.nn.Module, digests: Mapping[str, Digest]) -> list[str]:
    own = {uncompiled_name(key): each for key, each in module.state_dict().items()} if digests else {}
    return [key for key, each in digests.items() if not each.fits(own.get(uncompiled_name(key)))]


def filled(checkpoint: dict[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """With the module's own tensors for those that were left out, once `restore_base` has checked them."""
    if not (left_out := left_out_of(checkpoint)):
        return checkpoint
    saved = checkpoint["state_dict"]
    own = {key: each for key, each in module.state_dict().items() if uncompiled_name(key) in left_out}
    state: Any = OrderedDict(own | saved)
    state._metadata = getattr(saved, "_metadata", None)
    return checkpoint | {"state_dict": state}
