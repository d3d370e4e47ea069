"""A stage's data: builds its loaders, and puts a feed in the place of each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler as StatefulBatchSampler

from trainrig._assembly.construct import build
from trainrig._data.feed import Feed
from trainrig._data.indexed import Fetch, IndexedFeed
from trainrig._data.labels import categories_of, labels_of
from trainrig._data.order import Order, length_of, yields_batches
from trainrig._data.randomness import derive, seeded
from trainrig._data.stream import Batches, StreamFeed
from trainrig._data.workers import WorkerSettings
from trainrig._hardware.resolve import Hardware
from trainrig._hardware.world import World
from trainrig._plan.plan import StagePlan
from trainrig._registry.contracts import RunInfo
from trainrig._terminal import notice

DEFAULT_BATCH_SIZE = 32


class OwnLoader(data.DataLoader[Any]):
    """Stands for a bare data set of the config's `data` section."""


def as_loader(thing: Any, stage: StagePlan, split: str) -> Any:
    if length_of(thing) == 0:
        raise stage.error("this data set is empty.", "data", split)
    if isinstance(thing, data.IterableDataset):
        return OwnLoader(thing, DEFAULT_BATCH_SIZE)
    if isinstance(thing, data.Dataset) or hasattr(thing, "__getitem__"):
        if length_of(thing) is None:
            raise stage.error(f"{type(thing).__name__} has no __len__. Add one.", "data", split)
        return OwnLoader(thing, DEFAULT_BATCH_SIZE, shuffle=split == "train")
    return thing


