"""Generators in globals, classes and closures. Each run imports the project anew, as another process would."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

import support
from playing import crash, play, trainer
from resuming import assert_resumes, interrupted
from support import PLAIN, assert_identical, checkpoint, weights
from trainrig import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore")

NOISES = """
import random
import numpy as np

rng, other = np.random.RandomState(1), random.Random(2)

def noise():
    return other.random()
"""
DRAWING = """
import random
import numpy as np
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler

import noises
import playing

RNG, OF_ORDER = np.random.default_rng(0), torch.Generator().manual_seed(7)
IMAGES, MASKS = np.random.default_rng(8), np.random.default_rng(8)

class CFG:
    rng, size = torch.Generator().manual_seed(3), 12

def closed(rng):
    return lambda: rng.random()

def by_default(rng=np.random.default_rng(4)):
    return rng.random()

enclosed, bound = closed(np.random.default_rng(5)), random.Random(10).random

def draw():
    of_class, of_modules = float(torch.rand(1, generator=CFG.rng)), noises.rng.rand() + noises.noise()
    return (RNG.random() + of_class + of_modules + enclosed() + by_default() + bound() + draw.rng.random()) / 8

draw.rng = np.random.default_rng(11)

class Rows(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        assert IMAGES.random() == MASKS.random()
        return [torch.tensor([index / 12, draw(), 1.0])]

class Net(playing.Net):
    def __init__(self):
        super().__init__()
        self.scales = []

    def on_train_epoch_start(self):
        self.scales.append(draw())
        assert len(set(self.scales)) == len(self.scales)

    def loss(self, batch):
        return super().loss(batch) * draw() * self.scales[-1] if self.scales else torch.ones(())

class Augmenting(Net):
    def __init__(self, workers=0, start=None):
        super().__init__()
        self.settings = {"num_workers": workers, "multiprocessing_context": start}

    def train_dataloader(self):
        return DataLoader(Rows(), 4, sampler=RandomSampler(range(12), generator=OF_ORDER), **self.settings)

    def val_dataloader(self):
        return DataLoader(Rows(), 6)

class Given(Dataset):
    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return [torch.tensor([index / 12, self.rng.random(), 1.0])]

class Giving(Augmenting):
    def train_dataloader(self):
        return DataLoader(Given(RNG), 4, shuffle=True, **self.settings)

    def val_dataloader(self):
        return DataLoader(Given(RNG), 6)

class Resampled(Given):
    def __getitem__(self, index):
        return [super().__getitem__(index)[0] + self.shift]

class Resampling(playing.Net):
    def __init__(self, workers):
        super().__init__()
        self.loader = DataLoader(Resampled(np.random.default_rng(14)), 4, num_workers=workers)
        self.loader.dataset.shift = 0.0

    def train_dataloader(self):
        return self.loader

    def on_train_epoch_end(self):
        self.loader.dataset.shift = self.loader.dataset.rng.random()

class Noise(torch.nn.Module):
    def forward(self, x):
        return (x * draw()).tanh()

class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.net.append(Noise())

POOL, OF_COLLATE, OF_STEPS = list(range(12)), np.random.default_rng(12), np.random.default_rng(13)

class Unsized(Sampler):
    def __init__(self, draws):
        self.draws = draws

    def __iter__(self):
        RNG.shuffle(POOL) if self.draws else None
        return iter(POOL[: CFG.size])

class Tangled(Unsized):
    def __iter__(self):
        return (int(RNG.integers(12)) for _ in range(24))

class Sized(Unsized):
    def __len__(self):
        return 12

class Stream(IterableDataset):
    def __init__(self, draws):
        self.draws = draws

    def __len__(self):
        return 12

    def __iter__(self):
        for index in RNG.permutation(12) if self.draws else range(CFG.size):
            yield torch.tensor([index / 12, 0.5, 1.0], dtype=torch.float32)

class Stateful(Stream):
    taken = 0

    def __iter__(self):
        for index in range(self.taken, CFG.size):
            self.taken = (index + 1) % 12
            yield torch.tensor([index / 12, 0.5, 1.0])

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]

