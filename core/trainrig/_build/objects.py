"""What the stages of a run share: the plan, the hardware, the model, the data sets and the store."""

import copy
import gc
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import Dataset, IterableDataset

from trainrig._build.base_weights import Digest
from trainrig._build.construct import build
from trainrig._build.hardware import Hardware
from trainrig._build.kept_splits import KeptSplits, settings_of
from trainrig._build.loaders import as_loader
from trainrig._build.optimizer import optimizer_slot
from trainrig._build.plain import PlainModule
from trainrig._build.precision import widen_trained_weights
from trainrig._checkpoints.store import CheckpointStore
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._config.runs.components import Placed
from trainrig._config.tree import Live
from trainrig._data.drawn_splits import DrawnSplits
from trainrig._registry.imports import load
from trainrig._registry.old_package import IMPORTED_FIRST, is_from_old_package
from trainrig._state.generators import FirstStates
from trainrig._state.layers import InitialModuleState
from trainrig._state.randomness import derive, seed_everything, seeded, undisturbed
from trainrig._state.watch import Watch, holders_of_modules, tensors_of


def _build_model(plan: Plan, hardware: Hardware, seed: int, *, throwaway: bool) -> torch.nn.Module:
    strategy, construct = hardware.strategy, partial(build, plan.model, plan.roots)
    if strategy.component and strategy.component.construct:
        construct = partial(load(strategy.component.construct), construct, strategy.options)
    seed_everything(seed)
    model: torch.nn.Module = construct()
    if is_from_old_package(type(model)):
        raise plan.model.origin.error(f"the Trainer cannot run {type(model).__name__}. {IMPORTED_FIRST}")
    is_users_own = isinstance(plan.model.target, Live) and plan.model.target.value is model
    model = copy.deepcopy(model) if throwaway and is_users_own else model
    widen_trained_weights(model, plan)
    return model


