"""Finds what turns a model's scores into probabilities: from its loss, and from the scores themselves."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._build.plain import PlainModule
from trainrig._build.reductions import PLAIN_LOSSES
from trainrig._state.module_state import users_model

_OF_LOSS = {
    "cross_entropy": "softmax",
    "binary_cross_entropy_with_logits": "sigmoid",
    "binary_cross_entropy": "none",
}
_OF_PROBLEM_TYPE = {"single_label_classification": "softmax", "multi_label_classification": "sigmoid"}
_FOR_EACH_TOKEN = ("ForMaskedLM", "ForTokenClassification")
_ENOUGH_TO_DOUBT = 8


class Probabilities:
    def __init__(self, module: LightningModule, asked: bool | str) -> None:
        self._given = asked if isinstance(asked, str) else None
        self._trained, self._dim = _as_trained(module)
        self._has_own_step = not isinstance(module, PlainModule) or module.has_own_predict_step

    def conversion(self, parts: Iterable[tuple[bool, Any]], *, are_all: bool) -> Callable[[Any], Any]:
        """`parts` has the scores, and whether the model calls them logits. They are read only while in doubt."""
        activation, sum_to_one, are_logarithms = self._given, True, True
        are_shares, count = True, 0
        for are_logits, scores in parts:
            # What a predict_step of the user's returns need not be what the loss got.
            activation = self._given or (self._trained if are_logits or not self._has_own_step else None)
            for each in _tensors(scores):
                has_classes = each.dim() > 1 and each.shape[self._dim or 1] > 1
                if activation == "softmax" and not (has_classes and (self._dim or each.dim() == 2)):
                    raise ConfigError(
                        f"--probabilities: a sample's scores have the shape {tuple(each.shape[1:])}, and a softmax "
                        "needs to know their classes. Compute the probabilities in predict_step, and leave this out."
                    )
                sum_to_one &= has_classes and not (each < 0).any() and self._is_one(each.double(), each.dtype)
                are_logarithms &= has_classes and self._is_one(each.double().exp(), each.dtype)
                are_shares &= activation == "sigmoid" and bool(((each >= 0) & (each <= 1)).all())
                count += each.numel()
            if not (sum_to_one or are_logarithms or are_shares):
                break
        if sum_to_one and activation != "sigmoid":
            activation = "none"
        elif activation is None and are_logarithms:
            activation = "softmax"
        elif activation is None:
            raise ConfigError(
                "--probabilities: no loss tells what the model's outputs are, and they do not add up to 1. If they are "
                "logits, add --activation softmax (one class a sample) or --activation sigmoid (yes or no for each "
                "output). If they are probabilities already, or no scores of classes, leave this out."
            )
        if are_all and are_shares and count >= _ENOUGH_TO_DOUBT:
            doubt = (
                f"--probabilities applies a sigmoid, but all {count:,} outputs lie between 0 and 1 already. If the "
                "model applies one itself, in predict_step or in eval mode, predict again without this."
            )
            if not self._given:
                raise ConfigError(f"{doubt} If they are logits, add --activation sigmoid.")
            notice(doubt)
        return lambda scores: self._converted(scores, activation)

    def _is_one(self, shares: torch.Tensor, dtype: torch.dtype) -> bool:
        return not ((shares.sum(self._dim or 1) - 1).abs() > max(1e-4, 4 * torch.finfo(dtype).eps)).any()

    def _converted(self, scores: Any, activation: str) -> Any:
        if isinstance(scores, list):
            return [self._converted(each, activation)[0] for each in _tensors(scores)]
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if activation == "softmax":
            return scores.softmax(self._dim or 1)
        return scores.sigmoid() if activation == "sigmoid" else scores


def class_names(module: LightningModule, count: int) -> list[str] | None:
    """Those of a transformers config, unless it has only made them up."""
    labels = getattr(getattr(users_model(module), "config", None), "id2label", None) or {}
    names = [str(labels[index]) for index in range(len(labels)) if index in labels]
    return names if len(set(names)) == len(labels) == count and names[0] != "LABEL_0" else None


def _as_trained(module: LightningModule) -> tuple[str | None, int | None]:
    """The activation that the loss implies, and the dimension of the classes."""
    if not isinstance(module, PlainModule):
        return None, None
    if module.loss is not None:
        function = getattr(module.loss, "func", module.loss)
        name = next((each for each in _OF_LOSS if function is getattr(torch.nn.functional, each)), "")
        activation = _OF_LOSS.get(PLAIN_LOSSES.get(type(module.loss), name))
        return activation, 1 if activation else None
    model: Any = module.model  # One of transformers', which computes its own loss.
    if activation := _OF_PROBLEM_TYPE.get(getattr(getattr(model, "config", None), "problem_type", "")):
        return activation, -1
    if getattr(model, "loss_type", None) in _FOR_EACH_TOKEN or getattr(model, "can_generate", bool)():
        return "softmax", -1
    return None, None


def _tensors(scores: Any) -> list[torch.Tensor]:
    """Each with samples as its first dimension. Rows that differ in shape come as a list."""
    found = scores if isinstance(scores, list) else [scores]
    if not all(isinstance(each, torch.Tensor) and each.is_floating_point() and not each.is_sparse for each in found):
        raise ConfigError(
            "--probabilities: the model's output is no tensor of scores, and has none under the key 'logits'. Return "
            "one of those from predict_step, or compute the probabilities there and leave this out."
        )
    return [each[None] for each in found] if isinstance(scores, list) else found
