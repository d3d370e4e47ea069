"""All the loaders of one fit."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader

from trainrig._base.errors import ConfigError
from trainrig._data.holders import parts_of_sampler
from trainrig._data.recorded.indexed import IndexedLoader, is_indexed
from trainrig._data.recorded.recorder import ONLY_BETWEEN_EPOCHS, FitContext, Loop, Recorder, State
from trainrig._data.recorded.reread import RereadLoader
from trainrig._data.recorded.samples import Contents, HeldSelections, Selections, changed_settings, settings_of
from trainrig._state.encoding import Decoder, Encoder
from trainrig._state.randomness import seeded
from trainrig._state.references import Missing
from trainrig._state.transient import Placeholders
from trainrig._state.watch import Holder, Watch

_SPLITS = ("train", "val")


def why_not_recordable(loader: object) -> str | None:
    if isinstance(loader, DataLoader) and vars(loader).get("num_workers") and not vars(loader).get("in_order", True):
        return "has in_order=False"
    return None


def _other_data(what: str, reasons: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"the {what} are not those that the run was saved with: {'; '.join(reasons)}. Put that back, and seed whatever "
        "makes or splits the data. Or start a new run."
    )


class _StandIn:
    """What the loop iterates in place of a loader."""

    def __init__(self, loader: Any, recorder: Recorder, contents: Contents, selections: Selections) -> None:
        self.loader, self.recorder, self.contents, self.selections = loader, recorder, contents, selections
        self.is_idle = False

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self.is_idle else self.recorder.iterate()

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        """A copy of the Trainer gets the loader itself."""
        return next, (iter([self.loader]),)

    def settings(self) -> State:
        return {"the number of samples": self.contents.length, **settings_of(self.loader)}


class RecordedData:
    def __init__(self, loop: Loop, watch: Watch, saved: Sequence[State] = ()) -> None:
        """`saved` is what `state_dict` gave, if the fit is resumed."""
        self._fit = FitContext(loop, watch)
        self._stand_ins: dict[str, list[_StandIn]] = {split: [] for split in _SPLITS}
        self._in_place = {split: ExitStack() for split in _SPLITS}
        self._saved = {split: [each for each in saved if each["split"] == split] for split in _SPLITS}
        self._place: State | None = next((each["loop"] for each in saved if each.get("loop")), None)
        """The loop's, if the resume enters an epoch."""
        self._is_resuming = bool(saved)
        self._replayed: list[object] = []
        """Each training loader's iterator, until the loop has taken it."""
        self._held = HeldSelections(())

    def note_splits_of(self, *holders: object) -> None:
        """After the setup and load hooks, and before any loader is requested."""
        self._held = HeldSelections(holders if self._fit.loop.reloads else ())
        saved = {key: x for split in _SPLITS for each in self._saved[split] for key, x in each.get("held", {}).items()}
        if self._is_resuming and (reasons := self._as_reasons(self._held.differing_from(saved))):
            raise _other_data("data", reasons)

    def _as_reasons(self, pickers: Sequence[str]) -> list[str]:
        return [f"{each} picks other samples" for each in pickers if not self._fit.watch.is_left_out(each)]

    def awaits(self, split: str) -> bool:
        """Whether the saved fit had loaders that this one has yet to request."""
        return bool(self._saved[split])

    def record(self, split: str, loaders: Sequence[Any]) -> None:
        """Before the loop first iterates them."""
        before, earlier = self._recorders(), self._stand_ins[split]
        self._stand_ins[split] = stand_ins = []
        for index, loader in enumerate(loaders):
            stand_ins.append(
                self._stand_in(loader, f"{split} loader {index}", next(iter(earlier[index:]), None), before)
            )
        for each in set(before) - set(self._recorders()):
            each.close()
        self._in_place[split].close()
        self._in_place[split].enter_context(self._fit.loop.reading_through(split, stand_ins))
        saved, self._saved[split] = self._saved[split], []
        if saved:
            with seeded(None):
                self._replay(split, saved)

    def _stand_in(self, loader: Any, name: str, earlier: _StandIn | None, before: list[Recorder]) -> _StandIn:
        if earlier and earlier.loader is loader:
            recorder = earlier.recorder
        elif is_indexed(loader):  # One recorder has all its passes, wherever it is used.
            known = next((each for each in (*before, *self._recorders()) if each.loader is loader), None)
            recorder = known or IndexedLoader(self._fit, loader, name, earlier.recorder if earlier else None)
        else:
            recorder = RereadLoader(self._fit, loader, name, earlier.recorder if earlier else None)
        contents = Contents(loader, earlier.contents if earlier else None)
        selections = Selections(loader, earlier.selections if earlier else None, self._fit.loop.wrapped_samplers)
        return _StandIn(loader, recorder, contents, selections)

    def _replay(self, split: str, saved: Sequence[State]) -> None:
        stand_ins = self._stand_ins[split]
        changes = changed_settings([each["loader"] for each in saved], [each.settings() for each in stand_ins])
        picking: list[str] = []
        for each, state in () if changes else zip(stand_ins, saved, strict=True):
            if each.contents.differ_from(state["contents"]) and not self._fit.watch.is_left_out(each.contents.name):
                changes.append(f"the {each.contents.name} holds other samples")
            picking += each.selections.differing_from(state.get("selections", {}))
        # A reloaded sampler may rightly pick other samples, and share its generator with the one before.
        reasons = changes + self._as_reasons(picking)
        if reasons and (not self._fit.loop.reloads or saved[0]["pass"]):
            raise _other_data(f"{split} data", reasons)
        iterators = [] if changes else [x.recorder.replay(state) for x, state in zip(stand_ins, saved, strict=True)]
        if split == "train":
            self._replayed = iterators

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Within it, the training loaders of a fit that is being resumed start no pass."""
        idle = self._stand_ins["train"] if self._is_resuming else []
        for each in idle:
            each.is_idle = True
        try:
            yield
        finally:
            for each in idle:
                each.is_idle = False

    def close(self) -> None:
        for each in self._recorders():
            each.close()
        for split in _SPLITS:
            self._in_place[split].close()
            self._stand_ins[split] = []
        self._replayed = []

    def _recorders(self) -> list[Recorder]:
        return list(dict.fromkeys(each.recorder for split in _SPLITS for each in self._stand_ins[split]))

    def _end_resume(self) -> None:
        for each in self._recorders():
            each.end_resume()
        self._is_resuming, self._replayed, self._place = False, [], None

    # `Data`.

    def holders(self) -> list[Holder]:
        places = ((split, at, each) for split in _SPLITS for at, each in enumerate(self._stand_ins[split]))
        return [holder for split, at, each in places for holder in each.recorder.holders(split, at)]

    def replayed(self) -> Collection[int]:
        return {each for recorder in self._recorders() for each in recorder.replayed()}

    def recorded(self) -> Collection[int]:
        of_samplers = (part for each in self.holders() if not each.is_data for part in parts_of_sampler(each.value))
        return {*self.replayed(), *map(id, of_samplers)}

    def observe_fetches(self, around: Callable[..., AbstractContextManager[object]]) -> None:
        self._fit.around_fetches = around

    def state_dict(self, position: int) -> list[State]:
        loop = self._fit.loop
        iterators = loop.training_iterators() if position else ()
        states: list[State] = [
            {"split": split, "loader": each.settings(), "contents": each.contents.state_dict()}
            | {"selections": (picks := each.selections.state_dict()), "held": self._held.state_dict(picks)}
            | dict(each.recorder.state_dict(iterators[at] if iterators and split == "train" else None))
            for split in _SPLITS
            for at, each in enumerate(self._stand_ins[split])
        ]
        if position:
            encoder = Encoder({}, {}, Placeholders({}), copies=True)
            place = {"value": encoder.encode(loop.place_in_epoch(), object), "table": encoder.table}
            states[0] = {**states[0], "loop": place}
        return states

    def load_state_dict(self, states: Sequence[State], restored: Collection[str]) -> None:
        """The replay has done it, as each split's loaders were requested."""

    def training_started(self) -> None:
        """After the whole resume, which also runs the DataModule's load hook again."""
        if self._place is None:
            self._end_resume()

    @contextmanager
    def reentering_epoch(self) -> Iterator[None]:
        yield
        with seeded(None):
            pairs = zip(self._stand_ins["train"], self._replayed, strict=False)
            self._replayed = [each.recorder.after_epoch_hooks(iterator) for each, iterator in pairs]

    @contextmanager
    def starting_batches(self) -> Iterator[None]:
        with self.handing_over():
            yield
        if self._place is not None:
            self._fit.loop.enter_epoch_at(self._decoded(self._place), self._replayed)
            self._end_resume()

    def _decoded(self, place: State) -> Any:
        decoder = Decoder(
            place["table"], lambda name: None, (), Placeholders({}), self._fit.watch.device, is_trusted=True
        )
        try:
            return decoder.decode(place["value"])
        except Missing:
            raise ConfigError(
                "the batch that Lightning had read ahead holds an object that cannot be saved. Give batches of tensors "
                f"and plain values, or {ONLY_BETWEEN_EPOCHS}."
            ) from None
