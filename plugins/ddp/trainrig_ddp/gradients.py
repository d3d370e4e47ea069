"""Sees to it that every gradient is averaged over the ranks, also where DDP's reducer alone would miss it.

The reducer does the ordinary step, while the backward pass runs. Nothing here adds a collective to such a step.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.overrides.distributed import prepare_for_backward
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import unserializable_hook

from trainrig import RunFailed, average_gradients, blank_gradient
from trainrig_ddp.parameters import SharedParameters, optimized_by
from trainrig_ddp.wrapper import Wrapper, thawed

_IS_AVERAGED = "is_averaged"
"""An attribute of a gradient under manual optimization. One that was assigned, or has been stepped on, has none."""


class Gradients:
    """Follows the backward passes through one wrapper. This class is enough for automatic optimization."""

    def __init__(
        self, wrapper: Wrapper, shared: SharedParameters, optimizers: Callable[[], Sequence[Optimizer]], strict: bool
    ) -> None:
        """With `strict`, a trainable parameter that gets no gradient is an error."""
        self._wrapper, self._shared, self._optimizers, self._strict = wrapper, shared, optimizers, strict
        self._reduced = set(map(id, wrapper.reduced))
        self._reached: list[int] = []
        """The parameters that backward passes have reached since `expect_backward`, once for each time."""
        self.is_expected = False
        self._nodes = [get_gradient_edge(each).node for each in wrapper.reduced]  # A hook lives as long as its node.
        self._hooks = [
            node.register_hook(partial(self._on_gradient, each))
            for node, each in zip(self._nodes, wrapper.reduced, strict=True)
        ]
        # The reducer divides a sparse gradient in place, and its values may be another layer's gradient too.
        self._hooks += [each.register_hook(_copy) for each in wrapper.sparse]

    def average_pending(self) -> None:
        """Those of an accumulation window that is under way. A new reducer's search would find them unused."""
        Gradients.average(self, lambda each: True)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._nodes.clear()

    def expect_backward(self) -> None:
        """The reducer has just been prepared, unless this is one of the first batches of an accumulation window."""
        self._reached.clear()
        self.is_expected = self._wrapper.require_backward_grad_sync

    def finish(self) -> None:
        """After the backward pass."""
        if not self.is_expected:
            return
        reached, wrapper = set(self._reached), self._wrapper
        had_second_pass = len(self._reached) > len(reached) and not wrapper.static_graph
        is_waiting = not reached if wrapper.find_unused_parameters else len(reached) < len(self._reduced)
        if is_waiting and not wrapper.static_graph:
            self._stand_in_for([each for each in wrapper.reduced if id(each) not in reached])
        self.is_expected = False
        if had_second_pass:
            self.average(lambda each: each.requires_grad)
        elif self._may_have_others():
            optimized = set(optimized_by(self._optimizers()))
            self.average(lambda each: id(each) not in self._reduced and self._is_live(each, each in optimized))

    def _on_gradient(self, parameter: nn.Parameter, *_: Any) -> None:
        self._reached.append(id(parameter))

    def _may_have_others(self) -> bool:
        """Gradients that the reducer does not know of: of a parameter outside the module, or thawed in this step."""
        reduced, shared = self._reduced, self._shared
        if len(shared.all) > len(reduced) and any(p.requires_grad and id(p) not in reduced for p in shared.all):
            return True
        others = [each for each in optimized_by(self._optimizers()) if id(each) not in reduced]
        return any(self._is_live(each, True) and not shared.ignores(each) for each in others)

    def _is_live(self, parameter: nn.Parameter, is_optimized: bool) -> bool:
        """One that was frozen within an accumulation window still has the gradient of the batches before."""
        return parameter.requires_grad or (is_optimized and parameter.grad is not None)

    def _stand_in_for(self, unused: list[nn.Parameter]) -> None:
        """The reducer waits for a gradient of each parameter, and other ranks may have one. Give it blank ones."""
        if self._strict and self._reached:
            skipped = {each for each in unused if each.requires_grad}
            if names := [name for name, each in self._shared.in_module.items() if each in skipped]:
                raise RunFailed(
                    f"the loss does not depend on {', '.join(names[:3])}, and the strategy has "
                    "find_unused_parameters: false. Remove that option."
                )
        without_gradient = [each for each in unused if each.grad is None]
        with thawed(unused), torch.enable_grad():
            if not self._reached:  # Its search has found all of them unused, and it would refuse their gradients.
                prepare_for_backward(self._wrapper, [each.view_as(each) for each in unused])
            torch.autograd.backward(unused, [blank_gradient(each, each in self._wrapper.sparse) for each in unused])
        _drop_blank_gradients(without_gradient)

    def average(self, is_wanted: Callable[[nn.Parameter], bool]) -> list[nn.Parameter]:
        """Average the gradients that are wanted on any rank, and give their parameters. All ranks must call it."""
        self._shared.update(self._optimizers())
        return average_gradients(self._shared.all, self._wrapper.device, is_wanted)


