"""The section that the engine adds to Lightning's checkpoint."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from trainrig._checkpoints.store import Damaged
from trainrig._folder.record import FORMAT, StageRecord, check_format

PICKLED = "trainrig_pickled"
"""The key under which a script's checkpoint keeps an object as bytes."""
SECTION = "trainrig"

State = dict[str, Any]
"""What one participant's `state_dict` gave. Only its `load_state_dict` reads it."""
T = TypeVar("T", "RankState", "StageState")


@dataclass(frozen=True, kw_only=True)
class RankState:
    """An entry of `ranks` in a checkpoint."""

    rng: State
    epoch_rng: State | None
    """The generators as the epoch found them, for running its start hooks again."""
    feeds: list[Mapping[str, Any]]
    """Where each loader stands."""
    module: State
    """The state outside the `state_dict`. `observed` has the attributes as plain values and tensors.

    `before_hooks` and `as_scored` have them at earlier moments. `hidden_generators` is for generators in globals.
    """
    sums: State
    losses: list[float] = field(default_factory=list)
    components: State = field(default_factory=dict)
    """With several ranks, the states of this one's callbacks and DataModule."""
    optimizers: State = field(default_factory=dict)
    """The attributes that training has changed in optimizers of the user's own classes."""
    draws: State = field(default_factory=dict)
    """The splits that the run has drawn."""
    script: State = field(default_factory=dict)
    """For an attached Trainer, where this rank differs from the first in the section of that name."""


@dataclass(kw_only=True)
class BranchNote:
    """In the checkpoint that a branch has from its parent: how the two differ. Its own checkpoints have none."""

    changed: list[str]
    """The stage's config keys that a resume would not let change."""
    new_callbacks: list[int] = field(default_factory=list)
    """The places of those that the parent did not have, or had with other arguments."""
    moved_callbacks: list[tuple[int, int]] = field(default_factory=list)
    """The places of those that have moved among the callbacks of their class, each with how far."""
    restarts_data: bool = False
    scores_compare: bool = True
    is_stock: bool = False
    """Whether the stock Trainer has trained the parent, so that its config is not known."""
    kept: list[str] = field(default_factory=list)
    reset: list[str] = field(default_factory=list)

    def has(self, pattern: str) -> bool:
        """Whether a key that matches, or one below it, has changed."""
        return any(re.fullmatch(rf"({pattern})([.\[].*)?", key, re.DOTALL) for key in self.changed)

    def account(self) -> list[str]:
        return [f"kept:    {'; '.join(self.kept)}", f"reset:   {'; '.join(self.reset) or 'nothing'}"]


@dataclass(frozen=True, kw_only=True)
class StageState:
    """The key `trainrig` of a checkpoint. Fields with a default are absent from older checkpoints."""

    stage: int
    step: int
    epoch: int
    position: int | None
    """Batches of the epoch that are done. None between epochs."""
    resumable: bool
    """False for a top score inside an accumulation window, or whose weights an epoch-end hook then changed."""
    should_stop: bool
    stages: list[StageRecord]
    hardware: dict[str, Any]
    ranking: State
    schedules: State | None
    optimized: list[list[str | None]]
    """The parameter's name at each index of each optimizer's state."""
    metrics: dict[str, float]
    ranks: list[RankState]
    strict_loading: bool = True
    tuned: dict[str, Any] | None = None
    """What Lightning's tuners have found."""
    skipped_steps: int = 0
    """Those that `on_nan: skip` has dropped."""
    end_reason: str | None = None
    """Why a plugin has ended the whole run."""
    closed_with: str | None = None
    """What happened at this step only because the stage ends here."""
    callbacks_before_closing: State | None = None
    """The states that a closing validation has changed, as they were before it."""
    length: State | None = None
    """What the stage's length was computed from."""
    history: State | None = None
    """How far metrics.jsonl had come."""
    run: State | None = None
    """The run's `id`, `created` and `seed`, which win over those in run.json."""
    built_as: State | None = None
    """The optimizers' settings as they were built."""
    schedule_numbers: list[dict[str, float]] | None = None
    """For each function that a LightningModule's schedulers follow, the numbers that it was built with."""
    branch: BranchNote | None = None
    """In a branch's first checkpoint, what is yet to be fitted to its config."""
    script: State | None = None
    """What only an attached Trainer saves."""
    format: int = field(default=FORMAT)

    @property
    def took_turns(self) -> bool:
        return bool(self.hardware.get("takes_turns"))

    def of_rank(self, rank: int, size: int) -> RankState:
        """With another number of ranks, each gets that of rank 0."""
        return self.ranks[rank if len(self.ranks) == size else 0]

    def as_section(self) -> dict[str, Any]:
        return vars(self) | {
            "stages": [each.model_dump() for each in self.stages],
            "ranks": [dict(vars(each)) for each in self.ranks],
            "branch": self.branch and asdict(self.branch),
        }


def state_in(checkpoint: object, path: Path) -> StageState | None:
    """None for a file that the engine did not write."""
    if not isinstance(checkpoint, dict) or SECTION not in checkpoint:
        return None
    section = checkpoint[SECTION]
    check_format(section["format"], path)
    stages = [StageRecord(**{"first_processes": len(section["ranks"])} | each) for each in section["stages"]]
    ranks = [_from_known_keys(RankState, each) for each in section["ranks"]]
    branch = BranchNote(**note) if (note := section.get("branch")) else None
    return _from_known_keys(StageState, section | {"stages": stages, "ranks": ranks, "branch": branch})


def own_state_in(checkpoint: object, path: Path) -> StageState:
    if (state := state_in(checkpoint, path)) is None:
        raise Damaged(f"{path} was not written by trainrig.")
    return state


def unpickled(value: Any) -> Any:
    """Only for a checkpoint that this run wrote."""
    if type(value) in (list, tuple):
        return type(value)(map(unpickled, value))
    if type(value) in (dict, OrderedDict):
        if PICKLED in value:
            return pickle.loads(value[PICKLED].numpy().tobytes())
        value.update({key: unpickled(each) for key, each in value.items() if key != SECTION})
    return value


def _from_known_keys(kind: type[T], values: Mapping[str, Any]) -> T:
    return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})
