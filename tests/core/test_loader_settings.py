"""The `data` keys and `sampler`, on loaders that the user has made."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from playing import Net, crash, one_fit, play, trainer, weights
from support import train
from trainrig import ConfigError

ROWS = TensorDataset(torch.arange(20))
PICKED = [3, 17, 4, 9, 12, 0, 8, 15]
SEEN = []


class Records(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        SEEN.extend(batch[0].tolist())
        return self.layer(batch[0][:, None] / 100).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trained_on(data, **settings):
    SEEN.clear()
    train({"name": "t", "accelerator": "cpu", "max_epochs": 1, "loggers": [], "model": Records, "data": data}, settings)
    return SEEN


@pytest.mark.parametrize("sampler", [SubsetRandomSampler(PICKED), np.array(PICKED)], ids=["torch's", "an array"])
def test_another_order_keeps_to_the_samples_that_the_loaders_sampler_picks(sampler):
    loader = DataLoader(ROWS, 4, sampler=sampler)
    assert trained_on({"train": loader, "shuffle": False}) == PICKED
    assert sorted(trained_on({"train": loader, "shuffle": True})) == sorted(PICKED)
    assert sorted(trained_on({"train": loader}, sampler="random")) == sorted(PICKED)


class Own(Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(PICKED)

    def __iter__(self):
        return iter(self.draw())


class Draws(Sampler):
    """Anew in each pass, from what `pool` gives for this sampler."""

    def __init__(self, count, pool, **attributes):
        self.count, self.pool, self.labels = count, pool, [each % 2 for each in range(len(ROWS))]
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def __iter__(self):
        return (int(random.choice(self.pool(self))) for _ in range(self.count))


class OfItsClass(Draws):
    ids = tuple(PICKED)


class Batches(Draws):
    def __iter__(self):
        return (random.sample(self.pool(self), 2) for _ in range(self.count))


class Planned(Own):
    def __iter__(self):
        return iter(self.draw.pop())


def closure_over(ids):
    return lambda it: ids


@pytest.mark.parametrize(
    "batches", [Batches(2, lambda it: it.ids, ids=PICKED), [PICKED[:4], PICKED[4:]]], ids=["drawn anew", "lists"]
)
def test_a_configs_sampler_keeps_to_the_samples_of_a_batch_sampler(batches):
    assert sorted(trained_on({"train": DataLoader(ROWS, batch_sampler=batches)}, sampler="random")) == sorted(PICKED)


FEW, MANY = PICKED[:2], PICKED[2:]
OF_A_PART = {
    "the same part": Own(lambda: random.sample(PICKED, len(PICKED))),
    "weights of 0": WeightedRandomSampler([float(each in PICKED) for each in range(len(ROWS))], 9),
    "a list": Draws(3, lambda it: it.ids, ids=torch.tensor(PICKED), every=list(range(len(ROWS)))),
    "by class": Draws(50, lambda it: np.concatenate([*it.ids.values()]), ids={"a": np.array(FEW), "b": MANY}),
    "two lists": Draws(6, lambda it: it.few + it.many, few=FEW, many=MANY),
    "seldom": Draws(3, lambda it: it.few + it.many * 16, few=FEW, many=MANY, held_out=[5, 6]),
    "beside rows": Draws(3, lambda it: it.ids, ids=PICKED, rows=[(0, "a.jpg"), (1, "b.jpg")], gaps=[1, None]),
    "beside seeds": Draws(3, lambda it: it.ids, ids=PICKED, seeds=range(2**64)),
    "a global": Draws(3, lambda it: PICKED),
    "two globals": Draws(3, lambda it: FEW + MANY),
    "a closure": Draws(3, closure_over(np.array(PICKED))),
    "its class": OfItsClass(3, lambda it: it.ids),
    "a wrapped sampler": Draws(3, lambda it: list(it.inner), inner=SubsetRandomSampler(PICKED)),
    "a split": Draws(3, lambda it: it.of.a + it.of.b, of=SimpleNamespace(a=FEW, b=MANY, held_out=[5, 6])),
    "a plan that ends": Planned([FEW, MANY]),
    "folds": Draws(3, lambda it: it.folds["train"], folds={"train": PICKED, "val": [5, 6]}),
    "a mask": Draws(3, lambda it: np.flatnonzero(it.mask), mask=np.isin(range(len(ROWS)), PICKED)),
    "weights": Draws(3, lambda it: it.weights.multinomial(1), weights=torch.eye(len(ROWS))[PICKED].sum(0)),
    "a set": Draws(3, lambda it: list(it.ids), ids=set(PICKED)),
    "a Series": Draws(3, lambda it: list(it.ids), ids=pd.Series(PICKED)),
}


@pytest.mark.parametrize("sampler", OF_A_PART.values(), ids=OF_A_PART)
def test_another_order_keeps_to_the_part_that_any_sampler_draws_from(sampler):
    assert trained_on({"train": DataLoader(ROWS, 4, sampler=sampler), "shuffle": False}) == sorted(PICKED)


@pytest.mark.parametrize(
    ("sampler", "count"),
    [
        (Own(lambda: random.sample(range(len(ROWS)), len(PICKED))), len(ROWS)),
        (Draws(1, lambda it: range(len(ROWS)), most=list(range(len(ROWS) - 1))), len(ROWS)),
        (Draws(3, lambda it: it.ids, ids=range(12)), 12),
        (RandomSampler(range(12)), 12),
    ],
    ids=["another part", "beside a list of most", "a range", "the first"],
)
def test_another_order_takes_all_the_samples_that_a_sampler_can_give(sampler, count):
    assert trained_on({"train": DataLoader(ROWS, 4, sampler=sampler), "shuffle": False}) == list(range(count))


@pytest.mark.parametrize(
    "held", [np.arange(2000), np.arange(2000) / 2000, np.arange(2000) > 0], ids=["ids", "scores", "labels"]
)
def test_a_zero_in_an_array_of_the_samplers_does_not_make_it_a_mask(held):
    numbers = itertools.count(1)  # It comes to sample 0 only in its fourth pass.
    sampler = Draws(500, lambda it: [next(numbers) % 2000], held=held)
    loader = DataLoader(TensorDataset(torch.arange(2000)), 1000, sampler=sampler)
    assert trained_on({"train": loader, "shuffle": False}) == list(range(2000))


@pytest.mark.parametrize("held", [np.arange(5000) / 5000, np.arange(5000) > 0], ids=["scores", "labels"])
def test_zeros_too_few_to_show_in_the_samplers_draws_are_not_guessed_at(held):
    numbers = itertools.count(1)  # It comes to sample 0 only after the watch has ended.
    sampler = Draws(10, lambda it: [next(numbers) % 5000], held=held)
    loader = DataLoader(TensorDataset(torch.arange(5000)), 1000, sampler=sampler)
    with pytest.raises(ConfigError, match=r"Draws.*a 0 for 1 of the 5000 samples.*Subset"):
        trained_on({"train": loader, "shuffle": False})
    assert len(trained_on({"train": loader})) == 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [SubsetRandomSampler, list, np.array, "own", Subset])
def test_a_script_whose_sampler_picks_another_split_is_not_resumed_between_epochs(kind):
    class Listed(Sampler):
        def __init__(self, ids):
            self.ids = ids

        def __iter__(self):
            return iter(self.ids)

    def script(picked):
        class Split(Net):
            def train_dataloader(self):
                if kind is Subset:
                    return DataLoader(Subset(TensorDataset(self.rows), picked), 2)
                return DataLoader(TensorDataset(self.rows), 2, sampler=(Listed if kind == "own" else kind)(picked))

        return lambda: one_fit(Split())

    between_epochs = {"checkpoint": {"every_epochs": 1}}
    crash(script([0, 2, 5, 7]), "cut", 4, **between_epochs)
    with pytest.raises(ConfigError, match=r"picks other samples.*seed whatever"):
        play(script([1, 2, 8, 11]), "cut", resume=True, **between_epochs)
    assert play(script([0, 2, 5, 7]), "cut", resume=True, **between_epochs) == play(script([0, 2, 5, 7]), "stock")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_script_that_reloads_its_loaders_is_not_resumed_with_another_split(is_bare):
    def script(picked):
        class Data(LightningDataModule):
            def setup(self, stage):
                self.rows, self.shown = TensorDataset(Net().rows), random.Random().sample(range(12), 6)
                self.part = picked if is_bare else Subset(self.rows, picked)

            def train_dataloader(self):
                return DataLoader(Subset(self.rows, self.part) if is_bare else self.part, 2)

        def fit():
            trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model := Net(), Data())
            return weights(model)

        return fit

    between_epochs = {"checkpoint": {"every_epochs": 1}}
    for _ in range(2):
        crash(script([0, 2, 5, 7]), "cut", 3, **between_epochs)
        with pytest.raises(ConfigError, match=r"with: Data\.part picks other samples\. .*seed whatever"):
            play(script([1, 2, 8, 11]), "cut", resume=True, **between_epochs)
    assert play(script([0, 2, 5, 7]), "cut", resume=True, **between_epochs) == play(script([0, 2, 5, 7]), "stock")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize("step", [4, 6, 8])
def test_a_script_whose_hook_moves_a_samplers_indices_resumes(reloads, step):
    def script():
        sampler = SubsetRandomSampler([0, 1, 2, 3])

        class Growing(Net):
            def train_dataloader(self):
                return DataLoader(TensorDataset(self.rows), 2, sampler=sampler)

            def on_train_epoch_end(self):
                sampler.indices = [each + 2 for each in sampler.indices]

        return one_fit(Growing(), max_epochs=4, reload_dataloaders_every_n_epochs=reloads)

    crash(script, "cut", step)
    assert play(script, "cut", resume=True) == play(script, "stock")


@pytest.mark.filterwarnings("ignore")
def test_a_script_whose_reloaded_sampler_picks_by_the_epoch_resumes_with_its_loaders_generator():
    def script():
        generator = torch.Generator().manual_seed(0)

        class Curriculum(Net):
            def train_dataloader(self):
                picked = [self.current_epoch + each for each in range(4)]
                return DataLoader(TensorDataset(self.rows), 2, sampler=picked, generator=generator)

        return one_fit(Curriculum(), max_epochs=3, reload_dataloaders_every_n_epochs=1), generator.get_state().tolist()

    crash(script, "cut", 3)
    assert play(script, "cut", resume=True) == play(script, "stock")


@pytest.mark.filterwarnings("ignore")
def test_a_sampler_keeps_to_the_samples_that_a_scripts_sampler_picks():
    class Split(Records):
        def train_dataloader(self):
            return DataLoader(ROWS, 4, sampler=SubsetRandomSampler(PICKED))

    SEEN.clear()
    play(lambda: one_fit(Split(), max_epochs=1, limit_val_batches=0), "set", sampler="random")
    assert sorted(SEEN) == sorted(PICKED)


class WholeBatches(IterableDataset):
    def __iter__(self):
        return ([each] for each in torch.arange(6).split(4))


def test_a_setting_that_a_loader_with_its_own_batches_cannot_take_is_not_passed_over(caplog):
    stream = DataLoader(WholeBatches(), batch_size=None)
    with pytest.raises(ConfigError, match=r"data\.drop_last: WholeBatches makes the batches itself"):
        trained_on({"train": stream, "drop_last": True})

    val = DataLoader(ROWS, sampler=BatchSampler(range(20), 5, False), batch_size=None)
    assert trained_on({"train": stream, "val": val, "batch_size": 2, "eval_batch_size": 3}) == [*range(6)]
    assert "WholeBatches sets the size of the training batches" in caplog.text
    assert "BatchSampler sets the size of the val batches, so data.eval_batch_size" in caplog.text
