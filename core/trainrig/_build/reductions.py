"""Finds out what a loss was reduced over: the number that it was divided by, or that it is a sum.

A loss with a gradient has that in the last nodes of its graph, which cost nothing to read. One without, as in a
validation, or from a compiled model, has it only in the calls that made it, so those are watched.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainrig._signatures import signature

Count = float | torch.Tensor
"""It is a tensor where reading it would make the host wait for the device."""
IsPerItem = Callable[[int], bool]
"""Whether a tensor with so many rows has one for each of the batch's samples, or for each of its labels."""

_MEAN, _SUM = 1, 2
"""torch's numbers for the two reductions."""
_DEEPEST = 64
PLAIN_LOSSES: dict[type, str] = {
    torch.nn.CrossEntropyLoss: "cross_entropy",
    torch.nn.NLLLoss: "nll_loss",
    torch.nn.BCEWithLogitsLoss: "binary_cross_entropy_with_logits",
    torch.nn.BCELoss: "binary_cross_entropy",
    torch.nn.MSELoss: "mse_loss",
    torch.nn.L1Loss: "l1_loss",
}
"""The usual ones, which need not be watched."""
_signature = cache(signature)


@dataclass(frozen=True)
class Reduction:
    """With no `count` and no `is_sum`, it is not known."""

    count: Count | None = None
    is_sum: bool = False
    labels: tuple[tuple[torch.Tensor, int], ...] = ()
    """The class labels of each cross-entropy in it, with the label that it ignores."""
    is_numerator: bool = False
    """A plain `sum()`. It may be one of means, so it tells something only once it is divided."""

    @property
    def is_known(self) -> bool:
        return self.is_sum or self.count is not None

    def scaled(self) -> "Reduction":
        """A sum times a number may be a mean in disguise."""
        return Reduction(self.count, labels=self.labels)

    def divided(self, divisor: Any) -> "Reduction":
        divisor = as_count(divisor)
        if not isinstance(divisor, torch.Tensor) and not divisor >= 0:
            return self.scaled()
        if self.is_sum or self.is_numerator:
            return Reduction(divisor, labels=self.labels)
        return Reduction(None if self.count is None else self.count * divisor, labels=self.labels)

    def plus(self, other: "Reduction") -> "Reduction":
        has_one_count = self.count is not None and other.count is not None and bool(self.count == other.count)
        return Reduction(
            self.count if has_one_count else None, self.is_sum and other.is_sum, self.labels + other.labels
        )


def as_count(number: Any) -> Count:
    if not isinstance(number, torch.Tensor):
        return float(number)
    return float(number.item()) if number.is_cpu else number.detach().float().reshape(())


def labels_counted(labels: torch.Tensor, ignored: int, class_weights: torch.Tensor | None = None) -> Count:
    """What a cross-entropy's mean divides by."""
    counts = labels.ne(ignored)
    if class_weights is None:
        return as_count(counts.sum())
    return as_count((class_weights.float()[labels.where(counts, 0).long()] * counts).sum())


def _of_tensor(name: str, shape: Sequence[int], is_per_item: IsPerItem) -> Reduction:
    """A plain `mean()` or `sum()`. Its rows may be tasks or classes, whose number says nothing of the batch."""
    if name == "sum":
        return Reduction(is_numerator=len(shape) > 1 or is_per_item(shape[0]))
    return Reduction(shape[0] if is_per_item(shape[0]) else None)


def read_graph(node: Any, is_per_item: IsPerItem, depth: int = _DEEPEST) -> Reduction:
    """`node` is a loss's `grad_fn`."""
    if node is None or not depth:
        return Reduction()
    name, inputs = node.name().partition("Backward")[0], [each for each, _ in node.next_functions if each is not None]

    def read(each: Any) -> Reduction:
        return read_graph(each, is_per_item, depth - 1)

    if hasattr(node, "_saved_reduction") and node._saved_reduction in (_MEAN, _SUM):
        has_labels = name.startswith("NllLoss")
        labels = ((node._saved_target, _signed(node._saved_ignore_index)),) if has_labels else ()
        if node._saved_reduction == _SUM:
            return Reduction(is_sum=True, labels=labels)
        return Reduction(
            labels_counted(*labels[0], node._saved_weight) if labels else node._saved_self.numel(), False, labels
        )
    if name in ("Mean", "Sum"):
        if not (shape := node._saved_self_sym_sizes):
            return read(inputs[0])
        if name == "Sum" and _is_ctc(inputs[0]):
            return Reduction(is_sum=True)
        return _of_tensor(name.lower(), shape, is_per_item)
    if name in ("Neg", "ToCopy", "Clone"):
        return read(inputs[0])
    if name in ("Add", "Sub"):
        return reduce(Reduction.plus, map(read, inputs))
    if name == "Mul" and len(inputs) == 1:
        return read(inputs[0]).scaled()
    if name == "Div" and len(inputs) == 1 and node.next_functions[0][0] is not None:
        return read(inputs[0]).divided(node._saved_other)
    return Reduction()


