"""An attached Trainer reads any loader in the stock order, and resumes it exactly. Expected values are stock's."""

import itertools
import os
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, TensorDataset, get_worker_info

from trainrig import ConfigError, Interrupted, attach
from trainrig._data.recorded import draws

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"logger": False, "enable_checkpointing": False}
SCRIPTS_RNG = np.random.default_rng(0)


def noise():
    return random.gauss(0, 1) + np.random.randn() + float(torch.rand(1))


class Noisy(Dataset):
    def __init__(self, size=6):
        self.size, self.strength = size, 0.1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + self.strength * noise()


class Counting(Noisy):
    """Each copy counts its own samples, and draws from the script's generator."""

    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return index + self.loaded / 100 + SCRIPTS_RNG.random()


class Sharded(Noisy):
    """Its number says which shard it has in memory."""

    shard = rows = None

    def __getitem__(self, index):
        if self.shard != index // 2:
            self.shard, self.rows = index // 2, [float(index // 2 * 2 + each) for each in range(2)]
        return self.rows[index % 2]


class Shuffled(IterableDataset):
    """A shuffle buffer that draws from every global generator, and from its own, which goes on from pass to pass."""

    def __init__(self, size=7):
        self.size, self.strength, self.own, self.passes = size, 0.1, random.Random(3), 0

    def source(self):
        info = get_worker_info()
        return range(self.size)[info.id :: info.num_workers] if info else range(self.size)

    def __iter__(self):
        self.buffer = buffer = []
        for item in self.source():
            buffer.append(item + self.passes / 10 + self.strength * noise())
            if len(self.buffer) > 2:
                yield buffer.pop(int(1000 * (noise() + self.own.random() + SCRIPTS_RNG.random())) % len(buffer))
        yield from buffer
        self.passes += 1


class Sized(Shuffled):
    def __len__(self):
        return self.size


class Endless(Shuffled):
    def source(self):
        return itertools.count()


class Augmented(IterableDataset):
    def __iter__(self):
        return (each + noise() for each in range(40))


class Slices:
    """Each pass takes the next few batches from one iterator, which it starts when it is first asked, if need be."""

    def __init__(self, dataset, batches=None):
        self.dataset, self.batches = dataset, batches

    def __iter__(self):
        if self.batches is None:
            self.batches = iter(DataLoader(self.dataset, 2))
        return itertools.islice(self.batches, 3)


class Permuting:
    def __init__(self, dataset):
        self.dataset, self.order = dataset, list(range(len(dataset)))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        np.random.shuffle(self.order)
        return (torch.tensor([self.dataset[each]]) for each in self.order)


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield 2 * batch + torch.rand(1)


class Paired(DataLoader):
    """Zips two loaders, of which a hook replaces one. It has as many attributes as a library's class may."""

    def __init__(self, data):
        super().__init__(data, 2)
        vars(self).update({f"option_{number}": number for number in range(20)})
        self.loaders, self.passes = [DataLoader(data, 2, shuffle=True), None], []
        self.resample()

    def resample(self):
        self.loaders[1] = DataLoader(np.random.rand(4), 2, shuffle=True)

    def __iter__(self):
        self.passes.append(None)
        return zip(self.loaders[0], itertools.cycle(self.loaders[1]), itertools.repeat(torch.tensor(len(self.passes))))


class PairedLazily(Paired):
    def __iter__(self):
        yield from super().__iter__()


class Unsized(Sampler):
    def __init__(self, size):
        self.size, self.passes = size, 0

    def __iter__(self):
        yield from (random.randrange(6) for _ in range(self.size))
        self.passes += 1
        self.size += self.passes


