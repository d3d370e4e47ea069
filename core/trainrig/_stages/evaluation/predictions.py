"""Collects the ranks' predictions, and settles how they are to be read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import Subset, default_collate
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._build.setup import StageSetup
from trainrig._data.feed import Feed
from trainrig._data.indexed import IndexedFeed
from trainrig._data.order import length_of
from trainrig._stages.evaluation.coincidence import other_rows, part_of
from trainrig._stages.evaluation.collected import Batch, Batches, Collected, join
from trainrig._stages.evaluation.columns import Columns, kept_from
from trainrig._stages.evaluation.rows import Ambiguous, NotPerSample, rows_in
from trainrig._stages.evaluation.spool import Spool
from trainrig._stages.evaluation.watcher import Watcher
from trainrig._trainer.reporting.loggers import Loggers

_BATCHES_AT_ONCE = 8


class Predictions(Watcher):
    def __init__(
        self, setup: StageSetup, loggers: Loggers, new_batches: Callable[[], Batches], columns: Columns
    ) -> None:
        """`new_batches` gives a place to keep batches: a list, or a spool."""
        super().__init__("predict", setup, loggers)
        self._new_batches, self._columns = new_batches, columns
        self._kept: dict[str, Any] = {}
        self._own: dict[int, Batches] = {}
        self.collected: list[Collected] = []
        """For each loader."""

    @override
    def before_prediction(self, loader_index: int, batch: Any) -> None:
        is_default = _has_default_batches(self._setup.data.feeds_of("predict")[loader_index])
        self._kept = {key: kept_from(batch, key, is_default_batch=is_default) for key in self._columns.keep}

    @override
    def batch_predicted(self, loader_index: int, batch: Any, output: Any) -> None:
        feed, batches = self._setup.data.feeds_of("predict")[loader_index], self._batches_of(loader_index)
        size = feed.batch_sizes[len(batches)]
        if size is None:  # A list's own length may count fields, so the batch is asked first.
            size = rows_in(batch) or len(output) if isinstance(output, list) else rows_in(output) or 1
        for key, values in self._kept.items():
            if len(values) != size:
                raise ConfigError(f"--keep: {key!r} has {len(values)} values for {size} samples. Give one for each.")
        if output is None and (self._columns.keep or self._columns.probabilities):
            raise ConfigError("predict_step returns nothing, so --keep and --probabilities have no rows to go with.")
        keeps_part = not batches and size > 1 and _has_default_batches(feed) and not isinstance(feed, IndexedFeed)
        resized = part_of(batch, other_rows(size)) if keeps_part else None
        batches.append(Batch(output, size, self._samples(feed, len(batches)), resized, self._kept))
        has_writer = any(isinstance(each, BasePredictionWriter) for each in self._setup.trainer.callbacks)
        if len(batches) == 1 and output is not None and not has_writer:  # Now, and not after hours of work.
            with per_sample_required(), suppress(Ambiguous):
                first = join([Batch(output, size)])
                self._columns.settled([first], are_all=False).arranged(first, self._kept)

    @override
    def predictions_done(self, predict: Callable[[int, Any], Any]) -> None:
        feeds = self._setup.data.feeds_of("predict")
        for index, feed in enumerate(feeds):
            with per_sample_required():
                columns = replace(self._columns, loader=index if len(feeds) > 1 else None)
                collected = self._from_all_ranks(self._batches_of(index), columns)
                if collected.has_output:
                    collected.find_order()
                    self._mention_sampler(collected, feed)
                    self._settle_doubts(collected, feed, partial(predict, index))
                    collected.settle_columns()
                else:
                    notice("predict_step returns nothing, so there are no predictions but those that callbacks wrote.")
            self.collected.append(collected)

    def _batches_of(self, loader_index: int) -> Batches:
        if loader_index not in self._own:
            self._own[loader_index] = self._new_batches()
        return self._own[loader_index]

    def _samples(self, feed: Feed, position: int) -> list[int] | range | None:
        if not isinstance(feed, IndexedFeed):
            return None
        indices, dataset = feed.batch_indices[position], feed.user_loader.dataset
        if not isinstance(indices, list) or set(map(type, indices)) != {int}:
            return None
        if not (feed.world is self._setup.world or self._setup.world.size == 1 or hasattr(feed.order.sampler, "rank")):
            # The user has given each rank a data set of its own.
            return [int(dataset.indices[each]) for each in indices] if isinstance(dataset, Subset) else None
        consecutive = range(indices[0], indices[0] + len(indices))
        return consecutive if indices == list(consecutive) else indices

    def _from_all_ranks(self, own: Batches, columns: Columns) -> Collected:
        world = self._setup.world
        collected = Collected(own if world.size == 1 else self._new_batches(), columns)
        # Only rank 0 writes a file, and each rank returns what is in memory.
        keeps = world.size > 1 and (world.is_rank_zero or not isinstance(own, Spool))
        batches = iter(own)
        while True:
            ranks = world.gather(list(islice(batches, _BATCHES_AT_ONCE)))
            if not any(ranks):
                return collected
            # The ranks' nth batches, in the order of the ranks, are consecutive in what the sampler gave.
            for batch in (each for step in zip_longest(*ranks) for each in step if each is not None):
                collected.see(batch)
                if keeps:
                    collected.batches.append(batch)

    def _mention_sampler(self, collected: Collected, feed: Feed) -> None:
        if not collected.knows_samples:
            return
        distinct, total = collected.rows, length_of(feed.user_loader.dataset) or 0
        if distinct < collected.count:
            notice("The sampler gives some samples more than once. Each has one row, its first prediction.")
        if distinct < total and self._setup.stage.keys.trainer.get("limit_predict_batches") is None:
            notice(f"The sampler gives {distinct} of {total} samples, so only those have rows.")

    def _settle_doubts(self, collected: Collected, feed: Feed, predict: Callable[[Any], Any]) -> None:
        if not collected.doubts:
            return
        doubt = min(collected.doubts, key=lambda each: each.is_faint)
        rows = other_rows(max(each.size for each in collected.witnesses))
        probe = _probe(collected.witnesses, feed, rows)
        if probe is None:
            if doubt.is_faint:
                return
            fix = "Return a dict, or use" if doubt.is_about_reading else "Use"
            raise NotPerSample(f"{doubt.reason}. {fix} another data.eval_batch_size")
        try:
            telling = Batch(predict(probe), len(rows))
        except Exception as error:
            error.add_note(f"The engine ran a batch of {len(rows)} samples, because {doubt.reason}.")
            raise
        join([*collected.witnesses, telling])  # This raises unless the probe's output is as long as its batch, too.
        if doubt.is_about_reading:
            collected.witnesses.append(telling)


def _has_default_batches(feed: Feed) -> bool:
    return getattr(feed.user_loader, "collate_fn", None) is default_collate


def _probe(witnesses: list[Batch], feed: Feed, rows: list[int]) -> Any:
    """A batch of another size than the others, or None where the loader cannot give one."""
    if not isinstance(feed, IndexedFeed):
        return next((each.resized for each in witnesses if each.resized is not None), None)
    candidates = chain(feed.batch_indices, (each.samples for each in witnesses))  # This rank may have had no batch.
    indices = next((each for each in candidates if isinstance(each, list | range) and len(each) > 1), None)
    return feed.fetch([indices[row] for row in rows]) if indices else None


@contextmanager
def per_sample_required() -> Iterator[None]:
    try:
        yield
    except NotPerSample as problem:
        raise ConfigError(
            f"predict_step does not give one prediction for each sample: {problem}. Give each part of its result the "
            "batch as its first dimension, or write other shapes with a BasePredictionWriter and return None."
        ) from None