def _signed(number: int) -> int:
    """A node gives its 64-bit integers back without their sign."""
    return number - 2**64 if number >= 2**63 else number


def _is_ctc(node: Any) -> bool:
    """Its `zero_infinity` puts one more node in between."""
    return any("Ctc" in each.name() for each in (node, *(each for each, _ in node.next_functions)) if each is not None)


class ScalarCalls(TorchFunctionMode):
    """Notes each call that gives one number. It does no more, so that the compiler can trace through it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[torch.Tensor, Any, Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dim() == 0 and result.is_floating_point():
            self.calls.append((result, func, args, kwargs))
        return result

    def read(self, loss: torch.Tensor, is_per_item: IsPerItem) -> Reduction:
        found: dict[int, Reduction] = {}
        for result, function, args, kwargs in self.calls:
            found[id(result)] = _of_call(function, args, kwargs, found, is_per_item)
        return found.get(id(loss), Reduction())


def read_module(loss: torch.nn.Module, output: torch.Tensor, target: torch.Tensor) -> Reduction:
    """For one of `PLAIN_LOSSES`, whose attributes are the arguments of its one call."""
    return _of_loss_function(PLAIN_LOSSES[type(loss)], (output, target), vars(loss) | vars(loss)["_buffers"])


def _of_call(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    found: Mapping[int, Reduction],
    is_per_item: IsPerItem,
) -> Reduction:
    name = getattr(function, "__name__", "").strip("_")
    if not args or not isinstance(args[0], torch.Tensor):
        return Reduction()
    if (
        getattr(function, "__module__", None) == "torch.nn.functional"
        and "reduction" in _signature(function).parameters
    ):
        bound = _signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return _of_loss_function(name, bound.args, bound.arguments)
    if name in ("mean", "sum") and args[0].dim():
        return _of_tensor(name, args[0].shape, is_per_item)
    first = found.get(id(args[0]), Reduction())
    terms = [found[id(each)] for each in args[:2] if id(each) in found]
    if name in ("mean", "sum", "neg", "to", "type", "type_as", "float", "double", "clone", "contiguous"):
        return first
    if name in ("add", "radd", "iadd", "sub", "isub", "rsub") and terms:
        return reduce(Reduction.plus, terms)
    if name in ("mul", "rmul", "imul") and len(terms) == 1:
        return terms[0].scaled()
    if name in ("div", "truediv", "itruediv", "true_divide") and len(args) == 2:
        return first.divided(args[1])
    return Reduction(labels=tuple(each for term in terms for each in term.labels))


def _of_loss_function(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reduction:
    """`kwargs` has all the arguments by name, and `args` has them in their order."""
    scores, weight = args[0], kwargs.get("weight")
    has_classes = name in ("cross_entropy", "nll_loss")
    labels = ((args[1], kwargs["ignore_index"]),) if has_classes and not args[1].is_floating_point() else ()
    if kwargs["reduction"] == "sum" or kwargs.get("size_average") is False:
        return Reduction(is_sum=True, labels=labels)
    if labels:
        return Reduction(labels_counted(*labels[0], weight), labels=labels)
    if name == "ctc_loss":
        return Reduction(scores.shape[1] if scores.dim() == 3 else 1)
    if kwargs["reduction"] == "batchmean":
        return Reduction(len(scores))
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return Reduction(as_count(weight.sum()))
    is_by_element = has_classes or name.endswith("_loss") or name.startswith(("binary_cross_entropy", "kl_div"))
    return Reduction(scores.numel() if is_by_element else None)
