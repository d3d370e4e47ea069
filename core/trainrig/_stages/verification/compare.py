"""Finds the first difference between two traces, and what to do about it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import zip_longest

from trainrig._base.errors import listed
from trainrig._folder.history import Row
from trainrig._stages.verification.suspects import UnsavedState
from trainrig._stages.verification.trace import BATCH, Trace

_NO_PROMISE = ("time/", "memory/")


@dataclass(frozen=True)
class Difference:
    step: int
    """The steps that were complete by then."""
    place: str
    facts: list[str]
    is_in_training: bool
    """Otherwise it is in the logged metrics."""

    def __str__(self) -> str:
        return f"{listed(self.facts, 3)}, at {self.place}"


def differences(one: Trace, other: Trace, ignored: Collection[str] = ()) -> Iterator[Difference]:
    """Those of training come first, in their order."""
    for a, b in zip_longest(one.moments, other.moments):
        if a is None or b is None or a.place != b.place:
            yield Difference((a or b).step, (a or b).place, ["the number of batches"], is_in_training=True)
            break
        facts = [name for name in a.facts | b.facts if a.facts.get(name) != b.facts.get(name) and name not in ignored]
        if facts:
            yield Difference(a.step, a.place, facts, is_in_training=True)
    no_row: Row = {}
    for x, y in zip_longest(one.history, other.history, fillvalue=no_row):
        names = [name for name in x | y if x.get(name) != y.get(name) and not name.startswith(_NO_PROMISE)]
        if kept := [f"the metric {name}" for name in names if f"the metric {name}" not in ignored]:
            step = (x or y)["step"]
            yield Difference(step - 1, f"step {step}", kept, is_in_training=False)


def lost(one: Trace, other: Trace, steps: Collection[int]) -> list[UnsavedState]:
    """What differs at the start of the windows that follow these steps."""
    pairs = [(a.suspects, b.suspects) for a, b in zip(one.moments, other.moments, strict=False) if a.step in steps]
    return list(dict.fromkeys(name for a, b in pairs for name in a | b if a.get(name) != b.get(name)))


def _hides(pattern: str, suspects: Sequence[UnsavedState]) -> bool:
    return pattern.startswith("!") and any(fnmatchcase(str(each), pattern[1:]) for each in suspects)


def advice(difference: Difference, suspects: Sequence[UnsavedState], named: Sequence[str]) -> list[str]:
    """`named` is what `checkpoint.attributes` has already."""
    lines = []
    of_model, of_holders, of_data = ([x for x in suspects if x.kind == kind] for kind in ("model", "holder", "data"))
    if of_model:
        patterns = ", ".join(map(repr, [*(each for each in named if not _hides(each, of_model)), *map(str, of_model)]))
        lines.append(f"The model loses {listed(of_model)}. To save that, set checkpoint.attributes: [{patterns}]")
    if of_holders:
        owners = listed(dict.fromkeys(each.owner for each in of_holders))
        lines.append(
            f"A resume loses {listed(of_holders)}. Keep that in state_dict() and load_state_dict() of {owners}."
        )
    if BATCH in difference.facts:
        lines.append(
            f"The data {f'lose {listed(of_data)}' if of_data else 'keep state of their own'}. Make a sample depend "
            "only on its index, its epoch and the global generators. A stream needs all of its state, buffers too, in "
            "state_dict() and load_state_dict(). Or seed it anew in each epoch, with data.resume: replay."
        )
    return lines or [
        "No attribute of the model or of a callback is lost, so look for state in a global variable, a class, a "
        "closure or a file. Move it to an attribute of the model or of a callback, which is saved."
    ]


def does_not_repeat(difference: Difference) -> str:
    return (
        f"No resume can be exact, because two unbroken runs differ already: first in {difference}.\n"
        "Seed every generator that your code makes, and keep the clock and the order of sets out of it. "
        "On a GPU, set the Trainer's deterministic to true."
    )
