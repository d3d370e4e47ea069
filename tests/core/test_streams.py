"""Streams of every kind resume with the batches that an unbroken run gets."""

import signal
from pathlib import Path

import datasets
import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from support import train
from trainrig import ConfigError, Interrupted


class Reader(pl.LightningModule):
    seen = validated = stop_after = None

    def __init__(self, loader, val=None):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))
        self.train_dataloader, self.val_dataloader = loader, val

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
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return None if batch is None else batch.tolist()


def read(loader, *more, val=None, stops=()):
    """Every batch of a run that is stopped after each of `stops`, and resumed."""
    Reader.seen, Reader.validated = [], []
    config = {"name": f"s{len(list(Path().glob('runs/*')))}", "seed": 0, "loggers": [], "max_epochs": 3}
    config |= {"model": lambda: Reader(loader, val), "trainer": {} if val else {"limit_val_batches": 0}}
    for Reader.stop_after in stops:
        with pytest.raises(Interrupted):
            train(config, *more, resume=True)
    Reader.stop_after = None
    train(config, *more, resume=True)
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


def test_the_config_chooses_how_a_stream_resumes(caplog):
    def shuffled():
        return DataLoader(rows(24).shuffle(seed=0, buffer_size=8), batch_size=4)

    assert read(shuffled, "data.resume=state", stops=[2]) != read(shuffled)
    assert "Set data.resume: replay" in caplog.text

    class Forgetful(GoesOn):
        def load_state_dict(self, state):
            pass

    def forgetful():
        return DataLoader(Forgetful(), batch_size=3)

    assert read(forgetful, stops=[2]) != read(forgetful) == read(forgetful, "data.resume=replay", stops=[2])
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