class StageData:
    def __init__(
        self,
        stage: StagePlan,
        run: RunInfo,
        roots: Sequence[Path],
        hardware: Hardware,
        batch_size: int | None,
    ) -> None:
        self._stage, self._run, self._roots, self._hardware = stage, run, roots, hardware
        self._keys, self._world = stage.keys.data, hardware.world
        self._batch_size = batch_size or self._keys.batch_size
        self._collate = build(stage.collate, roots) if stage.collate else None
        self._shards = not stage.turns_off("use_distributed_sampler")
        self._feeds: dict[str, list[Feed]] = {}
        self.batch_size: int | None = None
        """The size of a training batch, unless a batch sampler or a custom loader fixes it."""

    @property
    def training_feeds(self) -> list[Feed]:
        return self._feeds.get("train", [])

    @property
    def samples_per_rank(self) -> int | None:
        feed = self.training_feeds[0]
        if not isinstance(feed, IndexedFeed):
            return None
        samples = length_of(feed.order.sampler if feed.order.batch_size else feed.loader.dataset)
        return samples and samples // feed.order.world.size

    @contextmanager
    def batch_size_set_on(self, holder: Any) -> Iterator[None]:
        """Let a DataModule or LightningModule that has a `batch_size` see the one in use."""
        places = [each for each in (vars(holder), holder.hparams) if self._batch_size and "batch_size" in each]
        before = [place["batch_size"] for place in places]
        for place in places:
            place["batch_size"] = self._batch_size
        try:
            yield
        finally:
            for place, value in zip(places, before, strict=True):
                place["batch_size"] = value

    def feeds(self, split: str, request: Callable[[], CombinedLoader], epoch: int) -> CombinedLoader:
        with seeded(self._run.seed if epoch == 0 else derive(self._run.seed, "loaders", epoch)):
            loaders = request()
            feeds = [self.feed(loader, split, index) for index, loader in enumerate(loaders.flattened)]
        for feed in self._feeds.get(split, ()):
            feed.close()
        self._feeds[split] = loaders.flattened = feeds
        return loaders

    def seek(self, epoch: int, position: int, cycles: bool, states: Sequence[Mapping[str, Any]] | None) -> None:
        lengths = [feed.length for feed in self.training_feeds]
        for index, (feed, length) in enumerate(zip(self.training_feeds, lengths, strict=True)):
            passes = None
            if cycles and length and len(lengths) > 1:
                passes = max(math.ceil(each / length) if each else 1_000_000 for each in lengths)
            feed.seek(epoch, position, passes, states[index] if states else None)

    def close(self) -> None:
        for feeds in self._feeds.values():
            for feed in feeds:
                feed.close()

    def feed(self, loader: Any, split: str, index: int) -> Feed:
        training, keys = split == "train", self._keys
        seed = derive(self._run.seed, split, index)
        if not _is_transparent(loader):
            return self._opaque(loader, split, seed)
        wanted = self._batch_size if training else keys.eval_batch_size or self._batch_size
        drop_last = keys.drop_last if training and keys.drop_last is not None else None
        count = loader.num_workers if keys.num_workers is None else keys.num_workers
        is_own, is_stream = isinstance(loader, OwnLoader), isinstance(loader.dataset, data.IterableDataset)
        settings = WorkerSettings(
            count,
            persistent=loader.persistent_workers or (is_own and not is_stream),
            pin_memory=(loader.pin_memory or is_own) and self._hardware.device.name not in ("cpu", "mps"),
        )
        collate = self._collate or loader.collate_fn
        if is_stream:
            if training and (self._stage.keys.sampler or keys.shuffle):
                key = ("sampler",) if self._stage.keys.sampler else ("data", "shuffle")
                raise self._stage.error("an iterable data set decides its own order. Remove this.", *key)
            size = loader.batch_size and (wanted or loader.batch_size)
            self.batch_size = size if training else self.batch_size
            batches = Batches(loader.dataset, collate, size, loader.drop_last if drop_last is None else drop_last)
            source = StatefulDataLoader(batches, **settings.loader_arguments(loader, seed))
            return StreamFeed(loader, training, source, batches.length(), seed, self._world, self._shards)

        order = self._order(loader, split, wanted, drop_last, seed)
        batched = loader.batch_sampler is not None or (training and self._stage.sampler is not None)
        fetch = Fetch(loader.dataset, collate, batched)
        fetch_seed = derive(seed, self._stage.index, self._world.rank) if training else seed
        return IndexedFeed(loader, training, order, fetch, settings, fetch_seed)

    def _order(self, loader: Any, split: str, wanted: int | None, drop_last: bool | None, seed: int) -> Order:
        training, dataset = split == "train", loader.dataset
        grouping = loader.batch_sampler
        if type(grouping) in (data.BatchSampler, StatefulBatchSampler):
            sampler, size, drops = grouping.sampler, grouping.batch_size, grouping.drop_last
        else:
            sampler, size, drops = loader.sampler if grouping is None else grouping, None, False
        size = size and (wanted or size)
        if training:
            self.batch_size = size

        if training and self._stage.sampler:
            size = size or wanted or DEFAULT_BATCH_SIZE
            self.batch_size = None
            sampler = self._sampler(dataset, size)
            if yields_batches(sampler):
                size = None
            self.batch_size = self.batch_size or size
        elif training and self._keys.shuffle is not None and size:
            sampler = (data.RandomSampler if self._keys.shuffle else data.SequentialSampler)(dataset)
        elif split == "predict" and type(sampler) is data.RandomSampler:
            sampler = data.SequentialSampler(dataset)
        if size and self._stage.keys.trainer.get("overfit_batches"):  # The same batches in every epoch.
            sampler = data.SequentialSampler(dataset)
        if training and size is None:
            self._mention_unused(sampler, wanted, drop_last)

        world = self._world if self._shards else World()
        order = Order(sampler, size, drops if drop_last is None else drop_last, training, seed, world)
        order.leave_alone_if_sharded(dataset)
        if length_of(dataset) == 0 or length_of(sampler) == 0:
            raise self._stage.error(f"the {split} data set is empty.", "data", split)
        if training and order.batches() == 0:
            raise self._stage.error(
                f"the training set gives no whole batch to each of {order.world.size} process(es): it has "
                f"{length_of(sampler)} {'samples' if size else 'batches'}. Lower batch_size, or unset drop_last.",
                "data",
                "batch_size",
            )
        if training and order.world is not self._world and len(set(self._world.gather(order.batches()))) > 1:
            raise self._stage.error(
                "the loader gives the ranks unequal numbers of batches. Leave sharding to the engine.", "data"
            )
        return order

    def _sampler(self, dataset: Any, batch_size: int) -> Any:
        def hand_over_batch_size() -> int:
            self.batch_size = batch_size
            return batch_size

        assert self._stage.sampler is not None
        return build(
            self._stage.sampler,
            self._roots,
            run=lambda: self._run,
            dataset=lambda: dataset,
            data_source=lambda: dataset,
            labels=lambda: labels_of(dataset),
            label2category=lambda: categories_of(dataset),
            batch_size=hand_over_batch_size,
            generator=lambda: torch.Generator().manual_seed(derive(self._run.seed, "sampler")),
        )

    def _mention_unused(self, sampler: Any, wanted: int | None, drop_last: bool | None) -> None:
        name = type(sampler).__name__
        for key, value in (("drop_last", drop_last), ("shuffle", self._keys.shuffle)):
            if value is not None:
                raise self._stage.error(f"{name} makes the batches itself. Remove {key}.", "data", key)
        if wanted and wanted not in (self.batch_size, getattr(sampler, "batch_size", None)):
            notice(f"{name} sets the size of the training batches, so data.batch_size is for evaluation only.")

    def _opaque(self, loader: Any, split: str, seed: int) -> Feed:
        if not hasattr(loader, "__iter__"):
            message = f"{split}_dataloader() gives a {type(loader).__name__}, where a DataLoader is needed."
            raise self._stage.error(message, "data")
        keys = [
            "num_workers",
            "collate",
            *(["drop_last", "shuffle"] if split == "train" else ["eval_batch_size"]),
        ]
        unusable = [("data", key) for key in keys if getattr(self._keys, key) is not None]
        if self._batch_size and getattr(loader, "batch_size", None) != self._batch_size:
            unusable.append(("data", "batch_size"))
        for key in [("sampler",)] if split == "train" and self._stage.keys.sampler else unusable:
            raise self._stage.error(f"this cannot be applied to a {type(loader).__name__}. Set it there.", *key)
        return StreamFeed(loader, split == "train", loader, length_of(loader), seed, self._world, self._shards)


def _is_transparent(loader: Any) -> bool:
    """Whether a loader iterates as torch's own does, so that the engine can do it in its stead."""
    kind = type(loader)
    return isinstance(loader, data.DataLoader) and any(
        kind.__iter__ is known.__iter__ for known in (data.DataLoader, StatefulDataLoader)
    )
