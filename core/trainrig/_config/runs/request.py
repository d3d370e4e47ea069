"""Which run a call of `train` is about. It is settled before any rank starts, so that a restart finds it again."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._base.stopwatch import asked_at
from trainrig._base.terminal import notice
from trainrig._config.plan.plan import Plan
from trainrig._config.runs.as_trained import as_trained
from trainrig._config.runs.changes import changes, refuse_changes
from trainrig._config.runs.config_file import intact_config, repeatable_config
from trainrig._config.runs.parent import BranchSource, branch_source, is_branch_of
from trainrig._config.runs.start_files import refuse_missing_starts, with_moved_starts, with_start_versions
from trainrig._folder import folder as folders
from trainrig._folder.jobs import current_job, is_reserved
from trainrig._folder.record import is_run, record_if_any
from trainrig._folder.storage import refreshed
from trainrig._registry.contracts import Purpose


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    parent: Path
    """work_dir/name."""
    existed: Path | None = None
    """The deepest folder on the way to the run's that was there before."""
    resumed: Path | None = None
    resumed_id: str | None = None
    branch_of: BranchSource | None = None
    """What the run starts from if it is a new one."""
    new_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The id that the run gets if it is a new one, or a copy of another."""
    purpose: Purpose = "train"
    check_steps: int = 3
    """How many steps a check takes in each stage."""
    profiles: bool = False
    end_told: Path | None = None
    """A file that rank 0 makes once the listeners have heard how the run ended."""
    asked_at: float = field(default_factory=asked_at)

    @property
    def is_check(self) -> bool:
        """Whether it is short and keeps nothing, as `verify`'s runs are too."""
        return self.purpose != "train"

    @property
    def earlier(self) -> Path | None:
        """The run that is resumed, or branched from."""
        return self.branch_of.folder if self.branch_of else self.resumed

    def folder(self) -> Path | None:
        """The run's folder, if it exists by now."""
        return self.resumed or folders.with_id(self.parent, self.new_id)

    def mark_failed(self, error: Exception) -> None:
        if folder := self.folder():
            folders.mark_failed(folder, self.resumed_id or self.new_id, error)

    def discard(self, folder: Path) -> None:
        folders.discard(folder, self.new_id, folder.parent if self.is_check else self.existed or self.parent)


def request_run(
    plan: Plan,
    *,
    resume: bool = False,
    is_check: bool = False,
    profiles: bool = False,
    branch_of: str | os.PathLike[str] | None = None,
) -> RunRequest:
    def may_resume(folder: Path) -> bool:
        return branch_of is None or is_branch_of(folder, branch_of)

    parent, resumed = plan.work_dir / plan.keys.name, None
    refreshed(parent / (plan.keys.version or ""))
    if plan.keys.version is None:
        resumed = _newest_of_this_task(parent, may_resume) if resume else None
    elif resume and is_run(parent / plan.keys.version):
        resumed = parent / plan.keys.version
        if not may_resume(resumed):
            raise ConfigError(f"{resumed} is no branch of {branch_of}. Choose another version, or leave --from out.")
    elif not is_check and not (resume and is_reserved(parent / plan.keys.version)):
        folders.refuse_existing(parent / plan.keys.version)
    if resumed is None and branch_of is None:  # Otherwise the checkpoint tells which stages have yet to begin.
        refuse_missing_starts(plan.stages)
    place = parent / (plan.keys.version or "")
    return RunRequest(
        parent=parent,
        existed=next((each for each in (place, *place.parents) if os.path.exists(each)), parent),
        resumed=resumed,
        resumed_id=folders.id_of(resumed) if resumed else None,
        branch_of=None if branch_of is None or resumed else branch_source(branch_of),
        purpose="check" if is_check else "train",
        profiles=profiles,
    )


def _newest_of_this_task(parent: Path, may_resume: Callable[[Path], bool]) -> Path | None:
    """The tasks of a SLURM array run one command side by side, and must not take each other's runs."""
    job = current_job()
    if job is None or job.array_task is None:
        return folders.newest(parent, may_resume)
    records = {folder: record_if_any(folder) for folder in folders.runs_in(parent)}
    tasks = {folder: record.job.array_task for folder, record in records.items() if record and record.job}
    found = folders.newest(parent, lambda folder: tasks.get(folder) in (None, job.array_task) and may_resume(folder))
    if found is None and any(tasks.values()):
        notice("Each task of an array has a run of its own. To take one run through all of them, give it a version.")
    return found


def destination(plan: Plan, request: RunRequest) -> Path:
    """The folder that the request would train in. It refuses the changes that it can tell without a checkpoint."""
    plan = as_trained(plan, request.resumed, request.earlier)
    if request.resumed is None:
        return request.parent / (plan.keys.version or folders.next_version(request.parent))
    record, before = record_if_any(request.resumed), intact_config(request.resumed)
    if record and record.saved_step and before:
        begun = [index for index, stage in enumerate(record.stages) if stage.steps]
        plan = with_start_versions(plan, request.resumed)
        changed = changes(before.plain(), repeatable_config(plan, record), max(begun, default=0), plan)
        refuse_changes(request.resumed, record, with_moved_starts(changed, plan, record.stages))
    return request.resumed
