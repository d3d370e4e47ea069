"""What Lightning iterates in place of the user's loader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from trainrig._data import workers


class Feed(ABC):
    """Gives the batches of one loader from any position. Other attributes are the loader's own."""

    def __init__(self, loader: Any, training: bool) -> None:
        self.loader, self.training = loader, training
        self._running: Any = None
        self._epoch: int | None = None

    def __getattr__(self, name: str) -> Any:
        # Lightning must not save or restore the loader by itself.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        # Lightning starts iterating before the position is known, and again after `seek`.
        return iter(()) if self.training and self._epoch is None else self._batches()

    def __len__(self) -> int:
        if (length := self.length) is None:
            raise TypeError("this data has no length")
        return length

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        workers.stop(self._running)
        self._running = None

    def weight(self, position: int) -> float:
        """How much a batch's loss counts, so that the ranks' mean is the mean over their samples."""
        return 1.0

    @property
    @abstractmethod
    def length(self) -> int | None: ...

    @abstractmethod
    def seek(self, epoch: int, position: int, passes: int | None, state: Mapping[str, Any] | None) -> None:
        """Go to a batch of an epoch.

        `passes` is how often an epoch goes through this loader, when it cycles beside a longer one.
        `state` is given once, on resume.
        """

    @abstractmethod
    def state(self, position: int) -> dict[str, Any]:
        """What `seek` needs to go on after `position` batches. 0 stands for the start of the next epoch."""

    @abstractmethod
    def _batches(self) -> Iterator[Any]: ...
