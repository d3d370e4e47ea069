"""Chooses which sizes to try. It knows nothing of processes or devices."""

import math
from collections.abc import Callable
from dataclasses import dataclass

KERNEL_LIMIT = "beyond a kernel's limit"
"""How a failure begins whose boundary is sharp, unlike that of memory, and so is searched for exactly."""
_CLOSE_ENOUGH = 1.03
_AIM = 0.99
"""The share of the budget to aim at, so that a good prediction lands inside it."""


@dataclass(frozen=True)
class Outcome:
    size: int
    memory: int | None
    """None if the trial did not finish."""
    speed: float = 0.0
    failure: str = ""
    """Why the size is too large. Empty if it fits."""


class Search:
    def __init__(self, attempt: Callable[[int], Outcome], budget: int, cap: int) -> None:
        self._attempt, self._budget, self._cap = attempt, budget, cap
        self.outcomes: dict[int, Outcome] = {}

    def fits(self, size: int) -> bool:
        if size not in self.outcomes:
            self.outcomes[size] = self._attempt(size)
        return not self.outcomes[size].failure

    def largest(self) -> int | None:
        """The largest size that fits, to within a few percent. None if not even 1 does."""
        while True:
            high = min([self._cap + 1, *(size for size, each in self.outcomes.items() if each.failure)])
            low = max((size for size, each in self.outcomes.items() if not each.failure and size < high), default=0)
            is_sharp = high in self.outcomes and self.outcomes[high].failure.startswith(KERNEL_LIMIT)
            if high <= max(low + 1, 0 if is_sharp else low * _CLOSE_ENOUGH) and (low == self._cap or high <= self._cap):
                return low or None
            if (size := self._next(low, high)) is None:
                return low
            self.fits(size)

    def fastest(self, start: int) -> int | None:
        """Double while that helps, with one more try to ride out noise. Then halve, likewise."""
        first = start if self.fits(start) else self.largest()
        if first is None:
            return None
        best = first
        for factor in (2, 0.5):
            size, misses = first, 0
            while misses < 2 and (factor == 2 or best <= first):
                following = min(max(int(size * factor), 1), self._cap)
                if following == size or (factor == 2 and first != start) or not self.fits(following):
                    break
                size = following
                is_faster = self.outcomes[size].speed > self.outcomes[best].speed
                best, misses = (size, 0) if is_faster else (best, misses + 1)
        return best

    def _next(self, low: int, high: int) -> int | None:
        if low == 0:
            return max(high // (4 if len(self.outcomes) == 1 else 8), 1)
        has_failed = high <= self._cap
        predicted = self._predicted(low)
        if predicted is not None and predicted < max(low * _CLOSE_ENOUGH, low + 1):
            return None
        is_near = (self.outcomes[low].memory or 0) > 0.6 * self._budget
        if predicted is None and is_near and min(self.outcomes) > low / 2 >= 1:
            return max(low // 4, 1)  # A larger size might be stopped, and tell nothing about the slope.
        guess = low * 8 if predicted is None else min(predicted, low * 32)
        if guess < high or not has_failed:
            return min(int(guess), self._cap)
        return max(round(math.sqrt(low * high)), low + 1)

    def _predicted(self, low: int) -> float | None:
        """Where a straight line through the measured memory meets the budget."""
        measured = {size: each.memory for size, each in self.outcomes.items() if each.memory is not None}
        above = [size for size in measured if size > low]
        apart = [size for size in measured if size <= low / 2]  # Closer sizes differ by little more than noise.
        other = min(above) if above else max(apart) if apart else min(measured)
        rise = measured[other] - measured[low]
        if other == low or abs(rise) < 0.01 * self._budget or rise / (other - low) <= 0:
            return None
        return low + (self._budget * _AIM - measured[low]) * (other - low) / rise
