"""Notices that a run makes no progress, shows where each rank stands, and ends the run if the config says so."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainrig._base.errors import RunFailed, listed
from trainrig._base.terminal import notice, say
from trainrig._folder import heartbeat
from trainrig._folder.atomic import write_text
from trainrig._folder.storage import upload_failure
from trainrig._processes import loader_workers
from trainrig._processes.abort import Abort, run_for_at_most
from trainrig._processes.sentinel import sentinel
from trainrig._ranks.world import World

DEFAULT_SECONDS = 600.0
_SECONDS_FOR_PAUSES = 5
"""The sentinel waits this much longer before it kills, since a healthy run's garbage collection holds the GIL too."""
_SECONDS_FOR_WORKERS = 0.5
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
_REPORT = ".stall-rank{}.json"


@dataclass(frozen=True)
class _Report:
    collectives: int
    """How many collectives the rank has begun. The rank with the fewest is the one that the others wait for."""
    stack: str


class Watchdog:
    """Polls from threads of its own, so a step pays nothing. The ranks talk through files in the run folder."""

    def __init__(self, stall_seconds: float | None, world: World, abort: Abort) -> None:
        self._seconds, self._fails = stall_seconds or DEFAULT_SECONDS, stall_seconds is not None
        self._world, self._abort = world, abort
        self._tick = min(self._seconds / 10, 2)
        self._patience = 2 + 4 * self._tick
        """How long a rank waits for the others' reports."""
        self._trainer_thread = threading.get_ident()
        self._folder: Path | None = None
        self._progress_anywhere: float | None = None
        self._is_lenient = False
        self._done = threading.Event()
        self._until_done = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._until_done as undo:
            threads = [threading.Thread(target=self._watch, name="watchdog", daemon=True)]
            if self._fails and os.name == "posix":
                # The other ranks' watchdogs give a fuller report, so the sentinel leaves them time to go first.
                later = _SECONDS_FOR_PAUSES + (5 * self._patience if self._world.size > 1 else 0)
                ping = undo.enter_context(sentinel(self._seconds + later, self._world.rank))
                threads.append(threading.Thread(target=self._keep_pinging, args=(ping,), name="sentinel", daemon=True))
            for thread in threads:
                thread.start()
                undo.callback(thread.join, self._tick)
            undo.callback(self._done.set)
            yield

    @contextmanager
    def sharing(self, folder: Path) -> Iterator[None]:
        """Show this rank's progress to the others, and to `engine runs`."""
        if self._world.is_rank_zero:
            for stale in folder.glob(_REPORT.format("*")):
                stale.unlink(missing_ok=True)  # Its own rank removes it too.
        self._folder, stop = folder, threading.Event()
        thread = threading.Thread(target=self._share, args=(folder, stop), name="progress file", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(self._patience)
            self._folder = None
            # What follows reports no progress: loggers upload, and plugins hear of the run's end.
            self._until_done.enter_context(heartbeat.stall_timer_paused())

    @contextmanager
    def lenient(self) -> Iterator[None]:
        """For work whose progress is in other processes. It is reported after the default time, and never failed."""
        self._is_lenient = True
        try:
            yield
        finally:
            heartbeat.beat()
            self._is_lenient = False

    def _watch(self) -> None:
        last, idle, has_reported = None, 0.0, False
        while not self._done.wait(self._tick):
            is_lenient = self._is_lenient
            if self._is_in_debugger():
                heartbeat.beat()
            if (now := (heartbeat.pulse(), self._progress_anywhere)) != last:
                last, idle, has_reported = now, 0.0, False
                continue
            idle += self._tick  # Not by the clock, which runs on while the process is suspended.
            if idle >= (DEFAULT_SECONDS if is_lenient else self._seconds) and not has_reported:
                has_reported = True
                self._stalled(idle, fails=self._fails and not is_lenient)

    def _keep_pinging(self, ping: Callable[[Path | None], None]) -> None:
        while not self._done.wait(self._tick):
            ping(self._folder)

    def _share(self, folder: Path, stop: threading.Event) -> None:
        """Keep the progress file fresh. It has a thread of its own, because the file system may be what hangs."""
        file, last, has_complained = folder / heartbeat.FILE, None, False
        while True:
            try:
                if (now := heartbeat.pulse()) != last:
                    file.touch()
                    (folder / _REPORT.format(self._world.rank)).unlink(missing_ok=True)
                    last = now
                if self._world.size > 1:
                    self._progress_anywhere = heartbeat.last_progress(folder)
            except OSError as error:
                if not has_complained:
                    has_complained = True
                    notice(f"{file} cannot be updated: {error.strerror}. `engine runs` may miss the run's progress.")
            if failure := upload_failure(folder):  # The next save would show it, but that may be an hour away.
                threading.Thread(target=self._abort.end, args=(failure,), daemon=True).start()
            if stop.wait(self._tick):
                break
        with suppress(OSError):  # Another rank has removed it.
            file.unlink()

    def _is_in_debugger(self) -> bool:
        frames = traceback.walk_stack(sys._current_frames().get(self._trainer_thread))
        return any(str(frame.f_globals.get("__name__")).partition(".")[0] in _DEBUGGERS for frame, _ in frames)

    def _stalled(self, seconds: float, *, fails: bool) -> None:
        world, folder = self._world, self._folder
        answers = {world.rank: _Report(world.collectives_begun(), stack_of(self._trainer_thread))}
        loader_workers.show_stacks()
        time.sleep(_SECONDS_FOR_WORKERS)
        message = f"the run has stalled, with no progress for {self._seconds if fails else round(seconds):g} s."
        if world.size > 1 and folder:
            run_for_at_most(2 * self._patience, lambda: self._exchange(folder, answers))
        reports = dict(answers)
        if world.size > 1:
            message += " " + (_who_is_behind(reports, world.size) if folder else f"This is rank {world.rank}.")
        error = RunFailed(f"{message} If a step, a save or the setup may take that long, raise stall_seconds.")
        if fails:
            self._abort.set_error(error)
        if world.rank == min(reports):
            if fails and folder:  # The lowest rank that answered records it, since rank 0 may be stuck.
                run_for_at_most(self._patience, lambda: heartbeat.mark_stalled(folder, error))
            ending = "" if fails else " It goes on. To end such a run, set stall_seconds."
            run_for_at_most(self._patience, lambda: _show(reports, f"{message[0].upper()}{message[1:]}{ending}"))
        else:
            time.sleep(1 + 2 * self._tick)  # Once any rank exits, its launcher ends the one that is reporting.
        if fails:
            self._abort.end(error)

    def _exchange(self, folder: Path, reports: dict[int, _Report]) -> None:
        own = self._world.rank
        write_text(folder / _REPORT.format(own), json.dumps(asdict(reports[own])))
        deadline = time.monotonic() + self._patience
        while (missing := set(range(self._world.size)) - set(reports)) and time.monotonic() < deadline:
            time.sleep(0.1)
            for rank in missing:
                with suppress(FileNotFoundError):
                    reports[rank] = _Report(**json.loads((folder / _REPORT.format(rank)).read_text()))


def stack_of(thread: int) -> str:
    return "".join(traceback.format_stack(sys._current_frames().get(thread))).rstrip()


def _who_is_behind(reports: dict[int, _Report], size: int) -> str:
    if silent := [rank for rank in range(size) if rank not in reports]:
        return f"Behind: {_named(silent)}, with no answer (stopped, cut off, or in a call that holds Python's lock)."
    fewest = min(report.collectives for report in reports.values())
    behind = [rank for rank in range(size) if reports[rank].collectives == fewest]
    if len(behind) == size:
        return f"None of {_named(behind)} is ahead of another."
    return f"Behind: {_named(behind)}, which the others wait for."


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(ranks)}"


def _show(reports: dict[int, _Report], message: str) -> None:
    ranks_at: dict[str, list[int]] = {}
    for rank in sorted(reports):
        ranks_at.setdefault(reports[rank].stack, []).append(rank)
    stacks = [f"Stack of {_named(ranks)} (most recent call last):\n{stack}" for stack, ranks in ranks_at.items()]
    say("\n".join([*stacks, message]), stderr=True)
