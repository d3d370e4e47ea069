"""Streams of every kind resume with the batches that an unbroken run gets."""

import itertools
import random
import signal
from pathlib import Path

import datasets
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, get_worker_info

from support import train
from trainrig import ConfigError, Interrupted


class Reader(pl.LightningModule):
    seen = validated = stop_after = latest = None

    def __init__(self, loader, val=None):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))
        self.train_dataloader, self.val_dataloader = loader, val

    def setup(self, stage):
        Reader.latest = self

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        Reader.seen.append((self.current_epoch, plain(batch)))
        if len(Reader.seen) == Reader.stop_after:
            signal.raise_signal(signal.SIGTERM)
        return self.w * 1.0

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            Reader.validated.append(plain(batch))


def plain(batch):
    if isinstance(batch, list):
        return list(map(plain, batch))
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return None if batch is None else batch.tolist()


def read(loader, *more, val=None, stops=(), on_resume=()):
    """Every batch of a run that is stopped after each of `stops`, and resumed."""
    Reader.seen, Reader.validated = [], []
    config = {"name": f"s{len(list(Path().glob('runs/*')))}", "seed": 0, "loggers": [], "max_epochs": 3}
    config |= {"model": lambda: Reader(loader, val), "trainer": {} if val else {"limit_val_batches": 0}}
    for Reader.stop_after in stops:
        with pytest.raises(Interrupted):
            train(config, *more, resume=True)
    Reader.stop_after = None
    train(config, *more, *on_resume, resume=True)
    return Reader.seen


def rows(n=12):
    return datasets.Dataset.from_dict({"id": list(range(n))}).to_iterable_dataset(num_shards=2)


class GoesOn(IterableDataset):
    """Goes on from where it stopped, and rewinds at its end."""

    at = 0

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StartsAgain(GoesOn):
    """Starts again, but for the first pass after a load."""

    start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 12:
            self.at += 1
            yield self.at - 1

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class KeepsItsStart(StartsAgain):
    """Starts every pass at the state that was loaded last."""

    def __iter__(self):
        self.at = self.start
        while self.at < 12:
            self.at += 1
            yield self.at - 1


class ByEpoch(IterableDataset):
    epoch = 7

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 12))


class Wrapper(IterableDataset):
    def __init__(self):
        self.rows = rows().shuffle(seed=1, buffer_size=5)

    def __iter__(self):
        return iter(self.rows)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


STREAMS = {
    "datasets": rows,
    "shuffled datasets": lambda: rows().shuffle(seed=0, buffer_size=5),
    "mapped after a shuffle": lambda: rows().shuffle(seed=0, buffer_size=5).map(lambda row: {"id": -row["id"]}),
    "interleaved": lambda: datasets.interleave_datasets([rows(6), rows(6).shuffle(seed=0, buffer_size=3)]),
    "wrapped datasets": Wrapper,
    "goes on": GoesOn,
    "starts again": StartsAgain,
    "keeps its start": KeepsItsStart,
    "by epoch": ByEpoch,
}


@pytest.mark.parametrize("limit", [None, 3], ids=["whole", "cut short"])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_resumes_within_an_epoch_and_at_its_end(kind, limit, caplog):
    def loader():
        return DataLoader(STREAMS[kind](), batch_size=3)

    limited = {"trainer": {"limit_train_batches": limit}}
    whole = read(loader, limited)
    assert limit or len(whole) == 12
    assert read(loader, limited, stops=[1, limit or 4, 5]) == whole
    assert "not bit-exact" not in caplog.text


@pytest.mark.parametrize("kind", ["datasets", "shuffled datasets"])
def test_a_datasets_stream_resumes_with_workers(kind):
    def loader():
        return DataLoader(STREAMS[kind](), batch_size=3, num_workers=2)

    whole = read(loader)
    assert sorted(id for epoch, batch in whole if epoch == 1 for id in batch["id"]) == list(range(12))
    assert read(loader, stops=[1, 4, 7]) == whole


def test_a_stream_hears_of_each_epoch():
    expected, stream = [], STREAMS["shuffled datasets"]()
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected += [(epoch, plain(batch)) for batch in DataLoader(stream, batch_size=3)]
    assert read(lambda: DataLoader(STREAMS["shuffled datasets"](), batch_size=3)) == expected
    assert expected[0][1] != expected[4][1]