class ManualGradients(Gradients):
    """Only `manual_backward` prepares the reducer. Gradients that come another way are averaged when they are used.

    Averaging them at the end of their backward pass would hang a rank that makes a pass of its own and discards the
    result, as for a saliency map. Waiting for the optimizer would let each rank clip its own gradient first.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_in_step = False
        self._watched: list[Tensor] = []
        self._reached_unreduced: set[int] = set()
        """The parameters that backward passes have reached since the reducer last ran."""

    @contextmanager
    def training_step(self) -> Iterator[None]:
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False
            self._stop_watching()

    @contextmanager
    def manual_backward(self) -> Iterator[None]:
        """Around the backward pass and `finish`."""
        self._stop_watching()
        self.expect_backward()
        is_synced, reduced, blank = self.is_expected, self._wrapper.reduced, []
        if is_synced and self._wrapper.find_unused_parameters:
            # The reducer counts these as used, and refuses to find that their gradients have been discarded.
            blank = [each for each in reduced if id(each) in self._reached_unreduced and each.grad is None]
            for each in blank:
                each.grad = blank_gradient(each, each in self._wrapper.sparse)
        before = [_stamp(each.grad) for each in reduced]
        yield
        if is_synced:
            self._reached_unreduced.clear()
            _drop_blank_gradients(blank)
            _note_averaged(each for each, stamp in zip(reduced, before, strict=True) if _stamp(each.grad) != stamp)

    def before_step(self, optimizer: Optimizer) -> None:
        self._stop_watching()
        own = {each for each in optimized_by([optimizer]) if not self._shared.ignores(each)}
        states = {_state(each) for each in own if each.grad is not None}
        if own and states != {True}:  # A rank that has no gradient at all must take part too.
            self.average(lambda each: each in own and _state(each) is not True)

    def after_step(self, optimizer: Optimizer) -> None:
        """The next gradient may be copied into the same tensor."""
        for each in optimized_by([optimizer]):
            if each.grad is not None:
                vars(each.grad).pop(_IS_AVERAGED, None)

    def _on_gradient(self, parameter: nn.Parameter, *_: Any) -> None:
        if self.is_expected:
            return super()._on_gradient(parameter)
        self._reached_unreduced.add(id(parameter))
        if (gradient := parameter.grad) is None:
            return
        vars(gradient)[_IS_AVERAGED] = False
        if self._is_in_step and self._wrapper.require_backward_grad_sync and type(gradient) is Tensor:
            gradient.__class__ = _Watched
            vars(gradient)["on_use"] = self._average_direct
            self._watched.append(gradient)

    def _stop_watching(self) -> None:
        while self._watched:
            gradient = self._watched.pop()
            gradient.__class__ = Tensor
            del vars(gradient)["on_use"]

    def _average_direct(self) -> None:
        self._stop_watching()
        self.average(lambda each: _state(each) is False if id(each) in self._reduced else each.requires_grad)

    def _is_live(self, parameter: nn.Parameter, is_optimized: bool) -> bool:
        return parameter.requires_grad  # The gradient of a frozen one waits for its optimizer's step.

    def average(self, is_wanted: Callable[[nn.Parameter], bool]) -> list[nn.Parameter]:
        _note_averaged(averaged := super().average(is_wanted))
        return averaged


class _Watched(Tensor):
    """A gradient that is still this rank's own, until the first operation on it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):
            if type(each) is cls:
                vars(each)["on_use"]()
        return function(*args, **(kwargs or {}))


@unserializable_hook  # type: ignore[untyped-decorator]
def _copy(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone()


def _state(parameter: nn.Parameter) -> bool | None:
    return None if parameter.grad is None else vars(parameter.grad).get(_IS_AVERAGED)


def _note_averaged(parameters: Iterable[nn.Parameter]) -> None:
    for each in parameters:
        if each.grad is not None:
            vars(each.grad)[_IS_AVERAGED] = True


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)


def _drop_blank_gradients(parameters: list[nn.Parameter]) -> None:
    """As on one process, the optimizer must leave an unused parameter alone: no weight decay, and no momentum."""
    verdicts = {each: _is_blank(each.grad) for each in parameters if each.grad is not None}
    if verdicts:
        for parameter, is_blank in zip(verdicts, torch.stack(list(verdicts.values())).tolist(), strict=True):
            if is_blank:
                parameter.grad = None


def _is_blank(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        return torch.tensor(gradient.coalesce().values().numel() == 0, device=gradient.device)
    return gradient.real.signbit().all() & ~gradient.any()
