"""`job/` in the folder of a run or a sweep: the script, the frozen project, the job's id and its log."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainrig import ConfigError, scratch_folder
from trainrig_slurm._slurm import NoAnswer, queued


class JobFolder:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "job"
        self.frozen, self.script, self.log = self.path / "frozen", self.path / "job.sh", self.path / "slurm.log"
        self._id_file = self.path / "slurm-id"

    @property
    def id(self) -> str | None:
        """That of the job which was submitted last."""
        text = self._id_file.read_text(errors="replace").strip() if os.path.isfile(self._id_file) else ""
        return text if text.isdecimal() else None

    def note_id(self, job: str) -> None:
        self._id_file.write_text(f"{job}\n")

    def refuse_if_queued(self) -> None:
        if (job := self.id) is None:
            return
        try:
            tasks = queued([job]).get(job)
        except NoAnswer as trouble:
            raise ConfigError(f"it is not known whether job {job} has ended: {trouble}. Try again later.") from None
        if tasks:
            raise ConfigError(
                f"{self.path.parent} has a job already: {_described(job, tasks)}. Wait for it, or run: scancel {job}"
            )

    @contextmanager
    def filled(self, frozen: Path, script: str) -> Iterator[None]:
        """If the block raises, the folder is as it was."""
        existed = self.path.exists()
        self.path.mkdir(exist_ok=True)
        with scratch_folder(self.path) as aside:
            earlier = [each.rename(aside / each.name) for each in (self.frozen, self.script) if each.exists()]
            try:
                shutil.copytree(frozen, self.frozen, copy_function=shutil.copyfile)
                self.script.write_text(script, encoding="utf-8", errors="surrogateescape")
                yield
            except BaseException:
                shutil.rmtree(self.frozen if existed else self.path, ignore_errors=True)
                self.script.unlink(missing_ok=True)
                for each in earlier:
                    each.rename(self.path / each.name)
                raise


def job_states(folders: Sequence[Path]) -> dict[Path, str]:
    jobs = {folder: job for folder in folders if (job := JobFolder(folder).id)}
    try:
        tasks = queued(jobs.values()) if jobs else {}
    except NoAnswer:  # As where the runs have been copied to another machine.
        return {folder: f"job {job}" for folder, job in jobs.items()}
    return {folder: _described(job, tasks.get(job, ())) for folder, job in jobs.items()}


def _described(job: str, tasks: Sequence[tuple[str, str]]) -> str:
    if not tasks:
        return f"job {job} has ended"
    states = Counter(
        f"{state} ({reason})" if state == "pending" and reason != "None" else state for state, reason in tasks
    )
    if len(tasks) == 1:
        return f"job {job} {next(iter(states))}"
    return f"job {job}: " + ", ".join(f"{count} {state}" for state, count in states.items())
