"""Puts feeds under Lightning's loops, where users' code does not come across them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource, _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from typing_extensions import override

from trainrig._lightning.fillers import batch_norms_in
from trainrig._lightning.trainer import ObservedTrainer


class DataConnector(_DataConnector):
    trainer: ObservedTrainer

    @override
    def prepare_data(self) -> None:
        super().prepare_data()
        if not self.trainer.is_in_nested_run:
            self.trainer.stage_setup.data_prepared()


class _Clock:
    """Shows a stream that is read again the `current_epoch` and `global_step` that it saw the first time."""

    def __init__(self, trainer: ObservedTrainer) -> None:
        self._trainer = trainer

    def now(self) -> tuple[int, int]:
        return self._trainer.current_epoch, self._trainer.global_step

    @contextmanager
    def set_to(self, epoch: int, step: int) -> Iterator[None]:
        loop = self._trainer.epoch_loop
        epochs: Any = self._trainer.fit_loop.epoch_progress.current
        steps: Any = loop.manual_optimization.optim_step_progress.total
        if self._trainer.lightning_module.automatic_optimization:
            steps = loop.automatic_optimization.optim_progress.optimizer.step.total
        before = epochs.processed, epochs.completed, steps.completed
        epochs.processed, epochs.completed, steps.completed = epoch, epoch, step
        try:
            yield
        finally:
            epochs.processed, epochs.completed, steps.completed = before


def batch_limits(combined: CombinedLoader, stage: RunningStage, limit: int | float) -> list[int | float]:
    """How many batches to take from each loader, by its length now. Lightning asks only when it gets the loader."""
    lengths = [feed.stated_length if stage == RunningStage.TRAINING else feed.length for feed in combined.flattened]
    return [_parse_num_batches(stage, math.inf if length is None else length, limit) for length in lengths]


class _FeedSource(_DataLoaderSource):
    def __init__(self, source: _DataLoaderSource, trainer: ObservedTrainer) -> None:
        super().__init__(source.instance, source.name)
        self._trainer = trainer

    @override
    def dataloader(self) -> CombinedLoader:
        split, setup = self.name.removesuffix("_dataloader"), self._trainer.stage_setup
        setup.data.attach(_Clock(self._trainer), has_batch_norm=bool(batch_norms_in(self._trainer.lightning_module)))
        with setup.requesting_loaders(last_reload_epoch(self._trainer)):
            loaders = super().dataloader()
            if isinstance(loaders, CombinedLoader):  # The user may keep theirs, so it is not changed.
                combined = CombinedLoader(loaders.iterables, loaders._mode)
            else:
                combined = CombinedLoader(loaders, "max_size_cycle" if split == "train" else "sequential")
            combined.flattened = setup.feeds(split, combined.flattened)
        return combined


@contextmanager
def feeding(loop: Any) -> Iterator[None]:
    """Only while a loop sets its data up: libraries also ask `_data_source` for a loader of their own to read."""
    source = loop._data_source
    loop._data_source = _FeedSource(source, loop.trainer)
    try:
        yield
    finally:
        loop._data_source = source


def last_reload_epoch(trainer: ObservedTrainer) -> int:
    """The epoch in which an unbroken run would have built the loaders that are in use now."""
    every = trainer.reload_dataloaders_every_n_epochs
    return trainer.current_epoch // every * every if every and trainer.state.fn == "fit" else 0
