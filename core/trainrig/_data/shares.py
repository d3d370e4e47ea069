"""What one rank's batch counts for, in a step whose samples do not divide evenly among the ranks."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class Share(NamedTuple):
    weight: float = 1.0
    """It makes the mean over the ranks the mean over their samples. 0 is a filler: a copy of rank 0's batch."""
    has_lone_sample: bool = False
    """Some rank's batch was cut down to one sample, of which BatchNorm cannot take statistics."""
    filled: Fraction = Fraction(1)
    """What the ranks' batches hold together, as a part of what full ones would."""


EVEN = Share()


def weight_of(rank: int, ranks: int, sizes: Sequence[int | None]) -> float:
    """`sizes` are those of the step's real batches, which go to the first ranks. Unknown ones count as equal."""
    if rank >= len(sizes):
        return 0.0
    known = [size for size in sizes if size]
    return known[rank] * ranks / sum(known) if len(known) == len(sizes) else ranks / len(sizes)
