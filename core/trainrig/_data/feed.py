"""What Lightning's loops iterate in place of a loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from trainrig._data.shares import Share


@dataclass(frozen=True, kw_only=True)
class Seek:
    """A batch of an epoch."""

    epoch: int
    position: int = 0
    passes: int | None = None
    """How many pass numbers an epoch has, when the loader cycles beside a longer one."""
    is_read_ahead: bool = False
    """Where some loader has no length, Lightning reads one batch more than it has trained on."""
    state: Mapping[str, Any] | None = None
    """Given once, on resume."""


class Feed(ABC):
    """Gives the batches of one loader from any position.

    `user_loader` is the real loader, which users' code sees. The feed reads it anew for each pass, so changes to it
    count, and keeps its own place, so iterating it disturbs nothing.
    """

    def __init__(self, user_loader: Any, training: bool) -> None:
        self.user_loader, self.training = user_loader, training
        self.batch_indices: Sequence[Any] = []
        """The indices of each batch of an evaluation's pass, where there are such."""
        self.batch_sizes: list[int | None] = []
        """The number of samples in each batch of an evaluation's pass, as far as it has been read."""
        self.group: Sequence[Feed] = [self]
        """The feeds whose batches make a training batch together."""
        self.is_ready = False
        """Lightning starts iterating before the start hooks, and again after `seek` or `begin_evaluation`."""
        self.around_first_fetches: Callable[..., AbstractContextManager[object]] = lambda *parts: nullcontext()

    def __getattr__(self, name: str) -> Any:
        # Lightning reads a few attributes, such as the sampler. It must not save or restore the loader by itself.
        if name.startswith("_") or name in ("user_loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.user_loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches() if self.is_ready else iter(())

    def __len__(self) -> int:
        if (length := self.length) is None:
            raise TypeError("this data has no length")
        return length

    def __bool__(self) -> bool:
        return True

    def begin_epoch(self, epoch: int, state: Mapping[str, Any] | None) -> None:
        """Before the epoch's start hooks, so that what they do to the data has the last word."""
        return

    def end_epoch(self) -> None:
        """Before the epoch's end hooks."""
        return

    def ends_early(self) -> bool:
        """Whether the batch that was just read is the last, though the length promises more. It may read ahead."""
        return False

    def samples_at(self, position: int) -> Any:
        """The indices of one of this epoch's latest batches, where they are known."""
        return None

    def weight(self, position: int) -> float:
        """How much a batch's loss counts, so that the ranks' mean is the mean over their samples. 0 is a filler.

        Several loaders make one batch, which is a filler only if it has no sample that the epoch still needs.
        """
        if len(self.group) == 1:
            return self.share(position).weight
        needed = [feed.share(position).weight for feed in self.group if feed.is_in_first_pass(position)]
        return float(any(needed) or not needed)

    def scale(self, position: int) -> float | None:
        """What makes a batch of a short last step count as on the first processes. None if no factor can."""
        return 1.0

    def filled(self, position: int) -> Fraction:
        """That of `Share`. It is the same on every rank."""
        return self.share(position).filled

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        """Those whose rows make up every batch, if the data set is no more than that."""
        return ()

    @property
    def knows_weights(self) -> bool:
        """Whether `weight` allows for all that the other ranks' batches may hold."""
        return False

    @property
    def stated_length(self) -> int | None:
        """The number of batches that the loader promises now, whatever the pass in progress has."""
        return self.length

    @property
    @abstractmethod
    def length(self) -> int | None: ...

    @property
    @abstractmethod
    def has_cycled(self) -> bool:
        """Whether it has reached its end in this epoch, and begun again."""

    @abstractmethod
    def share(self, position: int) -> Share:
        """Of one of this epoch's latest batches."""

    @abstractmethod
    def is_in_first_pass(self, position: int) -> bool:
        """False once it has reached its end, beside a longer loader."""

    @abstractmethod
    def begin_evaluation(self) -> None:
        """Called on every rank, also on one whose share is empty and that never iterates."""

    @abstractmethod
    def replayed(self) -> Sequence[object]:
        """What reaches its state as the feed finds its place, and so must not be given a saved one."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def seek(self, to: Seek) -> None: ...

    @abstractmethod
    def state(self, position: int) -> dict[str, Any]:
        """What `seek` needs to go on after `position` batches. 0 stands for the start of the next epoch."""

    @abstractmethod
    def _batches(self) -> Iterator[Any]: ...
