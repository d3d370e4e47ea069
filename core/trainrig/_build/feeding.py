"""A stage's data: puts a feed behind each loader, and keeps their place."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainrig._base.terminal import notice
from trainrig._build.hardware import Hardware
from trainrig._build.kept_splits import KeptSplits
from trainrig._build.loaders import LoaderSettings, OwnLoader, altered, can_be_rebatched, is_transparent, rebatched
from trainrig._config.plan.plan import StagePlan
from trainrig._data.feed import Feed, Seek
from trainrig._data.global_batch import Cut, GlobalBatch, cannot_repeat
from trainrig._data.holders import holders_of_loader, sampler_key
from trainrig._data.indexed import IndexedFeed, RankBatches, Seeds
from trainrig._data.order import length_of
from trainrig._data.pool import WorkerWatch
from trainrig._data.shares import EVEN
from trainrig._data.splits import Splits
from trainrig._data.stream import StreamFeed, StreamSettings
from trainrig._data.stream_reader import Clock
from trainrig._data.workers import WorkerPolicy
from trainrig._lightning.patches import patched
from trainrig._ranks.world import World
from trainrig._registry.contracts import RunInfo
from trainrig._state.generators import FirstStates, PairedGenerators, parts_of
from trainrig._state.randomness import derive, seeded
from trainrig._state.walk import is_stateful
from trainrig._state.watch import Holder

_PASSES_BESIDE_A_STREAM = 1_000_000
_SETS_WITH_IDLE_WORKERS = 2


class StageData:
    def __init__(
        self,
        stage: StagePlan,
        run: RunInfo,
        roots: Sequence[Path],
        hardware: Hardware,
        model: torch.nn.Module,
        batch_size: int | None,
        first_states: FirstStates | None = None,
        kept_splits: KeptSplits | None = None,
    ) -> None:
        self._kept_splits = kept_splits
        self._stage, self._run, self._world = stage, run, hardware.world
        self._first_states = first_states or FirstStates()
        self._can_pin = hardware.device.name not in ("cpu", "mps") and torch.accelerator.is_available()
        self._settings = LoaderSettings(stage, run, roots, batch_size, self._can_pin, model)
        self._shards = not stage.turns_off("use_distributed_sampler")
        self._feeds: dict[str, list[Feed]] = {}
        self.loaders: dict[str, Sequence[Any]] = {}
        """By split, as the user gave them."""
        self._undo: dict[str, ExitStack] = {}
        self._splits = Splits(hardware.world, is_exact=stage.keys.data.resume != "inexact")
        self._clock: Clock | None = None
        self._fewest = 1
        self.is_divided = False
        """Whether the user's code divides its batch size among the processes. Only a resume on others shows it."""
        self.given_size: int | None = None
        """The batch size of the stage's first training loader, before it is cut."""
        self._step_at_epoch_start: int | None = None
        self._saved_states: Sequence[Mapping[str, Any]] | None = None
        self._lasting: list[object] | None = None
        """The iterables that are older than the training loaders, so that a reload may give them again."""
        self.workers = WorkerWatch()
        self.epochs_before = 0
        """Those of the earlier stages."""
        self._around_fetches: Callable[..., AbstractContextManager[object]] = lambda *parts: nullcontext()
        self.given_loader: Any = None
        """The config's training loader."""
        self.batch_size: int | None = None
        """The size of a training batch, unless a batch sampler or a custom loader fixes it."""
        self.global_batch: GlobalBatch | None = None
        self.cut: Cut | None = None
        """How the training loaders in use make up a step."""
        self.loads: Callable[[int, int], bool] | None = None
        """Which training batches this rank loads, if the ranks take turns."""

    def attach(self, clock: Clock, *, has_batch_norm: bool) -> None:
        """Before the feeds are made."""
        self._clock, self._fewest = clock, 2 if has_batch_norm else 1

    def spare(self) -> "StageData":
        """One that makes feeds of its own for the same loaders, and leaves this one as it is."""
        spare = copy.copy(self)
        spare._feeds, spare._undo, spare.loaders, spare._kept_splits = {}, {}, dict(self.loaders), None
        spare._splits, spare._first_states = Splits(self._world, is_exact=False), self._first_states.copy()
        spare.workers, spare._around_fetches = WorkerWatch(), lambda *parts: nullcontext()
        return spare

    def feeds_of(self, split: str) -> list[Feed]:
        return self._feeds.get(split, [])

    @property
    def samples_per_rank(self) -> int | None:
        feed = self.feeds_of("train")[0]
        if not isinstance(feed, IndexedFeed):
            return None
        samples = length_of(feed.order.sampler if feed.order.batch_size else feed.user_loader.dataset)
        return samples and samples // feed.world.size

    @contextmanager
    def batch_size_set_on(self, holder: Any) -> Iterator[None]:
        """Let a DataModule or LightningModule that has a `batch_size` see the one in use."""
        size, self._splits.holder = self._settings.batch_size, holder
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
        if self._kept_splits and self._splits.holder is not None:
            self._kept_splits.set_up(self._splits.holder)
        self._splits.before_request(epoch)
        if self._lasting is None:
            given = getattr(self.given_loader, "dataset", self.given_loader)
            held = parts_of(given, *getattr(self._splits.holder, "__dict__", {}).values())
            self._lasting = [each for each in held if isinstance(each, Iterable) and hasattr(each, "__dict__")]
        return seeded(self._run.seed if epoch == 0 else derive(self._run.seed, "loaders", epoch))

    def feeds(self, split: str, loaders: Sequence[Any]) -> list[Feed]:
        if split in self._undo:
            self._undo[split].close()
        undo, paired = self._undo.setdefault(split, ExitStack()), PairedGenerators(self._first_states)
        before, self.loaders[split] = self.feeds_of(split), loaders
        feeds = self._feeds[split] = [self.feed(loader, split, index, paired) for index, loader in enumerate(loaders)]
        for loader, feed in zip(loaders, feeds, strict=True):
            feed.around_first_fetches = self._around_fetches
            undo.callback(feed.close)
            if hasattr(feed.user_loader, "__dict__") and not hasattr(feed.user_loader, "loader"):
                undo.enter_context(patched(feed.user_loader, "loader", loader))
        if self._kept_splits:
            self._kept_splits.see(split, loaders)
        if split == "train":
            for feed in feeds:
                feed.group = feeds
            for old, new in zip(before, feeds, strict=False):
                if isinstance(old, StreamFeed) and isinstance(new, StreamFeed) and old.stream is new.stream:
                    new.go_on_from(old)
            self._check_stream_keys([feed for feed in feeds if isinstance(feed, StreamFeed)])
        return list(feeds)

    def begin_epoch(self, epoch: int, *, are_reloaded: bool) -> None:
        states, self._saved_states = self._saved_states, None if are_reloaded else self._saved_states
        self._step_at_epoch_start = self._clock.now()[1] if self._clock else None
        for index, feed in enumerate(self.feeds_of("train")):
            state = states[index] if states and index < len(states) else None
            is_same_stream = state is not None and state.get("lasts") == self._lasting_number(feed) != 0
            feed.begin_epoch(epoch, state if is_same_stream or not are_reloaded else None)

    def _lasting_number(self, feed: Feed) -> int:
        """Which of `_lasting` the feed reads, counted from 1, or else 0. Workers read copies, which a reload ends."""
        if not isinstance(feed, StreamFeed) or getattr(feed.user_loader, "num_workers", None):
            return 0
        return next((number for number, each in enumerate(self._lasting or (), 1) if each is feed.stream), 0)

    def reentering_epoch(self) -> AbstractContextManager[None]:
        """Its start hooks run again, and may seed the data by `global_step`."""
        assert self._clock is not None
        epoch = self._clock.now()[0]
        step = self._saved_states[0].get("step_at_epoch_start") if self._saved_states else None
        with nullcontext() if step is None else self._clock.set_to(epoch, step):
            self.begin_epoch(self.epochs_before + epoch, are_reloaded=False)
        return nullcontext() if step is None else self._clock.set_to(epoch, step)

    def starting_batches(self) -> AbstractContextManager[None]:
        return nullcontext()  # The stage's own loop calls `seek`.

    def holders(self) -> list[Holder]:
        found = []
        for split, index, feed in ((x, at, each) for x in ("train", "val") for at, each in enumerate(self.feeds_of(x))):
            if isinstance(feed, IndexedFeed):
                samplers = feed.samplers if split == "train" else []
                found += holders_of_loader(feed.user_loader, split, index, samplers)
        return found

    def replayed(self) -> set[int]:
        return {id(part) for split in ("train", "val") for feed in self.feeds_of(split) for part in feed.replayed()}

    def recorded(self) -> Collection[int]:
        return ()  # A feed saves the states of the generators that it starts from.

    def observe_fetches(self, around: Callable[..., AbstractContextManager[object]]) -> None:
        self._around_fetches = around

    def end_epoch(self) -> None:
        for feed in self.feeds_of("train"):
            feed.end_epoch()

    @property
    def has_uneven_steps(self) -> bool:
        return self._world.size > 1 or bool(self.cut and self.cut.span)

    @property
    def pace(self) -> Fraction:
        return self.cut.pace if self.cut else Fraction(1)

    def share(self, position: int) -> tuple[float, bool]:
        """The weight of this rank's training batch, and whether some rank's has been cut down to one sample."""
        feeds = self._feeds["train"]
        return feeds[0].weight(position), any(feed.share(position).has_lone_sample for feed in feeds)

    def filled(self, position: int) -> Fraction:
        feed, *others = self._feeds["train"]
        return Fraction(1) if others else feed.filled(position)

    def scale(self, position: int, *, is_needed: bool) -> float:
        """See `Feed.scale`. A step that is weighed by its samples needs none."""
        feeds = self._feeds["train"]
        if len(feeds) > 1:
            if self.pace != 1 and any(x.scale(position) != 1 or x.share(position) != EVEN for x in feeds):
                self.refuse_if_exact("one of its training loaders ends in a short step, whose batches would be others")
            return 1.0
        if (scale := feeds[0].scale(position) if is_needed else 1.0) is None:
            self.refuse_if_exact("one batch would hold samples of both a full batch and the epoch's short last one")
        return scale or 1.0

    def refuse_if_exact(self, cause: str) -> None:
        if self._stage.keys.data.resume != "inexact":
            assert self.global_batch is not None
            raise cannot_repeat(cause, self.global_batch.first_processes)

    def seek(self, epoch: int, position: int, cycles: bool) -> None:
        feeds, states, self._saved_states = self.feeds_of("train"), self._saved_states, None
        lengths = [feed.stated_length for feed in feeds]
        for index, (feed, length) in enumerate(zip(feeds, lengths, strict=True)):
            passes = None
            if cycles and length and len(feeds) > 1:
                passes = max(math.ceil(each / length) if each else _PASSES_BESIDE_A_STREAM for each in lengths)
            state = states[index] if states else None
            feed.seek(Seek(epoch=epoch, position=position, passes=passes, is_read_ahead=None in lengths, state=state))
            if isinstance(feed, IndexedFeed):
                self._check_equal_lengths(feed)

    def state_dict(self, position: int) -> list[Mapping[str, Any]]:
        if self._saved_states:
            return list(self._saved_states)
        states = [feed.state(position) | {"lasts": self._lasting_number(feed)} for feed in self.feeds_of("train")]
        if states:  # What belongs to no one feed is kept with the first.
            states[0] |= {"splits": self._splits.state_dict(), "step_at_epoch_start": self._step_at_epoch_start}
        return list(states)

    def load_state_dict(self, states: Sequence[Mapping[str, Any]], restored: Collection[str]) -> None:
        has_sampler = [any(x.startswith(sampler_key("train", at)) for x in restored) for at in range(len(states))]
        self._saved_states = [{**x, "has_sampler": has} for x, has in zip(states, has_sampler, strict=True)]
        self._splits.load_state_dict(states[0].get("splits") if states else None)

    def close(self) -> None:
        for undo in self._undo.values():
            undo.close()

    def feed(self, loader: Any, split: str, index: int, paired: PairedGenerators | None = None) -> Feed:
        training, seed = split == "train", derive(self._run.seed, split, index)
        keys = self._stage.keys.data
        settings = StreamSettings(
            seed=seed, shards=self._shards, is_sharded=keys.sharded, resume=keys.resume, clock=self._clock
        )
        sharers, is_first = World() if self.loads else self._world, training and index == 0
        if self.loads and training:
            self._refuse_for_turns(loader)
        if not is_transparent(loader):
            self._settings.refuse_for_opaque(loader, split)
            if is_first:
                self._cut(getattr(loader, "batch_size", None), can_rebatch=False)
            return StreamFeed(loader, training, replace(settings, cut=self._cut_of(split)), sharers, None, self.workers)
        configured = self._settings.apply(loader, split)
        user_loader, is_stream = configured.loader, isinstance(loader.dataset, IterableDataset)
        if training:
            self.batch_size = configured.batch_size
        if is_first and self.global_batch:
            size = self.batch_size or getattr(user_loader.batch_sampler, "batch_size", None)
            cut = self._cut(size, can_rebatch=self._has_one_loader and can_be_rebatched(configured))
            if cut and cut.batch_size and cut.batch_size != size:
                user_loader, self.batch_size = rebatched(user_loader, cut.batch_size), cut.batch_size
        policy = WorkerPolicy(
            keeps_workers=isinstance(loader, OwnLoader) and not is_stream,
            can_pin=self._can_pin,
            is_among_first=index < _SETS_WITH_IDLE_WORKERS,
        )
        if is_stream:
            return StreamFeed(
                user_loader, training, replace(settings, cut=self._cut_of(split)), sharers, policy, self.workers
            )

        # A batch's position means another batch on other processes, which must not draw the same random numbers.
        resized = [sharers.size] if self.global_batch and self.global_batch.is_resized else []
        batch_seed = derive(seed, self._stage.index, sharers.rank, *resized) if training else seed
        seeds = Seeds(order=seed, batches=batch_seed, paired=paired or PairedGenerators(self._first_states))
        world = self._world if self._shards else World()
        selection = self._splits.see(
            f"{split} {index}", user_loader.dataset, getattr(user_loader.batch_sampler, "sampler", None)
        )
        feed = IndexedFeed(
            user_loader,
            training,
            seeds,
            policy,
            self.workers,
            world,
            keeps_batches_whole=configured.has_configs_batch_sampler,
            fewest=self._fewest,
            is_exact=keys.resume != "inexact",
            cut=self._cut_of(split),
        )
        if self.loads:
            if feed.world is not world or feed.order.names_its_rank(self._world.size):
                raise self._cannot_take_turns(
                    f"the {split} loader gives each rank its own samples. Remove its sharding"
                )
            if feed.stated_length is None and training:
                raise self._cannot_take_turns("the sampler has no length. Give it a __len__")
            self._splits.align(selection)
            feed.take_turns(self.loads if training else None)
        if feed.world.size > 1:  # As under Lightning, each rank's loader has its own share.
            self._splits.align(selection)
            name = "sampler" if user_loader.batch_sampler is None else "batch_sampler"
            feed.user_loader = altered(user_loader, **{name: RankBatches(getattr(user_loader, name), feed)})
        self._check_lengths(feed, split)
        return feed

    @property
    def _has_one_loader(self) -> bool:
        return len(self.loaders["train"]) == 1

    def _cut(self, size: object, *, can_rebatch: bool) -> Cut | None:
        if self.global_batch:
            known, smallest = size if type(size) is int else None, self._fewest if can_rebatch else None
            if self.cut is None:
                self.given_size = known
                self.is_divided = self.global_batch.is_known_divided or self.global_batch.is_divided(known)
            self.cut = self.global_batch.cut(known, smallest, is_divided=self.is_divided)
            if type(self.cut.limit) is float and not self._has_one_loader:  # It would shorten a loader that cycles.
                self.refuse_if_exact("limit_train_batches is a fraction of several loaders")
                self.cut = replace(self.cut, limit=None)
        return self.cut

    def _cut_of(self, split: str) -> Cut | None:
        return self.cut if split == "train" else None

    def _refuse_for_turns(self, loader: Any) -> None:
        if not self._has_one_loader:
            raise self._cannot_take_turns("there are several training loaders. Join their data sets in one")
        if not is_transparent(loader) or isinstance(loader.dataset, IterableDataset):
            raise self._cannot_take_turns("a stream or a custom loader cannot skip batches. Use an indexed data set")

    def _cannot_take_turns(self, cause: str) -> Exception:
        return self._stage.error(f"this strategy's ranks take turns at the batches, but {cause}, or use ddp.", "data")

    def _check_stream_keys(self, streams: Sequence[StreamFeed]) -> None:
        resume = self._stage.keys.data.resume
        if resume in ("state", "replay") and not streams:
            notice(f"data.resume has no effect in stage {self._stage.name}: it is for streams, and there is none.")
        if self._stage.keys.data.sharded is not None and not streams:
            notice(f"data.sharded has no effect on the training data of stage {self._stage.name}: it is for streams.")
        for stream in (feed.stream for feed in streams if resume == "state"):
            if not is_stateful(stream) and not is_stateful(iter(stream)):
                message = f"{type(stream).__name__} has no state_dict() and load_state_dict(). Add them, or use replay."
                raise self._stage.error(message, "data", "resume")

    def _check_lengths(self, feed: IndexedFeed, split: str) -> None:
        order = feed.order
        if length_of(feed.user_loader.dataset) == 0 or length_of(order.sampler) == 0:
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
        self._check_equal_lengths(feed)

    def _check_equal_lengths(self, feed: IndexedFeed) -> None:
        if self.loads and len(set(self._world.gather(feed.fingerprint))) > 1:
            raise self._cannot_take_turns("the sampler gives each rank another order. Seed it alike on all")
        if feed.world is not self._world and len(set(self._world.gather(feed.length))) > 1:
            raise self._stage.error(
                "the loader gives the ranks unequal numbers of batches. Leave sharding to the engine.", "data"
            )
