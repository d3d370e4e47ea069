"""One loader's predictions, read back whole or in parts, with a row for each sample."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainrig._stages.evaluation.coincidence import Doubt, doubts_about
from trainrig._stages.evaluation.columns import Columns
from trainrig._stages.evaluation.rows import Ambiguous, concatenated, joined, taken
from trainrig._stages.evaluation.spool import Spool


class Batch(NamedTuple):
    output: Any
    size: int
    samples: list[int] | range | None = None
    """Their places in the data set, where that is known."""
    resized: Any = None
    """For the first batch of a stream, which cannot be read again: some of its samples, as a batch."""
    kept: Mapping[str, Any] = {}
    """The batch's own values for `--keep`."""


Batches = list[Batch] | Spool[Batch]


class Collected:
    """Takes the batches in the sampler's order.

    How an output is to be read may show only beside other batches: one that has another size, or other values. A few
    such witnesses are kept, and each part is joined together with them, so that all parts are read alike.
    """

    def __init__(self, batches: Batches, columns: Columns) -> None:
        self.columns = columns
        self.batches = batches
        """Whoever calls `see` puts them here."""
        self.witnesses: list[Batch] = []
        self.doubts: list[Doubt] = []
        self.count = 0
        self.has_output = False
        self.knows_samples = True
        self.order: np.ndarray[Any, Any] | None = None
        """For each sample in the data set's order, its place among the rows. None where the two are the same."""
        self._is_in_order, self._last_sample = True, -1

    @property
    def rows(self) -> int:
        """How many samples have a prediction."""
        if not self.has_output:
            return 0
        return self.count if self.order is None else len(self.order)

    def see(self, batch: Batch) -> None:
        self.count += batch.size
        self.has_output |= batch.output is not None
        if not batch.samples:
            self.knows_samples = False
        elif self._is_in_order:
            is_rising = isinstance(batch.samples, range) or all(a < b for a, b in pairwise(batch.samples))
            self._is_in_order, self._last_sample = is_rising and batch.samples[0] > self._last_sample, batch.samples[-1]
        if batch.output is not None:
            self._consider(batch)

    def find_order(self) -> None:
        if self.knows_samples and not self._is_in_order:
            drawn = array("q")
            for batch in self.batches:
                drawn.extend(batch.samples or ())
            self.order = np.unique(drawn, return_index=True)[1]

    def settle_columns(self) -> None:
        self.columns = self.columns.settled(map(self._joined, self._batches_in_parts()))

    def whole(self) -> Any:
        """In the data set's order."""
        if not self.has_output:
            return []
        found = self._arranged(list(self.batches))
        return found if self.order is None else taken(found, self.order.tolist())

    def parts(self) -> Iterator[Any]:
        """In the sampler's order."""
        if self.has_output:
            yield from map(self._arranged, self._batches_in_parts())

    def in_order(self, rows: Iterable[bytes], folder: Path) -> Iterator[bytes]:
        """From the sampler's order to the data set's, through a file in that folder."""
        if self.order is None:
            yield from rows
            return
        with tempfile.TemporaryFile(dir=folder) as file:
            starts = array("q", [0])
            for row in rows:
                starts.append(starts[-1] + file.write(row))
            for place in self.order:
                file.seek(starts[place])
                yield file.read(starts[place + 1] - starts[place])

    def _batches_in_parts(self) -> Iterable[list[Batch]]:
        return self.batches.parts() if isinstance(self.batches, Spool) else [self.batches]

    def _arranged(self, batches: list[Batch]) -> Any:
        kept = {key: concatenated([each.kept[key] for each in batches]) for key in self.columns.keep}
        return self.columns.arranged(self._joined(batches), kept)

    def _joined(self, batches: list[Batch]) -> Any:
        return taken(join([*batches, *self.witnesses]), range(sum(each.size for each in batches)))

    def _consider(self, batch: Batch) -> None:
        sizes = [each.size for each in self.witnesses if each.size > 1]
        is_first = not self.witnesses or (batch.size > 1 and len(sizes) < 2)
        is_other_size = batch.size > 1 and batch.size not in sizes and len(set(sizes)) < 2
        if is_first or is_other_size or self.doubts:
            doubts = _doubts([*self.witnesses, batch])
            if is_first or is_other_size or doubts != self.doubts:
                self.witnesses.append(batch)
                self.doubts = doubts


def join(batches: list[Batch]) -> Any:
    return joined([each.output for each in batches], [each.size for each in batches])


def _doubts(batches: list[Batch]) -> list[Doubt]:
    try:
        join(batches)
    except Ambiguous as where:
        reason = f"{where} has as many items as the batch has samples, and so has each item"
        return [Doubt(reason, is_about_reading=True)]
    return doubts_about([each.output for each in batches], [each.size for each in batches])
