"""Our own components pass the contract checks, and each check fails on a plugin that breaks it."""

import numpy as np
import pytest
from lightning.pytorch import Callback

from support import ZOO
from trainrig import testing
from trainrig._registry.registry import Registry

ENTRIES = Registry().entries()
LABELS = {"n_labels": 2, "n_instances": 2}
NEEDED = {
    "balance": LABELS,
    "category_balance": {"n_categories": 2, **LABELS},
    "distinct_category_balance": {"n_categories": 2, "epoch_size": 4, **LABELS},
    "class_incremental": {"old_classes": [0, 1, 2, 3, 4, 5], "new_classes": [6, 7]},
    "mini_epoch": {"length": 40},
    "step": {"step_size": 1},
    "multi_step": {"milestones": [1, 2]},
    "exponential": {"gamma": 0.5},
    "cosine_warm_restarts": {"T_0": 2},
    "lambda": {"lr_lambda": {"ref": f"{ZOO}:halving"}},
    "multiplicative": {"lr_lambda": {"ref": f"{ZOO}:halving"}},
    "lbfgs": {"max_iter": 2},
}
# One needs a stand-in for its hardware, and is checked in its own file. The other needs sparse gradients.
ELSEWHERE = ("xpu_single", "sparse_adam")


@pytest.mark.parametrize("plugin", sorted({entry.plugin.name for entry in ENTRIES}))
def test_our_entry_modules_are_light(plugin):
    testing.check_light("trainrig._builtin" if plugin == "core" else f"trainrig_{plugin}")


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.component.name)
def test_our_components_keep_the_contract(entry):
    name = entry.component.name
    slot = {"name": name, "args": NEEDED.get(name, {})}
    testing.check_options(entry.kind, name)
    if name not in ELSEWHERE:
        testing.check_resume(entry.kind, slot, {"devices": 2} if name == "ddp" else None)
    if entry.kind == "sampler":
        testing.check_sampler(slot)


class WithoutScore(Callback):
    def state_dict(self):
        return {"best": float("nan"), "seen": np.arange(3)}


def test_a_state_with_nan_or_an_array_can_pass_the_check_of_a_resume():
    testing.check_resume("callback", {"name": WithoutScore}, {"checkpoint": {"unsafe": True}})


FAULTY = """
import random
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger
from trainrig import Component, Options, hookimpl

class Forgetful(Callback):
    def __init__(self):
        Forgetful.seen = 0
    def on_train_batch_end(self, trainer, module, *_):
        Forgetful.seen += 1
        module.log("seen", float(Forgetful.seen))

class Unseeded(torch.utils.data.Sampler):
    def __len__(self): return 64
    def __iter__(self): return iter(random.Random().sample(range(64), 64))

class TooShort(Unseeded):
    def __iter__(self): return iter(range(20))

class OneBatch(Unseeded):
    def __len__(self): return 1
    def __iter__(self): return iter([[0, 1]])

class Lines(DummyLogger):
    def __init__(self, run, mode):
        super().__init__()
        self.file = (run.folder / "steps").open(mode)
    def log_metrics(self, metrics, step=None): print(step, file=self.file, flush=True)
    def finalize(self, status): self.file.close()

class Colour(Options):
    colour: str = "red"

def needy(secret): ...

@hookimpl
def trainrig_callbacks():
    return [Component("deaf", "faulty:needy", Colour), Component("needy", "faulty:needy", Options)]
"""


def steps(folder):
    return [int(line) for line in (folder / "steps").read_text().split()]


@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        (lambda: testing.check_light("faulty.py"), "imports torch"),
        (lambda: testing.check_options("callback", "deaf", {"plugins": ["faulty.py"]}), "no argument for"),
        (
            lambda: testing.check_options("callback", "needy", {"plugins": ["faulty.py"]}),
            "neither options nor",
        ),
        (lambda: testing.check_resume("callback", "faulty.py:Forgetful"), "differ after a resume"),
        (lambda: testing.check_sampler("faulty.py:Unseeded"), "another order"),
        (lambda: testing.check_sampler("faulty.py:TooShort"), "__len__"),
        (lambda: testing.check_sampler("faulty.py:OneBatch"), "two ranks"),
        (
            lambda: testing.check_logger({"name": "faulty.py:Lines", "args": {"mode": "w"}}, steps),
            r"steps \[5, 6",
        ),
        (
            lambda: testing.check_logger({"name": "faulty.py:Lines", "args": {"mode": "a"}}, steps),
            "4, 5, 5, 6",
        ),
    ],
)
def test_each_check_fails_on_a_plugin_that_breaks_it(tmp_path, check, complaint):
    (tmp_path / "faulty.py").write_text(FAULTY)
    with pytest.raises(AssertionError, match=complaint):
        check()
