"""The setting `sampler`, which takes the place of the order that a script's training loaders have."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from trainrig._build.construct import is_supplied
from trainrig._build.loaders import LoaderSettings, altered, is_transparent
from trainrig._data.order import length_of
from trainrig._lightning import slots
from trainrig._lightning.interception import intercepted
from trainrig._ranks.world import World
from trainrig._script.stage import Stage
from trainrig._state.randomness import derive, seeded


class ShardedSampler(Sampler[Any]):
    """A rank's part of a sampler's samples or batches. As in a DistributedSampler, the first ones fill a last round.

    A config's `Order` gives the ranks uneven shares instead, which the stock loops could not take.
    """

    def __init__(self, whole: Any, rank: int, ranks: int, seed: int, epochs_before: int) -> None:
        self.whole, self._rank, self._ranks, self._seed, self._epochs_before = whole, rank, ranks, seed, epochs_before
        self.epoch = 0

    @property
    def sampler(self) -> "ShardedSampler":
        """Where Lightning looks for a batch sampler's `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self._epochs_before + epoch
        if hasattr(self.whole, "set_epoch"):
            self.whole.set_epoch(self.epoch)

    def __len__(self) -> int:
        return math.ceil(len(self.whole) / self._ranks)

    def __iter__(self) -> Iterator[Any]:
        if self._ranks == 1 or length_of(self.whole) is None:
            yield from (round_[self._rank] for round_ in zip(*[iter(self.whole)] * self._ranks, strict=False))
            return
        with seeded(derive(self._seed, self.epoch)):  # Each rank has other random numbers, and all need one order.
            items = list(self.whole)
        padded = chain.from_iterable([items] * self._ranks)
        yield from islice(padded, self._rank, math.ceil(len(items) / self._ranks) * self._ranks, self._ranks)


class KeptOrders:
    """A sampler that reads the model cannot draw an epoch again once that has trained on, so its order is saved."""

    def __init__(self, saved: Mapping[int, Any] | None, undo: ExitStack) -> None:
        self._saved, self._undo = dict(saved or {}), undo
        self._orders: dict[int, tuple[int, Any]] = {}
        """For each training loader, an epoch and this rank's part of it."""
        self._requested_in, self._loaders = -1, 0

    def keep(self, share: ShardedSampler, requested_in: int) -> None:
        """The loaders that are requested in one epoch take the place of the earlier ones."""
        index = self._loaders if requested_in == self._requested_in else 0
        self._requested_in, self._loaders = requested_in, index + 1
        self._orders[index] = self._saved.pop(index, (-1, None))
        self._undo.enter_context(intercepted(share, "__iter__", partial(self._iterate, index, share)))

    def _iterate(self, index: int, share: ShardedSampler, draw: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if self._orders[index][0] != share.epoch:
            items = list(draw())
            self._orders[index] = share.epoch, torch.tensor(items) if set(map(type, items)) == {int} else items
        order = self._orders[index][1]
        yield from order.tolist() if isinstance(order, torch.Tensor) else order

    def state_dict(self) -> dict[int, Any]:
        return dict(self._orders)


def replacing_samplers(stage: Stage, orders: KeptOrders) -> AbstractContextManager[object]:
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
        share: Any = ShardedSampler(whole, world.rank, world.size, derive(session.info.seed, "order"), epochs_before)
        share.set_epoch(trainer.current_epoch)
        if (slot := plan.stages[0].sampler) and is_supplied(slot, "model") and length_of(whole) is not None:
            orders.keep(share, trainer.current_epoch)
        if configured.has_configs_batch_sampler:
            return altered(loader, batch_sampler=share, sampler=range(len(loader.dataset)))
        return altered(loader, sampler=share, batch_sampler=BatchSampler(share, loader.batch_size, loader.drop_last))

    return slots.preparing_training_loaders(trainer, with_sampler)
