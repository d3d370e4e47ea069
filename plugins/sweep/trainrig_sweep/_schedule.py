"""Hands each run of a sweep to one process, and records how it ended."""

from dataclasses import dataclass

from trainrig import ConfigError, Lock, Run
from trainrig_sweep._design import Design
from trainrig_sweep._folder import Objective, Outcome, SweepFolder, Trial
from trainrig_sweep._scores import curve_of, objective_of, outcome_of
from trainrig_sweep._search import Search
from trainrig_sweep._starts import refuse_other_start


@dataclass(frozen=True)
class Claim:
    """The right to train one run. It ends with the process that holds it, so a kill leaves nothing to clean up."""

    trial: Trial
    label: str
    lock: Lock

    @property
    def version(self) -> str:
        return self.trial.version(self.label)


class Schedule:
    def __init__(self, design: Design, search: Search, folder: SweepFolder) -> None:
        self._design, self._search, self._folder = design, search, folder
        self.trials: list[Trial] = []
        self.objective: Objective | None = None
        self.set_aside: set[str] = set()
        """Runs that were stopped with work left, and are for the next `--resume`."""
        self._open: list[int] = []
        self._held: dict[str, Claim] = {}
        self._elsewhere: dict[str, Lock] = {}
        """The locks that other processes have. Each remembers whether its holder has given a sign of life."""

    def claim(self) -> Claim | None:
        """Lock the next run to train, if there is one. Trials that have begun come before new ones."""
        with self._folder.locked():
            self._refresh()
            for number in self._open:
                for label in self._due(self.trials[number]):
                    if claim := self._try_claim(self.trials[number], label):
                        return claim
            settings = self._search.next(self.trials, self.objective)
            if settings is None:
                return None
            self._folder.write_trial(Trial(number=len(self.trials), settings=settings))
            self._refresh()
            return self._try_claim(self.trials[-1], self._design.first_label)

    def has_work_elsewhere(self) -> bool:
        return bool(self._due_elsewhere())

    def has_silent_holder(self) -> bool:
        """Whether a run is locked by another machine that has not yet shown that it is alive."""
        locks = (self._elsewhere.get(version) for version in self._due_elsewhere())
        return any(lock and not lock.has_live_holder for lock in locks)

    def _due_elsewhere(self) -> list[str]:
        due = (self.trials[n].version(label) for n in self._open for label in self._due(self.trials[n]))
        return [version for version in due if version not in self.set_aside and version not in self._held]

    def record(self, claim: Claim, error: str | None) -> Outcome:
        """Write a run's outcome into its trial's file: its score, or else the error."""
        with self._folder.locked():
            trial = self._folder.trial(claim.trial.number)
            outcome = Outcome(status="failed", error=error) if error else self._scored(claim, trial)
            trial.outcomes[claim.label] = outcome
            self._folder.write_trial(trial)
            self.trials[trial.number] = trial
        return outcome

    def release(self, claim: Claim) -> None:
        self._held.pop(claim.version).lock.release()

    def release_all(self) -> None:
        for claim in list(self._held.values()):
            self.release(claim)

    def _scored(self, claim: Claim, trial: Trial) -> Outcome:
        design, run, header = self._design, Run.open(self._folder.path / claim.version), self._folder.header()
        refuse_other_start(run, header)
        if header.objective is None:
            is_needed = design.method == "tpe" or bool(design.options.prune or design.options.mode)
            header.objective = objective_of(run, design.options, is_needed=is_needed)
            self._folder.write_header(header)
        self.objective = objective = header.objective
        outcome = outcome_of(run, objective)
        if claim.label == design.first_label and objective.metric and outcome.status != "failed":
            trial.curve = curve_of(run.history, objective.metric)
        return outcome

    def _refresh(self) -> None:
        self.objective = self.objective or self._folder.header().objective
        for number in self._open:
            self.trials[number] = self._folder.trial(number)
        for number in range(len(self.trials), self._folder.count_trials()):
            self.trials.append(self._folder.trial(number))
            self._open.append(number)
        self._open = [number for number in self._open if self._due(self.trials[number])]

    def _due(self, trial: Trial) -> list[str]:
        """The labels of the repeats that may start. With pruning, the others wait for the first."""
        if trial.has("pruned"):
            return []
        labels = [label for label in self._design.repeats_by_label if label not in trial.outcomes]
        is_undecided = self._design.options.prune and self._design.first_label in labels
        return labels[:1] if is_undecided else labels

    def _try_claim(self, trial: Trial, label: str) -> Claim | None:
        version = trial.version(label)
        if version in self._held or version in self.set_aside:
            return None
        claim = Claim(trial, label, self._elsewhere.setdefault(version, self._folder.claim_on(version)))
        if not claim.lock.try_acquire():
            return None
        del self._elsewhere[version]
        if self._is_training(version):  # The worker of a sweep that was just killed, or someone's `engine train`.
            claim.lock.release()
            return None
        self._held[version] = claim
        if (header := self._folder.header()).best:
            self._folder.write_header(header.model_copy(update={"best": None}))
        return claim

    def _is_training(self, version: str) -> bool:
        path = self._folder.path / version
        try:
            return path.exists() and Run.open(path).status == "running"
        except ConfigError:  # Its resume mends the record, or says why it cannot.
            return False
