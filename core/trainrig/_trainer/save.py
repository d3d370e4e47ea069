"""The whole of a save: Lightning's checkpoint, and beside it each part's state. A `Writer` makes it durable."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trainrig._base.errors import ConfigError, suggest
from trainrig._base.terminal import notice
from trainrig._checkpoints.hyperparameters import keep_hyperparameters
from trainrig._checkpoints.snapshot import Snapshots
from trainrig._checkpoints.state import SECTION, RankState, StageState
from trainrig._lightning import checkpoints
from trainrig._lightning.patches import swaps_weights
from trainrig._state import module_state
from trainrig._state.grown import grown_since
from trainrig._state.module_state import AS_SCORED, AT_END, BEFORE_HOOKS, FROZEN_AT_START, GROWN, HIDDEN, OBSERVED
from trainrig._state.saving import changed_state, outline
from trainrig._state.stripped import keep_stripped
from trainrig._state.walk import FRAMEWORKS, parts
from trainrig._trainer.parts import Place, RunningFit

Gather = Callable[[Any], list[Any]]
_LARGE = 2**18
"""Bytes. The ranks compare such a tensor before they send it."""


class Save:
    def __init__(self, fit: RunningFit) -> None:
        self._fit, self._objects, self._trainer = fit, fit.objects, fit.objects.trainer
        self._dumped: Mapping[str, Any] = {}
        self._as_scored: Mapping[str, Any] | None = None

    def lightnings_checkpoint(self) -> dict[str, Any]:
        """As the stock Trainer would save it, with what hooks have stripped from it although it has trained."""
        checkpoint, module = checkpoints.dump(self._trainer), self._trainer.lightning_module
        keep_stripped(checkpoint, module, self._objects.initial_module_state)
        for holder in (module, vars(self._trainer)["datamodule"]):
            if holder is not None:
                unsafe, says = self._objects.allows_objects, not self._objects.saves_only_to_resume
                keep_hyperparameters(checkpoint, holder, unsafe=unsafe, says=says)
        return checkpoint

    def complete(self, checkpoint: dict[str, Any], gather: Gather, *, resumable: bool = True) -> StageState:
        """Add every part's state to Lightning's checkpoint. All ranks must call it."""
        self._dumped = checkpoint
        place, self._dumped, self._as_scored = self.place(), {}, None
        shared = {x.key: x.state_dict() for x in self._fit.parts() if x.state_dict and not x.is_per_rank}
        ranks = self._gathered(place.rank, gather)
        state = StageState(epoch=place.epoch, position=place.batch, resumable=resumable, ranks=ranks, **shared)
        checkpoint["loops"], checkpoint[SECTION] = place.loops or checkpoint["loops"], state.as_section()
        return state

    def place(self) -> Place:
        if held := self._fit.held:
            return replace(held, rank=replace(held.rank, module=held.rank.module | {AT_END: self.module()}))
        own = {x.key: x.state_dict() for x in self._fit.parts() if x.state_dict and x.is_per_rank}
        batch = self._fit.loops.position if self._fit.is_in_epoch else None
        return Place(self._trainer.current_epoch, batch, RankState(**own))

    def hold(self) -> None:
        """Lightning now closes an epoch that `max_steps` has cut short."""
        place = self.place()
        kept = Snapshots(copies=True, unsafe=self._objects.allows_objects).take(vars(place.rank))
        self._fit.held = replace(place, rank=RankState(**kept), loops=self._fit.loops.counters())

    def note_score(self) -> None:
        """The next checkpoint is for the score that the model has now, and hooks may change it until then."""
        self._as_scored = outline(self._objects.watch)

    def check(self, prepare: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """State that would not load safely shows before the first step, and not after the first epoch."""
        checkpoint = prepare(self.lightnings_checkpoint() | {"rank": vars(self.place().rank)})
        Snapshots(copies=False, unsafe=self._objects.allows_objects).take(checkpoint)

    # The state of the fit's own parts.

    def metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._trainer.callback_metrics.items()}

    def feeds(self) -> list[Mapping[str, Any]]:
        return self._objects.data.state_dict(self._fit.loops.position if self._fit.is_in_epoch else 0)

    def components(self) -> dict[str, Any]:
        """Lightning saves only rank 0's callbacks and DataModule. An average of the weights is the same on all."""
        if self._objects.world.size == 1:
            return {}
        callbacks, data_module = (vars(self._trainer)[name] for name in ("callbacks", "datamodule"))
        own = [x for x in callbacks if not (type(x).__module__.startswith(FRAMEWORKS) or swaps_weights(x))]
        states = {each.state_key: self._dumped.get("callbacks", {}).get(each.state_key) for each in own}
        states[type(data_module).__qualname__] = self._dumped.get(type(data_module).__qualname__)
        return {key: x for key, x in states.items() if x and not any(hasattr(part, "to_local") for part in parts(x))}

    def module(self) -> dict[str, Any]:
        fit, module = self._fit, self._trainer.lightning_module
        # With manual optimization, gradients may be on their way to a later step.
        are_pending = not module.automatic_optimization or checkpoints.is_batch_norm_epoch_next(self._trainer)
        state = module_state.module_state(module, self._objects.initial_module_state, with_gradients=are_pending)
        # A callback's own state has only the persistent buffers, and only those of rank 0.
        if state["buffers"] or self._objects.world.rank:
            buffers = module_state.buffers_of_copies(vars(self._trainer)["callbacks"], module)
            state["copies"] = {name: each.cpu() for name, each in buffers.items()}
        observed = changed_state(self._objects.watch, is_within_epoch=fit.is_in_epoch)
        if fit.loops.steps:
            self._mention_unmatched()
        before_hooks = {key: each for key, each in fit.before_hooks.items() if key != "epoch" or fit.is_in_epoch}
        state |= {OBSERVED: observed, BEFORE_HOOKS: before_hooks, AS_SCORED: self._as_scored}
        if "state_dict" in self._dumped:
            state[GROWN] = grown_since(fit.shapes, module, self._dumped["state_dict"], self._trainer.optimizers)
        return state | {FROZEN_AT_START: fit.frozen_at_start, HIDDEN: fit.hidden.state_dict()}

    def _mention_unmatched(self) -> None:
        """Not an error, and not before training: code often makes such an attribute when it first needs it."""
        for pattern, names in self._objects.watch.unmatched_patterns():
            notice(f"checkpoint.attributes: no attribute matches {pattern!r} so far. {suggest(pattern, names)}")

    def _gathered(self, own: RankState, gather: Gather) -> list[RankState]:
        """A large tensor that all ranks have alike, such as a copy of the model's, is neither sent nor saved twice."""
        world, stopwatch = self._objects.world, self._objects.stopwatch
        if world.size == 1:
            return gather(own)
        large: dict[_Checksum, torch.Tensor] = {}

        def set_apart(tensor: torch.Tensor) -> Any:
            if tensor.layout != torch.strided or tensor.nbytes < _LARGE:
                return tensor.detach().cpu().clone()  # A view would be sent with all the memory behind it.
            large[checksum := _checksum(tensor)] = tensor
            return checksum

        sent = gather((_with_tensors(own, torch.Tensor, set_apart), set(large), stopwatch.in_steps()))
        states, sums, seconds = zip(*sent, strict=True)
        stopwatch.compare(min(seconds))
        if uneven := set().union(*sums) - set.intersection(*sums):
            for others in world.gather({key: large[key].cpu() for key in uneven & large.keys()}):
                large = others | large
        return [_with_tensors(state, _Checksum, large.__getitem__) for state in states]


