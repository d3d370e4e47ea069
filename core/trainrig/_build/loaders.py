"""Applies a stage's data settings to a loader. The result is a real loader, of the user's own class."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from trainrig._base.terminal import notice
from trainrig._build.construct import build, is_supplied
from trainrig._build.picks import picked_by_sampler
from trainrig._config.plan.plan import StagePlan
from trainrig._data.indexed import is_plain_batch_sampler
from trainrig._data.labels import categories_of, labels_of
from trainrig._data.order import length_of, yields_batches
from trainrig._registry.contracts import RunInfo
from trainrig._state.randomness import derive

DEFAULT_BATCH_SIZE = 32


class OwnLoader(data.DataLoader[Any]):
    """The loader for a bare data set of the config's `data` section."""


@dataclass(frozen=True)
class Configured:
    loader: data.DataLoader[Any]
    """The user's own object if no setting applies to it, and otherwise a copy."""
    batch_size: int | None
    """None where a batch sampler decides it alone."""
    has_configs_batch_sampler: bool = False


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


def is_transparent(loader: Any) -> bool:
    """Whether a loader iterates as torch's own does, so that the engine can do it in its stead."""
    kind = type(loader)
    return isinstance(loader, data.DataLoader) and any(
        kind.__iter__ is known.__iter__ and kind._get_iterator is known._get_iterator
        for known in (data.DataLoader, StatefulDataLoader)
    )


def altered(loader: data.DataLoader[Any], **attributes: Any) -> data.DataLoader[Any]:
    """A copy, since torch lets nobody set these and a subclass's constructor may take anything."""
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed


def can_be_rebatched(configured: Configured) -> bool:
    """A stream's place is counted in batches, and a batch sampler's batches stay whole."""
    loader = configured.loader
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    return is_plain_batch_sampler(loader.batch_sampler) and not (is_stream or configured.has_configs_batch_sampler)


def rebatched(loader: Any, size: int) -> data.DataLoader[Any]:
    grouping = data.BatchSampler(loader.batch_sampler.sampler, size, loader.batch_sampler.drop_last)
    return altered(loader, batch_sampler=grouping, batch_size=size)


