"""Cuts a step's samples into batches, so that a step is the same on any number of processes."""

from dataclasses import dataclass
from fractions import Fraction

from trainrig._base.errors import ConfigError

_MOST_NAMED = 12


@dataclass(frozen=True)
class Cut:
    """One process's part of a step."""

    batch_size: int | None
    """None where a batch sampler or a custom loader decides it."""
    accumulate: int
    global_batch_size: int | None = None
    span: Fraction | None = None
    """How many of these batches stand for one of the config's. None where they are the config's own."""
    pace: Fraction = Fraction(1)
    """How many of them a process takes for each one that it took when the run began."""
    limit: float | None = None
    """`limit_train_batches`, where it counts other batches than these: those of the first processes."""


def cannot_repeat(cause: str, first_processes: int) -> ConfigError:
    return ConfigError(
        f"data.resume: the run began on {first_processes} process(es), and would train differently on this number: "
        f"{cause}. Resume on {first_processes}. To go on regardless, set data.resume: inexact."
    )


@dataclass(frozen=True, kw_only=True)
class GlobalBatch:
    asked: int | None
    """The config's `global_batch_size`."""
    accumulate: int
    first_processes: int
    """The number that the config's `batch_size` and `accumulate` are meant for."""
    processes: int
    can_accumulate: bool
    first_size: int | None = None
    """The loader's batch size on the first processes, where an earlier attempt has shown it."""
    is_known_divided: bool = False
    """Whether a rehearsal has shown that the user's code divides that size among the processes."""
    limit: float | None = None
    weighs_batches_alike: bool = False
    """A LightningModule's short batch counts as much as a full one, so no batch should mix the samples of both."""

    @property
    def is_resized(self) -> bool:
        return self.processes != self.first_processes

    def guess(self, size: int | None) -> int:
        """`accumulate`, for the hooks that run before there is a loader."""
        batches = self.asked // size if self.asked and size else self.accumulate * self.first_processes
        return max(batches // self.processes, 1) if self.can_accumulate else 1

    def is_divided(self, size: int | None) -> bool:
        """Whether the user's code has come to this size as `batch_size // world_size`."""
        return bool(self.first_size) and size != self.first_size and size == self._share_of_first_size()

    def _share_of_first_size(self) -> int:
        return (self.first_size or 0) * self.first_processes // self.processes

    def cut(self, size: int | None, smallest: int | None, *, is_divided: bool = False) -> Cut:
        """`size` is the loader's. It can be lowered to `smallest`, or with None not be changed at all."""
        meant = size or 1
        if is_divided and self.first_size:  # A reloaded loader may have another size.
            meant = self.first_size if self.is_divided(size) else meant * self.processes // self.first_processes or 1
        total = self.asked or meant * self.accumulate * self.first_processes
        if not self.asked and not self.is_resized:
            return Cut(size, self.accumulate, size and total)
        if self.asked and size is None:
            raise ConfigError(
                "global_batch_size: a batch sampler or a custom loader decides the size of the batches, and does not "
                "tell it. Remove this, and set accumulate."
            )
        if (found := self._divided(total, size or 1, smallest, self.processes)) is None:
            raise self._indivisible(total, size, smallest)
        if self.weighs_batches_alike and not self.asked:
            found = self._divided(total, size or 1, smallest, self.processes, meant * self.first_processes) or found
        first = self._divided(total, meant, smallest, self.first_processes) or found
        span, pace = Fraction(found[1], 1 if self.asked else self.accumulate), Fraction(found[1], first[1])
        return Cut(size and found[0], found[1], size and total, span, pace, None if pace == 1 else self.limit)

    def _divided(
        self, total: int, size: int, smallest: int | None, processes: int, also: int = 0
    ) -> tuple[int, int] | None:
        """The largest batch that divides a process's share and `also`, and how many of those that share has."""
        share, rest = divmod(total, processes)
        sizes = [size, *range(size - 1, smallest - 1, -1)] if smallest else [size]
        if not self.can_accumulate:
            sizes = [share] if share == size or (smallest and share >= smallest) else []
        return None if rest else next(((x, share // x) for x in sizes if share % x == also % x == 0), None)

    def _indivisible(self, total: int, size: int | None, smallest: int | None) -> ConfigError:
        divisors = (each for each in range(1, total + 1) if total % each == 0)
        able = [str(each) for each in divisors if self._divided(total, size or 1, smallest, each)][:_MOST_NAMED]
        what = f"{total} samples" if size else f"{total} batch(es)"
        why = f", in batches of {size} that cannot be cut" if size and not smallest else ""
        why = why or (f", in batches of {smallest} to {size}" if total % self.processes == 0 and size else "")
        ways = [f"Use one of these numbers of processes: {', '.join(able)}."] if able else []
        step = self.processes * (size or 1)
        nearest = sorted({max(total // step, 1) * step, (total // step + 1) * step} if self.can_accumulate else {step})
        other = f"global_batch_size={' or '.join(map(str, nearest))}" if size else "another accumulate"
        where = ", in a new run that takes this one's state with --from" if self.is_resized else ""
        ways.append(f"{'Or set' if able else 'Set'} {other}{where}.")
        return ConfigError(
            f"global_batch_size: a step has {what}, which {self.processes} process(es) cannot share evenly{why}. "
            + " ".join(ways)
        )
