import itertools
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset, get_worker_info

import zoo as models
from support import LIT, PLAIN, assert_identical, record, series, train, weights, zoo
from trainrig import ConfigError, Interrupted, RunFailed

OWN_DATA = LIT | {"data": None}


class Reads(pl.LightningModule):
    """Keeps the batches that it is given, by epoch."""

    def __init__(self, loader, **hooks):
        super().__init__()
        self.weight, self.epochs, self.make_loader = torch.nn.Parameter(torch.ones(())), {}, loader
        self.hooks = hooks

    def train_dataloader(self):
        return self.make_loader()

    def on_train_epoch_start(self):
        self.hooks.get("epoch_start", id)(self)

    def training_step(self, batch, batch_idx):
        self.epochs.setdefault(self.current_epoch, []).append(batch)
        return self.weight * 1.0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def batches_under_both(make, **limits):
    ours, theirs = make(), make()
    train(OWN_DATA, {"model": ours, "max_epochs": None, **limits})
    pl.Trainer(**limits, barebones=True, accelerator="cpu").fit(theirs)
    return [{epoch: [batch.tolist() for batch in each] for epoch, each in m.epochs.items()} for m in (ours, theirs)]


class Cycles(Sampler):
    def __len__(self):
        return 5

    def __iter__(self):
        return itertools.cycle(range(5))


class GoesOn(Cycles):
    """Each epoch takes up where the last one stopped."""

    def __init__(self):
        self.items = itertools.cycle(range(7))

    def __iter__(self):
        return self.items


class Capped(DataLoader):
    def __len__(self):
        return 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(range(7), 2, sampler=Cycles()),
        lambda: DataLoader(range(7), 2, sampler=GoesOn()),
        lambda: DataLoader(range(7), 2, sampler=Cycles(), drop_last=True),
        lambda: Capped(range(7), 2),
    ],
)
def test_a_sampler_or_loader_that_outlasts_its_length_gives_stocks_batches(loader):
    ours, theirs = batches_under_both(lambda: Reads(loader), max_epochs=3)
    assert ours == theirs


@pytest.mark.filterwarnings("ignore")
def test_a_batch_size_that_a_hook_raises_counts_from_that_epoch():
    def grow(module):
        module.trainer.train_dataloader.batch_sampler.batch_size = 2 + module.current_epoch

    ours, theirs = batches_under_both(lambda: Reads(lambda: DataLoader(range(8), 2), epoch_start=grow), max_epochs=3)
    assert ours == theirs
    assert ours[2] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_data_sets_that_grow_are_read_whole_and_validated_at_each_epochs_end():
    def grow(module):
        for loader in (module.trainer.train_dataloader, module.trainer.val_dataloaders):
            loader.dataset.indices = range(4 + 2 * module.current_epoch)

    class Validates(Reads):
        def val_dataloader(self):
            return self.make_loader()

        def validation_step(self, batch):
            self.log("samples", float(len(batch)), reduce_fx="sum")

    module = Validates(lambda: DataLoader(Subset(range(9), range(4)), 2), epoch_start=grow)
    run = train(OWN_DATA, {"model": module, "max_epochs": 3})
    assert [torch.cat(each).tolist() for each in module.epochs.values()] == [list(range(n)) for n in (4, 6, 8)]
    assert [(row["step"], row["samples"]) for row in run.history if "samples" in row] == [(2, 4), (5, 6), (9, 8)]


def test_the_header_does_not_count_a_wrapping_loaders_batches_as_samples(capsys):
    class Wraps(DataLoader):
        def __iter__(self):
            return iter(self.dataset)

    train(OWN_DATA, {"model": Reads(lambda: Wraps(DataLoader(range(12), 4)))})
    assert "train of unknown size, 3 batches" in capsys.readouterr().out


class Scaled(Dataset):
    factor = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * self.factor


def test_the_engines_own_workers_see_a_change_to_a_bare_data_set():
    def scale(module):
        module.trainer.train_dataloader.dataset.factor = 10 if module.current_epoch else 1

    module = Reads(None, epoch_start=scale)
    data = {"train": Scaled(), "num_workers": 1, "shuffle": False}
    train(OWN_DATA | {"data": data}, {"model": module, "max_epochs": 3})
    assert [each[0].tolist() for each in module.epochs.values()] == [[0, 1, 2, 3], [0, 10, 20, 30], [0, 10, 20, 30]]


