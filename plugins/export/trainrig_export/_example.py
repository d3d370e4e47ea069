"""A real batch, and the comparison of what two models make of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from trainrig import RunFailed

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4
"""As a share of the largest output. Merging and other runtimes add in another order."""


@dataclass(frozen=True)
class Example:
    part: str
    """The submodule that takes the arguments. Empty for the model itself."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in([self.args, self.kwargs])

    @property
    def samples(self) -> int:
        return next((len(each) for each in self.tensors if each.dim()), 1)

    def outputs_of(self, model: nn.Module) -> list[torch.Tensor]:
        return self.given_to(model.get_submodule(self.part))

    def given_to(self, function: Callable[..., Any]) -> list[torch.Tensor]:
        copy = self.changed(torch.Tensor.clone)  # A model may work in place.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return [each.clone() for each in tensors_in(plain_output(function(*copy.args, **copy.kwargs)))]

    def with_one_more(self) -> "Example":
        """Its first sample comes twice."""
        return self.changed(lambda each: torch.cat([each, each[:1]]) if each.shape[:1] == (self.samples,) else each)

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Example":
        return Example(self.part, *tree_map_only(torch.Tensor, change, (self.args, self.kwargs)))


def plain_output(output: Any) -> Any:
    """The logits where there are such, as for a run's predictions. Whoever loads a graph lacks the model's classes."""
    if isinstance(output, Mapping):
        return (
            output["logits"] if "logits" in output else {k: plain_output(v) for k, v in output.items() if tensors_in(v)}
        )
    if hasattr(output, "logits"):
        return output.logits
    return tuple(map(plain_output, output)) if isinstance(output, list | tuple) else output


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def largest_difference(found: list[torch.Tensor], expected: list[torch.Tensor], hint: str) -> float:
    """Raises if it is more than rounding explains."""
    opening = "nothing was exported, because the file does not give the model's outputs on a real batch"
    shapes = [[tuple(each.shape) for each in outputs] for outputs in (found, expected)]
    if shapes[0] != shapes[1]:
        raise RunFailed(f"{opening}: their shapes are {shapes[0]}, for {shapes[1]}. {hint}")
    largest = 0.0
    for got, wanted in zip(found, expected, strict=True):
        if wanted.numel():
            scale = wanted.double().nan_to_num(0, 0, 0).abs().max().item()
            is_same = (got == wanted) | (got.isnan() & wanted.isnan())
            difference = (got.double() - wanted.double()).abs().masked_fill(is_same, 0).max().item()
            if not difference <= _TOLERANCES.get(wanted.dtype, _TOLERANCE) * scale:
                raise RunFailed(f"{opening}: they differ by {difference:.3g}, where the largest is {scale:.3g}. {hint}")
            largest = max(largest, difference)
    return largest
