"""The `data` keys and `sampler`, on loaders that the user has made."""

import random

import numpy as np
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
    """From all its lists, anew in each pass."""

    def __init__(self, count, **lists):
        self.count, self.labels = count, [each % 2 for each in range(len(ROWS))]
        vars(self).update(lists)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(random.choices(PICKED, k=self.count))


class Seldom(Draws):
    def __iter__(self):
        return (random.choice(self.rare if random.random() < 0.02 else self.common) for _ in range(self.count))


class Batches(Draws):
    def __iter__(self):
        return (random.sample(PICKED, 2) for _ in range(self.count))


@pytest.mark.parametrize(
    "batches", [Batches(2, ids=PICKED), [PICKED[:4], PICKED[4:]]], ids=["drawn anew", "a list of lists"]
)
def test_a_configs_sampler_keeps_to_the_samples_of_a_batch_sampler(batches):
    assert sorted(trained_on({"train": DataLoader(ROWS, batch_sampler=batches)}, sampler="random")) == sorted(PICKED)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Own(lambda: random.sample(PICKED, len(PICKED))), sorted(PICKED)),
        (WeightedRandomSampler([float(each in PICKED) for each in range(len(ROWS))], 9), sorted(PICKED)),
        (Own(lambda: random.sample(range(len(ROWS)), len(PICKED))), list(range(len(ROWS)))),
        (Draws(3, ids=torch.tensor(PICKED), every=list(range(len(ROWS)))), sorted(PICKED)),
        (Draws(50, by_class={"a": np.array(PICKED[:5]), "b": PICKED[5:]}), sorted(PICKED)),
        (Draws(6, few=PICKED[:2], many=PICKED[2:]), sorted(PICKED)),
        (Seldom(3, common=PICKED[2:], rare=PICKED[:2], held_out=[5, 6]), sorted(PICKED)),
        (RandomSampler(range(12)), list(range(12))),
    ],
    ids=["the same part", "weights of 0", "another part", "a list", "by class", "two lists", "seldom", "the first"],
)
def test_another_order_takes_the_samples_that_any_sampler_can_give(sampler, expected):
    assert trained_on({"train": DataLoader(ROWS, 4, sampler=sampler), "shuffle": False}) == expected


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
