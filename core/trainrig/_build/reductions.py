"""Finds out what a loss was reduced over: the number that it was divided by, or that it is a sum.

A loss with a gradient has that in the last nodes of its graph, which cost nothing to read. One without, as in a
validation, or from a compiled model, has it only in the calls that made it, so those are watched.
"""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from trainrig._base.signatures import signature

Count = float | torch.Tensor
"""It is a tensor where reading it would make the host wait for the device."""

_MEAN, _SUM = 1, 2
"""torch's numbers for the two reductions."""
_DEEPEST = 64
_NODES_AFTER_SELECTION = 6
PLAIN_LOSSES: dict[type, str] = {
    torch.nn.CrossEntropyLoss: "cross_entropy",
    torch.nn.NLLLoss: "nll_loss",
    torch.nn.BCEWithLogitsLoss: "binary_cross_entropy_with_logits",
    torch.nn.BCELoss: "binary_cross_entropy",
    torch.nn.MSELoss: "mse_loss",
    torch.nn.L1Loss: "l1_loss",
}
"""The usual ones, which need not be watched."""
_SELECTING = (torch.Tensor.__getitem__, torch.Tensor.masked_select, torch.masked_select)
_CONSTANTS = ("tensor", "new_tensor", "new_zeros", "zeros_like")
_KEEPING_THE_COUNT = (
    *("mean", "sum", "neg", "to", "type", "type_as", "float", "double"),
    *("clone", "contiguous", "view", "reshape", "squeeze", "unsqueeze"),
)
_signature = cache(signature)


class BatchSizes(NamedTuple):
    is_per_item: Callable[[int], bool]
    """Whether a tensor with so many rows has one for each of the batch's samples, or for each of its labels."""
    target: int
    """The elements of its target."""


@dataclass(frozen=True)
class Reduction:
    """With no `count` and no `is_sum`, it is not known."""

    count: Count | None = None
    is_sum: bool = False
    labels: tuple[tuple[torch.Tensor, int], ...] = ()
    """The class labels of each cross-entropy in it, with the label that it ignores."""
    size: int = 0
    """The elements of the target that its first call was given."""
    is_numerator: bool = False
    """A plain `sum()`. It may be one of means, so it tells something only once it is divided."""

    @property
    def is_known(self) -> bool:
        return self.is_sum or self.count is not None

    def times(self, factor: Any) -> "Reduction":
        """A sum times a number may be a mean in disguise."""
        factor = abs(as_count(factor))
        if self is NOTHING or (not isinstance(factor, torch.Tensor) and factor == 0):
            return NOTHING
        return self.divided(1 / factor) if self.is_sum or self.is_numerator else self

    def divided(self, divisor: Any) -> "Reduction":
        divisor = abs(as_count(divisor))
        if self.is_sum or self.is_numerator:
            return Reduction(divisor, labels=self.labels)
        return self if self.count is None or self is NOTHING else replace(self, count=self.count * divisor)

    def plus(self, other: "Reduction") -> "Reduction":
        if self is NOTHING or other is NOTHING:
            return other if self is NOTHING else self
        has_one_count = self.count is not None and other.count is not None and bool(self.count == other.count)
        count = self.count if has_one_count else None
        return Reduction(count, self.is_sum and other.is_sum, self.labels + other.labels, self.size)


_UNKNOWN = Reduction()
NOTHING = Reduction(0.0)
"""A term times 0, as code returns for a batch with no target."""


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


def _of_tensor(name: str, shape: Sequence[int], is_per_item: bool) -> Reduction:
    """A plain `mean()` or `sum()`. Its rows may be tasks or classes, whose number says nothing of the batch."""
    if name == "mean":
        return Reduction(shape[0] if is_per_item else None)
    return Reduction(is_numerator=len(shape) > 1 or is_per_item)


def _of_stack(name: str, terms: Sequence[Reduction], sizes: BatchSizes) -> Reduction:
    """The losses are each of the whole batch, as under deep supervision, or else there is one for each sample."""
    whole = reduce(Reduction.plus, terms)
    if len(terms) > 1 and whole.size == sizes.target:
        return whole
    return replace(_of_tensor(name, [len(terms)], sizes.is_per_item(len(terms))), labels=whole.labels)


