"""A run that is started from Python: its seed, and the objects that the caller keeps."""

import os
import random
import time
from argparse import Namespace
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import zoo as models
from ranks import on_ranks
from support import LIT, PLAIN, assert_identical, train, weights
from trainrig import ConfigError, Engine
from trainrig._config.record import as_yaml
from trainrig._state.randomness import seeded

VARIABLE = "PL_GLOBAL_SEED"


@pytest.fixture(autouse=True)
def _unseeded(monkeypatch):
    for name in (VARIABLE, "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that it is put back, whoever sets it.
        monkeypatch.delenv(name)


def test_a_config_without_a_seed_takes_that_of_seed_everything():
    pl.seed_everything(7)
    assert train(PLAIN).config["seed"] == 3
    assert_identical(weights(train(PLAIN, "seed=-1")), weights(train(PLAIN, "seed=7")))
    assert Engine.from_config(PLAIN, "seed=-1").validate() == Engine.from_config(PLAIN, "seed=7").validate()


class TellsSeed(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((6,), float(os.environ[VARIABLE]), dtype=torch.float64), 0


class Reads(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.seen = {int(os.environ[VARIABLE])}

    def forward(self, x):
        SEEN.update(self.seen, map(int, x[:, 0]))
        return super().forward(x.float() * 0)


SEEN = set()
READING = {"model": Reads, "data": dict.fromkeys(("train", "val", "test"), TellsSeed), "seed": -1, "max_epochs": 1}


def test_the_runs_seed_is_in_lightnings_variable_for_as_long_as_it_works():
    seeds = []
    for workers in (0, 1):
        SEEN.clear()
        run = train(PLAIN, READING, f"data.num_workers={workers}")
        run.test()
        run.predict()
        seeds.append(run.config["seed"])
        assert (SEEN, os.environ.get(VARIABLE)) == ({seeds[-1]}, None)
    assert seeds[0] != seeds[1]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()) + 1)

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)


class Late(models.Lit):
    def setup(self, stage):
        self.net.head = nn.Sequential(nn.Linear(8, 3))


def train_live(resume=False):
    """Trains a plain model with its loss, and a LightningModule, and holds each against the run's last checkpoint."""
    torch.manual_seed(resume)
    plain, lit = nn.ModuleDict({"model": models.Net(noisy=True), "loss": Tempered()}), Late()
    for base, live, owner in ((PLAIN, dict(plain), plain), (LIT, {"model": lit}, lit)):
        run = train(base, live, f"name={type(owner).__name__}", resume=resume)
        assert_identical(owner.state_dict(), weights(run))


def test_the_callers_model_and_loss_get_the_weights_of_a_run_that_has_finished_before():
    train_live()
    train_live(resume=True)


def _sharded():
    model = models.Net()
    run = train(PLAIN, {"model": model}, "strategy=fsdp", "devices=2")
    assert_identical(model.state_dict(), run.load_model(checkpoint="last").state_dict())
    SEEN.clear()
    run = train(PLAIN, READING, "devices=2")
    assert {run.config["seed"]} == SEEN


def test_the_callers_model_gets_the_weights_of_its_sharded_copy_and_all_ranks_have_the_seed():
    on_ranks(2, _sharded)


def test_a_model_that_other_processes_have_trained_comes_back_with_its_weights():
    model = nn.Linear(6, 3)
    run = train(PLAIN, {"model": lambda: model}, "devices=2")
    assert_identical(nn.ModuleDict({"model": model}).state_dict(), weights(run))


class Annealed(models.Lit):
    def __init__(self, lr=0.05, heat=1.0, weight=1.0, options=None, api_key="", note=""):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        self.heat, self.loss_weight = heat, weight
        self.began = time.time()

    def on_train_epoch_end(self):
        self.heat /= 2
        self.hparams.heat = self.heat


