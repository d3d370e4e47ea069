"""A script's run: the fits that share one folder, and what must repeat between them. It imports no torch."""

import json
import os
import signal
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from trainrig._base.errors import ConfigError, Interrupted
from trainrig._base.stopwatch import asked_at
from trainrig._config.plan.plan import Plan
from trainrig._config.runs.as_trained import as_trained
from trainrig._folder import folder as folders
from trainrig._folder.record import Status, is_run, read_record
from trainrig._folder.storage import refreshed, wait_for_release
from trainrig._script import ranks
from trainrig._script.cells import Cell, running_cell
from trainrig._script.differences import Change, changed_arguments, refusal
from trainrig._script.notes import Paths, ScriptNotes, Seeds
from trainrig._script.rehearsal import Rehearsal
from trainrig._script.settings import Settings
from trainrig._stages.failed_start import tell_listeners


class OpenFolder(Protocol):
    """A `Session`, whose module imports torch."""

    folder: Path
    saved_stage: int

    @property
    def has_folder(self) -> bool: ...

    def close(self, error: BaseException | None) -> None: ...


class ScriptRun:
    cell: Cell | None = None
    stopped_cell: Cell | None = None
    """The cell of the latest fit, if that fit raised."""

    def __init__(self, plan: Plan, *, resume: bool) -> None:
        self.plan, self.is_asked_to_resume, self.paths = plan, resume, Paths()
        self.parent = plan.work_dir / plan.keys.name
        refreshed(self.parent / (plan.keys.version or ""))
        self.resumed = self._folder_to_resume()
        if self.resumed and not ranks.launched_rank():
            wait_for_release(self.resumed)
        self.notes = self._notes_of(self.resumed) if self.resumed else ScriptNotes()
        self.plan = as_trained(plan, self.resumed)
        self.seeds: dict[int, Seeds] = {}
        """This process's seeds under its rank, if `engine run` has seeded it."""
        self.arguments: list[str] | None = None
        self.changed_arguments: list[Change] = []
        """Whole numbers that differ on resume. They are refused later, unless they turn out to be a fit's length."""
        self.fits = 0
        """How many fits have begun."""
        self.session: OpenFolder | None = None
        self.failure: Status | None = None
        """How the latest fit has ended, if it raised."""
        self.has_told_failure = False
        self.refusal: ConfigError | None = None
        """Why the resume was refused. If the script catches that, it is raised again."""
        self.end_reason: str | None = None
        """Why a listener has ended the run. No further fit begins."""
        self.requested_stop: Interrupted | None = None
        """If the script catches it, each further fit raises it again."""
        self.is_scoped = False
        """Whether a `with` block will close the run. Otherwise each fit may be the last, and closes the folder."""
        self.pid, self.asked_at = os.getpid(), asked_at()
        self.made_from: tuple[Settings, str] | None = None
        """The settings and the default name, from which a spawned rank makes the same plan."""
        self._versions_taken: Counter[str] = Counter()
        self._searches = 0

    @property
    def place(self) -> tuple[Path, str | None]:
        return self.parent, self.plan.keys.version

    @property
    def key(self) -> str:
        """The same in a child of Lightning's launcher, which may have been started in another folder."""
        return f"{self.plan.keys.name}/{self.plan.keys.version}"

    @property
    def has_checkpoints(self) -> bool:
        return self.resumed is not None and any((self.resumed / "checkpoints").glob("*.ckpt"))

    @property
    def takes_more_fits(self) -> bool:
        """After a failure, a new `attach` is a new attempt, as in a notebook's cell that is run again."""
        return self.failure is None and (self.session is None or self.session.has_folder)

    def _folder_to_resume(self) -> Path | None:
        if (parent := ranks.parent()) and self.key in parent.resumed:
            return Path(resumed) if (resumed := parent.resumed[self.key]) else None
        if ranks.launched_rank() and not self.is_asked_to_resume:  # The first rank may have made the folder by now.
            return None
        if self.plan.keys.version is None:
            return folders.newest(self.parent) if self.is_asked_to_resume else None
        folder = self.parent / self.plan.keys.version
        if is_run(folder) and not self.is_asked_to_resume:
            raise ConfigError(f"{folder} exists, and a run is never overwritten. Resume it, or choose another version.")
        return folder if is_run(folder) else None

    def _notes_of(self, folder: Path) -> ScriptNotes:
        if (record := read_record(folder)).of_script is None:
            raise ConfigError(f"{folder} was trained from a config. Give the script's run another name or version.")
        notes = ScriptNotes.of(record)
        return notes if self.has_checkpoints else notes.model_copy(update={"findings": [], "arguments": None})

    def note_arguments(self, arguments: Sequence[str]) -> None:
        """Whatever cannot be a length is refused now, before the script has done anything."""
        if self.notes.arguments is None:
            self.notes.arguments = list(arguments)
        self.arguments = list(arguments)
        self.changed_arguments = changed_arguments(self.notes.arguments, arguments)
        if not all(each.may_be_length for each in self.changed_arguments):
            raise refusal(str(self.resumed), self.changed_arguments)

    def running_cell(self) -> Cell:
        """The notebook's present cell. If it is the stopped one, run again, the run goes back to where that began.

        So it does for any cell that follows one which failed with nothing saved, since the user has mended that.
        """
        source, execution = running_cell()
        if self.cell and execution in (None, self.cell.execution):
            return self.cell
        stopped, session = self.stopped_cell, self.session
        if stopped and self.is_asked_to_resume and session and session.has_folder:
            is_mended = stopped.has_ended_in_error and session.saved_stage < stopped.fits_before
            if stopped.source == source or is_mended:
                session.close(KeyboardInterrupt())
                self.resumed, self.notes, self.session = session.folder, self._notes_of(session.folder), None
                self.fits, self._searches, self.stopped_cell = stopped.fits_before, stopped.searches_before, None
                if stopped.source != source:  # Its tuners may search for another model.
                    del self.notes.findings[self._searches :]
        earlier = stopped.versions if stopped and not self.stopped_cell else []
        self.cell = Cell(source, execution, self.fits, self._searches, earlier_versions=earlier)
        return self.cell

    # What loggers and tuners ask.

    def log_version(self, folder: str, free: int) -> int:
        """The version that a logger takes in a folder: the free one, or on resume the one that it took before."""
        cell, key = self.running_cell(), self.paths.recorded(folder)
        if again := next((each for each in cell.earlier_versions if each[0] == key), None):
            cell.earlier_versions.remove(again)
        versions, index = self.notes.log_versions.setdefault(key, []), again[1] if again else self._versions_taken[key]
        self._versions_taken[key] += not again
        cell.versions.append((key, index))
        versions += [free] * (index + 1 - len(versions))
        return versions[index]

    def keeps_rows(self, file: str) -> bool:
        """Whether a CSVLogger's file has rows of an earlier attempt."""
        known = (each["file"] for fit in self.notes.fits for each in fit.csv_at_start.values())
        return self.resumed is not None and self.paths.recorded(file) in known

    def finding(self, found: dict[str, Any]) -> dict[str, Any]:
        """What a Tuner has found, or on resume what it found before."""
        self.running_cell()
        index, self._searches = self._searches, self._searches + 1
        self.notes.findings += [json.dumps(found)] * (index + 1 - len(self.notes.findings))
        earlier: dict[str, Any] = json.loads(self.notes.findings[index])
        return earlier if earlier.keys() == found.keys() else found

    # The end.

    def close(self, error: BaseException | None) -> None:
        if os.getpid() != self.pid:
            return
        error = self.refusal or error
        if self.session:
            self.session.close(error)
        is_silent = self.has_told_failure or ranks.launched_rank() or Rehearsal.of_this_process()
        if error and status_after(error) == "failed" and not is_silent:  # No open session has told the listeners.
            self.has_told_failure = True
            folder = self.session.folder if self.session and self.session.has_folder else self.resumed
            tell_listeners(self.plan, folder, error)


def status_after(error: BaseException | None) -> Status:
    """Lightning answers Ctrl-C and SIGTERM with exits of its own."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "interrupted"
    if not isinstance(error, SystemExit):
        return "finished" if error is None else "failed"
    if isinstance(error.__context__, KeyboardInterrupt) or error.code == 128 + signal.SIGTERM:
        return "interrupted"
    return "finished" if error.code in (0, None) else "failed"


def is_stop(error: BaseException | None) -> bool:
    return status_after(error) == "interrupted"
