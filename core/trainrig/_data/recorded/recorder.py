"""What the two kinds of recorder share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from trainrig._state.digest import digest
from trainrig._state.encoding import spelled_out
from trainrig._state.restoring import Rules, restore
from trainrig._state.saving import changes_by
from trainrig._state.watch import Holder, Watch

State = Mapping[str, Any]

ONLY_BETWEEN_EPOCHS = "start a new run that is saved only between epochs (checkpoint.every_seconds 0, no every_steps)"


class Loop(Protocol):
    """What is needed of the loop that reads the loaders."""

    @property
    def epoch(self) -> int: ...

    @property
    def reloads(self) -> bool:
        """Whether it asks for new loaders in later epochs."""

    def in_epoch(self, epoch: int) -> AbstractContextManager[object]: ...

    def intercepted(self, thing: object, name: str, around: Callable[..., Any]) -> AbstractContextManager[object]:
        """Steps into one object's method, and stores nothing on the object."""

    def wrapped_samplers(self, sampler: object) -> list[Any]:
        """The user's own, if the loop has put one around it that shards it."""

    def reading_through(self, split: str, stand_ins: Sequence[object]) -> AbstractContextManager[object]:
        """Within it, the loop iterates these in place of its loaders. The user's code still sees the loaders."""

    def training_iterators(self) -> Sequence[object]:
        """One for each training loader. Hooks may have made others, which are theirs."""

    def place_in_epoch(self) -> State:
        """Its counts, and the batch that it has read ahead."""

    def enter_epoch_at(self, place: State, iterators: Sequence[object]) -> None: ...


class FitContext:
    """The fit, as a recorder knows it."""

    def __init__(self, loop: Loop, watch: Watch) -> None:
        self.loop, self.watch = loop, watch
        self.around_fetches: Callable[..., AbstractContextManager[object]] = lambda *parts: nullcontext()

    def watching(self, own: list[Holder], earlier: Watch | None, beside: Sequence[Holder] = ()) -> Watch:
        """A watch on these alone. One from an earlier loader remembers how the parts that they share were built."""
        fits, ids = self.watch, {id(each.value) for each in own}

        def others() -> dict[str, object]:
            holders = (each for each in (*fits.holders(), *beside) if id(each.value) not in ids)
            return {**fits.landmarks(), **{each.key: each.value for each in holders}}

        watch = earlier or Watch(fits.device)
        watch.holders, watch.landmarks, watch.patterns = own.copy, others, fits.patterns
        watch.look("training")
        return watch


class Recorder(ABC):
    """Stands behind one loader, which stays the user's object."""

    @property
    @abstractmethod
    def loader(self) -> Any: ...

    @abstractmethod
    def iterate(self) -> Iterator[Any]:
        """Begin one of the loop's passes."""

    @abstractmethod
    def holders(self, split: str, index: int) -> list[Holder]:
        """The parts that the fit is to know."""

    def replayed(self) -> Collection[int]:
        """The ids of those that the fit is not to save."""
        return ()

    @abstractmethod
    def state_dict(self, iterator: object) -> State:
        """`iterator` is the one whose pass a resume enters, if any."""

    @abstractmethod
    def replay(self, saved: State) -> object:
        """The iterator of the pass that was under way, if one was."""

    def after_epoch_hooks(self, iterator: object) -> object:
        """Ends a replay that needs what `on_train_epoch_start` makes. `iterator` is what `replay` gave."""
        return iterator

    @abstractmethod
    def end_resume(self) -> None:
        """The hooks that a resume runs again have run, and may have touched the loader."""

    @abstractmethod
    def close(self) -> None: ...


def put_back(watch: Watch, changes: State) -> None:
    """What is right already keeps its identity, since a running generator function may refer to it."""

    def summary(entry: State, state: State) -> tuple[object, str]:
        return entry["place"], digest(spelled_out(entry["value"], state["table"]))

    now = changes_by(watch, "training")
    right = {summary(each, now) for each in now["entries"]}
    restore(watch, changes, Rules(), lambda entry: summary(entry, changes) not in right)