def read_graph(node: Any, sizes: BatchSizes, depth: int = _DEEPEST) -> Reduction:
    """`node` is a loss's `grad_fn`."""
    if node is None or not depth:
        return Reduction()
    name, inputs = _name(node), _inputs(node)

    def read(each: Any) -> Reduction:
        return read_graph(each, sizes, depth - 1)

    if hasattr(node, "_saved_reduction") and node._saved_reduction in (_MEAN, _SUM):
        labels = ((node._saved_target, _signed(node._saved_ignore_index)),) if name.startswith("NllLoss") else ()
        size = labels[0][0].numel() if labels else node._saved_self.numel()
        if node._saved_reduction == _SUM:
            return Reduction(None, True, labels, size)
        return Reduction(labels_counted(*labels[0], node._saved_weight) if labels else size, False, labels, size)
    if name in ("Mean", "Sum", "Nansum"):
        shape = tuple(node._saved_self.shape if name == "Nansum" else node._saved_self_sym_sizes)
        if len(shape) > 1 and node.name().endswith("1"):  # Along some dimensions, in a batch of one sample.
            return Reduction()
        if len(shape) == 1 and _name(inputs[0]) == "Stack":
            return _of_stack(name.lower(), list(map(read, _inputs(inputs[0]))), sizes)
        if shape in ((), (1,)) and ((inner := read(inputs[0])).is_known or not shape):
            return inner
        if name == "Sum" and _has_upstream(inputs[0], ("CtcLoss", "CudnnCtcLoss"), 2):
            return Reduction(is_sum=True)
        is_selection = _has_upstream(inputs[0], ("Index", "MaskedSelect"), _NODES_AFTER_SELECTION)
        return _of_tensor(name.lower(), shape, is_selection or sizes.is_per_item(shape[0]))
    if name in ("Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Expand"):
        return read(inputs[0])
    if name in ("Add", "Sub"):
        return reduce(Reduction.plus, map(read, inputs))
    if name == "Mul" and len(inputs) == 1:
        return read(inputs[0]).times(node._saved_self if node.next_functions[0][0] is None else node._saved_other)
    if name == "Div" and len(inputs) == 1 and node.next_functions[0][0] is not None:
        return read(inputs[0]).divided(node._saved_other)
    return Reduction()


