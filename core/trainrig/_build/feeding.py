"""A stage's data: puts a feed behind each loader, and keeps their place."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainrig._build.loaders import LoaderSettings, OwnLoader, altered, is_transparent
from trainrig._data.feed import Feed, Seek
from trainrig._data.generators import FirstStates, Twins
from trainrig._data.indexed import IndexedFeed, RankBatches, Seeds
from trainrig._data.order import length_of
from trainrig._data.randomness import derive, seeded
from trainrig._data.stream import StreamFeed, StreamSettings
from trainrig._data.stream_state import is_stateful
from trainrig._data.workers import WorkerPolicy
from trainrig._hardware.resolve import Hardware
from trainrig._hardware.world import World
from trainrig._lightning.patches import patched
from trainrig._plan.plan import StagePlan
from trainrig._registry.contracts import RunInfo
from trainrig._terminal import notice

_PASSES_BESIDE_A_STREAM = 1_000_000


class StageData:
    def __init__(
        self,
        stage: StagePlan,
        run: RunInfo,
        roots: Sequence[Path],
        hardware: Hardware,
        batch_size: int | None,
        first_states: FirstStates | None = None,
    ) -> None:
        self._stage, self._run, self._world = stage, run, hardware.world
        self._first_states = first_states or FirstStates()
        self._can_pin = hardware.device.name not in ("cpu", "mps") and torch.accelerator.is_available()
        self._settings = LoaderSettings(stage, run, roots, batch_size, self._can_pin)
        self._shards = not stage.turns_off("use_distributed_sampler")
        self._feeds: dict[str, list[Feed]] = {}
        self._undo: dict[str, ExitStack] = {}
        self._first_lengths: list[int | None] = []
        self._saved_states: Sequence[Mapping[str, Any]] | None = None
        self.batch_size: int | None = None
        """The size of a training batch, unless a batch sampler or a custom loader fixes it."""

    def feeds_of(self, split: str) -> list[Feed]:
        return self._feeds.get(split, [])

    @property
    def samples_per_rank(self) -> int | None:
        feed = self.feeds_of("train")[0]
        if not isinstance(feed, IndexedFeed):
            return None
        samples = length_of(feed.order.sampler if feed.order.batch_size else feed.shown.dataset)
        return samples and samples // feed.world.size

    @contextmanager
    def batch_size_set_on(self, holder: Any) -> Iterator[None]:
        """Let a DataModule or LightningModule that has a `batch_size` see the one in use."""
        size = self._settings.batch_size
        places = [each for each in (vars(holder), holder.hparams) if size and "batch_size" in each]
        before = [place["batch_size"] for place in places]
        for place in places:
            place["batch_size"] = size
        try:
            yield
        finally:
            for place, value in zip(places, before, strict=True):
                place["batch_size"] = value

    def requesting_loaders(self, epoch: int) -> AbstractContextManager[None]:
        return seeded(self._run.seed if epoch == 0 else derive(self._run.seed, "loaders", epoch))

    def feeds(self, split: str, loaders: Sequence[Any]) -> list[Feed]:
        if split in self._undo:
            self._undo[split].close()
        undo, twins = self._undo.setdefault(split, ExitStack()), Twins(self._first_states)
        feeds = self._feeds[split] = [self.feed(loader, split, index, twins) for index, loader in enumerate(loaders)]
        for loader, feed in zip(loaders, feeds, strict=True):
            undo.callback(feed.close)
            if hasattr(feed.shown, "__dict__") and not hasattr(feed.shown, "loader"):
                undo.enter_context(patched(feed.shown, "loader", loader))
        if split == "train":
            self._first_lengths = [feed.stated_length for feed in feeds]
            self._check_resume_key([feed for feed in feeds if isinstance(feed, StreamFeed)])
        return list(feeds)

    def begin_epoch(self, epoch: int, *, are_reloaded: bool) -> None:
        if are_reloaded:
            self._saved_states = None
        for index, feed in enumerate(self.feeds_of("train")):
            feed.begin_epoch(epoch, self._saved_states[index] if self._saved_states else None)

    def seek(self, epoch: int, position: int, cycles: bool) -> None:
        feeds, states, self._saved_states = self.feeds_of("train"), self._saved_states, None
        lengths = [feed.stated_length for feed in feeds]
        for index, (feed, length, first) in enumerate(zip(feeds, lengths, self._first_lengths, strict=True)):
            passes = None
            if cycles and length and len(feeds) > 1:
                passes = max(math.ceil(each / length) if each else _PASSES_BESIDE_A_STREAM for each in lengths)
            state = states[index] if states else None
            feed.seek(Seek(epoch=epoch, position=position, passes=passes, is_read_ahead=None in lengths, state=state))
            if length and first and length > first:
                notice(
                    f"A training loader has grown, and Lightning reads no more than the {first} batches that it had "
                    "at first. To read them all, set trainer.reload_dataloaders_every_n_epochs: 1."
                )

    def state_dict(self, position: int) -> list[Mapping[str, Any]]:
        return list(self._saved_states or [feed.state(position) for feed in self.feeds_of("train")])

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._saved_states = states

    def close(self) -> None:
        for undo in self._undo.values():
            undo.close()

    def feed(self, loader: Any, split: str, index: int, twins: Twins | None = None) -> Feed:
        training, seed = split == "train", derive(self._run.seed, split, index)
        resume = self._stage.keys.data.resume
        settings = StreamSettings(seed=seed, shards=self._shards, resume=resume)
        if not is_transparent(loader):
            self._settings.refuse_for_opaque(loader, split)
            return StreamFeed(loader, training, settings, self._world, policy=None)
        configured = self._settings.apply(loader, split)
        shown, is_stream = configured.loader, isinstance(loader.dataset, IterableDataset)
        if training:
            self.batch_size = configured.batch_size
        policy = WorkerPolicy(keeps_workers=isinstance(loader, OwnLoader) and not is_stream, can_pin=self._can_pin)
        if is_stream:
            return StreamFeed(shown, training, settings, self._world, policy)

        batch_seed = derive(seed, self._stage.index, self._world.rank) if training else seed
        seeds = Seeds(order=seed, batches=batch_seed, twins=twins or Twins(self._first_states))
        world = self._world if self._shards else World()
        feed = IndexedFeed(
            shown, training, seeds, policy, world, keeps_batches_whole=configured.has_configs_batch_sampler
        )
        if feed.world.size > 1:  # As under Lightning, each rank's loader has its own share.
            name = "sampler" if shown.batch_sampler is None else "batch_sampler"
            feed.shown = altered(shown, **{name: RankBatches(getattr(shown, name), feed)})
        self._check_lengths(feed, split)
        return feed

    def _check_resume_key(self, streams: Sequence[StreamFeed]) -> None:
        resume = self._stage.keys.data.resume
        if resume != "auto" and not streams:
            notice(f"data.resume has no effect in stage {self._stage.name}: it is for streams, and there is none.")
        for stream in (feed.stream for feed in streams if resume == "state"):
            if not is_stateful(stream) and not is_stateful(iter(stream)):
                message = f"{type(stream).__name__} has no state_dict() and load_state_dict(). Add them, or use replay."
                raise self._stage.error(message, "data", "resume")

    def _check_lengths(self, feed: IndexedFeed, split: str) -> None:
        order = feed.order
        if length_of(feed.shown.dataset) == 0 or length_of(order.sampler) == 0:
            raise self._stage.error(f"the {split} data set is empty.", "data", split)
        if not feed.training:
            return
        if order.batches() == 0:
            unit = "samples" if order.batch_size else "batches"
            raise self._stage.error(
                f"the training set gives no whole batch to each of {feed.world.size} process(es): it has "
                f"{length_of(order.sampler)} {unit}. Lower batch_size, or unset drop_last.",
                "data",
                "batch_size",
            )
        if feed.world is not self._world and len(set(self._world.gather(order.batches()))) > 1:
            raise self._stage.error(
                "the loader gives the ranks unequal numbers of batches. Leave sharding to the engine.", "data"
            )
