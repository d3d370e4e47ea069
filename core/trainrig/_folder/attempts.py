"""attempts.json: each process that has trained a run, with how far it came, how it ended, and where its time went."""

import json
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import time
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel

from trainrig._base.errors import Interrupted, OutOfTime
from trainrig._base.stopwatch import TIME_CAUSES, Stopwatch
from trainrig._base.terminal import notice
from trainrig._folder.atomic import contents, write_text
from trainrig._folder.locks import is_locked, lock_held_here
from trainrig._folder.record import Status, error_summary, record_if_any

FILE = "attempts.json"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 2.0
"""Between two writes. Within these limits it is a hundredth of the attempt so far, which is what a kill may lose."""

Seconds = Annotated[float, Field(ge=0, lt=1e11)]


class Attempt(BaseModel):
    """One process's turn at the run. The file is a list of them, from the first on."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    status: Status | Literal["killed"] = "running"
    """A killed one says `running` here until the next begins. `Run.attempts` sees that it was killed."""
    reason: str | None = None
    """The error, or what stopped it."""
    started: Seconds
    until: Seconds
    """Its end, or the last that is known of it. Both are as `time.time()` counts."""
    first_step: int
    """That of the checkpoint which it went on from."""
    step: int
    seconds_per_step: Seconds | None = None
    """Of late, with validation and saving."""
    seconds: dict[str, Seconds]
    """By cause. `down` is the time between the attempt before and this one."""


class _Attempts(RootModel[list[Attempt]]):
    model_config = ConfigDict(defer_build=True)


def read_attempts(folder: Path) -> list[Attempt]:
    """One that has recorded no end, and whose process is gone, was killed."""
    found = _read(folder)
    if not found or found[-1].status != "running" or is_locked(folder):
        return found
    again = _read(folder)  # It may have ended meanwhile, or another may have begun.
    return again if len(again) != len(found) else _all_ended(again, folder)


def _read(folder: Path) -> list[Attempt]:
    try:
        return _Attempts.model_validate(json.loads(contents(folder / FILE) or b"[]")).root
    except (ValueError, RecursionError):
        notice(f"{folder / FILE} is damaged, so the attempts so far are unknown. Training is not affected.")
        return []


def _all_ended(attempts: list[Attempt], folder: Path) -> list[Attempt]:
    if attempts and (last := attempts[-1]).status == "running":
        last.status, record = "killed", record_if_any(folder)
        # A launcher or a watchdog may have recorded why. Until a resume trains, run.json has the error before it.
        is_own = len(attempts) == 1 or last.seconds.get("other")
        if record and record.status == "failed" and (is_own or record.error != attempts[-2].reason):
            last.status, last.reason = "failed", record.error
    return attempts


class AttemptLog:
    """This process's attempt. Each rank has a stopwatch, and rank 0 writes, from a thread so that no step waits."""

    def __init__(self, folder: Path, step: int, asked_at: float, *, is_rank_zero: bool) -> None:
        """`asked_at` is when the training was asked for, which is before torch is imported and the model built."""
        self._file, self._lock = folder.absolute() / FILE, lock_held_here(folder) if is_rank_zero else None
        self._as_found = contents(self._file) if self._lock else None
        earlier = _all_ended(_read(folder), folder) if self._lock else []
        self._furthest = max((each.step for each in earlier), default=0)
        last = earlier[-1] if earlier else None
        if last and last.status == "finished" and asked_at <= last.started:  # A script goes on with its next fit.
            self._own, gap, since = earlier.pop(), "other", time()
        else:
            since = time() if last and asked_at <= last.until else min(asked_at, time())
            self._own, gap = Attempt(started=since, until=since, first_step=step, step=step, seconds={}), "down"
        self._own.status, self._own.reason = "running", None
        self._seconds_before = dict.fromkeys(TIME_CAUSES, 0.0) | self._own.seconds
        self._seconds_before[gap] += max(since - last.until, 0.0) if last else 0.0
        self._earlier = [json.dumps(each.model_dump()) for each in earlier]
        self.stopwatch = Stopwatch(since)
        self._pace: _Pace | None = None
        self._writing, self._is_over, self._has_complained = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._keep_writing, name="attempt log", daemon=True)
        if self._lock:
            self._thread.start()

    def training_started(self, step: Callable[[], int]) -> None:
        """`step` gives the run's, on any thread."""
        self._pace = _Pace(step)
        self.stopwatch.repeats = (lambda: step() < self._furthest) if step() < self._furthest else None
        self.stopwatch.end_setup()

    def training_ended(self) -> None:
        with self._writing:
            self._update()
            self._pace = self.stopwatch.repeats = None

    def end(self, status: Status, cause: BaseException | None) -> None:
        if self._stop():
            self._own.status, self._own.reason = status, _reason(status, cause)
            self._write()

    def withdraw(self) -> None:
        """A resume that is refused leaves the run as it was."""
        if self._stop() and self._is_own_folder():
            with suppress(OSError):  # The refusal matters more.
                if self._as_found is None:
                    self._file.unlink(missing_ok=True)
                else:
                    write_text(self._file, self._as_found.decode(errors="replace"))

    def _stop(self) -> bool:
        """Whether the last word is still to be written."""
        is_open = self._lock is not None and not self._is_over.is_set()
        self._is_over.set()
        if is_open:
            self._thread.join()
        return is_open

    def _keep_writing(self) -> None:
        self._write()
        while not self._is_over.wait(min(max((time() - self._own.started) / 100, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
            self._write()

    def _is_own_folder(self) -> bool:
        return self._lock is not None and not self._lock.is_lost

    def _update(self) -> None:
        own, spent = self._own, self.stopwatch.read()
        own.until = time()
        own.seconds = {cause: round(each + spent.get(cause, 0.0), 6) for cause, each in self._seconds_before.items()}
        if self._pace:
            own.step, own.seconds_per_step = self._pace.read()

    def _write(self) -> None:
        with self._writing:
            self._update()
            lines = [*self._earlier, json.dumps(self._own.model_dump())]
        try:
            if self._is_own_folder():
                write_text(self._file, "[\n" + ",\n".join(lines) + "\n]\n")
        except OSError as error:
            if not self._has_complained and self._file.parent.exists():
                self._has_complained = True
                notice(f"{self._file} cannot be updated: {error.strerror}. `engine status` may miss some progress.")


class _Pace:
    """Measures over the last half or so of a stage's time, which leaves out its warming up."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._first = self._older = self._newer = time(), step()

    def read(self) -> tuple[int, float | None]:
        now, step = time(), self._step()
        if step > self._newer[1] and now - self._first[0] > 2 * (self._newer[0] - self._first[0]):
            self._older, self._newer = self._newer, (now, step)
        steps = step - self._older[1]
        return step, max(now - self._older[0], 0.0) / steps if steps > 0 else None


def _reason(status: Status, cause: BaseException | None) -> str | None:
    if isinstance(cause, OutOfTime):
        return "trainer.max_time"
    if isinstance(cause, Interrupted):
        return signal.Signals(cause.signum).name if cause.signum else "on request"
    return error_summary(cause) if cause and status == "failed" else None