def unkept_state(state: StageState, is_left_out: Callable[[str], bool] = lambda label: False) -> ConfigError | None:
    """Why the fit could not be resumed exactly. Raise it once the checkpoint is on disk, so that nothing is lost."""
    for entry in (each for rank in state.ranks for each in rank.module.get(OBSERVED, {}).get("entries", ())):
        if (what := entry.get("unkept")) and not is_left_out(label := entry["label"]):
            return ConfigError(
                f"{label} holds {what}. That cannot be saved, so a resume would give another result. Step {state.step} "
                "is saved. Keep what decides it in a plain attribute, such as an index, and return every loader from "
                f"train_dataloader. If it does not matter, set checkpoint.attributes: ['!{label}'] and resume."
            )
    return None


@dataclass(frozen=True)
class _Checksum:
    dtype: str
    shape: tuple[int, ...]
    crc: int


def _checksum(tensor: torch.Tensor) -> _Checksum:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return _Checksum(str(tensor.dtype), tuple(tensor.shape), zlib.crc32(copy.view(-1).view(torch.uint8).numpy().data))


def _with_tensors(state: RankState, kind: type, change: Callable[[Any], Any]) -> RankState:
    def of_module(module: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: tree_map_only(kind, change, module[key]) for key in (OBSERVED, AS_SCORED) if module.get(key)}
        states = {
            key: tree_map_only(kind, change, x) for key, x in module.get(BEFORE_HOOKS, {}).items() if _has_state(x)
        }
        own[BEFORE_HOOKS] = module.get(BEFORE_HOOKS, {}) | states
        return {**module, **own} | ({AT_END: of_module(module[AT_END])} if AT_END in module else {})

    components, optimizers = tree_map_only(kind, change, (state.components, state.optimizers))
    return replace(state, module=of_module(state.module), components=components, optimizers=optimizers)


def _has_state(moment: Mapping[str, Any]) -> bool:
    return bool(moment.get("state", moment)["entries"])
