"""Keeps the workers busy until the sweep is done, or is told to stop."""

import signal
import time
from collections import Counter

from trainrig import ConfigError, Interrupted, Run, RunFailed, handle_stop_signals
from trainrig_sweep._design import Design
from trainrig_sweep._display import Display
from trainrig_sweep._folder import SweepFolder
from trainrig_sweep._messages import Ended, Train
from trainrig_sweep._options import PRUNED_RUN
from trainrig_sweep._schedule import Claim, Schedule
from trainrig_sweep._starts import pinned_starts
from trainrig_sweep._workers import Workers

_MOST_KILLS = 3
_SECONDS_FOR_OTHERS = 3
"""A run that another process has may be about to be free: that process may just have been killed."""


class Coordinator:
    def __init__(
        self, design: Design, folder: SweepFolder, schedule: Schedule, workers: Workers, display: Display
    ) -> None:
        self._design, self._folder, self._schedule = design, folder, schedule
        self._workers, self._display = workers, display
        self._seed = folder.header().seed
        self._running: dict[int, Claim] = {}
        self._kills: Counter[str] = Counter()
        self._signals: list[int] = []
        self._refusal: ConfigError | RunFailed | None = None

    def run(self) -> None:
        with handle_stop_signals(self._note_signal):
            try:
                self._work()
                self._stop()
            finally:
                self._schedule.release_all()
        if self._signals:
            raise Interrupted(self._signals[0])
        if self._refusal:
            raise self._refusal

    def _work(self) -> None:
        busy_at = time.monotonic()
        while not (self._signals or self._refusal):
            free = (slot for slot in range(self._design.options.workers) if slot not in self._running)
            self._folder.check_is_own()  # If not, the workers end at once, before they write into another's.
            while not self._refusal and (slot := next(free, None)) is not None and (claim := self._schedule.claim()):
                self._start(slot, claim)
            if self._running or self._schedule.has_silent_holder():
                busy_at = time.monotonic()
            elif not self._schedule.has_work_elsewhere() or time.monotonic() - busy_at > _SECONDS_FOR_OTHERS:
                return
            self._display.update(self._running.values())
            if ended := self._workers.wait(0.25):
                self._end(ended)
                busy_at = time.monotonic()

    def _stop(self) -> None:
        if self._running:
            self._workers.send(signal.SIGTERM)
            self._display.say("Saving the runs that are under way. A second signal or Ctrl-C ends them at once.")
        while self._running:
            if len(self._signals) > 1:
                self._workers.send(signal.SIGKILL)
            if ended := self._workers.wait(0.1):
                self._end(ended)

    def _start(self, slot: int, claim: Claim) -> None:
        design, trial, name = self._design, claim.trial, self._folder.path.name
        repeat = design.repeats_by_label[claim.label]
        overrides = design.overrides(trial.settings, repeat, self._seed)
        overrides += design.labels(name, claim.version, trial.number, trial.settings, repeat)
        try:
            overrides += (
                pinned_starts(design.engine.with_overrides(*overrides), self._folder) if design.has_start else []
            )
        except ConfigError as refusal:
            self._refusal = refusal
            return self._schedule.release(claim)
        is_judged = design.options.prune and claim.label == design.first_label
        environment = {PRUNED_RUN: f"{name}/{claim.version}"} if is_judged else {}
        self._running[slot] = claim
        self._workers.send(Train(slot, overrides, self._folder.log_of(claim.version), environment, self._folder))

    def _end(self, ended: Ended) -> None:
        claim = self._running.pop(ended.slot)
        if ended.status == "killed" and not (self._signals or self._refusal):
            self._kills[claim.version] += 1
            if self._kills[claim.version] < _MOST_KILLS:
                self._display.say(f"{claim.version} was killed, and goes on from its last checkpoint.")
            else:
                self._record(claim, f"it was killed {_MOST_KILLS} times, perhaps for lack of memory")
        elif ended.status == "finished":
            self._record(claim, None)
        elif ended.status == "blocked":  # The next run would fare no better, and this one has done nothing wrong.
            stop = f"{claim.version}: {ended.problems[0]}\nThe sweep has stopped. Make room, then add --resume."
            self._refusal = self._refusal or RunFailed(stop)
        elif ended.status == "failed" and not (self._signals or self._refusal):  # Either may be the cause.
            self._record(claim, ended.problems[0])
        else:
            self._schedule.set_aside.add(claim.version)
            self._display.say(f"{claim.version} has stopped, with work left.")
        self._schedule.release(claim)

    def _record(self, claim: Claim, error: str | None) -> None:
        try:
            self._display.run_ended(claim, self._schedule.record(claim, error))
        except ConfigError as refusal:  # The other runs get to save first.
            self._refusal = refusal
            return
        try:
            run = Run.open(self._folder.path / claim.version)
        except ConfigError:  # It failed before it had a folder.
            return
        self._design.engine.call_hook("trainrig_trial_ended", run=run, settings=dict(claim.trial.settings))

    def _note_signal(self, number: int, is_echo: bool) -> None:
        if number == signal.SIGINT or not is_echo:
            self._signals.append(number)
