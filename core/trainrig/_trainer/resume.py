"""The whole of a resume. The checkpoint is read once, and each part of it is restored in one of three phases.

Every hook that starts a fit runs again, and sees the attributes as it saw them the first time. The saved state is laid
over whatever those hooks do. Users' load hooks run once, before the optimizers are built, as under the stock Trainer.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trainrig._checkpoints.state import RankState, StageState
from trainrig._lightning.batch_counts import add_to_batches_seen
from trainrig._lightning.checkpoints import Loading, containers_copied, has_users_load_hook
from trainrig._lightning.sums import merged_results
from trainrig._state import module_state
from trainrig._state.digest import digest
from trainrig._state.encoding import spelled_out
from trainrig._state.grown import Growth
from trainrig._state.misfit import misfit_explained
from trainrig._state.module_state import BEFORE_HOOKS, GROWN, HIDDEN, OBSERVED
from trainrig._state.randomness import derive, seed_everything, set_rng_state
from trainrig._state.restoring import Rules, Takes, holders_restored_by, restore, restore_outline, takes_all
from trainrig._state.saving import LAYER, NOTHING, Saved, changes_by
from trainrig._state.stripped import pruned_like, restore_stripped
from trainrig._trainer.parts import Phase, Place, RunningFit
from trainrig._trainer.save import unkept_state


@dataclass(frozen=True)
class SavedFit:
    path: Path
    state: StageState
    read: Callable[[], dict[str, Any]]
    """Gives the checkpoint, once the model has all its layers."""
    has_new_settings: bool = False
    """Whether the objects were built with other arguments than those that were saved."""
    takes: Takes = takes_all
    """Which of the observed attributes come back."""


class Resume:
    loading: Loading

    def __init__(self, fit: RunningFit, saved: SavedFit) -> None:
        self._fit, self._objects, self._trainer, self._saved = fit, fit.objects, fit.objects.trainer, saved
        world, ranks = self._objects.world, saved.state.ranks
        self._is_own = len(ranks) == world.size and saved.state.took_turns == self._objects.takes_turns
        """With another number of ranks, each has rank 0's place in the data, and none has another's values."""
        self._is_alike = self._is_own or (saved.state.took_turns and self._objects.takes_turns)
        """Ranks that take turns all have the random numbers and the lengths of one process."""
        self._rank = saved.state.of_rank(world.rank, world.size)
        if not self._is_own:  # Rank 0 takes the epoch's sums over, so that each sample counts once.
            sums = merged_results([each.sums for each in ranks]) if world.is_rank_zero else {}
            self._rank = replace(self._rank, sums=sums, losses=_mean_losses(ranks))
        self._module = ranks[world.rank if world.rank < len(ranks) else 0].module
        self._of_other_ranks = _uneven([x.module for x in ranks]) if world.rank >= len(ranks) else set()
        self._rules = Rules(has_new_settings=saved.has_new_settings or not self._is_alike)
        self._set_by_load_hooks = NOTHING

    @property
    def batch(self) -> int | None:
        """The one at which it enters its epoch. With another number of ranks, that is after the same samples."""
        state, window = self._saved.state, self._trainer.accumulate_grad_batches
        if state.position is None:
            return None
        # The stock Trainer's checkpoint does not tell how long its epochs were, so its place may lie past the end.
        if state.branch and state.branch.is_stock:
            return int(min(state.position, self._trainer.num_training_batches - 1)) // window * window
        scaled = math.ceil(state.position * self._fit.client.batches_for_each_saved())
        if self._is_alike or scaled < self._trainer.num_training_batches:
            return scaled
        return int(self._trainer.num_training_batches - 1) // window * window

    def restore(self, phase: Phase) -> None:
        for part in self._fit.parts():
            if part.phase is phase and part.load_state_dict:
                part.load_state_dict(getattr(self._rank if part.is_per_rank else self._saved.state, part.key))

    # Before the optimizers.

    def before_optimizers(self) -> None:
        if error := unkept_state(self._saved.state, self._objects.watch.is_left_out):
            raise error
        self.loading = loading = Loading(self._trainer, self._saved.read(), self._saved.path)
        self.restore(Phase.BEFORE_OPTIMIZERS)
        module, as_read = self._trainer.lightning_module, containers_copied(loading.checkpoint)
        with self._loading_weights(loading.checkpoint, prunes=False):  # `configure_optimizers` expects whole layers.
            loading.load_model()
        may_swap = any(map(has_users_load_hook, vars(self._trainer)["callbacks"]))
        before = {name: digest(each) for name, each in module.state_dict().items()} if may_swap else {}
        loading.load_components()
        loading.keep(as_read)
        for name, weight in module.state_dict().items() if may_swap else ():
            if before.get(name) != digest(weight):  # As for an average, in whose place it puts the trained weights.
                loading.kept["state_dict"][name] = weight.clone()
        self._set_by_load_hooks = changes_by(self._objects.watch, "load")

    def layer_values(self, state: Mapping[str, Any]) -> None:
        """What the start hooks derive from buffers and torch's settings is then right."""
        trainer, layers = self._trainer, self._objects.initial_module_state
        module_state.restore_values(
            trainer.lightning_module, state, layers, trainer.strategy.root_device, with_loss=True
        )

    def components(self, states: Mapping[str, Any]) -> None:
        checkpoint, own = self.loading.checkpoint, type(vars(self._trainer)["datamodule"]).__qualname__
        for key, state in states.items() if self._is_own and self._objects.world.rank else ():
            (checkpoint if key == own else checkpoint["callbacks"])[key] = _copied(state)

    @contextmanager
    def _loading_weights(self, checkpoint: dict[str, Any], *, prunes: bool) -> Iterator[Growth]:
        module = self._trainer.lightning_module
        checkpoint["state_dict"] = pruned_like(module, checkpoint["state_dict"])
        growth = self._growth(checkpoint)
        with misfit_explained(module, checkpoint["state_dict"]), self.loading.falling_back_on(growth.loadable):
            yield growth
        self._objects.initial_module_state.trained.update(restore_stripped(checkpoint, module, prunes=prunes))

    def _growth(self, checkpoint: Mapping[str, Any]) -> Growth:
        module, grown = self._trainer.lightning_module, module_state.latest(self._module).get(GROWN, {})
        state = pruned_like(module, checkpoint["state_dict"]) if grown else {}
        return Growth(module, state, grown, self._trainer.strategy.root_device)

    # After the optimizers.

    def metrics(self, metrics: Mapping[str, float]) -> None:
        self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})

    def had_validation_loaders_first(self) -> bool:
        """A saved state lists only what had changed by then, so an older one cannot be laid over a newer one."""
        splits = [each for each in self._module.get(BEFORE_HOOKS, {}) if each in ("train", "val")]
        return splits == ["val", "train"] and not self._is_reload_due(self.before_hooks("val")["epoch"])

    def _is_reload_due(self, built_in: int) -> bool:
        every: int = vars(self._trainer)["reload_dataloaders_every_n_epochs"]
        return 0 < every <= self._trainer.current_epoch - built_in

    @contextmanager
    def requesting_loaders(self, split: str) -> Iterator[None]:
        """They stand for those that were in use. Where new ones are due, they only tell their length until then."""
        trainer, moment = self._trainer, self.before_hooks(split)
        epoch, every = trainer.current_epoch, vars(trainer)["reload_dataloaders_every_n_epochs"]
        built_in = epoch // every * every if every else 0
        if moment and moment["epoch"] <= epoch:  # Otherwise `configure_optimizers` asks, as it did in the first epoch.
            if self._is_reload_due(moment["epoch"]):
                self.observed()
            else:
                built_in = moment["epoch"]
                self.outline(moment["state"], self._rules)
                self.rng(moment["rng"])
        with self._fit.loops.in_epoch(built_in):
            yield

    # After the start hooks.

    def feeds(self, states: list[Mapping[str, Any]]) -> None:
        restored = holders_restored_by(self._objects.watch, filter(self._takes, self._observed["entries"]))
        self._objects.data.load_state_dict(states, restored)
        for split in ("train", "val"):
            if (moment := self.before_hooks(split)) and split in self._fit.before_hooks:
                self._fit.before_hooks[split] = _copied(moment)
                self._fit.loops.set_reload_epoch(split, moment["epoch"])

    def epoch(self, rng: dict[str, Any] | None) -> None:
        fit, batch = self._fit, self.batch
        fit.epoch_rng = rng
        if batch is None:
            return
        if fit.client.batches_for_each_saved() != 1:
            add_to_batches_seen(self._trainer, batch - (self._saved.state.position or 0))
        if fit.loops.is_over:  # The epoch has been closed, and is not entered again.
            fit.held = Place(self._saved.state.epoch, batch, self._rank)
            return
        if outline := self.before_hooks("epoch"):
            self.outline(outline, replace(self._rules, growth=self._growth(self.loading.kept)))
            fit.before_hooks["epoch"] = _copied(outline)
        self.rng(rng)
        with self._objects.data.reentering_epoch():
            fit.loops.reenter_epoch(batch)
        self._objects.watch.look("epoch", at_values=True)

    def over_start_hooks(self, state: Mapping[str, Any]) -> None:
        restore(self._objects.watch, self._set_by_load_hooks, Rules())
        self._set_by_load_hooks = NOTHING
        with self._loading_weights(self.loading.kept, prunes=True) as growth:
            layers = replace(self._rules, growth=growth)
            restore(self._objects.watch, self._observed, layers, lambda x: x["place"][2] == LAYER and self._takes(x))
            growth.make_room()
            self.loading.load_weights_again()
        self.loading.load_components_again()  # One of them may change the weights, as an average does.
        self.observed(lengths=self._fit.client.changed_lengths())  # This undoes what they have added a second time.
        growth.check()
        self.loading.load_optimizers_again()
        for optimizer in self._trainer.optimizers:
            _match_layouts(optimizer)
        self._objects.watch.look("training", at_values=True)

    def module(self, state: Mapping[str, Any]) -> None:
        module, state = self._trainer.lightning_module, module_state.latest(state) if self._fit.held else state
        modules = dict(module.named_modules())
        self.layer_values(state)
        for name, buffer in module_state.buffers_of_copies(vars(self._trainer)["callbacks"], module).items():
            if (kept := state.get("copies", {}).get(name)) is not None and kept.shape == buffer.shape:
                buffer.copy_(kept)
        if self._fit.client.keeps_modes():
            module_state.restore_modes(modules, state)
        module_state.restore_gradients(module, state)
        if self._objects.world.rank < len(self._saved.state.ranks):  # A new rank's may have a seed of their own.
            self._fit.hidden.load_state_dict(state.get(HIDDEN, {}))
        if self._is_own:
            module_state.restore_metrics(modules, state)
        else:
            ranks = [module_state.latest(x.module) if self._fit.held else x.module for x in self._saved.state.ranks]
            module_state.take_over_metrics(modules, ranks, self._objects.world, is_exact=self._objects.is_exact)

    def sums(self, sums: Mapping[str, Any]) -> None:
        self._fit.loops.restore_running_sums({} if self._fit.held else sums)

    def rng(self, state: Mapping[str, Any] | None) -> None:
        if self._is_alike and state:  # A branch with another seed has none.
            set_rng_state(state, self._objects.device, self._objects.device_index)
            self._fit.hidden.load_state_dict(state.get(HIDDEN, {}))

    def last_rng(self, state: Mapping[str, Any]) -> None:
        """Other processes go on with numbers that no rank has drawn."""
        self.rng(state)
        if not self._is_alike:
            world, saved = self._objects.world, self._saved.state
            rank = 0 if self._objects.takes_turns else world.rank
            seed_everything(derive(saved.run and saved.run["seed"], "resized", saved.step, world.size, rank))

    # The observed attributes.

    def before_hooks(self, moment: str) -> Any:
        return self._module.get(BEFORE_HOOKS, {}).get(moment)

    def observed(self, takes: Takes = takes_all, lengths: Sequence[tuple[int, int]] = ()) -> None:
        rules = replace(self._rules, lengths=lengths)
        restore(self._objects.watch, self._observed, rules, lambda entry: takes(entry) and self._takes(entry))

    def outline(self, outline: Saved, rules: Rules, takes: Takes = takes_all) -> None:
        restore_outline(self._objects.watch, outline, self._observed, rules, lambda x: takes(x) and self._takes(x))

    def _takes(self, entry: Mapping[str, Any]) -> bool:
        return self._saved.takes(entry) and entry["place"] not in self._of_other_ranks

    @property
    def _observed(self) -> Saved:
        state = module_state.latest(self._module) if self._fit.held else self._module
        return state.get(OBSERVED, NOTHING)  # type: ignore[no-any-return]


def _mean_losses(ranks: list[RankState]) -> list[float]:
    steps = zip(*(each.losses for each in ranks), strict=False)
    return [each[0] if len(set(each)) == 1 else sum(each) / len(each) for each in steps]


def _uneven(modules: list[dict[str, Any]]) -> set[Any]:
    """The places of the attributes in which the ranks differed."""
    states = [each.get(OBSERVED, NOTHING) for each in modules]
    ranks = [{(x["place"], digest(spelled_out(x["value"], each["table"]))) for x in each["entries"]} for each in states]
    return {place for place, _ in set.union(*ranks) - set.intersection(*ranks)}


def _copied(state: Any) -> Any:
    """Its tensors may be mapped from a file that is about to be replaced."""
    return tree_map_only(torch.Tensor, torch.clone, state)


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """A fused kernel pairs a weight with its state in memory order, and loaded state may be from another layout."""
    for weight, state in optimizer.state.items():
        if type(weight) is torch.nn.Parameter and weight.layout == torch.strided and isinstance(state, dict):
            for key, value in state.items():
                is_twin = type(value) is torch.Tensor and value.layout == torch.strided and value.shape == weight.shape
                if is_twin and value.stride() != weight.stride():
                    state[key] = torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value)
