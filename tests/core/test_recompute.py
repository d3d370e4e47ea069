"""Activation checkpointing saves memory and changes no result."""

import copy
import dataclasses
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

from language import PLAIN_LM, named
from support import LIT, PLAIN, assert_identical, train, weights, zoo
from trainrig import ConfigError


class KeptForBackward(pl.Callback):
    elements = 0

    def on_train_batch_start(self, *_):
        def count(tensor):
            KeptForBackward.elements += tensor.numel()
            return tensor

        self._hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
        self._hooks.__enter__()

    def on_before_backward(self, *_):
        self._hooks.__exit__()


class Stateful(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        noise = torch.randn(x.shape, generator=self.generator) * random.random() * np.random.rand()
        return torch.tanh(super().forward(x) / self.calls + noise)


@dataclasses.dataclass(slots=True)
class Memory:
    features: list
    noise: random.Random
    visits: np.ndarray
    last: object = 0


class Remembering(torch.nn.Linear):
    """Reads and changes its argument, as an attention layer does its cache, and a list of its own."""

    def __init__(self):
        super().__init__(64, 64)
        self.sizes = []

    def forward(self, memory):
        self.sizes.append(len(memory.features))
        memory.visits += 1
        x = super().forward(sum(memory.features) + memory.last) * memory.noise.random() * float(memory.visits[0])
        for _ in range(8):
            x = torch.tanh(x * (1 + 1 / len(self.sizes)))
        memory.features.append(x)
        memory.last = x / 2
        return x


class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(6, 64), torch.nn.Linear(64, 3)
        self.layers = torch.nn.ModuleList([Remembering(), Remembering()])

    def forward(self, x):
        memory = Memory([self.first(x)], random.Random(0), np.zeros(1))
        for layer in self.layers:
            memory.features.append(layer(memory=memory) * 2)
        return self.last(memory.features[-1])


def stack(first=torch.nn.Tanh):
    block = torch.nn.Sequential(first(), Stateful(), Stateful(), Stateful())
    return torch.nn.Sequential(torch.nn.Linear(6, 64), block, torch.nn.Linear(64, 3))


@pytest.mark.parametrize(
    ("sources", "patterns"),
    [
        ([PLAIN_LM, {"model": named("LM", dropout=0.2)}], ["blocks.*"]),
        ([PLAIN_LM, {"freeze": ["embedding"]}], ["blocks"]),
        ([PLAIN, {"model": zoo("Net", hidden=64, noisy=True)}], ["backbone"]),
        ([LIT, {"model": zoo("Lit", noisy=True)}], ["net"]),
        ([PLAIN, {"model": stack}], ["1"]),
        ([PLAIN, {"model": Dense}], ["layers"]),
        ([PLAIN, {"model": stack, "compile": {"backend": "eager"}, "max_steps": 2}], ["1"]),
    ],
    ids=[
        "dropout",
        "a list, after a frozen layer",
        "batch norm",
        "a LightningModule",
        "counters and generators",
        "arguments that change",
        "compiled in pieces",
    ],
)
def test_far_less_is_kept_and_the_weights_are_the_same_bit_for_bit(sources, patterns):
    runs, kept = [], []
    for recompute in ([], patterns):
        KeptForBackward.elements = 0
        runs.append(train(*sources, {"recompute": recompute, "callbacks": [KeptForBackward]}))
        kept.append(KeptForBackward.elements)
    assert_identical(weights(runs[1]), weights(runs[0]))
    assert kept[1] < 0.6 * kept[0]


class Copies(pl.Callback):
    def on_train_start(self, trainer, module):
        twin = copy.deepcopy(module.model)
        twin(torch.ones(2, 6)).sum().backward()
        assert twin.backbone[0].weight.grad is not None and module.model.backbone[0].weight.grad is None


def test_a_copy_of_the_model_runs_its_own_layers():
    assert train(PLAIN, {"recompute": ["backbone"], "callbacks": [Copies]}).status == "finished"


def test_a_submodule_that_changes_its_input_is_named():
    with pytest.raises(ConfigError, match="recompute: 1 changes its input in place"):
        train(PLAIN, {"model": stack(lambda: torch.nn.ReLU(inplace=True)), "recompute": ["1"]})


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ConfigError, match=r"recompute\[0]: no submodule matches 'layers\.\*'.* backbone, head"):
        train(PLAIN, {"recompute": ["layers.*"]})