def test_the_config_chooses_how_a_stream_resumes():
    def shuffled():
        return DataLoader(rows(24).shuffle(seed=0, buffer_size=8), batch_size=4)

    with pytest.raises(ConfigError, match=r"Set data\.resume: replay"):
        read(shuffled, "data.resume=state", stops=[2])

    class Forgetful(GoesOn):
        def load_state_dict(self, state):
            pass

    def forgetful():
        return DataLoader(Forgetful(), batch_size=3)

    assert read(forgetful, stops=[2]) == read(forgetful) == read(forgetful, "data.resume=replay", stops=[2])
    with pytest.raises(ConfigError, match="ByEpoch has no state_dict"):
        read(lambda: DataLoader(ByEpoch(), batch_size=3), "data.resume=state")


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
@pytest.mark.parametrize("mapped", [3, 5])
@pytest.mark.parametrize("kind", ["datasets", "goes on", "by epoch"])
def test_a_stream_resumes_beside_a_map_style_loader(kind, mapped, mode):
    def loaders():
        both = {"map": DataLoader(range(mapped), shuffle=True), "stream": DataLoader(STREAMS[kind](), batch_size=3)}
        return pl.utilities.CombinedLoader(both, mode)

    whole = read(loaders)
    assert [epoch for epoch, _ in whole].count(0) == (min if mode == "min_size" else max)(mapped, 4)
    assert read(loaders, stops=range(1, len(whole) - 1)) == whole


@pytest.mark.parametrize("kind", ["datasets", "goes on", "starts again"])
def test_every_validation_reads_its_stream_from_the_start(kind):
    def val():
        return DataLoader(STREAMS[kind](), batch_size=3)

    read(lambda: DataLoader(range(2)), "trainer.limit_val_batches=3", val=val, stops=[3])
    assert Reader.validated == 3 * [plain(batch) for batch in val()][:3]


def samples(seen, epoch):
    return sorted(int(each) for at, batch in seen if at == epoch for each in batch)


class Of(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items()


def by_worker(count=12):
    worker = get_worker_info()
    return range(worker.id, count, worker.num_workers) if worker else range(count)


class Sized(Of):
    def __len__(self):
        return 14


TOLD = {}
FOR_WORKERS = {
    "never asks": (lambda: range(12), None),
    "is noisy": (lambda: np.arange(12) + np.random.default_rng().random(12) / 2, None),
    "has its workers seeded": (lambda: np.arange(12) + np.random.rand(12) / 2, np.random.seed),
    "only looks at its id": (lambda: range(12 + 0 * get_worker_info().id), None),
    "shards by its id alone": (lambda: range(get_worker_info().id, 12, 2), None),
    "is told by worker_init_fn": (lambda: range(TOLD["id"], 12, 2), lambda number: TOLD.update(id=number)),
    "asks late": (
        lambda: (i for part in (lambda: range(6), by_worker) for i in part() if (i < 6) != (part is by_worker)),
        None,
    ),
}


@pytest.mark.parametrize("kind", FOR_WORKERS)
def test_workers_give_each_sample_of_a_stream_once(kind):
    items, init = FOR_WORKERS[kind]

    def loader():
        return DataLoader(Of(items), 3, num_workers=2, worker_init_fn=init, multiprocessing_context="fork")

    seen = read(loader, "max_epochs=1", val=loader)
    assert samples(seen, 0) == sorted(int(each) for batch in Reader.validated for each in batch) == list(range(12))


def test_the_workers_short_batches_are_not_cut_off_by_the_length():
    seen = read(
        lambda: DataLoader(Sized(lambda: by_worker(14)), 3, num_workers=2, multiprocessing_context="fork"),
        "max_epochs=1",
        stops=[4],
    )
    assert samples(seen, 0) == list(range(14))


def test_a_stream_that_ends_before_its_length_still_steps_on_its_last_window():
    read(lambda: DataLoader(Sized(lambda: range(6)), 2), "max_epochs=1", "accumulate=2")
    assert Reader.latest.w.item() == pytest.approx(1 - 0.1 - 0.05)


def test_an_epoch_is_finished_with_the_workers_that_began_it():
    def loader():
        return DataLoader(Of(by_worker), 2, num_workers=2)

    seen = read(loader, "max_epochs=2", stops=[3], on_resume=["data.num_workers=0"])
    assert samples(seen, 0) == list(range(12))
    assert [batch for epoch, batch in seen if epoch] == [[i, i + 1] for i in range(0, 12, 2)]


class Slices:
    """Each epoch takes the next batches of one iterator."""

    def __init__(self, start):
        self.numbers = itertools.count(start)

    def __iter__(self):
        return map(torch.tensor, itertools.islice(self.numbers, 4))


class CountsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(100 * self.passes, 100 * self.passes + 4))


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return (self.rng.integers(1000) for _ in range(4))


def by_workers_seed():
    return [get_worker_info().seed % 1000] * 4


