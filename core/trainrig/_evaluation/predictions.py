"""Collects the ranks' predictions, and puts them in the data set's order."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

from lightning.pytorch.callbacks import BasePredictionWriter
from PIL import Image
from torch.utils.data import Subset, default_collate
from typing_extensions import override

from trainrig._build.setup import StageSetup
from trainrig._data.feed import Feed
from trainrig._data.indexed import IndexedFeed
from trainrig._errors import ConfigError
from trainrig._evaluation.coincidence import Doubt, doubt_about, other_rows, part_of
from trainrig._evaluation.rows import Ambiguous, NotPerSample, PerLoader, joined, rows_in, taken
from trainrig._lightning.observer import Observer
from trainrig._reporting.loggers import Loggers
from trainrig._terminal import notice


class _Batch(NamedTuple):
    output: Any
    size: int
    samples: list[int] | None
    """Their places in the data set, where that is known."""
    resized: Any = None
    """For the first batch of a stream, which cannot be read again: some of its samples, as a batch."""


class Predictions(Observer):
    def __init__(self, setup: StageSetup, loggers: Loggers) -> None:
        self._setup, self._loggers = setup, loggers
        self._batches: dict[int, list[_Batch]] = {}
        self.result: Any = []

    @override
    def log_image(self, name: str, image: Image.Image) -> None:
        self._loggers.log_image(name, image)

    @override
    def batch_predicted(self, loader_index: int, batch: Any, output: Any) -> None:
        feed, batches = self._setup.data.feeds_of("predict")[loader_index], self._batches.setdefault(loader_index, [])
        size = feed.batch_sizes[len(batches)]
        if size is None:  # A list's own length may count fields, so the batch is asked first.
            size = rows_in(batch) or len(output) if isinstance(output, list) else rows_in(output) or 1
        is_default_batch = getattr(feed.shown, "collate_fn", None) is default_collate
        keeps_part = not batches and size > 1 and is_default_batch and not isinstance(feed, IndexedFeed)
        resized = part_of(batch, other_rows(size)) if keeps_part else None
        batches.append(_Batch(output, size, self._samples(feed, len(batches)), resized))
        has_writer = any(isinstance(each, BasePredictionWriter) for each in self._setup.trainer.callbacks)
        if len(batches) == 1 and output is not None and not has_writer:  # Now, and not after hours of work.
            try:
                joined([output], [size])
            except Ambiguous:
                return
            except NotPerSample as problem:
                raise _refusal(problem) from None

    @override
    def predictions_done(self, predict: Callable[[int, Any], Any]) -> None:
        results = []
        for index, feed in enumerate(self._setup.data.feeds_of("predict")):
            ranks = self._setup.world.gather(self._batches.get(index, []))
            # The ranks' nth batches, in the order of the ranks, are consecutive in what the sampler gave.
            batches = [each for step in zip_longest(*ranks) for each in step if each is not None]
            try:
                results.append(self._in_order(batches, feed, lambda batch, index=index: predict(index, batch)))  # type: ignore[misc]
            except NotPerSample as problem:
                raise _refusal(problem) from None
        self.result = results[0] if len(results) == 1 else PerLoader(results)

    def _samples(self, feed: Feed, position: int) -> list[int] | None:
        if not isinstance(feed, IndexedFeed):
            return None
        indices, dataset = feed.batch_indices[position], feed.shown.dataset
        if not isinstance(indices, list) or not all(type(each) is int for each in indices):
            return None
        if feed.world is self._setup.world or self._setup.world.size == 1 or hasattr(feed.order.sampler, "rank"):
            return indices
        # The user has given each rank a data set of its own.
        return [int(dataset.indices[each]) for each in indices] if isinstance(dataset, Subset) else None

    def _in_order(self, batches: list[_Batch], feed: Feed, predict: Callable[[Any], Any]) -> Any:
        outputs, sizes = [each.output for each in batches], [each.size for each in batches]
        if all(each is None for each in outputs):
            notice("predict_step returns nothing, so there are no predictions but those that callbacks wrote.")
            return []
        rows = self._rows(batches, feed)
        try:
            found, doubt = joined(outputs, sizes), doubt_about(outputs, sizes)
        except Ambiguous as where:
            found, doubt = None, Doubt(f"{where} has as many items as the batch has samples, and so has each item")
        if doubt is None:
            return taken(found, rows)
        rows_of_probe = other_rows(max(sizes))
        probe = self._probe(batches, feed, rows_of_probe)
        if probe is None and doubt.is_faint:
            return taken(found, rows)
        if probe is None:
            fix = "Return a dict, or use" if found is None else "Use"
            raise NotPerSample(f"{doubt.reason}. {fix} another data.eval_batch_size")
        try:
            output = predict(probe)
        except Exception as error:
            error.add_note(f"The engine ran a batch of {len(rows_of_probe)} samples, because {doubt.reason}.")
            raise
        if found is None:
            return taken(joined([*outputs, output], [*sizes, len(rows_of_probe)]), rows)
        # This raises unless the probe's output is as long as its batch, too.
        joined([outputs[sizes.index(max(sizes))], output], [max(sizes), len(rows_of_probe)])
        return taken(found, rows)

    def _probe(self, batches: list[_Batch], feed: Feed, rows: list[int]) -> Any:
        """A batch of another size than the others, or None where the loader cannot give one."""
        if not isinstance(feed, IndexedFeed):
            return next((each.resized for each in batches if each.resized is not None), None)
        candidates = (*feed.batch_indices, *(each.samples for each in batches))  # This rank may have had no batch.
        indices = next((each for each in candidates if isinstance(each, list) and len(each) > 1), None)
        return feed.fetch([indices[row] for row in rows]) if indices else None

    def _rows(self, batches: list[_Batch], feed: Feed) -> list[int]:
        """For each sample in the data set's order, its place among the outputs."""
        if any(each.samples is None for each in batches):
            return list(range(sum(each.size for each in batches)))
        drawn = [sample for each in batches for sample in each.samples or ()]
        first_row: dict[int, int] = {}
        for row, sample in enumerate(drawn):
            first_row.setdefault(sample, row)
        if len(first_row) < len(drawn):
            notice("The sampler gives some samples more than once. Each has one row, its first prediction.")
        is_limited = self._setup.stage.keys.trainer.get("limit_predict_batches") is not None
        if len(first_row) < len(feed.shown.dataset) and not is_limited:
            notice(f"The sampler gives {len(first_row)} of {len(feed.shown.dataset)} samples, so only those have rows.")
        return [first_row[sample] for sample in sorted(first_row)]


def _refusal(problem: Exception) -> ConfigError:
    return ConfigError(
        f"predict_step does not give one prediction for each sample: {problem}. Give each part of its result the "
        "batch as its first dimension, or write other shapes with a BasePredictionWriter and return None."
    )
