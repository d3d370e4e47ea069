"""What a client gives a fit: data in some order, parts with state, and a say at each boundary."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from lightning.pytorch import Trainer

from trainrig._base.stopwatch import Stopwatch
from trainrig._checkpoints.state import RankState
from trainrig._lightning.boundaries import Loops
from trainrig._ranks.world import World
from trainrig._registry.contracts import Device
from trainrig._state.grown import Shapes
from trainrig._state.layers import InitialModuleState
from trainrig._state.watch import Holder, Watch
from trainrig._trainer.hidden_generators import HiddenGenerators


class Phase(Enum):
    BEFORE_OPTIMIZERS = auto()
    """The model has its layers. The users' load hooks come next."""
    AFTER_OPTIMIZERS = auto()
    AFTER_START_HOOKS = auto()
    """Those of the fit and of the epoch have run again, and the saved state is laid over what they did."""


class Part(NamedTuple):
    """One entry of a checkpoint. Saving and resuming walk the same list of these."""

    key: str
    """A field of `StageState`, or if it is for each rank, of `RankState`."""
    state_dict: Callable[[], Any] | None = None
    load_state_dict: Callable[[Any], object] | None = None
    phase: Phase = Phase.AFTER_START_HOOKS
    is_per_rank: bool = False


class Data(Protocol):
    """The loaders' place, whichever way their order is drawn."""

    def holders(self) -> Sequence[Holder]:
        """The samplers, data sets and collate functions of the loaders that have been requested."""

    def replayed(self) -> Collection[int]:
        """The ids of objects that reach their state as the data find their place, and are therefore not saved."""

    def recorded(self) -> Collection[int]:
        """The ids of objects whose state only the data may set, since they find their place from the state as built."""

    def observe_fetches(self, around: Callable[..., AbstractContextManager[object]]) -> None:
        """Load each loader's first batches within `around(dataset, collate)`, which tells a cache from other state."""

    def state_dict(self, position: int) -> list[Mapping[str, Any]]:
        """After so many batches of the epoch. 0 stands for the start of the next one."""

    def load_state_dict(self, states: Sequence[Mapping[str, Any]], restored: Collection[str]) -> None:
        """`restored` has the keys of the holders that get their state back."""

    def reentering_epoch(self) -> AbstractContextManager[object]:
        """Around the start hooks of the epoch that a resume enters."""

    def starting_batches(self) -> AbstractContextManager[object]:
        """Around Lightning's start of an epoch's iteration."""


class Client:
    """Decides when to save. Its methods are called at the fit's boundaries, on every rank."""

    def parts(self) -> list[Part]:
        """Those that a resume restores after the start hooks come after the weights and the optimizers."""
        return []

    def changed_lengths(self) -> Sequence[tuple[int, int]]:
        """The steps and the epochs that the fit was to have before this resume, and those that it has now."""
        return ()

    def batches_for_each_saved(self) -> Fraction:
        """How many batches a process now takes for each one that it took before this resume."""
        return Fraction(1)

    def keeps_modes(self) -> bool:
        """Whether what was frozen or in eval mode before this resume stays so."""
        return True

    def training_started(self) -> None:
        """After `on_train_start`, and after a resume."""

    def step_done(self) -> None:
        """A boundary within an epoch."""

    def epoch_done(self) -> None:
        """A boundary between epochs."""

    def training_done(self) -> None:
        """After `on_train_end`."""


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The objects of one fit. The watch and the initial state have known the model since it was built."""

    trainer: Trainer
    data: Data
    world: World
    device: Device
    device_index: int
    allows_objects: bool
    """Whether a checkpoint may hold any pickled object."""
    is_first: bool
    """Whether the model has not been trained before."""
    initial_module_state: InitialModuleState
    watch: Watch
    stopwatch: Stopwatch
    loggers: Sequence[object] = ()
    """Those whose attributes are saved, since a library may keep its history there."""
    is_exact: bool = True
    """Whether a resume that would lose samples must stop."""
    saves_only_to_resume: bool = False
    """Whether the user loads models from other files than ours, so that what ours leave out needs no mention."""
    takes_turns: bool = False


@dataclass(frozen=True)
class Place:
    """Where one rank stands."""

    epoch: int
    batch: int | None
    """None between epochs."""
    rank: RankState
    loops: dict[str, Any] | None = None
    """Lightning's counters, where they have moved on since."""


class RunningFit(ABC):
    """What a save and a resume know of the fit."""

    def __init__(self, objects: Fit, client: Client) -> None:
        self.objects, self.client, self.loops = objects, client, Loops(objects.trainer)
        self.before_hooks: dict[str, Any] = {}
        """The state as it was before the hooks that a resume runs again, by their moment."""
        self.epoch_rng: dict[str, Any] | None = None
        self.hidden = HiddenGenerators(objects.trainer, objects.watch, objects.data.recorded)
        self.frozen_at_start: list[str] | None = None
        self.shapes: Shapes = {}
        """Those of the model's tensors before any checkpoint is loaded."""
        self.is_in_epoch = False
        self.held: Place | None = None
        """Where `max_steps` has cut the epoch short. A longer run would go on from there."""

    @abstractmethod
    def parts(self) -> list[Part]:
        """In the order in which they are restored."""
