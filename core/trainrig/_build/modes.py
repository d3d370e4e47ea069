"""Layers and optimizers whose `train` and `eval` change the weights, as LoRA's and schedule-free ones do.

Lightning calls a model's `eval()`, and afterwards only sets the `training` flags back. It never switches an optimizer.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from trainrig._lightning.patches import patched
from trainrig._ranks.shards import local
from trainrig._state.compiled import keyed_like

_AROUND_VALIDATION = tuple(f"on_validation_{moment}" for moment in ("start", "epoch_start", "epoch_end", "end"))
TRAINING_WEIGHTS = "trainrig_training_weights"
"""The checkpoint's key for the weights that training goes on from, where an optimizer's `eval()` has set others."""


class LayerModes:
    """Takes the layers that override `train` back through it, as a hand-written loop does."""

    def __init__(self, root: nn.Module, frozen_layers: Collection[nn.Module]) -> None:
        """`frozen_layers` are those that `freeze` has put into eval mode, by their flag alone."""
        self._root, self._frozen_layers = root, frozen_layers
        self._trained: list[nn.Module] = []
        self._switched: list[nn.Module] = []
        """Those of `_trained` that the validation in progress has put into eval mode."""

    @contextmanager
    def validating(self, swappers: Sequence[Callback]) -> Iterator[None]:
        """`swappers` put an average of the weights into the model, which is one of those of train mode."""
        layers = [each for each in self._root.modules() if type(each).train is not nn.Module.train]
        frozen_layers = [each for each in layers if each in self._frozen_layers and not each.training]
        for layer in frozen_layers:  # Its `eval()` may do nothing if the flag is off already.
            layer.training = True
        self._trained = [each for each in layers if each.training]
        try:
            with ExitStack() as undo:
                for callback, hook in product(swappers if self._trained else (), _AROUND_VALIDATION):
                    undo.enter_context(patched(callback, hook, self.in_train_mode()(getattr(callback, hook))))
                yield
        finally:
            _call_train(self._switched, True)
            self._trained, self._switched = [], []
            for layer in frozen_layers:
                layer.training = False

    def note_eval_mode(self) -> None:
        """Call it once the validation's start hooks have run."""
        self._switched = [each for each in self._trained if not each.training]

    @contextmanager
    def in_train_mode(self) -> Iterator[None]:
        """For a save within a validation. A new model is in train mode when it loads those weights."""
        self.note_eval_mode()
        _call_train(self._switched, True)
        try:
            yield
        finally:
            _call_train(self._switched, False)


def _call_train(layers: Sequence[nn.Module], mode: bool) -> None:
    """Let each layer do what its own `train(mode)` does, once, and leave every flag as it is."""
    flags = {each: each.training for layer in layers for each in layer.modules()}
    for layer in layers:
        layer.training = not mode
    for layer in layers:
        if layer.training != mode:  # Otherwise its parent has called it.
            layer.train(mode)
    for each, flag in flags.items():
        each.training = flag


def switchable(optimizers: Iterable[Any]) -> list[Any]:
    return [each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]


@contextmanager
def optimizers_in_eval_mode(optimizers: Iterable[Any], root: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Gives the weights that train, by name. They come back to the bit, since `eval()` and `train()` round."""
    switched: list[Any] = []
    kept: dict[nn.Parameter, torch.Tensor] = {}
    for optimizer in switchable(optimizers):
        settings = _settings(optimizer)
        weights = {each: each.detach().clone() for group in optimizer.param_groups for each in group["params"]}
        optimizer.eval()
        if settings != _settings(optimizer) or not all(local(a).equal(local(b)) for a, b in weights.items()):
            switched.append(optimizer)
            kept |= weights
    try:
        yield {name: kept[each] for name, each in root.named_parameters() if each in kept} if kept else {}
    finally:
        _go_on_training(switched, kept)


def restore_training_weights(optimizers: Iterable[Any], root: nn.Module, saved: Mapping[str, torch.Tensor]) -> None:
    """After the checkpoint's weights and optimizers have been loaded, which are those of eval mode."""
    if saved and (optimizers := switchable(optimizers)):
        saved = keyed_like(root, saved)
        _go_on_training(optimizers, {each: saved[name] for name, each in root.named_parameters() if name in saved})


def _go_on_training(optimizers: Iterable[Any], weights: Mapping[nn.Parameter, torch.Tensor]) -> None:
    for optimizer in optimizers:
        optimizer.train()
    for parameter, weight in weights.items():
        parameter.detach().copy_(weight)


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    """The places where an optimizer may note its mode."""
    holders = [vars(optimizer), *optimizer.param_groups]
    return [{key: value for key, value in each.items() if isinstance(value, bool | str)} for each in holders]