def live(model=None, n=40, batch_size=8, shuffle=True, workers=0, **arguments):
    loader = DataLoader(models.points(n), batch_size, shuffle, num_workers=workers)
    return {"model": model or Annealed(**arguments), "data": {"module": None, "train": loader}}


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ({}, {"lr": 0.01}, "lr: 0.05 -> 0.01"),
        ({}, {"heat": 2.0}, "heat: 1.0 -> 2.0"),
        ({}, {"weight": 3.0}, "loss_weight: 1.0 -> 3.0"),
        ({"options": Namespace(beta=1)}, {"options": Namespace(beta=2)}, "options.beta: 1 -> 2"),
        ({}, {"batch_size": 4}, "batch_size: 8 -> 4"),
        ({}, {"shuffle": False}, "'RandomSampler' -> 'SequentialSampler'"),
        ({}, {"n": 48}, r"\[40, 6\].* -> .*\[48, 6\]"),
        ({"model": partial(Annealed, lr=0.1)}, {"model": partial(Annealed, lr=0.2)}, "lr: 0.1 -> 0.2"),
    ],
)
def test_a_resume_with_a_live_object_that_was_built_otherwise_is_refused(before, after, shown):
    earlier = Engine.from_config(LIT, live(**before))
    earlier.train()
    with pytest.raises(ConfigError, match=f"(?s)cannot be resumed.*{shown}"):
        train(LIT, live(**after), "max_epochs=3", resume=True)
    assert Engine.from_config(LIT, live(**after)).differences(earlier.config)  # A sweep's resume asks this.


def test_a_resume_takes_the_trained_objects_new_ones_like_them_and_a_run_that_recorded_only_classes():
    same = live()
    run = train(LIT, same)
    train(LIT, same, "max_epochs=3", resume=True)
    train(LIT, live(workers=1), "max_epochs=4", resume=True)
    config = run.config
    for slot in (config["model"], config["data"]["train"]):
        del slot["name"]["settings"]
    (run.folder / "config.yaml").write_text(as_yaml(config))
    assert train(LIT, live(), "max_epochs=5", resume=True).record["step"] == 25


def test_no_secret_of_a_live_object_is_recorded_and_none_of_its_code_is_called():
    class Untouchable(Dataset):
        def __init__(self, login, size):
            self.login, self.size = login, size

        def __len__(self):
            raise AssertionError

        def __getattribute__(self, name):
            assert name.startswith("__"), name
            return super().__getattribute__(name)

    secrets = {"api_key": "hunter2", "note": "a1b2c3d4e5f6a7b8c9d0", "options": {"credentials": {"user": "bobby"}}}
    data = {"data": {"train": Untouchable("postgres://me:swordfish@db/rows", 5)}}
    config = Engine.from_config(LIT, live(**secrets), data).config
    assert config["data"]["train"]["name"]["settings"] == {"Untouchable.size": 5}
    assert not [word for word in ("hunter2", "a1b2c3", "bobby", "swordfish") if word in as_yaml(config)]


@pytest.mark.parametrize("drawn", [0, 1, 2, 313], ids=lambda count: f"{count} Gaussians before")
def test_a_seeded_batch_leaves_pythons_generator_as_it_was_even_with_a_gaussian_left_over(drawn):
    random.seed(5)
    for _ in range(drawn):
        random.gauss(0, 1)
    before, reference = random.getstate(), random.Random(7)
    with seeded(7):
        assert [random.gauss(0, 1) for _ in range(701)] == [reference.gauss(0, 1) for _ in range(701)]
    assert random.getstate() == before


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("drawn", [0, 1, 2, 313], ids=lambda count: f"{count} Gaussians before")
def test_a_seeded_batch_leaves_numpy_as_it_was_even_with_a_gaussian_left_over(kind, seed, drawn):
    def start():
        np.random.set_bit_generator(kind(5))
        np.random.standard_normal(drawn)

    def draw():
        return np.random.standard_normal(3).tolist(), np.random.rand(700).tolist()

    original = np.random.get_bit_generator()
    try:
        start()
        outside = inside = draw()
        if seed is not None:
            start()
            np.random.seed(seed)
            inside = draw()
        start()
        with seeded(seed):
            assert draw() == inside
        assert draw() == outside
    finally:
        np.random.set_bit_generator(original)
