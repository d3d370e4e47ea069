"""Fits the checkpoint that a branch has inherited to the objects which its own config has built."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from trainrig._base.errors import listed
from trainrig._base.terminal import say
from trainrig._build.setup import StageSetup
from trainrig._build.weights import load_checkpoint
from trainrig._checkpoints.state import BranchNote, StageState
from trainrig._lightning.checkpoints import Loading
from trainrig._lightning.stock_counters import loader_states
from trainrig._stages.branch_optimizers import refit_optimizers
from trainrig._stages.branch_stock import carry_plateau, inferred_names, inferred_settings, thaw_finetuned
from trainrig._stages.initial_settings import InitialOptimizerSettings
from trainrig._stages.schedules import Schedules
from trainrig._state.digest import digest
from trainrig._state.stripped import STRIPPED, bare_name
from trainrig._state.walk import is_stateful
from trainrig._trainer.fit import keys_of
from trainrig._trainer.schedules.plateau_cuts import forget_best


class Branch:
    def __init__(self, setup: StageSetup, saved: StageState, note: BranchNote) -> None:
        self._setup, self._saved, self._note = setup, saved, note
        self._rates_before: list[float] = []
        self.replays_schedules = False
        """Whether the config's schedulers go on as if they had always been as they are now."""
        self._stock_schedulers: list[dict[str, Any]] = []
        self._stock_loaders: list[dict[str, Any]] = []
        self.keeps_modes = not note.is_stock
        """Whether what the parent had frozen stays so."""

    def with_weights_fitted(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Once the model is ready, and before anything is loaded."""
        setup, note = self._setup, self._note
        if note.has(r"data\.module") and setup.data_module:
            checkpoint.pop(type(setup.data_module).__qualname__, None)
        self._drop_callback_states(checkpoint)
        if note.has("model"):
            self._take_new_buffers(checkpoint)
        if note.is_stock:
            self._stock_schedulers = checkpoint["lr_schedulers"]
            self._stock_loaders = loader_states(checkpoint) if self._saved.position else []
        # A script's LightningModule has other names for the weights than our wrapper of the model within it.
        if note.has("loss") or (note.is_stock and setup.module is not setup.objects.model):
            loss: Literal["changed", "another"] = "another" if note.has(r"loss\.(name|ref)") else "changed"
            load_checkpoint(setup.objects, setup.stage, setup.module, checkpoint, strict=True, loss=loss)
            checkpoint["state_dict"] = setup.module.state_dict()
        return checkpoint

    def with_callbacks_renumbered(self, saved: StageState) -> StageState:
        """A callback's attributes are saved under its class and its number within that, which a branch may change."""
        moves = dict(self._note.moved_callbacks)
        renamed = {}
        for index, key in self._keys_of(moves).items():
            kind, _, number = key.rpartition(" ")
            renamed[f"{kind} {int(number) - moves[index]}"] = key
        renamed = dict.fromkeys(renamed.values(), "a removed callback") | renamed

        def rename(text: str) -> str:
            key, dot, rest = text.partition(".")
            return renamed.get(key, key) + dot + rest

        ranks = [replace(each, module=tree_map_only(str, rename, each.module)) for each in saved.ranks if renamed]
        return replace(saved, ranks=ranks or saved.ranks)

    def _keys_of(self, places: Collection[int]) -> dict[int, str]:
        """For the config's callbacks at these places, the keys that their attributes are saved under."""
        given, callbacks = self._setup.callbacks, self._setup.trainer.callbacks
        keys = dict(zip(map(id, callbacks), keys_of(callbacks), strict=True))
        return {index: keys[id(given[index])] for index in places if id(given[index]) in keys}

    def keeps(self, entry: Mapping[str, Any]) -> bool:
        """Whether an observed attribute belongs to an object that the branch builds as its parent did."""
        note, key = self._note, entry["place"][0]
        fresh = list(self._keys_of(note.new_callbacks).values())
        fresh += ["loss"] if note.has("loss") else []
        fresh += ["sampler"] if note.restarts_data else []
        fresh += ["data", "collate"] if note.has(r"seed|data\.(train|module|val\w*|collate)") else []
        fresh += ["strategy"] if note.has("optimizer|model") else []
        return not key.startswith(tuple(fresh))

    def fit_optimizers(self, built: InitialOptimizerSettings, loading: Loading) -> None:
        """Once they are built, and before their state is loaded."""
        trainer, note = self._setup.trainer, self._note
        before = InitialOptimizerSettings(**self._saved.built_as) if self._saved.built_as else None
        checkpoint = loading.checkpoint
        if note.is_stock:
            self._saved = replace(self._saved, optimized=inferred_names(trainer, checkpoint["optimizer_states"]))
            before = inferred_settings(trainer, checkpoint, built)
        self._rates_before = _rates([each["param_groups"] for each in checkpoint["optimizer_states"]])
        refit = refit_optimizers(trainer, checkpoint, self._saved, note, before, built)
        loading.change(optimizer_states=refit.optimizer_states, lr_schedulers=refit.lr_schedulers)
        self.replays_schedules = refit.is_replayed and bool(self._setup.stage.schedulers)
        if trainer.lr_scheduler_configs or self._setup.stage.schedulers:
            note.kept.append("the schedules" + (", played again with the new settings" if refit.is_replayed else ""))
        elif self._stock_schedulers and refit.is_replayed:
            note.reset.append("the schedules, as this config has none")
        if note.has("freeze") or (before and before.frozen != built.frozen and note.has("model|callbacks")):
            self.keeps_modes = False
            note.reset.append("which parameters are frozen")

    def finish(self, schedules: Schedules) -> None:
        """Once all is loaded."""
        trainer = self._setup.trainer
        self._reset_plateaus(schedules)
        if not self._note.is_stock:
            return
        thaw_finetuned(trainer)
        if self._setup.stage.schedulers:
            carry_plateau(trainer, self._stock_schedulers, self._rates_before)
        loaders = [feed.user_loader for feed in self._setup.data.feeds_of("train") if is_stateful(feed.user_loader)]
        for loader, state in zip(loaders, self._stock_loaders, strict=False):
            loader.load_state_dict(state)

    def _reset_plateaus(self, schedules: Schedules) -> None:
        """They keep what they have taken off the rate."""
        schedulers = [each.scheduler for each in self._setup.trainer.lr_scheduler_configs]
        plateaus = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        if plateaus and not self._note.scores_compare:
            schedules.forget_scores()
            for each in plateaus:
                forget_best(each)
            self._note.reset.append("the best value that ReduceLROnPlateau has seen")

    def report(self) -> None:
        if not self._setup.world.is_rank_zero:
            return
        lines = self._note.account()
        if (rates := _rates([each.param_groups for each in self._setup.trainer.optimizers])) != self._rates_before:
            now, before = (listed(f"{rate:.4g}" for rate in each) for each in (rates, self._rates_before))
            lines.append(f"rate:    {now}, where the parent had {before}")
        for line in lines:
            say(f"  {line}")

    def _take_new_buffers(self, checkpoint: dict[str, Any]) -> None:
        """Those that the new arguments set otherwise, unless training has changed them or they are drawn at random."""
        objects, state = self._setup.objects, checkpoint["state_dict"]
        before, now = (self._saved.built_as or {}).get("buffers", {}), objects.initial_module_state.buffers
        prefix = "" if self._setup.module is objects.model else "model."
        untrained = [
            name for name in now if prefix + name in state and before.get(name) == digest(state[prefix + name])
        ]
        if differing := [name for name in untrained if before[name] != now[name]]:
            redrawn, own = objects.redrawn_buffers(), self._setup.module.state_dict()
            taken = [prefix + name for name in differing if redrawn.get(name) == now[name] and prefix + name in own]
            for weights in filter(None, (state, checkpoint.get("current_model_state"))):
                weights.update({key: own[key].clone() for key in taken})
            self._note.reset += [f"the buffers {listed(taken)}, by the new arguments"] if taken else []
        if names := _overwritten_buffers(self._setup.module, state):
            self._note.kept.append(f"the parent's values in the buffers {listed(names)}")

    def _drop_callback_states(self, checkpoint: dict[str, Any]) -> None:
        """A callback's state may hold its settings, so one that has changed starts afresh."""
        setup, note = self._setup, self._note
        fresh: list[Callback] = [setup.callbacks[index] for index in note.new_callbacks]
        fresh += [
            each for each in setup.trainer.callbacks if isinstance(each, EarlyStopping) and not note.scores_compare
        ]
        # A ModelCheckpoint's state names the parent's files, which it would delete as it finds better ones.
        kept = [each for each in setup.trainer.callbacks if each not in fresh and not isinstance(each, ModelCheckpoint)]
        states: dict[str, Any] = checkpoint.get("callbacks", {})
        kinds_kept = {_kind(each.state_key) for each in kept} - {_kind(each.state_key) for each in fresh}
        keys_kept = {each.state_key for each in kept}
        dropped = {
            key: states.pop(key) for key in list(states) if key not in keys_kept and _kind(key) not in kinds_kept
        }
        if states:
            note.kept.append(f"the state of {listed(dict.fromkeys(map(_kind, states)))}")
        if dropped:
            note.reset.append(f"the state of {listed(dict.fromkeys(map(_kind, dropped)))}")

        # These two save their average as the model's weights, and training goes on from the ones that it had reached.
        if "Ema" in dropped:
            for key in ("state_dict", STRIPPED):
                _put_back(checkpoint.get(key, {}), dropped["Ema"].get("weights", {}))
        if "current_model_state" in checkpoint and not any(isinstance(each, WeightAveraging) for each in kept):
            checkpoint["state_dict"] = checkpoint.pop("current_model_state")


def _overwritten_buffers(module: torch.nn.Module, state: Mapping[str, Any]) -> list[str]:
    """But for a norm layer's statistics, which everyone expects to come along."""
    return [
        name
        for name, buffer in module.named_buffers()
        if not name.endswith(("running_mean", "running_var", "num_batches_tracked"))
        and name in state
        and digest(state[name]) != digest(buffer)
    ]


def _kind(state_key: str) -> str:
    return re.split(r"[^\w.<>]", state_key)[0]


def _put_back(state: dict[str, Any], weights: Mapping[str, torch.Tensor]) -> None:
    """By address, which covers tied weights under each of their names."""
    by_name = {bare_name(name): each for name, each in weights.items()}
    trained = {each.data_ptr(): by_name[bare_name(name)] for name, each in state.items() if bare_name(name) in by_name}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.numel():
            state[key] = trained.get(value.data_ptr(), value)


def _rates(groups_of_each: list[list[dict[str, Any]]]) -> list[float]:
    return [float(group["lr"]) for groups in groups_of_each for group in groups if group.get("lr") is not None]