class Relabelled(Dataset):
    def __init__(self):
        self.array, self.rows = np.zeros(300, dtype=np.int64), [{"label": 0} for _ in range(300)]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.array[index] + self.rows[index]["label"]


@pytest.mark.parametrize("is_bare", [True, False])
def test_workers_that_persist_see_writes_into_arrays_and_rows(is_bare):
    def relabel(module):
        rows = module.trainer.train_dataloader.dataset
        rows.array[1], rows.rows[1]["label"] = module.current_epoch > 0, 10 * (module.current_epoch > 1)

    module = Reads(None, epoch_start=relabel)
    own = Relabelled() if is_bare else DataLoader(Relabelled(), 2, num_workers=1, persistent_workers=True)
    train(OWN_DATA | {"data": {"train": own, "num_workers": 1, "shuffle": False}}, {"model": module, "max_epochs": 3})
    assert [each[0].tolist() for each in module.epochs.values()] == [[0, 0], [0, 1], [0, 11]]


def test_a_loader_shows_the_configs_settings_and_keeps_the_users_own_as_loader():
    own, seen = DataLoader(models.points(), 8), []

    class Looks(pl.Callback):
        def on_train_start(self, trainer, module):
            shown = trainer.train_dataloader
            seen.append((shown is own, shown.loader is own, shown.batch_size, [len(y) for _, y in shown]))

    for size in (None, 16):
        train(PLAIN, {"callbacks": [Looks], "data": {"train": own, "batch_size": size}})
    assert seen == [(True, True, 8, [8] * 5), (False, True, 16, [16, 16, 8])]
    assert (own.batch_size, hasattr(own, "loader")) == (8, False)


def test_reading_a_shuffled_loader_in_a_hook_changes_no_batch_and_no_resume(tmp_path):
    class Peeks(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            next(iter(trainer.train_dataloader))
            next(iter(trainer.fit_loop._data_source.dataloader()))

    callbacks = [Peeks, zoo("Fault", fuse="fuse")]
    models.arm(tmp_path / "fuse", 7, "SIGTERM")
    with pytest.raises(Interrupted):
        train(LIT, {"callbacks": callbacks})
    assert_identical(weights(train(LIT, {"callbacks": callbacks}, resume=True)), weights(train(LIT)))


GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand((), generator=g).item()),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "legacy numpy": (np.random.RandomState, lambda g: g.rand()),
    "python": (random.Random, lambda g: g.random()),
}


class Draws(Dataset):
    def __init__(self, kind, *seeds):
        self.kind, self.generators = kind, [GENERATORS[kind][0](seed) for seed in seeds]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([GENERATORS[self.kind][1](each) for each in self.generators])


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in GENERATORS), ("torch", 1)])
def test_generators_that_start_equal_stay_in_step_and_others_apart(kind, workers):
    start = "fork" if workers else None  # torch cannot send a Generator to a worker that starts in another way.
    module = Reads(lambda: DataLoader(Draws(kind, 7, 8, 7), 3, num_workers=workers, multiprocessing_context=start))
    train(OWN_DATA, {"model": module})
    image, other, mask = torch.cat([batch for epoch in module.epochs.values() for batch in epoch]).T
    assert torch.equal(image, mask)
    assert len({*image.tolist(), *other.tolist()}) == 24


def test_that_holds_across_loaders_but_not_for_one_generator_that_two_share():
    def loaders():
        shared = Draws("python", 8)
        return [DataLoader(each, 3) for each in (Draws("python", 7), Draws("python", 7), shared, shared)]

    train(OWN_DATA, {"model": (module := Reads(loaders))})
    images, masks, one, other = module.epochs[1][1]
    assert (torch.equal(images, masks), torch.equal(one, other)) == (True, False)


def flipped(rows):
    x, y = torch.utils.data.default_collate(rows)
    return -x, y