class Model(LightningModule):
    """It draws from every global generator between the loaders' draws, and changes their data sets."""

    def __init__(self, case):
        super().__init__()
        self.case, self.weight, self.at_batch = case, torch.nn.Parameter(torch.ones(1)), None
        self.data = {"train": case.data(), "val": case.data()}
        self.seen = []

    def train_dataloader(self):
        return self.case.loader(self.data["train"])

    def val_dataloader(self):
        return (self.case.val_loader or self.case.loader)(self.data["val"])

    def take(self, batch):
        self.seen.append([each if each is None else each.tolist() for each in tree_leaves(batch)])
        return (self.weight * noise()).square().sum()

    def training_step(self, batch, index):
        self.seen.append((index, self.trainer.is_last_batch))
        return self.take(batch)

    def validation_step(self, batch, index, dataloader_idx=0):
        self.take(batch)

    def on_train_epoch_start(self):
        self.strengthen()

    def on_train_batch_end(self, outputs, batch, index):
        if self.case.changes_each_step:
            self.strengthen()
        TRAINED.append(self.trainer.fit_loop.epoch_loop.total_batch_idx + 1)
        TROUBLE.get(TRAINED[-1], lambda: None)()

    def strengthen(self):
        if hasattr(self.data["train"], "strength"):
            self.data["train"].strength += 0.1
        if hasattr(self.data["train"], "set_epoch"):
            self.data["train"].set_epoch(self.current_epoch + 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Resampling(Model):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.resample()


class TakingTwo(Model):
    def on_train_batch_start(self, batch, index):
        self.seen.append((index, batch is None or batch.tolist()))

    def training_step(self, dataloader_iter):
        self.seen.append(self.trainer.fit_loop.epoch_loop.batch_idx)
        return sum(self.take(batch) for batch, _, _ in itertools.islice(dataloader_iter, 2))


class Crash(Exception):
    pass


def crash():
    raise Crash


TRAINED, TROUBLE = [], {}


def batches(**settings):
    return lambda data: DataLoader(data, batch_size=2, **settings)


@dataclass
class Case:
    data: object = Noisy
    loader: object = field(default_factory=batches)
    arguments: dict = field(default_factory=dict)
    val_loader: object = None
    model: type = Model
    changes_each_step: bool = False
    data_module: object = None

    def run(self, folder=None, trouble=None, **checkpoint):
        """With no folder, under the stock Trainer. `trouble` has what to call after a batch, by the count of those."""
        seed_everything(1, verbose=False)
        SCRIPTS_RNG.bit_generator.state = np.random.PCG64(0).state
        TRAINED.clear(), TROUBLE.clear(), TROUBLE.update(trouble or {})
        model = self.model(self)
        trainer = Trainer(**{"max_epochs": 2, "limit_val_batches": 2, **QUIET, **self.arguments})
        if folder:
            attach(trainer, resume=True, name="a", work_dir=folder, checkpoint={"every_steps": 1} | checkpoint)
        trainer.fit(model, datamodule=self.data_module and self.data_module())
        return model.seen, model.weight.item(), noise(), SCRIPTS_RNG.random()

    def crash(self, folder, count, **checkpoint):
        with pytest.raises(Crash):
            self.run(folder, {count: crash}, **checkpoint)


def with_noise(row):
    return {"x": row["x"] + noise()}


def of_datasets():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": list(range(7))}).to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=0, buffer_size=3).map(with_noise)


def stateful(**settings):
    def loader(data):
        return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(data, 2, **settings)

    return loader


class SavingItsLoader(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.loader = stateful(shuffle=True)(Noisy())

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return DataLoader(Noisy())

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def combined(mode, short=None, **settings):
    def loader(data):
        second = short() if short else DataLoader(Noisy(4), 2, shuffle=True, **settings)
        return CombinedLoader(
            {"long": DataLoader(data, 1, shuffle=True), "others": [second, [torch.ones(1)] * 3]}, mode
        )

    return loader


def generator_of(data):
    return (batch for _ in range(9) for batch in DataLoader(data, 2, shuffle=True))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
NO_VALIDATION = {"limit_val_batches": 0}
CASES = {
    "a stream": Case(Shuffled),
    "a stream with a length": Case(Sized, arguments={"val_check_interval": 2}),
    "a stream that a hook changes at each step": Case(Shuffled, changes_each_step=True),
    "an endless stream": Case(Endless, arguments={"max_steps": 6, "val_check_interval": 2}),
    "an endless stream, cut into epochs": Case(Endless, arguments={"limit_train_batches": 3}),
    "a stream in new loaders": Case(Shuffled, arguments={"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3}),
    "a stream and workers": Case(Shuffled, batches(num_workers=2), NO_VALIDATION),
    "a stream and persistent workers": Case(Shuffled, batches(**PERSISTENT), {"max_epochs": 3}),
    "an endless stream and persistent workers": Case(
        Endless, batches(**PERSISTENT), {"limit_train_batches": 2, "max_epochs": 3, **NO_VALIDATION}
    ),
    "a stream of datasets": Case(of_datasets),
    "a stream of datasets and a worker": Case(of_datasets, batches(num_workers=1), NO_VALIDATION),
    "a stateful loader": Case(loader=stateful(shuffle=True)),
    "a stateful loader and a worker": Case(Shuffled, stateful(num_workers=1), NO_VALIDATION),
    "a loader that its DataModule saves": Case(data_module=SavingItsLoader),
    "a list": Case(loader=lambda data: {"batches": list(DataLoader(data, 2))}),
    "an object with __iter__": Case(lambda: Noisy(3), Permuting),
    "one generator": Case(loader=generator_of, arguments={"limit_train_batches": 2, "max_epochs": 3}),
    "a generator for each epoch": Case(
        loader=lambda data: (each for each in DataLoader(data, 2, shuffle=True)),
        arguments={"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3},
    ),
    "slices of one iterator": Case(Endless, Slices, {"max_epochs": 3}),
    "slices of one iterator in new loaders": Case(
        lambda: generator_of(Noisy()),
        lambda data: Slices(None, data),
        {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3},
    ),
    "a DataLoader with its own __iter__": Case(loader=lambda data: Doubling(data, 2, shuffle=True)),
    "the same with a worker": Case(loader=lambda data: Doubling(data, 2, num_workers=1), arguments=NO_VALIDATION),
    "a DataLoader with many attributes": Case(loader=Paired),
    "an inner loader that a hook replaces": Case(loader=Paired, model=Resampling),
    "the same, read lazily": Case(loader=PairedLazily, model=Resampling),
    "a sampler with no length": Case(loader=lambda data: DataLoader(data, 2, sampler=Unsized(5))),
    "the same with workers": Case(
        loader=lambda data: DataLoader(data, 2, sampler=Unsized(5), num_workers=2), arguments=NO_VALIDATION
    ),
    "an iterator for a sampler": Case(
        loader=lambda data: DataLoader(data, 2, sampler=itertools.cycle(range(5))), arguments={"limit_train_batches": 3}
    ),
    "dataloader_iter": Case(lambda: Noisy(12), batches(shuffle=True), model=TakingTwo),
    "min_size": Case(loader=combined("min_size")),
    "max_size": Case(loader=combined("max_size")),
    "max_size_cycle": Case(loader=combined("max_size_cycle")),
    "max_size_cycle and persistent workers": Case(
        loader=combined("max_size_cycle", **PERSISTENT), arguments=NO_VALIDATION
    ),
    "max_size_cycle and a stream": Case(loader=combined("max_size_cycle", lambda: DataLoader(Shuffled(4), 2))),
    "max_size and a sampler that has ended": Case(
        loader=combined("max_size", lambda: DataLoader(Noisy(), sampler=Unsized(2)))
    ),
    "several validation loaders, at a count across epochs": Case(
        arguments={"val_check_interval": 4, "check_val_every_n_epoch": None, "max_epochs": 3},
        val_loader=lambda data: [DataLoader(data, 2, shuffle=True), DataLoader(Shuffled(), 2)],
    ),
    "overfit_batches": Case(loader=batches(shuffle=True), arguments={"overfit_batches": 2}),
    "validation workers that have yet to start": Case(
        arguments={"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2, "max_epochs": 4, "limit_train_batches": 2},
        val_loader=batches(**PERSISTENT),
    ),
    "validation workers after the sanity check": Case(val_loader=batches(**PERSISTENT)),
    "the script's generator": Case(Counting),
    "a worker's counter": Case(lambda: Counting(10), batches(**PERSISTENT), NO_VALIDATION),
    "a worker's cache": Case(lambda: Sharded(8), batches(num_workers=1, shuffle=True), NO_VALIDATION),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_stock_run_unbroken_and_after_a_crash_at_every_step(name, tmp_path):
    case = CASES[name]
    stock, steps = case.run(), len(TRAINED)
    assert case.run(tmp_path / "whole") == stock
    for count in range(2, steps + 1):  # Each attempt goes on from the one before.
        case.crash(tmp_path / "broken", count)
        assert [count - 1, count] == TRAINED
    assert case.run(tmp_path / "broken") == stock
    assert [steps] == TRAINED
    torch.load(tmp_path / "broken/a/v0/checkpoints/last.ckpt", weights_only=True)


def test_a_worker_that_is_no_fork_resumes_with_its_own_copy_of_the_scripts_generator(tmp_path):
    loader = batches(num_workers=1, multiprocessing_context="spawn")
    case = Case(lambda: Counting(10), loader, NO_VALIDATION | {"max_epochs": 1})
    case.crash(tmp_path, 4)
    assert case.run(tmp_path) == case.run()


def test_a_stop_signal_to_a_streams_workers_leaves_time_to_save(tmp_path):
    def stop():
        pids = [*(each.pid for each in torch.multiprocessing.active_children()), os.getpid()]
        os.system(f"kill {' '.join(map(str, pids))}")  # From outside: this process's own SIGTERM ends a worker.

    case = Case(Shuffled, batches(num_workers=1), {"accumulate_grad_batches": 3, **NO_VALIDATION})
    with pytest.raises(Interrupted):
        case.run(tmp_path, {1: stop}, every_steps=0)
    assert case.run(tmp_path) == case.run()


def test_a_full_record_of_draws_serves_augmentation_and_refuses_a_shuffle_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(draws, "_MOST_BYTES", 0)
    augmented = Case(Augmented, arguments={"max_epochs": 1})
    augmented.crash(tmp_path / "a", 18, every_steps=16)
    assert augmented.run(tmp_path / "a") == augmented.run()
    shuffled = Case(lambda: Shuffled(40))
    shuffled.crash(tmp_path / "b", 18, every_steps=16)
    with pytest.raises(ConfigError, match="does not give the batches"):
        shuffled.run(tmp_path / "b")


def test_a_stream_with_no_seed_is_refused_unless_it_is_left_out(tmp_path):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().random(8))

    case = Case(Unseeded)
    case.crash(tmp_path, 3)
    with pytest.raises(ConfigError, match=r"train loader 0 \(Unseeded\) does not give the batches.*'!Unseeded'"):
        case.run(tmp_path)
    case.run(tmp_path, attributes=["!Unseeded"])
    assert TRAINED == [3, 4, 5, 6, 7, 8]


def test_a_loader_that_gives_batches_as_they_come_cannot_be_resumed(tmp_path):
    with pytest.raises(ConfigError, match="in_order=False"):
        Case(loader=batches(num_workers=1, in_order=False)).run(tmp_path)


class Files(Dataset):
    def __init__(self, folder, numbers):
        self.paths, self.labels = [f"{folder}/{each}.png" for each in numbers], [each % 3 for each in numbers]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.labels[index]


class Cached(Files):
    def __init__(self, folder, numbers):
        super().__init__(folder, numbers)
        self.not_yet_filled = np.random.default_rng().random(len(numbers))


def tensors(rows, scale=1):
    return TensorDataset(torch.tensor(rows) * scale, torch.arange(len(rows)) % 2)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: tensors([0, 1, 2, 3, 4, 5]), lambda: tensors([0, 1, 2, 3, 4, 9])),
        (lambda: tensors([0, 1, 2, 3, 4, 5]), lambda: tensors([0, 1, 2, 3, 4, 5], scale=2)),
        (lambda: Files("a", [0, 1, 2, 3, 4, 5]), lambda: Files("a", [7, 1, 9, 3, 4, 8])),
        (lambda: [0.0, 1, 2, 3, 4, 5], lambda: [5.0, 1, 2, 3, 4, 0]),
    ],
)
@pytest.mark.parametrize("count", [3, 4])
def test_as_many_other_samples_are_refused(before, after, count, tmp_path):
    Case(before).crash(tmp_path, count)
    with pytest.raises(ConfigError, match="holds other samples"):
        Case(after).run(tmp_path)


def test_moved_files_and_an_empty_cache_are_the_same_data(tmp_path):
    Case(lambda: Cached("here", range(6))).crash(tmp_path, 3)
    moved = Case(lambda: Cached("/there", range(6)))
    assert moved.run(tmp_path) == moved.run()


@pytest.mark.parametrize("reloads", [0, 1])
def test_data_that_training_changes_are_the_same_data(reloads, tmp_path):
    class Relabelling(Model):
        def strengthen(self):
            self.data["train"].tensors[0].add_(1)

    arguments = {"reload_dataloaders_every_n_epochs": reloads, "max_epochs": 3}
    case = Case(lambda: tensors([0, 1, 2, 3, 4, 5]), arguments=arguments, model=Relabelling)
    for count in (3, 4, 6, 8):
        case.crash(tmp_path, count)
    assert case.run(tmp_path) == case.run()