def _name(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _has_upstream(node: Any, names: Sequence[str], depth: int) -> bool:
    """Within so many nodes, with no reduction in between."""
    if not depth or _name(node) in ("Mean", "Sum", "Stack"):
        return False
    return _name(node) in names or any(_has_upstream(each, names, depth - 1) for each in _inputs(node))


def _signed(number: int) -> int:
    """A node gives its 64-bit integers back without their sign."""
    return number - 2**64 if number >= 2**63 else number


class ScalarCalls(TorchFunctionMode):
    """Notes the calls that give one number, stack or select. It does no more, so the compiler can trace through it."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[torch.Tensor, Any, Any, Any]] = []
        self._selected: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.l1_loss and "weight" not in kwargs and not torch.compiler.is_compiling():
            kwargs["weight"] = _weight_of_l1_loss()
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or result.is_nested:
            return result
        if result.dim() == 0 or (result.dim() == 1 and (func is torch.stack or len(result) == 1)):
            self._calls.append((result, func, args, kwargs))
        if result.dim() and func in _SELECTING and isinstance(args[-1], torch.Tensor) and args[-1].dtype == torch.bool:
            self._selected.append(len(result))
        return result

    @property
    def has_sum(self) -> bool:
        return any("sum" in (_name_of(function), kwargs.get("reduction")) for _, function, _, kwargs in self._calls)

    def has_computed(self, loss: torch.Tensor) -> bool:
        return any(result is loss and _name_of(function) not in _CONSTANTS for result, function, _, _ in self._calls)

    def read(self, loss: torch.Tensor, sizes: BatchSizes) -> Reduction:
        found: dict[int, Reduction] = {}
        stacks: dict[int, list[Reduction]] = {}
        for result, function, args, kwargs in self._calls:
            name, first = _name_of(function), args[0] if args else None
            if name == "stack":
                stacks[id(result)] = [found.get(id(each), _UNKNOWN) for each in first or kwargs["tensors"]]
            elif name in _CONSTANTS or not isinstance(first, torch.Tensor):
                continue
            elif name in ("mean", "sum") and id(first) in stacks:
                found[id(result)] = _of_stack(name, stacks[id(first)], sizes)
            elif name in ("mean", "sum", "nansum") and first.dim() and not found.get(id(first), _UNKNOWN).is_known:
                is_per_item = len(first) in self._selected or sizes.is_per_item(len(first))
                found[id(result)] = Reduction() if result.dim() else _of_tensor(name, first.shape, is_per_item)
            else:
                found[id(result)] = _of_call(function, args, kwargs, found)
        return found.get(id(loss), _UNKNOWN)


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).strip("_")


def _weight_of_l1_loss() -> Any:
    """torch does not pass that argument on to a mode, so watching would change the loss. Its frame still has it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((each for each in frames if each.f_code is torch.nn.functional.l1_loss.__code__), None)
    return caller and caller.f_locals["weight"]


def read_module(loss: torch.nn.Module, output: torch.Tensor, target: torch.Tensor) -> Reduction:
    """For one of `PLAIN_LOSSES`, whose attributes are the arguments of its one call."""
    return _of_loss_function(PLAIN_LOSSES[type(loss)], (output, target), vars(loss) | vars(loss)["_buffers"])


def _of_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], found: Mapping[int, Reduction]
) -> Reduction:
    name = _name_of(function)
    if (
        getattr(function, "__module__", None) == "torch.nn.functional"
        and "reduction" in _signature(function).parameters
    ):
        bound = _signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return _of_loss_function(name, bound.args, bound.arguments)
    if name == "nanmean":
        return Reduction(as_count(args[0].isnan().logical_not().sum()))
    terms = [found[id(each)] for each in args[:2] if id(each) in found]
    if terms and name in _KEEPING_THE_COUNT:
        return terms[0]
    if terms and name in ("add", "radd", "iadd", "sub", "isub", "rsub"):
        return reduce(Reduction.plus, terms)
    if name in ("mul", "rmul", "imul") and len(args) == 2:
        # The factor is the one that is no loss. It may have been computed from the batch.
        term, factor = args if found.get(id(args[0]), _UNKNOWN) is not _UNKNOWN else args[::-1]
        if not found.get(id(factor), _UNKNOWN).is_known:
            return found.get(id(term), _UNKNOWN).times(factor)
    if name in ("div", "truediv", "itruediv", "true_divide") and len(args) == 2:
        return found.get(id(args[0]), _UNKNOWN).divided(args[1])
    labels = tuple(each for term in terms for each in term.labels)
    return Reduction(labels=labels) if labels else _UNKNOWN


def _of_loss_function(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reduction:
    """`kwargs` has all the arguments by name, and `args` has them in their order."""
    scores, weight = args[0], kwargs.get("weight")
    has_classes = name in ("cross_entropy", "nll_loss")
    labels = ((args[1], kwargs["ignore_index"]),) if has_classes and not args[1].is_floating_point() else ()
    size = args[1].numel() if labels else scores.numel()
    if kwargs["reduction"] == "none":  # Of a batch of one sample.
        return _UNKNOWN
    if kwargs["reduction"] == "sum" or kwargs.get("size_average") is False:
        return Reduction(None, True, labels, size)
    if labels:
        return Reduction(labels_counted(*labels[0], weight), False, labels, size)
    if name == "ctc_loss":
        return Reduction(scores.shape[1] if scores.dim() == 3 else 1)
    if kwargs["reduction"] == "batchmean":
        return Reduction(len(scores))
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return Reduction(as_count(weight.sum()))
    is_by_element = has_classes or name.endswith("_loss") or name.startswith(("binary_cross_entropy", "kl_div"))
    return Reduction(size if is_by_element else None, size=size)