class LoaderSettings:
    def __init__(
        self,
        stage: StagePlan,
        run: RunInfo,
        roots: Sequence[Path],
        batch_size: int | None,
        can_pin: bool,
        model: torch.nn.Module,
    ) -> None:
        self._model = model
        self._stage, self._run, self._roots, self._keys, self._can_pin = stage, run, roots, stage.keys.data, can_pin
        self.batch_size = batch_size or self._keys.batch_size
        self._collate = build(stage.collate, roots) if stage.collate else None
        self._train_collate = build(stage.train_collate, roots) if stage.train_collate else self._collate

    def apply(self, loader: data.DataLoader[Any], split: str) -> Configured:
        keys, training = self._keys, split == "train"
        changes: dict[str, Any] = {}
        if (collate := self._train_collate if training else self._collate) is not None:
            changes["collate_fn"] = collate
        if keys.num_workers not in (None, loader.num_workers):
            changes["num_workers"] = keys.num_workers
            changes["prefetch_factor"] = (loader.prefetch_factor or 2) if keys.num_workers else None
        if isinstance(loader, OwnLoader) and self._can_pin:
            changes["pin_memory"] = True
        has_new_order = training and (self._stage.sampler or keys.shuffle is not None)
        if has_new_order and (picked := picked_by_sampler(loader)) is not None:
            changes["dataset"] = data.Subset(loader.dataset, picked)  # The other samples may be held out.
        batching, batch_size = self._batching(loader, changes.get("dataset", loader.dataset), split)
        changes |= batching
        is_configs = training and self._stage.sampler is not None and batching.get("batch_size", 1) is None
        return Configured(altered(loader, **changes) if changes else loader, batch_size, is_configs)

    def refuse_for_opaque(self, loader: Any, split: str) -> None:
        """None of the settings can reach into a loader that iterates in a way of its own."""
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            message = f"{split}_dataloader() gives a {type(loader).__name__}, where a DataLoader is needed."
            raise self._stage.error(message, "data")
        training = split == "train"
        own = ["train_collate", "drop_last", "shuffle"] if training else ["eval_batch_size"]
        unusable: list[tuple[str, ...]] = [("sampler",)] if training and self._stage.keys.sampler else []
        unusable += [("data", key) for key in ("num_workers", "collate", *own) if getattr(self._keys, key) is not None]
        if self.batch_size and getattr(loader, "batch_size", None) != self.batch_size:
            unusable.append(("data", "batch_size"))
        if unusable:
            raise self._stage.error(f"this cannot be applied to a {type(loader).__name__}. Set it there.", *unusable[0])

    def _batching(self, loader: Any, dataset: Any, split: str) -> tuple[dict[str, Any], int | None]:
        """The attributes that change how batches are drawn, and the batch size that results."""
        keys, training = self._keys, split == "train"
        wanted = self.batch_size if training else keys.eval_batch_size or self.batch_size
        grouping = loader.batch_sampler
        is_plain = is_plain_batch_sampler(grouping)
        before = (grouping.sampler, grouping.batch_size, grouping.drop_last) if is_plain else (None, None, False)
        sampler: Any
        sampler, size, drop_last = before
        size = size and (wanted or size)
        if training and keys.drop_last is not None:
            drop_last = keys.drop_last
        elif split == "predict":
            drop_last = False  # Every sample gets a prediction.

        if isinstance(dataset, data.IterableDataset):
            if training and (self._stage.keys.sampler or keys.shuffle):
                key = ("sampler",) if self._stage.keys.sampler else ("data", "shuffle")
                raise self._stage.error("an iterable data set decides its own order. Remove this.", *key)
            if size is None:
                self._mention_unused(dataset, split, wanted, ["drop_last"] if keys.drop_last else [])
        elif training and self._stage.sampler:
            size = size or wanted or DEFAULT_BATCH_SIZE
            sampler, took_size = self._sampler(dataset, size)
            if yields_batches(sampler):
                self._mention_unused(sampler, split, None if took_size else wanted)
                return {"batch_sampler": sampler, "batch_size": None, "drop_last": False}, size if took_size else None
        elif size is None:
            self._mention_unused(loader.sampler if grouping is None else grouping, split, wanted)
        elif self._stage.keys.trainer.get("overfit_batches"):  # The same batches in every epoch.
            sampler = data.SequentialSampler(dataset)
        elif training and keys.shuffle is not None:
            sampler = (data.RandomSampler if keys.shuffle else data.SequentialSampler)(dataset)
        elif split == "predict" and type(sampler) is data.RandomSampler:
            sampler = data.SequentialSampler(dataset)

        if size is None or (sampler is before[0] and (size, drop_last) == before[1:]):
            return {}, size
        grouping = data.BatchSampler(sampler, size, drop_last)
        return {"batch_sampler": grouping, "sampler": sampler, "batch_size": size, "drop_last": drop_last}, size

    def _sampler(self, dataset: Any, batch_size: int) -> tuple[Any, bool]:
        """The config's sampler, and whether it took the batch size."""
        slot = self._stage.sampler
        assert slot is not None
        sampler = build(
            slot,
            self._roots,
            run=lambda: self._run,
            dataset=lambda: dataset,
            data_source=lambda: dataset,
            labels=lambda: labels_of(dataset),
            label2category=lambda: categories_of(dataset),
            batch_size=lambda: batch_size,
            model=lambda: self._model,
            generator=lambda: torch.Generator().manual_seed(derive(self._run.seed, "sampler")),
        )
        return sampler, is_supplied(slot, "batch_size")

    def _mention_unused(
        self, maker: Any, split: str, wanted: int | None, refused: Sequence[str] = ("drop_last", "shuffle")
    ) -> None:
        """For a sampler or a stream that gives whole batches, which the `data` keys cannot change."""
        name, training = type(maker).__name__, split == "train"
        for key in refused if training else ():
            if getattr(self._keys, key) is not None:
                raise self._stage.error(f"{name} makes the batches itself. Remove {key}.", "data", key)
        if not wanted or wanted == getattr(maker, "batch_size", None):
            return
        if training:
            notice(f"{name} sets the size of the training batches, so data.batch_size is for evaluation only.")
        elif self._keys.eval_batch_size:
            notice(f"{name} sets the size of the {split} batches, so data.eval_batch_size does not apply to them.")
