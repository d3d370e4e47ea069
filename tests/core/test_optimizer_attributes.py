"""An optimizer of the user's may keep state in attributes, which torch's `state_dict` leaves out."""

import pytest
import torch

from playing import Net, crash, one_fit, play
from ranks import on_ranks
from resuming import assert_resumes
from support import PLAIN, assert_identical, checkpoint, train, weights
from trainrig import ConfigError, Engine

pytestmark = pytest.mark.filterwarnings("ignore")


class WarmedUp(torch.optim.SGD):
    """With a count, and slow weights that it moves towards."""

    def __init__(self, params, lr=0.1, warm_up=6):
        super().__init__(params, lr=lr, momentum=0.5)
        self.steps, self.warm_up = 0, warm_up
        self.slow = [each.detach().clone() for each in self.param_groups[0]["params"]]

    def step(self, closure=None):
        loss = super().step(closure)
        self.steps += 1
        for weight, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            weight.data.copy_(slow.lerp_(weight.data, min(self.steps / self.warm_up, 0.9)))
        return loss


class Wrapper(torch.optim.Optimizer):
    """As sharpness-aware ones do, it leaves the moments to an inner optimizer."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


@pytest.mark.parametrize("kind", [WarmedUp, Wrapper])
def test_a_script_resumes_with_them_twice(kind):
    class Module(Net):
        def configure_optimizers(self):
            optimizer = kind(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def script():
        return one_fit(Module(), max_epochs=3)

    crash(script, "cut", 3)
    crash(script, "cut", 3)
    assert play(script, "cut", resume=True) == play(script, "stock")


@pytest.mark.parametrize("kind", [WarmedUp, Wrapper])
def test_a_config_resumes_with_them(kind, tmp_path):
    sources = [PLAIN, {"optimizer": {"name": kind}, "schedulers": ["cosine_annealing"]}]
    assert_resumes(tmp_path, sources, [3, 6])


def test_a_branch_keeps_what_training_has_changed_and_takes_its_own_arguments():
    seen = []

    class Told(WarmedUp):
        def step(self, closure=None):
            seen.append((self.steps, self.warm_up))
            return super().step(closure)

    parent = train(PLAIN, {"optimizer": {"name": Told}, "max_epochs": 1})
    seen.clear()
    changed = {"optimizer": {"name": Told, "args": {"warm_up": 9}}, "max_epochs": 2}
    Engine.from_config(PLAIN, changed).train(parent=parent)
    assert seen[0] == (5, 9)


@pytest.mark.parametrize("kind", [WarmedUp, Wrapper])
def test_keep_optimizer_carries_them_to_the_next_stage(kind):
    sources = [PLAIN, {"optimizer": {"name": kind}, "data": {"shuffle": False}}]
    stages = [{"max_epochs": 1}, {"max_epochs": 1, "keep_optimizer": True}]
    assert_identical(weights(train(*sources, {"stages": stages})), weights(train(*sources, "max_epochs=2")))


def thawing(kind, **second):
    stages = [{"max_epochs": 1, "freeze": ["head.bias"]}, {"max_epochs": 1, **second}]
    return PLAIN, {"optimizer": {"name": kind}, "stages": stages}


class Counts(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)


def test_keep_optimizer_carries_a_count_to_a_stage_with_other_parameters():
    last = checkpoint(train(*thawing(Counts, keep_optimizer=True)))
    assert last["optimizer_states"][0]["param_groups"][0]["lr"] == 0.1 / 10


def test_keep_optimizer_carries_it_after_a_resume_of_either_stage(tmp_path):
    assert_resumes(tmp_path, thawing(Counts, keep_optimizer=True), [3, 7])


@pytest.mark.parametrize(("kind", "attribute"), [(WarmedUp, "slow"), (Wrapper, "inner")])
def test_keep_optimizer_refuses_what_goes_by_the_places_of_other_parameters(kind, attribute):
    with pytest.raises(ConfigError, match=rf"other parameters, and {kind.__name__}\.{attribute}.*Remove keep_optim"):
        train(*thawing(kind, keep_optimizer=True), "version=cut")
    mended = weights(train(*thawing(kind), "version=cut", resume=True))
    assert_identical(mended, weights(train(*thawing(kind), "version=whole")))


def trained_in_two_parts():
    sources = [PLAIN, {"optimizer": {"name": WarmedUp}, "devices": 2}]
    whole = weights(train(*sources, "max_epochs=2"))
    train(*sources, "max_epochs=1", "version=parts")
    return weights(train(*sources, "max_epochs=2", "version=parts", resume=True)), whole


def test_each_rank_resumes_with_them():
    assert_identical(*on_ranks(2, trained_in_two_parts)[0])
