"""Counts where a training process spends its time: loading data, computing, saving and so on."""

import sys
import time as clocks
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import time  # Bound now: a test of the user's that mocks the clock must not see our calls.

TIME_CAUSES = ("start", "data", "compute", "validation", "checkpoint", "waiting", "redone", "down", "other")
"""The keys of an attempt's `seconds`, in `Run.attempts`."""

_is_command: bool | None = None
"""True from the start of `engine` until its first training, whose time then counts from the process's birth."""


def note_command() -> None:
    """Called as `engine` starts. A second call means that a longer-lived program runs commands in its own process."""
    global _is_command
    _is_command = _is_command is None


def asked_at() -> float:
    """When the training that is now being asked for began. For `engine`, that is the start of its process."""
    global _is_command
    is_command, _is_command = _is_command, False
    if not is_command:
        return time()
    import psutil

    born = psutil.Process().create_time()
    if sys.platform == "linux":  # Its time of boot, from which that counts, is cut to whole seconds.
        born += time() - clocks.clock_gettime(clocks.CLOCK_BOOTTIME) - psutil.boot_time()
    return born


class Stopwatch:
    """The training thread switches it, twice in a step. Any thread may read it."""

    def __init__(self, since: float) -> None:
        self.repeats: Callable[[], bool] | None = None
        """Whether the next step is one that an earlier attempt took and lost. Until it is not, all time is `redone`."""
        self.cause = self._account = "start"
        self._seconds, self._since = dict.fromkeys(TIME_CAUSES, 0.0), since
        self._is_starting = True
        self._compared = (0.0, 0.0)

    def __reduce__(self) -> tuple[object, ...]:
        return Stopwatch, (self._since,)  # A copy of a Trainer in mid-fit gets an idle one.

    def switch(self, cause: str) -> None:
        if self._is_starting:  # A sanity check and a tuner's probes are part of the start.
            return
        if self.repeats and cause == "data" and not self.repeats():
            self.repeats = None
        now = time()
        if now > self._since:  # The clock may have been set back.
            self._seconds[self._account] += now - self._since
        self._since, self.cause, self._account = now, cause, "redone" if self.repeats else cause

    @contextmanager
    def during(self, cause: str) -> Iterator[None]:
        before = self.cause
        self.switch(cause)
        try:
            yield
        finally:
            self.switch(before)

    def begin_setup(self) -> None:
        self.switch("start")
        self._is_starting = True

    def end_setup(self) -> None:
        self._is_starting, self._compared = False, (self._seconds["compute"], self._seconds["waiting"])
        self.switch("other")

    def read(self) -> dict[str, float]:
        seconds, account, since = {**self._seconds}, self._account, self._since
        seconds[account] += max(time() - since, 0.0)
        return seconds

    def in_steps(self) -> float:
        """The seconds of compute and waiting since the ranks last compared theirs."""
        return self._seconds["compute"] + self._seconds["waiting"] - sum(self._compared)

    def compare(self, least: float) -> None:
        """Move the time that this rank has waited for the others from `compute` to `waiting`.

        DDP waits within the backward pass, where that cannot be timed. But the rank that never waits has the `least`
        time in its steps, so the rest of ours was waiting.
        """
        seconds = self._seconds
        unseen = max(seconds["compute"] - self._compared[0] - least, 0.0)
        seconds.update(compute=seconds["compute"] - unseen, waiting=seconds["waiting"] + unseen)
        self._compared = seconds["compute"], seconds["waiting"]