def jittered(rows):
    return [torch.stack(rows) + OF_COLLATE.random()]

class Sharing(Net):
    def __init__(self, kind, draws, workers=0):
        super().__init__()
        self.kind, self.draws, self.workers = kind, draws, workers

    def train_dataloader(self):
        if issubclass(kind := globals()[self.kind], Sampler):
            return DataLoader(Rows(), 4, sampler=kind(self.draws))
        return DataLoader(kind(self.draws), 4, collate_fn=jittered, num_workers=self.workers)

class Lent(Sampler):
    def __init__(self, rng, pool):
        self.rng, self.pool = rng, pool

    def __iter__(self):
        return iter(torch.randperm(12, generator=self.rng).tolist())

class Turning(Lent):
    def __len__(self):
        return 12

    def __iter__(self):
        self.pool[:] = self.pool[5:] + self.pool[:5]
        return iter(self.pool)

class Flowing(IterableDataset):
    def __init__(self, rows, rng):
        self.rows, self.rng = rows, rng

    def __iter__(self):
        return (self.rows[index] for index in Lent(self.rng, None))

class Lending(playing.Net):
    def __init__(self, kind, draws):
        super().__init__()
        self.kind, self.draws, self.rng, self.pool = kind, draws, torch.Generator().manual_seed(15), list(range(12))

    def train_dataloader(self):
        rows = [[torch.tensor([index / 12, 0.5, 1.0])] for index in range(12)]
        if self.kind == "shuffle":
            return DataLoader(rows, 4, shuffle=True, generator=self.rng)
        if self.kind == "stream":
            return DataLoader(Flowing(rows, self.rng), 4)
        if self.kind == "read ahead":
            return [DataLoader(rows, 4, shuffle=True, generator=self.rng), DataLoader(Flowing(rows, OF_ORDER), 4)]
        return DataLoader(rows, 4, sampler=globals()[self.kind](self.rng, self.pool))

    def loss(self, batch):
        batch = batch[0] if self.kind == "read ahead" and self.training else batch
        return super().loss(batch) * (torch.rand((), generator=self.rng) if self.draws and self.training else 1)

class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        self.param_groups[0]["params"][0].data += OF_STEPS.normal() / 10
        return loss

class Shakes(Callback):
    shaking = np.random.default_rng(6)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net[0].bias.grad += self.shaking.normal()