class RunObjects:
    def __init__(
        self, plan: Plan, hardware: Hardware, seed: int, store: CheckpointStore, *, throwaway: bool = False
    ) -> None:
        """With `throwaway`, a live model is copied, so that the user's own is left as it is."""
        self.plan, self.hardware, self.seed, self.store = plan, hardware, seed, store
        self.device = hardware.torch_device
        self.model = _build_model(plan, hardware, seed, throwaway=throwaway or hardware.shards)
        self._note_model()
        self.base: dict[str, Digest] = {}
        """For `trained_only`: the tensors that are as the config builds them, as far as is known."""
        self.first_states = FirstStates()
        self.kept_splits: KeptSplits | None = None
        """None in a rehearsal or a trial."""
        self._handed_out: set[str] = set()
        """The data sets whose split has been put back already."""
        self._datasets: dict[str, Any] = {}
        self._built_ahead: dict[tuple[int, str], Any] = {}

    def slots_in_use(self) -> list[Placed]:
        """With the strategy and the optimizers that the engine has chosen."""
        found = self.plan.placed_slots() + ([] if self.plan.strategy else [(None, "strategy", self.hardware.strategy)])
        for stage in self.plan.stages:
            if stage.optimizer is None and (default := optimizer_slot(self.plan, stage, self.model)):
                found.append((stage.name, "optimizer", default))
        return found

    def keep_splits(self, stage: StagePlan, saved: Mapping[str, Any], job: str, *, is_resumed: bool = False) -> None:
        """From now on, a split that has no seed is the one that the run has drawn before."""

        def new_holder() -> Any:
            with undisturbed(self.hardware.device, self.hardware.index):
                return self.data_module(stage) or _build_model(self.plan, self.hardware, self.seed, throwaway=True)

        draws = DrawnSplits(saved, self.hardware.world, stage.index, job, is_resumed=is_resumed)
        self.kept_splits = KeptSplits(draws, stage, self._model_settings, self.plan.roots, self.seed, new_holder)

    @cached_property
    def _model_settings(self) -> str:
        return settings_of(self.plan.tree.get("model"), self.seed)

    def spare(self) -> "RunObjects":
        """The same data sets with a model of its own."""
        spare = copy.copy(self)
        spare.renew_model()
        return spare

    def renew_model(self) -> None:
        """A sharded model cannot be made whole again, so each stage builds its own, as a resumed one does."""
        del self.model, self.initial_module_state, self.watch
        if self.hardware.shards:
            gc.collect()  # The Trainer's cycles hold the weights and the optimizer's state.
        self.model = _build_model(self.plan, self.hardware, self.seed, throwaway=True)
        self.base = {}
        self._note_model()

    def _note_model(self) -> None:
        self.initial_module_state, self.watch = InitialModuleState(self.model), Watch(self.device)
        self.observe_model(self.plan.stages[0])
        self.watch.look("setup")

    def observe_model(self, stage: StagePlan, folder: Path | None = None) -> None:
        """Point the watch at the model alone, as it is outside a fit."""
        watch = self.watch
        watch.holders = partial(holders_of_modules, self.model, "model", "")
        watch.landmarks = partial(tensors_of, self.model, "model")
        watch.patterns, watch.folders = stage.keys.checkpoint.attributes, {"run": str(folder)} if folder else {}

    def module(self, stage: StagePlan) -> LightningModule:
        if isinstance(self.model, LightningModule):
            if stage.weight_by:
                raise stage.error("a LightningModule weights its own loss. Remove this.", "weight_by")
            for key in ("loss", "metrics"):
                if getattr(stage, key):
                    raise stage.error(f"a LightningModule computes its own {key}. Remove this.", key)
            for key in ("target_key", "input_keys"):
                if getattr(stage.keys.data, key) is not None:
                    raise stage.error("a LightningModule reads its own batches. Remove this.", "data", key)
            return self.model
        with seeded(derive(self.seed, "loss", stage.index)):
            return PlainModule(
                self.model,
                build(stage.loss, self.plan.roots) if stage.loss else None,
                {name: build(slot, self.plan.roots) for name, slot in stage.metrics.items()},
                weight_by=build(count, self.plan.roots) if isinstance(count := stage.weight_by, Slot) else count,
                set_names=stage.validation_sets,
                target_key=stage.keys.data.target_key,
                input_keys=stage.keys.data.input_keys,
                channels_last=self.plan.keys.channels_last,
                world=self.hardware.world,
            )

    def redrawn_loss(self, stage: StagePlan) -> Any:
        """The stage's loss under a seed that training does not use."""
        with seeded(derive(self.seed, "loss", stage.index, "again")):
            return build(stage.loss, self.plan.roots) if stage.loss else None

    def redrawn_buffers(self) -> dict[str, str]:
        """The digests of the model's buffers, when it is built under a seed that training does not use."""
        with undisturbed(self.hardware.device, self.hardware.index):
            return InitialModuleState(
                _build_model(self.plan, self.hardware, derive(self.seed, "again"), throwaway=True)
            ).buffers

    def data_module(self, stage: StagePlan) -> LightningDataModule | None:
        with seeded(self.seed):
            return build(stage.data_module, self.plan.roots) if stage.data_module else None

    def loader(self, stage: StagePlan, split: str, *, only_looking: bool = False) -> Any:
        """One that was only looked at is kept for the next call, so that it is not built twice."""
        loader = self._built_ahead.pop((stage.index, split), None)
        loader = self._new_loader(stage, split) if loader is None else loader
        if only_looking:
            self._built_ahead[stage.index, split] = loader
        elif self.kept_splits and (key := _identity(stage.splits[split])) not in self._handed_out:
            self.kept_splits.built(split, loader)
            if key in self._datasets:  # What is done to it from here on is the user's doing.
                self._handed_out.add(key)
        return loader

    def _new_loader(self, stage: StagePlan, split: str) -> Any:
        slot = stage.splits[split]
        found = self._datasets.get(_identity(slot))
        if found is None:
            with seeded(self.seed):  # The same for every split, so that two `random_split`s agree.
                found = build(slot, self.plan.roots)
            # A loader or a stream carries state from one stage into the next, which a resumed run would lack.
            if isinstance(found, Dataset) and not isinstance(found, IterableDataset):
                self._datasets[_identity(slot)] = found
        return as_loader(found, stage, split)

    def release_data(self, keep: StagePlan) -> None:
        """Free the data sets that a stage does not use."""
        wanted = set(map(_identity, keep.splits.values()))
        self._datasets = {key: dataset for key, dataset in self._datasets.items() if key in wanted}
        self._handed_out &= wanted
        live = [node.value.value for _, node in self.plan.tree.walk() if isinstance(node.value, Live)]
        self.watch.forget_all_but([*self.model.modules(), *self._datasets.values(), *live])

    def outlives(self, before: StagePlan, stage: StagePlan, key: str) -> bool:
        """Whether the observed object under that key is the same one in both stages."""
        kind, _, rest = key.partition(" ")
        if kind == "data" and (split := rest.partition(" ")[0]) in before.splits.keys() & stage.splits.keys():
            return _identity(before.splits[split]) == _identity(stage.splits[split])
        live = [each.target.value for each in stage.callbacks if isinstance(each.target, Live)]
        return key.startswith(("model.", *(f"callback {type(each).__name__} " for each in live)))


def _identity(slot: Slot) -> str:
    leaves = [(path, node.value) for path, node in slot.args.walk() if not node.children()]
    named = slot.component or slot.target  # Two components may share a target, and differ in their defaults.
    return repr([(at, id(x.value) if isinstance(x, Live) else x) for at, x in [((), named), *leaves]])
