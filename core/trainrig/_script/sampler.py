"""The setting `sampler`, which takes the place of the order that a script's training loaders have."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from trainrig._build.loaders import LoaderSettings, altered, is_transparent
from trainrig._data.order import length_of
from trainrig._lightning import slots
from trainrig._ranks.world import World
from trainrig._script.stage import Stage
from trainrig._state.randomness import derive, seeded


class Share(Sampler[Any]):
    """A rank's part of a sampler's samples or batches. As in a DistributedSampler, the first ones fill a last round."""

    def __init__(self, whole: Any, rank: int, ranks: int, seed: int, epochs_before: int) -> None:
        self.whole, self._rank, self._ranks, self._seed, self._epochs_before = whole, rank, ranks, seed, epochs_before
        self._epoch = 0

    @property
    def sampler(self) -> "Share":
        """Where Lightning looks for a batch sampler's `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self._epoch = self._epochs_before + epoch
        if hasattr(self.whole, "set_epoch"):
            self.whole.set_epoch(self._epoch)

    def __len__(self) -> int:
        return math.ceil(len(self.whole) / self._ranks)

    def __iter__(self) -> Iterator[Any]:
        if self._ranks == 1 or length_of(self.whole) is None:
            yield from (round_[self._rank] for round_ in zip(*[iter(self.whole)] * self._ranks, strict=False))
            return
        with seeded(derive(self._seed, self._epoch)):  # Each rank has other random numbers, and all need one order.
            items = list(self.whole)
        padded = chain.from_iterable([items] * self._ranks)
        yield from islice(padded, self._rank, math.ceil(len(items) / self._ranks) * self._ranks, self._ranks)


def replacing_samplers(stage: Stage) -> AbstractContextManager[object]:
    session, trainer, plan = stage.session, stage.trainer, stage.run.plan
    if vars(trainer)["overfit_batches"]:
        raise plan.error("the script's overfit_batches needs the same batches in every epoch. Remove one.", "sampler")
    settings = LoaderSettings(plan.stages[0], session.info, plan.roots, None, can_pin=False, model=stage.module)
    epochs_before = sum(each.epochs for each in session.record.stages[: stage.index])

    def with_sampler(loader: Any) -> DataLoader[Any]:
        if not is_transparent(loader):
            settings.refuse_for_opaque(loader, "train")
        is_sharded = slots.shards_loaders(trainer) or isinstance(loader.sampler, DistributedSampler)
        world, configured = stage.world if is_sharded else World(), settings.apply(loader, "train")
        loader = configured.loader
        whole = loader.batch_sampler if configured.has_configs_batch_sampler else loader.sampler
        share: Any = Share(whole, world.rank, world.size, derive(session.info.seed, "order"), epochs_before)
        share.set_epoch(trainer.current_epoch)
        if configured.has_configs_batch_sampler:
            return altered(loader, batch_sampler=share, sampler=range(len(loader.dataset)))
        return altered(loader, sampler=share, batch_sampler=BatchSampler(share, loader.batch_size, loader.drop_last))

    return slots.preparing_training_loaders(trainer, with_sampler)
