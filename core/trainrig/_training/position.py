"""Where one rank stands within a stage: in its data, its generators and its epoch's running sums."""

from dataclasses import dataclass, replace
from typing import Any

from trainrig._build import module_state
from trainrig._build.attributes import mention_unmatched
from trainrig._build.setup import StageSetup
from trainrig._checkpoints.snapshot import Snapshots
from trainrig._checkpoints.state import RankState, StageState
from trainrig._data.randomness import rng_state, set_rng_state
from trainrig._training.length import is_batch_norm_epoch_next
from trainrig._training.losses import Losses


@dataclass(frozen=True)
class Place:
    epoch: int
    batch: int | None
    """None between epochs."""
    rank: RankState
    loops: dict[str, Any] | None = None
    """Lightning's counters, where they have moved on since."""


class Position:
    def __init__(self, setup: StageSetup, losses: Losses) -> None:
        self._setup, self._trainer, self._losses = setup, setup.trainer, losses
        self._device = setup.hardware.device, setup.hardware.index
        self._is_in_epoch = False
        self._epoch_rng: dict[str, Any] | None = None
        self._held: Place | None = None
        self._frozen_at_start = module_state.frozen_names(setup.module) if setup.stage.index else None

    def before_epoch(self) -> None:
        self._epoch_rng = rng_state(*self._device)

    def before_batches(self) -> None:
        self._is_in_epoch = True

    def epoch_done(self) -> None:
        self._is_in_epoch = False

    def hold(self) -> None:
        """Lightning now closes an epoch that `max_steps` cut short. A longer run would go on from here."""
        place = self.state_dict()
        parts = {"rank": vars(place.rank), "loops": self._trainer.loop_state()}
        kept = Snapshots(copies=True, unsafe=self._setup.objects.store.unsafe).take(parts)
        self._held = replace(place, rank=RankState(**kept["rank"]), loops=kept["loops"])

    def state_dict(self) -> Place:
        if self._held:
            module = self._held.rank.module | {module_state.AT_END: self._module_state()}
            return replace(self._held, rank=replace(self._held.rank, module=module))
        batch = self._trainer.position if self._is_in_epoch else None
        rank = RankState(
            rng=rng_state(*self._device),
            epoch_rng=self._epoch_rng if self._is_in_epoch else None,
            feeds=self._setup.data.state_dict(batch or 0),
            module=self._module_state(),
            sums=self._trainer.running_sums(),
            losses=self._losses.state_dict(),
            draws=kept.draws.state_dict() if (kept := self._setup.objects.kept_splits) else {},
        )
        return Place(self._trainer.current_epoch, batch, rank)

    def batch_to_resume_at(self, saved: StageState) -> int | None:
        """With another number of ranks, it is about as far into the samples."""
        ranks, accumulate = self._setup.world.size, self._setup.accumulate
        if saved.position is None or len(saved.ranks) == ranks:
            return saved.position
        scaled = min(saved.position * len(saved.ranks) // ranks, self._trainer.num_training_batches - 1)
        return int(scaled) // accumulate * accumulate

    def reenter_epoch(self, saved: StageState) -> None:
        """The first half of a resume. The epoch's start hooks run here, before the saved state is laid over them."""
        rank, batch = self._rank_in(saved), self.batch_to_resume_at(saved)
        self._setup.data.load_state_dict(rank.feeds)
        self._epoch_rng = rank.epoch_rng
        if batch is None:
            return
        if self._trainer.is_over:
            self._held = Place(saved.epoch, batch, rank)
            return
        if self._has_same_ranks(saved) and rank.epoch_rng:
            set_rng_state(rank.epoch_rng, *self._device)
        with self._setup.data.as_at_epoch_start():
            self._trainer.reenter_epoch(batch)

    def load_state_dict(self, saved: StageState, *, with_modes: bool) -> None:
        rank, is_own = self._rank_in(saved), self._has_same_ranks(saved)
        module = self._setup.module
        modules = dict(module.named_modules())
        # A held epoch has been closed, and is not entered again.
        state = module_state.latest(rank.module) if self._held else rank.module
        module_state.restore_values(module, state, self._setup.objects, with_loss=True)
        for name, buffer in module_state.buffers_of_copies(self._trainer.callbacks, module).items():
            if (kept := state.get("copies", {}).get(name)) is not None and kept.shape == buffer.shape:
                buffer.copy_(kept)
        if with_modes:
            module_state.restore_modes(modules, state)
        module_state.restore_gradients(module, state)
        self._losses.load_state_dict(rank.losses)
        if is_own:  # A rank that borrowed these would count their samples twice.
            module_state.restore_metrics(modules, state)
            self._trainer.restore_running_sums({} if self._held else rank.sums)
        if is_own and rank.rng:  # A branch with another seed has none.
            set_rng_state(rank.rng, *self._device)

    def _module_state(self) -> dict[str, Any]:
        setup, patterns = self._setup, self._setup.stage.keys.checkpoint.attributes
        if self._trainer.steps:
            mention_unmatched(setup.module, patterns)
        # With manual optimization, gradients may be on their way to a later step.
        are_pending = not setup.module.automatic_optimization or is_batch_norm_epoch_next(setup)
        state = module_state.module_state(setup.module, setup.objects.as_built, patterns, with_gradients=are_pending)
        # A callback's own state has only the persistent buffers, and only those of rank 0.
        if state["buffers"] or setup.world.rank:
            buffers = module_state.buffers_of_copies(self._trainer.callbacks, setup.module)
            state["copies"] = {name: each.cpu() for name, each in buffers.items()}
        return state | {module_state.FROZEN_AT_START: self._frozen_at_start}

    def _has_same_ranks(self, saved: StageState) -> bool:
        return len(saved.ranks) == self._setup.world.size

    def _rank_in(self, saved: StageState) -> RankState:
        return saved.ranks[self._setup.world.rank if self._has_same_ranks(saved) else 0]