def test_train_collate_leaves_validation_alone():
    seen, still = models.Recorder(), "optimizer.args.lr=0"
    run = train(PLAIN, still, {"callbacks": [seen], "data": {"train_collate": flipped, "shuffle": False}})
    assert torch.equal(seen.batches[0][0], -models.points().tensors[0][:8])
    assert series(run, "val/loss") == series(train(PLAIN, still), "val/loss")


def test_input_keys_picks_a_plain_modules_inputs_from_a_mapping():
    rows = [{"idx": index, "input_tensors": x, "labels": y} for index, (x, y) in enumerate(models.points())]
    data = dict.fromkeys(("train", "val", "test"), rows)
    with pytest.raises(ConfigError, match=r"data\.input_keys.*'idx', 'input_tensors'"):
        train(PLAIN, {"data": data})
    with pytest.raises(ConfigError, match=r"has no 'input'.*input_tensors"):
        train(PLAIN, {"data": data}, "data.input_keys=[input]")
    run = train(PLAIN, {"data": data}, "data.input_keys=[input_tensors]")
    assert_identical(weights(run), weights(train(PLAIN)))
    torch.testing.assert_close(run.predict(), run.load_model()(models.points().tensors[0]))
    with pytest.raises(ConfigError, match="reads its own batches"):
        train(LIT, "data.input_keys=[x]")


class Shards(IterableDataset):
    """Its length is true, but each worker drops its own short batch."""

    def __len__(self):
        return 28

    def __iter__(self):
        worker = get_worker_info()
        return iter(list(models.points(28))[worker.id :: worker.num_workers])


class Shrinks(Sampler):
    epoch = 0

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([list(range(start, start + 8)) for start in range(0, 32 - 8 * self.epoch, 8)])


@pytest.mark.parametrize(
    ("loader", "validated_at", "is_mentioned"),
    [
        (lambda: DataLoader(Shards(), 8, num_workers=2, drop_last=True), [2, 4, 6], True),
        (lambda: DataLoader(models.points(), batch_sampler=Shrinks()), [4, 7, 9], False),
    ],
)
def test_an_epoch_that_is_shorter_than_stated_is_still_validated(caplog, loader, validated_at, is_mentioned):
    run = train(PLAIN, {"data": {"train": loader, "batch_size": None}, "max_epochs": 3}, "checkpoint.monitor=val/loss")
    assert [row["step"] for row in run.history if "val/loss" in row] == validated_at
    assert [row["step"] for row in run.history] == list(range(1, validated_at[-1] + 1))
    assert record(run)["best"]["step"] in validated_at
    assert ("ended after 2 batches, and its loader's length is 3" in caplog.text) == is_mentioned


class Leaves(models.Lit):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


def test_an_epoch_that_a_hook_leaves_has_its_metrics_in_its_own_row_and_resumes(tmp_path):
    sources = [LIT, {"model": Leaves, "callbacks": [zoo("Fault", fuse="fuse")]}]
    run = train(*sources)
    assert [(row["epoch"], row["step"]) for row in run.history if "train_loss_epoch" in row] == [(0, 3), (1, 6)]
    assert [row["step"] for row in run.history if "val/loss" in row] == [6]
    models.arm(tmp_path / "fuse", 3, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources)
    assert train(*sources, resume=True).history == run.history


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end", "on_validation_end"])
def test_a_stray_stop_iteration_fails_the_run(hook):
    def exhaust(trainer, module):
        if not trainer.sanity_checking:
            next(iter(()))

    with pytest.raises(RunFailed, match="StopIteration in epoch 0"):
        train(PLAIN, {"callbacks": [pl.callbacks.LambdaCallback(**{hook: exhaust})]})


def test_a_stage_that_takes_no_step_fails():
    class Idle(models.Lit):
        def on_train_batch_start(self, batch, batch_idx):
            return -1

    with pytest.raises(RunFailed, match="took no step"):
        train(LIT, {"model": Idle})


def test_a_stop_between_validations_is_mentioned(caplog):
    stop = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    train(PLAIN, {"callbacks": [stop]}, "trainer.check_val_every_n_epoch=2")
    assert "last weights are not validated" in caplog.text
