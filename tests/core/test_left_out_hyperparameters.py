"""`load_from_checkpoint` builds the model that was trained, or fails."""

import enum

import pytest
from torch import nn

import zoo as models
from support import LIT, train

USUAL = {"noisy": False, "lr": 0.1, "schedule": "none"}


class Pooling(enum.Enum):
    MEAN, MAX = 1, 2


class Named(models.Lit):
    def __init__(self, choice=Pooling.MEAN):
        super().__init__()
        self.hparams.update(USUAL)
        self.choice = choice


class ThroughKeywords(models.Lit):
    def __init__(self, **more):
        super().__init__()
        self.hparams.update(USUAL)
        self.choice = more.get("choice")


@pytest.mark.parametrize(
    ("kind", "choice"),
    [
        (Named, Pooling.MAX),
        (Named, nn.GELU),
        (Named, "https://me:hunter2hunter2@models.example/large"),
        (ThroughKeywords, Pooling.MAX),
    ],
)
def test_one_that_is_left_out_must_be_passed(kind, choice):
    run = train(LIT, {"model": kind(choice=choice)})
    file = run.folder / "checkpoints" / "last.ckpt"
    with pytest.raises(TypeError):
        kind.load_from_checkpoint(file)
    assert kind.load_from_checkpoint(file, choice=choice).choice == choice
    assert run.test()


def test_one_that_is_at_its_default_need_not_be():
    file = train(LIT, {"model": Named()}).folder / "checkpoints" / "last.ckpt"
    assert Named.load_from_checkpoint(file).choice is Pooling.MEAN