def by_step():
    rng = random.Random(f"{Reader.latest.current_epoch} {Reader.latest.global_step}")
    while True:
        yield rng.randrange(1000)


def by_step_and_count():
    numbers = itertools.count()
    return DataLoader(Sized(lambda: (each + next(numbers) for each in by_step())), 4)


def shuffled_in_map():
    whole = datasets.Dataset.from_dict({"id": list(range(12))}).to_iterable_dataset()
    return whole.map(lambda batch: {"id": random.sample(batch["id"], len(batch["id"]))}, batched=True, batch_size=12)


HARD_TO_FIND = {
    "goes on across epochs": lambda: Slices(0),
    "goes on in a closure": by_step_and_count,
    "counts its passes": lambda: DataLoader(CountsPasses()),
    "counts them in a persistent worker": lambda: DataLoader(CountsPasses(), num_workers=1, persistent_workers=True),
    "has a generator": lambda: DataLoader(OwnGenerator()),
    "is seeded by the step": lambda: DataLoader(Sized(by_step), 4),
    "is seeded by its worker": lambda: DataLoader(Of(by_workers_seed), num_workers=1),
    "draws in a batched map": lambda: DataLoader(shuffled_in_map(), 3),
    "keeps its start in a persistent worker": lambda: DataLoader(
        KeepsItsStart(), 3, num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("kind", HARD_TO_FIND)
def test_a_stream_finds_its_place_with_no_setting(kind):
    assert read(HARD_TO_FIND[kind], stops=[4, 6, 9]) == read(HARD_TO_FIND[kind])


@pytest.mark.parametrize("where", ["config", "module", "hook"])
@pytest.mark.parametrize("stream", [OwnGenerator, CountsPasses, KeepsItsStart])
def test_a_stream_goes_on_if_a_reload_gives_it_again(stream, where):
    def build():
        reader = Reader(lambda: DataLoader(reader.kept if where == "module" else stream(), 2))
        reader.kept = stream()
        return reader

    def run(stops):
        data = {"train": stream, "batch_size": 2} if where == "config" else None
        settings = {"model": build, "data": data, "max_epochs": 4}
        return list(read(None, settings, "trainer.reload_dataloaders_every_n_epochs=2", stops=stops))

    whole = run([])
    epoch = len(whole) // 4
    assert run([epoch + 1, 3 * epoch + 1]) == run([2 * epoch]) == whole


def test_a_stream_that_restarts_does_not_read_earlier_epochs_again():
    class Counts(ByEpoch):
        def __iter__(self):
            Reader.validated.append(self.epoch)
            return super().__iter__()

    read(lambda: DataLoader(Counts(), 3), stops=[8])
    assert Reader.validated == [0, 1, 2]


@pytest.mark.parametrize(
    ("loader", "stop"),
    [
        (lambda: Slices(random.SystemRandom().getrandbits(40)), 4),
        (lambda: DataLoader(Sized(lambda: np.random.default_rng().random(14)), 2), 2),
    ],
)
def test_a_stream_that_cannot_find_its_place_stops_unless_told_to_go_on(loader, stop):
    with pytest.raises(ConfigError, match=r"gives other batches.*data\.resume: inexact"):
        read(loader, stops=[stop])
    assert read(loader, stops=[stop], on_resume=["data.resume=inexact"])[-1][0] == 2


def test_an_unseeded_samplers_epoch_is_finished_in_the_order_that_it_began():
    class Unseeded:
        def __len__(self):
            return 6

        def __iter__(self):
            return iter(np.random.default_rng().permutation(18).reshape(6, 3).tolist())

    assert samples(read(lambda: DataLoader(range(18), batch_sampler=Unseeded()), stops=[3]), 0) == list(range(18))


def test_a_sampler_without_a_length_goes_on_from_its_earlier_epochs():
    class Own:
        def __init__(self):
            self.rng = random.Random(0)

        def __iter__(self):
            return (self.rng.randrange(100) for _ in range(6))

    def loader():
        return DataLoader(range(100), 2, sampler=Own())

    assert read(loader, stops=[3, 7]) == read(loader)


def test_an_unseeded_split_is_put_back_or_refused():
    def loader(make, rows):
        return lambda: DataLoader(make(np.random.default_rng().permutation(100)[:rows]), 2)

    def subset(indices):
        return Subset(range(100), indices.tolist())

    seen = read(loader(subset, 8), val=loader(subset, 2), stops=[2, 8])
    assert samples(seen, 0) == samples(seen, 1) == samples(seen, 2)
    assert Reader.validated == Reader.validated[:1] * 3
    with pytest.raises(ConfigError, match="the data have changed"):
        read(loader(lambda indices: TensorDataset(torch.tensor(indices)), 8), stops=[4])
