"""A stream's own `state_dict`, used so that a loaded state applies once."""

import copy
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from trainrig._data.held import held_by, is_live_iterator, outline, own_generators_among
from trainrig._state.digest import digest
from trainrig._state.generators import parts_of
from trainrig._state.randomness import seeded
from trainrig._state.walk import is_stateful

_END = object()


class AttributeSnapshot:
    """A stream's attributes and generators at one moment. Streams of `datasets` are left out: each pass starts anew."""

    def __init__(self, stream: Any, collate: Any = None) -> None:
        self._stream, self._collate = stream, collate
        parts = held_by(stream, skips=_is_stream_of_datasets)
        self.has_iterator = any(map(is_live_iterator, parts))
        # Numbers that it keeps in a class or a global are statistics more often than its place.
        own = held_by(stream, skips=lambda part: isinstance(part, type | FunctionType) or _is_stream_of_datasets(part))
        self.digest = digest("\n".join(outline(own)))
        self.generators = own_generators_among(parts)
        known = set(map(id, self.generators))
        self.of_stream = len(known)
        """How many of the generators are the stream's. The rest are its collate function's."""
        self.generators += own_generators_among(held_by(collate, skips=lambda part: id(part) in known))
        self._draws = digest(self.generators)

    def have_changed(self, *, with_generators: bool) -> bool:
        """Since they were taken. An iterator that the stream keeps is taken to have moved on."""
        now = AttributeSnapshot(self._stream, self._collate)
        return self.has_iterator or self.digest != now.digest or (with_generators and self._draws != now._draws)


class StreamState:
    """Streams differ in what `iter` does with their state.

    Some go on from where they stopped. Some start again, but for the first pass after a load. And some start every
    pass from the state that was loaded last, as those of `datasets` do.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._of_datasets: list[Any] = [each for each in parts_of(stream) if _is_stream_of_datasets(each)]
        self._fresh = self.now()
        self._epoch: int | None = None

    @property
    def is_whole(self) -> bool:
        """`datasets` leaves its shuffle buffer out of the state."""
        return not any(_is_from_datasets(step, "BufferShuffledExamplesIterable") for step in self._steps())

    @property
    def has_batched_map(self) -> bool:
        return any(_is_from_datasets(step, "MappedExamplesIterable") and step.batched for step in self._steps())

    def now(self) -> Any:
        return copy.deepcopy(self._stream.state_dict()) if is_stateful(self._stream) else None

    def set_epoch(self, epoch: int | None) -> None:
        self._epoch = epoch
        if epoch is not None and hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def rewind(self) -> None:
        if not self._of_datasets and digest(self.now()) != digest(self._fresh):
            self._load(self._fresh)

    def resume_between_passes(self, state: Any, *, was_cut: bool) -> None:
        """Make the next pass the one that followed `state`. `was_cut` says that the last had not reached its end."""
        if state is not None and digest(state) != digest(self.now()):
            self._load_for_new_pass(state, was_cut)

    def go_back_to(self, state: Any, attributes: dict[str, Any]) -> None:
        """Undo a load that led to the wrong place. `attributes` are from before it, and have what the state lacks."""
        own = getattr(self._stream, "__dict__", {})
        own.clear()
        own.update(attributes)
        if state is not None:
            self._load(state)
        for stream in self._of_datasets:
            stream.load_state_dict({})

    def forget_loaded_state(self, *, was_cut: bool) -> None:
        """Call it when the pass that began at a loaded state is over."""
        if (state := self.now()) is not None:
            self._load_for_new_pass(state, was_cut)

    def _steps(self) -> Iterator[Any]:
        """Those of the pipelines of `datasets`."""
        waiting = [each._ex_iterable for each in self._of_datasets]
        while waiting:
            yield (step := waiting.pop())
            waiting += filter(None, [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())])

    def _load_for_new_pass(self, state: Any, was_cut: bool) -> None:
        self._load(state)
        for stream in self._of_datasets:
            stream.load_state_dict({})
        if self._of_datasets:
            return
        first = self._state_after_one_item()
        if first is not _END and not was_cut:
            return self._load(state)
        second = self._state_after_one_item()
        if second == first:  # Every pass would start at the loaded state.
            self._load(self._fresh)
            self.set_epoch(self._epoch)
        elif first is not _END and self._state_after_one_item() != second:  # It goes on from where it stopped.
            self._load(state)

    def _state_after_one_item(self) -> object:
        with seeded(0):
            return _END if next(iter(self._stream), _END) is _END else digest(self.now())

    def _load(self, state: Any) -> None:
        self._stream.load_state_dict(copy.deepcopy(state))


def _is_stream_of_datasets(thing: object) -> bool:
    return _is_from_datasets(thing, "IterableDataset")


def _is_from_datasets(thing: object, name: str) -> bool:
    return any((kind.__module__, kind.__name__) == ("datasets.iterable_dataset", name) for kind in type(thing).__mro__)
