from typing import NamedTuple

import pytest
import torch
from torch.utils.data import TensorDataset

import zoo as models
from support import LIT, PLAIN, assert_identical, train, weights
from trainrig import ConfigError

X, Y = models.points().tensors


class Sample(NamedTuple):
    answer: torch.Tensor
    x: torch.Tensor


def data(samples, **keys):
    return {"data": {"train": lambda: samples, "val": lambda: samples, "test": lambda: samples, **keys}}


@pytest.mark.parametrize(
    ("samples", "keys"),
    [
        (TensorDataset(Y, X), {"target_key": 0}),
        (TensorDataset(X, Y, Y * 0), {"target_key": -2, "input_keys": [0]}),
        (list(map(Sample, Y, X)), {"target_key": "answer"}),
        ([{0: y, "x": x} for x, y in zip(X, Y, strict=True)], {"target_key": 0}),
    ],
)
def test_the_target_may_be_anywhere_in_a_batch(samples, keys):
    usual, run = train(PLAIN, data(TensorDataset(X, Y))), train(PLAIN, data(samples, **keys))
    assert_identical(weights(run), weights(usual))
    assert run.test() == usual.test()
    for unlabelled in ({}, {"data": {"predict": TensorDataset(X)}}):
        torch.testing.assert_close(run.predict(unlabelled), usual.predict())


class OwnLoss(models.Net):
    def forward(self, target, x):
        logits = super().forward(x)
        return {"logits": logits, "loss": None if target is None else torch.nn.functional.cross_entropy(logits, target)}


def test_a_model_that_computes_its_loss_predicts_with_none_in_the_targets_place():
    usual = train(PLAIN, data(TensorDataset(X, Y)))
    run = train(PLAIN | {"model": OwnLoss, "loss": None}, data(TensorDataset(Y, X), target_key=0))
    assert run.test() == usual.test()
    for unlabelled in ({}, {"data": {"predict": TensorDataset(X)}}):
        torch.testing.assert_close(run.predict(unlabelled), usual.predict())


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([PLAIN, "data.target_key=label"], r"has no 'label'.*2 items.*target_key: 0"),
        ([PLAIN, "data.target_key=2"], r"has no 2.*2 items"),
        ([PLAIN | {"loss": None}, data(list(X), target_key=0)], "one Tensor"),
        ([LIT, "data.target_key=0"], "reads its own batches"),
    ],
)
def test_one_that_a_batch_lacks_is_an_error(sources, cause):
    with pytest.raises(ConfigError, match=f"target_key: .*{cause}"):
        train(*sources)