"""
BASE = {key: PLAIN[key] for key in ("name", "seed", "accelerator", "max_epochs", "loggers", "trainer")}
SHAKES = "drawing.py:Shakes"


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    Path("noises.py").write_text(NOISES)
    Path("drawing.py").write_text(DRAWING)
    monkeypatch.setattr("resuming.train", train)
    yield
    forget_project()


def forget_project():
    for name in ("noises", "drawing"):
        sys.modules.pop(name, None)


def train(*sources, resume=False):
    forget_project()
    return support.train(*sources, resume=resume)


def model(name, **args):
    return BASE | {"model": {"name": f"drawing.py:{name}", "args": args}}


@pytest.mark.parametrize(
    "source",
    [model("Net"), model("Augmenting"), model("Giving"), model("Giving", workers=1)],
    ids=["the model", "and the data", "and a data set's attribute", "and a worker's copy"],
)
def test_a_configs_run_resumes_exactly(tmp_path, source):
    assert_resumes(tmp_path, [source], [2, 3, 4, 5], callbacks=[SHAKES])


@pytest.mark.parametrize(
    ("kind", "draws", "workers"),
    [
        *((kind, draws, 0) for kind in ("Sized", "Unsized", "Stream") for draws in (False, True)),
        ("Stream", True, 1),
        ("Stateful", False, 0),
    ],
)
def test_the_model_may_share_them_with_a_sampler_or_a_stream(tmp_path, kind, draws, workers):
    assert_resumes(tmp_path, [model("Sharing", kind=kind, draws=draws, workers=workers), "max_epochs=3"], [3, 4, 5, 8])


@pytest.mark.parametrize(
    ("kind", "draws"),
    [("shuffle", False), ("Turning", False), *((x, True) for x in ("shuffle", "Lent", "stream", "read ahead"))],
)
def test_the_model_may_share_its_attributes_with_its_data(tmp_path, kind, draws):
    assert_resumes(tmp_path, [model("Lending", kind=kind, draws=draws), "max_epochs=3"], [2, 3, 4, 5, 8])


def test_a_lazy_sampler_that_takes_turns_with_the_model_is_not_resumed_within_an_epoch(tmp_path):
    sources = interrupted(tmp_path, model("Sharing", kind="Tangled", draws=True), batch=3)
    with pytest.raises(ConfigError, match=r"Tangled and other code have taken turns.*generator of its own"):
        train(*sources, resume=True)
    assert train(*sources, "data.resume=inexact", resume=True).status == "finished"


def test_a_sampler_of_reloaded_loaders_goes_on_with_its_draws(tmp_path):
    source = model("Sharing", kind="Sized", draws=True)
    Path("drawing.py").write_text(DRAWING.replace("RNG.shuffle(POOL)", "POOL.sort(), RNG.shuffle(POOL)"))
    assert_resumes(tmp_path, [source, "max_epochs=3", "trainer.reload_dataloaders_every_n_epochs=1"], [3, 4, 5, 8])


@pytest.mark.parametrize("first", [{"max_epochs": 1}, {"max_steps": 2}])
def test_a_later_stage_goes_on_from_the_draws_of_the_one_before(tmp_path, first):
    source = model("Net") | {"optimizer": {"name": "drawing.py:Langevin", "args": {"lr": 0.1}}}
    stages = {"stages": [first, {"max_epochs": 1}]}
    whole = assert_resumes(tmp_path, [source, stages], [4])
    train(source, {"stages": [first]}, "name=added")
    assert_identical(weights(train(source, stages, "name=added", resume=True)), weights(whole))


@pytest.mark.parametrize(("name", "start"), [("Augmenting", "fork"), ("Augmenting", "spawn"), ("Giving", "fork")])
def test_a_configs_batches_do_not_depend_on_the_workers(name, start):
    assert_identical(weights(train(model(name, workers=2, start=start))), weights(train(model(name))))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hook_may_draw_from_the_generator_that_each_batch_reseeds(tmp_path, workers):
    whole = assert_resumes(tmp_path, [model("Resampling", workers=workers), "max_epochs=4"], [3, 4, 5, 8])
    assert_identical(weights(whole), weights(train(model("Resampling", workers=1 - workers), "max_epochs=4")))


def test_a_recomputed_layer_draws_the_same_numbers_again():
    assert_identical(weights(train(model("Noisy"), {"recompute": ["net"]})), weights(train(model("Noisy"))))


def test_one_is_found_again_after_an_edit_that_adds_another():
    whole = train(model("Net"), "name=whole")
    train(model("Net"), "max_epochs=1")
    edited = DRAWING.replace("def draw():", "NEW = np.random.default_rng(9)\ndef draw():\n    NEW.random()")
    Path("drawing.py").write_text(edited)
    resumed = train(model("Net"), resume=True)
    assert_identical(weights(resumed), weights(whole))
    assert "drawing.NEW 0 numpy PCG64" in checkpoint(resumed)["trainrig"]["ranks"][0]["module"]["hidden_generators"]


def two_fits(name, *args):
    forget_project()
    names = vars(import_module("drawing"))
    trainer(max_steps=4, callbacks=[names["Shakes"]()]).fit(net := names[name](*args))
    trainer(max_epochs=1).fit(net)
    return net.net[0].bias.tolist(), names["draw"](), torch.rand(1, generator=names["OF_ORDER"]).item()


@pytest.mark.parametrize(
    "net", [["Net"], ["Augmenting"], ["Lending", "shuffle", True], ["Lending", "Turning", False]], ids=str
)
def test_a_script_resumes_to_the_stock_trainers_result(tmp_path, monkeypatch, net):
    monkeypatch.syspath_prepend(tmp_path)
    script = partial(two_fits, *net)
    stock = play(script, "stock")
    for count in (3, 4, 5, 7):
        crash(script, f"at{count}", count)
        assert play(script, f"at{count}", resume=True) == stock, count
